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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::BrokerConfig;
    use crate::ids::ClusterId;
    use crate::metadata::Change;

    const TIMEOUT: Duration = Duration::from_secs(2);
    const READING_INTERVAL: Duration = Duration::from_millis(250);

    /// Broker 2's view of a cluster that broker 1 controls.
    struct View {
        succession: Succession,
        image: ClusterImage,
        now: Instant,
    }

    impl View {
        fn new(brokers: i32, contacts: &[Contact]) -> Self {
            let settings = BrokerConfig::load(None, &[]).unwrap().0.settings;
            let mut image = ClusterImage::new(ClusterId::generate(|| 7), BrokerId(2), settings);
            let changes = (1..=brokers).map(|id| Change::SetBroker(Broker::example(id).into()));
            image.commit(&Vec::from_iter(changes)).unwrap();
            let succession = Succession::new(Broker::example(2).run(), TIMEOUT);
            let mut view = Self { succession, image, now: Instant::now() };
            view.read(0);
            contacts
                .iter()
                .for_each(|&it| view.succession.note_contact(Broker::example(1).run(), it));
            view
        }

        fn read(&mut self, pulse: i32) -> Move {
            self.now += READING_INTERVAL;
            let reign =
                Reign { epoch: ControllerEpoch(1), holder: Some(Broker::example(1)), pulse };
            self.succession.observe(reign, self.now);
            self.succession.next_move(&self.image, self.now)
        }

        /// For how long the pulse must stand still before a claim.
        fn patience(&mut self) -> Duration {
            READING_INTERVAL * (1..100).find(|_| self.read(0) == Move::Claim).unwrap()
        }
    }

    fn poll(voters: &[i32], needed: usize) -> Move {
        Move::Poll { voters: voters.iter().copied().map(BrokerId).collect(), needed }
    }

    #[test]
    fn a_claim_needs_a_majority_while_the_pulse_goes_on() {
        use Contact::*;
        assert_eq!(View::new(3, &[Good]).read(1), Move::Wait);
        assert_eq!(View::new(3, &[Good, Lost]).read(1), poll(&[3], 1));
        assert_eq!(View::new(3, &[Good, Ended]).read(1), poll(&[3], 1));
        assert_eq!(View::new(5, &[Good, Lost]).read(1), poll(&[3, 4, 5], 2));
        assert_eq!(View::new(2, &[Good, Lost]).read(1), Move::Wait);
    }

    #[test]
    fn the_last_other_broker_succeeds_a_controller_that_it_saw_end() {
        assert_eq!(View::new(2, &[Contact::Good, Contact::Ended]).read(1), Move::Claim);
        assert_eq!(View::new(2, &[Contact::Ended]).read(1), Move::Wait);
    }

    #[test]
    fn a_pulse_that_has_stopped_needs_no_votes() {
        assert_eq!(View::new(2, &[Contact::Lost]).patience(), PULSE_PATIENCE);
        assert_eq!(View::new(3, &[Contact::Good]).patience(), PULSE_PATIENCE + TIMEOUT);
    }

    #[test]
    fn time_without_zookeeper_does_not_count_against_the_pulse() {
        let mut view = View::new(2, &[Contact::Lost]);
        view.now += 10 * TIMEOUT;
        assert_eq!(view.patience(), READING_INTERVAL + PULSE_PATIENCE);
    }

    #[test]
    fn claims_in_a_row_come_ever_more_slowly() {
        let mut view = View::new(2, &[Contact::Good, Contact::Ended]);
        let rests = (0..8).map(|_| {
            view.succession.note_claim(view.now);
            view.patience().as_millis()
        });
        assert_eq!(Vec::from_iter(rests), [500, 1000, 2000, 4000, 8000, 16000, 16000, 16000]);
    }
}
