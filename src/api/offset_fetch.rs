//! OffsetFetch.

use indexmap::{IndexMap, IndexSet};
use kafka_protocol::ResponseError::{self, UnknownTopicId};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse};
use kafka_protocol::protocol::StrBytes;

use super::call::{Call, Hangup, Reply, text};
use super::topic_ref::TopicRef;
use crate::coordinator::{Commit, Coordinator};
use crate::metadata::ClusterImage;
use crate::runtime::Runtime;

const FIRST_VERSION_WITH_GROUP_ERROR: i16 = 2;
const FIRST_BATCHED_VERSION: i16 = 8;
const FIRST_VERSION_WITH_IDS: i16 = 10;

/// `None` asks for all commits. What a request repeats is answered once.
type Wanted = Option<IndexMap<TopicRef, IndexSet<i32>>>;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: OffsetFetchRequest,
) -> Result<Reply, Hangup> {
    let wanted = wanted_by_group(request, call.version);
    if wanted.values().any(Option::is_none) {
        let _turn = call.survey().await;
        return call.reply(&ask(&call, wanted).await.await);
    }
    let response = ask(&call, wanted).await;
    Ok(Reply::later(async move {
        let response = response.await;
        // Encoding copies each commit's metadata.
        call.client.room_for_reply().await;
        call.frame(&response)
    }))
}

/// Returns once the questions are on their way.
async fn ask<R: Runtime>(
    call: &Call<R>,
    wanted: IndexMap<StrBytes, Wanted>,
) -> impl Future<Output = OffsetFetchResponse> + use<R> {
    let version = call.version;
    let mut answers = Vec::new();
    for (group, wanted) in wanted {
        // A version without an error for the group has it on each partition.
        let echoed = wanted.clone().filter(|_| version < FIRST_VERSION_WITH_GROUP_ERROR);
        let id = group.clone();
        let asked = call.ask_group(group.clone(), move |coordinator, context| {
            fetch(coordinator, &id, wanted, version >= FIRST_VERSION_WITH_IDS, context.image)
        });
        answers.push((group, echoed, asked.await));
    }
    async move {
        let mut groups = Vec::new();
        for (id, echoed, asked) in answers {
            let group = OffsetFetchResponseGroup::default().with_group_id(id.into());
            groups.push(match asked.reply().await {
                Ok(topics) => group.with_topics(topics),
                Err(error) => {
                    let topics =
                        echoed.into_iter().flatten().map(|(it, all)| refused(it, all, error));
                    group.with_error_code(error.code()).with_topics(topics.collect())
                }
            });
        }
        match version {
            FIRST_BATCHED_VERSION.. => OffsetFetchResponse::default().with_groups(groups),
            _ => unbatched(groups.remove(0)),
        }
    }
}

fn wanted_by_group(request: OffsetFetchRequest, version: i16) -> IndexMap<StrBytes, Wanted> {
    let mut groups = IndexMap::<StrBytes, Wanted>::new();
    let mut add = |group: StrBytes, topics: Option<Vec<(TopicRef, Vec<i32>)>>| match (
        groups.entry(group).or_insert(Some(IndexMap::new())),
        topics,
    ) {
        (Some(wanted), Some(topics)) => {
            for (topic, indexes) in topics {
                wanted.entry(topic).or_default().extend(indexes);
            }
        }
        (wanted, _) => *wanted = None,
    };
    if version < FIRST_BATCHED_VERSION {
        let named = |topics: Vec<_>| topics.into_iter().map(by_name).collect();
        add(request.group_id.0, request.topics.map(named));
    }
    for group in request.groups {
        let topics = group.topics.map(|topics| {
            let by_id = version >= FIRST_VERSION_WITH_IDS;
            let topics = topics.into_iter();
            topics
                .map(|it| (TopicRef::new(by_id, &it.name, it.topic_id), it.partition_indexes))
                .collect()
        });
        add(group.group_id.0, topics);
    }
    groups
}

fn by_name(topic: OffsetFetchRequestTopic) -> (TopicRef, Vec<i32>) {
    (TopicRef::Name(topic.name.0), topic.partition_indexes)
}

fn fetch(
    coordinator: &Coordinator,
    group: &str,
    wanted: Wanted,
    with_ids: bool,
    image: &ClusterImage,
) -> Vec<OffsetFetchResponseTopics> {
    let mut unknown = Vec::new();
    let named = wanted.map(|topics| {
        let named = topics.into_iter().filter_map(|(reference, indexes)| {
            let name = match reference {
                TopicRef::Name(name) => name,
                TopicRef::Id(id) if let Some(topic) = image.topic_by_id(id) => text(&topic.name),
                TopicRef::Id(_) => {
                    unknown.push(refused(reference, indexes, UnknownTopicId));
                    return None;
                }
            };
            Some((name, indexes.into_iter().collect()))
        });
        named.collect()
    });
    let found = coordinator.fetch_offsets(group, named).into_iter().map(|(name, commits)| {
        let id = image.topic(&name).filter(|_| with_ids).map(|topic| topic.id.0);
        OffsetFetchResponseTopics::default()
            .with_name(name.into())
            .with_topic_id(id.unwrap_or_default())
            .with_partitions(commits.into_iter().map(|(index, it)| entry(index, it)).collect())
    });
    found.chain(unknown).collect()
}

fn entry(index: i32, commit: Option<Commit>) -> OffsetFetchResponsePartitions {
    let entry = OffsetFetchResponsePartitions::default().with_partition_index(index);
    let Some(commit) = commit else { return entry.with_committed_offset(-1) };
    entry
        .with_committed_offset(commit.offset.0)
        .with_committed_leader_epoch(commit.leader_epoch.0)
        .with_metadata(Some(commit.metadata))
}

fn refused(
    topic: TopicRef,
    indexes: IndexSet<i32>,
    error: ResponseError,
) -> OffsetFetchResponseTopics {
    let (name, id) = topic.into_fields();
    let entries = indexes.into_iter().map(|index| entry(index, None).with_error_code(error.code()));
    let topic = OffsetFetchResponseTopics::default().with_name(name.into()).with_topic_id(id);
    topic.with_partitions(entries.collect())
}

/// The older versions have the same fields in other types.
fn unbatched(group: OffsetFetchResponseGroup) -> OffsetFetchResponse {
    let topics = group.topics.into_iter().map(|topic| {
        let entries = topic.partitions.into_iter().map(|entry| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(entry.partition_index)
                .with_committed_offset(entry.committed_offset)
                .with_committed_leader_epoch(entry.committed_leader_epoch)
                .with_metadata(entry.metadata)
                .with_error_code(entry.error_code)
        });
        OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(entries.collect())
    });
    OffsetFetchResponse::default().with_error_code(group.error_code).with_topics(topics.collect())
}
