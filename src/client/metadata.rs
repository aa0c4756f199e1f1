//! What a broker says about its cluster.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_response::{
    MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{self, MetadataResponse, TopicName};
use uuid::Uuid;

use super::{Address, Error, Result, TopicPartition};
use crate::ids::{BrokerId, LeaderEpoch, TopicId};

#[derive(Clone, Debug)]
pub struct Metadata {
    /// The brokers that are alive.
    pub brokers: BTreeMap<BrokerId, Address>,
    pub controller: Option<BrokerId>,
    /// Sorted by name.
    pub topics: Vec<Topic>,
}

#[derive(Clone, Debug)]
pub struct Topic {
    pub name: TopicName,
    /// Brokers before Kafka 2.8 have no ids.
    pub id: Option<TopicId>,
    pub is_internal: bool,
    pub error: Option<ResponseError>,
    /// Sorted by index.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug)]
pub struct Partition {
    pub index: i32,
    pub leader: Option<BrokerId>,
    pub leader_epoch: LeaderEpoch,
    pub replicas: Vec<BrokerId>,
    pub in_sync: Vec<BrokerId>,
}

impl From<MetadataResponse> for Metadata {
    fn from(reply: MetadataResponse) -> Metadata {
        let brokers = reply.brokers.iter().filter_map(|broker| {
            let port = broker.port.try_into().ok()?;
            Some((BrokerId(broker.node_id.0), Address { host: broker.host.to_string(), port }))
        });
        let mut topics: Vec<Topic> = reply.topics.into_iter().map(Topic::from).collect();
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        Metadata { brokers: brokers.collect(), controller: known(reply.controller_id), topics }
    }
}

impl From<MetadataResponseTopic> for Topic {
    fn from(topic: MetadataResponseTopic) -> Topic {
        let mut partitions: Vec<Partition> = topic.partitions.iter().map(Partition::from).collect();
        partitions.sort_by_key(|partition| partition.index);
        Topic {
            name: topic.name.unwrap_or_default(),
            id: Some(TopicId(topic.topic_id)).filter(|id| !id.0.is_nil()),
            is_internal: topic.is_internal,
            error: ResponseError::try_from_code(topic.error_code),
            partitions,
        }
    }
}

impl From<&MetadataResponsePartition> for Partition {
    fn from(partition: &MetadataResponsePartition) -> Partition {
        Partition {
            index: partition.partition_index,
            leader: known(partition.leader_id),
            leader_epoch: LeaderEpoch(partition.leader_epoch),
            replicas: broker_ids(&partition.replica_nodes),
            in_sync: broker_ids(&partition.isr_nodes),
        }
    }
}

fn known(broker: messages::BrokerId) -> Option<BrokerId> {
    (broker.0 >= 0).then_some(BrokerId(broker.0))
}

pub(super) fn broker_ids(brokers: &[messages::BrokerId]) -> Vec<BrokerId> {
    brokers.iter().map(|broker| BrokerId(broker.0)).collect()
}

impl Metadata {
    pub fn topic(&self, name: &TopicName) -> Result<&Topic> {
        let place = self.topics.binary_search_by_key(&name, |topic| &topic.name);
        let place = place.map_err(|_| unavailable(name, ResponseError::UnknownTopicOrPartition))?;
        Ok(&self.topics[place])
    }

    pub fn leader(&self, (name, index): &TopicPartition) -> Result<BrokerId> {
        self.topic(name)?.leader(*index)
    }
}

fn unavailable(topic: &TopicName, code: ResponseError) -> Error {
    let name = topic.as_str();
    let message = match code {
        ResponseError::UnknownTopicOrPartition => format!("topic {name:?} does not exist"),
        ResponseError::InvalidTopicException => format!("{name:?} is not a valid topic name"),
        _ => format!("topic {name:?} is not available: the broker answered {code}"),
    };
    Error::refused(code, message)
}

impl Topic {
    /// Fails with what the broker said about this topic, if that was an error.
    pub fn check(&self) -> Result<()> {
        let unfinished = self.partitions.is_empty().then_some(ResponseError::LeaderNotAvailable);
        self.error.or(unfinished).map_or(Ok(()), |code| Err(unavailable(&self.name, code)))
    }

    /// Each of its partitions, by name and index.
    pub fn keys(&self) -> impl Iterator<Item = TopicPartition> {
        self.partitions.iter().map(|partition| (self.name.clone(), partition.index))
    }

    pub fn partition(&self, index: i32) -> Result<&Partition> {
        self.check()?;
        let name = self.name.as_str();
        let Ok(place) = self.partitions.binary_search_by_key(&index, |known| known.index) else {
            let message = format!("topic {name:?} has no partition {index}");
            return Err(Error::refused(ResponseError::UnknownTopicOrPartition, message));
        };
        Ok(&self.partitions[place])
    }

    pub fn leader(&self, index: i32) -> Result<BrokerId> {
        self.partition(index)?.leader.ok_or_else(|| {
            let name = self.name.as_str();
            let message = format!("partition {index} of topic {name:?} has no leader");
            Error::refused(ResponseError::LeaderNotAvailable, message)
        })
    }

    /// The id for a Produce or Fetch. Set the name too: the version decides which is sent.
    pub fn wire_id(&self) -> Uuid {
        self.id.map_or(Uuid::nil(), |id| id.0)
    }

    /// The newest version of Produce or Fetch, up to `version`, that can name this topic.
    pub fn limit_version(&self, version: i16) -> i16 {
        limit_version(version, self.id)
    }
}

/// From version 13, Produce and Fetch take a topic's id in place of its name.
pub(super) fn limit_version(version: i16, topic: Option<TopicId>) -> i16 {
    if topic.is_some() { version } else { version.min(12) }
}
