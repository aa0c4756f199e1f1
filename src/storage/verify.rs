//! Reads a segment's batches from its file, past the cache, and believes none that fails a check.
//! Every reader of a running log comes through here.

use std::io;
use std::ops::Range;

use super::chunk::Chunk;
use super::index::Index;
use super::log::Log;
use super::read::ReadError;
use super::segment::Lookup;
use super::store::Store;
use super::window::Window;
use crate::ids::{Offset, Position};
use crate::record::{Batch, batches};
use crate::runtime::{BLOCK_BYTES, Runtime};

pub const WALK_BYTES: usize = 1 << 20;

/// What a file holds at an offset.
pub enum Stretch {
    Intact(Chunk),
    /// A read from this later offset may work again. The damage has been noted.
    DamagedUntil(Offset),
}

impl<R: Runtime> Store<R> {
    /// Reads about `bytes` from the batch that holds `offset`, which the tail must not hold. `place`
    /// is the segment and position at which the batches before it end, as of the log's `shape`.
    pub(super) async fn read_stretch(
        &self,
        log: &Log,
        offset: Offset,
        mut place: Option<(Offset, Position)>,
        mut shape: u64,
        mut bytes: usize,
    ) -> Result<Stretch, ReadError> {
        let generation = log.generation();
        let _slot = self.readers.acquire().await;
        bytes = bytes.min(self.read_allowance());
        loop {
            ReadError::unless_readable(log)?;
            if log.generation() != generation {
                return Err(ReadError::Storage);
            }
            if offset < log.state.borrow().summary.segments[0].base {
                return Err(ReadError::BelowStart);
            }
            if log.shape() != shape {
                (place, shape) = (None, log.shape());
            }
            let recent_suffices = |recent: &Index| recent.floor(offset).is_some();
            let plan = |lookup: Lookup<'_>| {
                Window::plan(&log.state.borrow(), &lookup, offset, place, bytes)
            };
            let window = match self.look_up(log, offset, recent_suffices, plan).await {
                _ if log.shape() != shape => continue,
                Err(ReadError::Corrupt) => return Ok(Stretch::DamagedUntil(log.origin(offset).1)),
                planned => planned?,
            };
            let Window { segment, start, end, interval_end, .. } = window;
            let read = match self.segment_file(log, segment, false).await {
                Ok(file) => Ok(self.read_in_turn(&file, start..end).await),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Err(error)),
                Err(error) => Err(error),
            };
            if log.shape() != shape || !log.is_readable() {
                continue;
            }
            let (position, cause) = match read? {
                // The bad sector may lie far beyond the batch that is wanted.
                Err(_) if bytes > 0 => {
                    bytes = if bytes > BLOCK_BYTES { bytes / 8 } else { 0 };
                    continue;
                }
                Err(error) => (start, Some(error)),
                Ok(read) => {
                    let (intact, next) =
                        window.intact_batches(&read, offset, &log.state.borrow().summary);
                    let ends_segment = window.is_last && intact.end == end - start;
                    let position = start + intact.start;
                    if !intact.is_empty() || ends_segment {
                        let end = if ends_segment { window.segment_end } else { next };
                        let bytes = read.slice(intact);
                        let chunk = Chunk { start: offset, end, segment, position, bytes };
                        return Ok(Stretch::Intact(chunk));
                    }
                    (position, None)
                }
            };
            log.note_damage(position, offset..interval_end, cause);
            return Ok(Stretch::DamagedUntil(interval_end));
        }
    }

    /// Shows `visit` the batches that the files hold from the start of `offsets` on, until it returns
    /// false or they are covered. Returns the first offsets that are damaged, if it meets any.
    pub(super) async fn walk(
        &self,
        log: &Log,
        offsets: Range<Offset>,
        mut visit: impl AsyncFnMut(Batch<'_>) -> io::Result<bool>,
    ) -> io::Result<Option<Range<Offset>>> {
        let (mut next, mut place, mut shape) = (offsets.start, None, log.shape());
        let generation = log.generation();
        while next < offsets.end {
            if log.generation() != generation {
                return Err(io::ErrorKind::Interrupted.into());
            }
            let chunk = match self.read_stretch(log, next, place, shape, WALK_BYTES).await {
                Ok(Stretch::Intact(chunk)) => chunk,
                Ok(Stretch::DamagedUntil(end)) => return Ok(Some(next..end)),
                Err(_) => return Err(io::ErrorKind::Interrupted.into()),
            };
            (next, shape) = (chunk.end, log.shape());
            place = Some((chunk.segment, chunk.end_position()));
            for batch in batches(&chunk.bytes) {
                if !visit(batch).await? {
                    return Ok(None);
                }
                self.runtime.yield_if_due().await;
            }
        }
        Ok(None)
    }
}
