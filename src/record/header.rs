//! The fixed header of a batch, read in place.

use std::fmt;

use zerocopy::big_endian::{I16, I32, I64, U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{BatchError, Codec};
use crate::ids::{LeaderEpoch, Offset, ProducerId};

pub const HEADER_BYTES: usize = 61;

/// The timestamp of a record that has none.
pub const NO_TIMESTAMP: i64 = -1;

const MAGIC: i8 = 2;

/// The length field counts the bytes from here on.
const LENGTH_FROM: usize = std::mem::offset_of!(BatchHeader, leader_epoch);
/// The CRC covers the bytes from here on.
const CHECKSUM_FROM: usize = std::mem::offset_of!(BatchHeader, attributes);

const CODEC: u16 = 0b111;
const LOG_APPEND_TIME: u16 = 1 << 3;
const TRANSACTIONAL: u16 = 1 << 4;
const CONTROL: u16 = 1 << 5;
const DELETE_HORIZON: u16 = 1 << 6;

/// Whose clock a batch's timestamps come from: the producer's or the broker's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum TimestampType {
    CreateTime,
    LogAppendTime,
}

impl fmt::Display for TimestampType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::CreateTime => "CreateTime",
            Self::LogAppendTime => "LogAppendTime",
        })
    }
}

/// The first [`HEADER_BYTES`] of a batch. Get one from [`BatchHeader::parse`], on whose checks the
/// accessors rely.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct BatchHeader {
    base_offset: I64,
    length: I32,
    leader_epoch: I32,
    magic: i8,
    checksum: U32,
    attributes: U16,
    last_offset_delta: I32,
    base_timestamp: I64,
    max_timestamp: I64,
    producer_id: I64,
    producer_epoch: I16,
    base_sequence: I32,
    record_count: I32,
}

const _: () = assert!(size_of::<BatchHeader>() == HEADER_BYTES);

impl BatchHeader {
    /// Reads the header at the front of `bytes`. The records need not be there.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<&Self, BatchError> {
        let (header, _) = Self::ref_from_prefix(bytes).map_err(|_| BatchError::Truncated)?;
        if header.magic != MAGIC {
            return Err(BatchError::Magic(header.magic));
        }
        let length = header.length.get();
        if length.checked_add(LENGTH_FROM as i32).is_none_or(|size| size < HEADER_BYTES as i32) {
            return Err(BatchError::Length(length));
        }
        let (base, delta) = (header.base_offset.get(), header.last_offset_delta());
        if base < 0 || delta < 0 || base.checked_add(i64::from(delta) + 1).is_none() {
            return Err(BatchError::Offsets { base, delta });
        }
        Codec::from_id(header.codec_id()).ok_or(BatchError::Codec(header.codec_id()))?;
        Ok(header)
    }

    /// The size of the whole batch, this header included.
    #[inline]
    pub fn size(&self) -> usize {
        LENGTH_FROM + self.length.get() as usize
    }

    #[inline]
    pub fn base_offset(&self) -> Offset {
        Offset(self.base_offset.get())
    }

    #[inline]
    pub fn last_offset(&self) -> Offset {
        self.base_offset() + i64::from(self.last_offset_delta())
    }

    #[inline]
    pub fn next_offset(&self) -> Offset {
        self.last_offset() + 1
    }

    #[inline]
    pub fn last_offset_delta(&self) -> i32 {
        self.last_offset_delta.get()
    }

    #[inline]
    pub fn leader_epoch(&self) -> LeaderEpoch {
        LeaderEpoch(self.leader_epoch.get())
    }

    #[inline]
    pub fn magic(&self) -> i8 {
        self.magic
    }

    /// The CRC-32C that the batch states.
    #[inline]
    pub fn checksum(&self) -> u32 {
        self.checksum.get()
    }

    #[inline]
    pub fn base_timestamp(&self) -> i64 {
        self.base_timestamp.get()
    }

    #[inline]
    pub fn max_timestamp(&self) -> i64 {
        self.max_timestamp.get()
    }

    /// When compaction may drop the batch's tombstones, once it has decided that.
    #[inline]
    pub fn delete_horizon_ms(&self) -> Option<i64> {
        self.has(DELETE_HORIZON).then(|| self.base_timestamp())
    }

    #[inline]
    pub fn record_count(&self) -> i32 {
        self.record_count.get()
    }

    #[inline]
    pub fn producer_id(&self) -> Option<ProducerId> {
        let id = self.producer_id.get();
        (id >= 0).then_some(ProducerId(id))
    }

    #[inline]
    pub fn producer_epoch(&self) -> i16 {
        self.producer_epoch.get()
    }

    #[inline]
    pub fn base_sequence(&self) -> i32 {
        self.base_sequence.get()
    }

    #[inline]
    pub fn last_sequence(&self) -> i32 {
        self.sequence_at(self.last_offset())
    }

    /// The sequence of this batch's record at `offset`, or -1 if the batch has no sequences.
    /// Sequences wrap from `i32::MAX` to 0.
    #[inline]
    pub fn sequence_at(&self, offset: Offset) -> i32 {
        match self.base_sequence() {
            ..0 => -1,
            base => base.wrapping_add((offset - self.base_offset()) as i32) & i32::MAX,
        }
    }

    #[inline]
    pub fn codec(&self) -> Codec {
        Codec::from_id(self.codec_id()).expect("parsing refuses an unknown codec")
    }

    #[inline]
    pub fn timestamp_type(&self) -> TimestampType {
        match self.has(LOG_APPEND_TIME) {
            true => TimestampType::LogAppendTime,
            false => TimestampType::CreateTime,
        }
    }

    #[inline]
    pub fn is_transactional(&self) -> bool {
        self.has(TRANSACTIONAL)
    }

    #[inline]
    pub fn is_control(&self) -> bool {
        self.has(CONTROL)
    }

    #[inline]
    fn has(&self, flag: u16) -> bool {
        self.attributes.get() & flag != 0
    }

    #[inline]
    fn codec_id(&self) -> u8 {
        (self.attributes.get() & CODEC) as u8
    }
}

