//! Which partitions a consumer reads.

use std::slice;
use std::sync::Arc;

use kafka_protocol::messages::TopicName;
use regex::Regex;

use crate::client::group::Tenure;
use crate::client::{Cluster, Metadata, Result, TopicPartition, by_topic};

pub enum Subscription {
    Topic(TopicName),
    Partition(TopicPartition),
    /// The topics that match, except for internal ones.
    Matching(Regex),
    /// What a group has assigned.
    Assigned(Arc<Tenure>),
}

impl Subscription {
    /// Describes its topics. With `create`, the broker creates a missing one, if it is set to.
    pub(super) async fn metadata(&self, cluster: &Cluster, create: bool) -> Result<Metadata> {
        match self {
            Subscription::Topic(name) | Subscription::Partition((name, _)) => {
                cluster.metadata(Some(slice::from_ref(name)), create).await
            }
            Subscription::Matching(pattern) => {
                let mut metadata = cluster.metadata(None, false).await?;
                metadata.topics.retain(|topic| !topic.is_internal && pattern.is_match(&topic.name));
                Ok(metadata)
            }
            Subscription::Assigned(tenure) => {
                let topics = by_topic(tenure.partitions.iter().cloned());
                let names: Vec<_> = topics.map(|(name, _)| name).collect();
                cluster.metadata(Some(&names), false).await
            }
        }
    }

    /// Whether it takes in `partition`, which is of one of its topics.
    pub(super) fn includes(&self, partition: &TopicPartition) -> bool {
        match self {
            Subscription::Topic(_) | Subscription::Matching(_) => true,
            Subscription::Partition(only) => partition == only,
            Subscription::Assigned(tenure) => tenure.partitions.contains(partition),
        }
    }

    /// Fails if what was asked for by name is not there.
    pub(super) fn check(&self, metadata: &Metadata) -> Result<()> {
        match self {
            Subscription::Topic(name) => metadata.topic(name)?.check(),
            Subscription::Partition(partition) => metadata.leader(partition).map(drop),
            Subscription::Matching(_) | Subscription::Assigned(_) => Ok(()),
        }
    }
}
