//! CreateTopics.

use kafka_protocol::ResponseError::{InvalidConfig, InvalidReplicaAssignment, InvalidRequest};
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::{self, CreateTopicsRequest, CreateTopicsResponse, TopicName};

use super::call::{Call, Hangup, Reply, status};
use super::decisions::decide_each;
use crate::controller::{Command, NewTopic, Outcome, Placement};
use crate::ids::BrokerId;
use crate::metadata::BrokerIds;
use crate::refusal::Refusal;
use crate::runtime::Runtime;

const FIRST_VERSION_WITH_SETTINGS: i16 = 5;
/// A topic's settings take a hundred times the memory of the wish for it.
const MAX_TOPICS_WITH_SETTINGS: usize = 1000;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: CreateTopicsRequest,
) -> Result<Reply, Hangup> {
    let entries = request.topics.into_iter().map(|topic| (topic.name.clone(), new_topic(topic)));
    let outcomes = decide_each(&call, entries, request.validate_only);
    let results = outcomes.await.enumerate().map(|(index, (name, outcome))| {
        result(&call, name, outcome, index < MAX_TOPICS_WITH_SETTINGS)
    });
    let mut results: Vec<_> = results.collect();
    if request.validate_only {
        results.iter_mut().for_each(|result| result.topic_id = uuid::Uuid::nil());
    }
    call.reply(&CreateTopicsResponse::default().with_topics(results))
}

fn new_topic(mut asked: CreatableTopic) -> Result<Command, Refusal> {
    let partitions = Some(asked.num_partitions).filter(|&count| count != -1);
    let replication_factor = Some(asked.replication_factor).filter(|&factor| factor != -1);
    let placement = if asked.assignments.is_empty() {
        Placement::Spread { partitions, replication_factor }
    } else if partitions.is_some() || replication_factor.is_some() {
        let message = "Give either an assignment, or a partition count and replication factor.";
        return Err(Refusal::new(InvalidRequest, message));
    } else {
        asked.assignments.sort_by_key(|assignment| assignment.partition_index);
        if !(0..).zip(&asked.assignments).all(|(index, it)| it.partition_index == index) {
            let message = "The partitions must be numbered from 0, without gaps or repeats.";
            return Err(Refusal::new(InvalidReplicaAssignment, message));
        }
        Placement::Assigned(asked.assignments.iter().map(|it| replicas(&it.broker_ids)).collect())
    };
    let overrides = asked.configs.iter().map(|setting| {
        let no_value = || Refusal::new(InvalidConfig, format!("{:?} has no value.", setting.name));
        Ok((setting.name.to_string(), setting.value.as_ref().ok_or_else(no_value)?.to_string()))
    });
    let overrides = overrides.collect::<Result<_, Refusal>>()?;
    Ok(Command::CreateTopic(NewTopic { name: asked.name.to_string(), placement, overrides }))
}

pub fn replicas(ids: &[messages::BrokerId]) -> BrokerIds {
    ids.iter().map(|id| BrokerId(id.0)).collect()
}

fn result<R: Runtime>(
    call: &Call<R>,
    name: TopicName,
    outcome: Result<Outcome, Refusal>,
    with_settings: bool,
) -> CreatableTopicResult {
    let mut result = CreatableTopicResult::default().with_name(name);
    (result.error_code, result.error_message) = status(&outcome);
    let Some(Outcome::Topic(topic)) =
        outcome.ok().filter(|_| call.version >= FIRST_VERSION_WITH_SETTINGS)
    else {
        return result;
    };
    let settings =
        with_settings.then(|| call.shard().image().settings().describe_topic(&topic.overrides));
    let settings = settings.into_iter().flatten().map(|setting| {
        CreatableTopicConfigs::default()
            .with_name(setting.name.into())
            .with_value(setting.value.map(Into::into))
            .with_read_only(setting.read_only)
            .with_config_source(setting.source.code())
            .with_is_sensitive(setting.sensitive)
    });
    result
        .with_topic_id(topic.id.0)
        .with_num_partitions(topic.partitions)
        .with_replication_factor(topic.replication_factor)
        .with_configs(Some(settings.collect()))
}
