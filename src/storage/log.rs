//! One partition's log as it is in memory. Owned by that partition's shard; does no I/O.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::path::PathBuf;
use std::rc::{Rc, Weak};
use std::time::Instant;

use bytes::Bytes;
use tokio::sync::Mutex;

use super::config::LogConfig;
use super::damage::Damage;
use super::producers::SequenceError;
use super::summary::Summary;
use super::tail::{Place, Tail};
use crate::ids::{LeaderEpoch, Offset, PartitionId, Position, ProducerId};
use crate::record::{self, BatchHeader, HEADER_BYTES};

/// What the metadata says about a log.
pub struct LogSpec {
    pub id: PartitionId,
    pub directory_name: String,
    pub config: LogConfig,
}

pub trait LogObserver {
    /// The log's flushed offset or its start has risen, the log has gone offline, or its store's
    /// room has changed.
    fn log_changed(&self);

    /// Retention and compaction stay below this offset. Each checkpoint records it.
    fn high_watermark(&self) -> Offset;

    /// Only a leader's log is rolled by age and cut by retention. Every replica compacts.
    fn leads(&self) -> bool;

    /// Whether a reader waits at the log's end.
    fn is_watched(&self) -> bool {
        false
    }

    /// A reader has met a corrupt spot that was not known.
    fn damage_found(&self) {}
}

#[derive(Clone, Copy, Debug)]
pub struct Appended {
    pub base: Offset,
    pub end: Offset,
    pub max_timestamp: i64,
}

#[derive(Debug, thiserror::Error)]
pub enum AppendError {
    #[error("the partition's storage has failed; see the broker's log")]
    Offline,
    #[error(
        "the broker remembers as many idempotent producers as it can; reuse producers, or raise \
         memory.limit.bytes"
    )]
    Crowded,
    #[error(transparent)]
    Sequence(#[from] SequenceError),
}

pub struct Log {
    pub(super) id: PartitionId,
    pub(super) directory: PathBuf,
    pub(super) state: RefCell<LogState>,
    /// Held while the log's files are changed, so that two writes in flight never overlap.
    pub(super) files: Mutex<FileEnd>,
    /// Held by compaction or mending, since their drafts would have the same name.
    pub(super) rewriting: Mutex<()>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Online,
    /// A write has failed. What was flushed can still be read.
    Failed,
    /// The files are corrupt, and are neither served nor touched.
    Damaged,
    Deleted,
}

pub struct LogState {
    pub summary: Summary,
    pub config: LogConfig,
    pub status: Status,
    pub tail: Tail,
    /// The end of the contiguous durable prefix.
    pub flushed: Offset,
    /// A start that a checkpoint is known to hold. Some clients ask for the same again and again.
    pub durable_start: Offset,
    /// The segment and position up to which the files hold the log. The tail holds the rest.
    pub written: (Offset, Position),
    /// This many bytes at the end of the tail are in no journal write yet.
    pub uncommitted_bytes: usize,
    pub in_commit_queue: bool,
    /// A write that skips the journal is under way. Later appends wait for it, so that the journal
    /// never holds what follows a gap.
    pub bypassing: bool,
    /// The log is being aligned with its leader's, and nothing else may change it.
    pub aligning: bool,
    /// When a reader was last at the tail, and how far it got.
    pub follower: Option<(Instant, Offset)>,
    /// Counts the times that segments were dropped, replaced or cut, and how many the files have followed.
    pub shape: u64,
    pub shape_on_disk: u64,
    /// Set when a compaction has failed.
    pub compact_after: Option<Instant>,
    pub damage: Vec<Damage>,
    pub observer: Option<Weak<dyn LogObserver>>,
}

/// The state of the segment file that is being written.
#[derive(Default)]
pub struct FileEnd {
    pub directory_exists: bool,
    pub file_exists: bool,
    /// Includes padding and space that was set aside.
    pub file_size: u64,
    /// The data in the last block, which the next write repeats. Dropped while the log is idle.
    pub partial_block: Option<Vec<u8>>,
    /// A write's flush was left to its checkpoint, which may not have come to that yet.
    pub has_deferred_flush: bool,
}

impl LogState {
    /// Makes this a log whose files hold all of `summary`.
    pub fn restore(&mut self, summary: Summary) {
        self.flushed = summary.end;
        self.written = (summary.active().base, summary.active().size);
        self.uncommitted_bytes = 0;
        self.summary = summary;
    }

    /// Appends a batch that is valid and in sequence.
    pub fn push(&mut self, batch: &mut Bytes, epoch: LeaderEpoch, now_ms: i64) -> Appended {
        let base = self.summary.end;
        let mut stamped = [0; HEADER_BYTES];
        stamped.copy_from_slice(&batch[..HEADER_BYTES]);
        record::stamp(&mut stamped, base, epoch);
        let header = BatchHeader::parse(&stamped).expect("the batch has been validated");

        if self.must_roll_before(header, now_ms) {
            self.summary.roll(base);
        }
        let (end, active) = (header.next_offset(), self.summary.active());
        let place = Place { start: base, end, segment: active.base, position: active.size };
        self.summary.push(header, &self.config, now_ms);
        self.uncommitted_bytes += batch.len();
        self.tail.push(batch, place, epoch);
        Appended { base, end, max_timestamp: header.max_timestamp() }
    }

