//! One partition's unacknowledged records, in batches and in order. It does no I/O.
//!
//! After a failure the queue stalls: replies to the batches behind the failed one mean nothing, and
//! once they are in, all are sent again. The broker knows duplicates by their sequence numbers.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use bytes::Bytes;

use crate::ids::ProducerId;
use crate::record::{Batch, BatchBuilder, Codec, HEADER_BYTES, Header};

/// The most that a record's lengths, deltas and attributes take.
const RECORD_OVERHEAD_BYTES: usize = 36;
const HEADER_OVERHEAD_BYTES: usize = 10;

/// A record to be sent.
#[derive(Clone, Copy)]
pub struct NewRecord<'a> {
    pub timestamp_ms: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [Header<'a>],
}

impl NewRecord<'_> {
    /// A bound on what the record adds to a batch.
    pub(super) fn size(&self) -> usize {
        let size = |field: Option<&[u8]>| field.map_or(0, <[u8]>::len);
        let header = |it: &Header| HEADER_OVERHEAD_BYTES + it.key.len() + size(it.value);
        let headers: usize = self.headers.iter().map(header).sum();
        RECORD_OVERHEAD_BYTES + size(self.key) + size(self.value) + headers
    }
}

/// What makes a producer idempotent.
#[derive(Clone, Copy)]
pub struct Identity {
    pub id: ProducerId,
    pub epoch: i16,
}

struct Sealed {
    bytes: Bytes,
    uncompressed_bytes: usize,
}

impl Sealed {
    fn batch(&self) -> Batch<'_> {
        Batch::parse(&self.bytes).expect("the batch was built here")
    }
}

pub struct Queue {
    codec: Codec,
    identity: Option<Identity>,
    batch_bytes: usize,
    open: Option<BatchBuilder>,
    sealed: VecDeque<Sealed>,
    sealed_bytes: usize,
    next_sequence: i32,
    /// How many of the sealed batches, from the front, are in flight.
    sent: usize,
    /// Whether the last reply was a success. Until then one batch goes at a time, since a broker
    /// that has no state for this producer would let the second overtake a first that failed.
    is_flowing: bool,
    is_stalled: bool,
}

impl Queue {
    pub fn new(codec: Codec, identity: Option<Identity>, batch_bytes: usize) -> Queue {
        Queue {
            codec,
            identity,
            batch_bytes,
            open: None,
            sealed: VecDeque::new(),
            sealed_bytes: 0,
            next_sequence: 0,
            sent: 0,
            is_flowing: false,
            is_stalled: false,
        }
    }

    pub fn push(&mut self, record: NewRecord<'_>) {
        if self.open.as_ref().is_some_and(|open| open.size() + record.size() > self.batch_bytes) {
            self.seal();
        }
        let open = self.open.get_or_insert_with(|| {
            let batch = BatchBuilder::new(self.codec);
            match self.identity {
                Some(Identity { id, epoch }) => batch.with_producer(id, epoch, self.next_sequence),
                None => batch,
            }
        });
        open.push(record.timestamp_ms, record.key, record.value, record.headers);
        self.next_sequence = self.next_sequence.wrapping_add(1) & i32::MAX;
    }

    fn seal(&mut self) {
        if let Some(open) = self.open.take() {
            self.sealed_bytes += open.size();
            self.sealed.push_back(Sealed { uncompressed_bytes: open.size(), bytes: open.finish() });
        }
    }

    /// The size of what has not been acknowledged, before compression.
    pub fn size(&self) -> usize {
        self.sealed_bytes + self.open.as_ref().map_or(0, BatchBuilder::size)
    }

    /// The batch to send now, if any. One that is not full goes only when nothing is in flight, so
    /// that a lone record never waits and a stream fills its batches.
    pub fn due(&mut self, window: usize) -> Option<&Bytes> {
        if self.is_stalled || self.sent >= if self.is_flowing { window } else { 1 } {
            return None;
        }
        if self.sealed.is_empty() {
            self.seal();
        }
        self.sealed.get(self.sent).map(|sealed| &sealed.bytes)
    }

    /// Notes that the batch which [`Queue::due`] returned is on its way.
    pub fn mark_sent(&mut self) {
        self.sent += 1;
    }

