//! One check for each of the group APIs, which [`super::versions`] runs in every version.

use kafka_protocol::ResponseError::{
    GroupIdNotFound, IllegalGeneration, MemberIdRequired, UnknownMemberId, UnknownTopicId,
    UnknownTopicOrPartition,
};
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::{
    DeleteGroupsRequest, DescribeGroupsRequest, LeaveGroupRequest, ListGroupsRequest,
    OffsetDeleteRequest, OffsetFetchRequest,
};
use uuid::Uuid;

use super::fixture::Fixture;
use crate::client::{Client, TopicKey, topic_name};
use crate::group_client::{
    ASSIGNMENT, SUBSCRIPTION, commit_request, fetch_request, group_id, heartbeat_request,
    join_request, sync_request,
};

pub async fn commit(it: &Fixture, client: &mut Client, version: i16) {
    let unknown = TopicKey { name: topic_name("unknown"), id: Uuid::max() };
    let mut request = commit_request("commit", &it.topic, version.into());
    request.topics.extend(commit_request("commit", &unknown, 1).topics);
    let topics = client.call(version, &request).await.unwrap().topics;
    assert!(if version < 10 {
        topics[0].name == it.topic.name
    } else {
        topics[0].topic_id == it.topic.id
    });
    let no_topic = if version < 10 { UnknownTopicOrPartition } else { UnknownTopicId };
    assert!(topics.iter().map(|topic| topic.partitions[0].error_code).eq([0, no_topic.code()]));
    assert_eq!(client.committed("commit", &it.topic).await, Ok(version.into()));
}

pub async fn fetch(it: &Fixture, client: &mut Client, version: i16) {
    let mut request = commit_request("fetch", &it.topic, 7);
    let entry = &mut request.topics[0].partitions[0];
    (entry.committed_leader_epoch, entry.committed_metadata) = (3, Some("note".into()));
    client.call(8, &request).await.unwrap();
    let found: Vec<_> = if version < 8 {
        let response = client.call(version, &fetch_request("fetch", &it.topic)).await.unwrap();
        let entries = response.topics[0].partitions.iter().cloned();
        entries.map(|it| (it.committed_offset, it.committed_leader_epoch, it.metadata)).collect()
    } else {
        let topic = OffsetFetchRequestTopics::default().with_name(it.topic.name.clone());
        let topics = vec![topic.with_topic_id(it.topic.id).with_partition_indexes(vec![0, 1])];
        let groups = [("fetch", Some(topics)), ("unknown", None)].map(|(name, topics)| {
            OffsetFetchRequestGroup::default().with_group_id(group_id(name)).with_topics(topics)
        });
        let request = OffsetFetchRequest::default().with_groups(groups.into());
        let groups = client.call(version, &request).await.unwrap().groups;
        assert_eq!((groups[1].error_code, groups[1].topics.len()), (0, 0));
        assert_eq!(groups[0].topics[0].topic_id == it.topic.id, version >= 10);
        let entries = groups[0].topics[0].partitions.iter().cloned();
        entries.map(|it| (it.committed_offset, it.committed_leader_epoch, it.metadata)).collect()
    };
    let epoch = if version < 5 { -1 } else { 3 };
    assert_eq!(found, [(7, epoch, Some("note".into())), (-1, -1, Some("".into()))]);
}

pub async fn delete_offsets(it: &Fixture, client: &mut Client) {
    client.commit("offsets", &it.topic, 7).await.unwrap();
    let topic = OffsetDeleteRequestTopic::default().with_name(it.topic.name.clone());
    let topics = vec![topic.with_partitions(vec![OffsetDeleteRequestPartition::default()])];
    let request =
        OffsetDeleteRequest::default().with_group_id(group_id("offsets")).with_topics(topics);
    let response = client.call(0, &request).await.unwrap();
    assert_eq!((response.error_code, response.topics[0].partitions[0].error_code), (0, 0));
    assert_eq!(client.committed("offsets", &it.topic).await, Ok(-1));
}

