//! The runtime's file operations, as steps on the [`Disk`](super::Disk) with random waits between.

use std::cmp::Reverse;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use corelog::runtime::{
    BLOCK_BYTES, Blocks, DirectFile, DirectoryEntry, FileSystem, Flush, Sleep, Space, Volume,
};

use super::Machine;
use super::contents::Contents;
use super::disk::{File, Step};

/// The size that a disk without a capacity reports.
const AMPLE_BYTES: u64 = 1 << 40;
const USUAL_LATENCY: Duration = Duration::from_millis(2);
/// Now and then an operation is overtaken by very many others.
const STALL: Duration = Duration::from_millis(200);

impl Machine {
    pub(super) fn latency(&self) -> Sleep {
        let longest = if self.world.one_in(30) { STALL } else { USUAL_LATENCY };
        self.world.sleep(self.disk.delay.get() + self.world.draw_duration(longest))
    }

    async fn look<T>(&self, step: impl FnOnce() -> T) -> T {
        self.latency().await;
        let seen = step();
        self.latency().await;
        seen
    }

    async fn change<T>(
        &self,
        kind: Step,
        path: &Path,
        step: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        self.look(|| {
            self.disk.count(kind);
            self.disk.check_fault(path).and_then(|()| step())
        })
        .await
    }
}

impl FileSystem for Machine {
    type File = OpenFile;

    async fn open_direct(&self, path: &Path, create: bool) -> io::Result<OpenFile> {
        let open = || self.disk.open(path, create);
        let file = if create {
            self.change(Step::Create, path, open).await?
        } else {
            self.look(open).await?
        };
        Ok(OpenFile { machine: self.clone(), path: path.to_owned(), file })
    }

    async fn read_file(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        self.disk.wear.check_read(path, 0..usize::MAX)?;
        self.look(|| match self.disk.open(path, false) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => Ok(Some(file?.contents.borrow().read(0..usize::MAX))),
        })
        .await
    }

    async fn write_file(
        &self,
        path: &Path,
        position: u64,
        bytes: Vec<u8>,
        flush: Flush,
    ) -> io::Result<()> {
        self.world.witness(&bytes);
        let (file, position) = (self.open_direct(path, true).await?, position as usize);
        file.put(position, &bytes).await?;
        if file.file.contents.borrow().size() != position + bytes.len() {
            file.change(Step::Resize, |contents| contents.resize(position + bytes.len())).await?;
        }
        if flush == Flush::Yes { file.flush(Contents::flush).await } else { Ok(()) }
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change(Step::Rename, from, || self.disk.rename(from, to)).await
    }

    async fn remove(&self, path: &Path) -> io::Result<()> {
        let mut inside = self.disk.walk(path);
        self.world.shuffle(&mut inside);
        inside.sort_by_key(|path| Reverse(path.components().count()));
        for path in inside.into_iter().chain([path.to_owned()]) {
            self.change(Step::Remove, &path, || self.disk.unlink(&path)).await?;
        }
        Ok(())
    }

    async fn create_directory(&self, path: &Path) -> io::Result<()> {
        self.change(Step::Create, path, || self.disk.create_directory(path)).await
    }

    async fn list_directory(&self, path: &Path) -> io::Result<Vec<DirectoryEntry>> {
        let mut entries = self.look(|| self.disk.list(path)).await?;
        self.world.shuffle(&mut entries);
        Ok(entries)
    }

    async fn flush_directory(&self, path: &Path) -> io::Result<()> {
        self.change(Step::Flush, path, || self.disk.flush_directory(path)).await
    }

    async fn space(&self, path: &Path) -> io::Result<Space> {
        let used_bytes = self.look(|| self.disk.list(path).map(|_| self.disk.used_bytes())).await?;
        let capacity = self.disk.capacity_bytes.get().filter(|_| !self.disk.has_quota.get());
        let total_bytes = capacity.unwrap_or(AMPLE_BYTES);
        Ok(Space { total_bytes, usable_bytes: total_bytes.saturating_sub(used_bytes) })
    }
}

