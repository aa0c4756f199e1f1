//! Topics and their partitions.

use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::BrokerIds;
use crate::config::{Overrides, TopicConfig};
use crate::ids::{BrokerId, BrokerRun, DirectoryId, LeaderEpoch, PartitionId, ProducerId, TopicId};

/// Holds the groups and their commits.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

#[derive(Debug, PartialEq)]
pub struct Topic {
    pub definition: Arc<TopicDefinition>,
    /// The overrides on top of this broker's defaults.
    pub config: TopicConfig,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicDefinition {
    pub id: TopicId,
    pub name: Arc<str>,
    /// The settings that were set on the topic itself.
    pub overrides: Overrides,
    /// A topic of this name was deleted shortly before, and its producers may still be running.
    pub reuses_name: bool,
    /// By the controller's clock; 0 if it is not known.
    pub created_at_ms: i64,
    /// Nobody chose its replication factor, so it gains replicas as brokers join.
    pub takes_default_factor: bool,
    pub partitions: Vec<PartitionState>,
}

/// The stored names are short, since a failover writes thousands of these at once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PartitionState {
    /// [`BrokerId::NOBODY`] if there is none.
    #[serde(rename = "l")]
    pub leader: BrokerId,
    /// Rises with every change of leader, and when the leader has restarted.
    #[serde(rename = "e")]
    pub leader_epoch: LeaderEpoch,
    /// Rises with every change to this state.
    #[serde(rename = "v")]
    pub version: u32,
    /// On every replica, the owning shard is this modulo the broker's shards. Never changes.
    #[serde(rename = "s")]
    pub slot: u32,
    /// The preferred leader first.
    #[serde(rename = "r")]
    pub replicas: BrokerIds,
    #[serde(rename = "i", skip_serializing_if = "BrokerIds::is_empty")]
    pub in_sync: BrokerIds,
    /// The watermark moves only while this many are in sync. Recorded, so that the leader and the
    /// controller agree on it.
    #[serde(rename = "m")]
    pub min_in_sync: u16,
    /// Out of sync only since the watermark froze, so they hold every committed record.
    #[serde(skip_serializing_if = "BrokerIds::is_empty")]
    pub eligible: BrokerIds,
    /// Added later, and never yet in sync.
    #[serde(skip_serializing_if = "BrokerIds::is_empty")]
    pub joining: BrokerIds,
    /// Damaged or failed in their broker's present run, and not restored since.
    #[serde(skip_serializing_if = "BrokerIds::is_empty")]
    pub offline: BrokerIds,
    /// Out of sync but intact, the one that was in sync last first.
    #[serde(rename = "b", skip_serializing_if = "BrokerIds::is_empty")]
    pub behind: BrokerIds,
    /// Kept only while there is no leader.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mislaid: Vec<MislaidCopy>,
    /// A producer below this id may go on from batches that are not in the log: those of an earlier
    /// topic of this name, or those that an unclean election has lost.
    #[serde(skip_serializing_if = "is_zero")]
    pub lost_producers_below: ProducerId,
}

/// Every committed record is in these directories, but their broker has come back without them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MislaidCopy {
    pub broker: BrokerId,
    pub directories: Vec<(DirectoryId, u64)>,
}

/// A leader's wish to change its in-sync set, or to hand over.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    pub partition: PartitionId,
    /// That of the state which it is to change.
    pub version: u32,
    pub join: Vec<BrokerRun>,
    pub leave: Vec<BrokerId>,
    /// A replica that is to lead instead: its log is ahead of the leader's or sounder, or its disk has room.
    pub successor: Option<BrokerId>,
}

/// What is remembered of a deleted topic while some of its data may be left, and a little longer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tombstone {
    pub topic: TopicId,
    pub name: Arc<str>,
    /// Those that have yet to report that their data is gone.
    pub holders: BrokerIds,
    /// When the last of them did, by the controller's clock.
    #[serde(default)]
    pub cleaned_at_ms: i64,
}

impl Deref for Topic {
    type Target = TopicDefinition;

    fn deref(&self) -> &TopicDefinition {
        &self.definition
    }
}

impl TopicDefinition {
    pub fn is_internal(&self) -> bool {
        &*self.name == OFFSETS_TOPIC
    }

    pub fn partition(&self, index: i32) -> Option<&PartitionState> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    pub fn partition_ids(&self) -> impl Iterator<Item = PartitionId> {
        (0..self.partitions.len() as i32).map(|index| PartitionId { topic: self.id, index })
    }

    /// A group's commit from before this time was for an earlier topic of the same name.
    pub fn commits_count_from_ms(&self) -> i64 {
        if self.reuses_name { self.created_at_ms } else { i64::MIN }
    }

    pub(super) fn tombstone(&self) -> Tombstone {
        let mut holders = BrokerIds::new();
        for id in self.partitions.iter().flat_map(|it| &it.replicas) {
            if !holders.contains(id) {
                holders.push(*id);
            }
        }
        Tombstone { topic: self.id, name: self.name.clone(), holders, cleaned_at_ms: 0 }
    }
}

impl PartitionState {
    /// A new partition, led by the first of its `replicas`.
    pub fn new(replicas: BrokerIds, slot: u32) -> Self {
        let (leader, in_sync) = (replicas[0], replicas.clone());
        Self { leader, slot, replicas, in_sync, min_in_sync: 1, ..Self::default() }
    }

    /// Whether another replica than that on `broker` is known to hold every committed record.
    pub fn has_claimant_besides(&self, broker: BrokerId) -> bool {
        self.in_sync.iter().chain(&self.eligible).any(|&id| id != broker)
    }
}

fn is_zero(id: &ProducerId) -> bool {
    id.0 == 0
}
