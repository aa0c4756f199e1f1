//! A cluster makes up for damage to its replicas, without an operator.

use std::path::PathBuf;

use corelog::ids::BrokerId;
use corelog::record::batches;
use corelog::runtime::BLOCK_BYTES;
use corelog::storage::layout::{LOG, PARTITION_METADATA};

use super::fixture::{Fixture, Settings, new_producer, with_three};
use crate::broker::DATA;
use crate::cluster::segments;
use crate::machine::Step;
use crate::machine::log::{count_lines_with, has_line_with};
use crate::scenarios::salvage::run_repair;

const COMPACTED: Settings = &[
    ("cleanup.policy", "compact"),
    ("min.cleanable.dirty.ratio", "0.01"),
    ("delete.retention.ms", "1000"),
];
const SET_ASIDE: &str = "/data/set-aside";

fn files(fixture: &Fixture, broker: BrokerId) -> Vec<PathBuf> {
    let mut files = segments::files(&fixture.cluster, broker, fixture.ledger.id);
    files.retain(|file| !file.starts_with(SET_ASIDE));
    files
}

/// Flips a byte of the batch that has this place in a replica's files, counted from their end.
fn damage(fixture: &Fixture, broker: BrokerId, from_end: usize) {
    let disk = &fixture.broker(broker).disk;
    let mut places = Vec::new();
    for file in files(fixture, broker) {
        let mut position = 0;
        for batch in batches(&disk.read(&file)) {
            places.push((file.clone(), position + 30));
            position += batch.bytes().len();
        }
    }
    let (file, position) = &places[places.len() - 1 - from_end];
    disk.flip_byte(file, *position);
}

async fn until_repairs(fixture: &Fixture, count: usize) {
    let repairs = || count_lines_with(&["repaired from another replica"]);
    fixture.cluster.until("the damage is repaired", || repairs() >= count).await;
}

async fn until_refilled(fixture: &Fixture, broker: BrokerId) {
    fixture.cluster.until_whole().await;
    let disk = &fixture.broker(broker).disk;
    fixture.cluster.until("nothing is set aside", || disk.find(SET_ASIDE, LOG).is_empty()).await;
}

#[test]
fn replicas_that_are_all_damaged_in_different_places_mend_each_other_without_an_election() {
    with_three(&[], async |fixture| {
        fixture.write(15).await;
        fixture.idle(5).await;
        let (before, [leader, second, third]) = (fixture.state(), fixture.roles());
        for (broker, from_end) in [(leader, 0), (leader, 9), (second, 10), (third, 8), (third, 1)] {
            damage(fixture, broker, from_end);
        }
        // A client's fetch finds the leader's damage, and the scrub the others'.
        fixture.audit().await;
        fixture.write(3).await;
        until_repairs(fixture, 5).await;
        assert_eq!(fixture.state(), before);
    });
}

#[test]
fn a_segment_that_vanishes_from_a_running_follower_is_borrowed_whole() {
    with_three(&[], async |fixture| {
        fixture.write(15).await;
        let [_, follower, _] = fixture.roles();
        fixture.broker(follower).stop().await.unwrap();
        fixture.start(follower).await;
        fixture.broker(follower).disk.delete(&files(fixture, follower)[1]);
        until_repairs(fixture, 1).await;
    });
}

#[test]
fn a_damaged_label_costs_a_replica_nothing() {
    with_three(&[], async |fixture| {
        fixture.write(5).await;
        let [_, victim, _] = fixture.roles();
        let broker = fixture.broker(victim);
        broker.stop().await.unwrap();
        let label = files(fixture, victim)[0].with_file_name(PARTITION_METADATA);
        broker.disk.flip_bit(&fixture.world, &label, 11..usize::MAX).unwrap();
        fixture.start(victim).await;
        fixture.cluster.until_whole().await;
        assert!(has_line_with(&["wrote it anew"]) && !has_line_with(&["set-aside"]));
    });
}

