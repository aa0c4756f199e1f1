//! Disks of a cluster that fill up or fail.

use std::collections::BTreeSet;
use std::time::Duration;

use corelog::ids::BrokerId;
use kafka_protocol::ResponseError::KafkaStorageError;

use super::fixture::{Fixture, new_producer, with_seeds, with_three};
use crate::broker::{DATA, MORE_DATA};
use crate::client::Failure;
use crate::cluster::{Caller, Cluster, Ledger, segments};

const CAPACITY_BYTES: u64 = 64 << 20;
/// Within the first half of the reserve, and within the second.
const LITTLE_BYTES: u64 = 12 << 20;
const VERY_LITTLE_BYTES: u64 = 4 << 20;

fn leave_free(it: &Fixture, id: BrokerId, bytes: u64) {
    it.broker(id).disk.capacity_bytes.set(Some(CAPACITY_BYTES));
    it.broker(id).disk.leave_free(bytes);
}

fn make_room(it: &Fixture) {
    it.cluster.brokers.iter().for_each(|broker| broker.disk.foreign_bytes.set(0));
}

#[test]
fn a_full_follower_leaves_the_set_stops_copying_follows_the_start_and_comes_back() {
    with_three(&[], async |it| {
        let [leader, full, _] = it.roles();
        it.write(12).await;
        it.commit().await;
        it.idle(5).await;
        leave_free(it, full, VERY_LITTLE_BYTES);
        it.idle(3).await;
        assert!(!it.state().in_sync.contains(&full));
        let held = |it: &Fixture| segments::log(&it.cluster, full, it.ledger.id).len();
        let (before, start) = (held(it), it.ledger.end() - 1);
        it.write(5).await;
        it.commit().await;
        it.idle(5).await;
        assert_eq!(held(it), before);
        it.ledger.delete_records(&mut it.caller, start).await.unwrap();
        it.idle(10).await;
        assert!(held(it) < before && it.state().leader == leader);
        make_room(it);
    });
}

#[test]
fn a_full_leader_hands_over_once_to_the_follower_that_has_room() {
    for free in [LITTLE_BYTES, 0] {
        with_three(&[], async move |it| {
            let ([leader, full, heir], epoch) = (it.roles(), it.state().leader_epoch);
            leave_free(it, full, LITTLE_BYTES);
            it.idle(3).await;
            leave_free(it, leader, free);
            it.cluster.until("it has handed over", || it.state().leader == heir).await;
            it.idle(15).await;
            // Only a replica in sync is given its partitions back.
            assert_eq!(it.state().in_sync[..], [heir]);
            assert_eq!((it.state().leader, it.state().leader_epoch.0), (heir, epoch.0 + 1));
            it.broker(full).disk.foreign_bytes.set(0);
            it.write(3).await;
            make_room(it);
        });
    }
}

#[test]
fn where_all_disks_are_full_the_leader_stays_and_serves_deletions_and_commits() {
    with_three(&[], async |it| {
        let [leader, ..] = it.roles();
        it.commit().await;
        it.roles().into_iter().for_each(|id| leave_free(it, id, LITTLE_BYTES));
        // Brokers notice at different times, so the lead may go away once, and come back.
        it.idle(15).await;
        let state = it.state();
        assert_eq!((state.leader, state.in_sync.len()), (leader, 3));
        assert_eq!(it.write_to(state.leader).await, Err(Failure::Refused(KafkaStorageError)));
        it.ledger.delete_records(&mut it.caller, 1).await.unwrap();
        it.commit().await;
        it.idle(30).await;
        assert_eq!(it.state(), state);
        make_room(it);
    });
}

#[test]
fn a_failed_directory_moves_only_its_own_partitions() {
    with_seeds(async |world| {
        let cluster = Cluster::new(&world, 3, &[]);
        cluster.brokers.iter().for_each(|broker| broker.set_directories(&[DATA, MORE_DATA]));
        cluster.start_all().await;
        cluster.until_whole().await;
        let mut caller = Caller::new(&cluster);
        let create = async |it: &mut Caller| it.create_topic("wide", (12, 3), &[]).await;
        let ledgers = Ledger::all(&cluster, &caller.insist("a creation", create).await.unwrap());
        let mut write_to_all = async || {
            for ledger in &ledgers {
                let mut producer = new_producer(&mut caller, ledger).await;
                producer.add(100);
                caller.insist("a write", async |it| producer.send(it).await).await.unwrap();
                ledger.audit(&mut caller).await;
            }
            world.sleep(Duration::from_secs(10)).await;
        };
        write_to_all().await;
        let (before, victim) = (cluster.image(), cluster.image().controller);
        cluster.broker(victim).fail_writes("/data/", usize::MAX);
        write_to_all().await;

        let mut kinds = BTreeSet::new();
        for ledger in &ledgers {
            let (then, now) = (before.partition(ledger.id).unwrap(), cluster.state(ledger.id));
            let has_failed = segments::files(&cluster, victim, ledger.id)[0].starts_with(DATA);
            kinds.insert(has_failed);
            match has_failed {
                true => assert!(now.leader != victim && !now.in_sync.contains(&victim)),
                false => assert_eq!(now, *then),
            }
        }
        assert_eq!(kinds.len(), 2);
    });
}
