//! Prints the batches and records of a `.log` file.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::ops::ControlFlow;
use std::path::{self, Path};
use std::str::FromStr;

use anyhow::{Context, bail};
use serde::Serialize;

use super::output::{Line, Output};
use super::segment::Segment;
use super::{Args, base_offset, groups};
use crate::ids::{LeaderEpoch, Offset, ProducerId};
use crate::record::{Batch, BatchHeader, Record, TimestampType};

pub fn dump(path: &Path, args: &Args, output: &mut Output) -> anyhow::Result<()> {
    let mut segment = Segment::open(path)?;
    output.remark(format_args!("Log starting offset: {}", base_offset(path)?))?;
    let mut previous: Option<Offset> = None;
    let mut gaps = Vec::new();
    loop {
        let position = segment.position();
        let Some(batch) = segment.next_batch(args.max_bytes.unwrap_or(u64::MAX))? else { break };
        let line = BatchLine::new(batch, position);
        output.line(&line)?;
        if !line.isvalid {
            output.note_damage();
        }
        if !args.deep_iteration && !args.prints_data() {
            continue;
        }
        let walked = batch.for_each_record(|record| {
            let before = previous.replace(record.offset);
            gaps.extend(before.filter(|&at| at + 1 != record.offset).zip(previous));
            let printed = RecordLine::new(batch.header(), record, args)
                .with_context(|| format!("offset {}", record.offset))
                .and_then(|line| Ok(output.line(&line)?));
            printed.map_or_else(ControlFlow::Break, ControlFlow::Continue)
        });
        match walked {
            Ok(None) => {}
            Ok(Some(error)) => return Err(error),
            Err(fault) => output.report(
                format_args!("Unreadable records in {}", path.display()),
                &[format!("  At position {position}, {fault}")],
            )?,
        }
    }

    if args.max_bytes.is_none() && !segment.rest_is_padding()? {
        let position = segment.position();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        output.line(&InvalidBytes { name, position, size: segment.size() - position })?;
        output.note_damage();
    }
    // Compaction leaves gaps, so they are no damage.
    if !gaps.is_empty() {
        output
            .warn(format_args!("Non-consecutive offsets in {}", path::absolute(path)?.display()))?;
    }
    for (before, after) in gaps {
        output.warn(format_args!("  {before} is followed by {after}"))?;
    }
    Ok(())
}

impl Args {
    fn prints_data(&self) -> bool {
        self.print_data_log
            || self.offsets_decoder
            || self.key_decoder_class.or(self.value_decoder_class).is_some()
    }
}

/// One of Kafka's classes for showing a key or a value.
#[derive(Clone, Copy)]
pub enum Decoder {
    String,
    Integer,
    Long,
}

impl FromStr for Decoder {
    type Err = anyhow::Error;

    fn from_str(class: &str) -> anyhow::Result<Self> {
        let packages = ["org.apache.kafka.tools.api.", "kafka.serializer."];
        match packages.iter().find_map(|package| class.strip_prefix(package)).unwrap_or(class) {
            "StringDecoder" => Ok(Self::String),
            "IntegerDecoder" => Ok(Self::Integer),
            "LongDecoder" => Ok(Self::Long),
            _ => bail!("expected StringDecoder, IntegerDecoder or LongDecoder"),
        }
    }
}

impl Decoder {
    fn decode(self, bytes: &[u8]) -> anyhow::Result<Cow<'_, str>> {
        let number = match self {
            Self::String => return Ok(String::from_utf8_lossy(bytes)),
            Self::Integer => bytes.try_into().map(i32::from_be_bytes).map(i64::from).ok(),
            Self::Long => bytes.try_into().map(i64::from_be_bytes).ok(),
        };
        let unfit = || format!("{} bytes are not the number that the decoder expects", bytes.len());
        Ok(number.with_context(unfit)?.to_string().into())
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BatchLine {
    base_offset: Offset,
    last_offset: Offset,
    count: i32,
    base_sequence: i32,
    last_sequence: i32,
    producer_id: ProducerId,
    producer_epoch: i16,
    partition_leader_epoch: LeaderEpoch,
    is_transactional: bool,
    is_control: bool,
    delete_horizon_ms: Option<i64>,
    position: u64,
    timestamp_type: TimestampType,
    max_timestamp: i64,
    size: usize,
    magic: i8,
    compresscodec: &'static str,
    crc: u32,
    isvalid: bool,
}

impl BatchLine {
    fn new(batch: Batch, position: u64) -> Self {
        let header = batch.header();
        Self {
            base_offset: header.base_offset(),
            last_offset: header.last_offset(),
            count: header.record_count(),
            base_sequence: header.base_sequence(),
            last_sequence: header.last_sequence(),
            producer_id: header.producer_id().unwrap_or(ProducerId(-1)),
            producer_epoch: header.producer_epoch(),
            partition_leader_epoch: header.leader_epoch(),
            is_transactional: header.is_transactional(),
            is_control: header.is_control(),
            delete_horizon_ms: header.delete_horizon_ms(),
            position,
            timestamp_type: header.timestamp_type(),
            max_timestamp: header.max_timestamp(),
            size: header.size(),
            magic: header.magic(),
            compresscodec: header.codec().name(),
            crc: header.checksum(),
            isvalid: batch.verify_checksum().is_ok(),
        }
    }
}

impl Line for BatchLine {
    const TYPE: &str = "batch";
}

impl Display for BatchLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "baseOffset: {} lastOffset: {}", self.base_offset, self.last_offset)?;
        write!(f, " count: {}", self.count)?;
        write!(f, " baseSequence: {} lastSequence: {}", self.base_sequence, self.last_sequence)?;
        write!(f, " producerId: {} producerEpoch: {}", self.producer_id, self.producer_epoch)?;
        write!(f, " partitionLeaderEpoch: {}", self.partition_leader_epoch)?;
        write!(f, " isTransactional: {} isControl: {}", self.is_transactional, self.is_control)?;
        match self.delete_horizon_ms {
            Some(horizon) => write!(f, " deleteHorizonMs: OptionalLong[{horizon}]")?,
            None => write!(f, " deleteHorizonMs: OptionalLong.empty")?,
        }
        write!(f, " position: {} {}: {}", self.position, self.timestamp_type, self.max_timestamp)?;
        write!(f, " size: {} magic: {}", self.size, self.magic)?;
        write!(f, " compresscodec: {} crc: {}", self.compresscodec, self.crc)?;
        write!(f, " isvalid: {}", self.isvalid)
    }
}

