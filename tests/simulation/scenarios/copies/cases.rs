//! Situations that the random scenario meets rarely, or cannot judge.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use corelog::ids::{LeaderEpoch, Offset, ProducerId};
use corelog::record::{self, BatchBuilder, Codec};
use corelog::storage::{
    AppendError, CompactionConfig, CopyError, LogConfig, Origin, Outline, Reading, SequenceError,
    StoreLimits,
};

use super::history::table;
use super::replica::{LogCopy, Replica, draw_limits};
use crate::broker::DATA;
use crate::machine::{log, simulate};

const CONFIG: LogConfig = LogConfig {
    segment_bytes: 1 << 20,
    segment_ms: 5000,
    index_interval_bytes: 200,
    retention_ms: None,
    retention_bytes: None,
    compaction: Some(CompactionConfig {
        tombstone_retention_ms: 1000,
        min_lag_ms: 0,
        max_lag_ms: i64::MAX,
        min_dirty_ratio: 0.0,
    }),
};

/// Runs `test` on a leader and a follower, with a few seeds.
fn with_pair(test: impl AsyncFn(&Rc<LogCopy>, &Replica) + Copy + 'static) {
    for seed in 0..4 {
        simulate(seed, async move |world| {
            let (leader, follower) = (Replica::new(&world, CONFIG), Replica::new(&world, CONFIG));
            leader.start().await;
            follower.start().await;
            leader.copy(0).leads.set(true);
            test(&leader.copy(0), &follower).await;
        });
    }
}

fn batch(mut builder: BatchBuilder, keys: &[u8], value: Option<&[u8]>) -> Bytes {
    keys.iter().for_each(|&key| builder.push(1000, Some(&[key]), value, &[]));
    builder.finish()
}

fn append(to: &LogCopy, mut batch: Bytes) -> Result<Offset, AppendError> {
    let now_ms = to.machine.world.wall_clock_ms();
    to.store.append(&to.log, &mut batch, LeaderEpoch(1), now_ms).map(|appended| appended.base)
}

fn put(to: &LogCopy, keys: &[u8], value: Option<&[u8]>) {
    append(to, batch(BatchBuilder::new(Codec::None), keys, value)).unwrap();
}

fn stamped(base: i64, epoch: i32) -> Bytes {
    let mut bytes = batch(BatchBuilder::new(Codec::None), &[1], Some(b"value")).to_vec();
    record::stamp(&mut bytes, Offset(base), LeaderEpoch(epoch));
    bytes.into()
}

/// Commits the log, and waits until it has rolled and its tombstones have gone.
async fn purge(leader: &LogCopy) {
    leader.flush().await;
    leader.watermark.set(leader.log.end_offset());
    leader.until("a purge", || leader.log.purged_below() == leader.log.end_offset()).await;
}

async fn after_power_cut(replica: &Replica) -> Rc<LogCopy> {
    replica.cut_power();
    replica.start().await;
    replica.copy(0)
}

#[test]
fn a_copy_has_the_leaders_bytes_segments_and_times() {
    with_pair(async |leader, follower| {
        let follower = follower.copy(0);
        for key in 0..12 {
            put(leader, &[key], Some(&vec![key; 1 << (key + 6)]));
            leader.machine.world.sleep(Duration::from_secs(2)).await;
        }
        assert!(!follower.store.needs_alignment(&follower.log, Offset(0), &leader.log.outline()));
        follower.catch_up(leader).await;
        assert_eq!(follower.contents().await, leader.contents().await);
        assert_eq!(follower.log.outline(), leader.log.outline());
        assert!(leader.log.origin(Offset(11)).0.base > Offset(0));
        for offset in (0..12).map(Offset) {
            assert_eq!(follower.log.origin(offset), leader.log.origin(offset));
        }
    });
}

#[test]
fn a_copy_that_is_corrupt_or_out_of_place_is_refused_whole() {
    with_pair(async |_, follower| {
        let it = follower.copy(0);
        let copy = |parts: &[Bytes]| {
            it.store.append_copy(&it.log, parts.concat().into(), Origin::default())
        };
        copy(&[stamped(0, 2)]).unwrap();
        let mut flipped = stamped(2, 2).to_vec();
        *flipped.last_mut().unwrap() ^= 1;
        for second in [flipped.into(), stamped(2, 2).slice(..65), stamped(1, 2), stamped(2, 1)] {
            assert_eq!(copy(&[stamped(1, 2), second]), Err(CopyError::Corrupt));
        }
        assert_eq!(copy(&[stamped(1, 2), stamped(3, 2)]), Err(CopyError::NeedsAlignment));
        assert_eq!(it.log.end_offset(), Offset(1));
    });
}

