//! SyncGroup: the leader's assignment is stored, and each member gets its part.

use bytes::Bytes;
use kafka_protocol::ResponseError::{
    self, InconsistentGroupProtocol, RebalanceInProgress, UnknownServerError,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};
use tokio::sync::oneshot;

use super::members::{Identity, Member};
use super::{ClassicGroup, MAX_GROUP_BYTES, State, Turn};
use crate::coordinator::effects::Promise;
use crate::coordinator::{Context, Coordinator, check_group_id};

impl Coordinator {
    pub fn sync(
        &mut self,
        request: &SyncGroupRequest,
        context: &Context<'_>,
    ) -> Result<Promise<SyncGroupResponse>, ResponseError> {
        check_group_id(&request.group_id)?;
        self.with_members(&request.group_id, context, |group, turn| group.sync(request, turn))
    }
}

impl ClassicGroup {
    fn sync(
        &mut self,
        request: &SyncGroupRequest,
        turn: &mut Turn<'_>,
    ) -> Result<Promise<SyncGroupResponse>, ResponseError> {
        let agrees = request.protocol_type.iter().all(|it| *it == self.protocol_type)
            && (request.protocol_name.is_none() || request.protocol_name == self.protocol);
        let (state, reply) = (self.state, self.sync_reply());
        let who = Identity::new(&request.member_id, &request.group_instance_id);
        let member = self.current_member(who, request.generation_id)?;
        if !agrees {
            return Err(InconsistentGroupProtocol);
        }
        if matches!(state, State::Preparing { .. }) {
            return Err(RebalanceInProgress);
        }
        member.refuse_sync(RebalanceInProgress, turn);
        let (waiter, promise) = oneshot::channel();
        (member.owes_sync, member.sync) = (false, Some(waiter));
        if state == State::Stable {
            member.answer_sync(reply.with_assignment(member.assignment.clone()), turn);
        } else if self.is_leader(&request.member_id) {
            self.assign(&request.assignments, turn);
        }
        Ok(promise)
    }

    /// A member that the leader has left out gets an empty assignment.
    fn assign(&mut self, assignments: &[SyncGroupRequestAssignment], turn: &mut Turn<'_>) {
        let bytes: usize = assignments.iter().map(|entry| entry.assignment.len()).sum();
        // They take the place of the stored ones.
        let limit = MAX_GROUP_BYTES.min(turn.room_bytes.saturating_add(turn.stored_bytes));
        if bytes > limit {
            tracing::warn!(
                "group {:?}: the assignment has {bytes} bytes, and the limit is {limit}; \
                 split the group, or raise memory.limit.bytes",
                turn.group
            );
            self.members.iter_mut().for_each(|it| it.refuse_sync(UnknownServerError, turn));
            return self.rebalance(turn);
        }
        for entry in assignments {
            if let Some(member) = self.members.get_mut(&entry.member_id) {
                member.assignment = Bytes::copy_from_slice(&entry.assignment);
            }
        }
        self.enter(State::Stable, turn);
        self.store(turn);
        let reply = self.sync_reply();
        for member in self.members.iter_mut() {
            member.answer_sync(reply.clone().with_assignment(member.assignment.clone()), turn);
        }
    }

    fn sync_reply(&self) -> SyncGroupResponse {
        SyncGroupResponse::default()
            .with_protocol_type(Some(self.protocol_type.clone()))
            .with_protocol_name(self.protocol.clone())
    }
}

impl Member {
    pub(super) fn refuse_sync(&mut self, error: ResponseError, turn: &mut Turn<'_>) {
        self.answer_sync(SyncGroupResponse::default().with_error_code(error.code()), turn);
    }

    /// Does nothing unless a sync waits.
    fn answer_sync(&mut self, reply: SyncGroupResponse, turn: &mut Turn<'_>) {
        if let Some(waiter) = self.sync.take() {
            turn.output.answer(waiter, reply);
            self.begin_session(turn);
        }
    }
}
