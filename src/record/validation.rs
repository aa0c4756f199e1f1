//! Decides whether a producer's batch may enter a log, and corrects what a broker is to correct.

use std::ops::ControlFlow;

use bytes::{Bytes, BytesMut};
use kafka_protocol::ResponseError;

use super::builder::assemble;
use super::{
    Batch, BatchError, BatchHeader, Codec, MAX_DECOMPRESSED_BYTES, NO_TIMESTAMP, TimestampType,
    records,
};
use crate::ids::Offset;

/// What a topic's settings demand of a batch.
#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub max_batch_bytes: usize,
    pub timestamp_type: TimestampType,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    pub require_keys: bool,
    /// The codec to store batches in. `None` keeps the producer's.
    pub codec: Option<Codec>,
}

/// Why a batch is refused, as a Produce reply tells it.
#[derive(Clone, Debug, PartialEq)]
pub struct Rejection {
    pub error: ResponseError,
    pub message: String,
    /// The index of the record at fault, if the fault lies in one.
    pub record: Option<i32>,
}

/// Checks what a Produce request holds for one partition, and returns the batch to append: `records`
/// itself, unless its largest timestamp, timestamp type or codec had to change.
pub fn validate(records: Bytes, rules: &Rules, now_ms: i64) -> Result<Bytes, Rejection> {
    validate_within(records, rules, now_ms, MAX_DECOMPRESSED_BYTES)
}

/// The same for records that may decompress to `limit` bytes.
pub fn validate_within(
    records: Bytes,
    rules: &Rules,
    now_ms: i64,
    limit: usize,
) -> Result<Bytes, Rejection> {
    let batch = Batch::parse(&records)?;
    let sent = batch.header();
    if sent.size() != records.len() {
        return Err(invalid("a partition's records must be exactly one batch"));
    }
    if sent.base_offset() != Offset(0) {
        return Err(invalid(format!("the base offset is {}; expected 0", sent.base_offset())));
    }
    check_size(&records, rules)?;
    batch.verify_checksum()?;
    check_header(sent, rules)?;

    let codec = rules.codec.unwrap_or(sent.codec());
    let correction = batch.with_records_within(limit, |encoded| {
        let largest = check_records(sent, encoded, rules, now_ms)?;
        let max_timestamp = match rules.timestamp_type {
            TimestampType::CreateTime => largest,
            TimestampType::LogAppendTime => now_ms,
        };
        let stated = (sent.codec(), sent.timestamp_type(), sent.max_timestamp());
        if stated == (codec, rules.timestamp_type, max_timestamp) {
            return Ok(Correction::None);
        }
        let mut header = *sent;
        header.set_max_timestamp(rules.timestamp_type, max_timestamp);
        if codec == sent.codec() {
            return Ok(Correction::Header(header));
        }
        header.set_codec(codec);
        let recompressed = assemble(header, encoded);
        check_size(&recompressed, rules).map(|()| Correction::Batch(recompressed))
    })??;

    Ok(match correction {
        Correction::None => records,
        Correction::Header(header) => {
            let mut batch = BytesMut::from(records);
            header.seal(&mut batch);
            batch.freeze()
        }
        Correction::Batch(batch) => batch,
    })
}

/// What has to be replaced in a valid batch.
enum Correction {
    None,
    Header(BatchHeader),
    Batch(Bytes),
}

fn check_size(batch: &[u8], rules: &Rules) -> Result<(), Rejection> {
    let (size, limit) = (batch.len(), rules.max_batch_bytes);
    if size <= limit {
        return Ok(());
    }
    Err(reject(
        ResponseError::MessageTooLarge,
        format!("the batch takes {size} bytes, but the topic's max.message.bytes is {limit}"),
    ))
}

