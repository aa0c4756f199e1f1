//! Where partitions go, and how topics gain replicas.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::InvalidReplicationFactor;

use super::*;
use crate::metadata::OFFSETS_TOPIC;

/// By how much the commonest of `items` leads the rarest, if there should be `kinds` of them.
fn unevenness<T: Ord>(items: impl IntoIterator<Item = T>, kinds: i32) -> usize {
    let mut counts = BTreeMap::new();
    items.into_iter().for_each(|item| *counts.entry(item).or_insert(0) += 1);
    let least = counts.values().min().filter(|_| counts.len() == kinds as usize);
    counts.values().max().unwrap() - least.unwrap_or(&0)
}

fn everything(cluster: &Cluster) -> Vec<PartitionState> {
    cluster.image.topics().flat_map(|it| it.partitions.clone()).collect()
}

fn preferred(partitions: &[PartitionState]) -> impl Iterator<Item = BrokerId> {
    partitions.iter().map(|it| it.replicas[0])
}

fn replicas(partitions: &[PartitionState]) -> impl Iterator<Item = BrokerId> {
    partitions.iter().flat_map(|it| it.replicas.clone())
}

#[test]
fn leaders_and_replicas_are_even_in_each_topic_and_in_the_cluster() {
    for brokers in 1..=6 {
        for factor in 1..=brokers.min(4) {
            for count in [1, 2, 3, 7, 12] {
                let mut it = Cluster::new(brokers);
                (0..12).for_each(|n| it.spread(&format!("t{n}"), count, Some(factor as i16)));
                let case = format!("{count} partitions, {factor} copies, {brokers} brokers");
                for topic in it.image.topics() {
                    assert!(unevenness(preferred(&topic.partitions), brokers) <= 1, "{case}");
                    assert!(unevenness(replicas(&topic.partitions), brokers) <= 1, "{case}");
                }
                assert!(unevenness(preferred(&everything(&it)), brokers) <= 1, "{case}");
                assert!(unevenness(replicas(&everything(&it)), brokers) <= 2, "{case}");
            }
        }
    }
}

#[test]
fn leaders_and_followers_spread_over_brokers_and_any_number_of_shards() {
    for (brokers, factor, topics) in [(3, 2, 1), (3, 3, 1), (5, 3, 1), (4, 2, 1), (3, 2, 720)] {
        let mut it = Cluster::new(brokers);
        let count = 240 * brokers / topics;
        it.decide(|it| {
            for n in 0..topics {
                let placement =
                    Placement::Spread { partitions: Some(count), replication_factor: Some(factor) };
                it.create_topic(NewTopic { placement, ..NewTopic::with_defaults(format!("t{n}")) })
                    .unwrap();
            }
        });
        let all = everything(&it);
        let pairs = all.iter().map(|it| (it.replicas[0], it.replicas[1]));
        assert!(unevenness(pairs, brokers * (brokers - 1)) <= 12, "{brokers} {factor} {topics}");
        for shards in [2, 3, 4, 6, 8] {
            let cells = brokers * shards as i32;
            assert_eq!(unevenness(all.iter().map(|it| (it.leader, it.slot % shards)), cells), 0);
            let followers =
                all.iter().flat_map(|it| it.replicas[1..].iter().map(|id| (id, it.slot % shards)));
            // Followers take their leaders' slots, so they are only nearly even: of 30 to 240 a shard.
            assert!(unevenness(followers, cells) <= 13, "{brokers} {factor} {topics} {shards}");
        }
    }
}

#[test]
fn the_first_partitions_of_a_cluster_take_different_shards() {
    let mut it = Cluster::new(3);
    it.spread(TOPIC, 3, None);
    assert!(it.partitions().iter().map(|it| it.slot).eq(0..3));
}

#[test]
fn replicas_keep_to_different_racks() {
    let mut it = Cluster::new(0);
    let rack = |id: i32| (id - 1) / 2;
    (1..=6).for_each(|id| {
        it.register(Broker { rack: Some(rack(id).to_string()), ..Broker::example(id) })
    });
    it.spread(TOPIC, 60, Some(3));
    for state in it.partitions() {
        assert_eq!(unevenness(state.replicas.iter().map(|id| rack(id.0)), 3), 0);
    }
    assert_eq!(unevenness(replicas(it.partitions()), 6), 0);
}

#[test]
fn only_an_assignment_puts_replicas_on_a_broker_that_is_away() {
    let mut it = Cluster::new(3);
    it.fence(&[1]);
    it.spread("spread", 4, Some(2));
    assert_eq!(it.image.loads().of(BrokerId(1)).replicas, 0);
    let placement = Placement::Spread { partitions: None, replication_factor: Some(3) };
    let refused = it.try_execute(Command::CreateTopic(NewTopic {
        placement,
        ..NewTopic::with_defaults(TOPIC.into())
    }));
    assert_eq!(refused.unwrap_err().error, InvalidReplicationFactor);
    it.create(TOPIC, Placement::Assigned(vec![ids(&[1, 2])]));
    it.assert(2, &[2], &[]);
}

#[test]
fn a_default_topic_grows_to_three_copies_which_count_once_they_have_caught_up() {
    let mut it = Cluster::new(1);
    it.spread(TOPIC, 1, None);
    it.spread("chosen", 1, Some(1));
    (2..=4).for_each(|id| it.register(Broker::example(id)));
    assert_eq!(it.image.topic("chosen").unwrap().partitions[0].replicas.len(), 1);
    assert_eq!((it.state().replicas.len(), &it.state().joining), (3, &ids(&[2, 3])));
    assert_eq!((&it.state().in_sync, it.state().min_in_sync), (&ids(&[1]), 1));
    for (joiner, least) in [(2, 1), (3, 2)] {
        it.propose(&[joiner], &[]);
        assert_eq!(it.state().min_in_sync, least);
    }
}

#[test]
fn newcomers_get_their_share_of_the_preferred_leaderships() {
    for (topics, count) in [(1, 3), (1, 300), (30, 1), (10, 4)] {
        let mut it = Cluster::new(1);
        (0..topics).for_each(|n| it.spread(&format!("t{n}"), count, None));
        for brokers in 2..=3 {
            it.register(Broker::example(brokers));
            assert!(
                it.image.topics().all(|it| unevenness(preferred(&it.partitions), brokers) <= 1)
            );
            assert!(unevenness(preferred(&everything(&it)), brokers) <= 2, "{topics} of {count}");
        }
        let all = everything(&it);
        assert!(all.iter().all(|it| it.leader.0 == 1));
        assert!(
            topics > 1 || unevenness(all.iter().map(|it| (it.replicas[0], it.slot % 2)), 6) <= 6
        );
    }
}

#[test]
fn the_offsets_topic_grows_unless_its_factor_is_set() {
    for (configured, copies) in [(None, 3), (Some(1), 1), (Some(2), 2)] {
        let mut it = Cluster::new(2);
        it.config.default_replication_factor = Some(1);
        it.config.groups.offsets_topic_replication_factor = configured;
        it.execute(Command::CreateTopic(NewTopic::with_defaults(OFFSETS_TOPIC.into())));
        it.spread(TOPIC, 1, None);
        it.register(Broker::example(3));
        let partitions = &it.image.topic(OFFSETS_TOPIC).unwrap().partitions;
        assert!(partitions.iter().all(|it| it.replicas.len() == copies));
        assert_eq!(it.state().replicas.len(), 1);
    }
}
