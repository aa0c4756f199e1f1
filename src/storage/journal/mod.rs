//! A store's journal: one sequential, flushed write makes appends to any number of logs durable.
//!
//! Its files are filled with zeros once and then reused, so a commit changes no file-system
//! metadata. They are added on demand, up to a bound. One write is in flight at a time.

mod format;
mod replay;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use tokio::sync::Notify;

use format::FRAME_HEADER_BYTES;
pub use format::{ENTRY_HEADER_BYTES, Entry, EntryHeader, FrameBuilder};
pub use replay::replay;

use super::space::{RETRY_INTERVAL, is_out_of_space};
use super::store::StoreLimits;
use crate::ids::ShardId;
use crate::runtime::{BLOCK_BYTES, Blocks, DirectFile, Flush, Runtime};

pub const SUFFIX: &str = ".journal";
const MAX_FRAME_BYTES: usize = 2 << 20;
/// Files double from the first size to the largest, so that a quiet broker takes little space.
const FIRST_FILE_BYTES: usize = 1 << 20;
const LARGEST_FILE_BYTES: usize = 16 << 20;

/// The sequence of a journal's first frame.
pub const FIRST_SEQUENCE: u64 = 1;

pub struct Journal<R: Runtime> {
    runtime: R,
    directory: PathBuf,
    shard: ShardId,
    largest_bytes: usize,
    /// Less than that on a disk that is short of space.
    limit_bytes: Cell<usize>,
    /// A frame of this size holds the largest entry.
    least_room: usize,
    state: RefCell<State<R::File>>,
    spare_ready: Notify,
}

struct JournalFile<F> {
    file: Rc<F>,
    path: PathBuf,
    salt: u64,
    bytes: usize,
}

struct State<F> {
    current: Option<JournalFile<F>>,
    position: usize,
    last_frame_position: usize,
    next_sequence: u64,
    written_bytes: u64,
    /// Each with the sequence that follows its last frame.
    full: VecDeque<(JournalFile<F>, u64)>,
    full_bytes: usize,
    spares: Vec<JournalFile<F>>,
    total_bytes: usize,
    growing: bool,
    growth_error: Option<io::Error>,
}

fn file_name(shard: ShardId, salt: u64) -> String {
    format!("shard-{shard}-{salt:016x}{SUFFIX}")
}

fn parse_salt(name: &str, shard: ShardId) -> Option<u64> {
    let digits = name.strip_suffix(SUFFIX)?.rsplit_once('-')?.1;
    u64::from_str_radix(digits, 16).ok().filter(|&salt| file_name(shard, salt) == name)
}

impl<R: Runtime> Journal<R> {
    pub fn new(runtime: R, directory: PathBuf, shard: ShardId, limits: &StoreLimits) -> Rc<Self> {
        let largest_entry = FRAME_HEADER_BYTES + 2 * ENTRY_HEADER_BYTES + limits.bypass_bytes;
        let state = State {
            current: None,
            position: 0,
            last_frame_position: 0,
            next_sequence: FIRST_SEQUENCE,
            written_bytes: 0,
            full: VecDeque::new(),
            full_bytes: 0,
            spares: Vec::new(),
            total_bytes: 0,
            growing: false,
            growth_error: None,
        };
        Rc::new(Self {
            runtime,
            directory,
            shard,
            largest_bytes: limits.journal_bytes,
            limit_bytes: Cell::new(limits.journal_bytes),
            least_room: largest_entry.next_multiple_of(BLOCK_BYTES),
            state: RefCell::new(state),
            spare_ready: Notify::new(),
        })
    }

    pub fn next_sequence(&self) -> u64 {
        self.state.borrow().next_sequence
    }

    /// The size of all frames of this run.
    pub fn written_bytes(&self) -> u64 {
        self.state.borrow().written_bytes
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes.get()
    }

    /// Lets the files grow no further than `bytes`, once there are a few. None is given back.
    pub fn confine(&self, bytes: usize) {
        self.limit_bytes.set(bytes.max(4 * self.least_room).min(self.largest_bytes));
    }

    /// Whether only a checkpoint can keep the journal from running out.
    pub fn is_filling_up(&self) -> bool {
        self.state.borrow().full_bytes >= self.limit_bytes.get() / 2
    }

    /// Returns how many bytes of entries the next frame may hold, which is at least one entry's.
    /// Calls `on_full` when it has put a full file aside for a checkpoint.
    pub async fn make_room(self: &Rc<Self>, on_full: impl Fn()) -> io::Result<usize> {
        loop {
            if let Some(room) = self.room() {
                return Ok(room);
            }
            if self.put_current_aside() {
                on_full();
            }
            let switched = self.switch_to_spare()?;
            self.keep_a_spare();
            if !switched {
                self.spare_ready.notified().await;
            }
        }
    }