#[derive(Serialize)]
struct RecordLine<'a> {
    #[serde(flatten)]
    metadata: Option<Metadata<'a>>,
    #[serde(flatten)]
    data: Option<Data<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Metadata<'a> {
    offset: Offset,
    timestamp_type: TimestampType,
    timestamp: i64,
    key_size: i64,
    value_size: i64,
    sequence: i32,
    header_keys: Vec<Cow<'a, str>>,
    #[serde(flatten)]
    control: Option<Control>,
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum Control {
    EndOfTransaction { end_txn_marker: &'static str, coordinator_epoch: i32 },
    Other { control_type: i16 },
}

#[derive(Serialize)]
struct Data<'a> {
    key: Option<Cow<'a, str>>,
    payload: Option<Cow<'a, str>>,
}

impl<'a> RecordLine<'a> {
    fn new(batch: &BatchHeader, record: Record<'a>, args: &Args) -> anyhow::Result<Self> {
        let size = |field: Option<&[u8]>| field.map_or(-1, |bytes| bytes.len() as i64);
        let metadata = (!args.skip_record_metadata).then(|| Metadata {
            offset: record.offset,
            timestamp_type: batch.timestamp_type(),
            timestamp: record.timestamp,
            key_size: size(record.key),
            value_size: size(record.value),
            sequence: batch.sequence_at(record.offset),
            header_keys: record.headers().map(|h| String::from_utf8_lossy(h.key)).collect(),
            control: batch.is_control().then(|| Control::parse(record)).flatten(),
        });
        if !args.prints_data() || batch.is_control() {
            return Ok(Self { metadata, data: None });
        }
        if args.offsets_decoder {
            let (key, payload) = groups::decode(&record)?;
            let data = Data { key: Some(key.into()), payload: payload.map(Cow::from) };
            return Ok(Self { metadata, data: Some(data) });
        }
        let decode = |field: Option<&'a [u8]>, decoder: Option<Decoder>| {
            field.map(|bytes| decoder.unwrap_or(Decoder::String).decode(bytes)).transpose()
        };
        let key = decode(record.key, args.key_decoder_class)?;
        let payload = decode(record.value, args.value_decoder_class)?;
        Ok(Self { metadata, data: Some(Data { key, payload }) })
    }
}

impl Control {
    /// Key and value each begin with a version of two bytes.
    fn parse(record: Record) -> Option<Self> {
        let control_type = i16::from_be_bytes(*record.key?.get(2..)?.first_chunk()?);
        let end_txn_marker = match control_type {
            0 => "ABORT",
            1 => "COMMIT",
            _ => return Some(Self::Other { control_type }),
        };
        let coordinator_epoch = i32::from_be_bytes(*record.value?.get(2..)?.first_chunk()?);
        Some(Self::EndOfTransaction { end_txn_marker, coordinator_epoch })
    }
}

impl Line for RecordLine<'_> {
    const TYPE: &'static str = "record";
}

impl Display for RecordLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(metadata) = &self.metadata {
            metadata.fmt(f)?;
        }
        let Some(Data { key, payload }) = &self.data else { return Ok(()) };
        if let Some(key) = key {
            write!(f, "{} key: {key}", if self.metadata.is_some() { "" } else { "|" })?;
        }
        payload.iter().try_for_each(|payload| write!(f, " payload: {payload}"))
    }
}

impl Display for Metadata<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "| offset: {} {}: {}", self.offset, self.timestamp_type, self.timestamp)?;
        write!(f, " keySize: {} valueSize: {}", self.key_size, self.value_size)?;
        write!(f, " sequence: {} headerKeys: [{}]", self.sequence, self.header_keys.join(","))?;
        match self.control {
            Some(Control::EndOfTransaction { end_txn_marker, coordinator_epoch }) => {
                write!(f, " endTxnMarker: {end_txn_marker} coordinatorEpoch: {coordinator_epoch}")
            }
            Some(Control::Other { control_type }) => {
                write!(f, " controlType: UNKNOWN({control_type})")
            }
            None => Ok(()),
        }
    }
}

#[derive(Serialize)]
struct InvalidBytes<'a> {
    #[serde(skip)]
    name: Cow<'a, str>,
    position: u64,
    size: u64,
}

impl Line for InvalidBytes<'_> {
    const TYPE: &'static str = "invalidBytes";
}

impl Display for InvalidBytes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Found {} invalid bytes at the end of {}", self.size, self.name)
    }
}
