//! Shares the disk between commits, a checkpoint and reads.
//!
//! A checkpoint keeps few bytes in flight, since a commit would queue behind them. If that lets the
//! journal fill faster than the checkpoint advances, it writes all that it can. If even that is too
//! slow, commits are held to its pace: many short waits, in place of a long one at the journal's end.
//! Reads too keep few bytes in flight, for as long as there are commits.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::{Notify, Semaphore};

use super::store::Store;
use crate::ids::Position;
use crate::runtime::{DirectFile, Runtime};

/// So many bytes in flight delay a commit little. A checkpoint may add one more log's tail.
const GENTLE_BYTES: usize = 256 << 10;
/// However small a write is, it takes the disk as long as so many more bytes would.
const WRITE_OVERHEAD_BYTES: usize = 16 << 10;
/// The part of the journal that commits may fill during one checkpoint. The journal still holds as
/// much from during the last.
const JOURNAL_SHARE: f64 = 7.0 / 16.0;
/// How far commits may be ahead, as a part of that, before the checkpoint hurries, and before they wait.
const LEAD_TO_HURRY: f64 = 1.0 / 16.0;
const LEAD_TO_WAIT: f64 = 1.0 / 8.0;
/// The parts into which reads divide their allowance.
const READ_SLOTS: usize = 8;
/// For this long after a commit, reads have a multiple of its size in flight. So they spare a quiet
/// producer's latency, and still outrun a busy one.
const COMMITS_LIKELY_FOR: Duration = Duration::from_millis(100);
const READ_BYTES_A_COMMIT_BYTE: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tempo {
    Gentle,
    /// While no client waits for a commit, or a replica waits for this, only the total time matters.
    Full,
}

pub struct Pace {
    /// The journal's count of bytes when the running checkpoint began, and the number of its logs.
    began: Cell<Option<(u64, usize)>>,
    logs_done: Cell<usize>,
    bytes_in_flight: Cell<usize>,
    turn: Notify,
    /// Its time and size.
    last_commit: Cell<Option<(Instant, usize)>>,
    read_slots: Semaphore,
}

impl Default for Pace {
    fn default() -> Self {
        let (began, logs_done, bytes_in_flight, turn, last_commit) = Default::default();
        let read_slots = Semaphore::new(READ_SLOTS);
        Self { began, logs_done, bytes_in_flight, turn, last_commit, read_slots }
    }
}

impl<R: Runtime> Store<R> {
    /// Runs a checkpoint of so many logs, each of which it writes through [`Self::paced`].
    pub(super) async fn keeping_pace<T>(&self, logs: usize, work: impl Future<Output = T>) -> T {
        self.pace.began.set(Some((self.journal.written_bytes(), logs.max(1))));
        self.pace.logs_done.set(0);
        let outcome = work.await;
        self.pace.began.set(None);
        self.advanced.notify_waiters();
        outcome
    }

    /// Runs one log's `write` of `bytes`, when the tempo allows.
    pub(super) async fn paced<T>(
        &self,
        tempo: Tempo,
        bytes: usize,
        write: impl Future<Output = T>,
    ) -> T {
        let Pace { logs_done, bytes_in_flight, turn, .. } = &self.pace;
        let cost = if bytes == 0 { 0 } else { bytes + WRITE_OVERHEAD_BYTES };
        let has_room = || bytes_in_flight.get() < GENTLE_BYTES || self.must_hurry();
        while tempo == Tempo::Gentle && cost > 0 && !has_room() {
            turn.notified().await;
        }
        bytes_in_flight.update(|bytes| bytes + cost);
        if has_room() {
            turn.notify_one();
        }
        let outcome = write.await;
        bytes_in_flight.update(|bytes| bytes - cost);
        logs_done.update(|done| done + 1);
        turn.notify_one();
        self.advanced.notify_waiters();
        outcome
    }

    /// Holding back acknowledgements is what slows producers to the speed of the segments.
    pub(super) async fn await_checkpoint(&self) {
        // The write in flight may be waiting for its log, and would not pass the turn on.
        if self.must_hurry() {
            self.pace.turn.notify_one();
        }
        while self.unwritten_bytes.get() > self.unwritten_limit() || self.lead() > LEAD_TO_WAIT {
            self.advanced.notified().await;
        }
    }

    pub(super) fn note_commit(&self, bytes: usize) {
        self.pace.last_commit.set(Some((self.runtime.now(), bytes)));
    }

    /// How many bytes reads may have in flight.
    pub(super) fn read_allowance(&self) -> usize {
        let is_recent = |&(at, _): &(Instant, _)| self.runtime.now() - at < COMMITS_LIKELY_FOR;
        let commit = self.pace.last_commit.get().filter(is_recent);
        commit.map_or(usize::MAX, |(_, bytes)| GENTLE_BYTES.max(READ_BYTES_A_COMMIT_BYTE * bytes))
    }

    /// Reads `range` within that allowance, or alone.
    pub(super) async fn read_in_turn(
        &self,
        file: &R::File,
        range: Range<Position>,
    ) -> io::Result<Bytes> {
        let bytes = range.end - range.start;
        let slots = (READ_SLOTS * bytes).div_ceil(self.read_allowance()).clamp(1, READ_SLOTS);
        let _turn = self.pace.read_slots.acquire_many(slots as u32).await;
        file.read(range.start.0.into(), bytes).await
    }

    fn must_hurry(&self) -> bool {
        self.unwritten_bytes.get() > self.unwritten_limit() / 4 * 3 || self.lead() > LEAD_TO_HURRY
    }

    fn lead(&self) -> f64 {
        self.pace.began.get().map_or(0.0, |(written_before, logs)| {
            let written = (self.journal.written_bytes() - written_before) as f64;
            let allowed = JOURNAL_SHARE * self.journal.limit_bytes() as f64;
            written / allowed - self.pace.logs_done.get() as f64 / logs as f64
        })
    }
}
