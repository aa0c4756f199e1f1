//! CreatePartitions.

use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};

use super::call::{Call, Hangup, Reply, status};
use super::create_topics::replicas;
use super::decisions::decide_each;
use crate::controller::{Command, Growth};
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: CreatePartitionsRequest,
) -> Result<Reply, Hangup> {
    let entries = request.topics.into_iter().map(|topic| {
        let assignment = (topic.assignments)
            .map(|partitions| partitions.iter().map(|it| replicas(&it.broker_ids)).collect());
        let growth = Growth { topic: topic.name.to_string(), count: topic.count, assignment };
        (topic.name, Ok(Command::GrowTopic(growth)))
    });
    let outcomes = decide_each(&call, entries, request.validate_only);
    let results = outcomes.await.map(|(name, outcome)| {
        let mut result = CreatePartitionsTopicResult::default().with_name(name);
        (result.error_code, result.error_message) = status(&outcome);
        result
    });
    call.reply(&CreatePartitionsResponse::default().with_results(results.collect()))
}
