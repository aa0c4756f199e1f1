//! Every version of every API that the broker advertises, as the protocol library reads it.

use bytes::{Buf, BufMut};
use kafka_protocol::ResponseError::{
    ElectionNotNeeded, InvalidRequest, OffsetOutOfRange, UnknownTopicId, UnknownTopicOrPartition,
    UnsupportedVersion,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderTopic;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, ApiVersionsResponse, DeleteTopicsRequest, DescribeClusterRequest,
    DescribeConfigsRequest, ElectLeadersRequest, FetchRequest, FindCoordinatorRequest,
    InitProducerIdRequest, ListOffsetsRequest, MetadataRequest, OffsetForLeaderEpochRequest,
    ProduceRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable};
use uuid::Uuid;

use super::admin;
use super::fixture::{FIRST_TIMESTAMP, Fixture, TOPIC, with_broker};
use super::group_versions;
use crate::broker::{HOST, PORT};
use crate::client::{
    Client, EARLIEST, LATEST, TopicKey, create_request, delete_records_request, fetch_topic,
    offsets_request, produce_request, topic_name,
};

const BROKER: (i32, &str, i32) = (1, HOST, PORT as i32);

#[test]
fn every_advertised_version_of_every_api_is_answered() {
    with_broker(async |it| {
        it.fill(10).await;
        let client = &mut it.client().await;
        let advertised = client.call(0, &ApiVersionsRequest::default()).await.unwrap().api_keys;
        assert!(!advertised.is_empty());
        for api in &advertised {
            for version in api.min_version..=api.max_version {
                let key = ApiKey::try_from(api.api_key).unwrap();
                it.world.note(format_args!("{key:?} version {version}"));
                match key {
                    ApiKey::ApiVersions => {
                        let response = client.call(version, &ApiVersionsRequest::default()).await;
                        assert_eq!(response.unwrap().api_keys, advertised);
                    }
                    ApiKey::Produce if version < 3 => legacy_produce(it, client, version).await,
                    ApiKey::Produce => produce(it, client, version).await,
                    ApiKey::Fetch => fetch(it, client, version).await,
                    ApiKey::ListOffsets if version == 0 => list_offsets_v0(it, client).await,
                    ApiKey::ListOffsets => list_offsets(it, client, version).await,
                    ApiKey::OffsetForLeaderEpoch => epoch_end(it, client, version).await,
                    ApiKey::Metadata => metadata(it, client, version).await,
                    ApiKey::FindCoordinator => find_coordinator(client, version).await,
                    ApiKey::CreateTopics => create_topics(client, version).await,
                    ApiKey::DeleteTopics => delete_topics(client, version).await,
                    ApiKey::DeleteRecords => delete_records(it, client, version).await,
                    ApiKey::InitProducerId => init_producer_id(client, version).await,
                    ApiKey::DescribeConfigs => describe_configs(client, version).await,
                    ApiKey::AlterConfigs => admin::alter_configs(client, version).await,
                    ApiKey::IncrementalAlterConfigs => admin::edit_configs(client, version).await,
                    ApiKey::CreatePartitions => admin::create_partitions(client, version).await,
                    ApiKey::DescribeLogDirs => admin::describe_log_dirs(it, client, version).await,
                    ApiKey::DescribeTopicPartitions => {
                        admin::describe_partitions(it, client, version).await
                    }
                    ApiKey::DescribeCluster => describe_cluster(client, version).await,
                    ApiKey::ElectLeaders => elect_leaders(client, version).await,
                    ApiKey::OffsetCommit => group_versions::commit(it, client, version).await,
                    ApiKey::OffsetFetch => group_versions::fetch(it, client, version).await,
                    ApiKey::OffsetDelete => group_versions::delete_offsets(it, client).await,
                    ApiKey::JoinGroup => group_versions::join(client, version).await,
                    ApiKey::SyncGroup => group_versions::sync(client, version).await,
                    ApiKey::Heartbeat => group_versions::heartbeat(client, version).await,
                    ApiKey::LeaveGroup => group_versions::leave(client, version).await,
                    ApiKey::ListGroups => group_versions::list(client, version).await,
                    ApiKey::DescribeGroups => group_versions::describe(client, version).await,
                    ApiKey::DeleteGroups => group_versions::delete(it, client, version).await,
                    _ => panic!("{key:?} is advertised, so it needs a check here"),
                }
            }
        }
    });
}