/// Writing. No change counts until `seal` has put the header before its records.
impl BatchHeader {
    /// The header of a producer's batch that has no records yet.
    pub(super) fn empty() -> Self {
        Self {
            leader_epoch: I32::new(-1),
            magic: MAGIC,
            base_timestamp: NO_TIMESTAMP.into(),
            max_timestamp: NO_TIMESTAMP.into(),
            producer_id: I64::new(-1),
            producer_epoch: I16::new(-1),
            base_sequence: I32::new(-1),
            ..Self::new_zeroed()
        }
    }

    pub(super) fn set_producer(&mut self, id: ProducerId, epoch: i16, base_sequence: i32) {
        self.producer_id.set(id.0);
        self.producer_epoch.set(epoch);
        self.base_sequence.set(base_sequence);
    }

    pub(super) fn set_codec(&mut self, codec: Codec) {
        self.attributes.set(self.attributes.get() & !CODEC | codec as u16);
    }

    pub(super) fn set_max_timestamp(&mut self, kind: TimestampType, timestamp: i64) {
        let flag = if kind == TimestampType::LogAppendTime { LOG_APPEND_TIME } else { 0 };
        self.attributes.set(self.attributes.get() & !LOG_APPEND_TIME | flag);
        self.max_timestamp.set(timestamp);
    }

    /// The records' timestamps then count from the horizon.
    pub(super) fn set_delete_horizon(&mut self, horizon_ms: i64) {
        self.attributes.set(self.attributes.get() | DELETE_HORIZON);
        self.base_timestamp.set(horizon_ms);
    }

    pub(super) fn set_record_count(&mut self, count: i32) {
        self.record_count.set(count);
    }

    /// Counts one more record, at the next offset.
    pub(super) fn add_record(&mut self, timestamp: i64) {
        if self.record_count() == 0 {
            self.base_timestamp.set(timestamp);
        }
        self.max_timestamp.set(self.max_timestamp().max(timestamp));
        self.last_offset_delta = self.record_count;
        self.record_count += 1;
    }

    /// Writes this header over the front of `batch`, with the length and CRC that fit the rest.
    pub(super) fn seal(mut self, batch: &mut [u8]) {
        self.length.set(i32::try_from(batch.len() - LENGTH_FROM).expect("a batch is below 2 GiB"));
        *header_of(batch) = self;
        header_of(batch).checksum = checksum_of(batch).into();
    }
}

/// Gives a batch its place in a log. Both fields lie outside the CRC, which therefore stays valid.
///
/// # Panics
/// If `batch` is shorter than a header.
#[inline]
pub fn stamp(batch: &mut [u8], base_offset: Offset, epoch: LeaderEpoch) {
    let header = header_of(batch);
    header.base_offset.set(base_offset.0);
    header.leader_epoch.set(epoch.0);
}

#[inline]
pub(super) fn checksum_of(batch: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(&batch[CHECKSUM_FROM..])
}

#[inline]
fn header_of(batch: &mut [u8]) -> &mut BatchHeader {
    BatchHeader::mut_from_prefix(batch).expect("a batch begins with its header").0
}
