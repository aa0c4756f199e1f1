//! Registering, draining and fencing.

use kafka_protocol::ResponseError::StaleBrokerEpoch;

use super::*;
use crate::metadata::Standing;

#[test]
fn an_earlier_run_has_no_say() {
    let mut it = Cluster::with_partition(3);
    let broker = it.broker(2);
    let run = broker.run();
    it.register(it.restarted(2));
    for command in [
        Command::Register { broker, damaged: Vec::new(), cleaned: Vec::new() },
        Command::Drain(run),
        Command::ReplicasFailed(run, vec![it.id()]),
    ] {
        assert_eq!(it.try_execute(command).unwrap_err().error, StaleBrokerEpoch);
        assert!(it.last_commit.is_empty());
    }
    it.execute(Command::Leave(run));
    assert!(it.last_commit.is_empty());
}

#[test]
fn a_restarted_leader_stays_in_sync_but_its_epoch_ends() {
    for (brokers, leader) in [(1, 1), (3, 2)] {
        let mut it = Cluster::with_partition(brokers);
        it.register(it.restarted(1));
        it.assert(leader, &Vec::from_iter(1..=brokers), &[]);
        assert_eq!(it.state().leader_epoch.0, 1);
    }
}

#[test]
fn the_same_run_only_becomes_live_again() {
    let mut it = Cluster::with_partition(3);
    it.register(it.broker(1));
    assert!(it.last_commit.is_empty());
    it.fence(&[2, 3]);
    assert_eq!(it.image.live_brokers().count(), 1);
    it.register(it.broker(2));
    assert_eq!(it.broker(2).standing, Standing::Live);
    it.assert(1, &[1], &[2, 3]);
}

#[test]
fn a_replica_that_may_have_lost_records_loses_its_claim() {
    let losses: [fn(&mut Cluster, i32); 3] = [
        |it, id| it.register(it.wiped(id)),
        |it, id| it.register_damaged(it.restarted(id)),
        |it, id| it.register(Broker { directories: it.broker(id).directories, ..it.restarted(id) }),
    ];
    for lose in losses {
        let mut it = Cluster::with_partition(3);
        lose(&mut it, 1);
        it.assert(2, &[2, 3], &[]);
        it.fence(&[3]);
        lose(&mut it, 3);
        it.assert(2, &[2], &[]);
        lose(&mut it, 2);
        it.assert(NOBODY, &[], &[]);

        let mut alone = Cluster::with_partition(1);
        alone.fence(&[1]);
        lose(&mut alone, 1);
        alone.assert(1, &[1], &[]);
    }
}

#[test]
fn the_last_replica_to_die_does_not_lead_if_it_comes_back_empty() {
    let mut it = Cluster::with_partition(3);
    [3, 2, 1].into_iter().for_each(|id| it.fence(&[id]));
    it.register(it.wiped(1));
    it.register(it.restarted(3));
    it.assert(NOBODY, &[], &[2]);
    it.register(it.restarted(2));
    it.assert(2, &[2], &[]);
}

#[test]
fn a_claim_comes_back_with_its_disk_unless_there_was_an_election() {
    for (elects, leader) in [(false, 1), (true, 2)] {
        let mut it = Cluster::with_partition(2);
        it.propose(&[], &[2]);
        let directories = it.restarted(1).directories;
        it.register(it.wiped(1));
        it.register(it.restarted(1));
        it.assert(NOBODY, &[], &[]);
        if elects {
            it.elect(Election::Unclean).unwrap();
        }
        it.register(Broker { directories, ..it.restarted(1) });
        it.assert(leader, &[leader], &[]);
    }
}

#[test]
fn restarts_do_not_turn_an_old_copy_of_a_disk_into_the_original() {
    let mut it = Cluster::with_partition(2);
    it.propose(&[], &[2]);
    it.register(Broker { directories: it.broker(1).directories, ..it.restarted(1) });
    it.register(it.restarted(1));
    it.assert(NOBODY, &[], &[]);
}

