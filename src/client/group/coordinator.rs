//! A group's coordinator, and the requests to it that both members and tools make.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    FindCoordinatorRequest, GroupId, LeaveGroupRequest, OffsetCommitRequest, OffsetFetchRequest,
};
use kafka_protocol::protocol::StrBytes;

use crate::client::{
    Address, Cluster, Connection, Dialect, Error, Result, TopicPartition, by_topic, check,
};
use crate::ids::{BrokerId, Offset};

// Later versions of these two only put several groups into a request.
const FIND_COORDINATOR_VERSION: i16 = 3;
const OFFSET_FETCH_VERSION: i16 = 7;

/// The next offset to read, by partition.
pub type Offsets = BTreeMap<TopicPartition, Offset>;

#[derive(Clone)]
pub struct Coordinator {
    pub(super) group: GroupId,
    pub(super) id: BrokerId,
    pub(super) connection: Connection,
}

impl Cluster {
    /// Asks which broker coordinates `group`, and where it listens.
    pub async fn find_coordinator(&self, group: &GroupId) -> Result<(BrokerId, Address)> {
        let request = FindCoordinatorRequest::default().with_key(group.0.clone());
        let reply = self.any_broker().await?.send_up_to(&request, FIND_COORDINATOR_VERSION).await?;
        check(reply.error_code, reply.error_message.as_ref())?;
        let port = reply.port.try_into().or(Err(ResponseError::CoordinatorNotAvailable))?;
        Ok((BrokerId(reply.node_id.0), Address { host: reply.host.to_string(), port }))
    }

    /// Has `ask` put a request to the coordinator of `group`, with retries.
    pub async fn ask_coordinator<T>(
        &self,
        group: &GroupId,
        ask: impl AsyncFn(&Coordinator) -> Result<T>,
    ) -> Result<T> {
        self.retry(|| async {
            let (id, address) = self.find_coordinator(group).await?;
            let connection = self.connection(address).await?;
            ask(&Coordinator { group: group.clone(), id, connection }).await
        })
        .await
    }
}

impl Coordinator {
    /// All that the group has committed.
    pub async fn committed(&self) -> Result<Offsets> {
        let request =
            OffsetFetchRequest::default().with_group_id(self.group.clone()).with_topics(None);
        let reply = self.connection.send_up_to(&request, OFFSET_FETCH_VERSION).await?;
        check(reply.error_code, None)?;
        let mut offsets = Offsets::new();
        for topic in reply.topics {
            for partition in topic.partitions {
                check(partition.error_code, None)?;
                if partition.committed_offset >= 0 {
                    let key = (topic.name.clone(), partition.partition_index);
                    offsets.insert(key, Offset(partition.committed_offset));
                }
            }
        }
        Ok(offsets)
    }

    /// Passes over the partitions that have been deleted, whose commits would go with them anyway.
    pub async fn commit(&self, request: &OffsetCommitRequest) -> Result<()> {
        let version = commit_version(self.connection.dialect())?;
        let reply = self.connection.send_as(request, version).await?;
        let codes = reply.topics.iter().flat_map(|it| &it.partitions).map(|it| it.error_code);
        check_all_but(codes, ResponseError::UnknownTopicOrPartition)
    }

    /// Takes members out of the group. One that has already gone counts as removed.
    pub async fn remove(&self, members: &[StrBytes]) -> Result<()> {
        let request = LeaveGroupRequest::default().with_group_id(self.group.clone());
        let requests = if self.connection.dialect().version::<LeaveGroupRequest>()? >= 3 {
            let identity = |id: &StrBytes| MemberIdentity::default().with_member_id(id.clone());
            vec![request.with_members(members.iter().map(identity).collect())]
        } else {
            members.iter().map(|id| request.clone().with_member_id(id.clone())).collect()
        };
        for request in requests {
            let reply = self.connection.send(&request).await?;
            let codes = reply.members.iter().map(|member| member.error_code);
            check_all_but(codes.chain([reply.error_code]), ResponseError::UnknownMemberId)?;
        }
        Ok(())
    }

    /// The error for what another member wrote, if it cannot be read.
    pub(super) fn unreadable(&self, what: &str, error: &anyhow::Error) -> Error {
        let address = self.connection.dialect().address().clone();
        let reason = format!("{what} in group {:?}: {error:#}", self.group.as_str());
        Error::Malformed { address, reason }
    }
}

fn check_all_but(codes: impl Iterator<Item = i16>, harmless: ResponseError) -> Result<()> {
    codes.filter(|&code| code != harmless.code()).try_for_each(|code| check(code, None))
}

/// A commit from outside the group, which a member then signs.
pub fn commit_request(group: &GroupId, offsets: &Offsets) -> OffsetCommitRequest {
    let partitions = offsets.iter().map(|((topic, index), offset)| {
        let partition = OffsetCommitRequestPartition::default().with_partition_index(*index);
        (topic.clone(), partition.with_committed_offset(offset.0))
    });
    let topics = by_topic(partitions).map(|(name, partitions)| {
        OffsetCommitRequestTopic::default().with_name(name).with_partitions(partitions)
    });
    OffsetCommitRequest::default().with_group_id(group.clone()).with_topics(topics.collect())
}

/// From version 10, a commit takes a topic's id in place of its name.
pub fn commit_version(dialect: &Dialect) -> Result<i16> {
    Ok(dialect.version::<OffsetCommitRequest>()?.min(9))
}
