//! DescribeTopicPartitions, which gives the topics' partitions a page at a time.

use std::collections::BTreeSet;
use std::ops::Range;

use kafka_protocol::ResponseError::{self, InvalidRequest, UnknownTopicOrPartition};
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::{DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse};

use super::availability::{Reachable, broker_ids};
use super::call::{Call, Hangup, Reply, text};
use super::metadata::TOPIC_OPERATIONS;
use crate::controller::check_topic_name;
use crate::ids::BrokerId;
use crate::metadata::{ClusterImage, Topic};
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: DescribeTopicPartitionsRequest,
) -> Result<Reply, Hangup> {
    let asked: BTreeSet<&str> = request.topics.iter().map(|topic| topic.name.as_str()).collect();
    let cursor = request.cursor.as_ref();
    let (first_name, first_index) =
        cursor.map_or(("", 0), |cursor| (cursor.topic_name.as_str(), cursor.partition_index));
    let cursor_fits = cursor.is_none() || asked.is_empty() || asked.contains(first_name);
    let Some(first_index) = usize::try_from(first_index).ok().filter(|_| cursor_fits) else {
        let topics = asked.iter().map(|name| refused(name, InvalidRequest)).collect();
        return call.reply(&DescribeTopicPartitionsResponse::default().with_topics(topics));
    };
    let limit = request.response_partition_limit.clamp(1, call.shard().config.page_max_partitions);
    let (image, start) = (call.shard().image(), (first_name, first_index));
    let reachable = Reachable::new(&call, &image);
    call.reply(&if asked.is_empty() {
        page(
            &image,
            &reachable,
            image.topics_from(first_name).map(|topic| &*topic.name),
            start,
            limit as usize,
        )
    } else {
        page(&image, &reachable, asked.range(first_name..).copied(), start, limit as usize)
    })
}

fn page<'a>(
    image: &ClusterImage,
    reachable: &Reachable,
    names: impl Iterator<Item = &'a str>,
    (first_name, first_index): (&str, usize),
    mut room: usize,
) -> DescribeTopicPartitionsResponse {
    let mut response = DescribeTopicPartitionsResponse::default();
    let cursor = |name, index: usize| {
        let cursor = Cursor::default().with_topic_name(text(name).into());
        Some(cursor.with_partition_index(index as i32))
    };
    for name in names {
        if room == 0 {
            return response.with_next_cursor(cursor(name, 0));
        }
        let Some(topic) = image.topic(name) else {
            let error = check_topic_name(name).err().map_or(UnknownTopicOrPartition, |it| it.error);
            response.topics.push(refused(name, error));
            continue;
        };
        let count = topic.partitions.len();
        let start = if name == first_name { first_index.min(count) } else { 0 };
        let end = count.min(start + room);
        response.topics.push(describe(topic, start..end, reachable));
        if end < count {
            return response.with_next_cursor(cursor(name, end));
        }
        room -= end - start;
    }
    response
}

fn describe(
    topic: &Topic,
    indexes: Range<usize>,
    reachable: &Reachable,
) -> DescribeTopicPartitionsResponseTopic {
    let partitions = indexes.map(|index| {
        let state = &topic.partitions[index];
        DescribeTopicPartitionsResponsePartition::default()
            .with_partition_index(index as i32)
            .with_leader_id(reachable.leader(state).unwrap_or(BrokerId::NOBODY).0.into())
            .with_leader_epoch(state.leader_epoch.0)
            .with_replica_nodes(broker_ids(&state.replicas))
            .with_isr_nodes(broker_ids(&state.in_sync))
            .with_offline_replicas(reachable.offline_replicas(state))
            // The Java client fails on null here.
            .with_eligible_leader_replicas(Some(broker_ids(&state.eligible)))
            .with_last_known_elr(Some(Vec::new()))
    });
    DescribeTopicPartitionsResponseTopic::default()
        .with_name(Some(text(&topic.name).into()))
        .with_topic_id(topic.id.0)
        .with_is_internal(topic.is_internal())
        .with_partitions(partitions.collect())
        .with_topic_authorized_operations(TOPIC_OPERATIONS)
}

fn refused(name: &str, error: ResponseError) -> DescribeTopicPartitionsResponseTopic {
    let topic = DescribeTopicPartitionsResponseTopic::default().with_error_code(error.code());
    topic.with_name(Some(text(name).into()))
}
