//! Files that have been changed or lost, and writes that fail.

use std::path::PathBuf;

use corelog::record::batches;
use corelog::runtime::BLOCK_BYTES;
use corelog::storage::layout::{OFFSET_INDEX, PARTITION_METADATA, TIME_INDEX};
use kafka_protocol::ResponseError::{CorruptMessage, KafkaStorageError};

use super::fixture::{
    FIRST_TIMESTAMP, Fixture, LARGE_BYTES, LARGE_SEGMENT_BYTES, RECORDS_A_BATCH, SMALL_BYTES,
    TOPIC, with_broker, with_segments_of,
};
use crate::broker::DATA;
use crate::client::Failure::{self, Refused};
use crate::machine::log::has_line_with;

const OFFLINE: Failure = Refused(KafkaStorageError);

/// Checks that partition 0 is offline with its segments as they are, and that the other runs.
async fn assert_offline_and_untouched(it: &mut Fixture) {
    let before = it.segment_bytes(0);
    for _ in 0..2 {
        it.start().await;
        assert_eq!(it.read(0).await, (vec![], Err(OFFLINE)));
        assert_eq!(it.append(0, SMALL_BYTES).await, Err(OFFLINE));
        it.assert_works(1).await;
        it.stop().await;
        assert!(it.segment_bytes(0) == before);
    }
    assert!(has_line_with(&["ERROR", "/data/events-0/", ".log", "offline"]));
}

/// Gives partition 0 `count` commits that only its journal holds, one a block, and returns that file.
pub async fn commit_to_journal_and_cut_power(it: &mut Fixture, count: usize) -> PathBuf {
    it.idle().await;
    for _ in 0..count {
        it.append(0, SMALL_BYTES).await.unwrap();
    }
    it.broker.cut_power();
    assert!(it.segments(0).is_empty());
    let mut journals = it.disk.find(DATA, "journal").into_iter();
    journals.find(|file| it.disk.read(file).iter().take(100).any(|&byte| byte != 0)).unwrap()
}

/// Gives both partitions batches that a checkpoint knows, and some that only the journal holds.
pub async fn fill_past_checkpoint_and_cut_power(it: &mut Fixture) {
    it.fill(20).await;
    it.idle().await;
    it.fill(3).await;
    it.broker.cut_power();
}

/// Damages partition 0's first batch, of which only the journal knows, along with the second.
pub async fn damage_bypass_write(it: &mut Fixture) {
    it.idle().await;
    it.append(0, LARGE_BYTES).await.unwrap();
    it.append(0, SMALL_BYTES).await.unwrap();
    it.broker.cut_power();
    it.disk.flip_byte(&it.segments(0)[0], 5000);
}

pub fn remove_checkpoints(it: &Fixture) {
    it.disk.find(DATA, "checkpoint").iter().for_each(|file| it.disk.delete(file));
}

#[test]
fn a_batch_whose_offset_is_corrupt_is_not_served() {
    for number in 0..5 {
        with_broker(async move |it| {
            it.fill(20).await;
            it.stop().await;
            let position = number * it.batch_bytes();
            // The base offset's last byte, which no checksum covers.
            it.disk.edit(&it.segments(0)[0], |bytes| bytes[position + 7] += 1);
            it.start().await;
            let intact = it.logs[0][..position].to_vec();
            assert_eq!(it.read(0).await, (intact, Err(Refused(CorruptMessage))));
        });
    }
}

#[test]
fn a_corrupt_batch_is_neither_served_nor_cut() {
    with_broker(async |it| {
        it.fill(20).await;
        it.stop().await;
        let file = it.segments(0).remove(0);
        let batch_bytes = it.batch_bytes();
        it.disk.flip_byte(&file, 3 * batch_bytes + 100);
        let before = it.segment_bytes(0);
        it.start().await;

        let intact = it.logs[0][..3 * batch_bytes].to_vec();
        assert_eq!(it.read(0).await, (intact, Err(Refused(CorruptMessage))));
        assert!(has_line_with(&["ERROR", file.to_str().unwrap(), "offset 6"]));
        let after = it.client().await.fetch(&it.topic, 0, 4 * RECORDS_A_BATCH, 1).await.unwrap();
        assert_eq!(after.records.unwrap(), it.logs[0][4 * batch_bytes..][..batch_bytes]);
        it.assert_works(1).await;
        it.stop().await;
        assert!(it.segment_bytes(0) == before);
    });
}

#[test]
fn corruption_before_a_flush_that_only_the_journal_knows_is_not_cut() {
    with_segments_of(1 << 30, async |it| {
        damage_bypass_write(it).await;
        assert_offline_and_untouched(it).await;

        let saved = it.disk.find(it.directory(0), "unapplied");
        assert_eq!(it.disk.read(&saved[0]), batches(&it.logs[0]).last().unwrap().bytes());
    });
}

