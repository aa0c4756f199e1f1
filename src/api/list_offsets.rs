//! ListOffsets.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};
use rustc_hash::FxHashMap;

use super::call::{Call, Hangup, Reply};
use super::topic_ref::{known_epoch, route};
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::shard::{ByShard, OffsetQuery};

const CONCURRENT_LOOKUPS: usize = 16;
const FIRST_VERSION_WITH_EPOCHS: i16 = 4;
/// Earlier ones do not know OFFSET_NOT_AVAILABLE.
const FIRST_VERSION_WITH_PATIENCE: i16 = 5;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: ListOffsetsRequest,
) -> Result<Reply, Hangup> {
    Ok(Reply::later(async move { call.frame(&respond(&call, request).await) }))
}

pub async fn respond<R: Runtime>(
    call: &Call<R>,
    request: ListOffsetsRequest,
) -> ListOffsetsResponse {
    let (shard, image) = (call.shard(), call.shard().image());
    let mut mentions = FxHashMap::<_, usize>::default();
    for topic in &request.topics {
        for partition in &topic.partitions {
            *mentions.entry((&topic.name, partition.partition_index)).or_default() += 1;
        }
    }

    let mut lookups = ByShard::default();
    let mut topics = Vec::new();
    for asked in &request.topics {
        let topic = image.topic(&asked.name).ok_or_else(Refusal::unknown_topic);
        let mut entries = Vec::new();
        for partition in &asked.partitions {
            let index = partition.partition_index;
            let mut entry = ListOffsetsPartitionResponse::default().with_partition_index(index);
            let routed = topic.clone().and_then(|topic| route(shard, topic, index));
            match (routed, query(partition.timestamp, call.version)) {
                _ if mentions[&(&asked.name, index)] > 1 => {
                    entry.error_code = ResponseError::InvalidRequest.code();
                }
                (Err(Refusal { error, .. }), _) | (_, Err(error)) => {
                    entry.error_code = error.code()
                }
                (Ok(_), Ok(None)) => {}
                (Ok((owner, id)), Ok(Some(query))) => {
                    let epoch = known_epoch(partition.current_leader_epoch);
                    lookups.push(owner, ((topics.len(), entries.len()), id, epoch, query));
                }
            }
            entries.push(entry);
        }
        let response = ListOffsetsTopicResponse::default().with_name(asked.name.clone());
        topics.push(response.with_partitions(entries));
    }

    let outcomes = shard.call_each(lookups, CONCURRENT_LOOKUPS, async |shard, lookup| {
        let (place, id, epoch, query) = lookup;
        (place, shard.find_offset(id, epoch, query).await)
    });
    for ((topic, partition), outcome) in outcomes.await {
        let entry = &mut topics[topic].partitions[partition];
        match outcome {
            Ok(Some(found)) => {
                (entry.offset, entry.timestamp) = (found.offset.0, found.timestamp);
                if call.version >= FIRST_VERSION_WITH_EPOCHS {
                    entry.leader_epoch = found.leader_epoch.0;
                }
            }
            Ok(None) => {}
            Err(ResponseError::OffsetNotAvailable)
                if call.version < FIRST_VERSION_WITH_PATIENCE =>
            {
                entry.error_code = ResponseError::LeaderNotAvailable.code();
            }
            Err(error) => entry.error_code = error.code(),
        }
    }
    ListOffsetsResponse::default().with_topics(topics)
}

/// `None` asks for the last offset in tiered storage, where nothing is.
fn query(timestamp: i64, version: i16) -> Result<Option<OffsetQuery>, ResponseError> {
    match (timestamp, version) {
        (0.., _) => Ok(Some(OffsetQuery::FirstAtOrAfter(timestamp))),
        (-1, _) => Ok(Some(OffsetQuery::Latest)),
        (-2, _) | (-4, 8..) => Ok(Some(OffsetQuery::Earliest)),
        (-3, 7..) => Ok(Some(OffsetQuery::LargestTimestamp)),
        (-5, 9..) => Ok(None),
        _ => Err(ResponseError::UnsupportedVersion),
    }
}
