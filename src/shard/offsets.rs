//! Answers which offset a partition has at its ends, or at a time, and moves its start.

use std::time::Duration;

use kafka_protocol::ResponseError;

use super::Shard;
use crate::ids::{LeaderEpoch, Offset, PartitionId};
use crate::runtime::Runtime;
use crate::storage::Found;

const DELETION_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub enum OffsetQuery {
    Earliest,
    Latest,
    LargestTimestamp,
    FirstAtOrAfter(i64),
}

impl<R: Runtime> Shard<R> {
    pub async fn find_offset(
        &self,
        id: PartitionId,
        epoch: Option<LeaderEpoch>,
        query: OffsetQuery,
    ) -> Result<Option<Found>, ResponseError> {
        let partition = self.partition(id)?;
        let current = partition.check_read(epoch)?;
        match query {
            OffsetQuery::Earliest => {}
            _ if partition.is_stranded() => return Err(ResponseError::NotLeaderOrFollower),
            _ if !partition.knows_the_end() => return Err(ResponseError::OffsetNotAvailable),
            _ => {}
        }
        let (store, log, until) = (&partition.store, &partition.log, partition.high_watermark());
        let end = |offset| {
            let leader_epoch = log.epoch_at(offset).unwrap_or(current);
            Some(Found { offset, timestamp: -1, leader_epoch })
        };
        let found = match query {
            OffsetQuery::Earliest => Ok(end(log.start_offset())),
            OffsetQuery::Latest => Ok(end(until)),
            OffsetQuery::LargestTimestamp => store.find_largest_timestamp(log, until).await,
            OffsetQuery::FirstAtOrAfter(timestamp) => store.find_time(log, timestamp, until).await,
        };
        found.map_err(|error| partition.read_error(error))
    }

    /// The last epoch up to `wanted`, and where it ends. An epoch that has not begun has no end.
    pub fn find_epoch_end(
        &self,
        id: PartitionId,
        known: Option<LeaderEpoch>,
        wanted: LeaderEpoch,
    ) -> Result<Option<(LeaderEpoch, Offset)>, ResponseError> {
        let partition = self.partition(id)?;
        let current = partition.check_read(known)?;
        Ok((LeaderEpoch(0)..=current).contains(&wanted).then(|| {
            let (last_written, end) = partition.log.epoch_end(wanted);
            // The current epoch counts even before its first batch.
            (last_written.filter(|_| wanted < current).unwrap_or(wanted), end)
        }))
    }

    /// Deletes the records below `start`, or all that are committed, on every replica in sync.
    /// Returns the log's start.
    pub async fn delete_records(
        &self,
        id: PartitionId,
        start: Option<Offset>,
    ) -> Result<Offset, ResponseError> {
        let partition = self.partition(id)?;
        let epoch = partition.leads_in();
        if !partition.knows_the_end() {
            return Err(ResponseError::NotLeaderOrFollower);
        }
        let start = start.unwrap_or(partition.high_watermark());
        if !(Offset(0)..=partition.high_watermark()).contains(&start) {
            return Err(ResponseError::OffsetOutOfRange);
        }
        partition.delete_on_followers(start);
        if partition.store.delete_records(&partition.log, start).await.is_err() {
            return self.partition(id).and(Err(ResponseError::KafkaStorageError));
        }
        let (began, mut pause) = (self.runtime.now(), Duration::from_millis(1));
        while self.runtime.now() - began < DELETION_PATIENCE {
            if self.partition(id)?.leads_in() != epoch {
                return Err(ResponseError::NotLeaderOrFollower);
            }
            if partition.delete_on_followers(start) == Some(true) {
                return Ok(partition.log.start_offset());
            }
            self.runtime.sleep(pause).await;
            pause = (2 * pause).min(Duration::from_millis(100));
        }
        Err(ResponseError::RequestTimedOut)
    }
}