#[test]
fn a_partition_with_a_shortened_segment_is_offline_until_that_is_restored() {
    with_broker(async |it| {
        it.fill(20).await;
        it.stop().await;
        let file = it.world.pick(&it.segments(0));
        let whole = it.disk.read(&file);
        it.disk.put(&file, &whole[..whole.len() - 1]);
        assert_offline_and_untouched(it).await;

        it.disk.put(&file, &whole);
        it.start().await;
        it.assert_all_work().await;
    });
}

#[test]
fn a_lost_partition_directory_is_not_taken_for_an_empty_log() {
    with_broker(async |it| {
        it.fill(3).await;
        it.stop().await;
        it.disk.delete(it.directory(0));
        assert_offline_and_untouched(it).await;
    });
}

#[test]
fn an_offline_partition_can_be_deleted_with_its_topic() {
    with_broker(async |it| {
        it.fill(20).await;
        it.stop().await;
        it.disk.delete(&it.segments(0)[1]);
        assert_offline_and_untouched(it).await;

        it.start().await;
        it.client().await.delete_topic(&it.topic).await.unwrap();
        it.topic = it.client().await.create_topic(TOPIC, 2, &[]).await.unwrap();
        it.logs = Default::default();
        it.assert_all_work().await;
    });
}

#[test]
fn a_damaged_label_is_written_anew() {
    with_broker(async |it| {
        it.fill(3).await;
        it.stop().await;
        let file = it.directory(0).join(PARTITION_METADATA);
        let whole = it.disk.read(&file);
        // In the word before the id, in the id, everywhere, gone, and unreadable.
        for harm in 0..5 {
            match harm {
                0 => it.disk.flip_byte(&file, 13),
                1 => it.disk.edit(&file, |it| it[30] = if it[30] == b'a' { b'b' } else { b'a' }),
                2 => it.disk.put(&file, &vec![0; whole.len()]),
                3 => it.disk.delete(&file),
                _ => drop(it.disk.wear.bad_block.replace(Some((file.clone(), 0)))),
            }
            it.start().await;
            it.assert_all_work().await;
            it.stop().await;
            assert_eq!(it.disk.read(&file), whole);
        }
        assert!(has_line_with(&["WARN", file.to_str().unwrap()]) && !has_line_with(&["set-aside"]));
    });
}

#[test]
fn files_without_a_label_that_no_checkpoint_knows_are_not_adopted() {
    with_broker(async |it| {
        it.append(1, SMALL_BYTES).await.unwrap();
        it.stop().await;
        it.disk.put(it.directory(0).join("00000000000000000000.log"), &it.logs[1]);
        it.start().await;
        it.assert_all_work().await;
        assert!(has_line_with(&["WARN", "events-0", "set-aside"]));
    });
}

#[test]
fn a_torn_tail_is_cut() {
    with_broker(async |it| {
        it.fill(10).await;
        it.stop().await;
        let torn = it.next_batch(0, SMALL_BYTES).slice(..700);
        it.disk.edit(it.segments(0).last().unwrap(), |bytes| bytes.extend(torn));
        it.start().await;
        assert!(it.segment_bytes(0) == it.logs[0]);
        it.assert_all_work().await;
    });
}

#[test]
fn a_torn_last_commit_in_the_journal_is_dropped() {
    with_broker(async |it| {
        let journal = commit_to_journal_and_cut_power(it, 3).await;
        it.disk.flip_byte(journal, 2 * BLOCK_BYTES + 600);
        let kept_bytes = it.logs[0].len() / 3 * 2;
        it.logs[0].truncate(kept_bytes);
        it.start().await;
        it.assert_all_work().await;
    });
}

#[test]
fn a_corrupt_commit_before_an_intact_one_stops_the_start_and_changes_nothing() {
    with_broker(async |it| {
        let journal = commit_to_journal_and_cut_power(it, 3).await;
        for position in [600, BLOCK_BYTES + 600] {
            it.disk.flip_byte(&journal, position);
            let refusal = it.refusal().await;
            assert!(refusal.contains(journal.to_str().unwrap()), "{refusal}");
            assert!(refusal.contains("the journal is corrupt"), "{refusal}");
            it.disk.flip_byte(&journal, position);
        }
        it.start().await;
        it.assert_all_work().await;
    });
}

#[test]
fn without_its_checkpoints_a_corrupt_journal_stops_only_its_partitions() {
    with_broker(async |it| {
        let journal = commit_to_journal_and_cut_power(it, 3).await;
        it.disk.flip_byte(journal, BLOCK_BYTES + 600);
        assert!(it.refusal().await.contains("corelog repair"));
        remove_checkpoints(it);
        assert_offline_and_untouched(it).await;
    });
}

#[test]
fn a_corrupt_checkpoint_stops_the_start_and_a_missing_one_is_rebuilt() {
    with_broker(async |it| {
        fill_past_checkpoint_and_cut_power(it).await;
        let checkpoint = it.world.pick(&it.disk.find(DATA, "checkpoint"));
        it.disk.flip_byte(&checkpoint, 20);
        let refusal = it.refusal().await;
        assert!(refusal.contains(checkpoint.to_str().unwrap()), "{refusal}");
        assert!(refusal.contains("corelog repair"), "{refusal}");

        it.disk.delete(checkpoint);
        it.start().await;
        it.assert_all_work().await;
    });
}