#[test]
fn a_compacted_log_is_mended() {
    with_three(COMPACTED, async |fixture| {
        fixture.write(40).await;
        fixture.idle(10).await;
        let [leader, follower, _] = fixture.roles();
        damage(fixture, leader, 7);
        damage(fixture, follower, 5);
        until_repairs(fixture, 2).await;
        fixture.write(20).await;
        fixture.idle(10).await;
    });
}

#[test]
fn a_replica_whose_lenders_have_dropped_its_tombstones_is_refilled() {
    with_three(COMPACTED, async |fixture| {
        let [_, victim, _] = fixture.roles();
        // It does not compact, so it keeps the values that the others' tombstones have deleted.
        fixture.broker(victim).stop().await.unwrap();
        fixture.broker(victim).limits.borrow_mut().store.compaction_interval *= 1_000_000;
        fixture.start(victim).await;
        fixture.cluster.until_whole().await;
        fixture.write(60).await;
        fixture.idle(10).await;
        damage(fixture, victim, 55);
        fixture.cluster.until("it gives up", || has_line_with(&["is being refilled"])).await;
        until_refilled(fixture, victim).await;
    });
}

#[test]
fn groups_are_loaded_once_their_log_is_mended() {
    with_three(&[], async |fixture| {
        fixture.commit().await;
        fixture.cluster.until_whole().await;
        fixture.cluster.stop_all().await;
        let image = fixture.cluster.image();
        let offsets = image.topic("__consumer_offsets").unwrap();
        // Whoever leads first, only the last replica has the commit.
        for (id, state) in offsets.partition_ids().zip(&offsets.partitions) {
            for &broker in &state.replicas[..2] {
                let files = segments::files(&fixture.cluster, broker, id);
                files.iter().for_each(|file| fixture.broker(broker).disk.flip_byte(file, 30));
            }
        }
        fixture.cluster.start_all().await;
        fixture.cluster.until_whole().await;
        let leads = || {
            let image = fixture.cluster.image();
            let states = &image.topic("__consumer_offsets").unwrap().partitions;
            states.iter().all(|state| state.leader == state.replicas[0])
        };
        fixture.cluster.until("the preferred replicas lead", leads).await;
        fixture.check_commit().await;
        until_repairs(fixture, 2).await;
    });
}

#[test]
fn a_leader_hands_over_if_a_follower_needs_what_only_it_had() {
    with_three(&[], async |fixture| {
        fixture.idle(3).await;
        let (before, [leader, second, third]) = (fixture.state(), fixture.roles());
        let committed = fixture.status(leader).flushed;
        // The power of both followers fails before they have the batch.
        [second, third].into_iter().for_each(|id| fixture.broker(id).freeze());
        fixture.producer.add(100);
        let (cluster, id) = (fixture.cluster.clone(), fixture.ledger.id);
        let is_written = || {
            let log = segments::log(&cluster, leader, id);
            batches(&log).any(|batch| batch.header().base_offset() == committed)
        };
        let send = async { _ = fixture.producer.send_to(&mut fixture.caller, leader).await };
        futures_lite::future::or(send, cluster.until("it is in its segment", is_written)).await;
        damage(fixture, leader, 0);
        for id in [second, third] {
            fixture.broker(id).cut_power();
            fixture.broker(id).thaw();
        }
        fixture.cluster.start_all().await;
        let has_yielded = || fixture.state().leader_epoch > before.leader_epoch;
        fixture.cluster.until("another leads", has_yielded).await;
        assert!(has_line_with(&["ERROR", "is corrupt"]));
        fixture.write(1).await;
    });
}

#[test]
fn a_deposed_leader_mends_what_is_to_stay_before_it_cuts_the_rest() {
    with_three(&[], async |fixture| {
        let [deposed, ..] = fixture.roles();
        fixture.cluster.isolate(deposed);
        let mut stranded = new_producer(&mut fixture.caller, &fixture.ledger).await;
        stranded.add(100);
        assert!(stranded.send_to(&mut fixture.caller, deposed).await.is_err());
        fixture.write(3).await;
        fixture.idle(3).await;
        let log = segments::log(&fixture.cluster, deposed, fixture.ledger.id);
        let committed = fixture.status(deposed).watermark;
        let to_be_cut = batches(&log).filter(|it| it.header().base_offset() >= committed).count();
        assert!(to_be_cut > 0);
        damage(fixture, deposed, to_be_cut);
        fixture.cluster.heal();
        until_repairs(fixture, 1).await;
    });
}

