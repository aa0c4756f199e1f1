//! The last offset of each key, in a bounded amount of memory.

use rustc_hash::{FxBuildHasher, FxHashMap};
use siphasher::sip128::SipHasher13;

use crate::ids::Offset;

/// A key stands here as a 128-bit hash. That is salted, so no client can make two keys collide.
type Digest = (u64, u64);

/// An entry, and the table's control byte for it.
const BUCKET_BYTES: usize = size_of::<(Digest, Offset)>() + 1;

pub struct LastOffsets {
    hasher: SipHasher13,
    offsets: FxHashMap<Digest, Offset>,
    capacity: usize,
}

impl LastOffsets {
    /// Takes at most `bytes`, and less if there cannot be more than `most` keys.
    pub fn new(bytes: usize, most: usize, secret: (u64, u64)) -> Self {
        // The table has a power of two of buckets, and fills seven eighths of them.
        let buckets = 1 << (bytes / BUCKET_BYTES).max(8).ilog2();
        let capacity = most.min(buckets / 8 * 7);
        // Growing the table would hold up the core.
        let offsets = FxHashMap::with_capacity_and_hasher(capacity, FxBuildHasher);
        Self { hasher: SipHasher13::new_with_keys(secret.0, secret.1), offsets, capacity }
    }

    /// Returns false if the key is new and there is no room for it.
    pub fn note(&mut self, key: &[u8], offset: Offset) -> bool {
        let digest = self.digest(key);
        if let Some(known) = self.offsets.get_mut(&digest) {
            *known = offset;
        } else if self.offsets.len() < self.capacity {
            self.offsets.insert(digest, offset);
        } else {
            return false;
        }
        true
    }

    pub fn is_superseded(&self, key: &[u8], offset: Offset) -> bool {
        self.offsets.get(&self.digest(key)).is_some_and(|&last| last > offset)
    }

    fn digest(&self, key: &[u8]) -> Digest {
        self.hasher.hash(key).as_u64()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_takes_no_new_key_and_has_not_grown() {
        let mut keys = LastOffsets::new(100_000, usize::MAX, (1, 2));
        let fitted = (0_i64..).take_while(|&it| keys.note(&it.to_be_bytes(), Offset(it))).count();
        assert_eq!((fitted, keys.offsets.capacity()), (1792, 1792));
        assert!(keys.note(&7_i64.to_be_bytes(), Offset(5000)));
        assert!(keys.is_superseded(&7_i64.to_be_bytes(), Offset(7)));
        assert!(!keys.is_superseded(&8_i64.to_be_bytes(), Offset(8)));
    }
}
