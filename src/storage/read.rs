//! Reads batches by offset: from the tail, from the cache, or from disk with read-ahead.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};

use super::cache::Class;
use super::chunk::{Chunk, Records};
use super::log::Log;
use super::store::Store;
use super::verify::Stretch;
use crate::ids::{Offset, Position};
use crate::runtime::Runtime;

/// A disk read is as large as its reader's appetite, within these bounds.
const WINDOW_BYTES: (usize, usize) = (64 << 10, 2 << 20);
const CACHE_AGING_INTERVAL: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadError {
    Deleted,
    /// The log's start has moved past the offset.
    BelowStart,
    /// The bytes on disk are not those that were written. The broker's log names the place.
    Corrupt,
    /// The log was cut under the reader, or else the broker's log names the cause.
    Storage,
}

impl ReadError {
    /// Checked after every wait, since a deleted log's paths may by then be another's.
    pub(super) fn unless_readable(log: &Log) -> Result<(), Self> {
        match log.is_readable() {
            true => Ok(()),
            false if log.is_deleted() => Err(Self::Deleted),
            false => Err(Self::Storage),
        }
    }
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        tracing::warn!("{error}");
        Self::Storage
    }
}

/// A disk read in flight, which any number of readers can wait for.
pub(super) type Load = Shared<LocalBoxFuture<'static, Result<Chunk, ReadError>>>;

/// A read in progress.
pub struct Reading {
    pub records: Records,
    /// The offset to go on from.
    pub next: Offset,
    until: Offset,
    max_bytes: usize,
    at_least_one: bool,
    full: bool,
    /// Whether written tails are to stay in memory for this reader, once it is near them.
    wants_cache: bool,
    /// The log's when the read began.
    generation: Option<u32>,
}

impl Reading {
    /// Reads from the batch that holds `from`, below `until`. With `at_least_one`, the first batch
    /// may exceed `max_bytes`.
    pub fn new(from: Offset, until: Offset, max_bytes: usize, at_least_one: bool) -> Self {
        let full = max_bytes == 0 && !at_least_one;
        let (records, wants_cache, generation) = (Records::default(), true, None);
        Self { records, next: from, until, max_bytes, at_least_one, full, wants_cache, generation }
    }

    /// Reads at least one batch. A follower that keeps up gets each batch before it is written, so
    /// the cache keeps nothing for it until it has missed one.
    pub fn for_follower(from: Offset, until: Offset, max_bytes: usize) -> Self {
        Self { wants_cache: false, ..Self::new(from, until, max_bytes, true) }
    }

    fn is_cut_off(&mut self, log: &Log) -> bool {
        let summary = &log.state.borrow().summary;
        *self.generation.get_or_insert(summary.generation) != summary.generation
            || (!self.is_done() && self.until > summary.end)
    }

    pub fn is_done(&self) -> bool {
        self.full || self.next >= self.until
    }

    fn take_from(&mut self, chunk: &Chunk) {
        let room = self.max_bytes.saturating_sub(self.records.bytes());
        let at_least_one = self.at_least_one && self.records.bytes() == 0;
        let (part, next) = chunk.slice(self.next, self.until, room, at_least_one);
        self.records.push(part);
        self.next = next;
        self.full = next < chunk.end || self.records.bytes() >= self.max_bytes.max(1);
    }

    fn window_bytes(&self) -> usize {
        self.max_bytes.clamp(WINDOW_BYTES.0, WINDOW_BYTES.1)
    }
}

impl<R: Runtime> Store<R> {
    /// Advances `reading` as far as memory allows.
    pub fn read_memory(self: &Rc<Self>, log: &Rc<Log>, reading: &mut Reading) {
        if reading.is_cut_off(log) {
            return;
        }
        while !reading.is_done() {
            if let Some(chunk) = log.state.borrow_mut().tail.chunk_at(reading.next) {
                reading.take_from(chunk);
                continue;
            }
            reading.wants_cache = true;
            let cached = self.cache.borrow_mut().chunk_at(log.id, reading.next);
            let Some(chunk) = cached else { return };
            self.consume(log, reading, &chunk);
        }
        let mut state = log.state.borrow_mut();
        if reading.wants_cache && (reading.next >= reading.until || state.tail.holds(reading.next))
        {
            state.follower = Some((self.runtime.now(), reading.next));
        }
    }

