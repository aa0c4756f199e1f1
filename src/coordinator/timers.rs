//! A coordinator's timeouts, in the order in which they pass.

use std::collections::BTreeMap;
use std::time::Instant;

use kafka_protocol::protocol::StrBytes;

use super::classic::Timeout;

pub enum Timer {
    /// Some commit or group may have outlived the retention.
    Expiry,
    /// Concerns the group with this id.
    Classic(StrBytes, Timeout),
}

pub type TimerKey = (Instant, u64);

#[derive(Default)]
pub struct Timers {
    queue: BTreeMap<TimerKey, Timer>,
    issued: u64,
}

impl Timers {
    /// Has the timer in `slot` go off by `deadline`. One that is due earlier is left alone, and its
    /// owner sets it again when it goes off, so that a heartbeat does not touch the queue.
    pub fn set_by(
        &mut self,
        slot: &mut Option<TimerKey>,
        deadline: Instant,
        timer: impl FnOnce() -> Timer,
    ) {
        if slot.is_none_or(|(due, _)| deadline < due) {
            self.cancel(slot);
            self.issued += 1;
            self.queue.insert(*slot.insert((deadline, self.issued)), timer());
        }
    }

    pub fn cancel(&mut self, slot: &mut Option<TimerKey>) {
        if let Some(key) = slot.take() {
            self.queue.remove(&key);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.queue.first_key_value().map(|(&(due, _), _)| due)
    }

    /// The timer's owner must empty its slot.
    pub fn pop_due(&mut self, now: Instant) -> Option<Timer> {
        self.queue.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }
}
