//! Groups through power cuts, slow loads and failed writes.

use std::cell::Cell;
use std::time::Duration;

use futures_lite::FutureExt;
use futures_util::future::join_all;
use kafka_protocol::ResponseError::{
    CoordinatorLoadInProgress, CoordinatorNotAvailable, NotCoordinator,
};
use kafka_protocol::messages::{JoinGroupRequest, ListGroupsRequest};

use super::fixture::{Fixture, SEGMENT_BYTES, TOPIC, with_broker};
use crate::client::{Failure, TopicKey};
use crate::group_client::{commit_request, fetch_request, heartbeat_request, join_request};
use crate::machine::{Step, simulate};

const GROUPS: [&str; 5] = ["a", "b", "c", "d", "e"];
const NONE: i64 = -1;

async fn committed_once_loaded(it: &Fixture, group: &str, topic: &TopicKey) -> i64 {
    let mut client = it.client().await;
    loop {
        match client.committed(group, topic).await {
            Err(Failure::Refused(CoordinatorLoadInProgress)) => {
                it.world.sleep(Duration::from_millis(50)).await
            }
            outcome => return outcome.unwrap(),
        }
    }
}

async fn restart(it: &Fixture) {
    it.broker.cut_power();
    it.broker.set_shards(it.world.between(1..=4));
    it.start().await;
}

/// A group's offset as it was last acknowledged or read, and as the request under way would leave it.
struct Known {
    certain: Cell<i64>,
    attempted: Cell<i64>,
}

/// Commits and deletes for ever, while a second connection reads.
async fn work(it: &Fixture, group: &str, known: &Known) {
    let write = async {
        let mut client = it.client().await;
        loop {
            if known.certain.get() != NONE && it.world.one_in(5) {
                known.attempted.set(NONE);
                client.delete_group(group).await.unwrap();
            } else {
                known.attempted.set((it.world.random() >> 1) as i64);
                client.commit(group, &it.topic, known.attempted.get()).await.unwrap();
            }
            known.certain.set(known.attempted.get());
        }
    };
    let read = async {
        let mut client = it.client().await;
        loop {
            let attempted = known.attempted.get();
            let seen = client.committed(group, &it.topic).await.unwrap();
            if seen != NONE && seen == attempted && seen == known.attempted.get() {
                known.certain.set(seen);
            }
        }
    };
    write.or(read).await
}

#[test]
fn what_was_acknowledged_or_read_survives_power_cuts_and_other_shard_counts() {
    for seed in 0..8 {
        simulate(seed, async |world| {
            let it = &Fixture::new(world, SEGMENT_BYTES).await;
            let known = GROUPS.map(|_| Known { certain: NONE.into(), attempted: NONE.into() });
            for _ in 0..4 {
                let workers =
                    GROUPS.iter().zip(&known).map(|(group, known)| work(it, group, known));
                it.broker.for_steps(&Step::ALL, it.world.between(1..=60), join_all(workers)).await;
                restart(it).await;
                for (group, Known { certain, attempted }) in GROUPS.iter().zip(&known) {
                    let found = committed_once_loaded(it, group, &it.topic).await;
                    assert!([certain.get(), attempted.get()].contains(&found), "group {group}");
                    certain.set(found);
                    attempted.set(found);
                }
            }
        });
    }
}

#[test]
fn a_stable_group_goes_on_after_a_power_cut_without_a_rebalance() {
    with_broker(async |it| {
        let joined = it.client().await.form_group("a").await;
        restart(it).await;
        committed_once_loaded(it, "a", &it.topic).await;
        let beat = it.client().await.call(4, &heartbeat_request("a", &joined)).await.unwrap();
        assert_eq!(beat.error_code, 0);
    });
}

#[test]
fn a_new_topic_never_inherits_commits_wherever_the_old_ones_deletion_was_cut_off() {
    for seed in 0..32 {
        simulate(seed, async move |world| {
            let it = &Fixture::new(world, SEGMENT_BYTES).await;
            let mut client = it.client().await;
            client.commit("a", &it.topic, 7).await.unwrap();
            it.broker
                .for_steps(&Step::ALL, 1 + seed as usize % 8, client.delete_topic(&it.topic))
                .await;
            restart(it).await;
            let was_deleted = it.client().await.create_topic(TOPIC, 2, &[]).await.is_ok();
            restart(it).await;
            let found = committed_once_loaded(it, "a", &it.topic).await;
            assert_eq!(found, if was_deleted { NONE } else { 7 });
        });
    }
}

#[test]
fn a_slow_load_is_reported_and_never_passes_for_no_commit() {
    with_broker(async |it| {
        it.stop().await;
        // Each commit gets a segment of its own, which takes two reads.
        it.broker.config.borrow_mut().groups.offsets_topic_segment_bytes = 100;
        it.start().await;
        let mut client = it.client().await;
        for offset in 1..=100 {
            client.commit("a", &it.topic, offset).await.unwrap();
        }
        it.stop().await;
        it.start().await;

        let (mut client, loading) = (it.client().await, CoordinatorLoadInProgress.code());
        let old = client.call(1, &fetch_request("a", &it.topic)).await.unwrap();
        assert!(old.topics[0].partitions.iter().map(|entry| entry.error_code).eq([loading; 2]));
        assert_eq!(
            client.call(2, &fetch_request("a", &it.topic)).await.unwrap().error_code,
            loading
        );
        assert_eq!(
            client.call(4, &ListGroupsRequest::default()).await.unwrap().error_code,
            loading
        );
        assert_eq!(committed_once_loaded(it, "a", &it.topic).await, 100);
    });
}

#[test]
fn a_failed_append_discards_the_coordinator_with_all_that_waits() {
    with_broker(async |it| {
        let (mut client, mut waiting) = (it.client().await, it.client().await);
        let joined = client.form_group("a").await;
        waiting.send(3, &join_request("a")).await;
        while client.call(4, &heartbeat_request("a", &joined)).await.unwrap().error_code == 0 {}

        it.broker.fail_writes("", usize::MAX);
        let commit = commit_request("a", &it.topic, 7)
            .with_member_id(joined.member_id)
            .with_generation_id_or_member_epoch(joined.generation_id);
        let refused = client.call(8, &commit).await.unwrap();
        assert_eq!(refused.topics[0].partitions[0].error_code, NotCoordinator.code());
        assert_eq!(
            waiting.receive::<JoinGroupRequest>(3).await.unwrap().error_code,
            NotCoordinator.code()
        );
        assert_eq!(
            client.committed("a", &it.topic).await,
            Err(Failure::Refused(CoordinatorNotAvailable))
        );
    });
}
