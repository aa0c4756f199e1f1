//! Builds batches.

use bytes::Bytes;

use super::{BatchHeader, Codec, HEADER_BYTES, Header, records};
use crate::ids::ProducerId;

/// Gathers records into a batch as a producer sends it.
#[derive(Clone, Debug)]
pub struct BatchBuilder {
    header: BatchHeader,
    /// Room for the header, then the uncompressed records.
    bytes: Vec<u8>,
}

impl BatchBuilder {
    pub fn new(codec: Codec) -> Self {
        let mut header = BatchHeader::empty();
        header.set_codec(codec);
        Self { header, bytes: vec![0; HEADER_BYTES] }
    }

    /// Makes this the batch of an idempotent producer.
    #[must_use]
    pub fn with_producer(mut self, id: ProducerId, epoch: i16, base_sequence: i32) -> Self {
        self.header.set_producer(id, epoch, base_sequence);
        self
    }

    pub fn push(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header<'_>],
    ) {
        self.header.add_record(timestamp);
        let offset_delta = self.header.last_offset_delta();
        let timestamp_delta = timestamp.wrapping_sub(self.header.base_timestamp());
        records::put(&mut self.bytes, offset_delta, timestamp_delta, key, value, headers);
    }

    pub fn record_count(&self) -> i32 {
        self.header.record_count()
    }

    /// The size of the batch so far, before compression.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Compresses and seals the batch. Brokers refuse one without records.
    ///
    /// # Panics
    /// If the batch reaches 2 GiB, which its header cannot express.
    pub fn finish(mut self) -> Bytes {
        if self.header.codec() != Codec::None {
            return assemble(self.header, &self.bytes[HEADER_BYTES..]);
        }
        self.header.seal(&mut self.bytes);
        self.bytes.into()
    }
}

/// Makes a batch of `header` and uncompressed `records`, in the codec that the header names.
pub(super) fn assemble(header: BatchHeader, records: &[u8]) -> Bytes {
    let mut batch = vec![0; HEADER_BYTES];
    header.codec().compress(records, &mut batch).expect("compressing into memory cannot fail");
    header.seal(&mut batch);
    // Room was made for the worst case, and a batch may stay in memory for long.
    batch.into_boxed_slice().into()
}
