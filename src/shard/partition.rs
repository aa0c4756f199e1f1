//! One replica on its shard: its log, its role, and the requests that wait for its high watermark.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::bell::{Bell, Watchers};
use super::replication::{Agenda, Replica, Tick};
use crate::ids::{LeaderEpoch, Offset};
use crate::replication::Trust;
use crate::runtime::Runtime;
use crate::storage::{AppendError, Appended, Log, LogObserver, ReadError, Room, Store};

/// Learns whether an append has been committed.
pub trait CommitObserver {
    fn failed(&self, ticket: usize, error: ResponseError);
}

/// Dropping it says that the append is committed, unless `failed` was called.
pub struct CommitWaiter {
    pub end: Offset,
    pub bytes: usize,
    pub observer: Rc<dyn CommitObserver>,
    pub ticket: usize,
}

pub struct Partition<R: Runtime> {
    pub store: Rc<Store<R>>,
    pub log: Rc<Log>,
    pub(super) replica: Replica<R>,
    /// It holds groups, whose commits may use the disk's reserve.
    pub(super) is_internal: Cell<bool>,
    watermark: Cell<Offset>,
    /// Each with the time at which it gives up on the followers.
    commits: RefCell<VecDeque<(CommitWaiter, Tick)>>,
    /// Those that wait only for this broker's disk.
    flushes: RefCell<VecDeque<CommitWaiter>>,
    /// Appended, and in none of `commits`. Fetches hear of them when the watermark next rises.
    unannounced_bytes: Cell<usize>,
    announced_start: Cell<Offset>,
    fetches: RefCell<Watchers>,
}

impl<R: Runtime> Partition<R> {
    pub fn new(store: Rc<Store<R>>, log: Rc<Log>, agenda: Rc<Agenda<R>>, trust: Trust) -> Rc<Self> {
        Rc::new_cyclic(|partition: &Weak<Self>| {
            log.observe(partition.clone());
            Self {
                replica: Replica::new(partition.clone(), agenda, trust),
                is_internal: Cell::new(false),
                watermark: Cell::new(log.stored_watermark()),
                announced_start: Cell::new(log.start_offset()),
                store,
                log,
                commits: RefCell::default(),
                flushes: RefCell::default(),
                unannounced_bytes: Cell::new(0),
                fetches: RefCell::default(),
            }
        })
    }

    /// Clients see nothing at or above this offset.
    pub fn high_watermark(&self) -> Offset {
        self.watermark.get()
    }

    /// What the disk can still take of this partition.
    pub fn room(&self) -> Room {
        let room = self.store.room();
        if self.is_internal.get() && room >= Room::ForGroups { Room::ForAll } else { room }
    }

    /// Checks that a client that knows of `epoch`, if of any, may read here. Returns the leader's.
    pub fn check_read(&self, epoch: Option<LeaderEpoch>) -> Result<LeaderEpoch, ResponseError> {
        let current = self.leads_in().ok_or(ResponseError::NotLeaderOrFollower)?;
        match epoch {
            Some(epoch) if epoch < current => Err(ResponseError::FencedLeaderEpoch),
            Some(epoch) if epoch > current => Err(ResponseError::UnknownLeaderEpoch),
            _ if !self.log.is_readable() => Err(ResponseError::KafkaStorageError),
            _ => Ok(current),
        }
    }

    pub fn read_error(&self, error: ReadError) -> ResponseError {
        match error {
            ReadError::Deleted => ResponseError::UnknownTopicOrPartition,
            ReadError::BelowStart => ResponseError::OffsetOutOfRange,
            // It is being mended, and this is the error that every client retries.
            ReadError::Corrupt if self.has_followers() || self.leads_in().is_none() => {
                ResponseError::NotLeaderOrFollower
            }
            ReadError::Corrupt => ResponseError::CorruptMessage,
            ReadError::Storage => ResponseError::KafkaStorageError,
        }
    }

