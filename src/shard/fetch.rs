//! Reads one fetch's share of this shard's partitions, and wakes the fetch when more has come.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;

use futures_util::future::join_all;
use futures_util::task::AtomicWaker;
use kafka_protocol::ResponseError;
use tokio::sync::oneshot;

use super::Shard;
use super::partition::Partition;
use crate::ids::{LeaderEpoch, Offset, PartitionId};
use crate::runtime::Runtime;
use crate::storage::{Reading, Records};

pub struct FetchTarget {
    pub partition: PartitionId,
    pub leader_epoch: Option<LeaderEpoch>,
    pub offset: Offset,
    pub max_bytes: usize,
    /// The partition's place in its fetch.
    pub place: usize,
}

#[derive(Clone, Copy)]
pub struct FetchLimits {
    pub min_bytes: usize,
    pub max_bytes: usize,
}

#[derive(Clone)]
pub struct Fetched {
    pub error: Option<ResponseError>,
    pub high_watermark: Offset,
    pub log_start: Offset,
    pub records: Records,
    /// What counts towards the fetch's `min_bytes`.
    pub available_bytes: usize,
}

impl Fetched {
    /// A partition with more than fits counts as full, since waiting would bring it nothing.
    fn fill(&mut self, reading: Reading, max_bytes: usize) {
        let cut_short = reading.next < self.high_watermark;
        self.available_bytes = reading.records.bytes().max(if cut_short { max_bytes } else { 0 });
        self.records = reading.records;
    }

    fn empty(high_watermark: Offset, log_start: Offset) -> Self {
        Self {
            error: None,
            high_watermark,
            log_start,
            records: Records::default(),
            available_bytes: 0,
        }
    }

    pub fn failed(error: ResponseError) -> Self {
        Self { error: Some(error), ..Self::empty(Offset(-1), Offset(-1)) }
    }
}

/// Counts the bytes that a waiting fetch could return, on any shard, and wakes it at enough.
pub struct Bell {
    wanted_bytes: u64,
    bytes: AtomicU64,
    waker: AtomicWaker,
}

impl Bell {
    /// More than any fetch can wait for.
    pub const URGENT: usize = i32::MAX as usize;

    pub fn new(wanted_bytes: usize) -> Arc<Self> {
        let wanted_bytes = wanted_bytes as u64;
        Arc::new(Self { wanted_bytes, bytes: AtomicU64::new(0), waker: AtomicWaker::new() })
    }

    /// Returns whether there is enough now.
    pub fn add(&self, bytes: usize) -> bool {
        let enough = self.bytes.fetch_add(bytes as u64, Ordering::AcqRel) + bytes as u64
            >= self.wanted_bytes;
        if enough {
            self.waker.wake();
        }
        enough
    }

    pub async fn rung(&self) {
        poll_fn(|cx| {
            self.waker.register(cx.waker());
            let enough = self.bytes.load(Ordering::Acquire) >= self.wanted_bytes;
            if enough { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

impl<R: Runtime> Shard<R> {
    /// Answers with each target's place and result. The limits hold as though the fetch had no other
    /// shard, so the caller trims the sum. If there is too little, `bell` hears of what follows.
    pub fn fetch(
        &self,
        targets: Vec<FetchTarget>,
        limits: FetchLimits,
        bell: Option<Arc<Bell>>,
        reply: oneshot::Sender<Vec<(usize, Fetched)>>,
    ) {
        let mut results = Vec::with_capacity(targets.len());
        let mut from_disk = Vec::new();
        let mut watched = Vec::new();
        // What is in hand, and what that becomes at most once the disk has been read.
        let (mut ready_bytes, mut claimed_bytes) = (0, 0);
        for target in &targets {
            let partition = match self.fetchable(target) {
                Ok(partition) => partition,
                Err(error) => {
                    results.push((target.place, Fetched::failed(error)));
                    continue;
                }
            };
            let (store, log) = (&partition.store, &partition.log);
            let high_watermark = partition.high_watermark();
            let mut result = Fetched::empty(high_watermark, log.start_offset());
            let room = target.max_bytes.min(limits.max_bytes.saturating_sub(claimed_bytes));
            let mut reading = Reading::new(target.offset, high_watermark, room, claimed_bytes == 0);
            store.read_memory(log, &mut reading);
            if reading.is_done() {
                result.fill(reading, target.max_bytes);
                ready_bytes += result.available_bytes;
                claimed_bytes += result.records.bytes();
            } else {
                claimed_bytes += room.min(store.bytes_from_at_most(log, target.offset)).max(1);
                from_disk.push((results.len(), partition.clone(), reading));
            }
            results.push((target.place, result));
            watched.push(partition);
        }
        if let Some(bell) = bell.filter(|_| ready_bytes < limits.min_bytes) {
            watched.iter().for_each(|partition| partition.watch(&bell));
        }
        if from_disk.is_empty() {
            return drop(reply.send(results));
        }
        self.runtime.spawn(async move {
            let reads = from_disk.into_iter().map(async |(index, partition, mut reading)| {
                let outcome = partition.store.read(&partition.log, &mut reading).await;
                (index, outcome.map(|()| reading).map_err(|it| partition.read_error(it)))
            });
            for (index, outcome) in join_all(reads).await {
                match outcome {
                    Ok(reading) => results[index].1.fill(reading, targets[index].max_bytes),
                    Err(error) => results[index].1 = Fetched::failed(error),
                }
            }
            let _ = reply.send(results);
        });
    }

    fn fetchable(&self, target: &FetchTarget) -> Result<Rc<Partition<R>>, ResponseError> {
        let partition = self.partition(target.partition)?;
        partition.check_read(target.leader_epoch)?;
        // Every reply has the watermark, and this is the error that every client retries.
        if !partition.can_answer_at(target.offset) {
            return Err(ResponseError::NotLeaderOrFollower);
        }
        let in_range = partition.log.start_offset()..=partition.log.end_offset();
        in_range
            .contains(&target.offset)
            .then_some(partition)
            .ok_or(ResponseError::OffsetOutOfRange)
    }
}