#[test]
fn retries_of_cut_batches_are_appended_in_order_and_those_of_kept_ones_are_duplicates() {
    with_pair(async |_, replica| {
        let send = |to: &LogCopy, producer, sequence| {
            let builder =
                BatchBuilder::new(Codec::None).with_producer(ProducerId(producer), 0, sequence);
            match append(to, batch(builder, &[1], Some(b"value"))) {
                Err(AppendError::Sequence(SequenceError::OutOfOrder { expected, .. })) => {
                    Err(expected)
                }
                outcome => Ok(outcome.unwrap().0),
            }
        };
        let it = replica.copy(0);
        it.log.excuse_producers(ProducerId(4), ProducerId(4));
        // Producer 1 loses two batches, producer 2 all five that it has in flight, producer 3 its all.
        for (producer, sequences) in [(2, 0..4), (1, 0..3), (1, 3..5), (2, 4..9), (3, 7..9)] {
            sequences.for_each(|sequence| _ = send(&it, producer, sequence).unwrap());
        }
        it.align(Offset(7), it.log.outline()).await;
        let it = after_power_cut(replica).await;
        assert_eq!([send(&it, 1, 1), send(&it, 1, 2)], [Ok(5), Ok(6)]);
        assert_eq!([send(&it, 1, 4), send(&it, 2, 5), send(&it, 3, 8)], [Err(3), Err(4), Err(7)]);
        assert_eq!([send(&it, 1, 3), send(&it, 2, 4), send(&it, 3, 7)], [Ok(7), Ok(8), Ok(9)]);
    });
}

/// Whether the log takes a batch of `producer` that begins at `sequence`.
fn takes(to: &LogCopy, producer: i64, sequence: i32) -> bool {
    let builder = BatchBuilder::new(Codec::None).with_producer(ProducerId(producer), 0, sequence);
    append(to, batch(builder, &[1], Some(b"value"))).is_ok()
}

#[test]
fn a_copy_that_begins_past_a_producers_batches_lets_it_go_on_but_no_newer_one() {
    with_pair(async |leader, follower| {
        assert!(takes(leader, 5, 0) && !takes(leader, 4, 1));
        put(leader, &[2], Some(b"value"));
        leader.flush().await;
        leader.watermark.set(Offset(2));
        leader.store.delete_records(&leader.log, Offset(1)).await.unwrap();
        follower.copy(0).catch_up(leader).await;
        let it = after_power_cut(follower).await;
        assert!(takes(&it, 5, 1) && !takes(&it, 6, 1));
    });
}

#[test]
fn a_copy_of_a_compacted_log_lets_an_expired_producer_go_on_but_no_newer_one() {
    with_pair(async |leader, follower| {
        assert!(takes(leader, 5, 0));
        leader.machine.world.sleep(Duration::from_secs(4000)).await;
        put(leader, &[1], None);
        purge(leader).await;
        let it = follower.copy(0);
        it.catch_up(leader).await;
        for log in [leader, &it] {
            assert!(takes(log, 5, 7) && !takes(log, 6, 1));
        }
    });
}

#[test]
fn a_follower_that_missed_a_tombstone_loses_the_key() {
    with_pair(async |leader, follower| {
        let follower = follower.copy(0);
        put(leader, &[1, 2], Some(b"value"));
        follower.catch_up(leader).await;
        put(leader, &[1], None);
        purge(leader).await;
        follower.catch_up(leader).await;
        assert_eq!(table(&follower.contents().await, Offset(0)), [(vec![2], Offset(1))].into());
        assert_eq!(follower.log.purged_below(), Offset(3));
    });
}

#[test]
fn a_copy_from_scratch_goes_on_after_a_crash() {
    with_pair(async |leader, replica| {
        (0..10).for_each(|key| put(leader, &[key], Some(b"value")));
        put(leader, &[0, 2, 4], None);
        purge(leader).await;
        let follower = replica.copy(0);
        follower.align_with(leader).await;
        assert!(follower.copy_from(leader, 1).await && follower.copy_from(leader, 1).await);
        follower.flush().await;

        let follower = after_power_cut(replica).await;
        assert_eq!(follower.log.end_offset(), Offset(4));
        assert!(!follower.store.needs_alignment(&follower.log, Offset(4), &leader.log.outline()));
        follower.catch_up(leader).await;
        assert_eq!(follower.contents().await, leader.contents().await);
    });
}

