//! Committing, fetching and deleting offsets.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::{
    self, GroupIdNotFound, GroupSubscribedToTopic, IllegalGeneration, InvalidCommitOffsetSize,
    InvalidGroupId, NonEmptyGroup, OffsetMetadataTooLarge, UnknownTopicId, UnknownTopicOrPartition,
};
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestTopic;
use kafka_protocol::messages::{OffsetCommitRequest, OffsetDeleteRequest};
use kafka_protocol::protocol::StrBytes;
use smallvec::SmallVec;

use super::classic::{Identity, Usage};
use super::records::{Commit, Record};
use super::wire::MAX_STRING_BYTES;
use super::{Context, Coordinator, check_group_id, code, owned};
use crate::ids::{LeaderEpoch, Offset, TopicId};
use crate::metadata::{ClusterImage, Topic};

/// Each record repeats the group's id and the topic's name, so a small request can write much.
const MAX_COMMIT_BYTES: usize = 16 << 20;
/// What a commit takes in a tree whose nodes are half full, and what a topic's first nodes take.
const COMMIT_BYTES: usize = 2 * size_of::<Commit>();
const TOPIC_BYTES: usize = 1400;
const DEFAULT_RETENTION: i64 = -1;

/// An error code for each partition of a request, in its order.
pub type Codes = SmallVec<[i16; 8]>;

/// A topic's name, and some of its partitions.
pub type TopicCommits = (StrBytes, Vec<(i32, Option<Commit>)>);

/// One group's commits, by topic and partition.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offsets {
    topics: BTreeMap<StrBytes, BTreeMap<i32, Commit>>,
    bytes: usize,
}

impl Offsets {
    pub fn is_empty(&self) -> bool {
        self.topics.is_empty()
    }

    /// Roughly their memory.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn set(&mut self, topic: &str, partition: i32, commit: Option<Commit>) {
        let bytes = |commit: &Commit| COMMIT_BYTES + commit.metadata.len();
        self.bytes += commit.as_ref().map_or(0, bytes);
        let replaced = match (self.topics.get_mut(topic.as_bytes()), commit) {
            (Some(partitions), Some(commit)) => partitions.insert(partition, commit),
            (None, Some(commit)) => {
                self.bytes += TOPIC_BYTES + topic.len();
                self.topics.insert(owned(topic), [(partition, commit)].into());
                None
            }
            (Some(partitions), None) => {
                let removed = partitions.remove(&partition);
                if partitions.is_empty() {
                    self.bytes -= TOPIC_BYTES + topic.len();
                    self.topics.remove(topic.as_bytes());
                }
                removed
            }
            (None, None) => None,
        };
        self.bytes -= replaced.as_ref().map_or(0, bytes);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&StrBytes, i32, &Commit)> {
        self.topics.iter().flat_map(|(topic, partitions)| {
            partitions.iter().map(move |(&partition, commit)| (topic, partition, commit))
        })
    }

    fn get(&self, topic: &str, partition: i32) -> Option<&Commit> {
        self.topics.get(topic.as_bytes())?.get(&partition)
    }
}

impl Coordinator {
    pub fn commit(&mut self, request: &OffsetCommitRequest, context: &Context<'_>) -> Codes {
        let group = &**request.group_id;
        let admitted = match context.is_frozen {
            // Its retries would pile up in the log, and take effect though they were refused.
            true => Err(ResponseError::CoordinatorNotAvailable),
            false => self.admit_commit(request, context),
        };
        let metadata_max_bytes = self.config.offset_metadata_max_bytes.min(MAX_STRING_BYTES);
        let expires_at_ms = (request.retention_time_ms != DEFAULT_RETENTION)
            .then(|| context.wall_clock_ms.saturating_add(request.retention_time_ms).max(0));
        let most_bytes = self.bytes.saturating_add(self.room_for(group, context));
        let mut codes = Codes::new();
        for asked in &request.topics {
            let topic = find_topic(asked, context.image);
            for entry in &asked.partitions {
                let partition = entry.partition_index;
                let metadata = entry.committed_metadata.as_deref().unwrap_or_default();
                let outcome = topic.and_then(|topic| {
                    topic.partition(partition).ok_or(UnknownTopicOrPartition)?;
                    admitted?;
                    if metadata.len() > metadata_max_bytes {
                        return Err(OffsetMetadataTooLarge);
                    }
                    // One that takes the place of another needs no room.
                    let needed = TOPIC_BYTES + topic.name.len() + COMMIT_BYTES + metadata.len();
                    if self.bytes + needed > most_bytes
                        && (self.find_commit(group, &topic.name, partition))
                            .is_none_or(|old| old.metadata.len() < metadata.len())
                    {
                        return Err(InvalidCommitOffsetSize);
                    }
                    let commit = Some(Commit {
                        offset: Offset(entry.committed_offset),
                        leader_epoch: LeaderEpoch(entry.committed_leader_epoch),
                        metadata: owned(metadata),
                        // This clock may lag the controller's.
                        committed_at_ms: context.wall_clock_ms.max(topic.commits_count_from_ms()),
                        expires_at_ms,
                    });
                    self.write(
                        Record::Offset { group, topic: &topic.name, partition, commit },
                        context,
                    );
                    Ok(())
                });
                codes.push(code(&outcome));
            }
        }
        codes
    }

