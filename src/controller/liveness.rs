//! The controller's view of which brokers still run, from their connections to it.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::ids::BrokerRun;

/// A broker whose connection has ended gets this long to make a new one.
const GRACE: Duration = Duration::from_millis(150);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Connected,
    /// It has not connected to this controller yet.
    Expected,
    /// Its connection has ended, as it does when the process ends.
    Closed,
    /// It has said nothing for a whole session timeout.
    Silent,
}

#[derive(Default)]
pub struct Liveness {
    /// With the time since that last changed.
    brokers: BTreeMap<BrokerRun, (Presence, Duration)>,
}

impl Liveness {
    pub fn note(&mut self, run: BrokerRun, presence: Presence) {
        self.brokers.insert(run, (presence, Duration::ZERO));
    }

    /// Returns those of the `live` brokers that are to be fenced now.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        session_timeout: Duration,
        live: &[BrokerRun],
    ) -> Vec<BrokerRun> {
        self.brokers.retain(|run, (it, _)| *it == Presence::Connected || live.contains(run));
        let (mut overdue, mut undecided, mut silent) = (Vec::new(), false, 0);
        let mut longest_overdue = Duration::ZERO;
        for &run in live {
            let (presence, since) =
                self.brokers.entry(run).or_insert((Presence::Expected, Duration::ZERO));
            *since += elapsed;
            silent += usize::from(*presence == Presence::Silent);
            let patience = match presence {
                Presence::Connected => continue,
                Presence::Expected => session_timeout,
                Presence::Closed | Presence::Silent => GRACE,
            };
            match since.checked_sub(patience) {
                Some(late) => {
                    overdue.push(run);
                    longest_overdue = longest_overdue.max(late);
                }
                None => undecided = true,
            }
        }
        // Brokers that fail together must leave together, or the last to go would seem to be the
        // only one with all records. And a majority that is silent is about to replace this
        // controller, which may be the one that is cut off.
        let hesitates = undecided || 2 * silent > live.len();
        if hesitates && longest_overdue < session_timeout { Vec::new() } else { overdue }
    }

    /// Those that have been connected for `duration` without a break.
    pub fn steady(&self, duration: Duration) -> impl Iterator<Item = BrokerRun> {
        let steady = move |(presence, since)| presence == Presence::Connected && since >= duration;
        self.brokers.iter().filter(move |(_, state)| steady(**state)).map(|(&run, _)| run)
    }
}

#[cfg(test)]
mod tests {
    use super::Presence::*;
    use super::*;
    use crate::ids::{BrokerId, Incarnation};

    const TICK: Duration = Duration::from_millis(50);
    const TIMEOUT: Duration = Duration::from_secs(2);

    fn run(id: i32) -> BrokerRun {
        BrokerRun { id: BrokerId(id), incarnation: Incarnation(1) }
    }

    /// When the first are fenced, and which. Broker 0 is the controller.
    fn first_fence(others: &[Presence]) -> Option<(Duration, Vec<BrokerRun>)> {
        let mut liveness = Liveness::default();
        let live: Vec<_> = (0..=others.len() as i32).map(run).collect();
        live.iter().zip([Connected].iter().chain(others)).for_each(|(&r, &p)| liveness.note(r, p));
        let ticks = (1..200).map(|count| (count * TICK, liveness.tick(TICK, TIMEOUT, &live)));
        { ticks }.find(|(_, fenced)| !fenced.is_empty())
    }

    #[test]
    fn connected_brokers_are_never_fenced() {
        assert_eq!(first_fence(&[Connected, Connected]), None);
    }

    #[test]
    fn a_closed_connection_is_acted_on_after_a_short_grace() {
        assert_eq!(first_fence(&[Closed, Connected]), Some((GRACE, vec![run(1)])));
        assert_eq!(first_fence(&[Closed, Closed]), Some((GRACE, vec![run(1), run(2)])));
    }

    #[test]
    fn a_new_controller_fences_all_that_are_missing_in_one_step() {
        assert_eq!(first_fence(&[Closed, Expected]), Some((TIMEOUT, vec![run(1), run(2)])));
    }

    #[test]
    fn a_controller_that_hears_no_majority_gives_it_time_to_elect_another() {
        assert_eq!(first_fence(&[Silent, Silent]).unwrap().0, GRACE + TIMEOUT);
        assert_eq!(first_fence(&[Silent, Connected]).unwrap().0, GRACE);
        assert_eq!(first_fence(&[Silent]).unwrap().0, GRACE);
    }
}
