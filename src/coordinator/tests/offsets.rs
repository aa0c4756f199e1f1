//! Who may commit, and how commits and groups end.

use kafka_protocol::ResponseError::{
    GroupIdNotFound, GroupSubscribedToTopic, IllegalGeneration, InvalidCommitOffsetSize,
    NonEmptyGroup, OffsetMetadataTooLarge, RebalanceInProgress, UnknownMemberId,
    UnknownTopicOrPartition,
};
use kafka_protocol::messages::OffsetDeleteRequest;
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};

use super::*;
use crate::ids::TopicId;
use crate::metadata::TopicDefinition;

const RETENTION: Duration = Duration::from_hours(1);
const CHECK_INTERVAL: Duration = Duration::from_mins(10);

fn rig() -> Rig {
    Rig::new(|config| config.offsets_retention = RETENTION)
}

fn delete_offset(rig: &mut Rig, topic: &str) -> Outcome<()> {
    let topic = OffsetDeleteRequestTopic::default().with_name(owned(topic).into());
    let topics = vec![topic.with_partitions(vec![OffsetDeleteRequestPartition::default()])];
    let request = OffsetDeleteRequest::default().with_group_id(GROUP.into()).with_topics(topics);
    outcome(rig.run(|it, context| it.delete_offsets(&request, context))?[0])
}

#[test]
fn only_the_current_generation_commits_and_not_while_it_is_completing() {
    let (rig, outsider) = (&mut rig(), Client::dynamic());
    assert_eq!(
        rig.commit(&Client { generation: 1, ..Client::dynamic() }, TOPIC, 0, 1),
        Err(IllegalGeneration)
    );
    rig.commit(&outsider, TOPIC, 0, 2).unwrap();
    let [mut member] = rig.form([Client::dynamic()]);
    assert_eq!(rig.commit(&outsider, TOPIC, 0, 3), Err(UnknownMemberId));
    rig.join(&Client::dynamic()).unwrap();
    rig.commit(&member, TOPIC, 0, 4).unwrap();
    let stale = member.clone();
    member.learn(rig.join(&member).unwrap());
    assert_eq!(rig.commit(&stale, TOPIC, 0, 5), Err(IllegalGeneration));
    assert_eq!(rig.commit(&member, TOPIC, 0, 6), Err(RebalanceInProgress));
    assert_eq!(rig.committed(TOPIC), [(0, 4)].into());
}

#[test]
fn a_commit_counts_as_a_heartbeat() {
    let rig = &mut rig();
    let [member] = rig.form([Client::dynamic()]);
    for offset in 0..5 {
        rig.pass(SESSION - MOMENT);
        rig.commit(&member, TOPIC, 0, offset).unwrap();
    }
}

#[test]
fn a_refused_commit_leaves_no_trace() {
    let (rig, client) = (&mut rig(), Client::dynamic());
    assert_eq!(rig.commit(&client, "missing", 0, 1), Err(UnknownTopicOrPartition));
    assert_eq!(rig.commit(&client, TOPIC, PARTITIONS, 1), Err(UnknownTopicOrPartition));
    let mut wordy = client.commit_request(TOPIC, 0, 1);
    wordy.topics[0].partitions[0].committed_metadata = Some("x".repeat(4097).into());
    assert_eq!(rig.try_commit(&wordy), Err(OffsetMetadataTooLarge));
    let mut huge =
        client.commit_request(TOPIC, 0, 1).with_group_id(owned(&"x".repeat(30_000)).into());
    huge.topics[0].partitions.resize(1000, Default::default());
    assert_eq!(rig.try_commit(&huge), Err(InvalidCommitOffsetSize));
    assert!(rig.log.is_empty() && rig.coordinator.groups.is_empty());
}

