//! The requests that the tests of groups need.

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    DeleteGroupsRequest, GroupId, HeartbeatRequest, JoinGroupRequest, JoinGroupResponse,
    OffsetCommitRequest, OffsetFetchRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::StrBytes;

use crate::client::{Client, Outcome, TopicKey, accepted};

pub const SUBSCRIPTION: &[u8] = b"subscription";
pub const ASSIGNMENT: &[u8] = b"assignment";

pub fn group_id(name: &str) -> GroupId {
    StrBytes::from_string(name.to_owned()).into()
}

/// From a client that is no member, for partition 0.
pub fn commit_request(group: &str, topic: &TopicKey, offset: i64) -> OffsetCommitRequest {
    let entry = OffsetCommitRequestPartition::default().with_committed_offset(offset);
    let topic =
        OffsetCommitRequestTopic::default().with_name(topic.name.clone()).with_topic_id(topic.id);
    let topics = vec![topic.with_partitions(vec![entry])];
    OffsetCommitRequest::default().with_group_id(group_id(group)).with_topics(topics)
}

/// For partitions 0 and 1, in a version below 8.
pub fn fetch_request(group: &str, topic: &TopicKey) -> OffsetFetchRequest {
    let topic = OffsetFetchRequestTopic::default().with_name(topic.name.clone());
    let topics = vec![topic.with_partition_indexes(vec![0, 1])];
    OffsetFetchRequest::default().with_group_id(group_id(group)).with_topics(Some(topics))
}

pub fn join_request(group: &str) -> JoinGroupRequest {
    let protocol = JoinGroupRequestProtocol::default().with_name("range".into());
    JoinGroupRequest::default()
        .with_group_id(group_id(group))
        .with_session_timeout_ms(60_000)
        .with_rebalance_timeout_ms(60_000)
        .with_protocol_type("consumer".into())
        .with_protocols(vec![protocol.with_metadata(SUBSCRIPTION.into())])
}

pub fn sync_request(group: &str, joined: &JoinGroupResponse) -> SyncGroupRequest {
    let own = SyncGroupRequestAssignment::default().with_member_id(joined.member_id.clone());
    SyncGroupRequest::default()
        .with_group_id(group_id(group))
        .with_member_id(joined.member_id.clone())
        .with_generation_id(joined.generation_id)
        .with_assignments(vec![own.with_assignment(ASSIGNMENT.into())])
}

pub fn heartbeat_request(group: &str, joined: &JoinGroupResponse) -> HeartbeatRequest {
    let request = HeartbeatRequest::default().with_group_id(group_id(group));
    request.with_member_id(joined.member_id.clone()).with_generation_id(joined.generation_id)
}

impl Client {
    pub async fn commit(&mut self, group: &str, topic: &TopicKey, offset: i64) -> Outcome<()> {
        let response = self.call(8, &commit_request(group, topic, offset)).await?;
        accepted(response.topics[0].partitions[0].error_code)
    }

    /// Partition 0's offset, or -1.
    pub async fn committed(&mut self, group: &str, topic: &TopicKey) -> Outcome<i64> {
        let response = self.call(7, &fetch_request(group, topic)).await?;
        accepted(response.error_code).map(|()| response.topics[0].partitions[0].committed_offset)
    }

    pub async fn delete_group(&mut self, group: &str) -> Outcome<()> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![group_id(group)]);
        accepted(self.call(2, &request).await?.results[0].error_code)
    }

    /// Makes a stable group with one member.
    pub async fn form_group(&mut self, group: &str) -> JoinGroupResponse {
        let joined = self.call(3, &join_request(group)).await.unwrap();
        assert_eq!(self.call(3, &sync_request(group, &joined)).await.unwrap().error_code, 0);
        joined
    }
}
