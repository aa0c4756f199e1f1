//! What a log knows of one segment without reading it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::index::{Index, Peak};
use crate::ids::{Offset, Position};
use crate::record::BatchHeader;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub base: Offset,
    /// Counts the times that compaction has rewritten it.
    pub revision: u32,
    /// Whether a batch may begin later than the one before it ends, or the first elsewhere than at `base`.
    pub has_gaps: bool,
    /// Counts batches that are still in the tail.
    pub size: Position,
    pub peak: Option<Peak>,
    /// By the broker's clock, whatever the records' timestamps say.
    pub first_append_ms: i64,
    pub last_append_ms: i64,
    /// The index is what its files hold, followed by `recent`.
    pub saved: SavedIndex,
    pub recent: Index,
    last_indexed: Position,
    last_indexed_timestamp: Option<i64>,
}

/// The part of an index that lies in its files. They are never flushed: they are trusted if they
/// match this, and rebuilt otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedIndex {
    pub offsets: Prefix,
    pub times: Prefix,
}

/// The length and checksum of the beginning of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prefix {
    pub bytes: u32,
    checksum: u32,
}

impl SavedIndex {
    /// Matches no files, so that the index is rebuilt.
    pub const LOST: Self =
        Self { offsets: Prefix { bytes: 0, checksum: 1 }, times: Prefix { bytes: 0, checksum: 1 } };
}

impl Prefix {
    pub fn followed_by(self, more: &[u8]) -> Self {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.update(more);
        Self { bytes: self.bytes + more.len() as u32, checksum: hasher.finalize() }
    }

    /// This prefix of `file`, if the file does begin with it.
    pub fn of(self, file: &[u8]) -> Option<&[u8]> {
        file.get(..self.bytes as usize).filter(|bytes| Self::default().followed_by(bytes) == self)
    }
}

impl Segment {
    pub fn new(base: Offset) -> Self {
        Self {
            base,
            revision: 0,
            has_gaps: false,
            size: Position(0),
            peak: None,
            first_append_ms: 0,
            last_append_ms: 0,
            saved: SavedIndex::default(),
            recent: Index::new(base),
            last_indexed: Position(0),
            last_indexed_timestamp: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.size == Position(0)
    }

    pub(super) fn is_plausible(&self) -> bool {
        let is_within = |peak: Peak| {
            peak.offset.is_plausible() && u32::try_from(peak.offset - self.base).is_ok()
        };
        // A batch is larger than its entry in an index.
        let below_size = [self.last_indexed.0, self.saved.offsets.bytes, self.saved.times.bytes];
        self.base.is_plausible()
            && i32::try_from(self.size.0).is_ok()
            && below_size.iter().all(|&bytes| bytes <= self.size.0)
            && self.peak.is_none_or(is_within)
            && self.recent.fits(self.base, self.size)
    }

    /// Whether Kafka's index format can describe the segment with this batch in it.
    pub fn can_index(&self, last_offset: Offset, batch_bytes: usize) -> bool {
        const LIMIT: i64 = i32::MAX as i64;
        (0..=LIMIT).contains(&(last_offset - self.base))
            && i64::from(self.size.0) + batch_bytes as i64 <= LIMIT
    }

    /// Accounts for one more batch, after those that end at `end`. If it begins elsewhere it is
    /// indexed, since nothing else would vouch for its offsets.
    pub fn push_after(
        &mut self,
        end: Offset,
        batch: &BatchHeader,
        index_interval_bytes: u32,
        now_ms: i64,
    ) {
        let is_indexed = self.recent.last_position() == Some(self.size);
        let follows_gap = batch.base_offset() != end && !is_indexed;
        self.has_gaps |= follows_gap;
        if self.is_empty() {
            self.first_append_ms = now_ms;
        }
        self.last_append_ms = now_ms;
        if batch.max_timestamp() > self.peak.map_or(-1, |peak| peak.timestamp) {
            self.peak =
                Some(Peak { timestamp: batch.max_timestamp(), offset: batch.last_offset() });
        }
        if follows_gap || self.size - self.last_indexed > index_interval_bytes as usize {
            self.recent.push(batch.last_offset(), self.size);
            self.last_indexed = self.size;
            self.index_peak();
        }
        self.size = self.size + batch.size();
    }

    /// Makes the time index end in the largest timestamp, as Kafka expects of a closed segment.
    pub fn index_peak(&mut self) {
        if let Some(peak) = self.peak
            && self.last_indexed_timestamp < Some(peak.timestamp)
        {
            self.recent.push_peak(peak);
            self.last_indexed_timestamp = Some(peak.timestamp);
        }
    }

    pub fn has_saved_index(&self) -> bool {
        self.saved != SavedIndex::default()
    }
}

/// Searches a segment's whole index. `saved` may be left out where `recent` holds the answer.
pub struct Lookup<'a> {
    pub segment: &'a Segment,
    pub saved: Option<&'a Index>,
}

