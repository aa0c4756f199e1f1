//! Everything about files but direct I/O, on the blocking threads.

use std::cell::Cell;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::direct::{File, failed};
use super::{Linux, shredder};
use crate::runtime::{DirectoryEntry, FileSystem, Flush, Runtime, Space};

const DESCRIPTOR_RETRY: Duration = Duration::from_millis(10);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

thread_local! {
    static LAST_WARNING: Cell<Option<Instant>> = const { Cell::new(None) };
}

#[derive(Debug, PartialEq, Eq)]
pub enum Durability {
    Disk,
    /// The file system lives in memory.
    None,
}

/// Finds out whether files in `directory` can be opened for direct I/O, and whether they last.
pub fn probe_direct_io(directory: &Path) -> io::Result<Durability> {
    if rustix::fs::statfs(directory)?.f_type == libc::TMPFS_MAGIC {
        return Ok(Durability::None);
    }
    let path = directory.join(".probe");
    let mut options = fs::OpenOptions::new();
    let opened = options.write(true).create(true).custom_flags(libc::O_DIRECT).open(&path);
    let _ = fs::remove_file(&path);
    opened.map(|_| Durability::Disk)
}

impl Linux {
    /// Repeats `attempt` for as long as descriptors have run out, since the disk is not at fault and
    /// an error would take it out of service. Such an attempt has changed nothing.
    async fn patiently<T>(&self, attempt: impl AsyncFn() -> io::Result<T>) -> io::Result<T> {
        loop {
            let outcome = attempt().await;
            let code = outcome.as_ref().err().and_then(io::Error::raw_os_error);
            if !matches!(code, Some(libc::EMFILE | libc::ENFILE)) {
                return outcome;
            }
            if LAST_WARNING.get().is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
                LAST_WARNING.set(Some(self.now()));
                tracing::warn!(
                    "a file waits to be opened, for lack of descriptors; raise `ulimit -n`"
                );
            }
            self.sleep(DESCRIPTOR_RETRY).await;
        }
    }

    async fn blocking<T: Send + 'static>(
        &self,
        action: &str,
        path: &Path,
        call: impl Fn(&Path) -> io::Result<T> + Send + Sync + 'static,
    ) -> io::Result<T> {
        let owned = path.to_owned();
        let call = Arc::new(move || call(&owned));
        let attempt = async || {
            let call = call.clone();
            tokio::task::spawn_blocking(move || call()).await?
        };
        self.patiently(attempt).await.map_err(|error| failed(action, path, error))
    }
}

fn tolerate<T: Default>(kind: ErrorKind, outcome: io::Result<T>) -> io::Result<T> {
    outcome.or_else(|error| if error.kind() == kind { Ok(T::default()) } else { Err(error) })
}

fn remove_tree(path: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(path)?.is_dir() {
        return shredder::after(path, || fs::remove_file(path));
    }
    for entry in fs::read_dir(path)? {
        tolerate(ErrorKind::NotFound, remove_tree(&entry?.path()))?;
    }
    fs::remove_dir(path)
}

impl FileSystem for Linux {
    type File = File;

    async fn open_direct(&self, path: &Path, create: bool) -> io::Result<File> {
        let opened = self.patiently(async || File::open(&self.ring, path, create).await).await;
        opened.map_err(|error| failed("open", path, error))
    }

    async fn read_file(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        self.blocking("read", path, |path| tolerate(ErrorKind::NotFound, fs::read(path).map(Some)))
            .await
    }

    async fn write_file(
        &self,
        path: &Path,
        position: u64,
        contents: Vec<u8>,
        flush: Flush,
    ) -> io::Result<()> {
        self.blocking("write", path, move |path| {
            let file = fs::File::options().write(true).create(true).truncate(false).open(path)?;
            let end = position + contents.len() as u64;
            file.write_all_at(&contents, position)?;
            if file.metadata()?.len() != end {
                file.set_len(end)?;
            }
            if flush == Flush::Yes { file.sync_data() } else { Ok(()) }
        })
        .await
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let to = to.to_owned();
        self.blocking("rename", from, move |from| shredder::after(&to, || fs::rename(from, &to)))
            .await
    }

    async fn remove(&self, path: &Path) -> io::Result<()> {
        self.blocking("remove", path, |path| tolerate(ErrorKind::NotFound, remove_tree(path))).await
    }

    async fn create_directory(&self, path: &Path) -> io::Result<()> {
        self.blocking("create", path, |path| {
            tolerate(ErrorKind::AlreadyExists, fs::create_dir(path))
        })
        .await
    }

    async fn list_directory(&self, path: &Path) -> io::Result<Vec<DirectoryEntry>> {
        self.blocking("list", path, |path| {
            let describe = |entry: io::Result<fs::DirEntry>| {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                // Follows links, since an operator may have moved a partition to another disk.
                let metadata = fs::metadata(entry.path()).or_else(|_| entry.metadata())?;
                Ok(DirectoryEntry { name, is_directory: metadata.is_dir(), size: metadata.len() })
            };
            fs::read_dir(path)?.map(describe).collect()
        })
        .await
    }

    async fn flush_directory(&self, path: &Path) -> io::Result<()> {
        self.blocking("flush", path, |path| fs::File::open(path)?.sync_all()).await
    }

    async fn space(&self, path: &Path) -> io::Result<Space> {
        let found = self.blocking("measure", path, |path| Ok(rustix::fs::statvfs(path)?)).await?;
        let bytes = |blocks: u64| blocks.saturating_mul(found.f_frsize);
        Ok(Space { total_bytes: bytes(found.f_blocks), usable_bytes: bytes(found.f_bavail) })
    }
}