#[test]
fn without_a_checkpoint_a_gap_is_reported_where_nothing_compacts() {
    with_broker(async |it| {
        it.fill(20).await;
        it.stop().await;
        remove_checkpoints(it);
        it.disk.put(&it.segments(0)[1], &[]);
        it.start().await;
        it.assert_works(1).await;
        assert!(has_line_with(&["WARN", "events-0", "offsets below 32 are missing"]));
        assert!(!has_line_with(&["events-1", "are missing"]));
    });
}

#[test]
fn without_a_checkpoint_a_damaged_end_is_not_cut() {
    with_broker(async |it| {
        it.fill(10).await;
        it.stop().await;
        remove_checkpoints(it);
        it.disk.flip_byte(it.segments(0).last().unwrap(), 100);
        assert_offline_and_untouched(it).await;
    });
}

#[test]
fn lost_or_damaged_indexes_are_rebuilt() {
    with_broker(async |it| {
        it.fill(35).await;
        it.stop().await;
        let files = [OFFSET_INDEX, TIME_INDEX].map(|kind| it.disk.find(it.directory(0), kind));
        let files = files.concat();
        let contents =
            |it: &Fixture| files.iter().map(|file| it.disk.read(file)).collect::<Vec<_>>();
        let original = contents(it);
        assert_eq!(files.len(), 2 * it.segments(0).len());
        for (file, bytes) in files.iter().zip(&original) {
            match it.world.between(0..=3) {
                0 => it.disk.delete(file),
                1 => it.disk.flip_byte(file, it.world.between(0..=bytes.len() - 1)),
                2 => it.disk.put(file, &bytes[..bytes.len() / 2]),
                _ => it.disk.put(file, &vec![0; bytes.len()]),
            }
        }
        it.start().await;

        let mut client = it.client().await;
        for offset in (0..it.end(0)).rev() {
            let timestamp = FIRST_TIMESTAMP + offset;
            assert_eq!(client.find(&it.topic, 0, timestamp).await, Ok((offset, timestamp)));
            let records = client.fetch(&it.topic, 0, offset, 1).await.unwrap().records.unwrap();
            let holder = batches(&it.logs[0]).nth((offset / RECORDS_A_BATCH) as usize).unwrap();
            assert_eq!(records, holder.bytes());
        }
        it.stop().await;
        assert_eq!(contents(it), original);
    });
}

#[test]
fn a_failed_write_is_an_error_for_the_producer_and_loses_nothing_acknowledged() {
    for (path_part, bytes) in [(".journal", SMALL_BYTES), (".log", LARGE_BYTES)] {
        with_segments_of(LARGE_SEGMENT_BYTES, async move |it| {
            it.fill(5).await;
            it.idle().await;
            it.append(0, SMALL_BYTES).await.unwrap();
            it.broker.fail_writes(path_part, 1);
            assert_eq!(it.append(0, bytes).await, Err(OFFLINE));
            assert!(has_line_with(&["ERROR", path_part, "restart"]));

            // The disk works again, but nothing is retried.
            it.idle().await;
            assert_eq!(it.append(0, SMALL_BYTES).await, Err(OFFLINE));
            assert!(it.read(0).await == (it.logs[0].clone(), Ok(())));
            it.assert_works(1).await;
            it.broker.stop().await.unwrap_err();
            it.broker.cut_power();
            it.start().await;
            it.assert_all_work().await;
        });
    }
}

#[test]
fn a_failed_write_of_the_metadata_refuses_changes_and_leaves_the_logs_running() {
    with_broker(async |it| {
        it.broker.fail_writes("cluster.metadata", 1);
        assert_eq!(it.client().await.create_topic("other", 1, &[]).await, Err(OFFLINE));
        assert_eq!(it.client().await.delete_topic(&it.topic).await, Err(OFFLINE));
        it.assert_all_work().await;
        it.broker.cut_power();
        it.start().await;
        assert_eq!(it.client().await.topics().await.unwrap(), std::slice::from_ref(&it.topic));
        it.assert_all_work().await;
    });
}

#[test]
fn a_new_topic_does_not_inherit_the_files_of_one_whose_deletion_failed() {
    with_broker(async |it| {
        it.fill(20).await;
        it.idle().await;
        it.broker.fail_writes("events-0", 1);
        let mut client = it.client().await;
        client.delete_topic(&it.topic).await.unwrap();
        // Moves the name's first partition to the shard whose store has not failed.
        client.create_topic("other", 1, &[]).await.unwrap();
        it.topic = client.create_topic(TOPIC, 1, &[]).await.unwrap();
        it.logs = Default::default();
        it.append(0, SMALL_BYTES).await.unwrap();
        it.idle().await;
        it.broker.kill();
        it.start().await;
        it.assert_works(0).await;
    });
}
