//! DeleteTopics.

use kafka_protocol::ResponseError::InvalidRequest;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse};

use super::call::{Call, Hangup, Reply, status, text};
use super::decisions::decide_each;
use crate::controller::{Command, Outcome, TopicKey};
use crate::ids::TopicId;
use crate::refusal::Refusal;
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: DeleteTopicsRequest,
) -> Result<Reply, Hangup> {
    let by_name = request.topic_names.into_iter().map(|name| (Some(name), uuid::Uuid::nil()));
    let by_either = request.topics.into_iter().map(|topic| (topic.name, topic.topic_id));
    let entries = by_name.chain(by_either).map(|(name, id)| {
        let key = match &name {
            Some(name) if id.is_nil() => Ok(TopicKey::Name(name.to_string())),
            None if !id.is_nil() => Ok(TopicKey::Id(TopicId(id))),
            _ => Err(Refusal::new(InvalidRequest, "Give either a topic's name or its id.")),
        };
        ((name, id), key.map(Command::DeleteTopic))
    });
    let outcomes = decide_each(&call, entries, false);
    let results = outcomes.await.map(|((name, id), outcome)| {
        let mut result = DeletableTopicResult::default().with_name(name).with_topic_id(id);
        (result.error_code, result.error_message) = status(&outcome);
        if let Ok(Outcome::Topic(topic)) = outcome {
            (result.name, result.topic_id) = (Some(text(&topic.name).into()), topic.id.0);
        }
        result
    });
    call.reply(&DeleteTopicsResponse::default().with_responses(results.collect()))
}
