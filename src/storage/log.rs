//! One partition's log as it is in memory. Owned by that partition's shard; does no I/O.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::path::PathBuf;
use std::rc::Weak;
use std::time::Instant;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::producers::{Producers, SequenceError};
use super::segment::Segment;
use super::tail::{Place, Tail};
use crate::ids::{LeaderEpoch, Offset, PartitionId, Position};
use crate::record::{self, BatchHeader, HEADER_BYTES};

#[derive(Clone, Copy, Debug)]
pub struct LogConfig {
    pub segment_bytes: u32,
    pub segment_ms: i64,
    pub index_interval_bytes: u32,
}

/// What the metadata says about a log.
pub struct LogSpec {
    pub id: PartitionId,
    pub directory_name: String,
    pub config: LogConfig,
}

pub trait LogObserver {
    /// The log's flushed offset has risen, or the log has gone offline.
    fn log_changed(&self);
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
    #[error(transparent)]
    Sequence(#[from] SequenceError),
}

pub struct Log {
    pub(super) id: PartitionId,
    pub(super) directory: PathBuf,
    pub(super) state: RefCell<LogState>,
    /// Held while the log's files are changed, so that two writes in flight never overlap.
    pub(super) files: Mutex<FileEnd>,
}

/// All that a checkpoint keeps of a log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub id: PartitionId,
    /// Journal entries of another generation belong to a tail that was cut, and never replay.
    pub generation: u32,
    pub start: Offset,
    pub end: Offset,
    /// Never empty. The last one takes appends.
    pub segments: Vec<Segment>,
    /// Each leader epoch that has batches here, and the offset of its first.
    pub epochs: Vec<(LeaderEpoch, Offset)>,
    pub producers: Producers,
    /// Set once the files were found corrupt: the offset that they must reach to count as whole.
    pub damaged_below: Option<Offset>,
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
    /// The segment and position up to which the files hold the log. The tail holds the rest.
    pub written: (Offset, Position),
    /// This many bytes at the end of the tail are in no journal write yet.
    pub uncommitted_bytes: usize,
    pub in_commit_queue: bool,
    /// A write that skips the journal is under way. Later appends wait for it, so that the journal
    /// never holds what follows a gap.
    pub bypassing: bool,
    /// When a reader was last at the tail, and how far it got.
    pub follower: Option<(Instant, Offset)>,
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
}

impl Summary {
    pub fn new(id: PartitionId, start: Offset) -> Self {
        Self {
            id,
            generation: 0,
            start,
            end: start,
            segments: vec![Segment::new(start)],
            epochs: Vec::new(),
            producers: Producers::default(),
            damaged_below: None,
        }
    }

    pub fn active(&self) -> &Segment {
        self.segments.last().expect("a log has a segment")
    }

    pub fn active_mut(&mut self) -> &mut Segment {
        self.segments.last_mut().expect("a log has a segment")
    }

    /// The place in `segments` of the one that would hold `offset`.
    pub fn segment_index(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.base <= offset).saturating_sub(1)
    }

    pub fn segment_mut(&mut self, base: Offset) -> Option<&mut Segment> {
        let index = self.segment_index(base);
        Some(&mut self.segments[index]).filter(|segment| segment.base == base)
    }

    /// The offset below which the segment at `index` holds the log.
    pub fn segment_end(&self, index: usize) -> Offset {
        self.segments.get(index + 1).map_or(self.end, |next| next.base)
    }

    pub fn roll(&mut self, base: Offset) {
        self.active_mut().index_peak();
        self.segments.push(Segment::new(base));
        self.end = base;
    }

    /// Accounts for a stamped batch at the end of the active segment.
    pub fn push(&mut self, batch: &BatchHeader, config: &LogConfig, now_ms: i64) {
        self.active_mut().push(batch, config.index_interval_bytes, now_ms);
        if self.epochs.last().is_none_or(|&(epoch, _)| epoch != batch.leader_epoch()) {
            self.epochs.push((batch.leader_epoch(), batch.base_offset()));
        }
        self.producers.record(batch, now_ms);
        self.end = batch.next_offset();
    }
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
    pub fn push(&mut self, batch: Bytes, epoch: LeaderEpoch, now_ms: i64) -> Appended {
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

    fn must_roll_before(&self, batch: &BatchHeader, now_ms: i64) -> bool {
        let active = self.summary.active();
        !active.is_empty()
            && (active.size.0 as usize + batch.size() > self.config.segment_bytes as usize
                || now_ms.saturating_sub(active.first_append_ms) >= self.config.segment_ms
                || !active.can_index(batch.last_offset(), batch.size()))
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
            written: (Offset(0), Position(0)),
            uncommitted_bytes: 0,
            in_commit_queue: false,
            bypassing: false,
            follower: None,
            observer: None,
        };
        Self { id, directory, state: RefCell::new(state), files: Mutex::default() }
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

    /// The epoch in which the record at `offset` was appended, if it has been.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        let summary = &self.state.borrow().summary;
        let begun = summary.epochs.partition_point(|&(_, first)| first <= offset);
        (offset < summary.end).then_some(summary.epochs[begun.checked_sub(1)?].0)
    }

    /// The bytes of all its batches.
    pub fn size_bytes(&self) -> u64 {
        self.state.borrow().summary.segments.iter().map(|it| u64::from(it.size.0)).sum()
    }

    pub fn configure(&self, config: LogConfig) {
        self.state.borrow_mut().config = config;
    }

    pub fn is_writable(&self) -> bool {
        self.status() == Status::Online
    }

    pub fn is_readable(&self) -> bool {
        matches!(self.status(), Status::Online | Status::Failed)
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

    fn notify(&self) {
        let observer = self.state.borrow().observer.as_ref().and_then(Weak::upgrade);
        if let Some(observer) = observer {
            observer.log_changed();
        }
    }
}