impl Lookup<'_> {
    /// The last indexed batch that ends at or below `offset`.
    pub fn floor(&self, offset: Offset) -> Option<(Offset, Position)> {
        self.last(|index| index.floor(offset))
    }

    /// The first indexed batch that ends at or above `offset`.
    pub fn ceiling(&self, offset: Offset) -> Option<(Offset, Position)> {
        self.first(|index| index.ceiling(offset))
    }

    pub fn entries_within(
        &self,
        positions: Range<Position>,
    ) -> impl Iterator<Item = (Offset, Position)> {
        let indexes = self.saved.into_iter().chain([&self.segment.recent]);
        indexes.flat_map(move |index| index.entries_within(positions.clone()))
    }

    /// Where a read that begins at `start` may stop: at a batch boundary, past the batch that holds
    /// `offset`, and after at least `bytes`.
    pub fn read_end(&self, start: Position, offset: Offset, bytes: usize) -> Position {
        let boundary = self.ceiling(offset).and_then(|(_, holder)| {
            let least = (holder + 1).max(start + bytes);
            self.first(|index| index.boundary_from(least))
        });
        boundary.unwrap_or(self.segment.size)
    }

    /// An offset below which every record of the segment is older than `timestamp`, and at most one
    /// index interval before the first that is not.
    pub fn time_floor(&self, timestamp: i64) -> Offset {
        let reaching = self.first(|index| index.first_reaching(timestamp)).or(self.segment.peak);
        reaching.map_or(self.segment.base, |peak| self.after_last_entry_below(peak.offset))
    }

    /// The largest timestamp that the index knows below `end`, and the offset from which it knows
    /// nothing.
    pub fn peak_below(&self, end: Offset) -> (Option<Peak>, Offset) {
        (self.last(|index| index.peak_below(end)), self.after_last_entry_below(end))
    }

    /// The segment as it was before its last indexed batch below `end`, with its whole index in
    /// memory. That batch's entries are there already, and pushing it adds none.
    pub fn rewound(&self, end: Offset) -> Segment {
        let segment = self.segment;
        let mut index = self.saved.cloned().unwrap_or_else(|| Index::new(segment.base));
        index.extend(&segment.recent, Position(0));
        let indexed_until = self.after_last_entry_below(end);
        index.truncate(indexed_until);
        let size = index.floor(indexed_until).map_or(Position(0), |(_, position)| position);
        let peak = index.peak_below(indexed_until);
        Segment {
            size,
            peak,
            saved: SavedIndex::default(),
            recent: index,
            last_indexed: size,
            last_indexed_timestamp: peak.map(|peak| peak.timestamp),
            ..*segment
        }
    }

    fn after_last_entry_below(&self, offset: Offset) -> Offset {
        self.floor(offset + -1).map_or(self.segment.base, |(last, _)| last + 1)
    }

    fn first<T>(&self, search: impl Fn(&Index) -> Option<T>) -> Option<T> {
        self.saved.and_then(&search).or_else(|| search(&self.segment.recent))
    }

    fn last<T>(&self, search: impl Fn(&Index) -> Option<T>) -> Option<T> {
        search(&self.segment.recent).or_else(|| self.saved.and_then(&search))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;
    use crate::record::batches;
    use crate::storage::layout::{LOG, OFFSET_INDEX, TIME_INDEX, segment_file};

    const KAFKAS_INTERVAL_BYTES: u32 = 4096;

    fn kafkas_file(base: i64, extension: &str) -> Vec<u8> {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/kafka-files/orders-0");
        fs::read(segment_file(&directory, Offset(base), extension)).unwrap()
    }

    fn rebuilt(base: i64, log: &[u8]) -> Segment {
        let mut segment = Segment::new(Offset(base));
        for batch in batches(log).map(|batch| batch.header()) {
            segment.push_after(batch.base_offset(), batch, KAFKAS_INTERVAL_BYTES, 0);
        }
        segment.index_peak();
        segment
    }

    #[test]
    fn a_rebuilt_index_equals_kafkas_byte_for_byte() {
        for base in [0, 380] {
            let (offsets, times) = rebuilt(base, &kafkas_file(base, LOG)).recent.encode();
            assert_eq!(offsets, kafkas_file(base, OFFSET_INDEX));
            assert_eq!(times, kafkas_file(base, TIME_INDEX));
        }
    }

    #[test]
    fn a_rebuilt_index_finds_every_offset_of_kafkas_logs() {
        for (base, end) in [(0, 380), (380, 1004)] {
            let log = kafkas_file(base, LOG);
            let segment = rebuilt(base, &log);
            let lookup = Lookup { segment: &segment, saved: None };
            for offset in (base..end).map(Offset) {
                let start = lookup.floor(offset).map_or(Position(0), |(_, position)| position);
                let end = lookup.read_end(start, offset, 1);
                assert!(end - start < 4 * KAFKAS_INTERVAL_BYTES as usize);
                let holder = batches(&log[start.0 as usize..end.0 as usize])
                    .find(|batch| batch.header().last_offset() >= offset);
                assert!(holder.unwrap().header().base_offset() <= offset);
            }
        }
    }

    #[test]
    fn a_prefix_recognises_its_file_even_after_it_has_grown() {
        let prefix = Prefix::default().followed_by(b"abc").followed_by(b"def");
        assert_eq!(prefix.of(b"abcdefgh"), Some(&b"abcdef"[..]));
        assert_eq!(prefix.of(b"abcde"), None);
        assert_eq!(prefix.of(b"abcxefgh"), None);
    }
}
