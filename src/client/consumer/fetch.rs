//! One Fetch to one leader.

use std::collections::HashMap;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use crate::client::metadata::limit_version;
use crate::client::{Cluster, Isolation, Result, TopicPartition, as_millis, check};
use crate::ids::{BrokerId, LeaderEpoch, Offset, TopicId};

#[derive(Clone, Copy)]
pub struct FetchOptions {
    pub isolation: Isolation,
    pub min_bytes: i32,
    pub max_bytes: i32,
    pub partition_bytes: i32,
    pub max_wait: Duration,
}

pub struct Wanted {
    pub partition: TopicPartition,
    pub topic_id: Option<TopicId>,
    pub from: Offset,
    pub leader_epoch: LeaderEpoch,
}

pub type Answer = (Wanted, Result<PartitionData>);

/// Fetches `wanted`, which is sorted by topic, and answers for each of its partitions.
pub async fn fetch(
    cluster: &Cluster,
    leader: BrokerId,
    wanted: Vec<Wanted>,
    options: FetchOptions,
) -> Vec<Answer> {
    let reply = match send(cluster, leader, &wanted, options).await {
        Ok(reply) => reply,
        Err(error) => return wanted.into_iter().map(|it| (it, Err(error.clone()))).collect(),
    };
    // The reply has either names or ids, and leaves the other at its default.
    let mut found = HashMap::new();
    for topic in reply.responses {
        for data in topic.partitions {
            found.insert((topic.topic.clone(), topic.topic_id, data.partition_index), data);
        }
    }
    let answer = |wanted: Wanted| {
        let (name, index) = wanted.partition.clone();
        let by_id = (Default::default(), wanted.topic_id.map(|id| id.0).unwrap_or_default(), index);
        let data =
            found.remove(&by_id).or_else(|| found.remove(&(name, Default::default(), index)));
        let data = data.ok_or(ResponseError::UnknownTopicOrPartition.into());
        (wanted, data.and_then(|data| check(data.error_code, None).map(|()| data)))
    };
    wanted.into_iter().map(answer).collect()
}

async fn send(
    cluster: &Cluster,
    leader: BrokerId,
    wanted: &[Wanted],
    options: FetchOptions,
) -> Result<FetchResponse> {
    let partition = |wanted: &Wanted| {
        FetchPartition::default()
            .with_partition(wanted.partition.1)
            .with_current_leader_epoch(wanted.leader_epoch.0)
            .with_fetch_offset(wanted.from.0)
            .with_partition_max_bytes(options.partition_bytes)
    };
    // The broker fills its reply in the request's order, so a fixed one would starve the last.
    let topics = wanted.chunk_by(|a, b| a.partition.0 == b.partition.0).map(|of_topic| {
        FetchTopic::default()
            .with_topic(of_topic[0].partition.0.clone())
            .with_topic_id(of_topic[0].topic_id.map(|id| id.0).unwrap_or_default())
            .with_partitions(shuffled(of_topic.iter().map(partition)))
    });
    let max_wait = options.max_wait.min(cluster.options().request_timeout / 2);
    let request = FetchRequest::default()
        .with_isolation_level(options.isolation as i8)
        .with_min_bytes(options.min_bytes)
        .with_max_bytes(options.max_bytes)
        .with_max_wait_ms(as_millis(max_wait))
        .with_topics(shuffled(topics));

    let broker = cluster.broker(leader).await?;
    let newest = broker.dialect().version::<FetchRequest>()?;
    let version = wanted.iter().fold(newest, |version, it| limit_version(version, it.topic_id));
    let reply = broker.send_as(&request, version).await?;
    check(reply.error_code, None).map(|()| reply)
}

fn shuffled<T>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<T> = items.collect();
    fastrand::shuffle(&mut items);
    items
}
