//! What the connections of a run have achieved, and what is still under way. They all share one.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::time::Instant;

use hdrhistogram::Histogram;
use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::plan::{Mode, Plan};
use crate::client;
use crate::ids::Offset;

/// An hour. Anything slower is recorded as this.
const MAX_LATENCY_NS: u64 = 3_600_000_000_000;
/// What a broker answers for a partition or group that is now another's.
const MOVED: [ResponseError; 2] =
    [ResponseError::NotLeaderOrFollower, ResponseError::NotCoordinator];

pub struct Tally {
    pub produced: Flow,
    pub consumed: Flow,
    pub errors: Errors,
    /// Records that may still be sent or, when only consuming, read.
    pub allowance: u64,
    /// Records sent that the broker has not answered for.
    pub unanswered: u64,
    /// When records last arrived, on either side.
    pub last_progress: Instant,
    /// The next offset to read, by partition.
    pub positions: FxHashMap<i32, Offset>,
    /// Only end to end.
    deliveries: Option<Deliveries>,
}

/// The records that went one way.
pub struct Flow {
    pub totals: Totals,
    pub latency_ns: Histogram<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub records: u64,
    /// Of batches, as they are sent and stored.
    pub bytes: u64,
}

/// Pairs each acknowledged batch with its arrival at a consumer, so that records need not carry the
/// time. Either may be the first to be known.
#[derive(Default)]
struct Deliveries {
    /// When a batch was due or when it arrived, by partition and base offset.
    halves: FxHashMap<(i32, Offset), Instant>,
    /// How many of the halves wait for their arrival.
    awaited: usize,
}

/// How often the broker answered with each error that may pass.
#[derive(Clone, Default, Serialize)]
pub struct Errors(BTreeMap<String, u64>);

impl Tally {
    pub fn new(plan: &Plan) -> Self {
        Self {
            produced: Flow::new(),
            consumed: Flow::new(),
            errors: Errors::default(),
            allowance: plan.records.unwrap_or(u64::MAX),
            unanswered: 0,
            last_progress: Instant::now(),
            positions: FxHashMap::default(),
            deliveries: (plan.mode == Mode::EndToEnd).then(Deliveries::default),
        }
    }

    /// Whether there is nothing more to send and nothing to wait for.
    pub fn is_settled(&self) -> bool {
        let awaited = self.deliveries.as_ref().map_or(0, |deliveries| deliveries.awaited);
        self.allowance == 0 && self.unanswered == 0 && awaited == 0
    }

    /// Notes a request that is about to be sent, unless the run allows no more.
    pub fn admit(&mut self, records: u64) -> bool {
        if self.allowance == 0 {
            return false;
        }
        self.allowance = self.allowance.saturating_sub(records);
        self.unanswered += records;
        true
    }

    pub fn on_stored(&mut self, amount: Totals, now: Instant) {
        self.produced.add(amount);
        self.last_progress = now;
    }

    /// Notes at which offset the batch that was `due` then has been stored.
    pub fn on_placed(&mut self, partition: i32, offset: Offset, due: Instant) {
        let Some(deliveries) = &mut self.deliveries else { return };
        match deliveries.pair(partition, offset, due) {
            Some(arrived) => self.consumed.time(due, arrived),
            None => deliveries.awaited += 1,
        }
    }

    pub fn on_fetched(&mut self, partition: i32, offset: Offset, amount: Totals, now: Instant) {
        self.consumed.add(amount);
        self.last_progress = now;
        let Some(deliveries) = &mut self.deliveries else {
            self.allowance = self.allowance.saturating_sub(amount.records);
            return;
        };
        if let Some(due) = deliveries.pair(partition, offset, now) {
            deliveries.awaited = deliveries.awaited.saturating_sub(1);
            self.consumed.time(due, now);
        }
    }
}

impl Deliveries {
    /// Returns the batch's other half, or else keeps this one.
    fn pair(&mut self, partition: i32, offset: Offset, half: Instant) -> Option<Instant> {
        match self.halves.entry((partition, offset)) {
            Entry::Occupied(other) => Some(other.remove()),
            Entry::Vacant(place) => {
                place.insert(half);
                None
            }
        }
    }
}

impl Flow {
    fn new() -> Self {
        let latency_ns = Histogram::new_with_max(MAX_LATENCY_NS, 3).expect("the bounds are valid");
        Self { totals: Totals::default(), latency_ns }
    }

    pub fn time(&mut self, from: Instant, to: Instant) {
        self.latency_ns.saturating_record((to - from).as_nanos() as u64);
    }

    fn add(&mut self, amount: Totals) {
        self.totals.records += amount.records;
        self.totals.bytes += amount.bytes;
    }
}

impl Errors {
    /// Returns whether `outcome` is a success. An error that will not pass on this connection
    /// ends that.
    pub fn note(&mut self, outcome: client::Result<()>) -> client::Result<bool> {
        let Err(error) = outcome else { return Ok(true) };
        let passes = |code: &ResponseError| code.is_retriable() && !MOVED.contains(code);
        let Some(code) = error.code().filter(passes) else { return Err(error) };
        *self.0.entry(code.to_string()).or_default() += 1;
        Ok(false)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts: Vec<_> = self.0.iter().map(|(name, count)| format!("{count} {name}")).collect();
        f.pad(&if counts.is_empty() { "none".to_owned() } else { counts.join(", ") })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_delivery_is_timed_whether_its_acknowledgement_or_its_arrival_comes_first() {
        let due = Instant::now();
        let arrived = due + Duration::from_nanos(500);
        let mut tally = Tally {
            produced: Flow::new(),
            consumed: Flow::new(),
            errors: Errors::default(),
            allowance: 0,
            unanswered: 0,
            last_progress: due,
            positions: FxHashMap::default(),
            deliveries: Some(Deliveries::default()),
        };
        tally.on_fetched(0, Offset(7), Totals::default(), arrived);
        tally.on_placed(0, Offset(7), due);
        tally.on_placed(1, Offset(7), due);
        assert!(!tally.is_settled());
        tally.on_fetched(1, Offset(7), Totals::default(), arrived);
        assert!(tally.is_settled());
        assert_eq!(tally.consumed.latency_ns.count_at(500), 2);
    }

    #[test]
    fn a_passing_error_is_counted_and_a_lasting_one_ends_the_run() {
        let mut errors = Errors::default();
        assert!(errors.note(Ok(())).unwrap());
        assert!(!errors.note(Err(ResponseError::NotEnoughReplicas.into())).unwrap());
        assert!(errors.note(Err(ResponseError::MessageTooLarge.into())).is_err());
        assert_eq!(errors.to_string(), "1 NotEnoughReplicas");
    }
}
