//! Whole batches, borrowed from a request or a log.

use std::ops::ControlFlow;

use super::decompress::{MAX_DECOMPRESSED_BYTES, with_decompressed};
use super::header::checksum_of;
use super::{BatchError, BatchHeader, HEADER_BYTES, Record, TimestampType, records};

/// One whole batch.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    header: &'a BatchHeader,
    bytes: &'a [u8],
}

impl<'a> Batch<'a> {
    /// The batch at the front of `bytes`. Neither its CRC nor its records are checked.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BatchError> {
        let header = BatchHeader::parse(bytes)?;
        match bytes.get(..header.size()) {
            Some(bytes) => Ok(Self { header, bytes }),
            None => Err(BatchError::Truncated),
        }
    }

    #[inline]
    pub fn header(&self) -> &'a BatchHeader {
        self.header
    }

    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    #[inline]
    pub fn verify_checksum(&self) -> Result<(), BatchError> {
        let (stored, computed) = (self.header.checksum(), checksum_of(self.bytes));
        if stored == computed { Ok(()) } else { Err(BatchError::Checksum { stored, computed }) }
    }

    /// Decompresses the records and visits them in order, until `visit` breaks with a value.
    pub fn for_each_record<T>(
        &self,
        mut visit: impl FnMut(Record<'_>) -> ControlFlow<T>,
    ) -> Result<Option<T>, BatchError> {
        let append_time = (self.header.timestamp_type() == TimestampType::LogAppendTime)
            .then(|| self.header.max_timestamp());
        self.with_records(|records| {
            records::walk(self.header, records, |mut record| {
                record.timestamp = append_time.unwrap_or(record.timestamp);
                visit(record)
            })
        })?
    }

    /// Lends `read` the encoded records, decompressed.
    #[inline]
    pub(super) fn with_records<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Result<T, BatchError> {
        self.with_records_within(MAX_DECOMPRESSED_BYTES, read)
    }

    #[inline]
    pub(super) fn with_records_within<T>(
        &self,
        limit: usize,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, BatchError> {
        with_decompressed(self.header.codec(), &self.bytes[HEADER_BYTES..], limit, read)
    }
}

/// The whole batches at the front of `bytes`, up to the first that is cut short or malformed.
pub fn batches(mut bytes: &[u8]) -> impl Iterator<Item = Batch<'_>> {
    std::iter::from_fn(move || {
        let batch = Batch::parse(bytes).ok()?;
        bytes = &bytes[batch.bytes.len()..];
        Some(batch)
    })
}
