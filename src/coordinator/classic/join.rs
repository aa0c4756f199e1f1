//! JoinGroup: who is let in, and whether that takes a rebalance.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError::{
    self, FencedInstanceId, GroupMaxSizeReached, InconsistentGroupProtocol, InvalidRequest,
    InvalidSessionTimeout, MemberIdRequired, RebalanceInProgress,
};
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};
use kafka_protocol::protocol::StrBytes;
use tokio::sync::oneshot;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use super::members::{Identity, Member, Protocols};
use super::{ClassicGroup, MAX_GROUP_BYTES, State, Timeout, Turn, millis, pending_bytes};
use crate::coordinator::effects::{Promise, Waiter};
use crate::coordinator::records::Profile;
use crate::coordinator::wire::MAX_STRING_BYTES;
use crate::coordinator::{Context, Coordinator, check_group_id, owned};

/// Leaves room for a dash and a UUID.
const MAX_ID_PREFIX_BYTES: usize = MAX_STRING_BYTES - 1 - Hyphenated::LENGTH;
/// A client comes back with its new id at once. Waiting for it this long saves a second rebalance
/// when many start together, and costs little when one has died in between.
const PENDING_ID_PATIENCE: Duration = Duration::from_millis(250);

/// What is known about a joining client besides its request.
pub struct Joiner {
    pub client_id: StrBytes,
    pub client_host: StrBytes,
    /// Ends its member id, if it needs a new one.
    pub nonce: Uuid,
    /// It understands MEMBER_ID_REQUIRED.
    pub can_return_with_id: bool,
    /// It can be told that it leads, and yet must not assign.
    pub can_skip_assignment: bool,
}

impl Coordinator {
    pub fn join(
        &mut self,
        request: &JoinGroupRequest,
        joiner: Joiner,
        context: &Context<'_>,
    ) -> Result<Promise<JoinGroupResponse>, ResponseError> {
        check_group_id(&request.group_id)?;
        let allowed = self.config.min_session_timeout..=self.config.max_session_timeout;
        if request.session_timeout_ms < 0 || !allowed.contains(&millis(request.session_timeout_ms))
        {
            return Err(InvalidSessionTimeout);
        }
        let names = request.protocols.iter().map(|protocol| &protocol.name);
        let mut texts = names.chain([&request.protocol_type]).chain(&request.group_instance_id);
        if texts.any(|text| text.len() > MAX_ID_PREFIX_BYTES) {
            return Err(InvalidRequest);
        }
        let (waiter, promise) = oneshot::channel();
        self.with_members(&request.group_id, context, |group, turn| {
            group.join(request, joiner, waiter, turn)
        })?;
        Ok(promise)
    }
}

impl ClassicGroup {
    fn join(
        &mut self,
        request: &JoinGroupRequest,
        joiner: Joiner,
        waiter: Waiter<JoinGroupResponse>,
        turn: &mut Turn<'_>,
    ) -> Result<(), ResponseError> {
        let who = Identity::new(&request.member_id, &request.group_instance_id);
        let is_pending = who.instance_id.is_none() && self.pending.contains_key(who.member_id);
        let known_id = match who.member_id.is_empty() {
            true => self.members.id_of_instance(who.instance_id).cloned(),
            false if is_pending => None,
            false => Some(self.members.identify(who)?.id.clone()),
        };
        self.check_protocols(request)?;
        let applicant = applicant(request, &joiner, turn);
        self.check_room(&applicant, known_id.as_ref(), turn)?;

        match known_id {
            Some(id) if id == applicant.id => self.rejoin(applicant, waiter, turn),
            Some(id) => self.replace(&id, applicant, joiner.can_skip_assignment, waiter, turn),
            None if !is_pending && who.instance_id.is_none() && joiner.can_return_with_id => {
                self.hand_out_id(applicant, waiter, turn);
            }
            None => {
                if self.members.is_empty() {
                    self.protocol_type = owned(&request.protocol_type);
                }
                self.add(applicant, waiter, turn);
            }
        }
        Ok(())
    }

