//! Data directories that are not as this broker left them.

use std::fs;
use std::path::Path;

use corelog::ids::{BrokerId, TopicId};
use corelog::record::batches;
use corelog::storage::layout::{PARTITION_METADATA, partition_metadata};

use super::fixture::{Fixture, with_broker};
use crate::broker::{Broker, DATA, MORE_DATA};
use crate::client::LARGEST_TIMESTAMP;
use crate::machine::log::has_line_with;

const IDENTITY: &str = "/data/meta.properties";
const METADATA: &str = "/data/cluster.metadata";

async fn assert_refused(it: &Fixture, parts: &[&str]) {
    let refusal = it.refusal().await;
    assert!(parts.iter().all(|part| refusal.contains(part)), "{refusal}");
}

fn replace_text(it: &Fixture, path: &str, old: &str, new: &str) {
    let text = String::from_utf8(it.disk.read(path)).unwrap();
    assert!(text.contains(old), "{text}");
    it.disk.put(path, text.replace(old, new).as_bytes());
}

#[test]
fn partitions_that_the_metadata_does_not_know_are_set_aside() {
    with_broker(async |it| {
        it.append(0, 100).await.unwrap();
        it.stop().await;
        // A topic that is unknown, a partition too many, and another topic of a known name.
        let strays = ["stray-0", "events-2", "events-1"];
        let other_topic = TopicId::generate(|| it.world.random());
        for name in strays {
            let directory = Path::new(DATA).join(name);
            it.disk.put(directory.join(PARTITION_METADATA), &partition_metadata(other_topic));
            it.disk.put(directory.join("00000000000000000000.log"), name.as_bytes());
        }
        it.disk.put("/data/lost+found/file", b"not ours");
        it.start().await;
        it.assert_all_work().await;
        it.broker.cut_power();

        let kept = it.disk.find("/data/set-aside", "log");
        for name in strays {
            let file = kept.iter().find(|file| file.parent().unwrap().ends_with(name)).unwrap();
            assert_eq!(it.disk.read(file), name.as_bytes());
            assert!(has_line_with(&["WARN", name, "set-aside"]));
        }
        assert_eq!(it.disk.read("/data/lost+found/file"), b"not ours");
    });
}

#[test]
fn a_journal_with_records_of_an_unknown_topic_is_set_aside() {
    with_broker(async |it| {
        let before = it.disk.read(METADATA);
        let topic = it.client().await.create_topic("forgotten", 1, &[]).await.unwrap();
        it.client().await.produce(&topic, 0, &it.next_batch(0, 100)).await.unwrap();
        it.fill(1).await;
        it.broker.cut_power();
        it.disk.put(METADATA, &before);
        it.start().await;
        assert!(!it.disk.find("/data/set-aside", "journal").is_empty());
        it.assert_all_work().await;
    });
}

#[test]
fn another_clusters_directory_is_refused() {
    with_broker(async |it| {
        it.stop().await;
        let other = Broker::new(&it.world);
        other.start().await.unwrap();
        other.stop().await.unwrap();
        it.broker.set_directories(&[DATA, MORE_DATA]);
        it.disk.put("/more/meta.properties", &other.disk.read(IDENTITY));
        assert_refused(it, &["/more/meta.properties", "belongs to cluster"]).await;
        it.disk.put("/more/cluster.metadata", &other.disk.read(METADATA));
        assert_refused(it, &["/more/cluster.metadata", "/data holds a broker's metadata"]).await;
    });
}

#[test]
fn another_brokers_directory_is_refused() {
    with_broker(async |it| {
        it.fill(1).await;
        it.stop().await;
        it.broker.config.borrow_mut().broker_id = Some(BrokerId(7));
        assert_refused(it, &[IDENTITY, "belongs to broker 1, not 7"]).await;
        it.broker.config.borrow_mut().broker_id = None;
        it.start().await;
        it.assert_all_work().await;
    });
}