    /// Completes `reading`. An error after some batches is left for the next read to meet.
    pub async fn read(
        self: &Rc<Self>,
        log: &Rc<Log>,
        reading: &mut Reading,
    ) -> Result<(), ReadError> {
        loop {
            ReadError::unless_readable(log)?;
            if reading.is_cut_off(log) {
                return Err(ReadError::Storage);
            }
            self.read_memory(log, reading);
            if reading.is_done() {
                return Ok(());
            }
            let shape = log.shape();
            match self.load(log, reading.next, None, reading.window_bytes()).await {
                Ok(_) if log.shape() != shape => {}
                Ok(chunk) => self.consume(log, reading, &chunk),
                Err(_) if reading.records.bytes() > 0 => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }

    /// At least as many bytes as lie between `offset` and the log's end.
    pub fn bytes_from_at_most(&self, log: &Log, offset: Offset) -> usize {
        let summary = &log.state.borrow().summary;
        // Two segments are enough to tell a small log from one that fills any reply.
        let segments = &summary.segments[summary.segment_index(offset)..];
        let size = |index: usize| segments.get(index).map_or(0, |segment| segment.size.0 as usize);
        if segments.len() > 2 { usize::MAX } else { size(0) + size(1) }
    }

    fn consume(self: &Rc<Self>, log: &Rc<Log>, reading: &mut Reading, chunk: &Chunk) {
        reading.take_from(chunk);
        let mut cache = self.cache.borrow_mut();
        if reading.next == chunk.end {
            cache.mark_consumed(log.id, chunk.end);
        }
        let window_bytes = reading.window_bytes();
        let read_ahead = chunk.end < reading.until
            && !log.state.borrow().tail.holds(chunk.end)
            && cache.chunk_at(log.id, chunk.end).is_none()
            && cache.can_read_ahead(window_bytes * (self.loads.borrow().len() + 1));
        if read_ahead {
            let place = (chunk.segment, chunk.end_position());
            drop(self.load(log, chunk.end, Some(place), window_bytes));
        }
    }

    /// Starts reading the chunk from `offset` into the cache, unless that is under way. `place` is
    /// the segment and position at which the chunk before it ended.
    fn load(
        self: &Rc<Self>,
        log: &Rc<Log>,
        offset: Offset,
        place: Option<(Offset, Position)>,
        window_bytes: usize,
    ) -> Load {
        let key = (log.id, offset);
        let mut loads = self.loads.borrow_mut();
        let start = || {
            let (store, log, shape, generation) =
                (self.clone(), log.clone(), log.shape(), log.generation());
            let load = async move {
                let stretch = match offset < log.start_offset() {
                    _ if log.generation() != generation => Err(ReadError::Storage),
                    true => Err(ReadError::BelowStart),
                    false => store.read_stretch(&log, offset, place, shape, window_bytes).await,
                };
                let chunk = stretch.and_then(|stretch| match stretch {
                    Stretch::Intact(chunk) => Ok(chunk),
                    Stretch::DamagedUntil(_) => Err(ReadError::Corrupt),
                });
                store.loads.borrow_mut().remove(&key);
                chunk.inspect(|chunk| {
                    store.cache.borrow_mut().insert(log.id, chunk.clone(), Class::Loaded);
                })
            };
            let load = load.boxed_local().shared();
            // It runs to its end even if its reader goes away.
            self.runtime.spawn_background(load.clone().map(drop));
            load
        };
        loads.entry(key).or_insert_with(start).clone()
    }

    pub(super) async fn age_cache_forever(self: Rc<Self>) {
        loop {
            self.runtime.sleep(CACHE_AGING_INTERVAL).await;
            self.cache.borrow_mut().age();
        }
    }
}
