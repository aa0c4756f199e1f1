//! Lists, describes and deletes groups and their commits, from outside.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::try_join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::DescribedGroupMember;
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::{
    DeleteGroupsRequest, DescribeGroupsRequest, GroupId, ListGroupsRequest, OffsetDeleteRequest,
};
use kafka_protocol::protocol::StrBytes;

use super::Coordinator;
use super::assignment::{PROTOCOL_TYPE, decode_assignment};
use crate::client::{Address, Answers, Cluster, Error, Result, TopicPartition, by_topic, check};
use crate::ids::BrokerId;

/// Up to here a group that does not exist is described as dead, and is no error.
const DESCRIBE_GROUPS_VERSION: i16 = 5;

/// Each field is empty if the broker is too old to tell.
pub struct Listing {
    pub state: StrBytes,
    pub group_type: StrBytes,
}

pub struct Description {
    pub coordinator: (BrokerId, Address),
    pub state: StrBytes,
    pub assignor: StrBytes,
    pub members: Vec<MemberDescription>,
}

pub struct MemberDescription {
    pub id: StrBytes,
    pub instance_id: Option<StrBytes>,
    pub client_id: StrBytes,
    pub host: StrBytes,
    pub partitions: BTreeSet<TopicPartition>,
}

/// A group that has only ever had commits from outside has no protocol.
fn is_of_consumers(protocol_type: &str) -> bool {
    protocol_type.is_empty() || protocol_type == PROTOCOL_TYPE
}

impl Cluster {
    /// The consumer groups in any of `states`, or all if there are none.
    pub async fn groups(&self, states: &[&'static str]) -> Result<BTreeMap<GroupId, Listing>> {
        let states = states.iter().copied().map(StrBytes::from);
        let request = &ListGroupsRequest::default().with_states_filter(states.collect());
        let brokers = self.metadata(Some(&[]), false).await?.brokers;
        let replies = brokers.into_values().map(|address| async move {
            let reply = self.connection(address).await?.send(request).await?;
            check(reply.error_code, None).map(|()| reply.groups)
        });
        let groups = try_join_all(replies).await?.into_iter().flatten();
        Ok(groups
            .filter(|group| is_of_consumers(&group.protocol_type))
            .map(|it| (it.group_id, Listing { state: it.group_state, group_type: it.group_type }))
            .collect())
    }
}

impl Description {
    pub fn exists(&self) -> bool {
        self.state.as_str() != "Dead"
    }
}

impl Coordinator {
    pub async fn describe(&self) -> Result<Description> {
        let request = DescribeGroupsRequest::default().with_groups(vec![self.group.clone()]);
        let mut reply = self.connection.send_up_to(&request, DESCRIBE_GROUPS_VERSION).await?;
        let group = reply.groups.pop().ok_or(ResponseError::GroupIdNotFound)?;
        check(group.error_code, None)?;
        if !is_of_consumers(&group.protocol_type) {
            let (name, protocol) = (self.group.as_str(), group.protocol_type.as_str());
            let message = format!("{name:?} is no consumer group; its protocol is {protocol:?}");
            return Err(Error::refused(ResponseError::InconsistentGroupProtocol, message));
        }
        let member = |member: DescribedGroupMember| {
            let partitions = decode_assignment(member.member_assignment);
            Ok(MemberDescription {
                partitions: partitions.map_err(|error| self.unreadable("an assignment", &error))?,
                id: member.member_id,
                instance_id: member.group_instance_id,
                client_id: member.client_id,
                host: member.client_host,
            })
        };
        Ok(Description {
            coordinator: (self.id, self.connection.dialect().address().clone()),
            state: group.group_state,
            assignor: group.protocol_data,
            members: group.members.into_iter().map(member).collect::<Result<_>>()?,
        })
    }

    /// Deletes the group with its commits. It must have no members.
    pub async fn delete(&self) -> Result<()> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![self.group.clone()]);
        let results = self.connection.send(&request).await?.results;
        results.iter().try_for_each(|it| check(it.error_code, it.error_message.as_ref()))
    }

    pub async fn delete_offsets(&self, partitions: &[TopicPartition]) -> Result<Answers<()>> {
        let partitions = partitions.iter().map(|(topic, index)| {
            (topic.clone(), OffsetDeleteRequestPartition::default().with_partition_index(*index))
        });
        let topics = by_topic(partitions).map(|(name, partitions)| {
            OffsetDeleteRequestTopic::default().with_name(name).with_partitions(partitions)
        });
        let request = OffsetDeleteRequest::default()
            .with_group_id(self.group.clone())
            .with_topics(topics.collect());
        let reply = self.connection.send(&request).await?;
        check(reply.error_code, None)?;
        let answers = reply.topics.iter().flat_map(|topic| {
            let partitions = topic.partitions.iter();
            partitions
                .map(|it| ((topic.name.clone(), it.partition_index), check(it.error_code, None)))
        });
        Ok(answers.collect())
    }
}
