//! A segment's sparse offset and time indexes, in memory and in Kafka's file formats.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use zerocopy::big_endian::{I64, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::ids::{Offset, Position};

/// An entry of an `.index` file: the batch at `position` ends with the record at this offset.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct OffsetEntry {
    pub relative_offset: U32,
    pub position: U32,
}

/// An entry of a `.timeindex` file: the batch that ends at this offset is the first of its segment
/// to reach `timestamp`.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct TimeEntry {
    pub timestamp: I64,
    pub relative_offset: U32,
}

/// The largest timestamp of a segment so far, and the last offset of the first batch that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peak {
    pub timestamp: i64,
    pub offset: Offset,
}

/// Both indexes of a segment, or of a stretch of one. Keys lie apart from values, so that a search
/// touches few cache lines.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    base: Offset,
    offsets: Vec<u32>,
    positions: Vec<Position>,
    timestamps: Vec<i64>,
    timestamp_offsets: Vec<u32>,
}

impl Index {
    pub fn new(base: Offset) -> Self {
        Self {
            base,
            offsets: Vec::new(),
            positions: Vec::new(),
            timestamps: Vec::new(),
            timestamp_offsets: Vec::new(),
        }
    }

    /// Adds the batch at `position`.
    pub fn push(&mut self, last_offset: Offset, position: Position) {
        self.offsets.push(self.relative(last_offset));
        self.positions.push(position);
    }

    /// Adds a time entry, unless the last one already has that timestamp.
    pub fn push_peak(&mut self, peak: Peak) {
        if self.timestamps.last() < Some(&peak.timestamp) {
            self.timestamps.push(peak.timestamp);
            self.timestamp_offsets.push(self.relative(peak.offset));
        }
    }

    /// Appends the entries of a later stretch of the same segment, for the batches at or after `from`.
    pub fn extend(&mut self, later: &Index, from: Position) {
        let first = later.positions.partition_point(|&at| at < from);
        self.offsets.extend(&later.offsets[first..]);
        self.positions.extend(&later.positions[first..]);
        for entry in 0..later.timestamps.len() {
            self.push_peak(later.peak_at(entry));
        }
    }

    /// Drops the first entries, which are those of `earlier`.
    pub fn drop_front(&mut self, earlier: &Index) {
        self.offsets = self.offsets.split_off(earlier.offsets.len());
        self.positions = self.positions.split_off(earlier.positions.len());
        self.timestamps = self.timestamps.split_off(earlier.timestamps.len());
        self.timestamp_offsets = self.timestamp_offsets.split_off(earlier.timestamps.len());
    }

    /// Drops the entries at or above `offset`.
    pub fn truncate(&mut self, offset: Offset) {
        let wanted = offset - self.base;
        let below = |keys: &[u32]| keys.partition_point(|&key| i64::from(key) < wanted);
        self.offsets.truncate(below(&self.offsets));
        self.positions.truncate(self.offsets.len());
        self.timestamp_offsets.truncate(below(&self.timestamp_offsets));
        self.timestamps.truncate(self.timestamp_offsets.len());
    }

    /// Where a scan for `offset` starts: the last indexed batch that ends at or below it.
    pub fn floor(&self, offset: Offset) -> Option<(Offset, Position)> {
        let wanted = u32::try_from((offset - self.base).min(u32::MAX.into())).ok()?;
        self.entry(self.offsets.partition_point(|&key| key <= wanted).checked_sub(1)?)
    }

    /// The first indexed batch that ends at or above `offset`.
    pub fn ceiling(&self, offset: Offset) -> Option<(Offset, Position)> {
        let wanted = offset - self.base;
        self.entry(self.offsets.partition_point(|&key| i64::from(key) < wanted))
    }

    /// The first indexed batch boundary at or after `position`.
    pub fn boundary_from(&self, position: Position) -> Option<Position> {
        let entry = self.positions.partition_point(|&at| at < position);
        self.positions.get(entry).copied()
    }

