//! A single node whose disk fills up, by its own doing or by another program's.

use std::time::Duration;

use futures_util::future::{join, join_all};
use kafka_protocol::ResponseError::KafkaStorageError;
use kafka_protocol::messages::ProduceRequest;

use super::fixture::{Fixture, LARGE_BYTES, SMALL_BYTES, with_segments_of};
use crate::client::{Failure, Outcome, produce_request};
use crate::machine::log::{count_lines_with, has_line_with};

const CAPACITY_BYTES: u64 = 12 << 20;
const SEGMENT_BYTES: usize = 1 << 20;
const REFUSED: Outcome<()> = Err(Failure::Refused(KafkaStorageError));

async fn shrink_disk(it: &Fixture) {
    it.disk.capacity_bytes.set(Some(CAPACITY_BYTES));
    it.world.sleep(Duration::from_secs(3)).await;
}

async fn fill_up(it: &mut Fixture) {
    shrink_disk(it).await;
    while !has_line_with(&["nearly full"]) {
        if let refusal @ Err(_) = it.append(0, LARGE_BYTES).await {
            assert_eq!(refusal, REFUSED);
            it.world.sleep(Duration::from_secs(1)).await;
        }
    }
    it.idle().await;
}

#[test]
fn a_nearly_full_disk_refuses_only_records_and_resumes_by_itself() {
    with_segments_of(SEGMENT_BYTES, async |it| {
        fill_up(it).await;
        assert!(it.logs[0].len() as u64 > CAPACITY_BYTES / 2);
        assert_eq!(it.append(1, SMALL_BYTES).await, REFUSED);
        let request = produce_request([(&it.topic, 0, &it.next_batch(0, SMALL_BYTES))]);
        let response = it.client().await.call(9, &request).await.unwrap();
        let message = response.responses[0].partition_responses[0].error_message.clone();
        assert!(message.unwrap().contains("disk is full"));
        assert!(it.read(0).await == (it.logs[0].clone(), Ok(())));
        it.client().await.commit("group", &it.topic, 7).await.unwrap();

        it.client().await.delete_records(&it.topic, 0, it.end(0)).await.unwrap();
        it.idle().await;
        it.assert_works(1).await;
        assert_eq!(count_lines_with(&["WARN"]), 1);
        assert_eq!(count_lines_with(&["takes records again"]), 1);
    });
}

#[test]
fn retention_makes_room_on_a_nearly_full_disk() {
    with_segments_of(SEGMENT_BYTES, async |it| {
        let settings = [("retention.ms", 200_000)];
        let brief = it.client().await.create_topic("brief", 1, &settings).await.unwrap();
        // Otherwise space would be set aside, and giving that back would make room.
        shrink_disk(it).await;
        let batch = it.next_batch(0, 4 * LARGE_BYTES);
        for _ in 0..2 {
            it.client().await.produce(&brief, 0, &batch).await.unwrap();
        }
        it.idle().await;
        it.disk.leave_free(CAPACITY_BYTES / 4 - 100_000);
        it.idle().await;
        assert_eq!(it.append(0, SMALL_BYTES).await, REFUSED);
        it.world.sleep(Duration::from_secs(300)).await;
        assert!(
            it.disk.find("/data/brief-0", "log").iter().all(|log| it.disk.read(log).is_empty())
        );
        it.assert_all_work().await;
    });
}

#[test]
fn a_broker_starts_on_a_disk_that_it_has_filled_and_can_delete_a_topic() {
    with_segments_of(SEGMENT_BYTES, async |it| {
        fill_up(it).await;
        it.broker.cut_power();
        it.start().await;
        it.client().await.delete_topic(&it.topic).await.unwrap();
        it.idle().await;
        it.topic = it.client().await.create_topic("events", 2, &[]).await.unwrap();
        it.logs = Default::default();
        it.assert_all_work().await;
    });
}

#[test]
fn fast_writers_do_not_outrun_the_measurements() {
    with_segments_of(SEGMENT_BYTES, async |it| {
        it.stop().await;
        it.broker.limits.borrow_mut().request_bytes = 1 << 30;
        it.start().await;
        shrink_disk(it).await;
        // No measurement ends while they write.
        it.disk.delay.set(Duration::from_secs(1));
        let (it, batch) = (&*it, it.next_batch(0, LARGE_BYTES));
        let flood = async |index| {
            let (mut client, request) =
                (it.client().await, produce_request([(&it.topic, index, &batch)]));
            for _ in 0..50 {
                client.send(9, &request).await;
            }
            it.world.sleep(Duration::from_secs(1)).await;
            it.disk.delay.set(Duration::ZERO);
            for _ in 0..50 {
                client.receive::<ProduceRequest>(9).await.unwrap();
            }
        };
        let flooded = it.world.within(Duration::from_secs(120), join_all([0, 1].map(flood))).await;
        it.idle().await;
        assert!(flooded.is_some() && !has_line_with(&["Writes wait"]));
        assert!((CAPACITY_BYTES / 2..CAPACITY_BYTES * 7 / 8).contains(&it.disk.used_bytes()));
    });
}

