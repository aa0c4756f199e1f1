//! One partition's share of a Fetch reply, and which of its records an application sees.

use std::collections::HashSet;
use std::ops::ControlFlow;

use bytes::Bytes;
use kafka_protocol::messages::fetch_response::PartitionData;

use crate::client::TopicPartition;
use crate::ids::{Offset, ProducerId};
use crate::record::{Batch, BatchError, BatchHeader, Record, batches};

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}-{} at offset {offset}: {problem}", partition.0.as_str(), partition.1)]
pub struct Unreadable {
    partition: TopicPartition,
    offset: Offset,
    problem: BatchError,
}

pub struct Fetched {
    pub partition: TopicPartition,
    /// The offset that was asked for. The first batch may begin before it.
    from: Offset,
    records: Bytes,
    /// Where each aborted transaction begins, in order.
    aborted: Vec<(Offset, ProducerId)>,
}

impl Fetched {
    pub(super) fn new(partition: TopicPartition, from: Offset, data: PartitionData) -> Fetched {
        let aborted = data.aborted_transactions.iter().flatten();
        let mut aborted: Vec<_> =
            aborted.map(|it| (Offset(it.first_offset), ProducerId(it.producer_id.0))).collect();
        aborted.sort();
        Fetched { partition, from, records: data.records.unwrap_or_default(), aborted }
    }

    /// Where the next fetch begins.
    pub fn next_offset(&self) -> Offset {
        batches(&self.records).last().map_or(self.from, |batch| batch.header().next_offset())
    }

    /// Whether there is nothing to read, not even damage. A reply's last batch may be cut short.
    pub(super) fn is_empty(&self) -> bool {
        matches!(Batch::parse(&self.records), Err(BatchError::Truncated))
    }

    /// Visits the records in order, without transaction markers and aborted transactions, until
    /// `visit` breaks with a value.
    pub fn for_each_record<T>(
        &self,
        mut visit: impl FnMut(&BatchHeader, Record<'_>) -> ControlFlow<T>,
    ) -> Result<Option<T>, Unreadable> {
        let unreadable =
            |offset, problem| Unreadable { partition: self.partition.clone(), offset, problem };
        // Damage further on is met at the front of the next fetch.
        Batch::parse(&self.records).map_err(|problem| unreadable(self.from, problem))?;

        let mut upcoming = self.aborted.iter().peekable();
        let mut aborting = HashSet::new();
        for batch in batches(&self.records) {
            let header = batch.header();
            let unreadable = |problem| unreadable(header.base_offset(), problem);
            batch.verify_checksum().map_err(unreadable)?;
            while let Some((_, producer)) = upcoming.next_if(|it| it.0 <= header.last_offset()) {
                aborting.insert(Some(*producer));
            }
            if header.is_control() {
                aborting.remove(&header.producer_id());
                continue;
            }
            if header.is_transactional() && aborting.contains(&header.producer_id()) {
                continue;
            }
            let found = batch.for_each_record(|record| match record.offset >= self.from {
                true => visit(header, record),
                false => ControlFlow::Continue(()),
            });
            if let Some(found) = found.map_err(unreadable)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offsets 380 to 999, then two transactions of one record: 1000 and 1002, with their markers.
    const LOG: &[u8] =
        include_bytes!("../../../tests/kafka-files/orders-0/00000000000000000380.log");

    fn offsets(log: &[u8], from: i64, aborted: &[i64]) -> Result<Vec<i64>, Unreadable> {
        let fetched = Fetched {
            partition: Default::default(),
            from: Offset(from),
            records: Bytes::copy_from_slice(log),
            aborted: aborted.iter().map(|&first| (Offset(first), ProducerId(4))).collect(),
        };
        let mut offsets = Vec::new();
        fetched.for_each_record(|_, record| {
            offsets.push(record.offset.0);
            ControlFlow::<()>::Continue(())
        })?;
        Ok(offsets)
    }

    #[test]
    fn markers_and_records_before_the_wanted_offset_are_hidden() {
        assert_eq!(offsets(LOG, 998, &[]).unwrap(), [998, 999, 1000, 1002]);
    }

    #[test]
    fn an_aborted_transaction_is_hidden_and_its_producers_others_are_not() {
        assert_eq!(offsets(LOG, 999, &[1000]).unwrap(), [999, 1002]);
        assert_eq!(offsets(LOG, 999, &[1002]).unwrap(), [999, 1000]);
    }

    #[test]
    fn a_damaged_batch_is_an_error_that_names_its_offset() {
        for damaged_byte in [16, 100] {
            let mut log = LOG.to_vec();
            log[damaged_byte] ^= 3;
            assert_eq!(offsets(&log, 380, &[]).unwrap_err().offset, Offset(380));
        }
    }
}