#[test]
fn a_newer_api_versions_request_is_refused_in_version_0() {
    with_broker(async |it| {
        let mut client = it.client().await;
        client.send_body::<ApiVersionsRequest>(99, Vec::new()).await;
        let body = &mut client.receive_body(0).await.unwrap();
        let response = ApiVersionsResponse::decode(body, 0).unwrap();
        assert_eq!(response.error_code, UnsupportedVersion.code());
        assert!(response.api_keys.iter().any(|api| api.api_key == ApiKey::ApiVersions as i16));
    });
}

/// The library has dropped these versions, so the reply is compared with its layout.
async fn legacy_produce(it: &Fixture, client: &mut Client, version: i16) {
    let mut body = Vec::new();
    produce_request([(&it.topic, 1, &it.next_batch(1, 10))]).encode(&mut body, 3).unwrap();
    let transactional_id_bytes = 2;
    client.send_body::<ProduceRequest>(version, body.split_off(transactional_id_bytes)).await;

    let mut expected = Vec::new();
    expected.put_i32(1);
    expected.put_i16(TOPIC.len() as i16);
    expected.put_slice(TOPIC.as_bytes());
    expected.put_i32(1);
    expected.put_i32(1);
    expected.put_i16(UnsupportedVersion.code());
    expected.put_i64(-1);
    if version >= 2 {
        expected.put_i64(-1);
    }
    if version >= 1 {
        expected.put_i32(0);
    }
    assert_eq!(client.receive_body(0).await.unwrap().chunk(), expected);
}

async fn produce(it: &mut Fixture, client: &mut Client, version: i16) {
    let batch = it.next_batch(1, 10);
    let request = produce_request([(&it.topic, 1, &batch), (&it.topic, 2, &batch)]);
    let topics = client.call(version, &request).await.unwrap().responses;
    assert!(if version < 13 {
        topics[0].name == it.topic.name
    } else {
        topics[0].topic_id == it.topic.id
    });
    let [stored, refused] = [0, 1].map(|place| &topics[place].partition_responses[0]);
    assert_eq!((stored.index, stored.error_code, stored.log_append_time_ms), (1, 0, -1));
    assert_eq!(stored.log_start_offset, if version < 5 { -1 } else { 0 });
    assert_eq!((refused.index, refused.error_code), (2, UnknownTopicOrPartition.code()));
    it.acknowledged(1, &batch, stored.base_offset);
}

async fn fetch(it: &Fixture, client: &mut Client, version: i16) {
    // Its name's length takes two bytes as a varint.
    let unknown = TopicKey { name: topic_name(&"x".repeat(200)), id: Uuid::max() };
    let wishes = [(&it.topic, 0, 0), (&it.topic, 1, 9999), (&unknown, 5, 0)];
    let topics = wishes.map(|(topic, index, offset)| fetch_topic(topic, index, offset, 1 << 20));
    for read_committed in [false, true] {
        let mut request = FetchRequest::default().with_topics(topics.to_vec());
        request.isolation_level = read_committed.into();
        request.session_epoch = if version < 7 { -1 } else { 0 };
        let response = client.call(version, &request).await.unwrap();
        assert_eq!((response.error_code, response.throttle_time_ms), (0, 0));
        assert_eq!(response.session_id != 0, version >= 7);
        assert_eq!(response.responses.len(), 2);
        for (topic, key) in response.responses.iter().zip([&it.topic, &unknown]) {
            assert!(if version < 13 { topic.topic == key.name } else { topic.topic_id == key.id });
        }

        let results: Vec<_> = response.responses.iter().flat_map(|it| &it.partitions).collect();
        let no_topic = if version < 13 { UnknownTopicOrPartition } else { UnknownTopicId };
        assert_eq!(
            results.iter().map(|it| (it.partition_index, it.error_code)).collect::<Vec<_>>(),
            [(0, 0), (1, OffsetOutOfRange.code()), (5, no_topic.code())]
        );
        let full = results[0];
        assert_eq!(full.records.as_ref().unwrap(), &it.logs[0]);
        assert_eq!((full.high_watermark, full.last_stable_offset), (it.end(0), it.end(0)));
        assert_eq!(full.log_start_offset, if version < 5 { -1 } else { 0 });
        assert_eq!(full.aborted_transactions, read_committed.then(Vec::new));
        assert_eq!(full.preferred_read_replica.0, -1);
    }
}

