//! OffsetDelete.

use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};

use super::call::{Call, Hangup, Reply};
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: OffsetDeleteRequest,
) -> Result<Reply, Hangup> {
    let asked = call.ask_group(request.group_id.0.clone(), move |coordinator, context| {
        let mut codes = coordinator.delete_offsets(&request, context)?.into_iter();
        let topics = request.topics.into_iter().map(|topic| {
            let entries = topic.partitions.iter().zip(&mut codes).map(|(partition, code)| {
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(partition.partition_index)
                    .with_error_code(code)
            });
            let entries = entries.collect();
            OffsetDeleteResponseTopic::default().with_name(topic.name).with_partitions(entries)
        });
        Ok(topics.collect())
    });
    let response = OffsetDeleteResponse::default();
    call.reply(&match asked.await.reply().await.flatten() {
        Ok(topics) => response.with_topics(topics),
        Err(error) => response.with_error_code(error.code()),
    })
}
