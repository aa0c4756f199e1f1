//! How a member stays in its group and how it goes: heartbeats, commits, leaving and expiry.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::{
    self, IllegalGeneration, RebalanceInProgress, UnknownMemberId,
};
use kafka_protocol::messages::HeartbeatRequest;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::protocol::StrBytes;

use super::join::refusal;
use super::members::{Identity, Member};
use super::{ClassicGroup, State, Timeout, Turn, millis, pending_bytes};
use crate::coordinator::{Codes, Context, Coordinator, check_group_id, code};

/// A client whose first join has waited this long has given up, and is trying with another id.
const FIRST_JOIN_TIMEOUT: Duration = Duration::from_mins(5);

impl Coordinator {
    pub fn heartbeat(
        &mut self,
        request: &HeartbeatRequest,
        context: &Context<'_>,
    ) -> Result<(), ResponseError> {
        check_group_id(&request.group_id)?;
        let group =
            &mut self.groups.get_mut(&request.group_id.0).ok_or(UnknownMemberId)?.membership;
        let who = Identity::new(&request.member_id, &request.group_instance_id);
        group.current_member(who, request.generation_id)?.extend_session(context.now);
        match group.state {
            State::Preparing { .. } => Err(RebalanceInProgress),
            _ => Ok(()),
        }
    }

    pub fn leave(
        &mut self,
        group: &str,
        leavers: &[MemberIdentity],
        context: &Context<'_>,
    ) -> Result<Codes, ResponseError> {
        check_group_id(group)?;
        Ok(self.with_members(group, context, |group, turn| {
            let leavers =
                leavers.iter().map(|it| Identity::new(&it.member_id, &it.group_instance_id));
            leavers.map(|who| code(&group.leave(who, turn))).collect()
        }))
    }
}

impl ClassicGroup {
    /// Members commit what they have read before they give up their partitions, so a rebalance that
    /// is being prepared is no obstacle. Once it is completing, nobody knows what is theirs.
    pub fn admit_commit(
        &mut self,
        who: Identity<'_>,
        generation: i32,
        now: Instant,
    ) -> Result<(), ResponseError> {
        if generation < 0 && self.is_empty() {
            return Ok(());
        }
        let completing = self.state == State::Completing;
        let member = self.current_member(who, generation)?;
        if completing {
            return Err(RebalanceInProgress);
        }
        member.extend_session(now);
        Ok(())
    }

    pub fn withdraw_ids(&mut self, turn: &mut Turn<'_>) {
        std::mem::take(&mut self.pending).values_mut().for_each(|timer| turn.timers.cancel(timer));
        self.pending_bytes = 0;
    }

    /// Returns whether the id was pending.
    pub(super) fn withdraw_id(&mut self, id: &StrBytes, turn: &mut Turn<'_>) -> bool {
        let Some(mut timer) = self.pending.remove(id) else { return false };
        turn.timers.cancel(&mut timer);
        self.pending_bytes -= pending_bytes(id);
        if self.pending.len() < self.pending.capacity() / 8 {
            self.pending.shrink_to_fit();
        }
        true
    }

    pub(super) fn current_member(
        &mut self,
        who: Identity<'_>,
        generation: i32,
    ) -> Result<&mut Member, ResponseError> {
        let member = self.members.identify(who)?;
        (generation == self.generation).then_some(member).ok_or(IllegalGeneration)
    }

    pub(super) fn session_timed_out(&mut self, id: &StrBytes, turn: &mut Turn<'_>) {
        let Some(member) = self.members.get_mut(id) else { return };
        member.session_timer = None;
        // One that waits for a reply cannot send heartbeats. The reply begins a new session.
        if !member.is_new && (member.join.is_some() || member.sync.is_some()) {
            return;
        }
        if member.session_deadline > turn.now {
            return member.watch_session(turn);
        }
        tracing::info!("group {:?}: the session of member {id:?} has expired", turn.group);
        self.expel(id, turn);
    }

    /// Removes a member, and has the others share out its partitions.
    pub(super) fn expel(&mut self, id: &StrBytes, turn: &mut Turn<'_>) {
        self.dismiss(id, UnknownMemberId, turn);
        self.rebalance(turn);
    }

    /// Removes a member. The requests that it has waiting get `error`.
    pub(super) fn dismiss(
        &mut self,
        id: &StrBytes,
        error: ResponseError,
        turn: &mut Turn<'_>,
    ) -> Option<Member> {
        let mut member = self.members.remove(id)?;
        if let Some(waiter) = member.join.take() {
            turn.output.answer(waiter, refusal(error, member.id.clone()));
        }
        member.refuse_sync(error, turn);
        turn.timers.cancel(&mut member.session_timer);
        Some(member)
    }

    /// An administrator names a static member by its instance id alone.
    fn leave(&mut self, who: Identity<'_>, turn: &mut Turn<'_>) -> Result<(), ResponseError> {
        if self.withdraw_id(who.member_id, turn) {
            self.try_next_generation(turn);
            return Ok(());
        }
        let id = match who.member_id.is_empty() {
            true => self.members.id_of_instance(who.instance_id).ok_or(UnknownMemberId)?.clone(),
            false => self.members.identify(who)?.id.clone(),
        };
        self.expel(&id, turn);
        Ok(())
    }
}

impl Member {
    pub(super) fn begin_session(&mut self, turn: &mut Turn<'_>) {
        self.extend_session(turn.now);
        self.watch_session(turn);
    }

    fn extend_session(&mut self, now: Instant) {
        let timeout = millis(self.profile.session_timeout_ms);
        self.session_deadline = now + if self.is_new { FIRST_JOIN_TIMEOUT } else { timeout };
    }

    fn watch_session(&mut self, turn: &mut Turn<'_>) {
        let timeout = || Timeout::Session(self.id.clone());
        turn.set_timer(&mut self.session_timer, self.session_deadline, timeout);
    }
}
