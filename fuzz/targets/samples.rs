//! A broker with something in it, and valid requests of every API that concern those things.

use std::sync::LazyLock;

use bytes::{BufMut, Bytes};
use corelog::record::{BatchBuilder, Codec, NO_TIMESTAMP};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

use super::batch::{self, NOW_MS};
use super::requests::Api;
use super::wire::{rehearse, single_node};
use crate::broker::Broker;
use crate::client::{self, TopicKey, create_request, topic_name};
use crate::group_client::{self, group_id};

const GROUP: &str = "group";
const NEWEST_VERSION: i16 = 20;

/// A message with these fields, and defaults for the others.
macro_rules! new {
    ($message:ty $(, $field:ident: $value:expr)* $(,)?) => {{
        let mut message = <$message>::default();
        $(message.$field = Into::into($value);)*
        message
    }};
}

pub static APIS: LazyLock<Vec<Api>> = LazyLock::new(|| {
    rehearse(async |world| {
        let broker = single_node(&world);
        let (topics, joined) = set_scene(&broker).await;
        let apis = Vec::from_iter(
            [records(&topics), groups(&topics[0], &joined), admin(&topics[0])]
                .into_iter()
                .flatten(),
        );
        let advertised = broker.connect().await.call(0, &ApiVersionsRequest::default()).await;
        for api in advertised.unwrap().api_keys {
            for version in api.min_version..=api.max_version {
                let front = [api.api_key.to_be_bytes(), version.to_be_bytes()].concat();
                let has_sample =
                    apis.iter().flat_map(|it| &it.frames).any(|it| it.starts_with(&front));
                assert!(has_sample, "API {} needs a sample in version {version}", api.api_key);
            }
        }
        apis
    })
});

/// Starts the broker. Returns a plain and a compacted topic, and the one member of a group.
pub async fn set_scene(broker: &Broker) -> ([TopicKey; 2], JoinGroupResponse) {
    broker.start().await.unwrap();
    let mut client = broker.connect().await;
    let small = [("segment.bytes", 400)];
    let plain = client.create_topic("events", 2, &small).await.unwrap();
    let mut request = create_request("compacted", 1, &small);
    request.topics[0].configs.push(new!(create_topics_request::CreatableTopicConfig,
        name: "cleanup.policy", value: text("compact")));
    let topics = [plain, client.create(&request).await.unwrap()];
    for topic in &topics {
        for sequence in [0, 3, 6] {
            client.produce(topic, 0, &batch::sample(Codec::None, sequence)).await.unwrap();
        }
    }
    client.call(3, &new!(FindCoordinatorRequest, key: GROUP)).await.unwrap();
    client.commit(GROUP, &topics[0], 1).await.unwrap();
    let joined = client.form_group(GROUP).await;
    (topics, joined)
}

/// Checks that a new topic takes a record and gives it back, whatever the broker's defaults are.
pub async fn assert_serves(broker: &Broker) {
    let (mut client, plenty) = (broker.connect().await, 1 << 30);
    let names = ["max.message.bytes", "segment.bytes", "retention.ms", "retention.bytes"];
    let settings = [&names.map(|name| (name, plenty))[..], &[("min.insync.replicas", 1)]].concat();
    let topic = client.create_topic("a-topic-that-no-input-names", 1, &settings).await.unwrap();
    let mut batch = BatchBuilder::new(Codec::None);
    batch.push(NO_TIMESTAMP, Some(b"key"), Some(b"value"), &[]);
    let batch = batch.finish();
    assert_eq!(client.produce(&topic, 0, &batch).await, Ok(0));
    let served = client.fetch(&topic, 0, 0, 1000).await.unwrap().records.unwrap();
    assert_eq!(batch::contents(&served)[0].2, batch::contents(&batch)[0].2);
}

fn text(text: &'static str) -> StrBytes {
    text.into()
}

