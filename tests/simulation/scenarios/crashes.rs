//! Chains of crashes that chance alone seldom brings about. What a killed process had not flushed
//! looks sound to the next start, and a power cut can still take it.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use corelog::record::batches;
use corelog::storage::layout::LOG;
use futures_util::future::join_all;

use super::fixture::{Fixture, LARGE_BYTES, LARGE_SEGMENT_BYTES, SMALL_BYTES, with_segments_of};
use crate::broker::{DATA, MORE_DATA};
use crate::machine::{Step, simulate};

const SEEDS_A_STEP: usize = 4;
const SEEDS_A_CHAIN: u64 = 100;

/// `attempt` gives up after a number of steps, or returns `Some` if it needed fewer.
fn kill_at_each_step(attempt: impl AsyncFn(&mut Fixture, usize) -> Option<()> + Copy + 'static) {
    let finished = Rc::new(Cell::new(false));
    for seed in (0..).take_while(|_| !finished.get()) {
        let steps = 1 + seed as usize / SEEDS_A_STEP;
        let finished = finished.clone();
        simulate(seed, async move |world| {
            let it = &mut Fixture::new(world, LARGE_SEGMENT_BYTES).await;
            it.fill(2).await;
            it.idle().await;
            finished.set(attempt(it, steps).await.is_some());
            it.broker.kill();
            it.start().await;
            // Rolls the segment without writing to it again.
            it.append(0, LARGE_BYTES).await.unwrap();
            it.broker.cut_power();
            it.start().await;
            it.assert_all_work().await;
            it.stop().await;
            assert!([0, 1].map(|index| it.segment_bytes(index)) == it.logs);
        });
    }
}

#[test]
fn a_stop_can_be_killed_at_any_step() {
    kill_at_each_step(async |it, steps| it.broker.for_steps(&Step::ALL, steps, it.stop()).await);
}

#[test]
fn a_recovery_that_cuts_a_torn_tail_can_be_killed_at_any_step() {
    kill_at_each_step(async |it, steps| {
        it.append(1, SMALL_BYTES).await.unwrap();
        it.broker.cut_power();
        it.disk.flip_byte(&it.segments(0)[0], it.logs[0].len() + 20);
        it.broker.for_steps(&Step::ALL, steps, it.start()).await
    });
}

/// Ends `chain` with a power cut, after which the broker must start and know all of its data.
fn then_cut_power(
    chain: impl AsyncFn(&mut Fixture) + Copy + 'static,
    check: impl AsyncFn(&mut Fixture) + Copy + 'static,
) {
    for seed in 0..SEEDS_A_CHAIN {
        simulate(seed, async move |world| {
            let it = &mut Fixture::new(world, LARGE_SEGMENT_BYTES).await;
            chain(it).await;
            it.broker.cut_power();
            it.start().await;
            assert!(!it.disk.walk("/").iter().any(|path| path.ends_with("set-aside")));
            check(it).await;
        });
    }
}

/// Sends partition 0 a batch that skips the journal, and waits only for some steps of one kind.
async fn begin_large_append(it: &Fixture, kind: Step, most: usize) {
    let (mut client, batch) = (it.client().await, it.next_batch(0, LARGE_BYTES));
    let append = client.produce(&it.topic, 0, &batch);
    it.broker.for_steps(&[kind], it.world.between(1..=most), append).await;
}

async fn begin_start(it: &Fixture, kind: Step, most: usize) {
    it.broker.for_steps(&[kind], it.world.between(1..=most), it.start()).await;
}

/// Takes whatever partition 0 serves as acknowledged.
async fn adopt_what_is_served(it: &mut Fixture) {
    let (bytes, outcome) = it.read(0).await;
    assert!(outcome.is_ok() && bytes.starts_with(&it.logs[0]));
    it.logs[0] = bytes;
}

#[test]
fn no_segment_is_ever_found_without_its_topics_id() {
    let chain = async |it: &mut Fixture| {
        it.idle().await;
        begin_large_append(it, Step::Create, 3).await;
    };
    then_cut_power(chain, adopt_what_is_served);
}