#[test]
fn commits_outlive_the_last_member_by_the_retention_and_then_nothing_ticks() {
    let rig = &mut rig();
    let [member] = rig.form([Client::dynamic()]);
    rig.commit(&member, TOPIC, 0, 1).unwrap();
    rig.commit(&member, OTHER_TOPIC, 0, 1).unwrap();
    rig.pass_beating(2 * RETENTION, &member);
    assert_eq!((rig.committed(TOPIC).len(), rig.committed(OTHER_TOPIC).len()), (1, 0));
    rig.leave(&member).unwrap();
    rig.pass(RETENTION - MOMENT);
    rig.reload();
    assert_eq!(rig.committed(TOPIC).len(), 1);
    rig.pass(CHECK_INTERVAL);
    rig.assert_state("Dead", 0);
    assert!(rig.replayed().groups.is_empty() && rig.coordinator.next_deadline().is_none());
}

#[test]
fn commits_without_members_expire_one_by_one_or_when_their_client_said() {
    let (rig, client) = (&mut rig(), Client::dynamic());
    rig.commit(&client, TOPIC, 0, 1).unwrap();
    rig.try_commit(&client.commit_request(TOPIC, 1, 1).with_retention_time_ms(1000)).unwrap();
    rig.reload();
    rig.pass(RETENTION / 2);
    rig.commit(&client, TOPIC, 2, 1).unwrap();
    assert_eq!(rig.committed(TOPIC), [(0, 1), (2, 1)].into());
    rig.pass(RETENTION / 2 + CHECK_INTERVAL);
    assert_eq!(rig.committed(TOPIC), [(2, 1)].into());
}

#[test]
fn only_what_no_member_uses_can_be_deleted() {
    let rig = &mut rig();
    assert_eq!(delete_offset(rig, TOPIC), Err(GroupIdNotFound));
    let [member] = rig.form([Client::dynamic()]);
    rig.commit(&member, TOPIC, 0, 1).unwrap();
    rig.commit(&member, OTHER_TOPIC, 0, 1).unwrap();
    assert_eq!(delete_offset(rig, TOPIC), Err(GroupSubscribedToTopic));
    assert_eq!(rig.run(|it, context| it.delete_group(&GROUP, context)), Err(NonEmptyGroup));
    delete_offset(rig, OTHER_TOPIC).unwrap();
    assert_eq!((rig.committed(TOPIC).len(), rig.committed(OTHER_TOPIC).len()), (1, 0));
    rig.leave(&member).unwrap();
    rig.run(|it, context| it.delete_group(&GROUP, context)).unwrap();
    assert!(rig.coordinator.groups.is_empty() && rig.replayed().groups.is_empty());
}

#[test]
fn a_group_that_is_not_of_consumers_keeps_its_offsets() {
    let (rig, client) = (&mut rig(), Client::dynamic());
    rig.try_join(&client, &client.join_request().with_protocol_type("connect".into())).unwrap();
    assert_eq!(delete_offset(rig, OTHER_TOPIC), Err(NonEmptyGroup));
}

#[test]
fn a_load_deletes_the_commits_of_topics_that_are_gone() {
    let rig = &mut rig();
    rig.commit(&Client::dynamic(), TOPIC, 0, 1).unwrap();
    rig.commit(&Client::dynamic(), OTHER_TOPIC, 0, 1).unwrap();
    rig.delete_topic(TOPIC);
    rig.reload();
    let stored = rig.replayed().fetch_offsets(&GROUP, None);
    assert!(stored.iter().map(|(topic, _)| &**topic).eq([OTHER_TOPIC]));
}

#[test]
fn a_topic_that_reuses_a_name_keeps_only_its_own_commits_though_clocks_differ() {
    let rig = &mut rig();
    rig.commit(&Client::dynamic(), TOPIC, 0, 1).unwrap();
    let mut successor = TopicDefinition::clone(rig.image.topic(TOPIC).unwrap());
    successor.id = TopicId::generate(|| 1);
    successor.reuses_name = true;
    successor.created_at_ms = rig.run(|_, context| context.wall_clock_ms) + 5000;
    rig.delete_topic(TOPIC);
    rig.image.apply(&Change::CreateTopic(successor.into())).unwrap();
    rig.commit(&Client::dynamic(), TOPIC, 1, 2).unwrap();
    rig.run(Coordinator::forget_deleted_topics);
    assert_eq!(rig.committed(TOPIC), [(1, 2)].into());
}
