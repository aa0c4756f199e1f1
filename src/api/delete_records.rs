//! DeleteRecords.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};

use super::call::{Call, Hangup, Reply};
use super::topic_ref::route;
use crate::ids::Offset;
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::shard::ByShard;

const HIGH_WATERMARK: i64 = -1;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: DeleteRecordsRequest,
) -> Result<Reply, Hangup> {
    let (shard, image) = (call.shard(), call.shard().image());
    let mut deletions = ByShard::default();
    let mut topics = Vec::new();
    for asked in request.topics {
        let topic = image.topic(&asked.name).ok_or_else(Refusal::unknown_topic);
        let mut entries = Vec::new();
        for partition in asked.partitions {
            let index = partition.partition_index;
            let mut entry = DeleteRecordsPartitionResult::default().with_partition_index(index);
            match topic.clone().and_then(|topic| Ok((topic, route(shard, topic, index)?))) {
                Ok((topic, _)) if !topic.config.delete => {
                    entry.error_code = ResponseError::PolicyViolation.code();
                }
                Ok((_, (owner, id))) => {
                    let start =
                        (partition.offset != HIGH_WATERMARK).then_some(Offset(partition.offset));
                    deletions.push(owner, ((topics.len(), entries.len()), id, start));
                }
                Err(refusal) => entry.error_code = refusal.error.code(),
            }
            entries.push(entry.with_low_watermark(-1));
        }
        topics.push(
            DeleteRecordsTopicResult::default().with_name(asked.name).with_partitions(entries),
        );
    }

    // All at once, so that they share their checkpoints.
    let outcomes = shard.call_each(deletions, usize::MAX, async |shard, (place, id, start)| {
        (place, shard.delete_records(id, start).await)
    });
    for ((topic, partition), outcome) in outcomes.await {
        let entry = &mut topics[topic].partitions[partition];
        match outcome {
            Ok(start) => entry.low_watermark = start.0,
            Err(error) => entry.error_code = error.code(),
        }
    }
    call.reply(&DeleteRecordsResponse::default().with_topics(topics))
}
