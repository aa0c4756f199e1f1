//! Moves a log's tail into its segment files.
//!
//! Direct writes are whole blocks, so each repeats the data in the file's last block and pads its
//! own end with zeros. A segment is trimmed to its size before the next one's file is created.

use std::io;
use std::time::Duration;

use super::cache::Class;
use super::deferred::DeferredFlushes;
use super::label::Label;
use super::layout;
use super::log::{FileEnd, Log};
use super::store::Store;
use crate::ids::{Offset, Position};
use crate::runtime::{BLOCK_BYTES, Blocks, DirectFile, Flush, Runtime};

/// A write takes no further chunk once it is this large.
const WRITE_BYTES: usize = 2 << 20;
/// A growing file gets a quarter of its size set aside at a time, within these bounds.
const ALLOCATION_BYTES: (u64, u64) = (2 << 20, 64 << 20);
/// A written tail stays in memory if a reader was there this recently.
const FOLLOWED_WITHIN: Duration = Duration::from_secs(10);

impl<R: Runtime> Store<R> {
    /// Makes the log's files hold it at least up to `end`, flushed.
    pub(super) async fn write_tail(&self, log: &Log, end: Offset) -> io::Result<()> {
        self.write_tail_with(log, end, None).await
    }

    /// The same, but what the journal has flushed may be left to `deferred`.
    pub(super) async fn write_tail_with(
        &self,
        log: &Log,
        end: Offset,
        deferred: Option<&DeferredFlushes<R::File>>,
    ) -> io::Result<()> {
        // The lock is free while it waits for room, so that the log can be deleted.
        let write = async || {
            let mut files = log.files.lock().await;
            let outcome = self.write_until(log, &mut files, end, deferred).await;
            match &outcome {
                Err(error) if self.may_retry(error) => files.partial_block = None,
                // The next to take the lock must not build on this, however late the caller acts.
                Err(error) => self.fail(error),
                Ok(()) => {}
            }
            outcome
        };
        self.when_room(write).await.inspect_err(|error| self.fail(error))
    }

    async fn write_until(
        &self,
        log: &Log,
        files: &mut FileEnd,
        end: Offset,
        deferred: Option<&DeferredFlushes<R::File>>,
    ) -> io::Result<()> {
        while log.is_writable() {
            let (base, written, next_chunk, next_base) = {
                let state = log.state.borrow();
                let (base, written) = state.written;
                let index = state.summary.segment_index(base);
                let next_base = state.summary.segments.get(index + 1).map(|next| next.base);
                let next_chunk = state.tail.first().filter(|it| it.0 == base).map(|it| it.1);
                if next_chunk.as_ref().is_some_and(|chunk| chunk.start >= end) {
                    break;
                }
                (base, written, next_chunk, next_base)
            };
            if let Some(chunk) = next_chunk {
                let deferred = deferred.filter(|_| chunk.end <= log.flushed_offset());
                self.write_chunks(log, files, (base, written), deferred).await?;
                continue;
            }
            match next_base {
                Some(_) if !files.file_exists => self.create_segment(log, files, base).await?,
                Some(next_base) => {
                    // Even at the right size, since a killed broker may have cut it and not flushed.
                    self.segment_file(log, base, false).await?.truncate(written.0.into()).await?;
                    *files = FileEnd { directory_exists: true, ..FileEnd::default() };
                    log.state.borrow_mut().written = (next_base, Position(0));
                }
                // The files are the uncut log's until a checkpoint has recorded the cut.
                None if log.state.borrow().summary.is_cut => break,
                // An emptied log keeps a file, whose name says where the log goes on.
                None if base > Offset(0) && !files.file_exists => {
                    self.create_segment(log, files, base).await?
                }
                None => break,
            }
        }
        Ok(())
    }

    /// Cuts the padding off the file that is being written.
    pub(super) async fn trim(&self, log: &Log, files: &mut FileEnd) -> io::Result<()> {
        let (base, written) = log.state.borrow().written;
        if files.file_size != u64::from(written.0) {
            self.segment_file(log, base, false).await?.truncate(written.0.into()).await?;
            files.file_size = written.0.into();
        }
        Ok(())
    }