    /// Has an entry for each partition that is `wanted`, or else for each that has a commit.
    pub fn fetch_offsets(
        &self,
        group: &str,
        wanted: Option<Vec<(StrBytes, Vec<i32>)>>,
    ) -> Vec<TopicCommits> {
        let none = Offsets::default();
        let offsets = self.groups.get(group.as_bytes()).map_or(&none, |group| &group.offsets);
        let all = || {
            offsets.topics.iter().map(|(topic, it)| (topic.clone(), it.keys().copied().collect()))
        };
        let topics =
            wanted.unwrap_or_else(|| all().collect()).into_iter().map(|(topic, indexes)| {
                let commits = indexes.into_iter().map(|it| (it, offsets.get(&topic, it).cloned()));
                let commits = commits.collect();
                (topic, commits)
            });
        topics.collect()
    }

    pub fn delete_offsets(
        &mut self,
        request: &OffsetDeleteRequest,
        context: &Context<'_>,
    ) -> Result<Codes, ResponseError> {
        let id = &request.group_id.0;
        check_group_id(id)?;
        let usage = self.groups.get(id).ok_or(GroupIdNotFound)?.membership.usage();
        if usage == Usage::Unknown {
            return Err(NonEmptyGroup);
        }
        let mut codes = Codes::new();
        for asked in &request.topics {
            let topic = context.image.topic(&asked.name);
            for partition in asked.partitions.iter().map(|entry| entry.partition_index) {
                codes.push(if topic.is_none_or(|topic| topic.partition(partition).is_none()) {
                    UnknownTopicOrPartition.code()
                } else if usage.includes(&asked.name) {
                    GroupSubscribedToTopic.code()
                } else {
                    self.delete_commit(id, &asked.name, partition, context);
                    0
                });
            }
        }
        Ok(codes)
    }

    /// Deletes the commits of topics that the image does not have, or has in a later life.
    pub fn forget_deleted_topics(&mut self, context: &Context<'_>) {
        let mut stale = Vec::new();
        for (id, group) in &self.groups {
            for (name, partitions) in &group.offsets.topics {
                let from_ms = context.image.topic(name).map(|it| it.commits_count_from_ms());
                let gone = partitions
                    .iter()
                    .filter(|(_, it)| from_ms.is_none_or(|from_ms| it.committed_at_ms < from_ms));
                stale.extend(gone.map(|(&index, _)| (id.clone(), name.clone(), index)));
            }
        }
        for (id, topic, partition) in stale {
            self.delete_commit(&id, &topic, partition, context);
        }
    }

    pub(super) fn delete_commit(
        &mut self,
        group: &str,
        topic: &str,
        partition: i32,
        context: &Context<'_>,
    ) {
        if self.find_commit(group, topic, partition).is_some() {
            self.write(Record::Offset { group, topic, partition, commit: None }, context);
        }
    }

    fn find_commit(&self, group: &str, topic: &str, partition: i32) -> Option<&Commit> {
        self.groups.get(group.as_bytes())?.offsets.get(topic, partition)
    }

    fn admit_commit(
        &mut self,
        request: &OffsetCommitRequest,
        context: &Context<'_>,
    ) -> Result<(), ResponseError> {
        let id = &request.group_id.0;
        if id.len() > MAX_STRING_BYTES {
            return Err(InvalidGroupId);
        }
        let topic_bytes = |topic: &OffsetCommitRequestTopic| {
            let name_bytes = find_topic(topic, context.image).map_or(0, |topic| topic.name.len());
            let metadata = topic.partitions.iter().flat_map(|it| &it.committed_metadata);
            topic.partitions.len() * (id.len() + name_bytes)
                + metadata.map(|it| it.len()).sum::<usize>()
        };
        if request.topics.iter().map(topic_bytes).sum::<usize>() > MAX_COMMIT_BYTES {
            return Err(InvalidCommitOffsetSize);
        }
        let who = Identity::new(&request.member_id, &request.group_instance_id);
        let generation = request.generation_id_or_member_epoch;
        match self.groups.get_mut(id) {
            Some(group) => group.membership.admit_commit(who, generation, context.now),
            // A client that assigns its own partitions only keeps its offsets here.
            None if generation < 0 => Ok(()),
            None => Err(IllegalGeneration),
        }
    }
}

/// The latest version of a commit has an id in place of the name.
fn find_topic<'a>(
    asked: &OffsetCommitRequestTopic,
    image: &'a ClusterImage,
) -> Result<&'a Topic, ResponseError> {
    Ok(match asked.topic_id.is_nil() {
        true => image.topic(&asked.name).ok_or(UnknownTopicOrPartition)?,
        false => image.topic_by_id(TopicId(asked.topic_id)).ok_or(UnknownTopicId)?,
    })
}