/// Each version gets the first of `requests` that it can express.
fn api<Q: Request>(requests: &[Q]) -> Api {
    let frame = |version: i16| {
        let header = new!(RequestHeader, request_api_key: Q::KEY, request_api_version: version,
            correlation_id: 7, client_id: text("client"));
        requests.iter().find_map(|request| {
            let mut frame = Vec::<u8>::new();
            header.encode(&mut frame, Q::header_version(version)).unwrap();
            request.encode(&mut frame, version).ok().map(|()| frame)
        })
    };
    Api {
        key: Q::KEY,
        frames: (0..=NEWEST_VERSION).filter_map(frame).collect(),
        header_version: Q::header_version,
        decode_request: |fields, version| Q::decode(fields, version).is_ok(),
        check_reply: |mut reply: Bytes, version| {
            ResponseHeader::decode(&mut reply, Q::Response::header_version(version)).unwrap();
            Q::Response::decode(&mut reply, version).expect("a reply can be read");
            assert!(reply.is_empty(), "a reply to API {} v{version} has surplus bytes", Q::KEY);
        },
    }
}

fn records([plain, compacted]: &[TopicKey; 2]) -> Vec<Api> {
    let batches = [batch::sample(Codec::None, 9), batch::sample(Codec::Lz4, 0)];
    let [next, first] = &batches;
    let mut produce = api(&[client::produce_request([
        (plain, 0, next),
        (plain, 1, first),
        (compacted, 0, next),
    ])]);
    // The library lacks the oldest versions. Those of Produce have no transactional id.
    let (front, body) = produce.frames[0].split_at(16);
    let legacy = [0, 1, 2].map(|version| [&[0, 0, 0, version], &front[4..], &body[2..]].concat());
    produce.frames.extend(legacy);
    let mut offsets = api(&[client::offsets_request(plain, 0, NOW_MS + 4)]);
    let mut legacy = offsets.frames[0].clone();
    legacy[3] = 0;
    legacy.put_i32(1);
    offsets.frames.push(legacy);

    let wishes = [(plain, 0, 4), (plain, 1, 0), (compacted, 0, 0)];
    let wishes =
        wishes.map(|(topic, index, offset)| client::fetch_topic(topic, index, offset, 500));
    let fetch = new!(FetchRequest, topics: wishes, max_wait_ms: 50, min_bytes: 1);
    let forgotten = new!(fetch_request::ForgottenTopic,
        topic: plain.name.clone(), topic_id: plain.id, partitions: [1]);
    let mut fetches = api(&[fetch.clone().with_session_epoch(0), fetch.clone()]);
    let in_session = fetch.with_session_id(1).with_session_epoch(1);
    fetches
        .frames
        .extend(api(&[in_session.with_forgotten_topics_data(vec![forgotten])]).frames.pop());
    let epochs = new!(offset_for_leader_epoch_request::OffsetForLeaderTopic,
        topic: plain.name.clone(), partitions: [Default::default()]);
    vec![
        produce,
        offsets,
        fetches,
        api(&[new!(OffsetForLeaderEpochRequest, topics: [epochs])]),
        api(&[client::delete_records_request(plain, 0, 4)]),
        api(&[InitProducerIdRequest::default().with_transactional_id(None)]),
    ]
}

fn groups(topic: &TopicKey, joined: &JoinGroupResponse) -> Vec<Api> {
    let (group, member, name) = (group_id(GROUP), &joined.member_id, &topic.name);
    let commit = group_client::commit_request(GROUP, topic, 2)
        .with_member_id(member.clone())
        .with_generation_id_or_member_epoch(joined.generation_id);
    let asked = new!(offset_fetch_request::OffsetFetchRequestTopics,
        name: name.clone(), topic_id: topic.id, partition_indexes: [0, 1]);
    let asked = new!(offset_fetch_request::OffsetFetchRequestGroup,
        group_id: group.clone(), topics: vec![asked]);
    let join = group_client::join_request(GROUP);
    let mut joins = api(&[join.clone().with_member_id(member.clone())]);
    joins.frames.extend(api(&[join.with_group_instance_id(Some(text("static")))]).frames);
    let leaving = new!(leave_group_request::MemberIdentity, member_id: member.clone());
    let deleted = new!(offset_delete_request::OffsetDeleteRequestTopic,
        name: name.clone(), partitions: [Default::default()]);
    vec![
        api(&[commit]),
        api(&[
            group_client::fetch_request(GROUP, topic),
            new!(OffsetFetchRequest, groups: [asked]),
        ]),
        api(&[
            new!(FindCoordinatorRequest, key: GROUP),
            new!(FindCoordinatorRequest, coordinator_keys: [text(GROUP)]),
        ]),
        joins,
        api(&[group_client::sync_request(GROUP, joined)]),
        api(&[group_client::heartbeat_request(GROUP, joined)]),
        api(&[
            new!(LeaveGroupRequest, group_id: group.clone(), member_id: member.clone()),
            new!(LeaveGroupRequest, group_id: group.clone(), members: [leaving]),
        ]),
        api(&[new!(DescribeGroupsRequest, groups: [group.clone()])]),
        api(&[new!(ListGroupsRequest, states_filter: [text("Stable")]), Default::default()]),
        api(&[new!(DeleteGroupsRequest, groups_names: [group.clone()])]),
        api(&[new!(OffsetDeleteRequest, group_id: group, topics: [deleted])]),
    ]
}