#[test]
fn a_newer_format_and_kafkas_own_are_refused() {
    with_broker(async |it| {
        it.stop().await;
        replace_text(it, IDENTITY, "format.version=2", "format.version=3");
        assert_refused(it, &[IDENTITY, "format 3", "newer release"]).await;
        replace_text(it, IDENTITY, "corelog.format.version=3", "version=1");
        assert_refused(it, &[IDENTITY, "Apache Kafka"]).await;
    });
}

#[test]
fn a_directory_can_be_added_but_not_go_missing() {
    with_broker(async |it| {
        it.stop().await;
        it.broker.set_directories(&[MORE_DATA, DATA]);
        it.start().await;
        it.fill(3).await;
        it.stop().await;
        assert!(!it.disk.find(MORE_DATA, "log").is_empty());

        for others in [&[DATA][..], &[DATA, "/empty"]] {
            it.broker.set_directories(others);
            assert_refused(it, &[IDENTITY, "also had a directory"]).await;
        }
        it.broker.set_directories(&[MORE_DATA]);
        assert_refused(it, &["cluster.metadata", "missing"]).await;
        it.broker.set_directories(&[DATA, MORE_DATA]);
        it.start().await;
        it.assert_all_work().await;
    });
}

#[test]
fn a_copy_of_a_directory_is_refused() {
    with_broker(async |it| {
        it.stop().await;
        it.disk.put("/more/meta.properties", &it.disk.read(IDENTITY));
        it.broker.set_directories(&[DATA, MORE_DATA]);
        assert_refused(it, &["a copy of this one"]).await;
    });
}

#[test]
fn corrupt_or_missing_metadata_stops_the_start_and_removes_nothing() {
    with_broker(async |it| {
        it.fill(3).await;
        it.stop().await;
        let whole = it.disk.read(METADATA);
        replace_text(it, METADATA, "events", "evens");
        let at = str::from_utf8(&whole).unwrap().lines().position(|it| it.contains("events"));
        assert_refused(it, &[METADATA, &format!("line {} is corrupt", at.unwrap() + 1)]).await;
        it.disk.delete(METADATA);
        assert_refused(it, &[METADATA, "missing"]).await;
        it.disk.put(METADATA, &whole);
        it.start().await;
        it.assert_all_work().await;
    });
}

#[test]
fn segments_that_kafka_wrote_are_served_whole() {
    with_broker(async |it| {
        it.stop().await;
        let kafkas = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/kafka-files/orders-0");
        for file in fs::read_dir(kafkas).unwrap().map(Result::unwrap) {
            it.disk.put(it.directory(0).join(file.file_name()), &fs::read(file.path()).unwrap());
        }
        let owner = partition_metadata(TopicId(it.topic.id));
        it.disk.put(it.directory(0).join(PARTITION_METADATA), &owner);
        it.logs[0] = it.segment_bytes(0);
        assert_eq!(it.end(0), 1004);
        it.start().await;

        let largest = batches(&it.logs[0]).map(|batch| batch.header().max_timestamp()).max();
        let found = it.client().await.find(&it.topic, 0, LARGEST_TIMESTAMP).await.unwrap();
        assert_eq!(Some(found.1), largest);
        it.assert_all_work().await;
        it.broker.cut_power();
        it.start().await;
        it.assert_all_work().await;
    });
}

#[test]
fn the_failure_of_the_metadatas_directory_leaves_the_other_serving_new_producers_too() {
    with_broker(async |it| {
        it.stop().await;
        it.broker.set_directories(&[DATA, MORE_DATA]);
        it.start().await;
        it.broker.fail_writes("/data/", usize::MAX);
        assert!(it.append(0, 100).await.is_err());
        assert!(it.client().await.create_topic("other", 1, &[]).await.is_err());
        it.client().await.new_producer_id().await.unwrap();
        it.idle().await;
        it.assert_works(1).await;
    });
}
