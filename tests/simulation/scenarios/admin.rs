//! Growing topics, changing settings and describing directories: in each version, and through
//! power cuts and failed writes.

use std::cell::Cell;
use std::rc::Rc;

use corelog::storage::layout::OFFSET_INDEX;
use kafka_protocol::ResponseError::{InvalidPartitions, KafkaStorageError};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_topic_partitions_request::TopicRequest;
use kafka_protocol::messages::{
    AlterConfigsRequest, CreatePartitionsRequest, DescribeConfigsRequest, DescribeLogDirsRequest,
    DescribeTopicPartitionsRequest, IncrementalAlterConfigsRequest, alter_configs_request,
    incremental_alter_configs_request,
};

use super::fixture::{Fixture, SEGMENT_BYTES, SMALL_BYTES, TOPIC, with_broker};
use crate::broker::{DATA, MORE_DATA};
use crate::client::Failure::Refused;
use crate::client::{Client, LATEST, Outcome, TopicKey, accepted};
use crate::machine::{Step, simulate};

/// A type and a name.
type Resource = (i8, &'static str);
const EVENTS: Resource = (2, TOPIC);
const THIS_BROKER: Resource = (4, "1");
const ALL_BROKERS: Resource = (4, "");

/// Sets a setting, or deletes it.
async fn edit(
    client: &mut Client,
    version: i16,
    (kind, resource): Resource,
    name: &'static str,
    value: Option<usize>,
) -> Outcome<()> {
    let setting = incremental_alter_configs_request::AlterableConfig::default()
        .with_name(name.into())
        .with_config_operation(value.is_none().into())
        .with_value(value.map(|value| value.to_string().into()));
    let resource = incremental_alter_configs_request::AlterConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(resource.into())
        .with_configs(vec![setting]);
    let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
    accepted(client.call(version, &request).await?.responses[0].error_code)
}

async fn setting(client: &mut Client, topic: &'static str, name: &'static str) -> usize {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(EVENTS.0)
        .with_resource_name(topic.into())
        .with_configuration_keys(Some(vec![name.into()]));
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    let result = client.call(4, &request).await.unwrap().results.remove(0);
    result.configs[0].value.as_ref().unwrap().parse().unwrap()
}

async fn grow(client: &mut Client, version: i16, topic: &TopicKey, count: usize) -> Outcome<()> {
    let wish = CreatePartitionsTopic::default().with_name(topic.name.clone());
    let topics = vec![wish.with_count(count as i32).with_assignments(None)];
    let request = CreatePartitionsRequest::default().with_topics(topics);
    accepted(client.call(version, &request).await?.results[0].error_code)
}

fn partitions_request(topic: &TopicKey) -> DescribeTopicPartitionsRequest {
    let topics = vec![TopicRequest::default().with_name(topic.name.clone())];
    DescribeTopicPartitionsRequest::default().with_topics(topics)
}

async fn partition_count(client: &mut Client, topic: &TopicKey) -> usize {
    client.call(0, &partitions_request(topic)).await.unwrap().topics[0].partitions.len()
}

pub async fn alter_configs(client: &mut Client, version: i16) {
    let topic = client.create_topic("altered", 1, &[("index.interval.bytes", 5)]).await.unwrap();
    let wish = alter_configs_request::AlterableConfig::default().with_name("segment.ms".into());
    let resource = alter_configs_request::AlterConfigsResource::default()
        .with_resource_type(EVENTS.0)
        .with_resource_name(topic.name.0.clone())
        .with_configs(vec![wish.with_value(Some("777".into()))]);
    let request = AlterConfigsRequest::default().with_resources(vec![resource]);
    let result = client.call(version, &request).await.unwrap().responses.remove(0);
    assert_eq!(
        (result.error_code, result.resource_type, &*result.resource_name),
        (0, 2, "altered")
    );
    assert_eq!(setting(client, "altered", "segment.ms").await, 777);
    assert_eq!(setting(client, "altered", "index.interval.bytes").await, 32768);
    client.delete_topic(&topic).await.unwrap();
}

pub async fn edit_configs(client: &mut Client, version: i16) {
    let value = 777 + version as usize;
    edit(client, version, EVENTS, "flush.ms", Some(value)).await.unwrap();
    assert_eq!(setting(client, TOPIC, "flush.ms").await, value);
    assert_eq!(setting(client, TOPIC, "segment.bytes").await, SEGMENT_BYTES);
}

pub async fn create_partitions(client: &mut Client, version: i16) {
    let topic = client.create_topic("growing", 1, &[]).await.unwrap();
    assert_eq!(grow(client, version, &topic, 3).await, Ok(()));
    assert_eq!(grow(client, version, &topic, 3).await, Err(Refused(InvalidPartitions)));
    assert_eq!(partition_count(client, &topic).await, 3);
    client.delete_topic(&topic).await.unwrap();
}

pub async fn describe_log_dirs(it: &Fixture, client: &mut Client, version: i16) {
    let request = DescribeLogDirsRequest::default().with_topics(None);
    let result = client.call(version, &request).await.unwrap().results.remove(0);
    assert_eq!((result.error_code, &*result.log_dir), (0, DATA));
    assert_eq!((1..result.total_bytes).contains(&result.usable_bytes), version >= 4);
    let topic = result.topics.iter().find(|topic| topic.name == it.topic.name).unwrap();
    let sizes = topic.partitions.iter().map(|it| (it.partition_index, it.partition_size as usize));
    assert_eq!(sizes.collect::<Vec<_>>(), [(0, it.logs[0].len()), (1, it.logs[1].len())]);
}

pub async fn describe_partitions(it: &Fixture, client: &mut Client, version: i16) {
    let request = partitions_request(&it.topic).with_response_partition_limit(1);
    let response = client.call(version, &request).await.unwrap();
    let (topic, cursor) = (&response.topics[0], response.next_cursor.unwrap());
    assert_eq!((topic.error_code, topic.topic_id, topic.partitions.len()), (0, it.topic.id, 1));
    assert_eq!((&cursor.topic_name, cursor.partition_index), (&it.topic.name, 1));
}

#[test]
fn a_power_cut_keeps_each_acknowledged_change_and_tears_none() {
    const SEEDS_A_STEP: usize = 4;
    const SIZES: [(Resource, &str, Option<usize>); 4] = [
        (EVENTS, "segment.bytes", Some(3000)),
        (ALL_BROKERS, "log.segment.bytes", Some(4000)),
        (EVENTS, "segment.bytes", None),
        (THIS_BROKER, "log.segment.bytes", Some(5000)),
    ];
    /// The partition count and segment size, before and after each change.
    const STATES: [(usize, usize); 6] =
        [(2, SEGMENT_BYTES), (5, SEGMENT_BYTES), (5, 3000), (5, 3000), (5, 4000), (5, 5000)];
    let finished = Rc::new(Cell::new(false));
    for seed in (0..).take_while(|_| !finished.get()) {
        let finished = finished.clone();
        simulate(seed, async move |world| {
            let it = &mut Fixture::new(world, SEGMENT_BYTES).await;
            it.fill(3).await;
            let (mut changes, mut appends, batch) = (0, 0, it.next_batch(0, SMALL_BYTES));
            let work = async {
                let client = &mut it.client().await;
                grow(client, 3, &it.topic, 5).await.unwrap();
                changes += 1;
                for (resource, name, value) in SIZES {
                    client.produce(&it.topic, 4, &batch).await.unwrap();
                    appends += 1;
                    edit(client, 1, resource, name, value).await.unwrap();
                    changes += 1;
                }
            };
            let steps = 1 + seed as usize / SEEDS_A_STEP;
            finished.set(it.broker.for_steps(&Step::ALL, steps, work).await.is_some());

            // The second start reads the file as the first has rewritten it.
            for _ in 0..2 {
                it.broker.cut_power();
                it.broker.set_shards(it.world.between(1..=3));
                it.start().await;
            }
            let client = &mut it.client().await;
            let count = partition_count(client, &it.topic).await;
            let state = (count, setting(client, TOPIC, "segment.bytes").await);
            assert!(STATES.iter().skip(changes).take(2).any(|it| *it == state), "{state:?}");
            if count == 5 {
                let kept = client.find(&it.topic, 4, LATEST).await.unwrap().0 / 2;
                assert!((appends..=appends + 1).contains(&kept), "{kept} of {appends} batches");
                assert_eq!(client.produce(&it.topic, 3, &batch).await, Ok(0));
            }
            it.assert_all_work().await;
        });
    }
}

#[test]
fn a_new_segment_size_rolls_the_logs_of_every_shard() {
    for (resource, name) in [(EVENTS, "segment.bytes"), (ALL_BROKERS, "log.segment.bytes")] {
        with_broker(async move |it| {
            let client = &mut it.client().await;
            edit(client, 1, EVENTS, "segment.bytes", None).await.unwrap();
            it.fill(10).await;
            edit(client, 1, resource, name, Some(SMALL_BYTES * 3 / 2)).await.unwrap();
            it.fill(3).await;
            it.stop().await;
            assert_eq!([0, 1].map(|index| it.segments(index).len()), [4, 4]);
        });
    }
}

#[test]
fn logs_outlast_changes_to_their_layout_between_power_cuts() {
    with_broker(async |it| {
        for _ in 0..25 {
            let (name, value) = match it.world.one_in(2) {
                true => ("segment.bytes", it.world.between(2000..=20_000)),
                false => ("index.interval.bytes", it.world.scale(1..=8000) - 1),
            };
            edit(&mut it.client().await, 1, EVENTS, name, Some(value)).await.unwrap();
            it.fill(it.world.between(0..=4)).await;
            if it.world.one_in(3) {
                it.idle().await;
            }
            if it.world.one_in(2) {
                it.broker.cut_power();
                if it.world.one_in(3) {
                    it.disk.find(DATA, OFFSET_INDEX).iter().for_each(|file| it.disk.delete(file));
                }
                it.start().await;
            }
            it.assert_all_work().await;
            let offset = it.world.between(0..=it.end(0) as usize - 1) as i64;
            let found = it.client().await.fetch(&it.topic, 0, offset, 1).await.unwrap();
            assert_eq!(found.records.unwrap()[..8], (offset / 2 * 2).to_be_bytes());
        }
    });
}

#[test]
fn a_change_that_cannot_be_written_has_no_effect() {
    with_broker(async |it| {
        let client = &mut it.client().await;
        it.broker.fail_writes("cluster.metadata", 1);
        let failed = Err(Refused(KafkaStorageError));
        assert_eq!(edit(client, 1, EVENTS, "segment.bytes", Some(100)).await, failed);
        assert_eq!(grow(client, 3, &it.topic, 3).await, failed);
        assert_eq!(setting(client, TOPIC, "segment.bytes").await, SEGMENT_BYTES);
        assert_eq!(partition_count(client, &it.topic).await, 2);
        it.assert_all_work().await;
    });
}

#[test]
fn a_failed_directory_is_reported_and_gets_no_new_partitions() {
    with_broker(async |it| {
        it.fill(1).await;
        it.stop().await;
        it.broker.set_directories(&[DATA, MORE_DATA]);
        it.start().await;
        // The other shard sees no failure of its own.
        it.broker.fail_writes(&format!("{DATA}/journal/2-of-2-shards/shard-0-"), usize::MAX);
        assert_eq!(it.append(0, SMALL_BYTES).await, Err(Refused(KafkaStorageError)));
        let client = &mut it.client().await;
        grow(client, 3, &it.topic, 10).await.unwrap();
        let request = DescribeLogDirsRequest::default().with_topics(None);
        let results = client.call(4, &request).await.unwrap().results;
        let [failed, sound] = &results[..] else { panic!("{results:?}") };
        assert_eq!((failed.error_code, failed.total_bytes), (KafkaStorageError.code(), -1));
        assert_eq!((failed.topics.len(), sound.error_code), (0, 0));
        assert!(sound.topics[0].partitions.iter().map(|it| it.partition_index).eq(2..10));
    });
}