/// For a topic and for the broker. The mutator picks other values.
const SETTINGS: [(i8, &str, &[&str]); 3] = [
    (
        2,
        "events",
        &["segment.ms", "segment.bytes", "retention.ms", "retention.bytes", "index.interval.bytes"],
    ),
    (
        2,
        "compacted",
        &["delete.retention.ms", "min.compaction.lag.ms", "max.compaction.lag.ms", "segment.ms"],
    ),
    (4, "", &["log.roll.ms", "message.max.bytes", "log.message.timestamp.after.max.ms"]),
];

fn admin(topic: &TopicKey) -> Vec<Api> {
    let (name, broker) = (&topic.name, [BrokerId(1)]);
    let mut create = create_request("new", 2, &[("segment.ms", 5), ("retention.bytes", 5)]);
    create.topics.push(new!(create_topics_request::CreatableTopic,
        name: topic_name("assigned"), num_partitions: -1, replication_factor: -1i16,
        assignments: [new!(create_topics_request::CreatableReplicaAssignment, broker_ids: broker)]));
    let grown = new!(create_partitions_request::CreatePartitionsTopic, name: name.clone(), count: 3,
        assignments: vec![new!(create_partitions_request::CreatePartitionsAssignment, broker_ids: broker)]);
    let described = SETTINGS.map(|(kind, name, keys)| {
        new!(describe_configs_request::DescribeConfigsResource, resource_type: kind,
            resource_name: name, configuration_keys: vec![text(keys[0])])
    });
    macro_rules! alterations {
        ($request:ident, $module:ident) => {{
            let resources = SETTINGS.map(|(kind, name, keys)| {
                let set = |&key| new!($module::AlterableConfig, name: text(key), value: text("500"));
                new!($module::AlterConfigsResource, resource_type: kind, resource_name: name,
                    configs: Vec::from_iter(keys.iter().map(set)))
            });
            api(&[new!($request, resources: resources)])
        }};
    }
    let asked = [name.clone(), topic_name("absent")]
        .map(|name| new!(metadata_request::MetadataRequestTopic, name: name));
    let by_id = delete_topics_request::DeleteTopicState::default().with_topic_id(topic.id);
    let sized = new!(describe_log_dirs_request::DescribableLogDirTopic, topic: name.clone(), partitions: [0]);
    let elected =
        new!(elect_leaders_request::TopicPartitions, topic: name.clone(), partitions: [0]);
    let paged = new!(describe_topic_partitions_request::TopicRequest, name: name.clone());
    let cursor = new!(describe_topic_partitions_request::Cursor, topic_name: name.clone());
    vec![
        api(&[ApiVersionsRequest::default()]),
        api(&[new!(MetadataRequest, topics: Vec::from(asked))]),
        api(&[create]),
        api(&[new!(CreatePartitionsRequest, topics: [grown])]),
        api(&[
            new!(DeleteTopicsRequest, topics: [by_id]),
            new!(DeleteTopicsRequest, topic_names: [name.clone()]),
        ]),
        api(&[new!(DescribeConfigsRequest, resources: described)]),
        alterations!(AlterConfigsRequest, alter_configs_request),
        alterations!(IncrementalAlterConfigsRequest, incremental_alter_configs_request),
        api(&[new!(DescribeLogDirsRequest, topics: vec![sized])]),
        api(&[new!(ElectLeadersRequest, topic_partitions: vec![elected])]),
        api(&[DescribeClusterRequest::default()]),
        api(&[new!(DescribeTopicPartitionsRequest, topics: [paged], cursor: cursor)]),
    ]
}
