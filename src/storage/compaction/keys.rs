//! The last offset of each key, in a bounded amount of memory.

use rustc_hash::FxHashMap;
use siphasher::sip128::SipHasher13;

use crate::ids::Offset;

/// A key stands here as a 128-bit hash. That is salted, so no client can make two keys collide.
type Digest = (u64, u64);

/// An entry, and the table's control byte for it.
const BUCKET_BYTES: usize = size_of::<(Digest, Offset)>() + 1;

/// Keys are spread over tables of at most this size, which grow one by one. Growing a single table,
/// or first touching one of the full size, would hold up the core.
const TABLE_BUCKETS: usize = 8192;

pub struct LastOffsets {
    hasher: SipHasher13,
    tables: Vec<FxHashMap<Digest, Offset>>,
    keys_a_table: usize,
}

impl LastOffsets {
    /// Takes at most `bytes`.
    pub fn new(bytes: usize, secret: (u64, u64)) -> Self {
        // A table has a power of two of buckets, and fills seven eighths of them.
        let buckets = (bytes / BUCKET_BYTES).max(8);
        let buckets_a_table = TABLE_BUCKETS.min(1 << buckets.ilog2());
        Self {
            hasher: SipHasher13::new_with_keys(secret.0, secret.1),
            tables: vec![FxHashMap::default(); buckets / buckets_a_table],
            keys_a_table: buckets_a_table / 8 * 7,
        }
    }

    /// Returns false if the key is new and there is no room for it.
    pub fn note(&mut self, key: &[u8], offset: Offset) -> bool {
        let (table, digest) = self.locate(key);
        let table = &mut self.tables[table];
        if let Some(known) = table.get_mut(&digest) {
            *known = offset;
        } else if table.len() < self.keys_a_table {
            table.insert(digest, offset);
        } else {
            return false;
        }
        true
    }

    pub fn is_superseded(&self, key: &[u8], offset: Offset) -> bool {
        let (table, digest) = self.locate(key);
        self.tables[table].get(&digest).is_some_and(|&last| last > offset)
    }

    fn locate(&self, key: &[u8]) -> (usize, Digest) {
        let digest = self.hasher.hash(key).as_u64();
        ((digest.0 % self.tables.len() as u64) as usize, digest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_tables_take_no_new_key_and_are_within_their_memory() {
        let mut keys = LastOffsets::new(1 << 20, (1, 2));
        let fitted = (0_i64..).take_while(|&it| keys.note(&it.to_be_bytes(), Offset(it))).count();
        let capacity: usize = keys.tables.iter().map(FxHashMap::capacity).sum();
        assert!(capacity / 7 * 8 * BUCKET_BYTES <= 1 << 20);
        assert!(capacity == 5 * 7168 && fitted > capacity / 20 * 19, "{fitted} of {capacity}");
        assert!(keys.note(&7_i64.to_be_bytes(), Offset(5000)));
        assert!(keys.is_superseded(&7_i64.to_be_bytes(), Offset(7)));
        assert!(!keys.is_superseded(&8_i64.to_be_bytes(), Offset(8)));
    }
}