    fn check_protocols(&self, request: &JoinGroupRequest) -> Result<(), ResponseError> {
        let right_type = match self.members.is_empty() {
            true => !request.protocol_type.is_empty(),
            false => request.protocol_type == self.protocol_type,
        };
        let shares_one = request.protocols.iter().any(|it| self.members.all_support(&it.name));
        (right_type && shares_one).then_some(()).ok_or(InconsistentGroupProtocol)
    }

    /// During a rebalance the places go to those who join first, and a member that finds none is out.
    fn check_room(
        &mut self,
        applicant: &Member,
        known_id: Option<&StrBytes>,
        turn: &mut Turn<'_>,
    ) -> Result<(), ResponseError> {
        let known = known_id.and_then(|id| self.members.get(id));
        let (has_place, taken) = match self.state {
            State::Preparing { .. } => {
                (known.is_some_and(|member| member.join.is_some()), self.members.joined())
            }
            _ => (known.is_some(), self.members.len()),
        };
        let bytes = self.members.bytes() - known.map_or(0, Member::bytes) + applicant.bytes();
        let growth = applicant.memory_bytes().saturating_sub(known.map_or(0, Member::memory_bytes));
        if (has_place || taken < turn.config.max_size)
            && bytes <= MAX_GROUP_BYTES
            && growth <= turn.room_bytes
        {
            return Ok(());
        }
        self.withdraw_id(&applicant.id, turn);
        match known_id {
            Some(id) => self.expel(id, turn),
            None => self.try_next_generation(turn),
        }
        Err(GroupMaxSizeReached)
    }

    /// A client that times out and tries again would otherwise leave a member behind each time.
    fn hand_out_id(
        &mut self,
        applicant: Member,
        waiter: Waiter<JoinGroupResponse>,
        turn: &mut Turn<'_>,
    ) {
        let (id, deadline) =
            (applicant.id, turn.now + millis(applicant.profile.session_timeout_ms));
        self.pending_bytes += pending_bytes(&id);
        let timer = self.pending.entry(id.clone()).or_default();
        turn.set_timer(timer, deadline, || Timeout::PendingId(id.clone()));
        self.pending_awaited_until = Some(turn.now + PENDING_ID_PATIENCE);
        turn.output.answer(waiter, refusal(MemberIdRequired, id));
    }

    fn add(&mut self, mut member: Member, waiter: Waiter<JoinGroupResponse>, turn: &mut Turn<'_>) {
        self.withdraw_id(&member.id, turn);
        (member.is_new, member.join) = (true, Some(waiter));
        member.begin_session(turn);
        self.members.insert(member);
        if let State::Preparing { gathering_until: Some(until), .. } = &mut self.state {
            *until = turn.now + turn.config.initial_rebalance_delay;
        }
        self.rebalance(turn);
    }

    fn rejoin(
        &mut self,
        applicant: Member,
        waiter: Waiter<JoinGroupResponse>,
        turn: &mut Turn<'_>,
    ) {
        let id = applicant.id.clone();
        let unchanged = self.members.get(&id).is_some_and(|it| it.protocols == applicant.protocols);
        // The leader joins again when the topics have changed, which no subscription shows.
        let missed_reply = match self.state {
            State::Completing => unchanged,
            State::Stable => unchanged && !self.is_leader(&id),
            _ => false,
        };
        if missed_reply {
            return turn.output.answer(waiter, self.admission(id));
        }
        let mut member = self.take_over(&id, applicant, RebalanceInProgress, turn);
        member.join = Some(waiter);
        self.members.insert(member);
        self.rebalance(turn);
    }

