//! Damage to a batch's base offset or leader epoch, which its CRC does not cover.

use corelog::ids::{BrokerId, LeaderEpoch, Offset};
use corelog::record::{self, Batch, batches};

use super::fixture::{Fixture, with_three};
use crate::cluster::segments;
use crate::machine::log::has_line_with;

const BYPASS_BYTES: usize = 700;

/// Gives the batch at the front of `bytes` the next epoch.
fn raise_epoch(bytes: &mut [u8]) {
    let header = Batch::parse(bytes).unwrap().header();
    let (base, epoch) = (header.base_offset(), header.leader_epoch());
    record::stamp(bytes, base, LeaderEpoch(epoch.0 + 1));
}

#[test]
fn a_follower_stores_no_epoch_that_was_damaged_on_its_way() {
    with_three(&[], async |fixture| {
        let ([leader, follower, _], world) = (fixture.roles(), fixture.world.clone());
        world.network.garble(&fixture.broker(follower).host, |bytes| {
            let is_batch = |at: &usize| {
                Batch::parse(&bytes[*at..]).is_ok_and(|batch| batch.verify_checksum().is_ok())
            };
            (0..bytes.len()).find(is_batch).map(|at| raise_epoch(&mut bytes[at..])).is_some()
        });
        while world.network.is_garbling() {
            fixture.write(1).await;
        }
        assert_eq!(fixture.status(follower).epochs, fixture.status(leader).epochs);
    });
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Journal,
    Bypass,
}

/// Returns the base offset of a batch that has taken this way to the follower's disk.
async fn write_by(way: Way, fixture: &mut Fixture, follower: BrokerId) -> Offset {
    loop {
        let base = fixture.status(follower).end;
        // A batch of tombstones stays small.
        fixture.producer.add(if way == Way::Bypass { 2 * BYPASS_BYTES } else { 1 });
        fixture.producer.send(&mut fixture.caller).await.unwrap();
        let log = segments::log(&fixture.cluster, follower, fixture.ledger.id);
        if batches(&log).any(|it| it.header().base_offset() == base) == (way == Way::Bypass) {
            return base;
        }
    }
}

/// Writes two batches after a checkpoint. On one follower, the first gets the epoch of an
/// election that follows, and a power cut then leaves it to recovery.
fn recover_a_raised_epoch_in(ways: [Way; 2]) {
    with_three(&[], async move |fixture| {
        let [leader, victim, _] = fixture.roles();
        let broker = fixture.broker(victim);
        broker.stop().await.unwrap();
        broker.limits.borrow_mut().store.bypass_bytes = BYPASS_BYTES;
        fixture.start(victim).await;
        fixture.cluster.until_whole().await;
        fixture.idle(10).await;

        let epoch = fixture.state().leader_epoch;
        let first = write_by(ways[0], fixture, victim).await;
        write_by(ways[1], fixture, victim).await;
        broker.freeze();
        fixture.broker(leader).kill();
        fixture.cluster.until("another leads", || fixture.state().leader_epoch > epoch).await;
        fixture.cluster.brokers.iter().for_each(|broker| broker.cut_power());
        broker.thaw();

        fixture.cluster.referee.suspect.set(Some(victim));
        for file in segments::files(&fixture.cluster, victim, fixture.ledger.id) {
            broker.disk.edit(file, |bytes| {
                let earlier = batches(bytes).take_while(|it| it.header().base_offset() < first);
                let at: usize = earlier.map(|it| it.bytes().len()).sum();
                if Batch::parse(&bytes[at..]).is_ok_and(|it| it.header().base_offset() == first) {
                    raise_epoch(&mut bytes[at..]);
                }
            });
        }
        fixture.start(victim).await;
        assert!(has_line_with(&["ERROR", "events-0", "The partition is offline here"]));
    });
}

#[test]
fn recovery_finds_a_raised_epoch_by_the_next_batch_in_the_segment() {
    recover_a_raised_epoch_in([Way::Bypass, Way::Bypass]);
}

#[test]
fn recovery_finds_a_raised_epoch_by_the_next_batch_in_the_journal() {
    recover_a_raised_epoch_in([Way::Bypass, Way::Journal]);
}

#[test]
fn recovery_finds_a_raised_epoch_by_the_same_batch_in_the_journal() {
    recover_a_raised_epoch_in([Way::Journal, Way::Bypass]);
}