async fn delete_records(it: &Fixture, client: &mut Client, version: i16) {
    let topic = client.create_topic(&format!("trimmed-{version}"), 1, &[]).await.unwrap();
    client.produce(&topic, 0, &it.next_batch(0, 10)).await.unwrap();
    let response = client.call(version, &delete_records_request(&topic, 0, 1)).await.unwrap();
    let result = &response.topics[0].partitions[0];
    assert_eq!((result.error_code, result.low_watermark), (0, 1));
}

async fn list_offsets_v0(it: &Fixture, client: &mut Client) {
    let mut body = Vec::new();
    offsets_request(&it.topic, 0, LATEST).encode(&mut body, 1).unwrap();
    let max_offsets = 1;
    body.put_i32(max_offsets);
    client.send_body::<ListOffsetsRequest>(0, body).await;

    // No error, and a list of one offset.
    let ending = [&[0, 0, 0, 0, 0, 1][..], &it.end(0).to_be_bytes()].concat();
    assert!(client.receive_body(0).await.unwrap().ends_with(&ending));
}

async fn list_offsets(it: &Fixture, client: &mut Client, version: i16) {
    let third = FIRST_TIMESTAMP + 3;
    for (time, offset, timestamp) in [(EARLIEST, 0, -1), (LATEST, it.end(0), -1), (third, 3, third)]
    {
        let response = client.call(version, &offsets_request(&it.topic, 0, time)).await.unwrap();
        assert_eq!(response.topics[0].name, it.topic.name);
        let found = &response.topics[0].partitions[0];
        assert_eq!((found.error_code, found.offset, found.timestamp), (0, offset, timestamp));
        assert_eq!(found.leader_epoch, if version < 4 { -1 } else { 0 });
    }
}

async fn epoch_end(it: &Fixture, client: &mut Client, version: i16) {
    let topic = OffsetForLeaderTopic::default().with_topic(it.topic.name.clone());
    let topics = vec![topic.with_partitions(vec![Default::default()])];
    let request = OffsetForLeaderEpochRequest::default().with_topics(topics);
    let found = &client.call(version, &request).await.unwrap().topics[0].partitions[0];
    assert_eq!((found.error_code, found.leader_epoch, found.end_offset), (0, 0, it.end(0)));
}

async fn metadata(it: &Fixture, client: &mut Client, version: i16) {
    let asked = MetadataRequestTopic::default().with_name(Some(it.topic.name.clone()));
    let request = MetadataRequest::default().with_topics(Some(vec![asked]));
    let response = client.call(version, &request).await.unwrap();
    let (broker, topic) = (&response.brokers[0], &response.topics[0]);
    assert_eq!((broker.node_id.0, &*broker.host, broker.port), BROKER);
    assert_eq!(response.controller_id.0, if version < 1 { -1 } else { BROKER.0 });
    assert_eq!(response.cluster_id.is_some(), version >= 2);
    assert_eq!((topic.error_code, topic.name.as_ref()), (0, Some(&it.topic.name)));
    assert_eq!(topic.topic_id, if version < 10 { Uuid::nil() } else { it.topic.id });
    let partitions = topic.partitions.iter().map(|it| (it.partition_index, it.leader_id.0));
    assert_eq!(partitions.collect::<Vec<_>>(), [(0, BROKER.0), (1, BROKER.0)]);
}

async fn find_coordinator(client: &mut Client, version: i16) {
    let request = FindCoordinatorRequest::default();
    if version < 4 {
        let found = client.call(version, &request.with_key("group".into())).await.unwrap();
        assert_eq!((found.error_code, (found.node_id.0, &*found.host, found.port)), (0, BROKER));
    } else {
        let request = request.with_coordinator_keys(vec!["group".into()]);
        let found = client.call(version, &request).await.unwrap().coordinators.remove(0);
        assert_eq!((&*found.key, (found.node_id.0, &*found.host, found.port)), ("group", BROKER));
    }
}

