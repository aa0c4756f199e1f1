//! Damage that no checksum shows, and damage that no client reads.

use std::time::Duration;

use corelog::record::{BatchBuilder, Codec, batches};
use corelog::storage::layout::LOG;
use kafka_protocol::ResponseError::CorruptMessage;
use kafka_protocol::messages::create_topics_request::CreatableTopicConfig;

use super::fixture::with_broker;
use crate::client::Failure::Refused;
use crate::client::create_request;
use crate::machine::READ_ERROR;
use crate::machine::log::{count_lines_with, has_line_with};

/// The last bytes of a batch's base offset and of its leader epoch.
pub const BASE_OFFSET_BYTE: usize = 7;
pub const EPOCH_BYTE: usize = 15;
const LAST_OFFSET_DELTA_BYTE: usize = 26;

#[test]
fn a_batch_that_disowns_its_last_record_does_not_pass_for_a_gap() {
    with_broker(async |it| {
        it.fill(20).await;
        it.stop().await;
        // The last batch of the first segment holds offsets 14 and 15.
        let position = 7 * it.batch_bytes();
        it.disk.edit(&it.segments(0)[0], |bytes| bytes[position + LAST_OFFSET_DELTA_BYTE] ^= 1);
        it.start().await;
        let fetched = it.client().await.fetch(&it.topic, 0, 15, 1 << 20).await;
        assert_eq!(fetched.err(), Some(Refused(CorruptMessage)));
        assert!(has_line_with(&["ERROR", &format!("position {position}")]));
    });
}

#[test]
fn a_batch_whose_epoch_is_corrupt_is_not_served_and_is_reported_once() {
    with_broker(async |it| {
        it.fill(20).await;
        it.stop().await;
        let position = 3 * it.batch_bytes();
        let file = it.segments(0).remove(0);
        it.disk.edit(&file, |bytes| bytes[position + EPOCH_BYTE] ^= 1);
        it.start().await;
        for _ in 0..3 {
            let intact = it.logs[0][..position].to_vec();
            assert_eq!(it.read(0).await, (intact, Err(Refused(CorruptMessage))));
            it.idle().await;
        }
        let place = format!("position {position}");
        assert!(has_line_with(&[file.to_str().unwrap(), &place, "offset 6", "corelog repair"]));
        assert_eq!(count_lines_with(&["ERROR"]), 1);
    });
}

#[test]
fn a_batch_that_has_moved_within_a_gap_is_not_served() {
    // What is left are the batches at offsets 2, 3 and 7.
    for (moved, to) in [(0, 1), (0, 0), (1, 5), (2, 6), (2, 4)] {
        with_broker(async move |it| {
            let mut request = create_request("table", 1, &[("max.compaction.lag.ms", 2000)]);
            let policy = CreatableTopicConfig::default().with_name("cleanup.policy".into());
            request.topics[0].configs.push(policy.with_value(Some("compact".into())));
            let topic = it.client().await.create(&request).await.unwrap();
            for key in [0, 0, 0, 1, 2, 2, 2, 2] {
                let mut batch = BatchBuilder::new(Codec::None);
                batch.push(it.world.wall_clock_ms(), Some(&[key]), Some(b"value"), &[]);
                it.client().await.produce(&topic, 0, &batch.finish()).await.unwrap();
            }
            it.idle().await;
            it.stop().await;
            let file = it.disk.find("/data/table-0", LOG).remove(0);
            let whole = it.disk.read(&file);
            let bases = Vec::from_iter(batches(&whole).map(|it| it.header().base_offset().0));
            assert_eq!(bases, [2, 3, 7]);
            let position = moved * whole.len() / 3;
            it.disk.edit(&file, |bytes| bytes[position + BASE_OFFSET_BYTE] = to);
            it.start().await;

            let from = if moved == 0 { 0 } else { bases[moved - 1] + 1 };
            let fetched = it.client().await.fetch(&topic, 0, from, 1 << 20).await;
            assert_eq!(fetched.err(), Some(Refused(CorruptMessage)));
        });
    }
}

#[test]
fn the_scrub_finds_every_damaged_segment_at_its_rate_or_is_off() {
    // Each of the two shards rests for as long as 64 MiB take, and counts 64 KiB for a small read.
    for (rate, rest_s) in [(0, 1024), (128 << 10, 1024), (4 << 20, 32)] {
        with_broker(async move |it| {
            it.fill(30).await;
            it.stop().await;
            let files = it.segments(0);
            files.iter().for_each(|file| it.disk.flip_byte(file, 500));
            it.broker.config.borrow_mut().scrub_bytes_a_second = rate;
            it.start().await;
            let found = || count_lines_with(&["ERROR", "is corrupt"]);
            it.world.sleep(Duration::from_secs(rest_s - 1)).await;
            assert_eq!(found(), 0);
            it.world.sleep(Duration::from_secs(2)).await;
            assert!(rate > 128 << 10 || found() <= 1);
            it.world.sleep(Duration::from_secs(200)).await;
            assert_eq!(found(), if rate == 0 { 0 } else { files.len() });
        });
    }
}

#[test]
fn a_stretch_that_the_disk_cannot_read_counts_as_corrupt_for_as_long() {
    with_broker(async |it| {
        it.fill(20).await;
        it.stop().await;
        it.start().await;
        it.disk.wear.failing_reads.set(usize::MAX);
        for _ in 0..2 {
            assert_eq!(it.read(0).await, (vec![], Err(Refused(CorruptMessage))));
        }
        assert_eq!(count_lines_with(&["ERROR", "offset 0", READ_ERROR]), 1);
        // One failure is met by a smaller read.
        it.disk.wear.failing_reads.set(1);
        it.assert_all_work().await;
    });
}
