//! The way from one generation to the next.

use std::time::Duration;

use kafka_protocol::ResponseError::{RebalanceInProgress, UnknownMemberId};

use super::members::Member;
use super::{ClassicGroup, State, Timeout, Turn, millis};

impl ClassicGroup {
    /// Begins a rebalance unless one is being prepared, and ends it if nobody is missing.
    pub(super) fn rebalance(&mut self, turn: &mut Turn<'_>) {
        if !matches!(self.state, State::Preparing { .. }) {
            self.members.iter_mut().for_each(|it| it.refuse_sync(RebalanceInProgress, turn));
            turn.timers.cancel(&mut self.phase_timer);
            let deadline = turn.now + self.rebalance_timeout();
            let gathering_until =
                self.is_empty().then(|| turn.now + turn.config.initial_rebalance_delay);
            self.enter(State::Preparing { deadline, gathering_until }, turn);
        }
        self.try_next_generation(turn);
    }

    /// Does nothing unless a rebalance is being prepared.
    pub(super) fn try_next_generation(&mut self, turn: &mut Turn<'_>) {
        let State::Preparing { deadline, gathering_until } = self.state else { return };
        let due = if self.members.is_empty() {
            turn.now
        } else if self.members.joined() < self.members.len() {
            deadline
        } else {
            let pending_until = self.pending_awaited_until.filter(|_| !self.pending.is_empty());
            gathering_until.max(pending_until).unwrap_or(turn.now).min(deadline)
        };
        if due > turn.now {
            return turn.set_timer(&mut self.phase_timer, due, || Timeout::Phase);
        }
        turn.timers.cancel(&mut self.phase_timer);
        // A static member keeps its place for as long as its session lasts.
        self.dismiss_all(|it| it.join.is_none() && it.profile.instance_id.is_none(), turn);
        if self.members.is_empty() || self.members.joined() > 0 {
            return self.next_generation(turn);
        }
        // Nobody is there to lead. The next join or expiry comes here again.
        let deadline = turn.now + self.rebalance_timeout();
        self.state = State::Preparing { deadline, gathering_until: None };
    }

    pub(super) fn phase_timed_out(&mut self, turn: &mut Turn<'_>) {
        self.phase_timer = None;
        if matches!(self.state, State::Preparing { .. }) {
            self.try_next_generation(turn);
        } else if self.dismiss_all(|member| member.owes_sync, turn) > 0 {
            self.rebalance(turn);
        }
    }

    fn next_generation(&mut self, turn: &mut Turn<'_>) {
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.protocol = self.members.elect_protocol();
        let incumbent = self.leader.as_ref().and_then(|id| self.members.get(id));
        let leader = incumbent.into_iter().chain(self.members.iter()).find(|it| it.join.is_some());
        self.leader = leader.map(|leader| leader.id.clone());
        if self.members.is_empty() {
            self.enter(State::Empty, turn);
            return self.store(turn);
        }
        self.enter(State::Completing, turn);
        for member in self.members.iter_mut() {
            (member.is_new, member.owes_sync) = (false, true);
            member.assignment = Default::default();
            member.begin_session(turn);
        }
        for (id, waiter) in self.members.take_joins() {
            turn.output.answer(waiter, self.admission(id));
        }
        let deadline = turn.now + self.rebalance_timeout();
        turn.set_timer(&mut self.phase_timer, deadline, || Timeout::Phase);
    }

    /// Returns how many there were.
    fn dismiss_all(&mut self, is_late: impl Fn(&Member) -> bool, turn: &mut Turn<'_>) -> usize {
        let late: Vec<_> =
            self.members.iter().filter(|it| is_late(it)).map(|it| it.id.clone()).collect();
        for id in &late {
            tracing::info!("group {:?}: member {id:?} has missed a rebalance", turn.group);
            self.dismiss(id, UnknownMemberId, turn);
        }
        late.len()
    }

    fn rebalance_timeout(&self) -> Duration {
        millis(self.members.iter().map(|it| it.profile.rebalance_timeout_ms).max().unwrap_or(0))
    }
}
