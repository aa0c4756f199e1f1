//! One partition on its shard: its log, and the requests that wait for its high watermark.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::{self, Arc};

use kafka_protocol::ResponseError;

use super::fetch::Bell;
use crate::ids::{LeaderEpoch, Offset};
use crate::runtime::Runtime;
use crate::storage::{Log, LogObserver, ReadError, Store};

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
    pub leader_epoch: Cell<LeaderEpoch>,
    commits: RefCell<VecDeque<CommitWaiter>>,
    fetches: RefCell<Vec<sync::Weak<Bell>>>,
}

impl<R: Runtime> Partition<R> {
    pub fn new(store: Rc<Store<R>>, log: Rc<Log>, leader_epoch: LeaderEpoch) -> Rc<Self> {
        Rc::new_cyclic(|partition: &Weak<Self>| {
            log.observe(partition.clone());
            Self {
                store,
                log,
                leader_epoch: Cell::new(leader_epoch),
                commits: RefCell::default(),
                fetches: RefCell::default(),
            }
        })
    }

    /// Clients see nothing at or above this offset.
    pub fn high_watermark(&self) -> Offset {
        self.log.flushed_offset()
    }

    /// Checks that a client that knows of `epoch`, if of any, may read here.
    pub fn check_read(&self, epoch: Option<LeaderEpoch>) -> Result<(), ResponseError> {
        let current = self.leader_epoch.get();
        match epoch {
            Some(epoch) if epoch < current => Err(ResponseError::FencedLeaderEpoch),
            Some(epoch) if epoch > current => Err(ResponseError::UnknownLeaderEpoch),
            _ if !self.log.is_readable() => Err(ResponseError::KafkaStorageError),
            _ => Ok(()),
        }
    }

    pub fn await_commit(&self, waiter: CommitWaiter) {
        if waiter.end > self.high_watermark() {
            self.commits.borrow_mut().push_back(waiter);
        }
    }

    /// Rings `bell` with what is committed from now on, for as long as its fetch waits.
    pub fn watch(&self, bell: &Arc<Bell>) {
        let mut fetches = self.fetches.borrow_mut();
        if fetches.len() == fetches.capacity() {
            fetches.retain(|bell| bell.strong_count() > 0);
            let live = fetches.len();
            fetches.reserve(live);
        }
        fetches.push(Arc::downgrade(bell));
    }

    fn ring(&self, bytes: usize) {
        self.fetches
            .borrow_mut()
            .retain(|bell| bell.upgrade().is_some_and(|bell| !bell.add(bytes)));
    }
}

impl<R: Runtime> LogObserver for Partition<R> {
    fn high_watermark(&self) -> Offset {
        self.high_watermark()
    }

    fn leads(&self) -> bool {
        true
    }

    fn log_changed(&self) {
        let watermark = self.high_watermark();
        let next = || self.commits.borrow_mut().pop_front_if(|waiter| waiter.end <= watermark);
        self.ring(std::iter::from_fn(next).map(|waiter| waiter.bytes).sum());
        if self.log.is_writable() {
            return;
        }
        let error = match self.log.is_deleted() {
            true => ResponseError::UnknownTopicOrPartition,
            false => ResponseError::KafkaStorageError,
        };
        self.commits.take().iter().for_each(|waiter| waiter.observer.failed(waiter.ticket, error));
        self.ring(Bell::URGENT);
    }
}

pub fn read_error(error: ReadError) -> ResponseError {
    match error {
        ReadError::Deleted => ResponseError::UnknownTopicOrPartition,
        ReadError::BelowStart => ResponseError::OffsetOutOfRange,
        ReadError::Corrupt => ResponseError::CorruptMessage,
        ReadError::Storage => ResponseError::KafkaStorageError,
    }
}
