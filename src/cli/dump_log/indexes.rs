//! Prints a segment's indexes, and checks them against its log.

use std::fmt::{self, Display};
use std::fs;
use std::path::{self, Path};

use anyhow::{Context, ensure};
use serde::Serialize;
use zerocopy::FromBytes;
use zerocopy::big_endian::{I16, I64};

use super::output::{Line, Output};
use super::segment::Segment;
use super::{Args, base_offset};
use crate::ids::{Offset, Position, ProducerId};
use crate::record::NO_TIMESTAMP;
use crate::storage::index::{Index, OffsetEntry, TimeEntry};

/// An entry of a `.txnindex` file: one aborted transaction.
#[derive(FromBytes)]
#[repr(C)]
struct TransactionEntry {
    version: I16,
    producer_id: I64,
    first_offset: I64,
    last_offset: I64,
    last_stable_offset: I64,
}

pub fn dump_offsets(path: &Path, args: &Args, output: &mut Output) -> anyhow::Result<()> {
    let bytes = read::<OffsetEntry>(path)?;
    let (base, mut log) = (base_offset(path)?, open_log(path)?);
    if bytes.is_empty() {
        return Ok(output.remark(format_args!("{} is empty.", path.display()))?);
    }
    if args.index_sanity_check {
        decode(base, &log, &bytes, &[])?;
        return Ok(output.remark(format_args!("{} passed sanity check.", path.display()))?);
    }
    let mut mismatches = Vec::new();
    for entry in entries::<OffsetEntry>(&bytes) {
        let offset = base + i64::from(entry.relative_offset.get());
        log.seek(entry.position.get().into())?;
        let found = log.next_header()?.map_or(Offset(-1), |batch| batch.last_offset());
        if found != offset {
            mismatches.push(format!("  Index offset: {offset}, log offset: {found}"));
        }
        if !args.verify_index_only {
            output.line(&OffsetLine { offset, position: Position(entry.position.get()) })?;
        }
    }
    let file = path::absolute(path)?;
    Ok(output.report(format_args!("Mismatches in :{}", file.display()), &mismatches)?)
}

pub fn dump_times(path: &Path, args: &Args, output: &mut Output) -> anyhow::Result<()> {
    let bytes = read::<TimeEntry>(path)?;
    let (base, mut log) = (base_offset(path)?, open_log(path)?);
    if args.index_sanity_check {
        decode(base, &log, &[], &bytes)?;
        return Ok(output.remark(format_args!("{} passed sanity check.", path.display()))?);
    }
    let offsets_path = path.with_extension("index");
    let offsets = read::<OffsetEntry>(&offsets_path)
        .and_then(|offsets| decode(base, &log, &offsets, &[]))
        .with_context(|| format!("cannot check it with {}", offsets_path.display()))?;

    let (mut mismatches, mut disorder, mut missing) = (Vec::new(), Vec::new(), Vec::new());
    let mut previous = NO_TIMESTAMP;
    for entry in entries::<TimeEntry>(&bytes) {
        let offset = base + i64::from(entry.relative_offset.get());
        let timestamp = entry.timestamp.get();
        log.seek(offsets.floor(offset).map_or(0, |(_, position)| position.0.into()))?;
        let batch = loop {
            match log.next_header()? {
                Some(batch) if batch.last_offset() < offset => {}
                reached => break reached,
            }
        };
        let found = batch.map_or(Offset(-1), |batch| batch.last_offset());
        let largest = batch.map_or(NO_TIMESTAMP, |batch| batch.max_timestamp());
        if found != offset {
            missing.push(format!("Indexed offset: {offset}, found log offset: {found}"));
        } else if largest != timestamp {
            mismatches.push(format!("  Index timestamp: {timestamp}, log timestamp: {largest}"));
        }
        if previous >= timestamp {
            disorder.push(format!(
                "  Index timestamp: {timestamp}, Previously indexed timestamp: {previous}"
            ));
        }
        previous = timestamp;
        if !args.verify_index_only {
            output.line(&TimeLine { timestamp, offset })?;
        }
    }
    let file = path::absolute(path)?;
    output.report(format_args!("Found timestamp mismatch in :{}", file.display()), &mismatches)?;
    output
        .report(format_args!("Found out of order timestamp in :{}", file.display()), &disorder)?;
    Ok(output.report("The following indexed offsets are not found in the log.", &missing)?)
}

pub fn dump_transactions(path: &Path, output: &mut Output) -> anyhow::Result<()> {
    for entry in entries::<TransactionEntry>(&read::<TransactionEntry>(path)?) {
        output.line(&TransactionLine {
            version: entry.version.get(),
            producer_id: ProducerId(entry.producer_id.get()),
            first_offset: Offset(entry.first_offset.get()),
            last_offset: Offset(entry.last_offset.get()),
            last_stable_offset: Offset(entry.last_stable_offset.get()),
        })?;
    }
    Ok(())
}

/// Reads a file of entries, without the zeros that Kafka fills a live index with.
fn read<Entry>(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = fs::read(path)?;
    let (size, entry_size) = (bytes.len(), size_of::<Entry>());
    ensure!(
        size % entry_size == 0,
        "the index is corrupt: its {size} bytes are not a multiple of {entry_size}"
    );
    // A lone entry of zeros is a real one: the time 0 at the base offset.
    if size > entry_size {
        let used = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        bytes.truncate(used.next_multiple_of(entry_size));
    }
    Ok(bytes)
}

fn entries<Entry: FromBytes>(bytes: &[u8]) -> impl Iterator<Item = Entry> {
    bytes.chunks(size_of::<Entry>()).flat_map(Entry::read_from_bytes)
}

fn open_log(index: &Path) -> anyhow::Result<Segment> {
    let path = index.with_extension("log");
    Segment::open(&path).with_context(|| format!("cannot check it with {}", path.display()))
}

/// Loads indexes with the broker's own checks.
fn decode(base: Offset, log: &Segment, offsets: &[u8], times: &[u8]) -> anyhow::Result<Index> {
    let size = Position(log.size().try_into().unwrap_or(u32::MAX));
    Index::decode(base, size, offsets, times)
        .context("the index is corrupt: its entries are out of order or point beyond the log")
}

#[derive(Serialize)]
struct OffsetLine {
    offset: Offset,
    position: Position,
}

impl Line for OffsetLine {
    const TYPE: &str = "offsetEntry";
}

impl Display for OffsetLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "offset: {} position: {}", self.offset, self.position)
    }
}

#[derive(Serialize)]
struct TimeLine {
    timestamp: i64,
    offset: Offset,
}

impl Line for TimeLine {
    const TYPE: &str = "timeEntry";
}

impl Display for TimeLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "timestamp: {} offset: {}", self.timestamp, self.offset)
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TransactionLine {
    version: i16,
    producer_id: ProducerId,
    first_offset: Offset,
    last_offset: Offset,
    last_stable_offset: Offset,
}

impl Line for TransactionLine {
    const TYPE: &str = "abortedTransaction";
}

impl Display for TransactionLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "version: {} producerId: {}", self.version, self.producer_id)?;
        write!(f, " firstOffset: {} lastOffset: {}", self.first_offset, self.last_offset)?;
        write!(f, " lastStableOffset: {}", self.last_stable_offset)
    }
}
