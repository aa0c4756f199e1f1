//! Chunks and indexes that are also on disk, kept in memory for readers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use lru::LruCache;
use rustc_hash::FxBuildHasher;

use super::chunk::Chunk;
use super::index::Index;
use super::segment::SavedIndex;
use crate::ids::{Offset, PartitionId};

/// Roughly what an entry costs besides its bytes.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// Why a chunk is kept. Each class has its own share of the cache, so that a reader far behind
/// does not push out what the readers at the end are about to ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Just written, with a reader on its way.
    Tail,
    /// Read from disk, with a reader on its way.
    Loaded,
    /// Read to its end. Other readers may follow.
    Consumed,
}

/// A log, and a chunk's end offset or an index's base offset.
type Key = (PartitionId, Offset);

pub struct Cache {
    chunks: BTreeMap<Key, (Chunk, Class)>,
    classes: [Shelf<()>; 3],
    indexes: Shelf<(SavedIndex, Rc<Index>)>,
    /// Counts the calls of [`Cache::age`].
    era: u64,
}

/// Entries in the order of their last use, within a limit.
struct Shelf<T> {
    entries: LruCache<Key, Shelved<T>, FxBuildHasher>,
    bytes: usize,
    limit_bytes: usize,
}

struct Shelved<T> {
    value: T,
    bytes: usize,
    used_in_era: u64,
}

impl<T> Shelf<T> {
    fn new() -> Self {
        Self { entries: LruCache::unbounded_with_hasher(FxBuildHasher), bytes: 0, limit_bytes: 0 }
    }

    fn put(&mut self, key: Key, value: T, bytes: usize, era: u64) {
        self.remove(&key);
        let bytes = bytes + ENTRY_OVERHEAD_BYTES;
        self.bytes += bytes;
        self.entries.put(key, Shelved { value, bytes, used_in_era: era });
    }

    fn touch(&mut self, key: &Key, era: u64) -> Option<&T> {
        let entry = self.entries.get_mut(key)?;
        entry.used_in_era = era;
        Some(&entry.value)
    }

    fn remove(&mut self, key: &Key) {
        self.bytes -= self.entries.pop(key).map_or(0, |entry| entry.bytes);
    }

    /// Removes the oldest entry if the shelf is too full, or if it was last used before `era`.
    fn evict(&mut self, era: u64) -> Option<Key> {
        let (&key, oldest) = self.entries.peek_lru()?;
        (self.bytes > self.limit_bytes || oldest.used_in_era < era).then(|| {
            self.remove(&key);
            key
        })
    }
}

impl Cache {
    pub fn new(limit_bytes: usize) -> Self {
        let classes = [Shelf::new(), Shelf::new(), Shelf::new()];
        let mut cache = Self { chunks: BTreeMap::new(), classes, indexes: Shelf::new(), era: 0 };
        cache.resize(limit_bytes);
        cache
    }

    pub fn resize(&mut self, limit_bytes: usize) {
        for (shelf, eighths) in self.classes.iter_mut().zip([3, 3, 1]) {
            shelf.limit_bytes = limit_bytes / 8 * eighths;
        }
        self.indexes.limit_bytes = limit_bytes / 8;
        self.evict(0);
    }

    pub fn insert(&mut self, log: PartitionId, chunk: Chunk, class: Class) {
        let key = (log, chunk.end);
        self.remove(&key);
        self.classes[class as usize].put(key, (), chunk.bytes.len(), self.era);
        self.chunks.insert(key, (chunk, class));
        while let Some(evicted) = self.classes[class as usize].evict(0) {
            self.chunks.remove(&evicted);
        }
    }

    pub fn chunk_at(&mut self, log: PartitionId, offset: Offset) -> Option<Chunk> {
        let (key, (chunk, class)) = self.chunks.range((log, offset + 1)..).next()?;
        (key.0 == log && chunk.start <= offset).then(|| {
            self.classes[*class as usize].touch(key, self.era);
            chunk.clone()
        })
    }