async fn create_topics(client: &mut Client, version: i16) {
    let request = create_request(&format!("created-{version}"), 3, &[("segment.ms", 777)]);
    let result = client.call(version, &request).await.unwrap().topics.remove(0);
    assert_eq!((result.error_code, &result.name), (0, &request.topics[0].name));
    let listed = client.topics().await.unwrap().into_iter().find(|key| key.name == result.name);
    assert_eq!(result.topic_id == listed.unwrap().id, version >= 7);
    if version >= 5 {
        let mut settings = result.configs.unwrap().into_iter();
        let value = settings.find(|setting| &*setting.name == "segment.ms").unwrap().value;
        assert_eq!((result.num_partitions, value.as_deref()), (3, Some("777")));
    }
}

async fn delete_topics(client: &mut Client, version: i16) {
    let topic = client.create_topic("doomed", 1, &[]).await.unwrap();
    let request = match version {
        ..6 => DeleteTopicsRequest::default().with_topic_names(vec![topic.name.clone()]),
        _ => DeleteTopicsRequest::default()
            .with_topics(vec![DeleteTopicState::default().with_name(None).with_topic_id(topic.id)]),
    };
    let result = client.call(version, &request).await.unwrap().responses.remove(0);
    assert_eq!((result.error_code, result.name.as_ref()), (0, Some(&topic.name)));
    assert!(!client.topics().await.unwrap().contains(&topic));
}

async fn init_producer_id(client: &mut Client, version: i16) {
    let earlier = client.new_producer_id().await.unwrap();
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let response = client.call(version, &request).await.unwrap();
    assert_eq!((response.error_code, response.producer_epoch), (0, 0));
    assert!(response.producer_id.0 > earlier);
}

async fn describe_configs(client: &mut Client, version: i16) {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(2)
        .with_resource_name(TOPIC.into())
        .with_configuration_keys(Some(vec!["index.interval.bytes".into()]));
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    let result = client.call(version, &request).await.unwrap().results.remove(0);
    let settings: Vec<_> =
        result.configs.iter().map(|it| (&*it.name, it.value.as_deref())).collect();
    assert_eq!((result.error_code, settings), (0, vec![("index.interval.bytes", Some("2000"))]));
}

async fn elect_leaders(client: &mut Client, version: i16) {
    let asked = [(TOPIC, vec![1, 2]), ("unknown", vec![0])].map(|(name, indexes)| {
        TopicPartitions::default().with_topic(topic_name(name)).with_partitions(indexes)
    });
    let [needless, unknown, invalid] =
        [ElectionNotNeeded, UnknownTopicOrPartition, InvalidRequest].map(|it| it.code());
    let (usual, refused) = ((0, [needless, unknown, unknown]), (invalid, [invalid; 3]));
    for (kind, (overall, each)) in
        (0..).zip([usual, usual, refused]).take(if version < 1 { 1 } else { 3 })
    {
        let request = ElectLeadersRequest::default().with_election_type(kind);
        let response = client
            .call(version, &request.with_topic_partitions(Some(asked.to_vec())))
            .await
            .unwrap();
        let results = response.replica_election_results.iter().flat_map(|it| &it.partition_result);
        assert!(
            results.map(|it| (it.partition_id, it.error_code)).eq([1, 2, 0].into_iter().zip(each))
        );
        assert_eq!(response.error_code, overall);
    }
    let for_all = ElectLeadersRequest::default().with_topic_partitions(None);
    assert!(client.call(version, &for_all).await.unwrap().replica_election_results.is_empty());
}

async fn describe_cluster(client: &mut Client, version: i16) {
    let response = client.call(version, &DescribeClusterRequest::default()).await.unwrap();
    let broker = &response.brokers[0];
    assert_eq!((broker.broker_id.0, &*broker.host, broker.port), BROKER);
    let metadata = client.call(12, &MetadataRequest::default()).await.unwrap();
    assert_eq!(
        (response.controller_id.0, Some(response.cluster_id)),
        (BROKER.0, metadata.cluster_id)
    );
}