#[test]
fn a_write_that_meets_the_disks_end_waits_unacknowledged_and_then_goes_on() {
    // To an old segment, to a new directory, and to a journal that cannot even be overwritten.
    for (index, bytes, free) in [(0, LARGE_BYTES, 50_000), (1, LARGE_BYTES, 0), (0, SMALL_BYTES, 0)]
    {
        with_segments_of(SEGMENT_BYTES, async move |it| {
            it.append(0, SMALL_BYTES).await.unwrap();
            it.idle().await;
            it.disk.copies_on_write.set(bytes == SMALL_BYTES);
            it.disk.delay.set(Duration::from_millis(10));
            let (disk, world) = (it.disk.clone(), it.world.clone());
            let (shards, end) = (it.broker.shards().unwrap(), it.end(index));
            let intruder = async {
                let is_appended =
                    || shards.iter().flat_map(|it| it.replicas()).any(|it| it.end > it.flushed);
                let began = world.now();
                while !is_appended() {
                    assert!(world.now() - began < Duration::from_secs(1), "nothing is appended");
                    world.sleep(Duration::from_millis(1)).await;
                }
                disk.capacity_bytes.set(Some(CAPACITY_BYTES));
                disk.leave_free(free);
                world.sleep(Duration::from_secs(20)).await;
                assert!(is_appended() && has_line_with(&["Writes wait"]));
                disk.foreign_bytes.set(0);
            };
            join(it.append(index, bytes), intruder).await.0.unwrap();
            assert!(it.end(index) > end);
            it.world.sleep(Duration::from_secs(1)).await;
            it.assert_all_work().await;
            it.broker.cut_power();
            it.start().await;
            it.assert_all_work().await;
            assert!(!has_line_with(&["ERROR"]));
        });
    }
}

#[test]
fn a_checkpoint_and_the_metadata_go_on_once_there_is_room() {
    with_segments_of(SEGMENT_BYTES, async |it| {
        it.fill(3).await;
        it.disk.capacity_bytes.set(Some(CAPACITY_BYTES));
        it.disk.leave_free(0);
        it.idle().await;
        assert_eq!(it.append(0, SMALL_BYTES).await, REFUSED);
        assert_eq!(it.client().await.create_topic("refused", 200, &[]).await.map(drop), REFUSED);
        it.disk.foreign_bytes.set(0);
        it.idle().await;
        let created = it.client().await.create_topic("created", 1, &[]).await.unwrap();
        it.assert_all_work().await;
        it.broker.cut_power();
        it.start().await;
        assert_eq!(it.client().await.topics().await.unwrap(), [created, it.topic.clone()]);
        it.assert_all_work().await;
    });
}

#[test]
fn a_start_without_any_room_says_what_to_do_and_loses_nothing() {
    with_segments_of(SEGMENT_BYTES, async |it| {
        it.fill(3).await;
        it.disk.capacity_bytes.set(Some(CAPACITY_BYTES));
        it.disk.leave_free(0);
        it.idle().await;
        it.broker.stop().await.unwrap_err();
        assert!(it.refusal().await.contains("Free some space"));
        it.disk.foreign_bytes.set(0);
        it.start().await;
        it.assert_all_work().await;
    });
}

#[test]
fn a_write_that_meets_a_quota_waits_until_that_is_raised() {
    with_segments_of(SEGMENT_BYTES, async |it| {
        it.fill(3).await;
        it.idle().await;
        let (disk, world) = (it.disk.clone(), it.world.clone());
        disk.has_quota.set(true);
        disk.capacity_bytes.set(Some(disk.used_bytes() + 50_000));
        let (batch, mut other) = (it.next_batch(0, SMALL_BYTES), it.client().await);
        let (topic, shards) = (it.topic.clone(), it.broker.shards().unwrap());
        let operator = async {
            world.sleep(Duration::from_secs(20)).await;
            assert!(has_line_with(&["quota", "Writes wait"]) && !has_line_with(&["nearly full"]));
            assert!(shards.iter().flat_map(|it| it.replicas()).any(|it| it.end > it.flushed));
            assert_eq!(other.produce(&topic, 0, &batch).await.map(drop), REFUSED);
            assert!(other.fetch(&topic, 0, 0, 1 << 20).await.is_ok());
            disk.capacity_bytes.set(None);
        };
        join(it.append(0, LARGE_BYTES), operator).await.0.unwrap();
        it.world.sleep(Duration::from_secs(1)).await;
        it.assert_all_work().await;
        it.broker.cut_power();
        it.start().await;
        it.assert_all_work().await;
        assert!(!has_line_with(&["ERROR"]));
    });
}