pub async fn join(client: &mut Client, version: i16) {
    let request = join_request(&format!("join-{version}"));
    let mut joined = client.call(version, &request).await.unwrap();
    if version >= 4 {
        assert_eq!((joined.error_code, joined.generation_id), (MemberIdRequired.code(), -1));
        assert_eq!(joined.protocol_name.is_none(), version >= 7);
        joined = client.call(version, &request.with_member_id(joined.member_id)).await.unwrap();
    }
    assert_eq!(
        (joined.error_code, joined.generation_id, &joined.leader),
        (0, 1, &joined.member_id)
    );
    assert_eq!(joined.protocol_name.as_deref(), Some("range"));
    assert_eq!(joined.protocol_type.as_deref(), (version >= 7).then_some("consumer"));
    assert_eq!(joined.members[0].metadata, SUBSCRIPTION);
}

pub async fn sync(client: &mut Client, version: i16) {
    let group = &format!("sync-{version}");
    let joined = client.call(3, &join_request(group)).await.unwrap();
    let synced = client.call(version, &sync_request(group, &joined)).await.unwrap();
    assert_eq!((synced.error_code, &synced.assignment[..]), (0, ASSIGNMENT));
    assert_eq!(synced.protocol_name.as_deref(), (version >= 5).then_some("range"));
}

pub async fn heartbeat(client: &mut Client, version: i16) {
    let group = &format!("heartbeat-{version}");
    let request = heartbeat_request(group, &client.form_group(group).await);
    assert_eq!(client.call(version, &request).await.unwrap().error_code, 0);
    let stale = client.call(version, &request.with_generation_id(0)).await.unwrap();
    assert_eq!(stale.error_code, IllegalGeneration.code());
}

pub async fn leave(client: &mut Client, version: i16) {
    let id = client.form_group("leave").await.member_id;
    let request = LeaveGroupRequest::default().with_group_id(group_id("leave"));
    let request = match version {
        ..3 => request.with_member_id(id),
        _ => request.with_members(vec![MemberIdentity::default().with_member_id(id)]),
    };
    for code in [0, UnknownMemberId.code()] {
        let left = client.call(version, &request).await.unwrap();
        assert_eq!(if version < 3 { left.error_code } else { left.members[0].error_code }, code);
    }
}

pub async fn list(client: &mut Client, version: i16) {
    let name = format!("list-{version}");
    client.form_group(&name).await;
    let mut find = async |request| {
        let groups = client.call::<ListGroupsRequest>(version, &request).await.unwrap().groups;
        groups.into_iter().find(|group| **group.group_id == name)
    };
    let listed = find(ListGroupsRequest::default()).await.unwrap();
    assert_eq!(&*listed.protocol_type, "consumer");
    for (state, passes) in [("stable", true), ("Empty", false)].into_iter().filter(|_| version >= 4)
    {
        let request = ListGroupsRequest::default().with_states_filter(vec![state.into()]);
        assert_eq!(find(request).await.is_some(), passes);
    }
    for (kind, passes) in
        [("Classic", true), ("consumer", false)].into_iter().filter(|_| version >= 5)
    {
        let request = ListGroupsRequest::default().with_types_filter(vec![kind.into()]);
        assert_eq!(find(request).await.is_some(), passes);
    }
}

pub async fn describe(client: &mut Client, version: i16) {
    let name = format!("describe-{version}");
    let id = client.form_group(&name).await.member_id;
    let request = DescribeGroupsRequest::default()
        .with_groups(vec![group_id(&name), group_id("unknown")])
        .with_include_authorized_operations(version >= 3);
    let groups = client.call(version, &request).await.unwrap().groups;
    let (group, member) = (&groups[0], &groups[0].members[0]);
    assert_eq!((&*group.group_state, &*group.protocol_data), ("Stable", "range"));
    assert_eq!((&member.member_id, &member.member_assignment[..]), (&id, ASSIGNMENT));
    let code = if version < 6 { 0 } else { GroupIdNotFound.code() };
    assert_eq!((&*groups[1].group_state, groups[1].error_code), ("Dead", code));
}

pub async fn delete(it: &Fixture, client: &mut Client, version: i16) {
    client.commit("delete", &it.topic, 7).await.unwrap();
    let request = DeleteGroupsRequest::default().with_groups_names(vec![group_id("delete")]);
    for code in [0, GroupIdNotFound.code()] {
        assert_eq!(client.call(version, &request).await.unwrap().results[0].error_code, code);
    }
}
