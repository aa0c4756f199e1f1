//! What a shard needs from the machine: tasks, time, sockets and files.
//!
//! Everything above this module is generic over [`Runtime`], so that the same code runs on
//! [`linux::Linux`] in production and on a simulated machine in tests.

mod blocks;
mod budget;
mod deadlines;
pub mod linux;
mod mailbox;
mod signal;

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::path::Path;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};

pub use blocks::{BLOCK_BYTES, Blocks};
pub use budget::{Budget, Charge};
pub use deadlines::{Deadlines, Sleep};
pub use mailbox::{Inbox, Mailbox, mailbox};
pub use signal::Signal;

/// One core's executor. A handle never leaves its thread.
pub trait Runtime: FileSystem + Clone + 'static {
    type Stream: Stream;

    /// Starts a task. It first runs after the caller has yielded.
    fn spawn(&self, task: impl Future<Output = ()> + 'static);

    /// Starts a task that gets a small share of a busy core.
    fn spawn_background(&self, task: impl Future<Output = ()> + 'static);

    /// Lets other tasks run if this one has had its turn. Long loops call it.
    fn yield_if_due(&self) -> impl Future<Output = ()>;

    fn now(&self) -> Instant;

    /// Milliseconds since 1970. Unlike [`Runtime::now`] it can jump.
    fn wall_clock_ms(&self) -> i64;

    fn sleep_until(&self, deadline: Instant) -> Sleep;

    fn sleep(&self, duration: Duration) -> Sleep {
        // Settings such as "never" come as the largest number, which no clock can add.
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
        self.sleep_until(self.now() + duration.min(CENTURY))
    }

    /// Random bits. In production they come from the kernel, and are fit for secrets.
    fn random(&self) -> u64;

    /// Opens a connection, without blocking the core. The caller sets a time limit by dropping it.
    fn connect(&self, host: &str, port: u16) -> impl Future<Output = io::Result<Self::Stream>>;

    /// Binds a connection to this core.
    fn attach(&self, socket: <Self::Stream as Stream>::Detached) -> Self::Stream;
}

/// A connection. One task may read and write it at the same time.
pub trait Stream: 'static {
    /// The connection on its way between cores.
    type Detached: Send + 'static;

    /// Appends to `buffer`, up to its capacity, which must not be used up. Zero means the end.
    fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut BytesMut) -> Poll<io::Result<usize>>;

    /// Whether a read may find something. A reader asks before it allocates a buffer.
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    fn poll_write(&self, cx: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>>;

    fn peer(&self) -> Option<SocketAddr>;

    fn detach(self) -> Self::Detached;
}

pub struct DirectoryEntry {
    pub name: String,
    pub is_directory: bool,
    pub size: u64,
}

/// The size of a file system.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total_bytes: u64,
    /// What a process without privileges can still write.
    pub usable_bytes: u64,
}

/// Files and directories. A new, renamed or removed name survives a power cut only once its
/// directory has been flushed. Errors name their path.
pub trait FileSystem {
    type File: DirectFile;

    fn open_direct(
        &self,
        path: &Path,
        create: bool,
    ) -> impl Future<Output = io::Result<Self::File>>;

    /// The whole file, or `None` if there is no such file.
    fn read_file(&self, path: &Path) -> impl Future<Output = io::Result<Option<Vec<u8>>>>;

    /// Makes `contents` the part of the file from `position` on, creating the file if need be.
    fn write_file(
        &self,
        path: &Path,
        position: u64,
        contents: Vec<u8>,
        flush: Flush,
    ) -> impl Future<Output = io::Result<()>>;

    fn rename(&self, from: &Path, to: &Path) -> impl Future<Output = io::Result<()>>;

    /// Removes a file, or a directory with all that it holds. It need not exist.
    fn remove(&self, path: &Path) -> impl Future<Output = io::Result<()>>;

    /// Creates a directory in an existing parent, unless it is already there.
    fn create_directory(&self, path: &Path) -> impl Future<Output = io::Result<()>>;

    fn list_directory(&self, path: &Path) -> impl Future<Output = io::Result<Vec<DirectoryEntry>>>;

    fn flush_directory(&self, path: &Path) -> impl Future<Output = io::Result<()>>;

    /// Measures the file system that holds `path`.
    fn space(&self, path: &Path) -> impl Future<Output = io::Result<Space>>;

    /// Durably replaces a file. A crash leaves either the old contents or the new.
    fn replace_file(&self, path: &Path, contents: Vec<u8>) -> impl Future<Output = io::Result<()>> {
        async move {
            let draft = path.with_added_extension("tmp");
            self.write_file(&draft, 0, contents, Flush::Yes).await?;
            self.rename(&draft, path).await?;
            self.flush_directory(path.parent().expect("a file has a directory")).await
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    Yes,
    No,
}

/// Tells one file system from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Volume(pub u64);

/// A file that bypasses the page cache.
pub trait DirectFile: 'static {
    /// Writes at a multiple of [`BLOCK_BYTES`]. Until the bytes are flushed, any of their sectors
    /// may reach the disk. Dropping the future does not undo the write.
    fn write(
        &self,
        position: u64,
        blocks: Blocks,
        flush: Flush,
    ) -> impl Future<Output = io::Result<()>>;

    /// Flushes all that has been written to the file.
    fn flush(&self) -> impl Future<Output = io::Result<()>>;

    /// The file system that holds it, if [`DirectFile::flush_volume`] can be relied on there.
    fn volume(&self) -> Option<Volume>;

    /// Flushes all files of its volume, and fails if a write to any has since this one was opened.
    fn flush_volume(&self) -> impl Future<Output = io::Result<()>>;

    /// Reads any range. The result is short only at the end of the file.
    fn read(&self, position: u64, bytes: usize) -> impl Future<Output = io::Result<Bytes>>;

    /// Extends the file with zeros whose space is set aside, which makes writes there cheaper.
    fn allocate(&self, size: u64) -> impl Future<Output = io::Result<()>>;

    /// Sets the file's size, and flushes that along with whatever a killed process left unflushed.
    fn truncate(&self, size: u64) -> impl Future<Output = io::Result<()>>;
}
