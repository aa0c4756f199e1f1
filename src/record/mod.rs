//! Kafka's record batches, in format v2: reading, building and validating them.
//!
//! A batch is a [`BatchHeader`] and then its records, compressed as a whole. It has the same bytes
//! in a request, on disk and in a reply, so this module works on borrowed bytes.

mod batch;
mod builder;
mod codec;
mod decompress;
mod filter;
mod header;
mod records;
mod validation;
mod varint;

pub use batch::{Batch, batches};
pub use builder::BatchBuilder;
pub use codec::{Codec, UnknownCodec};
pub use decompress::MAX_DECOMPRESSED_BYTES;
pub use header::{BatchHeader, HEADER_BYTES, NO_TIMESTAMP, TimestampType, stamp};
pub use records::{Header, Record};
pub use validation::{Rejection, Rules, validate, validate_within};

/// Why some bytes are not a batch.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    /// More bytes may complete it.
    #[error("the batch is cut short")]
    Truncated,
    #[error("the batch has magic byte {0}; only record format 2 (Kafka 0.11 and later) is read")]
    Magic(i8),
    #[error("the batch states an impossible length of {0} bytes")]
    Length(i32),
    #[error("the batch has base offset {base} and last offset delta {delta}, which is no range")]
    Offsets { base: i64, delta: i32 },
    #[error("the batch has compression type {0}, which is unknown")]
    Codec(u8),
    #[error("the batch is corrupt: it states CRC {stored}, but its bytes give {computed}")]
    Checksum { stored: u32, computed: u32 },
    #[error("the batch's records are not valid {codec}: {reason}")]
    Compression { codec: Codec, reason: String },
    #[error("the batch's records decompress to more than {0} bytes; send smaller batches")]
    Oversized(usize),
    #[error("record {0} of the batch is missing or malformed")]
    Record(i32),
    #[error("the batch states {0} records, which does not account for its bytes")]
    Count(i32),
}
