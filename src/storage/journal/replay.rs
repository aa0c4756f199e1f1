//! Reads a journal back after a crash.

use std::io;
use std::path::{Path, PathBuf};

use super::format::{Entry, Frame};
use super::{MAX_FRAME_BYTES, parse_salt};
use crate::ids::ShardId;
use crate::runtime::{DirectFile, Runtime};
use crate::storage::layout::invalid;
use crate::storage::scan::read_despite_errors;

struct ListedFile {
    path: PathBuf,
    salt: u64,
    bytes: usize,
}

impl ListedFile {
    /// The intact frames in the first `bytes` of the file, in the order in which they lie there.
    /// A part that cannot be read counts as a `hole`.
    async fn frames(
        &self,
        runtime: &impl Runtime,
        bytes: usize,
        hole: &mut Option<io::Error>,
    ) -> io::Result<Vec<Frame>> {
        let contents = match runtime.open_direct(&self.path, false).await?.read(0, bytes).await {
            Ok(contents) => contents,
            Err(error) => {
                hole.get_or_insert(error);
                read_despite_errors(runtime, &self.path, bytes as u64).await?.0.into()
            }
        };
        Ok(Frame::find_all(&contents, self.salt))
    }
}

/// Passes the entries of a shard's frames from sequence `from` on to `apply`, in order. Without
/// `from` it passes all that there are.
///
/// A frame is written only after the one before it was flushed. So the last may be torn and is
/// ignored, but one that is missing before an intact frame is corruption. The replay goes on past
/// it, and returns the first such hole.
pub async fn replay(
    runtime: &impl Runtime,
    directory: &Path,
    shard: ShardId,
    from: Option<u64>,
    mut apply: impl FnMut(Entry<'_>),
) -> io::Result<Option<io::Error>> {
    let (mut files, mut hole) = (Vec::new(), None);
    for entry in runtime.list_directory(directory).await? {
        let Some(salt) = parse_salt(&entry.name, shard) else { continue };
        let file =
            ListedFile { path: directory.join(entry.name), salt, bytes: entry.size as usize };
        let first = file.frames(runtime, MAX_FRAME_BYTES, &mut hole).await?;
        files.push((first.first().map_or(u64::MAX, |frame| frame.sequence), file));
    }
    files.sort_by_key(|(first_sequence, _)| *first_sequence);

    let mut next = from.unwrap_or(0);
    for (_, file) in files {
        for frame in file.frames(runtime, file.bytes, &mut hole).await? {
            if frame.sequence > next && from.is_some() {
                let problem = format!(
                    "the journal is corrupt: commit {} is intact, but commit {next} before it is \
                     not, and its acknowledged records are lost here",
                    frame.sequence
                );
                hole.get_or_insert(invalid(&file.path, problem));
            }
            if frame.sequence >= next {
                next = frame.sequence + 1;
                frame.entries().for_each(&mut apply);
            }
        }
        runtime.yield_if_due().await;
    }
    Ok(hole)
}
