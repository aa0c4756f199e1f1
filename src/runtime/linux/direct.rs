//! Files that bypass the page cache.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use io_uring::opcode::{Fallocate, Fsync, OpenAt, Read, Write};
use io_uring::types::{Fd, FsyncFlags};

use super::ring::Ring;
use crate::runtime::{BLOCK_BYTES, Blocks, DirectFile, Flush, Volume};

thread_local! {
    /// Whether `syncfs` is known to make all of a volume's files durable. Under FUSE it does not.
    static FLUSHES_AS_A_WHOLE: RefCell<BTreeMap<Volume, bool>> = RefCell::default();
}

pub fn failed(action: &str, path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.display()))
}

pub struct File {
    ring: Rc<Ring>,
    /// Each operation holds it too, so that its descriptor is not reused meanwhile.
    file: Arc<fs::File>,
    path: PathBuf,
}

impl File {
    /// The error is the system's own, without the path.
    pub(super) async fn open(ring: &Rc<Ring>, path: &Path, create: bool) -> io::Result<Self> {
        let flags = libc::O_RDWR | libc::O_CLOEXEC | if create { libc::O_CREAT } else { 0 };
        let open = async |flags| {
            let name = CString::new(path.as_os_str().as_bytes())?;
            let open = OpenAt::new(Fd(libc::AT_FDCWD), name.as_ptr()).flags(flags).mode(0o644);
            // SAFETY: the descriptor is new, and nothing else knows it.
            let own = |descriptor, _| unsafe { fs::File::from_raw_fd(descriptor as i32) };
            // SAFETY: the name lies on the heap.
            unsafe { ring.run(open.build(), name, own) }.await
        };
        let file = match open(flags | libc::O_DIRECT).await {
            // tmpfs has no direct I/O before Linux 6.6. A start refuses any other that lacks it.
            Err(error) if error.kind() == ErrorKind::InvalidInput => open(flags).await,
            opened => opened,
        };
        Ok(Self { ring: ring.clone(), file: file?.into(), path: path.to_owned() })
    }

    fn descriptor(&self) -> Fd {
        Fd(self.file.as_raw_fd())
    }

    async fn blocking(
        &self,
        action: &str,
        call: impl FnOnce(&fs::File) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let file = self.file.clone();
        let outcome = tokio::task::spawn_blocking(move || call(&file)).await?;
        outcome.map_err(|error| failed(action, &self.path, error))
    }
}

impl DirectFile for File {
    async fn write(&self, position: u64, blocks: Blocks, flush: Flush) -> io::Result<()> {
        let bytes = blocks.len() as u32;
        let write = Write::new(self.descriptor(), blocks.as_ptr(), bytes).offset(position);
        // This makes a write and its flush one operation, and one FUA write where devices allow.
        let write = write.rw_flags(if flush == Flush::Yes { libc::RWF_DSYNC } else { 0 });
        // SAFETY: the blocks lie on the heap.
        match unsafe { self.ring.run(write.build(), (self.file.clone(), blocks), |count, _| count) }
            .await
        {
            Ok(written) if written == bytes => Ok(()),
            Ok(_) => Err(failed("write", &self.path, ErrorKind::StorageFull.into())),
            Err(error) => Err(failed("write", &self.path, error)),
        }
    }

    async fn flush(&self) -> io::Result<()> {
        let flush = Fsync::new(self.descriptor()).flags(FsyncFlags::DATASYNC).build();
        // SAFETY: it names no memory.
        let outcome = unsafe { self.ring.run(flush, self.file.clone(), |_, _| ()) }.await;
        outcome.map_err(|error| failed("flush", &self.path, error))
    }

    fn volume(&self) -> Option<Volume> {
        let volume = Volume(self.file.metadata().ok()?.dev());
        let is_reliable = || {
            let kind = rustix::fs::fstatfs(&self.file).map(|it| it.f_type);
            matches!(kind, Ok(libc::EXT4_SUPER_MAGIC | libc::XFS_SUPER_MAGIC))
        };
        FLUSHES_AS_A_WHOLE
            .with_borrow_mut(|known| *known.entry(volume).or_insert_with(is_reliable))
            .then_some(volume)
    }

    async fn flush_volume(&self) -> io::Result<()> {
        // ext4 without a journal writes its last metadata after it has flushed the device.
        let flush = |file: &fs::File| rustix::fs::syncfs(file).map_err(io::Error::from);
        self.blocking("flush the disk of", move |file| flush(file).and_then(|()| file.sync_data()))
            .await
    }

    async fn read(&self, position: u64, bytes: usize) -> io::Result<Bytes> {
        let skipped = position as usize % BLOCK_BYTES;
        let aligned = (skipped + bytes).next_multiple_of(BLOCK_BYTES);
        let mut blocks = Blocks::with_room(aligned);
        let read = Read::new(self.descriptor(), blocks.room().as_mut_ptr().cast(), aligned as u32);
        let read = read.offset(position - skipped as u64).build();
        let finish = move |count, (_, blocks): (_, Blocks)| {
            let (count, mut filled) = (count as usize, blocks.into_inner());
            // SAFETY: the kernel has written that many bytes.
            unsafe { filled.set_len(count) };
            filled.freeze().slice(skipped.min(count)..(skipped + bytes).min(count))
        };
        // SAFETY: the blocks lie on the heap, and have that much room.
        let outcome = unsafe { self.ring.run(read, (self.file.clone(), blocks), finish) }.await;
        outcome.map_err(|error| failed("read", &self.path, error))
    }

    async fn allocate(&self, size: u64) -> io::Result<()> {
        let allocate = Fallocate::new(self.descriptor(), size).build();
        // SAFETY: it names no memory.
        let outcome = unsafe { self.ring.run(allocate, self.file.clone(), |_, _| ()) }.await;
        outcome.map_err(|error| failed("extend", &self.path, error))
    }

    async fn truncate(&self, size: u64) -> io::Result<()> {
        self.blocking("truncate", move |file| file.set_len(size).and_then(|()| file.sync_data()))
            .await
    }
}
