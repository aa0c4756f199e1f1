//! When a broker may claim the next controller epoch.
//!
//! A wrong claim costs an election and never data, so these rules are about speed and calm alone.
//! A broker claims when a majority has lost the controller, or its pulse in ZooKeeper has stopped.

use std::time::{Duration, Instant};

use crate::ids::{BrokerId, BrokerRun, ControllerEpoch};
use crate::metadata::zookeeper::Reign;
use crate::metadata::{Broker, ClusterImage, Standing};

pub const PULSE_INTERVAL: Duration = Duration::from_millis(500);
/// For a broker that has lost the controller too. Others wait a session timeout longer.
const PULSE_PATIENCE: Duration = Duration::from_millis(1250);
/// Readings further apart than this say that ZooKeeper or this broker was away.
const LONGEST_READING_GAP: Duration = Duration::from_secs(1);
/// The rest after a claim doubles with each further one, until there has been calm for long.
const FIRST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contact {
    Untried,
    Good,
    Lost,
    /// It was good, and now nothing listens at the controller's address.
    Ended,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Move {
    Wait,
    /// Claim if this many of `voters` have lost the controller too.
    Poll {
        voters: Vec<BrokerId>,
        needed: usize,
    },
    Claim,
}

pub struct Succession {
    me: BrokerRun,
    session_timeout: Duration,
    reign: Option<Reign>,
    contact: Contact,
    had_contact: bool,
    /// The first and the last reading of the present pulse.
    readings: Option<(Instant, Instant)>,
    last_claim: Option<(Instant, Duration)>,
}

impl Succession {
    pub fn new(me: BrokerRun, session_timeout: Duration) -> Self {
        Self {
            me,
            session_timeout,
            reign: None,
            contact: Contact::Untried,
            had_contact: false,
            readings: None,
            last_claim: None,
        }
    }

    pub fn epoch(&self) -> ControllerEpoch {
        self.reign.as_ref().map_or_else(Default::default, |reign| reign.epoch)
    }

    pub fn holder(&self) -> Option<&Broker> {
        self.reign.as_ref()?.holder.as_ref()
    }

    pub fn contact(&self) -> Contact {
        self.contact
    }

    /// Takes a reading from ZooKeeper. A server that lags may give an old one.
    pub fn observe(&mut self, reign: Reign, now: Instant) {
        if reign.epoch < self.epoch() {
            return;
        }
        if self.holder().map(Broker::run) != reign.holder.as_ref().map(Broker::run) {
            (self.contact, self.had_contact) = (Contact::Untried, false);
        }
        let beat = |reign: &Reign| (reign.epoch, reign.pulse);
        let is_still = self.reign.as_ref().map(beat) == Some(beat(&reign));
        let unbroken =
            self.readings.filter(|(_, last)| is_still && now - *last < LONGEST_READING_GAP);
        self.readings = Some((unbroken.map_or(now, |(first, _)| first), now));
        self.reign = Some(reign);
    }

    pub fn note_contact(&mut self, holder: BrokerRun, contact: Contact) {
        if self.holder().map(Broker::run) == Some(holder) {
            self.had_contact |= contact == Contact::Good;
            // A firewall refuses connections too, so that alone proves nothing.
            let is_unproven = contact == Contact::Ended && !self.had_contact;
            self.contact = if is_unproven { Contact::Lost } else { contact };
        }
    }

    /// This broker's answer to another's poll.
    pub fn has_lost(&self, epoch: ControllerEpoch) -> bool {
        self.epoch() == epoch && matches!(self.contact, Contact::Lost | Contact::Ended)
    }

    pub fn note_claim(&mut self, now: Instant) {
        let recent = self.last_claim.filter(|(at, _)| now - *at < 2 * LONGEST_REST);
        self.last_claim = Some((now, recent.map_or(FIRST_REST, |it| LONGEST_REST.min(2 * it.1))));
    }

    /// To be asked after each reading.
    pub fn next_move(&self, image: &ClusterImage, now: Instant) -> Move {
        let Some(holder) = self.holder().filter(|holder| holder.id != self.me.id) else {
            // A run of this broker that has been replaced leaves its successor alone.
            let is_outdated = self.holder().is_some_and(|it| it.incarnation > self.me.incarnation);
            return if is_outdated { Move::Wait } else { Move::Claim };
        };
        if self.last_claim.is_some_and(|(at, rest)| now - at < rest) {
            return Move::Wait;
        }
        let is_lost = self.has_lost(self.epoch());
        let patience = PULSE_PATIENCE + if is_lost { Duration::ZERO } else { self.session_timeout };
        if self.readings.is_some_and(|(first, last)| last - first >= patience) {
            return Move::Claim;
        }
        if !is_lost {
            return Move::Wait;
        }
        let others = image.live_brokers().map(|broker| broker.id);
        let voters: Vec<_> = others.filter(|id| ![self.me.id, holder.id].contains(id)).collect();
        let has_left = |it: &Broker| it.run() == holder.run() && it.standing == Standing::Gone;
        let is_dead =
            self.contact == Contact::Ended || image.broker(holder.id).is_some_and(has_left);
        // With this broker's own voice, they are more than half.
        match (1 + voters.len() + usize::from(!is_dead)) / 2 {
            0 => Move::Claim,
            needed if needed > voters.len() => Move::Wait,
            needed => Move::Poll { voters, needed },
        }
    }
}