    /// The last offset and the position of each indexed batch that begins within `positions`.
    pub fn entries_within(
        &self,
        positions: Range<Position>,
    ) -> impl Iterator<Item = (Offset, Position)> {
        let below = |position| self.positions.partition_point(|&at| at < position);
        (below(positions.start)..below(positions.end)).filter_map(|entry| self.entry(entry))
    }

    /// The first time entry at or above `timestamp`.
    pub fn first_reaching(&self, timestamp: i64) -> Option<Peak> {
        let entry = self.timestamps.partition_point(|&at| at < timestamp);
        (entry < self.timestamps.len()).then(|| self.peak_at(entry))
    }

    /// The last time entry below `offset`.
    pub fn peak_below(&self, offset: Offset) -> Option<Peak> {
        let wanted = offset - self.base;
        let entry = self.timestamp_offsets.partition_point(|&key| i64::from(key) < wanted);
        Some(self.peak_at(entry.checked_sub(1)?))
    }

    pub fn entries(&self) -> usize {
        self.offsets.len().max(self.timestamps.len())
    }

    pub fn last_position(&self) -> Option<Position> {
        self.positions.last().copied()
    }

    pub fn memory_bytes(&self) -> usize {
        self.offsets.capacity() * size_of::<OffsetEntry>()
            + self.timestamps.capacity() * size_of::<TimeEntry>()
    }

    /// The contents of the `.index` and `.timeindex` files.
    pub fn encode(&self) -> (Vec<u8>, Vec<u8>) {
        let offsets: Vec<_> = std::iter::zip(&self.offsets, &self.positions)
            .map(|(&offset, position)| OffsetEntry {
                relative_offset: offset.into(),
                position: position.0.into(),
            })
            .collect();
        let times: Vec<_> = std::iter::zip(&self.timestamps, &self.timestamp_offsets)
            .map(|(&timestamp, &offset)| TimeEntry {
                timestamp: timestamp.into(),
                relative_offset: offset.into(),
            })
            .collect();
        (offsets.as_bytes().to_vec(), times.as_bytes().to_vec())
    }

    /// Reads both files, or returns `None` if they cannot belong to a segment of `size` bytes.
    pub fn decode(base: Offset, size: Position, offsets: &[u8], times: &[u8]) -> Option<Self> {
        let offsets = <[OffsetEntry]>::ref_from_bytes(offsets).ok()?;
        let times = <[TimeEntry]>::ref_from_bytes(times).ok()?;
        let index = Self {
            base,
            offsets: offsets.iter().map(|e| e.relative_offset.get()).collect(),
            positions: offsets.iter().map(|e| Position(e.position.get())).collect(),
            timestamps: times.iter().map(|e| e.timestamp.get()).collect(),
            timestamp_offsets: times.iter().map(|e| e.relative_offset.get()).collect(),
        };
        let sound = rises(&index.offsets)
            && rises(&index.positions)
            && rises(&index.timestamps)
            && rises(&index.timestamp_offsets)
            && index.last_position() < Some(size);
        sound.then_some(index)
    }

    /// Whether this can be the index of a segment with this base and size.
    pub(super) fn fits(&self, base: Offset, size: Position) -> bool {
        self.base == base
            && self.offsets.len() == self.positions.len()
            && self.timestamps.len() == self.timestamp_offsets.len()
            && self.positions.iter().all(|&position| position <= size)
    }

    fn entry(&self, entry: usize) -> Option<(Offset, Position)> {
        let offset = self.base + i64::from(*self.offsets.get(entry)?);
        Some((offset, self.positions[entry]))
    }

    fn peak_at(&self, entry: usize) -> Peak {
        Peak {
            timestamp: self.timestamps[entry],
            offset: self.base + i64::from(self.timestamp_offsets[entry]),
        }
    }

    fn relative(&self, offset: Offset) -> u32 {
        u32::try_from(offset - self.base).expect("a segment rolls before its offsets overflow")
    }
}

fn rises<T: Ord>(values: &[T]) -> bool {
    values.is_sorted_by(|a, b| a < b)
}