    /// Appends as the leader of `epoch`. The followers get the batch while it is being flushed.
    pub fn append(
        &self,
        batch: &mut Bytes,
        epoch: LeaderEpoch,
        now_ms: i64,
    ) -> Result<Appended, AppendError> {
        self.store.append(&self.log, batch, epoch, now_ms).inspect(|_| self.feed_followers())
    }

    pub fn await_commit(&self, waiter: CommitWaiter, deadline: Tick) {
        if waiter.end <= self.high_watermark() {
            return;
        }
        match self.is_frozen() {
            true => self.fail(waiter, ResponseError::NotEnoughReplicasAfterAppend),
            false => self.commits.borrow_mut().push_back((waiter, deadline)),
        }
    }

    pub fn await_flush(&self, waiter: CommitWaiter) {
        self.unannounced_bytes.update(|bytes| bytes + waiter.bytes);
        if waiter.end > self.log.flushed_offset() {
            self.flushes.borrow_mut().push_back(waiter);
        }
    }

    /// Has `bell` hear, under `place`, of the next change that a fetch would show.
    pub fn watch(&self, bell: &Arc<Bell>, place: usize) {
        self.fetches.borrow_mut().add(bell, place);
    }

    pub(super) fn raise_watermark(&self, watermark: Offset) {
        if watermark <= self.watermark.get() {
            return;
        }
        self.watermark.set(watermark);
        let next = || self.commits.borrow_mut().pop_front_if(|(it, _)| it.end <= watermark);
        let bytes: usize = std::iter::from_fn(next).map(|(waiter, _)| waiter.bytes).sum();
        self.ring((bytes + self.unannounced_bytes.take()).max(1));
    }

    /// For a follower, whose log is about to change below its watermark or to begin above it.
    pub(super) fn confine_watermark(&self, least: Offset, most: Offset) {
        self.watermark.update(|watermark| watermark.max(least).min(most));
    }

    /// Answers those that wait for followers and whose deadline is at or before `now`.
    pub(super) fn give_up_on_commits(&self, now: Tick, error: ResponseError) {
        if self.commits.borrow().iter().any(|(_, deadline)| *deadline <= now) {
            let (late, rest) = self.commits.take().into_iter().partition(|it| it.1 <= now);
            self.commits.replace(rest);
            VecDeque::into_iter(late).for_each(|(waiter, _)| self.fail(waiter, error));
        }
    }

    /// Answers all that wait here, fetches too.
    pub(super) fn turn_away(&self, error: ResponseError) {
        let waiters =
            self.commits.take().into_iter().map(|(waiter, _)| waiter).chain(self.flushes.take());
        waiters.for_each(|waiter| waiter.observer.failed(waiter.ticket, error));
        self.ring(Bell::URGENT);
    }

    fn fail(&self, waiter: CommitWaiter, error: ResponseError) {
        self.unannounced_bytes.update(|bytes| bytes + waiter.bytes);
        waiter.observer.failed(waiter.ticket, error);
    }

    pub(super) fn ring(&self, bytes: usize) {
        self.fetches.borrow_mut().ring(bytes);
    }
}

impl<R: Runtime> LogObserver for Partition<R> {
    fn high_watermark(&self) -> Offset {
        self.high_watermark()
    }

    fn leads(&self) -> bool {
        self.leads_in().is_some()
    }

    fn is_watched(&self) -> bool {
        self.fetches.borrow().any()
    }

    fn damage_found(&self) {
        self.ask_for_mending();
    }

    fn log_changed(&self) {
        let flushed = self.log.flushed_offset();
        let next = || self.flushes.borrow_mut().pop_front_if(|waiter| waiter.end <= flushed);
        std::iter::from_fn(next).for_each(drop);
        self.follow_log();
        let start = self.log.start_offset();
        if self.announced_start.replace(start) != start {
            self.ring(0);
        }
        if self.log.is_deleted() {
            self.turn_away(ResponseError::UnknownTopicOrPartition);
        } else if !self.log.is_writable() {
            self.turn_away(ResponseError::KafkaStorageError);
        }
    }
}
