//! Decides what one pass of compaction leaves of a batch.
//!
//! A tombstone outlives the values that it deletes. The pass that removes those gives its batch a
//! horizon, and a pass after that time removes the tombstone.

use std::ops::ControlFlow;

use bytes::Bytes;

use super::keys::LastOffsets;
use crate::ids::Offset;
use crate::record::{Batch, BatchError, BatchHeader, Record};

pub struct Sieve {
    pub keys: LastOffsets,
    pub log_start: Offset,
    /// Below these offsets no key is there twice: before this pass, and after it.
    pub was_clean_until: Offset,
    pub clean_until: Offset,
    /// The end of the last segment that the pass rewrites.
    pub end: Offset,
    pub now_ms: i64,
    pub new_horizon_ms: i64,
    /// Of the tombstones that have been kept so far.
    pub earliest_horizon_ms: Option<i64>,
    /// The end of the last batch that has lost its tombstones.
    pub purged_below: Offset,
}

pub enum Verdict {
    Keep,
    Replace(Bytes),
    Drop,
}

impl Sieve {
    /// What a transaction wrote may have been aborted, so it neither goes nor replaces anything.
    pub fn is_exempt(header: &BatchHeader) -> bool {
        header.is_transactional() || header.is_control()
    }

    pub fn sift(&mut self, batch: Batch<'_>, may_be_retried: bool) -> Result<Verdict, BatchError> {
        let header = batch.header();
        if Self::is_exempt(header) {
            return Ok(Verdict::Keep);
        }
        // Only an earlier pass's horizon counts, not one that a client has sent.
        let horizon_ms =
            header.delete_horizon_ms().filter(|_| header.next_offset() <= self.was_clean_until);
        let tombstones_expired = horizon_ms.is_some_and(|horizon_ms| horizon_ms <= self.now_ms);
        let keep = |record: &Record<'_>| {
            let obsolete = |key| {
                (tombstones_expired && record.value.is_none())
                    || self.keys.is_superseded(key, record.offset)
            };
            record.offset >= self.log_start && !record.key.is_some_and(obsolete)
        };

        let (mut kept, mut has_tombstone, mut purges) = (0, false, false);
        batch.for_each_record(|record| {
            let is_tombstone = record.key.is_some() && record.value.is_none();
            purges |= is_tombstone && tombstones_expired;
            if keep(&record) {
                kept += 1;
                has_tombstone |= is_tombstone;
            }
            ControlFlow::<()>::Continue(())
        })?;
        let needs_horizon = has_tombstone && header.next_offset() <= self.clean_until;
        let new_horizon_ms = (needs_horizon && horizon_ms.is_none()).then_some(self.new_horizon_ms);

        // A reader finds the log's end by the last batch, and a replica knows retries by their headers.
        let verdict = if kept == 0 && !may_be_retried && header.next_offset() < self.end {
            Verdict::Drop
        } else if kept == header.record_count() && new_horizon_ms.is_none() {
            Verdict::Keep
        } else {
            Verdict::Replace(batch.filtered(new_horizon_ms, keep)?)
        };
        if needs_horizon {
            let horizon_ms = horizon_ms.unwrap_or(self.new_horizon_ms);
            self.earliest_horizon_ms =
                Some(self.earliest_horizon_ms.unwrap_or(horizon_ms).min(horizon_ms));
        }
        if purges {
            self.purged_below = header.next_offset();
        }
        Ok(verdict)
    }
}
