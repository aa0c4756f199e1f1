//! The records of the offsets topic, in Kafka's format, which lag monitors parse.
//!
//! A key's version tells the kind of record. Values are written in version 3 and read from 0.

use bytes::{BufMut, Bytes};
use kafka_protocol::protocol::StrBytes;

use super::owned;
use super::wire::{Reader, put_bytes, put_nullable_string, put_string};
use crate::ids::{LeaderEpoch, Offset};

const OFFSET_KEY: i16 = 1;
const GROUP_KEY: i16 = 2;
const VALUE_VERSION: i16 = 3;
/// The only version of a commit that has a time of expiry.
const EXPIRING_COMMIT_VERSION: i16 = 1;

/// One without a value deletes its key.
#[derive(Clone, Debug, PartialEq)]
pub enum Record<'a> {
    Offset { group: &'a str, topic: &'a str, partition: i32, commit: Option<Commit> },
    Group { group: &'a str, snapshot: Option<Snapshot> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Commit {
    pub offset: Offset,
    pub leader_epoch: LeaderEpoch,
    pub metadata: StrBytes,
    pub committed_at_ms: i64,
    /// Old clients can choose how long their commit is kept.
    pub expires_at_ms: Option<i64>,
}

/// A group of the classic protocol when it became stable or empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub protocol_type: StrBytes,
    pub generation: i32,
    pub protocol: Option<StrBytes>,
    pub leader: Option<StrBytes>,
    pub state_since_ms: i64,
    pub members: Vec<StoredMember>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StoredMember {
    pub id: StrBytes,
    pub profile: Profile,
    pub subscription: Bytes,
    pub assignment: Bytes,
}

/// What a member says about itself when it joins, apart from its protocols.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// Only a static member has one.
    pub instance_id: Option<StrBytes>,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
    pub rebalance_timeout_ms: i32,
    pub session_timeout_ms: i32,
}

impl Profile {
    pub(super) fn bytes(&self) -> usize {
        let instance_id = self.instance_id.as_ref().map_or(0, |id| id.len());
        instance_id + self.client_id.len() + self.client_host.len()
    }
}

impl<'a> Record<'a> {
    pub fn group(&self) -> &'a str {
        let (Self::Offset { group, .. } | Self::Group { group, .. }) = self;
        group
    }

    /// Leaves `value` as it is if the record has none.
    pub fn encode(&self, key: &mut Vec<u8>, value: &mut Vec<u8>) {
        match self {
            Self::Offset { group, topic, partition, commit } => {
                key.put_i16(OFFSET_KEY);
                put_string(key, group);
                put_string(key, topic);
                key.put_i32(*partition);
                commit.iter().for_each(|commit| commit.encode(value));
            }
            Self::Group { group, snapshot } => {
                key.put_i16(GROUP_KEY);
                put_string(key, group);
                snapshot.iter().for_each(|snapshot| snapshot.encode(value));
            }
        }
    }

    pub fn decode(key: &'a [u8], value: Option<&[u8]>) -> Option<Self> {
        let mut key = Reader(key);
        let (kind, group) = (key.i16()?, key.string()?);
        match kind {
            0..=OFFSET_KEY => {
                let (topic, partition) = (key.string()?, key.i32()?);
                let commit = decode_value(value, Commit::decode)?;
                Some(Self::Offset { group, topic, partition, commit })
            }
            GROUP_KEY => {
                Some(Self::Group { group, snapshot: decode_value(value, Snapshot::decode)? })
            }
            _ => None,
        }
    }
}

/// The inner `None` is a deletion.
fn decode_value<T>(
    value: Option<&[u8]>,
    decode: fn(&mut Reader<'_>, i16) -> Option<T>,
) -> Option<Option<T>> {
    let Some(mut value) = value.map(Reader) else { return Some(None) };
    let version = value.i16().filter(|version| (0..=VALUE_VERSION).contains(version))?;
    decode(&mut value, version).map(Some)
}

impl Commit {
    fn encode(&self, out: &mut Vec<u8>) {
        let expires = self.expires_at_ms.is_some();
        out.put_i16(if expires { EXPIRING_COMMIT_VERSION } else { VALUE_VERSION });
        out.put_i64(self.offset.0);
        if !expires {
            out.put_i32(self.leader_epoch.0);
        }
        put_string(out, &self.metadata);
        out.put_i64(self.committed_at_ms);
        self.expires_at_ms.inspect(|&at_ms| out.put_i64(at_ms));
    }

    fn decode(value: &mut Reader<'_>, version: i16) -> Option<Self> {
        Some(Self {
            offset: Offset(value.i64()?),
            leader_epoch: LeaderEpoch(if version >= 3 { value.i32()? } else { -1 }),
            metadata: owned(value.string()?),
            committed_at_ms: value.i64()?,
            expires_at_ms: match version {
                EXPIRING_COMMIT_VERSION => Some(value.i64()?).filter(|&at_ms| at_ms != -1),
                _ => None,
            },
        })
    }
}

impl Snapshot {
    /// Roughly its memory, though it shares some with the members while they do not change.
    pub(super) fn bytes(&self) -> usize {
        let members = self.members.iter().map(|it| {
            let texts = it.id.len() + it.profile.bytes();
            size_of::<StoredMember>() + texts + it.subscription.len() + it.assignment.len()
        });
        self.protocol_type.len() + members.sum::<usize>()
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.put_i16(VALUE_VERSION);
        put_string(out, &self.protocol_type);
        out.put_i32(self.generation);
        put_nullable_string(out, self.protocol.as_deref());
        put_nullable_string(out, self.leader.as_deref());
        out.put_i64(self.state_since_ms);
        out.put_u32(self.members.len() as u32);
        self.members.iter().for_each(|member| member.encode(out));
    }

    fn decode(value: &mut Reader<'_>, version: i16) -> Option<Self> {
        Some(Self {
            protocol_type: owned(value.string()?),
            generation: value.i32()?,
            protocol: value.nullable_string()?.map(owned),
            leader: value.nullable_string()?.map(owned),
            state_since_ms: if version >= 2 { value.i64()? } else { -1 },
            members: (0..value.i32()?)
                .map(|_| StoredMember::decode(value, version))
                .collect::<Option<_>>()?,
        })
    }
}

impl StoredMember {
    fn encode(&self, out: &mut Vec<u8>) {
        put_string(out, &self.id);
        put_nullable_string(out, self.profile.instance_id.as_deref());
        put_string(out, &self.profile.client_id);
        put_string(out, &self.profile.client_host);
        out.put_i32(self.profile.rebalance_timeout_ms);
        out.put_i32(self.profile.session_timeout_ms);
        put_bytes(out, &self.subscription);
        put_bytes(out, &self.assignment);
    }

    fn decode(value: &mut Reader<'_>, version: i16) -> Option<Self> {
        let id = owned(value.string()?);
        let instance_id = if version >= 3 { value.nullable_string()?.map(owned) } else { None };
        let (client_id, client_host) = (owned(value.string()?), owned(value.string()?));
        // Version 0 has one timeout for both.
        let rebalance_timeout_ms = value.i32()?;
        let session_timeout_ms = if version >= 1 { value.i32()? } else { rebalance_timeout_ms };
        let profile = Profile {
            instance_id,
            client_id,
            client_host,
            rebalance_timeout_ms,
            session_timeout_ms,
        };
        Some(Self { id, profile, subscription: value.bytes()?, assignment: value.bytes()? })
    }
}
