//! Reads `cluster.metadata` in format 1, which knew only a single node.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::{BrokerIds, BrokerOverrides, Change, PartitionState, Tombstone, TopicDefinition};
use crate::config::Overrides;
use crate::ids::{BrokerId, LeaderEpoch, ProducerId, TopicId};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OldChange {
    CreateTopic(OldTopic),
    AddPartitions { topic: TopicId, partitions: Vec<OldPartition> },
    ConfigureTopic { topic: TopicId, overrides: Overrides },
    ConfigureBrokers(BrokerOverrides),
    DeleteTopic(TopicId),
    ForgetDeletedTopics,
    RaiseLeaderEpochs(BrokerId),
    ReserveProducerIds(ProducerId),
}

#[derive(Deserialize)]
pub struct OldTopic {
    id: TopicId,
    name: Arc<str>,
    overrides: Overrides,
    first_slot: u64,
    reuses_name: bool,
    partitions: Vec<OldPartition>,
}

#[derive(Deserialize)]
pub struct OldPartition {
    leader: BrokerId,
    leader_epoch: LeaderEpoch,
}

/// Returns a snapshot of the state that `changes` lead to.
pub fn migrate(changes: Vec<OldChange>) -> Vec<Change> {
    let mut snapshot = Vec::new();
    let mut topics = BTreeMap::new();
    let mut tombstones = Vec::new();
    for change in changes {
        match change {
            OldChange::CreateTopic(topic) => _ = topics.insert(topic.id, topic),
            OldChange::AddPartitions { topic, partitions } => {
                topics.entry(topic).and_modify(|it| it.partitions.extend(partitions));
            }
            OldChange::ConfigureTopic { topic, overrides } => {
                topics.entry(topic).and_modify(|it| it.overrides = overrides);
            }
            OldChange::ConfigureBrokers(it) => snapshot.push(Change::ConfigureBrokers(it)),
            OldChange::DeleteTopic(topic) => {
                let name = topics.remove(&topic).map(|it| it.name).unwrap_or_default();
                tombstones.push(Tombstone {
                    topic,
                    name,
                    holders: BrokerIds::new(),
                    cleaned_at_ms: 0,
                });
            }
            OldChange::ForgetDeletedTopics => tombstones.clear(),
            OldChange::RaiseLeaderEpochs(leader) => {
                let partitions = topics.values_mut().flat_map(|it| &mut it.partitions);
                partitions.filter(|it| it.leader == leader).for_each(|it| it.leader_epoch.0 += 1);
            }
            OldChange::ReserveProducerIds(end) => snapshot.push(Change::ReserveProducerIds(end)),
        }
    }
    let topics: Vec<_> = topics.into_values().map(definition).collect();
    let last = topics.iter().flat_map(|it| &it.partitions).max_by_key(|it| it.slot);
    snapshot.extend(last.map(|it| Change::SetNextSlots([(it.leader, it.slot + 1)].into())));
    snapshot.extend(topics.into_iter().map(|it| Change::CreateTopic(it.into())));
    snapshot.extend(tombstones.into_iter().map(Change::SetTombstone));
    snapshot
}

fn definition(topic: OldTopic) -> TopicDefinition {
    let OldTopic { id, name, overrides, first_slot, reuses_name, partitions } = topic;
    let partitions = (first_slot..).zip(partitions).map(|(slot, old)| PartitionState {
        leader_epoch: old.leader_epoch,
        ..PartitionState::new(BrokerIds::from_slice(&[old.leader]), slot as u32)
    });
    TopicDefinition {
        id,
        name,
        overrides,
        reuses_name,
        created_at_ms: 0,
        takes_default_factor: true,
        partitions: partitions.collect(),
    }
}