    /// Lets go of the oldest batch in flight, and returns how many records it held.
    pub fn release(&mut self) -> i32 {
        let oldest = self.sealed.pop_front().expect("a reply is for a batch in flight");
        self.sealed_bytes -= oldest.uncompressed_bytes;
        self.sent -= 1;
        self.is_flowing = true;
        oldest.batch().header().record_count()
    }

    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    pub fn stall(&mut self) {
        (self.is_stalled, self.is_flowing, self.sent) = (true, false, 0);
    }

    /// Ends a stall. Nothing may be in flight.
    pub fn resume(&mut self) {
        self.is_stalled = false;
    }

    /// Builds the batches anew after the broker has refused the oldest as too large: smaller, or
    /// without that batch if it is a single record, whose size is then returned.
    pub fn repack(&mut self) -> Option<usize> {
        self.seal();
        let mut old = std::mem::take(&mut self.sealed);
        self.sealed_bytes = 0;
        let refused = old.front()?;
        let (header, size) = (*refused.batch().header(), refused.uncompressed_bytes);
        self.next_sequence = header.base_sequence();
        let is_hopeless = header.record_count() == 1;
        if is_hopeless {
            old.pop_front();
        } else {
            self.batch_bytes = size / 2;
        }
        for sealed in old {
            let pushed = sealed.batch().for_each_record(|record| {
                let headers = &record.headers().collect::<Vec<_>>();
                let (key, value) = (record.key, record.value);
                self.push(NewRecord { timestamp_ms: record.timestamp, key, value, headers });
                ControlFlow::<()>::Continue(())
            });
            pushed.expect("the batch was built here");
        }
        is_hopeless.then_some(size - HEADER_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A queue whose batches hold four records, and that has the values `0..records`.
    fn queue_of(records: u8) -> Queue {
        let identity = Identity { id: ProducerId(7), epoch: 0 };
        let mut queue = Queue::new(Codec::Lz4, Some(identity), 4_500);
        for value in 0..records {
            let value = Some(&[value; 1_000][..]);
            queue.push(NewRecord { timestamp_ms: 1, key: None, value, headers: &[] });
        }
        queue
    }

    /// Sends what is due, and returns each batch's first sequence and its values.
    fn send(queue: &mut Queue) -> Vec<(i32, Vec<u8>)> {
        let mut sent = Vec::new();
        while let Some(bytes) = queue.due(3) {
            let (batch, mut values) = (Batch::parse(bytes).unwrap(), Vec::new());
            let visited = batch.for_each_record(|record| {
                values.push(record.value.unwrap()[0]);
                ControlFlow::<()>::Continue(())
            });
            visited.unwrap();
            sent.push((batch.header().base_sequence(), values));
            queue.mark_sent();
        }
        sent
    }

    #[test]
    fn batches_are_pipelined_only_after_one_has_succeeded() {
        let mut queue = queue_of(30);
        assert_eq!(send(&mut queue).len(), 1);
        queue.release();
        assert_eq!(send(&mut queue).len(), 3);
    }

    #[test]
    fn a_partial_batch_waits_only_while_another_is_in_flight() {
        let mut queue = queue_of(5);
        assert_eq!(send(&mut queue), [(0, vec![0, 1, 2, 3])]);
        queue.release();
        assert_eq!(send(&mut queue), [(4, vec![4])]);
        queue.release();
        assert_eq!(queue.size(), 0);
    }

    #[test]
    fn a_retry_sends_the_same_batches_in_the_same_order() {
        let mut queue = queue_of(30);
        send(&mut queue);
        queue.release();
        let first_attempt = send(&mut queue);
        queue.stall();
        assert_eq!(send(&mut queue), []);
        queue.resume();
        assert_eq!(send(&mut queue), first_attempt[..1]);
        queue.release();
        assert_eq!(send(&mut queue)[..2], first_attempt[1..]);
    }

    #[test]
    fn repacking_halves_a_refused_batch_and_leaves_no_gap_for_a_dropped_record() {
        let mut queue = queue_of(6);
        let mut refuse = || {
            queue.stall();
            let dropped = queue.repack();
            queue.resume();
            (dropped.is_some(), send(&mut queue))
        };
        assert_eq!(refuse(), (false, vec![(0, vec![0])]));
        assert_eq!(refuse(), (true, vec![(0, vec![1])]));
    }

    #[test]
    fn sequences_wrap_to_zero() {
        let mut queue = queue_of(0);
        queue.next_sequence = i32::MAX;
        queue.push(NewRecord { timestamp_ms: 1, key: None, value: None, headers: &[] });
        assert_eq!(queue.next_sequence, 0);
    }
}
