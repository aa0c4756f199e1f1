//! Damage to a batch's base offset or leader epoch, which its CRC does not cover.

use corelog::ids::LeaderEpoch;
use corelog::record::{self, Batch};

use super::fixture::with_three;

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