#[test]
fn a_write_that_two_killed_brokers_left_unflushed_is_flushed_before_it_is_served() {
    let chain = async |it: &mut Fixture| {
        it.idle().await;
        begin_large_append(it, Step::Write, 2).await;
        it.broker.kill();
        begin_start(it, Step::Resize, 1).await;
        it.broker.kill();
        it.start().await;
        adopt_what_is_served(it).await;
    };
    then_cut_power(chain, Fixture::assert_all_work);
}

#[test]
fn a_run_that_is_being_removed_never_counts_again() {
    let chain = async |it: &mut Fixture| {
        it.stop().await;
        it.broker.set_shards(1);
        // Each journal file takes only two commits.
        let mut limits = *it.broker.limits.borrow();
        (limits.store.bypass_bytes, limits.store.journal_bytes) = (2000, 64 << 10);
        it.broker.limits.replace(limits);
        it.start().await;
        it.fill(3).await;
        it.broker.kill();
        begin_start(it, Step::Rename, 3).await;
        it.broker.kill();
        begin_start(it, Step::Remove, 6).await;
    };
    then_cut_power(chain, Fixture::assert_all_work);
}

#[test]
fn a_partition_that_is_being_deleted_never_comes_back_in_part() {
    let chain = async |it: &mut Fixture| {
        it.stop().await;
        it.broker.set_directories(&[DATA, MORE_DATA]);
        it.start().await;
        // Only the second directory gets files: no rewrite of the metadata flushes that one.
        for _ in 0..3 {
            it.append(1, LARGE_BYTES).await.unwrap();
        }
        it.idle().await;
        assert!(!it.disk.find(MORE_DATA, "log").is_empty());
        let mut client = it.client().await;
        it.broker.for_steps(&[Step::Rename], 1, client.delete_topic(&it.topic)).await;
        it.broker.kill();
        begin_start(it, Step::Remove, 8).await;
    };
    then_cut_power(chain, async |it| assert!(it.disk.find("/", "log").is_empty()));
}

#[test]
fn nothing_builds_on_a_write_that_has_failed_during_a_checkpoint() {
    let chain = async |it: &mut Fixture| {
        it.stop().await;
        it.broker.set_shards(1);
        it.start().await;
        it.fill(1).await;
        it.broker.fail_writes("events-0/partition.metadata", 1);
        // The checkpoint creates the first directory.
        it.disk.steps(&[Step::Create], 1).await;
        it.append(0, LARGE_BYTES).await.unwrap_err();
    };
    then_cut_power(chain, adopt_what_is_served);
}

#[test]
fn a_large_append_during_a_checkpoint_of_many_logs_is_not_durable_behind_a_hole() {
    const PARTITIONS: usize = 150;
    with_segments_of(1 << 30, async |it| {
        it.stop().await;
        it.broker.set_shards(1);
        it.start().await;
        let topic = it.client().await.create_topic("wide", PARTITIONS, &[]).await.unwrap();
        let [small, large] = [10 * SMALL_BYTES, LARGE_BYTES].map(|bytes| it.next_batch(0, bytes));
        let append = async |index, batch| {
            it.client().await.produce(&topic, index, batch).await.unwrap();
        };
        join_all((0..PARTITIONS).map(|index| append(index, &small))).await;
        // The checkpoint has written the first log, and will flush it after all the others.
        let first = format!("{DATA}/wide-0");
        let has_begun = || it.disk.walk(DATA).iter().any(|path| path.starts_with(&first));
        while !has_begun() || it.disk.find(&first, LOG).iter().all(|f| it.disk.read(f).is_empty()) {
            it.world.sleep(Duration::from_millis(20)).await;
        }
        append(0, &large).await;
        it.broker.cut_power();

        it.start().await;
        let fetched = it.client().await.fetch(&topic, 0, 0, 1 << 20).await.unwrap();
        assert_eq!(batches(&fetched.records.unwrap()).count(), 2);
    });
}
