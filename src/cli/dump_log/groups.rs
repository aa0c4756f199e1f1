//! Shows the records of `__consumer_offsets` in the JSON of Kafka's tool. A field appears only in
//! the versions that have it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use kafka_protocol::messages::{ConsumerProtocolAssignment, ConsumerProtocolSubscription};
use kafka_protocol::protocol::{Decodable, Message};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::client::group::{PROTOCOL_TYPE, decode_versioned};
use crate::coordinator::{Commit, Record, Snapshot, StoredMember};
use crate::record;

/// Keeps the fields of objects in Kafka's order, where a `Value` would sort them.
#[derive(Serialize)]
#[serde(untagged)]
enum Json {
    Plain(Value),
    List(Vec<Json>),
    #[serde(serialize_with = "as_map")]
    Object(Vec<(&'static str, Json)>),
}

fn as_map<S: Serializer>(fields: &[(&str, Json)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(fields.iter().map(|(name, value)| (name, value)))
}

/// Each field has its name, whether it is present, and its value.
fn object<const N: usize>(fields: [(&'static str, bool, Json); N]) -> Json {
    let present = fields.into_iter().filter(|(_, is_present, _)| *is_present);
    Json::Object(present.map(|(name, _, value)| (name, value)).collect())
}

fn plain(value: impl Serialize) -> Json {
    Json::Plain(json!(value))
}

/// The texts of the key and the value.
pub fn decode(stored: &record::Record) -> serde_json::Result<(String, Option<String>)> {
    let version = |field: Option<&[u8]>| Some(i16::from_be_bytes(*field?.first_chunk()?));
    let decoded = stored.key.and_then(|key| Record::decode(key, stored.value));
    let (Some(kind), Some(record)) = (version(stored.key), decoded) else {
        return Ok((format!("Unknown record at offset {}, skipping.", stored.offset), None));
    };
    let version = version(stored.value).unwrap_or_default();
    let (key, value) = match record {
        Record::Offset { group, topic, partition, commit } => {
            let key =
                [("group", plain(group)), ("topic", plain(topic)), ("partition", plain(partition))];
            (Json::Object(key.into()), commit.map(|it| commit_value(&it, version)))
        }
        Record::Group { group, snapshot } => {
            (object([("group", true, plain(group))]), snapshot.map(|it| group_value(&it, version)))
        }
    };
    let text = |label, number: i16, data| {
        serde_json::to_string(&Json::Object(
            [(label, plain(number.to_string())), ("data", data)].into(),
        ))
    };
    let value = value.map_or(Ok("<DELETE>".into()), |value| text("version", version, value))?;
    Ok((text("type", kind, key)?, Some(value)))
}

fn commit_value(commit: &Commit, version: i16) -> Json {
    object([
        ("offset", true, plain(commit.offset)),
        ("leaderEpoch", version >= 3, plain(commit.leader_epoch)),
        ("metadata", true, plain(commit.metadata.as_str())),
        ("commitTimestamp", true, plain(commit.committed_at_ms)),
        ("expireTimestamp", version == 1, plain(commit.expires_at_ms.unwrap_or(-1))),
    ])
}

fn group_value(group: &Snapshot, version: i16) -> Json {
    let of_consumers = group.protocol_type.as_str() == PROTOCOL_TYPE;
    let member = |StoredMember { id, profile, subscription, assignment }: &StoredMember| {
        object([
            ("memberId", true, plain(id.as_str())),
            ("groupInstanceId", version >= 3, plain(profile.instance_id.as_deref())),
            ("clientId", true, plain(profile.client_id.as_str())),
            ("clientHost", true, plain(profile.client_host.as_str())),
            ("rebalanceTimeout", version >= 1, plain(profile.rebalance_timeout_ms)),
            ("sessionTimeout", true, plain(profile.session_timeout_ms)),
            ("subscription", true, embedded(subscription, of_consumers, subscription_value)),
            ("assignment", true, embedded(assignment, of_consumers, assignment_value)),
        ])
    };
    object([
        ("protocolType", true, plain(group.protocol_type.as_str())),
        ("generation", true, plain(group.generation)),
        ("protocol", true, plain(group.protocol.as_deref())),
        ("leader", true, plain(group.leader.as_deref())),
        ("currentStateTimestamp", version >= 2, plain(group.state_since_ms)),
        ("members", true, Json::List(group.members.iter().map(member).collect())),
    ])
}

/// What members tell each other is theirs to define, so it stays in base64 unless it is a
/// consumer's.
fn embedded<T: Decodable + Message>(
    bytes: &Bytes,
    of_consumer: bool,
    show: fn(T, i16) -> Json,
) -> Json {
    match decode_versioned(bytes.clone(), T::VERSIONS.max) {
        Ok((message, version)) if of_consumer => show(message, version),
        _ => in_base64(Some(bytes)),
    }
}

fn subscription_value(subscription: ConsumerProtocolSubscription, version: i16) -> Json {
    let topics: Vec<_> = subscription.topics.iter().map(|topic| topic.as_str()).collect();
    let owned = subscription.owned_partitions.iter().map(|it| share(&it.topic, &it.partitions));
    object([
        ("topics", true, plain(topics)),
        ("userData", true, in_base64(subscription.user_data.as_ref())),
        ("ownedPartitions", version >= 1, Json::List(owned.collect())),
        ("generationId", version >= 2, plain(subscription.generation_id)),
        ("rackId", version >= 3, plain(subscription.rack_id.as_deref())),
    ])
}

fn assignment_value(assignment: ConsumerProtocolAssignment, _version: i16) -> Json {
    let assigned = assignment.assigned_partitions.iter().map(|it| share(&it.topic, &it.partitions));
    object([
        ("assignedPartitions", true, Json::List(assigned.collect())),
        ("userData", true, in_base64(assignment.user_data.as_ref())),
    ])
}

fn share(topic: &str, partitions: &[i32]) -> Json {
    object([("topic", true, plain(topic)), ("partitions", true, plain(partitions))])
}

fn in_base64(bytes: Option<&Bytes>) -> Json {
    plain(bytes.map(|bytes| STANDARD.encode(bytes)))
}
