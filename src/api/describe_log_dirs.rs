//! DescribeLogDirs.

use std::path::{self, Path};

use kafka_protocol::ResponseError::KafkaStorageError;
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse};
use rustc_hash::FxHashSet;

use super::call::{Call, Hangup, Reply, text};
use crate::ids::PartitionId;
use crate::metadata::ClusterImage;
use crate::runtime::Runtime;
use crate::shard::DirectoryUsage;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: DescribeLogDirsRequest,
) -> Result<Reply, Hangup> {
    let image = call.shard().image();
    let wanted = request.topics.map(|topics| partition_ids(&image, &topics));
    let _turn = call.survey().await;
    let usages = call.shard().directory_usage(wanted).await;
    let roots = call.shard().config.log_dirs.iter();
    let results = roots.zip(usages).map(|(root, usage)| result(&image, root, usage));
    call.reply(&DescribeLogDirsResponse::default().with_results(results.collect()))
}

fn partition_ids(
    image: &ClusterImage,
    topics: &[DescribableLogDirTopic],
) -> FxHashSet<PartitionId> {
    let known = topics.iter().filter_map(|it| Some((image.topic(&it.topic)?.id, &it.partitions)));
    known
        .flat_map(|(topic, indexes)| indexes.iter().map(move |&index| PartitionId { topic, index }))
        .collect()
}

fn result(
    image: &ClusterImage,
    root: &Path,
    usage: Option<DirectoryUsage>,
) -> DescribeLogDirsResult {
    let absolute = path::absolute(root);
    let name = text(&absolute.as_deref().unwrap_or(root).to_string_lossy());
    let result = DescribeLogDirsResult::default().with_log_dir(name);
    let Some(DirectoryUsage { space, log_bytes }) = usage else {
        return result.with_error_code(KafkaStorageError.code());
    };
    let signed = |bytes: u64| bytes.try_into().unwrap_or(i64::MAX);
    let topics = log_bytes.chunk_by(|a, b| a.0.topic == b.0.topic).filter_map(|logs| {
        let name = text(&image.topic_by_id(logs[0].0.topic)?.name);
        let partitions = logs.iter().map(|&(id, bytes)| {
            let partition = DescribeLogDirsPartition::default().with_partition_index(id.index);
            partition.with_partition_size(signed(bytes))
        });
        let topic = DescribeLogDirsTopic::default().with_name(name.into());
        Some(topic.with_partitions(partitions.collect()))
    });
    result
        .with_topics(topics.collect())
        .with_total_bytes(signed(space.total_bytes))
        .with_usable_bytes(signed(space.usable_bytes))
}