#[test]
fn a_copy_can_start_within_a_batch() {
    with_pair(async |leader, replica| {
        put(leader, &[1, 2, 3, 4], Some(b"value"));
        leader.flush().await;
        leader.run(async |it| it.store.delete_records(&it.log, Offset(2)).await).await.unwrap();
        replica.copy(0).catch_up(leader).await;
        let follower = after_power_cut(replica).await;
        assert_eq!(follower.log.outline(), leader.log.outline());
        assert_eq!(follower.contents().await, leader.contents().await);
    });
}

#[test]
fn a_gap_wider_than_an_index_reaches_is_copied_and_recovered() {
    with_pair(async |_, replica| {
        let (it, far) = (replica.copy(0), Offset(1 << 40));
        let epochs = vec![(LeaderEpoch(1), Offset(0)), (LeaderEpoch(2), Offset(9))];
        let leader =
            Outline { end: far + far.0 + 1, epochs, gaps_below: far + far.0, ..Outline::default() };
        it.align(Offset(0), leader.clone()).await;
        let batches = [stamped(far.0, 2), stamped(2 * far.0, 2)];
        it.store.append_copy(&it.log, batches.concat().into(), Origin::default()).unwrap();
        it.flush().await;
        let it = after_power_cut(replica).await;
        assert_eq!((it.log.outline(), it.contents().await), (leader, batches.to_vec()));
    });
}

#[test]
fn a_lost_write_is_not_taken_for_a_gap() {
    // Gaps may reach beyond the write, or just to its end.
    [2, 1].map(Offset).into_iter().for_each(lose_a_write);
}

fn lose_a_write(gaps_below: Offset) {
    with_pair(async move |leader, replica| {
        put(leader, &[1], Some(&vec![0; 200 << 10]));
        put(leader, &[2], Some(b"value"));
        // No checkpoint is to cover the write.
        let limits = StoreLimits { unwritten_bytes: 4 << 20, ..draw_limits(&replica.world) };
        replica.limits.set(Some(limits));
        let it = after_power_cut(replica).await;
        it.align(Offset(0), Outline { gaps_below, ..leader.log.outline() }).await;
        for _ in 0..2 {
            assert!(it.copy_from(leader, 1).await);
            it.flush().await;
        }
        replica.kill();
        replica.disk.flip_byte(&replica.disk.find(DATA, "log")[0], 1000);
        replica.start().await;
        assert!(replica.copy(0).log.is_damaged());
        assert!(log::has_line_with(&["was flushed up to offset"]));
    });
}

#[test]
fn without_a_checkpoint_only_the_latest_generation_replays() {
    with_pair(async |_, replica| {
        let it = replica.copy(0);
        (0..5).for_each(|key| put(&it, &[key], Some(b"old")));
        it.flush().await;
        it.align(Offset(1), it.log.outline()).await;
        put(&it, &[9], Some(b"new"));
        it.flush().await;
        let expected = it.contents().await;
        replica.kill();
        replica.disk.delete(&replica.disk.find(DATA, "checkpoint")[0]);
        replica.start().await;
        assert_eq!(replica.copy(0).contents().await, expected);
    });
}

#[test]
fn a_checkpoint_records_the_watermark() {
    with_pair(async |_, replica| {
        let it = replica.copy(0);
        (0..5).for_each(|key| put(&it, &[key], Some(b"value")));
        replica.world.sleep(Duration::from_secs(60)).await;
        it.watermark.set(Offset(3));
        it.store.watermark_moved();
        replica.world.sleep(Duration::from_secs(60)).await;
        after_power_cut(replica).await;
        assert_eq!(after_power_cut(replica).await.log.stored_watermark(), Offset(3));
    });
}

#[test]
fn written_tails_stay_in_memory_only_for_a_follower_that_lags() {
    with_pair(async |_, replica| {
        let it = replica.copy(0);
        let is_in_memory = |offset| {
            let mut reading = Reading::for_follower(Offset(offset), Offset(offset + 1), 1);
            it.store.read_memory(&it.log, &mut reading);
            reading.is_done()
        };
        let write_out = async || replica.world.sleep(Duration::from_secs(4)).await;
        put(&it, &[1], Some(b"value"));
        assert!(is_in_memory(0));
        write_out().await;
        assert!(!is_in_memory(0));

        it.read(Reading::for_follower(Offset(0), Offset(1), 1)).await.unwrap();
        put(&it, &[2], Some(b"value"));
        write_out().await;
        assert!(is_in_memory(1));
    });
}