#[derive(Clone)]
pub struct OpenFile {
    machine: Machine,
    path: PathBuf,
    file: Rc<File>,
}

impl OpenFile {
    async fn change(&self, kind: Step, step: impl FnOnce(&mut Contents)) -> io::Result<()> {
        let step = || {
            step(&mut self.file.contents.borrow_mut());
            Ok(())
        };
        self.machine.change(kind, &self.path, step).await
    }

    async fn put(&self, position: usize, bytes: &[u8]) -> io::Result<()> {
        let step = || self.machine.disk.write(&self.path, &self.file, position, bytes);
        self.machine.change(Step::Write, &self.path, step).await
    }

    async fn flush(&self, step: impl FnOnce(&mut Contents)) -> io::Result<()> {
        if self.machine.disk.ignores_flushes.get() {
            Ok(())
        } else {
            self.change(Step::Flush, step).await
        }
    }

    /// The range counts as being written for as long as the result lives.
    fn claim(&self, range: Range<usize>) -> Rc<Range<usize>> {
        let mut writes = self.file.writes.borrow_mut();
        writes.retain(|write| write.strong_count() > 0);
        for other in writes.iter().filter_map(Weak::upgrade) {
            let apart = other.end <= range.start || range.end <= other.start;
            assert!(apart, "{}: {other:?} and {range:?} are both in flight", self.path.display());
        }
        let range = Rc::new(range);
        writes.push(Rc::downgrade(&range));
        range
    }
}

impl DirectFile for OpenFile {
    async fn write(&self, position: u64, buffer: Blocks, flush: Flush) -> io::Result<()> {
        let (Machine { world, process, .. }, position) = (&self.machine, position as usize);
        assert_eq!((position % BLOCK_BYTES, buffer.len() % BLOCK_BYTES), (0, 0), "unaligned write");
        world.witness(&buffer);
        let (file, range) = (self.clone(), self.claim(position..position + buffer.len()));
        // A task of its own, since dropping the future does not call the write off.
        let write = async move {
            file.put(position, &buffer).await?;
            if flush == Flush::No {
                return Ok(());
            }
            let flush = |contents: &mut Contents| {
                contents.flush_range((*range).clone());
                file.machine
                    .disk
                    .wear
                    .last_write
                    .replace(Some((file.path.clone(), (*range).clone())));
            };
            file.flush(flush).await
        };
        world.spawn(*process, write).await
    }

    async fn flush(&self) -> io::Result<()> {
        self.flush(Contents::flush).await
    }

    fn volume(&self) -> Option<Volume> {
        Some(Volume(0))
    }

    async fn flush_volume(&self) -> io::Result<()> {
        self.flush(|_| ()).await?;
        if !self.machine.disk.ignores_flushes.get() {
            self.machine.disk.flush_contents();
        }
        Ok(())
    }

    async fn read(&self, position: u64, bytes: usize) -> io::Result<Bytes> {
        let range = position as usize..position as usize + bytes;
        self.machine.disk.wear.check_read(&self.path, range.clone())?;
        Ok(self.machine.look(|| self.file.contents.borrow().read(range)).await.into())
    }

    async fn allocate(&self, size: u64) -> io::Result<()> {
        let step = || {
            let before = self.file.contents.borrow().size();
            self.machine.disk.check_room(&self.path, (size as usize).saturating_sub(before))?;
            self.file.contents.borrow_mut().resize(before.max(size as usize));
            Ok(())
        };
        self.machine.change(Step::Allocate, &self.path, step).await
    }

    async fn truncate(&self, size: u64) -> io::Result<()> {
        let (file, range) = (self.clone(), self.claim(size as usize..usize::MAX));
        let truncate = async move {
            file.change(Step::Resize, |contents| contents.resize(range.start)).await?;
            file.flush(Contents::flush).await
        };
        self.machine.world.spawn(self.machine.process, truncate).await
    }
}