#[test]
fn a_log_with_a_missing_file_is_refilled_through_any_crash() {
    with_three(&[], async |fixture| {
        fixture.write(15).await;
        let [victim, ..] = fixture.roles();
        let broker = fixture.broker(victim);
        broker.stop().await.unwrap();
        broker.disk.delete(&files(fixture, victim)[1]);
        let mut steps = 1;
        loop {
            let heal = async {
                broker.start().await.unwrap();
                until_refilled(fixture, victim).await;
            };
            if broker.for_steps(&Step::ALL, steps, heal).await.is_some() {
                break;
            }
            broker.cut_power();
            steps += fixture.world.between(1..=12);
        }
        assert!(has_line_with(&["events-0", &format!("\"offline\":[{victim}]")]));
    });
}

#[test]
fn a_damaged_log_stays_as_it_is_while_no_other_replica_leads() {
    with_three(&[], async |fixture| {
        fixture.write(15).await;
        let [victim, second, third] = fixture.roles();
        fixture.idle(3).await;
        fixture.cluster.brokers.iter().for_each(|broker| broker.kill());
        fixture.broker(victim).disk.delete(&files(fixture, victim)[1]);
        let before = files(fixture, victim);
        assert!(run_repair(&fixture.broker(victim)).await.contains("left as it is"));
        fixture.start(victim).await;
        fixture.idle(30).await;
        // It may have taken a dead broker for the leader, and then has them in `set-aside/`.
        let disk = &fixture.broker(victim).disk;
        assert_eq!(files(fixture, victim).len() + disk.find(SET_ASIDE, LOG).len(), before.len());
        assert!(!fixture.state().in_sync.contains(&victim));

        fixture.start(second).await;
        fixture.start(third).await;
        until_refilled(fixture, victim).await;
    });
}

#[test]
fn a_corrupt_checkpoint_or_journal_costs_the_claims_and_does_not_stop_the_start() {
    for is_journal in [false, true] {
        with_three(&[], async move |fixture| {
            fixture.idle(5).await;
            fixture.write(3).await;
            let [_, victim, _] = fixture.roles();
            let broker = fixture.broker(victim);
            broker.cut_power();
            let disk = &broker.disk;
            for file in disk.find(DATA, if is_journal { "journal" } else { "checkpoint" }) {
                let bytes = disk.read(&file);
                let frames = bytes.chunks(BLOCK_BYTES).take_while(|it| it[..16] != [0; 16]).count();
                match is_journal {
                    true if frames < 2 => {}
                    true => disk.flip_byte(&file, (frames - 2) * BLOCK_BYTES + 20),
                    false => disk.flip_byte(&file, 10),
                }
            }
            // A start that is cut off before it registers must leave its doubts to the next.
            fixture.cluster.isolate(victim);
            let is_recovered = || broker.shards().is_some();
            drop(broker.launch());
            fixture.cluster.until("it has recovered", is_recovered).await;
            broker.cut_power();
            fixture.cluster.heal();
            fixture.start(victim).await;
            until_refilled(fixture, victim).await;
            assert!(has_line_with(&["ERROR", "is corrupt", "must catch up"]));
            assert!(has_line_with(&["events-0", &format!("\"offline\":[{victim}]")]));
        });
    }
}

#[test]
fn a_corrupt_checkpoint_stops_the_only_replica_with_a_claim_until_it_is_repaired() {
    with_three(&[("min.insync.replicas", "1")], async |fixture| {
        let [last, second, third] = fixture.roles();
        for id in [second, third] {
            fixture.lose(id).await;
            fixture.write(3).await;
        }
        let broker = fixture.broker(last);
        broker.cut_power();
        broker.disk.find(DATA, "checkpoint").iter().for_each(|it| broker.disk.flip_byte(it, 10));
        assert!(broker.start().await.unwrap_err().to_string().contains("corelog repair"));
        assert!(run_repair(&broker).await.contains("is repaired"));
    });
}