    /// A static member that has restarted gets a new id, and its partitions without a rebalance.
    fn replace(
        &mut self,
        old_id: &StrBytes,
        applicant: Member,
        can_skip_assignment: bool,
        waiter: Waiter<JoinGroupResponse>,
        turn: &mut Turn<'_>,
    ) {
        let (id, old_leader) = (applicant.id.clone(), self.leader.clone());
        let member = self.take_over(old_id, applicant, FencedInstanceId, turn);
        self.members.insert(member);
        if self.is_leader(old_id) {
            self.leader = Some(id.clone());
        }
        // While the group is completing, its leader assigns to the old id.
        if self.state != State::Stable || self.members.elect_protocol() != self.protocol {
            let mut member = self.members.remove(&id).expect("it has just been inserted");
            member.join = Some(waiter);
            self.members.insert(member);
            return self.rebalance(turn);
        }
        self.store(turn);
        let admission = match can_skip_assignment {
            true => self.admission(id.clone()).with_skip_assignment(self.is_leader(&id)),
            // An older client would assign if it knew that it leads, and a stable group ignores that.
            false => self
                .admission(id)
                .with_leader(old_leader.unwrap_or_default())
                .with_members(Vec::new()),
        };
        turn.output.answer(waiter, admission);
    }

    /// Takes a member out, and gives its place in the generation to `applicant`. The requests that
    /// it has waiting get `error`.
    fn take_over(
        &mut self,
        id: &StrBytes,
        mut applicant: Member,
        error: ResponseError,
        turn: &mut Turn<'_>,
    ) -> Member {
        let old = self.dismiss(id, error, turn).expect("the caller has found the member");
        applicant.profile.instance_id = old.profile.instance_id;
        (applicant.is_new, applicant.owes_sync) = (old.is_new, old.owes_sync);
        applicant.assignment = old.assignment;
        applicant.begin_session(turn);
        applicant
    }

    /// Tells a member of the current generation. Only the leader learns of the others.
    pub(super) fn admission(&self, id: StrBytes) -> JoinGroupResponse {
        let shown = if self.is_leader(&id) { self.members.len() } else { 0 };
        let members = self.members.iter().take(shown).map(|member| {
            JoinGroupResponseMember::default()
                .with_member_id(member.id.clone())
                .with_group_instance_id(member.profile.instance_id.clone())
                .with_metadata(member.subscription(&self.protocol))
        });
        JoinGroupResponse::default()
            .with_generation_id(self.generation)
            .with_protocol_type(Some(self.protocol_type.clone()))
            .with_protocol_name(self.protocol.clone())
            .with_leader(self.leader.clone().unwrap_or_default())
            .with_member_id(id)
            .with_members(members.collect())
    }
}

/// The member that a request describes, in memory of its own.
fn applicant(request: &JoinGroupRequest, joiner: &Joiner, turn: &Turn<'_>) -> Member {
    let id = if request.member_id.is_empty() {
        let prefix = request.group_instance_id.as_ref().unwrap_or(&joiner.client_id);
        let prefix = &prefix[..prefix.floor_char_boundary(MAX_ID_PREFIX_BYTES)];
        format!("{prefix}-{}", joiner.nonce).into()
    } else {
        owned(&request.member_id)
    };
    let profile = Profile {
        instance_id: request.group_instance_id.as_deref().map(owned),
        client_id: joiner.client_id.clone(),
        client_host: joiner.client_host.clone(),
        rebalance_timeout_ms: request.rebalance_timeout_ms,
        session_timeout_ms: request.session_timeout_ms,
    };
    let mut protocols = Protocols::new();
    for protocol in &request.protocols {
        if protocols.iter().all(|(name, _)| *name != protocol.name) {
            protocols.push((owned(&protocol.name), Bytes::copy_from_slice(&protocol.metadata)));
        }
    }
    Member::new(id, profile, protocols, turn.now)
}

pub(super) fn refusal(error: ResponseError, member_id: StrBytes) -> JoinGroupResponse {
    JoinGroupResponse::default().with_error_code(error.code()).with_member_id(member_id)
}
