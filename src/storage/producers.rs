//! What one log remembers of its idempotent producers, so that a retry adds no duplicate.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::ids::{Offset, ProducerId};
use crate::record::BatchHeader;

/// Clients keep at most this many batches of a partition in flight.
const BATCHES_IN_FLIGHT: usize = 5;
/// One more says where a producer stands if all of those are cut.
const REMEMBERED_BATCHES: usize = BATCHES_IN_FLIGHT + 1;
/// Stands for all ids, until the metadata tells how many have been handed out.
const ANY: ProducerId = ProducerId(i64::MAX);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Producers {
    known: KnownProducers,
    /// A producer below this id may have written to the partition, and yet not be known.
    forgotten_below: ProducerId,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KnownProducers(FxHashMap<ProducerId, Producer>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Producer {
    epoch: i16,
    last_append_ms: i64,
    batches: VecDeque<StoredBatch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredBatch {
    first_sequence: i32,
    last_sequence: i32,
    pub base_offset: Offset,
    pub max_timestamp: i64,
}

impl StoredBatch {
    /// Stands for whatever came before `sequence`, and matches no retry.
    fn before(sequence: i32) -> Self {
        let last_sequence = sequence.wrapping_sub(1);
        Self { first_sequence: i32::MIN, last_sequence, base_offset: Offset(-1), max_timestamp: -1 }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SequenceError {
    #[error("the producer's epoch is {given}, but epoch {current} has replaced it")]
    StaleEpoch { given: i16, current: i16 },
    #[error("the batch begins at sequence {given}; expected {expected}")]
    OutOfOrder { given: i32, expected: i32 },
    #[error("the batch begins at sequence {given}, but the partition has never been written to")]
    NotFirst { given: i32 },
    #[error("the batch begins at sequence {given}, but the producer's first has not come")]
    Overtaking { given: i32 },
}

impl Producers {
    /// For a log that has no record of whom it has forgotten.
    pub fn with_unknown_past(known: KnownProducers) -> Self {
        Self { known, forgotten_below: ANY }
    }

    /// No producer from this id on has written to the partition.
    pub fn seen_below(&self) -> ProducerId {
        self.known.0.keys().map(|&id| after(id)).fold(self.forgotten_below, Ord::max)
    }

    /// Lets the unknown producers below `id` go on at any sequence.
    pub fn excuse_below(&mut self, id: ProducerId) {
        self.forgotten_below = self.forgotten_below.max(id);
    }

    /// For a log that may have lost all batches of any producer.
    pub fn excuse_all(&mut self) {
        self.forgotten_below = ANY;
    }

    /// Narrows an unknown past to the ids that have been handed out.
    pub fn bound_past(&mut self, next_id: ProducerId) {
        if self.forgotten_below == ANY {
            self.forgotten_below = next_id;
        }
    }

    /// Decides whether a batch may follow. If it is a retry, returns what was stored for it.
    pub fn check(
        &self,
        batch: &BatchHeader,
        log_is_new: bool,
    ) -> Result<Option<StoredBatch>, SequenceError> {
        let Some(id) = batch.producer_id() else { return Ok(None) };
        let (given, epoch) = (batch.base_sequence(), batch.producer_epoch());
        let expected = match self.known.0.get(&id) {
            // Here nothing can have expired, so a later batch is overtaking the producer's first.
            None if log_is_new && given != 0 => return Err(SequenceError::NotFirst { given }),
            None if id >= self.forgotten_below && given != 0 => {
                return Err(SequenceError::Overtaking { given });
            }
            None => given,
            Some(known) if epoch < known.epoch => {
                return Err(SequenceError::StaleEpoch { given: epoch, current: known.epoch });
            }
            Some(known) if epoch > known.epoch => 0,
            Some(known) => {
                let sequences = (given, batch.last_sequence());
                let mut stored = known.batches.iter().rev().take(BATCHES_IN_FLIGHT);
                if let Some(&same) =
                    stored.find(|b| (b.first_sequence, b.last_sequence) == sequences)
                {
                    return Ok(Some(same));
                }
                known
                    .batches
                    .back()
                    .map_or(0, |last| last.last_sequence.checked_add(1).unwrap_or(0))
            }
        };
        if given == expected {
            Ok(None)
        } else {
            Err(SequenceError::OutOfOrder { given, expected })
        }
    }

    pub fn count(&self) -> usize {
        self.known.0.len()
    }

    pub fn knows(&self, id: ProducerId) -> bool {
        self.known.0.contains_key(&id)
    }

    /// Accounts for a batch that is in the log.
    pub fn record(&mut self, batch: &BatchHeader, now_ms: i64) {
        let Some(id) = batch.producer_id().filter(|_| !batch.is_control()) else { return };
        let producer = self.known.0.entry(id).or_default();
        if producer.epoch != batch.producer_epoch() {
            producer.epoch = batch.producer_epoch();
            producer.batches.clear();
        }
        if producer.batches.len() == REMEMBERED_BATCHES {
            producer.batches.pop_front();
        }
        producer.last_append_ms = now_ms;
        producer.batches.push_back(StoredBatch {
            first_sequence: batch.base_sequence(),
            last_sequence: batch.last_sequence(),
            base_offset: batch.base_offset(),
            max_timestamp: batch.max_timestamp(),
        });
    }

    /// Forgets the batches from `end` on, so that their retries are appended again, in order.
    pub fn forget_from(&mut self, end: Offset) {
        for Producer { batches, .. } in self.known.0.values_mut() {
            let Some(&oldest) = batches.front() else { continue };
            batches.retain(|batch| batch.base_offset < end);
            if batches.is_empty() {
                batches.push_back(StoredBatch::before(oldest.first_sequence));
            }
        }
    }

    pub fn remembers(&self, batch: &BatchHeader) -> bool {
        let producer = batch.producer_id().and_then(|id| self.known.0.get(&id));
        producer.is_some_and(|it| it.batches.iter().any(|it| it.base_offset == batch.base_offset()))
    }

    pub fn forget_idle_since(&mut self, cutoff_ms: i64) {
        let idle = self.known.0.extract_if(|_, producer| producer.last_append_ms <= cutoff_ms);
        self.forgotten_below = idle.map(|(id, _)| after(id)).fold(self.forgotten_below, Ord::max);
    }
}

fn after(id: ProducerId) -> ProducerId {
    ProducerId(id.0.saturating_add(1))
}