fn check_header(header: &BatchHeader, rules: &Rules) -> Result<(), Rejection> {
    let (count, offsets) = (header.record_count(), header.next_offset() - header.base_offset());
    if i64::from(count) != offsets {
        return Err(invalid(format!("the batch states {count} records for {offsets} offsets")));
    }
    if header.is_control() {
        return Err(invalid("clients may not write control batches"));
    }
    if let (Some(producer), sequence @ ..0) = (header.producer_id(), header.base_sequence()) {
        return Err(invalid(format!("producer {producer} sent the negative sequence {sequence}")));
    }
    // Where a topic keeps create times and the batch has a time, Kafka clears the flag instead.
    let forgiven =
        rules.timestamp_type == TimestampType::CreateTime && header.max_timestamp() != NO_TIMESTAMP;
    if header.timestamp_type() == TimestampType::LogAppendTime && !forgiven {
        let message = "a producer may not set the timestamp type to LogAppendTime";
        return Err(reject(ResponseError::InvalidTimestamp, message));
    }
    Ok(())
}

/// Checks every record, and returns the largest timestamp.
fn check_records(
    header: &BatchHeader,
    encoded: &[u8],
    rules: &Rules,
    now_ms: i64,
) -> Result<i64, Rejection> {
    let (earliest, latest) = match rules.timestamp_type {
        TimestampType::CreateTime => (
            now_ms.saturating_sub(rules.timestamp_before_max_ms),
            now_ms.saturating_add(rules.timestamp_after_max_ms),
        ),
        TimestampType::LogAppendTime => (i64::MIN, i64::MAX),
    };
    let mut largest = NO_TIMESTAMP;
    let mut index = 0;
    // The walk goes on past these faults: Kafka reports bad framing first, then a bad timestamp.
    let (mut untimely, mut keyless) = (None, None);
    let misnumbered = records::walk(header, encoded, |record| {
        if record.offset != Offset(index.into()) {
            return ControlFlow::Break(record.offset);
        }
        let timestamp = record.timestamp;
        if rules.require_keys && record.key.is_none() {
            keyless.get_or_insert(index);
        } else if !(earliest..=latest).contains(&timestamp) && timestamp != NO_TIMESTAMP {
            untimely.get_or_insert((index, timestamp));
        }
        largest = largest.max(timestamp);
        index += 1;
        ControlFlow::Continue(())
    })?;

    if let Some(delta) = misnumbered {
        let message = format!("record {index} has offset delta {delta}; expected {index}");
        return Err(invalid(message).at(index));
    }
    if let Some((index, timestamp)) = untimely {
        let message = format!(
            "record {index} has timestamp {timestamp}; the topic takes {earliest} to {latest}"
        );
        return Err(reject(ResponseError::InvalidTimestamp, message).at(index));
    }
    if let Some(index) = keyless {
        let message = format!("record {index} has no key, which a compacted topic requires");
        return Err(invalid(message).at(index));
    }
    Ok(largest)
}

#[cold]
fn reject(error: ResponseError, message: impl ToString) -> Rejection {
    Rejection { error, message: message.to_string(), record: None }
}

#[cold]
fn invalid(message: impl ToString) -> Rejection {
    reject(ResponseError::InvalidRecord, message)
}

impl Rejection {
    fn at(self, record: i32) -> Self {
        Self { record: Some(record), ..self }
    }
}

impl From<BatchError> for Rejection {
    /// Clients retry a corrupt message, so that code is for damage that may have come about on the way.
    #[cold]
    fn from(fault: BatchError) -> Self {
        match fault {
            BatchError::Record(index) => invalid(fault).at(index),
            BatchError::Truncated
            | BatchError::Magic(0 | 1)
            | BatchError::Offsets { .. }
            | BatchError::Compression { .. }
            | BatchError::Count(_) => invalid(fault),
            BatchError::Magic(_) | BatchError::Length(_) | BatchError::Checksum { .. } => {
                reject(ResponseError::CorruptMessage, fault)
            }
            BatchError::Codec(_) => reject(ResponseError::UnsupportedCompressionType, fault),
            BatchError::Oversized(_) => reject(ResponseError::MessageTooLarge, fault),
        }
    }
}
