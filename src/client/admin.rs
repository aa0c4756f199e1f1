//! Changes topics, and reads what Metadata does not say about them.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest, DescribeConfigsRequest,
    DescribeTopicPartitionsRequest, ListPartitionReassignmentsRequest, TopicName,
};
use tokio::time::{sleep, timeout};

use super::cluster::METADATA_LAG;
use super::metadata::broker_ids;
use super::{Cluster, Result, Topic, TopicPartition, check};
use crate::ids::BrokerId;

const TOPIC_RESOURCE: i8 = 2;
const DEFAULT_SOURCE: i8 = 5;

pub struct Setting {
    /// A secret has none.
    pub value: Option<String>,
    /// Whether neither the topic nor the broker sets it.
    pub is_default: bool,
}

/// The replicas that a partition is gaining and losing.
#[derive(Default)]
pub struct Reassignment {
    pub adding: Vec<BrokerId>,
    pub removing: Vec<BrokerId>,
}

/// The replicas outside the in-sync set that may still lead.
#[derive(Default)]
pub struct EligibleLeaders {
    pub current: Option<Vec<BrokerId>>,
    pub last_known: Option<Vec<BrokerId>>,
}

impl Cluster {
    /// Creates a topic, with retries.
    pub async fn create_topic(&self, topic: CreatableTopic) -> Result<()> {
        let names = [topic.name.clone()];
        let request = CreateTopicsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(self.options().request_timeout_ms());
        self.retry(|| async {
            let results = self.controller().await?.send(&request).await?.topics;
            results.iter().try_for_each(|it| check(it.error_code, it.error_message.as_ref()))
        })
        .await?;
        self.wait_until_visible(&names, |topic| topic.check().is_ok()).await;
        Ok(())
    }

    /// Gives a topic more partitions, with retries.
    pub async fn create_partitions(&self, topic: CreatePartitionsTopic) -> Result<()> {
        let (names, count) = ([topic.name.clone()], topic.count as usize);
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(self.options().request_timeout_ms());
        self.retry(|| async {
            let results = self.controller().await?.send(&request).await?.results;
            results.iter().try_for_each(|it| check(it.error_code, it.error_message.as_ref()))
        })
        .await?;
        self.wait_until_visible(&names, |topic| topic.partitions.len() >= count).await;
        Ok(())
    }

    /// Deletes topics, with retries. One that is already gone counts as deleted.
    pub async fn delete_topics(&self, names: &[TopicName]) -> Result<()> {
        self.retry(|| async {
            let controller = self.controller().await?;
            let mut request =
                DeleteTopicsRequest::default().with_timeout_ms(self.options().request_timeout_ms());
            if controller.dialect().version::<DeleteTopicsRequest>()? >= 6 {
                let named = |name| DeleteTopicState::default().with_name(Some(name));
                request.topics = names.iter().cloned().map(named).collect();
            } else {
                request.topic_names = names.to_vec();
            }
            let mut results = controller.send(&request).await?.responses;
            results.retain(|it| it.error_code != ResponseError::UnknownTopicOrPartition.code());
            results.iter().try_for_each(|it| check(it.error_code, it.error_message.as_ref()))
        })
        .await?;
        self.wait_until_visible(names, |topic| topic.partitions.is_empty()).await;
        Ok(())
    }

    /// Gives a change a moment to reach the metadata, so that a script's next command finds it.
    /// The change has been made, whatever comes of this.
    async fn wait_until_visible(&self, names: &[TopicName], shows_change: impl Fn(&Topic) -> bool) {
        let wait = async {
            while let Ok(metadata) = self.metadata(Some(names), false).await
                && !metadata.topics.iter().all(&shows_change)
            {
                sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = timeout(METADATA_LAG, wait).await;
    }

    /// Every setting of each topic.
    pub async fn topic_settings(
        &self,
        names: &[TopicName],
    ) -> Result<BTreeMap<TopicName, BTreeMap<String, Setting>>> {
        let resources = names.iter().map(|name| {
            DescribeConfigsResource::default()
                .with_resource_type(TOPIC_RESOURCE)
                .with_resource_name(name.0.clone())
                .with_configuration_keys(None)
        });
        let request = DescribeConfigsRequest::default().with_resources(resources.collect());
        let mut found = BTreeMap::new();
        for topic in self.any_broker().await?.send(&request).await?.results {
            check(topic.error_code, topic.error_message.as_ref())?;
            let settings = topic.configs.into_iter().map(|entry| {
                let value = entry.value.map(|value| value.to_string());
                let is_default = entry.config_source == DEFAULT_SOURCE;
                (entry.name.to_string(), Setting { value, is_default })
            });
            found.insert(TopicName(topic.resource_name), settings.collect());
        }
        Ok(found)
    }

    /// The reassignments under way; none if the broker cannot or may not tell.
    pub async fn reassignments(&self) -> Result<BTreeMap<TopicPartition, Reassignment>> {
        let mut found = BTreeMap::new();
        let any_broker = self.any_broker().await?;
        if any_broker.dialect().version::<ListPartitionReassignmentsRequest>().is_err() {
            return Ok(found);
        }
        let request = ListPartitionReassignmentsRequest::default().with_topics(None);
        let reply = self.controller().await?.send(&request).await?;
        if reply.error_code != ResponseError::ClusterAuthorizationFailed.code() {
            check(reply.error_code, reply.error_message.as_ref())?;
        }
        for topic in reply.topics {
            for partition in topic.partitions {
                let adding = broker_ids(&partition.adding_replicas);
                let removing = broker_ids(&partition.removing_replicas);
                let key = (topic.name.clone(), partition.partition_index);
                found.insert(key, Reassignment { adding, removing });
            }
        }
        Ok(found)
    }

    /// Each partition's eligible leaders, asked for in pages; none if the broker cannot tell.
    pub async fn eligible_leaders(
        &self,
        names: &[TopicName],
        partitions_per_page: i32,
    ) -> Result<BTreeMap<TopicPartition, EligibleLeaders>> {
        let mut found = BTreeMap::new();
        let broker = self.any_broker().await?;
        if broker.dialect().version::<DescribeTopicPartitionsRequest>().is_err() {
            return Ok(found);
        }
        let topics = names.iter().map(|name| TopicRequest::default().with_name(name.clone()));
        let mut request = DescribeTopicPartitionsRequest::default()
            .with_topics(topics.collect())
            .with_response_partition_limit(partitions_per_page);
        loop {
            let page = broker.send(&request).await?;
            for topic in page.topics {
                let name = topic.name.unwrap_or_default();
                for partition in topic.partitions {
                    let eligible = EligibleLeaders {
                        current: partition.eligible_leader_replicas.as_deref().map(broker_ids),
                        last_known: partition.last_known_elr.as_deref().map(broker_ids),
                    };
                    found.insert((name.clone(), partition.partition_index), eligible);
                }
            }
            let Some(next) = page.next_cursor else { return Ok(found) };
            let cursor = Cursor::default().with_topic_name(next.topic_name);
            request.cursor = Some(cursor.with_partition_index(next.partition_index));
        }
    }
}
