//! A group's members, with the counts that spare each request a walk through all of them.

use std::collections::HashMap;
use std::time::Instant;

use bytes::Bytes;
use indexmap::IndexMap;
use kafka_protocol::ResponseError::{self, FencedInstanceId, UnknownMemberId};
use kafka_protocol::messages::{JoinGroupResponse, SyncGroupResponse};
use kafka_protocol::protocol::StrBytes;

use crate::coordinator::effects::Waiter;
use crate::coordinator::records::Profile;
use crate::coordinator::timers::TimerKey;

/// Each assignor's name, once, with the subscription for it. The favourite comes first.
pub type Protocols = Vec<(StrBytes, Bytes)>;

/// Who a request says that it is from.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub member_id: &'a StrBytes,
    pub instance_id: Option<&'a StrBytes>,
}

impl<'a> Identity<'a> {
    pub fn new(member_id: &'a StrBytes, instance_id: &'a Option<StrBytes>) -> Self {
        Self { member_id, instance_id: instance_id.as_ref() }
    }
}

/// Its id, profile, protocols and join change only while it is out of [`Members`], which counts them.
pub struct Member {
    pub id: StrBytes,
    pub profile: Profile,
    pub protocols: Protocols,
    pub join: Option<Waiter<JoinGroupResponse>>,
    pub sync: Option<Waiter<SyncGroupResponse>>,
    pub assignment: Bytes,
    /// Has been in no generation yet.
    pub is_new: bool,
    /// Has not asked for its assignment in this generation.
    pub owes_sync: bool,
    pub session_deadline: Instant,
    pub session_timer: Option<TimerKey>,
}

impl Member {
    pub fn new(id: StrBytes, profile: Profile, protocols: Protocols, now: Instant) -> Self {
        Self {
            id,
            profile,
            protocols,
            join: None,
            sync: None,
            assignment: Bytes::new(),
            is_new: false,
            owes_sync: false,
            session_deadline: now,
            session_timer: None,
        }
    }

    /// For `protocol`, or for its favourite if it does not have that one.
    pub fn subscription(&self, protocol: &Option<StrBytes>) -> Bytes {
        let named = self.protocols.iter().find(|(name, _)| Some(name) == protocol.as_ref());
        named.unwrap_or(&self.protocols[0]).1.clone()
    }

    /// Roughly what it adds to the group's record, apart from its assignment.
    pub fn bytes(&self) -> usize {
        let protocols =
            self.protocols.iter().map(|(name, subscription)| name.len() + subscription.len());
        2 * self.id.len() + self.profile.client_id.len() + protocols.sum::<usize>()
    }

    /// Roughly its memory, with its timer and its places in tables that have room to grow.
    pub fn memory_bytes(&self) -> usize {
        const PROTOCOL_BYTES: usize = 256;
        3 * size_of::<Self>()
            + self.protocols.len() * PROTOCOL_BYTES
            + self.profile.bytes()
            + self.bytes()
    }
}

#[derive(Default)]
pub struct Members {
    by_id: IndexMap<StrBytes, Member>,
    ids_by_instance: HashMap<StrBytes, StrBytes>,
    /// How many members have each protocol.
    support: HashMap<StrBytes, usize>,
    joined: usize,
    bytes: usize,
    memory_bytes: usize,
}

impl Members {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    /// How many wait for the next generation.
    pub fn joined(&self) -> usize {
        self.joined
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.by_id.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Member> {
        self.by_id.values_mut()
    }

    pub fn get(&self, id: &StrBytes) -> Option<&Member> {
        self.by_id.get(id)
    }

    pub fn get_mut(&mut self, id: &StrBytes) -> Option<&mut Member> {
        self.by_id.get_mut(id)
    }

    pub fn id_of_instance(&self, instance_id: Option<&StrBytes>) -> Option<&StrBytes> {
        self.ids_by_instance.get(instance_id?)
    }

    /// A static member is fenced once another has joined with its instance id.
    pub fn identify(&mut self, who: Identity<'_>) -> Result<&mut Member, ResponseError> {
        if who.instance_id.is_some()
            && self.id_of_instance(who.instance_id).ok_or(UnknownMemberId)? != who.member_id
        {
            return Err(FencedInstanceId);
        }
        self.get_mut(who.member_id).ok_or(UnknownMemberId)
    }

    pub fn insert(&mut self, member: Member) {
        if let Some(instance_id) = &member.profile.instance_id {
            self.ids_by_instance.insert(instance_id.clone(), member.id.clone());
        }
        for (name, _) in &member.protocols {
            *self.support.entry(name.clone()).or_default() += 1;
        }
        self.joined += usize::from(member.join.is_some());
        self.bytes += member.bytes();
        self.memory_bytes += member.memory_bytes();
        self.by_id.insert(member.id.clone(), member);
    }

    pub fn remove(&mut self, id: &StrBytes) -> Option<Member> {
        let member = self.by_id.swap_remove(id)?;
        if let Some(instance_id) = &member.profile.instance_id {
            self.ids_by_instance.remove(instance_id);
        }
        for (name, _) in &member.protocols {
            match self.support.get_mut(name) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = self.support.remove(name),
            }
        }
        self.joined -= usize::from(member.join.is_some());
        self.bytes -= member.bytes();
        self.memory_bytes -= member.memory_bytes();
        if self.len() < self.by_id.capacity() / 8 {
            self.by_id.shrink_to_fit();
            self.ids_by_instance.shrink_to_fit();
            self.support.shrink_to_fit();
        }
        Some(member)
    }

    /// The joins that wait, each with its member's id.
    pub fn take_joins(&mut self) -> Vec<(StrBytes, Waiter<JoinGroupResponse>)> {
        self.joined = 0;
        self.iter_mut().filter_map(|it| Some((it.id.clone(), it.join.take()?))).collect()
    }

    pub fn all_support(&self, protocol: &StrBytes) -> bool {
        self.support.get(protocol).copied().unwrap_or(0) == self.len()
    }

    /// Each member votes for its favourite among the protocols that all have.
    pub fn elect_protocol(&self) -> Option<StrBytes> {
        let mut votes = IndexMap::<&StrBytes, usize>::new();
        for member in self.iter() {
            let (choice, _) = member.protocols.iter().find(|(name, _)| self.all_support(name))?;
            *votes.entry(choice).or_default() += 1;
        }
        votes.into_iter().max_by_key(|&(name, count)| (count, name)).map(|(name, _)| name.clone())
    }
}