    /// How much of a segment of `size` bytes its file holds.
    pub fn written_size(&self, base: Offset, size: Position) -> Position {
        match base.cmp(&self.written.0) {
            Ordering::Less => size,
            Ordering::Equal => self.written.1,
            Ordering::Greater => Position(0),
        }
    }

    pub fn is_tidy(&self) -> bool {
        self.shape == self.shape_on_disk
    }

    pub fn is_due_to_roll(&self, now_ms: i64) -> bool {
        let active = self.summary.active();
        !active.is_empty()
            && now_ms.saturating_sub(active.first_append_ms) >= self.config.segment_ms
    }

    fn must_roll_before(&self, batch: &BatchHeader, now_ms: i64) -> bool {
        self.is_too_full_for(batch) || self.is_due_to_roll(now_ms)
    }

    pub fn is_too_full_for(&self, batch: &BatchHeader) -> bool {
        let active = self.summary.active();
        let fits = active.size.0 as usize + batch.size() <= self.config.segment_bytes as usize
            && active.can_index(batch.last_offset(), batch.size());
        !fits && !active.is_empty()
    }

    pub fn takes_appends(&self) -> bool {
        self.status == Status::Online && !self.aligning
    }
}

impl Log {
    pub(super) fn empty(id: PartitionId, directory: PathBuf, config: LogConfig) -> Self {
        let state = LogState {
            summary: Summary::new(id, Offset(0)),
            config,
            status: Status::Online,
            tail: Tail::default(),
            flushed: Offset(0),
            durable_start: Offset(0),
            written: (Offset(0), Position(0)),
            uncommitted_bytes: 0,
            in_commit_queue: false,
            bypassing: false,
            aligning: false,
            follower: None,
            shape: 0,
            shape_on_disk: 0,
            compact_after: None,
            damage: Vec::new(),
            observer: None,
        };
        Self {
            id,
            directory,
            state: RefCell::new(state),
            files: Mutex::default(),
            rewriting: Mutex::default(),
        }
    }

    pub fn id(&self) -> PartitionId {
        self.id
    }

    pub fn start_offset(&self) -> Offset {
        self.state.borrow().summary.start
    }

    pub fn end_offset(&self) -> Offset {
        self.state.borrow().summary.end
    }

    pub fn flushed_offset(&self) -> Offset {
        self.state.borrow().flushed
    }

    /// The high watermark that the last checkpoint has recorded, within the log's flushed part.
    pub fn stored_watermark(&self) -> Offset {
        let state = self.state.borrow();
        state.summary.watermark.max(state.summary.start).min(state.flushed)
    }

    /// The last epoch up to `epoch` that has batches here, and the offset that follows them.
    pub fn epoch_end(&self, epoch: LeaderEpoch) -> (Option<LeaderEpoch>, Offset) {
        let summary = &self.state.borrow().summary;
        let (up_to, later) =
            summary.epochs.split_at(summary.epochs.partition_point(|it| it.0 <= epoch));
        (up_to.last().map(|it| it.0), later.first().map_or(summary.end, |it| it.1))
    }

    /// The epoch in which the record at `offset` was appended, if it has been.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        let summary = &self.state.borrow().summary;
        summary.epoch_at(offset).filter(|_| offset < summary.end)
    }

    /// The bytes of all its batches.
    pub fn size_bytes(&self) -> u64 {
        self.state.borrow().summary.segments.iter().map(|it| u64::from(it.size.0)).sum()
    }

    pub fn configure(&self, config: LogConfig) {
        self.state.borrow_mut().config = config;
    }

    /// Takes the metadata's word: the producers below `lost_below` may have had batches acknowledged
    /// that the log never held, and none has an id from `next_id` on.
    pub fn excuse_producers(&self, lost_below: ProducerId, next_id: ProducerId) {
        let producers = &mut self.state.borrow_mut().summary.producers;
        producers.bound_past(next_id);
        producers.excuse_below(lost_below);
    }

    pub fn is_writable(&self) -> bool {
        self.status() == Status::Online
    }

    pub fn is_readable(&self) -> bool {
        matches!(self.status(), Status::Online | Status::Failed)
    }

    pub fn is_damaged(&self) -> bool {
        self.status() == Status::Damaged
    }

    pub fn is_deleted(&self) -> bool {
        self.status() == Status::Deleted
    }

    pub fn observe(&self, observer: Weak<dyn LogObserver>) {
        self.state.borrow_mut().observer = Some(observer);
    }

    pub(super) fn status(&self) -> Status {
        self.state.borrow().status
    }

    pub(super) fn set_status(&self, status: Status) {
        self.state.borrow_mut().status = status;
        self.notify();
    }

    pub(super) fn mark_flushed(&self, end: Offset) {
        if end > self.flushed_offset() {
            self.state.borrow_mut().flushed = end;
            self.notify();
        }
    }

    pub(super) fn committed_offset(&self) -> Offset {
        self.observer().map_or(self.start_offset(), |observer| observer.high_watermark())
    }

    /// Rises whenever the log is cut or begins anew.
    pub fn generation(&self) -> u32 {
        self.state.borrow().summary.generation
    }

    pub(super) fn shape(&self) -> u64 {
        self.state.borrow().shape
    }

    pub(super) fn notify(&self) {
        self.observer().inspect(|observer| observer.log_changed());
    }

    pub(super) fn observer(&self) -> Option<Rc<dyn LogObserver>> {
        self.state.borrow().observer.as_ref().and_then(Weak::upgrade)
    }
}
