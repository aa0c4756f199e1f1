//! Bounds how many idempotent producers a store remembers.
//!
//! Forgetting one that may still retry would let in a duplicate, so new ones are refused instead.

use std::time::Duration;

use super::log::AppendError;
use super::producers::Producers;
use super::store::Store;
use crate::record::BatchHeader;
use crate::runtime::Runtime;

/// By then clients with default settings have given up on a batch.
const EXPIRATION_WHEN_CROWDED: Duration = Duration::from_mins(5);

impl<R: Runtime> Store<R> {
    /// Counts the batch's producer if it is new to its log. A log with less than an equal part
    /// always has room, so that a flood on one partition spares the others.
    pub(super) fn admit_producer(
        &self,
        producers: &Producers,
        batch: &BatchHeader,
    ) -> Result<(), AppendError> {
        if batch.producer_id().is_none_or(|id| producers.knows(id)) {
            return Ok(());
        }
        if self.is_crowded() && producers.count() * self.log_count() >= self.limits.producers {
            // It is a checkpoint that forgets producers.
            self.note_change();
            return Err(AppendError::Crowded);
        }
        self.producer_count.update(|count| count + 1);
        Ok(())
    }

    /// How long an idle producer is remembered.
    pub(super) fn producer_expiration(&self) -> Duration {
        match self.is_crowded() {
            true => self.limits.producer_expiration.min(EXPIRATION_WHEN_CROWDED),
            false => self.limits.producer_expiration,
        }
    }

    /// Takes in those that were forgotten, recovered or copied from a leader since the last count.
    pub(super) fn count_producers(&self) {
        let logs = self.logs.borrow();
        let counts = logs.values().map(|log| log.state.borrow().summary.producers.count());
        self.producer_count.set(counts.sum());
    }

    fn is_crowded(&self) -> bool {
        self.producer_count.get() >= self.limits.producers
    }
}
