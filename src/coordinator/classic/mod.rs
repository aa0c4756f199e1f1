//! The classic group protocol, in which one of the members assigns the partitions.
//!
//! ```text
//! Empty -> Preparing -> Completing -> Stable
//!            |  ^-----------'-----------'      a member comes, goes or changes its subscription
//!            '-> Empty                         none is left
//! ```
//!
//! Subscriptions and assignments pass through unread, so eager and cooperative rebalancing and all
//! assignors are the same here. Only a change of state takes time in proportion to the members.

mod join;
mod members;
mod rebalance;
mod session;
mod sync;
mod views;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use kafka_protocol::protocol::StrBytes;

pub use join::Joiner;
pub use members::Identity;
pub use views::Usage;

use super::effects::Output;
use super::records::{Record, Snapshot, StoredMember};
use super::timers::{Timer, TimerKey, Timers};
use super::{Context, Coordinator};
use crate::config::GroupConfig;
use members::{Member, Members};

/// Bounds a group's subscriptions, and likewise its assignments, since one record holds them all.
const MAX_GROUP_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct ClassicGroup {
    state: State,
    state_since_ms: i64,
    generation: i32,
    /// Empty until the first member joins.
    protocol_type: StrBytes,
    protocol: Option<StrBytes>,
    /// Of the last generation. It may have left since.
    leader: Option<StrBytes>,
    members: Members,
    /// Ids that were handed out, and with which nobody has joined yet.
    pending: HashMap<StrBytes, Option<TimerKey>>,
    pending_bytes: usize,
    /// Until then a rebalance waits for those who got such an id.
    pending_awaited_until: Option<Instant>,
    /// Ends the wait for joins, and after that the wait for syncs.
    phase_timer: Option<TimerKey>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Empty,
    /// Waits for the members to join. A group that was empty also waits for more to come.
    Preparing {
        deadline: Instant,
        gathering_until: Option<Instant>,
    },
    /// Waits for the leader's assignment.
    Completing,
    Stable,
}

pub enum Timeout {
    Phase,
    Session(StrBytes),
    PendingId(StrBytes),
}

/// What a group can see and do while it handles one event.
pub struct Turn<'a> {
    group: StrBytes,
    now: Instant,
    wall_clock_ms: i64,
    config: &'a GroupConfig,
    timers: &'a mut Timers,
    output: &'a mut Output,
    /// By how much the group may grow.
    room_bytes: usize,
    /// What its last snapshot takes.
    stored_bytes: usize,
    /// To be written when the turn ends.
    snapshot: Option<Snapshot>,
}

impl Turn<'_> {
    fn set_timer(
        &mut self,
        slot: &mut Option<TimerKey>,
        deadline: Instant,
        timeout: impl FnOnce() -> Timeout,
    ) {
        self.timers.set_by(slot, deadline, || Timer::Classic(self.group.clone(), timeout()));
    }
}

impl Coordinator {
    /// A group that does not exist acts as an empty one, and is kept only if `act` adds to it.
    pub(super) fn with_members<T>(
        &mut self,
        id: &str,
        context: &Context<'_>,
        act: impl FnOnce(&mut ClassicGroup, &mut Turn<'_>) -> T,
    ) -> T {
        let room_bytes = self.room_for(id, context);
        let index = self.find_or_add(id);
        let (key, group) = self.groups.get_index_mut(index).expect("it has just been found");
        let mut turn = Turn {
            group: key.clone(),
            now: context.now,
            wall_clock_ms: context.wall_clock_ms,
            config: &self.config,
            timers: &mut self.timers,
            output: &mut self.output,
            room_bytes,
            stored_bytes: group.snapshot_bytes,
            snapshot: None,
        };
        let outcome = act(&mut group.membership, &mut turn);
        match turn.snapshot {
            snapshot @ Some(_) => self.write(Record::Group { group: id, snapshot }, context),
            None => self.settle(index),
        }
        outcome
    }
}

impl ClassicGroup {
    pub fn is_empty(&self) -> bool {
        self.state == State::Empty
    }

    /// Roughly its memory, without the assignments, which its snapshot shares.
    pub fn bytes(&self) -> usize {
        self.protocol_type.len() + self.members.memory_bytes() + self.pending_bytes
    }

    /// Has no member, and expects none.
    pub fn is_deserted(&self) -> bool {
        self.is_empty() && self.pending.is_empty()
    }

    pub fn time_out(&mut self, timeout: Timeout, turn: &mut Turn<'_>) {
        match timeout {
            Timeout::Phase => self.phase_timed_out(turn),
            Timeout::Session(id) => self.session_timed_out(&id, turn),
            Timeout::PendingId(id) => {
                self.withdraw_id(&id, turn);
                self.try_next_generation(turn);
            }
        }
    }

    /// Makes a new group the one that was stored.
    pub fn restore(&mut self, snapshot: Snapshot, turn: &mut Turn<'_>) {
        let Snapshot { protocol_type, generation, protocol, leader, state_since_ms, members } =
            snapshot;
        for StoredMember { id, profile, subscription, assignment } in members {
            let protocols = vec![(protocol.clone().unwrap_or_default(), subscription)];
            let mut member = Member::new(id, profile, protocols, turn.now);
            member.assignment = assignment;
            member.begin_session(turn);
            self.members.insert(member);
        }
        self.state = if self.members.is_empty() { State::Empty } else { State::Stable };
        (self.protocol_type, self.protocol, self.leader) = (protocol_type, protocol, leader);
        (self.generation, self.state_since_ms) = (generation, state_since_ms);
        if self.members.len() > turn.config.max_size {
            self.rebalance(turn);
        }
    }

    fn enter(&mut self, state: State, turn: &Turn<'_>) {
        (self.state, self.state_since_ms) = (state, turn.wall_clock_ms);
    }

    fn store(&self, turn: &mut Turn<'_>) {
        let members = self.members.iter().map(|member| StoredMember {
            id: member.id.clone(),
            profile: member.profile.clone(),
            subscription: member.subscription(&self.protocol),
            assignment: member.assignment.clone(),
        });
        turn.snapshot = Some(Snapshot {
            protocol_type: self.protocol_type.clone(),
            generation: self.generation,
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            state_since_ms: self.state_since_ms,
            members: members.collect(),
        });
    }

    fn is_leader(&self, id: &StrBytes) -> bool {
        self.leader.as_ref() == Some(id)
    }
}

/// Roughly what an id takes that was handed out, with its timer.
fn pending_bytes(id: &str) -> usize {
    384 + id.len()
}

fn millis(timeout_ms: i32) -> Duration {
    Duration::from_millis(timeout_ms.try_into().unwrap_or(0))
}
