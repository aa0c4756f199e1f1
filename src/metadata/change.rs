//! The unit in which metadata is stored and passed on.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Broker, PartitionState, Tombstone, TopicDefinition};
use crate::config::Overrides;
use crate::ids::{BrokerId, ProducerId, TopicId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    CreateTopic(Arc<TopicDefinition>),
    AddPartitions {
        topic: TopicId,
        partitions: Vec<PartitionState>,
    },
    /// Replaces the partitions with these indexes.
    UpdatePartitions {
        topic: TopicId,
        partitions: Vec<(i32, PartitionState)>,
    },
    /// Replaces a topic's overrides.
    ConfigureTopic {
        topic: TopicId,
        overrides: Overrides,
    },
    ConfigureBrokers(BrokerOverrides),
    /// Leaves a tombstone.
    DeleteTopic(TopicId),
    SetTombstone(Tombstone),
    RemoveTombstone(TopicId),
    SetBroker(Arc<Broker>),
    SetController(BrokerId),
    /// The slot of the next partition that prefers each of these brokers.
    SetNextSlots(BTreeMap<BrokerId, u32>),
    /// The ids below this one may have been handed out.
    ReserveProducerIds(ProducerId),
}

/// The brokers' settings that were set at run time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerOverrides {
    pub for_all: Overrides,
    pub by_broker: BTreeMap<BrokerId, Overrides>,
}

pub fn encode_changes(changes: &[Change]) -> Vec<u8> {
    serde_json::to_vec(changes).expect("metadata is plain data")
}

pub fn decode_changes(json: &[u8]) -> io::Result<Vec<Change>> {
    serde_json::from_slice(json).map_err(|error| {
        let problem = format!("the metadata is damaged, or from a newer release: {error}");
        io::Error::new(io::ErrorKind::InvalidData, problem)
    })
}
