//! Metadata, which also creates the topics that it is allowed to.

use indexmap::IndexSet;
use kafka_protocol::ResponseError::{self, LeaderNotAvailable, TopicAlreadyExists};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{MetadataRequest, MetadataResponse};
use kafka_protocol::protocol::StrBytes;
use rustc_hash::FxHashMap;

use super::availability::{Reachable, broker_ids};
use super::call::{Call, Hangup, Reply, text};
use super::describe_cluster::CLUSTER_OPERATIONS;
use super::topic_ref::TopicRef;
use crate::controller::{Command, NewTopic, check_topic_name};
use crate::coordinator::code;
use crate::ids::{BrokerId, TopicId};
use crate::metadata::{ClusterImage, Topic};
use crate::runtime::Runtime;

/// A bit for each ACL operation that applies to a topic: read, write, create, delete, alter,
/// describe, and describing and altering its settings. Every client may do all of them.
pub const TOPIC_OPERATIONS: i32 = 0b1101_1111_1000;
const FIRST_VERSION_WITH_LISTENER_NOT_FOUND: i16 = 6;
const FIRST_VERSION_WITH_NULL_NAMES: i16 = 12;
/// A reply with no more is made however short memory is.
const MODEST_PARTITIONS: usize = 256;

pub async fn handle<R: Runtime>(call: Call<R>, request: MetadataRequest) -> Result<Reply, Hangup> {
    // Version 0 has no null, and asks for all topics with an empty list.
    let asked = request.topics.filter(|topics| call.version > 0 || !topics.is_empty());
    let asked: Option<IndexSet<TopicRef>> = asked.map(|topics| {
        let references = topics.into_iter().map(|topic| match topic.name {
            Some(name) if topic.topic_id.is_nil() => TopicRef::Name(name.0),
            _ => TopicRef::Id(TopicId(topic.topic_id)),
        });
        references.collect()
    });
    let may_create = request.allow_auto_topic_creation && call.shard().config.auto_create_topics;
    let not_created = match &asked {
        Some(asked) if may_create => create_missing(&call, asked).await,
        _ => FxHashMap::default(),
    };

    let _turn = match asked.as_ref().is_none_or(|asked| is_much(asked, &call.shard().image())) {
        true => Some(call.take_turn(&call.shard().metadata_turn).await),
        false => None,
    };
    let image = call.shard().image();
    let reachable = Reachable::new(&call, &image);
    let answer = |reference: TopicRef| match reference.find(&image) {
        Ok(topic) => describe(topic, &reachable, call.version),
        Err(unknown) => {
            let error = not_created.get(&reference).copied().unwrap_or(unknown.error);
            missing(reference, error, call.version)
        }
    };
    let mut response = cluster(&call, &image).with_topics(match asked {
        Some(asked) => asked.into_iter().map(answer).collect(),
        None => image.topics().map(|topic| describe(topic, &reachable, call.version)).collect(),
    });
    if request.include_topic_authorized_operations {
        let found = response.topics.iter_mut().filter(|topic| topic.error_code == 0);
        found.for_each(|topic| topic.topic_authorized_operations = TOPIC_OPERATIONS);
    }
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = CLUSTER_OPERATIONS;
    }
    call.reply(&response)
}

fn is_much(asked: &IndexSet<TopicRef>, image: &ClusterImage) -> bool {
    let topics = asked.iter().filter_map(|reference| reference.find(image).ok());
    topics.map(|topic| topic.partitions.len()).sum::<usize>() > MODEST_PARTITIONS
}

/// Returns the error that each of them gets if it is still missing afterwards.
async fn create_missing<R: Runtime>(
    call: &Call<R>,
    asked: &IndexSet<TopicRef>,
) -> FxHashMap<TopicRef, ResponseError> {
    let image = call.shard().image();
    let missing = asked.iter().filter_map(|reference| match reference {
        TopicRef::Name(name) if image.topic(name).is_none() => Some(name.clone()),
        _ => None,
    });
    let names: Vec<_> = missing.collect();
    if names.is_empty() {
        return FxHashMap::default();
    }
    let create = |name: &StrBytes| Command::CreateTopic(NewTopic::with_defaults(name.to_string()));
    let decided = call.shard().decide(names.iter().map(create).collect(), false).await;
    let mut outcomes = decided.unwrap_or_default().into_iter();
    let errors = names.into_iter().map(|name| match outcomes.next() {
        Some(Err(refusal)) if refusal.error != TopicAlreadyExists => {
            (TopicRef::Name(name), refusal.error)
        }
        _ => (TopicRef::Name(name), LeaderNotAvailable),
    });
    errors.collect()
}

fn cluster<R: Runtime>(call: &Call<R>, image: &ClusterImage) -> MetadataResponse {
    let brokers = call.addresses(image).map(|broker| {
        let entry = MetadataResponseBroker::default().with_node_id(broker.id);
        entry.with_host(broker.host).with_port(broker.port).with_rack(broker.rack)
    });
    MetadataResponse::default()
        .with_brokers(brokers.collect())
        .with_cluster_id(Some(image.cluster_id.to_string().into()))
        .with_controller_id(image.controller.0.into())
}

fn describe(topic: &Topic, reachable: &Reachable, version: i16) -> MetadataResponseTopic {
    let partitions = (0..).zip(&topic.partitions).map(|(index, state)| {
        let leader = reachable.leader(state).map_err(|error| match version {
            ..FIRST_VERSION_WITH_LISTENER_NOT_FOUND => LeaderNotAvailable,
            _ => error,
        });
        MetadataResponsePartition::default()
            .with_error_code(code(&leader))
            .with_partition_index(index)
            .with_leader_id(leader.unwrap_or(BrokerId::NOBODY).0.into())
            .with_leader_epoch(state.leader_epoch.0)
            .with_replica_nodes(broker_ids(&state.replicas))
            .with_isr_nodes(broker_ids(&state.in_sync))
            .with_offline_replicas(reachable.offline_replicas(state))
    });
    MetadataResponseTopic::default()
        .with_name(Some(text(&topic.name).into()))
        .with_topic_id(topic.id.0)
        .with_is_internal(topic.is_internal())
        .with_partitions(partitions.collect())
}

fn missing(reference: TopicRef, error: ResponseError, version: i16) -> MetadataResponseTopic {
    let (error, named) = match &reference {
        TopicRef::Name(name) => {
            (check_topic_name(name).map_or_else(|it| it.error, |()| error), true)
        }
        TopicRef::Id(_) => (error, version < FIRST_VERSION_WITH_NULL_NAMES),
    };
    let (name, id) = reference.into_fields();
    MetadataResponseTopic::default()
        .with_error_code(error.code())
        .with_name(named.then(|| name.into()))
        .with_topic_id(id)
}