    pub fn mark_consumed(&mut self, log: PartitionId, end: Offset) {
        if let Some((chunk, Class::Tail | Class::Loaded)) = self.chunks.get(&(log, end)) {
            self.insert(log, chunk.clone(), Class::Consumed);
        }
    }

    /// Whether `bytes` more can be read ahead without pushing out what was read ahead before.
    pub fn can_read_ahead(&self, bytes: usize) -> bool {
        let loaded = &self.classes[Class::Loaded as usize];
        loaded.bytes + bytes <= loaded.limit_bytes * 3 / 4
    }

    pub fn index(
        &mut self,
        log: PartitionId,
        base: Offset,
        saved: SavedIndex,
    ) -> Option<Rc<Index>> {
        let (version, index) = self.indexes.touch(&(log, base), self.era)?;
        (*version == saved).then(|| index.clone())
    }

    pub fn insert_index(
        &mut self,
        log: PartitionId,
        base: Offset,
        saved: SavedIndex,
        index: Rc<Index>,
    ) {
        let bytes = index.memory_bytes();
        self.indexes.put((log, base), (saved, index), bytes, self.era);
        while self.indexes.evict(0).is_some() {}
    }

    /// Drops a log's chunks in a range of whole segments. Indexes are recognised by their
    /// checksums, and age out.
    pub fn forget(&mut self, log: PartitionId, offsets: Range<Offset>) {
        let ends = (log, offsets.start + 1)..=(log, offsets.end);
        for (key, (_, class)) in self.chunks.extract_if(ends, |_, _| true) {
            self.classes[class as usize].remove(&key);
        }
    }

    /// Drops what has not been used since the last call.
    pub fn age(&mut self) {
        self.evict(self.era);
        self.era += 1;
    }

    /// Drops what does not fit, and what was last used before `era`.
    fn evict(&mut self, era: u64) {
        for shelf in &mut self.classes {
            while let Some(evicted) = shelf.evict(era) {
                self.chunks.remove(&evicted);
            }
        }
        while self.indexes.evict(era).is_some() {}
    }

    fn remove(&mut self, key: &Key) {
        if let Some((_, class)) = self.chunks.remove(key) {
            self.classes[class as usize].remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::{Position, TopicId};

    const LOG: PartitionId = PartitionId { topic: TopicId(uuid::Uuid::max()), index: 0 };

    fn chunk(number: i64) -> Chunk {
        let (start, end) = (Offset(10 * number), Offset(10 * number + 10));
        Chunk {
            start,
            end,
            segment: Offset(0),
            position: Position(0),
            bytes: vec![0; 10_000].into(),
        }
    }

    #[test]
    fn a_long_read_from_disk_does_not_evict_a_tail() {
        let mut cache = Cache::new(100_000);
        cache.insert(LOG, chunk(1000), Class::Tail);
        for number in 0..100 {
            cache.insert(LOG, chunk(number), Class::Loaded);
            cache.mark_consumed(LOG, chunk(number).end);
        }
        assert_eq!(cache.chunk_at(LOG, Offset(10_005)).unwrap().start, Offset(10_000));
        assert!(cache.chunk_at(LOG, Offset(5)).is_none());
        assert!(cache.chunks.len() <= 10);
    }

    #[test]
    fn a_cache_that_shrinks_keeps_the_latest() {
        let mut cache = Cache::new(100_000);
        (0..3).for_each(|number| cache.insert(LOG, chunk(number), Class::Tail));
        cache.resize(50_000);
        let kept = [0, 10, 20].map(|offset| cache.chunk_at(LOG, Offset(offset)).is_some());
        assert_eq!(kept, [false, false, true]);
    }

    #[test]
    fn only_what_is_in_use_outlives_two_agings() {
        let mut cache = Cache::new(100_000);
        cache.insert(LOG, chunk(0), Class::Loaded);
        cache.insert(LOG, chunk(1), Class::Loaded);
        cache.age();
        assert!(cache.chunk_at(LOG, Offset(0)).is_some());
        cache.age();
        assert!(cache.chunk_at(LOG, Offset(9)).is_some());
        assert!(cache.chunk_at(LOG, Offset(10)).is_none());
    }
}
