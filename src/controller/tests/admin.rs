//! Decisions about a cluster of three brokers, and the changes that they lead to.

use kafka_protocol::ResponseError::{
    InvalidConfig, InvalidPartitions, InvalidReplicaAssignment, InvalidRequest,
};

use super::*;
use crate::config::Overrides;
use crate::metadata::OFFSETS_TOPIC;

fn empty_image(config: &BrokerConfig) -> ClusterImage {
    let cluster = ClusterId::generate(|| 7);
    let mut image = ClusterImage::new(cluster, BrokerId(1), config.settings.clone());
    (1..=3).for_each(|id| image.apply(&Change::SetBroker(Broker::example(id).into())).unwrap());
    image
}

/// `TOPIC` has two partitions of two replicas.
fn controller(config: &BrokerConfig) -> Controller<'_> {
    let mut controller = Controller::new(empty_image(config), config, &|| fastrand::u64(..), 0);
    let placement = Placement::Spread { partitions: Some(2), replication_factor: Some(2) };
    let topic = NewTopic { name: TOPIC.into(), placement, overrides: Overrides::new() };
    controller.create_topic(topic).unwrap();
    controller
}

fn growth(topic: &str, count: i32, assignment: Option<&[&[i32]]>) -> Growth {
    let replicas = |ids: &&[i32]| ids.iter().copied().map(BrokerId).collect();
    let assignment = assignment.map(|partitions| partitions.iter().map(replicas).collect());
    Growth { topic: topic.into(), count, assignment }
}

fn topic() -> Resource {
    Resource::Topic(TOPIC.into())
}

/// Replaces the resource's overrides.
fn set(it: &mut Controller, resource: Resource, pairs: &[(&str, &str)]) -> Result<(), Refusal> {
    let edits = pairs.iter().map(|&(name, value)| (name.into(), Edit::Set(value.into()))).collect();
    it.alter_settings(Alteration { resource, replaces_all: true, edits })
}

fn replay(changes: &[Change], config: &BrokerConfig) -> ClusterImage {
    let mut image = empty_image(config);
    changes.iter().for_each(|change| image.apply(change).unwrap());
    image
}

#[test]
fn new_partitions_continue_the_topics_placement_or_take_their_assignment() {
    let config = config(&[]);
    let mut it = controller(&config);
    it.grow_topic(growth(TOPIC, 4, None)).unwrap();
    it.grow_topic(growth(TOPIC, 5, Some(&[&[3, 2]]))).unwrap();
    let partitions = it.image().topic(TOPIC).unwrap().partitions.iter();
    let replicas = partitions.map(|it| (it.leader.0, it.replicas[1].0));
    assert!(replicas.eq([(1, 2), (2, 3), (3, 1), (1, 2), (3, 2)]));
    assert_eq!(it.image().partition_count(), 5);
}

#[test]
fn a_refused_growth_changes_nothing() {
    let config = config(&[]);
    let mut it = controller(&config);
    it.create_topic(NewTopic::with_defaults(OFFSETS_TOPIC.into())).unwrap();
    it.discard();
    for (growth, error) in [
        (growth(TOPIC, 2, None), InvalidPartitions),
        (growth(TOPIC, i32::MIN, None), InvalidPartitions),
        (growth(TOPIC, i32::MAX, None), InvalidPartitions),
        (growth(TOPIC, 4, Some(&[&[1, 2]])), InvalidReplicaAssignment),
        (growth(TOPIC, 3, Some(&[&[1]])), InvalidReplicaAssignment),
        (growth(TOPIC, 3, Some(&[&[1, 1]])), InvalidReplicaAssignment),
        (growth(OFFSETS_TOPIC, 99, None), InvalidRequest),
    ] {
        assert_eq!(it.grow_topic(growth).unwrap_err().error, error);
    }
    assert!(it.finish().is_none());
}

#[test]
fn only_the_overrides_of_all_brokers_and_of_this_one_reach_its_topics() {
    let config = config(&[]);
    let mut it = controller(&config);
    set(&mut it, Resource::AllBrokers, &[("log.roll.ms", "1"), ("log.retention.ms", "1")]).unwrap();
    set(&mut it, Resource::Broker(BrokerId(1)), &[("log.roll.ms", "2")]).unwrap();
    set(&mut it, Resource::Broker(BrokerId(2)), &[("log.retention.ms", "3")]).unwrap();
    let (changes, image) = it.finish().unwrap();
    for image in [replay(&changes, &config), replay(&image.as_changes(), &config), image] {
        let config = &image.topic(TOPIC).unwrap().config;
        assert_eq!((config.segment_ms, config.retention_ms), (2, Some(1)));
    }
}

#[test]
fn no_change_may_leave_a_topic_with_conflicting_settings() {
    let config = config(&[]);
    let mut it = controller(&config);
    set(&mut it, topic(), &[("max.compaction.lag.ms", "10")]).unwrap();
    it.discard();
    let lag = [("log.cleaner.min.compaction.lag.ms", "11")];
    let refusal = set(&mut it, Resource::AllBrokers, &lag).unwrap_err();
    assert!(refusal.error == InvalidRequest && refusal.message.starts_with("topic events: "));
    let lags = [("min.compaction.lag.ms", "11"), ("max.compaction.lag.ms", "10")];
    assert_eq!(set(&mut it, topic(), &lags).unwrap_err().error, InvalidConfig);
    assert_eq!(it.image().topic(TOPIC).unwrap().config.min_compaction_lag_ms, 0);
    assert!(it.finish().is_none());
}

#[test]
fn only_the_latest_settings_must_fit_a_changed_file() {
    let (before, after) = (config(&[]), config(&["log.cleaner.min.compaction.lag.ms=11"]));
    let mut it = controller(&before);
    set(&mut it, topic(), &[("max.compaction.lag.ms", "10")]).unwrap();
    set(&mut it, topic(), &[]).unwrap();
    let (changes, _) = it.finish().unwrap();
    assert!(replay(&changes[..3], &after).check_settings().is_err());
    assert!(replay(&changes, &after).check_settings().is_ok());
}

#[test]
fn setting_what_is_already_set_commits_nothing() {
    let config = config(&[]);
    let mut it = controller(&config);
    set(&mut it, topic(), &[("segment.ms", "5")]).unwrap();
    it.discard();
    set(&mut it, topic(), &[("segment.ms", "5")]).unwrap();
    set(&mut it, Resource::Broker(BrokerId(1)), &[]).unwrap();
    assert!(it.finish().is_none());
}