#[test]
fn a_damaged_replica_cannot_join_before_its_next_run() {
    let mut it = Cluster::with_partition(3);
    it.register_damaged(it.restarted(3));
    it.propose(&[3], &[]);
    it.assert(1, &[1, 2], &[]);
    it.register(it.restarted(3));
    it.propose(&[3], &[]);
    it.assert(1, &[1, 2, 3], &[]);
}

#[test]
fn a_draining_broker_stays_in_sync_while_waiting_can_help() {
    let mut it = Cluster::with_partition(3);
    it.propose(&[], &[3]);
    assert_eq!(it.execute(Command::Drain(it.run(1))), Outcome::Remaining(1));
    it.assert(2, &[1, 2], &[]);
    it.register(it.broker(1));
    assert_eq!(it.broker(1).standing, Standing::Draining);
    it.propose(&[3], &[]);
    assert_eq!(it.execute(Command::Drain(it.run(1))), Outcome::Remaining(0));
    it.assert(2, &[2, 3], &[]);
}

#[test]
fn brokers_that_all_stop_wait_for_nothing() {
    let mut it = Cluster::with_partition(3);
    for id in 1..=3 {
        assert_eq!(it.execute(Command::Drain(it.run(id))), Outcome::Remaining(0));
    }
    it.assert(3, &[3], &[2]);
    it.execute(Command::Leave(it.run(3)));
    it.assert(NOBODY, &[], &[2, 3]);
}

#[test]
fn a_draining_broker_is_elected_only_if_no_other_is_in_sync() {
    let mut it = Cluster::with_partition(4);
    it.set("min.insync.replicas", "3");
    it.propose(&[], &[4]);
    it.execute(Command::Drain(it.run(2)));
    it.fence(&[1]);
    it.assert(3, &[2, 3], &[1]);
    it.fence(&[3]);
    it.assert(2, &[2], &[1, 3]);
}

#[test]
fn a_tombstone_lasts_until_every_holder_has_cleaned_up() {
    let mut it = Cluster::new(3);
    it.create(TOPIC, Placement::Assigned(vec![ids(&[1]), ids(&[2])]));
    let id = it.id().topic;
    it.execute(Command::DeleteTopic(TopicKey::Id(id)));
    it.image = it.image.restored(it.image.version, &it.image.as_changes()).unwrap();
    it.spread(TOPIC, 1, None);
    assert_eq!(it.image.topic(TOPIC).unwrap().commits_count_from_ms(), NOW_MS);
    for (broker, cleaned) in [(3, vec![id]), (2, vec![]), (1, vec![id]), (2, vec![id])] {
        assert!(it.image.deleted_topics().eq([id]) && it.image.name_was_deleted(TOPIC));
        it.execute(Command::Register { broker: it.broker(broker), damaged: Vec::new(), cleaned });
    }
    assert!(it.image.deleted_topics().next().is_none() && it.image.name_was_deleted(TOPIC));

    let mut aged = it.image.tombstones().next().unwrap().clone();
    aged.cleaned_at_ms -= 3_600_000;
    it.image.apply(&crate::metadata::Change::SetTombstone(aged)).unwrap();
    it.execute(Command::Cleaned(it.broker(1).run(), Vec::new()));
    assert!(!it.image.was_deleted(id) && !it.image.name_was_deleted(TOPIC));
}

#[test]
fn only_the_topics_that_a_commit_touches_count_as_changed() {
    let mut it = Cluster::with_partition(2);
    (0..200).for_each(|n| it.create(&format!("t{n}"), Placement::Assigned(vec![ids(&[1])])));
    let earlier = it.image.clone();
    it.fence(&[2]);
    it.execute(Command::DeleteTopic(TopicKey::Name("t7".into())));
    it.spread("new", 1, None);
    let restored = earlier.restored(it.image.version, &it.image.as_changes()).unwrap();
    for image in [&it.image, &restored] {
        let changed = image.changed_topics(&earlier).into_iter();
        let names = changed.map(|(old, new)| [old, new].map(|it| it.map_or("", |it| &it.name)));
        assert_eq!(Vec::from_iter(names), [[TOPIC, TOPIC], ["t7", ""], ["", "new"]]);
    }
}