    async fn write_chunks(
        &self,
        log: &Log,
        files: &mut FileEnd,
        (base, written): (Offset, Position),
        deferred: Option<&DeferredFlushes<R::File>>,
    ) -> io::Result<()> {
        if !files.file_exists {
            self.create_segment(log, files, base).await?;
        }
        let file = self.segment_file(log, base, false).await?;
        let repeated = written.0 as usize % BLOCK_BYTES;
        let block_start = u64::from(written.0) - repeated as u64;
        let partial_block = match files.partial_block.take() {
            Some(kept) => kept,
            None if repeated == 0 => Vec::new(),
            None => file.read(block_start, repeated).await?.to_vec(),
        };
        if partial_block.len() != repeated {
            let path = layout::segment_file(&log.directory, base, layout::LOG);
            return Err(layout::invalid(&path, "the file has become shorter"));
        }

        let defers = deferred.is_some_and(|deferred| deferred.take_on(&file));
        let below = if defers { log.flushed_offset() } else { log.end_offset() };
        let (mut blocks, end) = gather(log, base, below, &partial_block);
        let filled = blocks.len();
        files.partial_block = Some(blocks[filled - filled % BLOCK_BYTES..].to_vec());
        blocks.pad();
        let file_end = block_start + blocks.len() as u64;
        if file_end > files.file_size {
            files.file_size = file_end;
            // A write that extends its file needs a kernel thread; one into set-aside space does not.
            let ahead = (file_end / 4).clamp(ALLOCATION_BYTES.0, ALLOCATION_BYTES.1);
            if filled >= self.limits.bypass_bytes && self.gauge.afford(ahead) {
                files.file_size += ahead;
                // Some file systems cannot do this, and on a full one the write will say so.
                let _ = file.allocate(files.file_size).await;
            }
        }
        if defers || files.has_deferred_flush {
            files.has_deferred_flush = true;
            file.write(block_start, blocks, Flush::No).await?;
            // A write that flushed only itself could be durable behind a hole.
            if !defers {
                file.flush().await?;
                files.has_deferred_flush = false;
            }
        } else {
            file.write(block_start, blocks, Flush::Yes).await?;
        }
        self.mark_written(log, end);
        Ok(())
    }

    fn mark_written(&self, log: &Log, end: Offset) {
        let observer = log.observer();
        let mut state = log.state.borrow_mut();
        let now = self.runtime.now();
        let is_watched = || observer.is_some_and(|observer| observer.is_watched());
        let follower =
            state.follower.filter(|(seen, _)| now - *seen < FOLLOWED_WITHIN || is_watched());
        let before = state.tail.bytes();
        while let Some(chunk) = state.tail.pop_below(end) {
            state.written = (chunk.segment, chunk.end_position());
            if let Some((_, reached)) = follower {
                let class = if chunk.end <= reached { Class::Consumed } else { Class::Tail };
                self.cache.borrow_mut().insert(log.id, chunk, class);
            }
        }
        state.uncommitted_bytes = state.uncommitted_bytes.min(state.tail.bytes());
        self.release_unwritten(before - state.tail.bytes());
        drop(state);
        log.mark_flushed(end);
    }

    async fn create_segment(&self, log: &Log, files: &mut FileEnd, base: Offset) -> io::Result<()> {
        self.create_log_directory(log, files).await?;
        self.segment_file(log, base, true).await?;
        self.runtime.flush_directory(&log.directory).await?;
        files.file_exists = true;
        Ok(())
    }

    pub(super) async fn create_log_directory(
        &self,
        log: &Log,
        files: &mut FileEnd,
    ) -> io::Result<()> {
        if files.directory_exists {
            return Ok(());
        }
        self.runtime.create_directory(&log.directory).await?;
        if !self.runtime.list_directory(&log.directory).await?.is_empty() {
            let problem = "the files of an earlier topic of this name could not be removed";
            return Err(layout::invalid(&log.directory, problem));
        }
        files.directory_exists = true;
        let named = self.name_owner(log).await;
        if named.as_ref().is_err_and(|error| self.may_retry(error)) {
            self.runtime.remove(&log.directory).await?;
            files.directory_exists = false;
        }
        named
    }

    /// The topic's id is durable first, so that no segment is ever found without its owner.
    async fn name_owner(&self, log: &Log) -> io::Result<()> {
        Label::write(&self.runtime, &log.directory, log.id.topic).await?;
        self.runtime.flush_directory(&self.root).await
    }
}

/// Returns the bytes of the next write, and the offset that they reach.
fn gather(log: &Log, base: Offset, below: Offset, partial_block: &[u8]) -> (Blocks, Offset) {
    let tail = &mut log.state.borrow_mut().tail;
    let bytes: usize = tail.front(base, below, WRITE_BYTES).map(|chunk| chunk.bytes.len()).sum();
    let (mut blocks, mut end) = (Blocks::with_room(partial_block.len() + bytes), base);
    blocks.put(partial_block);
    for chunk in tail.front(base, below, WRITE_BYTES) {
        blocks.put(&chunk.bytes);
        end = chunk.end;
    }
    (blocks, end)
}
