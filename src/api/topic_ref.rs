//! How a request names a topic, and finds a partition's owner by it.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::call::text;
use crate::ids::{LeaderEpoch, PartitionId, ShardId, TopicId};
use crate::metadata::{ClusterImage, Topic};
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::shard::Shard;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicRef {
    Name(StrBytes),
    Id(TopicId),
}

impl TopicRef {
    /// For APIs whose later versions have an id in place of the name.
    pub fn new(by_id: bool, name: &str, id: Uuid) -> Self {
        if by_id { Self::Id(TopicId(id)) } else { Self::Name(text(name)) }
    }

    pub fn find<'a>(&self, image: &'a ClusterImage) -> Result<&'a Arc<Topic>, Refusal> {
        match self {
            Self::Name(name) => image.topic(name).ok_or_else(Refusal::unknown_topic),
            Self::Id(id) => image.topic_by_id(*id).ok_or_else(Refusal::unknown_topic_id),
        }
    }

    /// The name and id fields of a reply that names the topic as the request did.
    pub fn into_fields(self) -> (StrBytes, Uuid) {
        match self {
            Self::Name(name) => (name, Uuid::nil()),
            Self::Id(id) => (StrBytes::new(), id.0),
        }
    }
}

/// The shard that serves one of a topic's partitions, if this broker leads it.
pub fn route<R: Runtime>(
    shard: &Shard<R>,
    topic: &Topic,
    index: i32,
) -> Result<(ShardId, PartitionId), Refusal> {
    if topic.partition(index).ok_or_else(Refusal::unknown_topic)?.leader != shard.broker_id() {
        let message = "Another broker leads the partition.";
        return Err(Refusal::new(ResponseError::NotLeaderOrFollower, message));
    }
    Ok((shard.owner(topic, index), PartitionId { topic: topic.id, index }))
}

/// The leader epoch that a client knows. It sends -1 for none.
pub fn known_epoch(field: i32) -> Option<LeaderEpoch> {
    (field != -1).then_some(LeaderEpoch(field))
}
