//! Has the tails give way to what logs take by themselves, and the cache to what connections do.
//!
//! Neither of those can be dropped when memory is short, so they have no part of their own.

use super::store::Store;
use crate::runtime::Runtime;

/// Roughly what a partition takes besides its batches: its state, its last block, its tail's slack.
const LOG_BYTES: usize = 6 << 10;

impl<R: Runtime> Store<R> {
    /// Commits wait while the tails hold more than this.
    pub(super) fn unwritten_limit(&self) -> usize {
        left_of(self.limits.unwritten_bytes, self.log_count() * LOG_BYTES)
    }

    /// Sizes the cache for this much memory that is in use elsewhere.
    pub fn make_way_for(&self, bytes: usize) {
        self.cache.borrow_mut().resize(left_of(self.limits.cache_bytes, bytes));
    }
}

/// An overhead of up to a quarter costs nothing, and a quarter of the part always stays.
fn left_of(part_bytes: usize, overhead_bytes: usize) -> usize {
    part_bytes - overhead_bytes.saturating_sub(part_bytes / 4).min(part_bytes / 4 * 3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_gives_way_only_to_a_large_overhead_and_keeps_a_quarter() {
        let left = [0, 25, 35, 75, 1000].map(|overhead| left_of(100, overhead));
        assert_eq!(left, [100, 100, 90, 50, 25]);
    }
}
