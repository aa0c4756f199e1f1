//! Compaction beside what else needs the disk, and beside retention.

use std::time::Duration;

use corelog::record::{BatchBuilder, Codec};
use corelog::storage::layout::DRAFT;
use kafka_protocol::messages::create_topics_request::CreatableTopicConfig;

use super::fixture::{Fixture, with_broker};
use crate::client::{EARLIEST, TopicKey, create_request};
use crate::machine::log::has_line_with;

async fn create(it: &Fixture, policy: &'static str, retention_ms: usize) -> TopicKey {
    let settings = [("max.compaction.lag.ms", 2000), ("retention.ms", retention_ms)];
    let mut request = create_request("table", 1, &settings);
    let setting = CreatableTopicConfig::default().with_name("cleanup.policy".into());
    request.topics[0].configs.push(setting.with_value(Some(policy.into())));
    it.client().await.create(&request).await.unwrap()
}

async fn put(it: &Fixture, topic: &TopicKey, key: u8, value_bytes: usize) {
    let mut batch = BatchBuilder::new(Codec::None);
    batch.push(it.world.wall_clock_ms(), Some(&[key]), Some(&vec![key; value_bytes]), &[]);
    it.client().await.produce(topic, 0, &batch.finish()).await.unwrap();
}

#[test]
fn compaction_waits_while_the_disk_is_nearly_full() {
    with_broker(async |it| {
        let topic = create(it, "compact", 1).await;
        it.disk.capacity_bytes.set(Some(100 << 30));
        it.disk.leave_free(2 << 30);
        for key in [0, 0, 1, 2, 3] {
            put(it, &topic, key, 500_000).await;
        }
        let first_offset = async || {
            let records = it.client().await.fetch(&topic, 0, 0, 1).await.unwrap().records.unwrap();
            i64::from_be_bytes(records[..8].try_into().unwrap())
        };
        it.idle().await;
        assert!(has_line_with(&["WARN", "cannot compact", "kept for appends"]));
        assert_eq!(first_offset().await, 0);
        assert!(it.disk.find("/", DRAFT).is_empty());

        it.disk.foreign_bytes.set(0);
        it.idle().await;
        assert_eq!(first_offset().await, 1);
    });
}

#[test]
fn an_old_key_expires_although_its_segment_could_be_merged_with_new_ones() {
    with_broker(async |it| {
        let topic = create(it, "compact,delete", 60_000).await;
        put(it, &topic, 0, 10).await;
        for _ in 0..80 {
            put(it, &topic, 1, 10).await;
            it.world.sleep(Duration::from_secs(1)).await;
        }
        assert!(it.client().await.find(&topic, 0, EARLIEST).await.unwrap().0 > 0);
    });
}