    fn room(&self) -> Option<usize> {
        let state = self.state.borrow();
        let room = state.current.as_ref()?.bytes - state.position;
        (room >= self.least_room).then(|| room.min(MAX_FRAME_BYTES) - FRAME_HEADER_BYTES)
    }

    fn put_current_aside(&self) -> bool {
        let state = &mut *self.state.borrow_mut();
        let Some(full) = state.current.take() else { return false };
        state.full_bytes += full.bytes;
        state.full.push_back((full, state.next_sequence));
        true
    }

    fn switch_to_spare(&self) -> io::Result<bool> {
        let state = &mut *self.state.borrow_mut();
        state.position = 0;
        state.current = state.spares.pop();
        match state.growth_error.take() {
            Some(error) if state.current.is_none() => Err(error),
            _ => Ok(state.current.is_some()),
        }
    }

    /// Writes and flushes a frame that fits the room just made.
    pub async fn write(&self, frame: FrameBuilder) -> io::Result<()> {
        let (file, position, buffer) = {
            let state = &mut *self.state.borrow_mut();
            let current = state.current.as_ref().expect("room has been made");
            let buffer = frame.finish(state.next_sequence, current.salt);
            let position = state.position;
            state.last_frame_position = position;
            state.position += buffer.len();
            state.next_sequence += 1;
            state.written_bytes += buffer.len() as u64;
            (current.file.clone(), position, buffer)
        };
        file.write(position as u64, buffer, Flush::Yes).await
    }

    /// Puts a frame without entries in the place of the last, whose write has failed.
    pub async fn blank_last_frame(&self) -> io::Result<()> {
        let (file, position, buffer) = {
            let state = self.state.borrow();
            let current = state.current.as_ref().expect("a frame has been written");
            let frame = FrameBuilder::new(0);
            let buffer = frame.finish(state.next_sequence - 1, current.salt);
            (current.file.clone(), state.last_frame_position, buffer)
        };
        file.write(position as u64, buffer, Flush::Yes).await
    }

    /// Reuses the files that hold only frames before `sequence`.
    pub fn release_before(&self, sequence: u64) {
        let state = &mut *self.state.borrow_mut();
        while let Some((file, _)) = state.full.pop_front_if(|(_, next)| *next <= sequence) {
            state.full_bytes -= file.bytes;
            state.spares.push(file);
        }
        self.spare_ready.notify_waiters();
    }

    /// Prepares the next file ahead of need, as far as the bound allows.
    pub fn keep_a_spare(self: &Rc<Self>) {
        let state = &mut *self.state.borrow_mut();
        let limit_bytes = self.limit_bytes.get();
        if state.growing || !state.spares.is_empty() || state.total_bytes >= limit_bytes {
            return;
        }
        let wanted = state.total_bytes.clamp(FIRST_FILE_BYTES, LARGEST_FILE_BYTES);
        let bytes = wanted.min(limit_bytes / 8).max(2 * self.least_room);
        let bytes = bytes.next_multiple_of(BLOCK_BYTES);
        state.growing = true;
        let journal = self.clone();
        self.runtime.spawn(async move {
            let salt = journal.runtime.random();
            let path = journal.directory.join(file_name(journal.shard, salt));
            let created = journal.create_file(path.clone(), salt, bytes).await;
            if created.as_ref().is_err_and(is_out_of_space) {
                // A file that is left holds no frame, and goes with its run.
                let _ = journal.runtime.remove(&path).await;
                journal.runtime.sleep(RETRY_INTERVAL).await;
            }
            let state = &mut *journal.state.borrow_mut();
            state.growing = false;
            match created {
                Ok(file) => {
                    state.total_bytes += bytes;
                    state.spares.push(file);
                }
                // A commit that needs the file asks for it again.
                Err(error) if is_out_of_space(&error) => {}
                Err(error) => state.growth_error = Some(error),
            }
            journal.spare_ready.notify_waiters();
        });
    }

    async fn create_file(
        &self,
        path: PathBuf,
        salt: u64,
        bytes: usize,
    ) -> io::Result<JournalFile<R::File>> {
        let file = self.runtime.open_direct(&path, true).await?;
        for position in (0..bytes).step_by(FIRST_FILE_BYTES) {
            let zeros = Blocks::zeros(FIRST_FILE_BYTES.min(bytes - position));
            file.write(position as u64, zeros, Flush::Yes).await?;
        }
        self.runtime.flush_directory(&self.directory).await?;
        Ok(JournalFile { file: Rc::new(file), path, salt, bytes })
    }

    /// Gives the journal's space back, after a checkpoint that no append follows.
    pub async fn remove_files(&self) -> io::Result<()> {
        while self.state.borrow().growing {
            self.spare_ready.notified().await;
        }
        let paths: Vec<_> = {
            let state = self.state.borrow();
            let full = state.full.iter().map(|(file, _)| file);
            full.chain(&state.current).chain(&state.spares).map(|file| file.path.clone()).collect()
        };
        for path in paths {
            self.runtime.remove(&path).await?;
        }
        Ok(())
    }
}
