//! OffsetCommit. Like a produce, it lets the connection's next request start while it waits for the disk.

use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestTopic;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};

use super::call::{Call, Hangup, Reply};
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: OffsetCommitRequest,
) -> Result<Reply, Hangup> {
    let mut topics: Vec<_> = request.topics.iter().map(entries).collect();
    let group = request.group_id.0.clone();
    let asked = call.ask_group(group, move |it, context| it.commit(&request, context)).await;
    Ok(Reply::later(async move {
        let entries = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        match asked.reply().await {
            Ok(codes) => entries.zip(codes).for_each(|(entry, code)| entry.error_code = code),
            Err(error) => entries.for_each(|entry| entry.error_code = error.code()),
        }
        call.frame(&OffsetCommitResponse::default().with_topics(topics))
    }))
}

fn entries(topic: &OffsetCommitRequestTopic) -> OffsetCommitResponseTopic {
    let indexes = topic.partitions.iter().map(|partition| partition.partition_index);
    let entry = |index| OffsetCommitResponsePartition::default().with_partition_index(index);
    OffsetCommitResponseTopic::default()
        .with_name(topic.name.clone())
        .with_topic_id(topic.topic_id)
        .with_partitions(indexes.map(entry).collect())
}
