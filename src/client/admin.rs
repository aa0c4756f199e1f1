//! Changes topics, and reads what Metadata does not say about them.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreateTopicsRequest, DeleteRecordsRequest, DeleteTopicsRequest,
    DescribeTopicPartitionsRequest, ListPartitionReassignmentsRequest, TopicName,
};

use super::cluster::wait_until_visible;
use super::metadata::broker_ids;
use super::{Answers, Cluster, Connection, Result, Topic, TopicPartition, by_topic, check};
use crate::ids::{BrokerId, Offset};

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
        self.await_metadata(&names, |topic| topic.check().is_ok()).await;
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
        self.await_metadata(&names, |topic| topic.partitions.len() >= count).await;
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
        self.await_metadata(names, |topic| topic.partitions.is_empty()).await;
        Ok(())
    }

    async fn await_metadata(&self, names: &[TopicName], shows_change: impl Fn(&Topic) -> bool) {
        wait_until_visible(async || {
            Ok(self.metadata(Some(names), false).await?.topics.iter().all(&shows_change))
        })
        .await;
    }

    /// Deletes each partition's records before an offset, or all for -1, with retries. The answer
    /// is where each partition now begins.
    pub async fn delete_records(
        &self,
        before: &BTreeMap<TopicPartition, Offset>,
    ) -> Result<Answers<Offset>> {
        let ask = async |leader: Connection, partitions: &[TopicPartition]| {
            let partitions = partitions.iter().map(|key @ (topic, index)| {
                let partition = DeleteRecordsPartition::default().with_partition_index(*index);
                (topic.clone(), partition.with_offset(before[key].0))
            });
            let topics = by_topic(partitions).map(|(name, partitions)| {
                DeleteRecordsTopic::default().with_name(name).with_partitions(partitions)
            });
            let request = DeleteRecordsRequest::default()
                .with_topics(topics.collect())
                .with_timeout_ms(self.options().request_timeout_ms());
            let mut starts = Answers::new();
            for topic in leader.send(&request).await?.topics {
                for answer in topic.partitions {
                    let start = check(answer.error_code, None).map(|()| answer.low_watermark);
                    starts.insert((topic.name.clone(), answer.partition_index), start.map(Offset));
                }
            }
            Ok(starts)
        };
        self.retry_each(before.keys().cloned().collect(), async |metadata, partitions| {
            self.ask_leaders(metadata, partitions, &ask).await
        })
        .await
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
