//! OffsetForLeaderEpoch. When a partition's epoch has risen, as it does at each restart, a consumer
//! asks where its last record's epoch ended, to learn whether the log was cut below its position.

use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};

use super::call::{Call, Hangup, Reply};
use super::topic_ref::{known_epoch, route};
use crate::ids::LeaderEpoch;
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::shard::ByShard;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: OffsetForLeaderEpochRequest,
) -> Result<Reply, Hangup> {
    let (shard, image) = (call.shard(), call.shard().image());
    let mut lookups = ByShard::default();
    let mut topics = Vec::new();
    for asked in request.topics {
        let topic = image.topic(&asked.topic).ok_or_else(Refusal::unknown_topic);
        let mut entries = Vec::new();
        for partition in asked.partitions {
            let mut entry = EpochEndOffset::default().with_partition(partition.partition);
            match topic.clone().and_then(|topic| route(shard, topic, partition.partition)) {
                Ok((owner, id)) => {
                    let known = known_epoch(partition.current_leader_epoch);
                    let wanted = LeaderEpoch(partition.leader_epoch);
                    lookups.push(owner, ((topics.len(), entries.len()), id, known, wanted));
                }
                Err(refusal) => entry.error_code = refusal.error.code(),
            }
            entries.push(entry);
        }
        let result = OffsetForLeaderTopicResult::default().with_topic(asked.topic);
        topics.push(result.with_partitions(entries));
    }

    let outcomes = shard.call_each(lookups, 1, async |shard, (place, id, known, wanted)| {
        (place, shard.find_epoch_end(id, known, wanted))
    });
    for ((topic, partition), outcome) in outcomes.await {
        let entry = &mut topics[topic].partitions[partition];
        match outcome {
            Ok(Some((epoch, end))) => (entry.leader_epoch, entry.end_offset) = (epoch.0, end.0),
            Ok(None) => {}
            Err(error) => entry.error_code = error.code(),
        }
    }
    call.reply(&OffsetForLeaderEpochResponse::default().with_topics(topics))
}
