//! Gives the space of large removed files back a little at a time, on a thread of its own.
//!
//! Freeing a gigabyte at once can keep the disk from commits for a tenth of a second, above all where
//! the file system passes that on to the device.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, SyncSender};
use std::thread;

const LEAST_STEP_BYTES: u64 = 2 << 20;
/// Steps grow with the backlog, so that it keeps up with any writer.
const STEPS_A_BACKLOG: u64 = 1024;
/// Each takes a descriptor. With more, a removal waits.
const QUEUED_FILES: usize = 32;

static BACKLOG_BYTES: AtomicU64 = AtomicU64::new(0);

/// Without its thread nothing can be sent, and a file is then freed at once.
static QUEUE: LazyLock<SyncSender<(File, u64)>> = LazyLock::new(|| {
    let (queue, files) = mpsc::sync_channel(QUEUED_FILES);
    let run = || files.into_iter().for_each(|(file, size)| shred(&file, size));
    let _ = thread::Builder::new().name("shredder".into()).spawn(run);
    queue
});

/// Runs `unlink`, which takes the name `path` from whatever has it now.
pub fn after(path: &Path, unlink: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let is_large = |it: fs::Metadata| it.is_file() && it.len() > LEAST_STEP_BYTES;
    let is_worthwhile = fs::symlink_metadata(path).is_ok_and(is_large);
    let open =
        || Some((File::options().write(true).open(path).ok()?, File::open(path.parent()?).ok()?));
    let opened = is_worthwhile.then(open).flatten();
    unlink()?;
    // A backup may have another link to it.
    if let Some((file, directory)) = opened
        && let Some(size) = file.metadata().ok().filter(|it| it.nlink() == 0).map(|it| it.len())
    {
        // Or a power cut could give the name back to a shortened file.
        directory.sync_all()?;
        BACKLOG_BYTES.fetch_add(size, Relaxed);
        let _ = QUEUE.send((file, size));
    }
    Ok(())
}

fn shred(file: &File, mut size: u64) {
    while size > 0 {
        let step = (BACKLOG_BYTES.load(Relaxed) / STEPS_A_BACKLOG).max(LEAST_STEP_BYTES).min(size);
        size -= step;
        // Closing the file frees whatever is left.
        let _ = file.set_len(size);
        BACKLOG_BYTES.fetch_sub(step, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_removed_file_is_emptied_unless_it_has_another_name() {
        let directory = tempfile::tempdir().unwrap();
        let [linked, backup, alone] = ["a", "b", "c"].map(|name| directory.path().join(name));
        let size = 3 * LEAST_STEP_BYTES + 1;
        File::create(&linked).unwrap().set_len(size).unwrap();
        fs::hard_link(&linked, &backup).unwrap();
        let witness = File::create(&alone).unwrap();
        witness.set_len(size).unwrap();

        for path in [&linked, &alone] {
            after(path, || fs::remove_file(path)).unwrap();
        }
        let deadline = Instant::now() + Duration::from_secs(60);
        while witness.metadata().unwrap().len() > 0 {
            assert!(Instant::now() < deadline, "the file has not been emptied");
            thread::yield_now();
        }
        assert_eq!(fs::metadata(backup).unwrap().len(), size);
    }
}
