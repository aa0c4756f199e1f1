//! What consumers tell each other through their coordinator, and how their leader divides the
//! partitions among them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, TopicName,
    consumer_protocol_assignment,
};
use kafka_protocol::protocol::{Decodable, Encodable};

use crate::client::{TopicPartition, by_topic};

pub const PROTOCOL_TYPE: &str = "consumer";
/// The assignor that every client has, and offers by default.
pub const RANGE: &str = "range";
/// Later versions only append fields that the range assignor has no use for.
const VERSION: i16 = 0;

/// How many partitions each topic has.
pub type PartitionCounts = BTreeMap<TopicName, usize>;

pub fn encode_subscription(topics: &[TopicName]) -> Result<Bytes> {
    let topics = topics.iter().map(|topic| topic.0.clone()).collect();
    encode(&ConsumerProtocolSubscription::default().with_topics(topics))
}

pub fn decode_subscription(bytes: Bytes) -> Result<BTreeSet<TopicName>> {
    Ok(decode::<ConsumerProtocolSubscription>(bytes)?.topics.into_iter().map(TopicName).collect())
}

pub fn encode_assignment(partitions: Vec<TopicPartition>) -> Result<Bytes> {
    let topics = by_topic(partitions).map(|(topic, indexes)| {
        let assigned = consumer_protocol_assignment::TopicPartition::default();
        assigned.with_topic(topic).with_partitions(indexes)
    });
    encode(&ConsumerProtocolAssignment::default().with_assigned_partitions(topics.collect()))
}

/// A member that the leader has left out gets no bytes at all.
pub fn decode_assignment(bytes: Bytes) -> Result<BTreeSet<TopicPartition>> {
    if bytes.is_empty() {
        return Ok(BTreeSet::new());
    }
    let topics = decode::<ConsumerProtocolAssignment>(bytes)?.assigned_partitions;
    let partitions =
        topics.iter().flat_map(|it| it.partitions.iter().map(|&index| (it.topic.clone(), index)));
    Ok(partitions.collect())
}

fn encode(message: &impl Encodable) -> Result<Bytes> {
    let mut bytes = BytesMut::new();
    bytes.put_i16(VERSION);
    message.encode(&mut bytes, VERSION)?;
    Ok(bytes.freeze())
}

fn decode<T: Decodable>(bytes: Bytes) -> Result<T> {
    decode_versioned(bytes, VERSION).map(|(message, _)| message)
}

/// Reads a subscription or an assignment in its own version or, if that is later, in `newest`.
/// Also returns which that was.
pub fn decode_versioned<T: Decodable>(mut bytes: Bytes, newest: i16) -> Result<(T, i16)> {
    let version = bytes.try_get_i16()?.min(newest);
    Ok((T::decode(&mut bytes, version)?, version))
}

/// Cuts each topic into one run of partitions for each of its subscribers. The first ones get one
/// more if it does not come out even.
pub fn assign_ranges(
    subscriptions: &[BTreeSet<TopicName>],
    counts: &PartitionCounts,
) -> Vec<Vec<TopicPartition>> {
    let mut assignments = vec![Vec::new(); subscriptions.len()];
    for (topic, &count) in counts {
        let members = 0..subscriptions.len();
        let readers: Vec<_> = members.filter(|&it| subscriptions[it].contains(topic)).collect();
        let mut partitions = (0..).map(|index| (topic.clone(), index));
        for (place, &member) in readers.iter().enumerate() {
            let share = count / readers.len() + usize::from(place < count % readers.len());
            assignments[member].extend(partitions.by_ref().take(share));
        }
    }
    assignments
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &'static str) -> TopicName {
        TopicName(text.into())
    }

    #[test]
    fn each_topic_is_cut_into_runs_among_its_own_subscribers() {
        let (a, b) = (name("a"), name("b"));
        let both = BTreeSet::from([a.clone(), b.clone()]);
        let subscriptions = [both.clone(), [a.clone()].into(), both, [name("gone")].into()];
        let counts = [(a.clone(), 5), (b.clone(), 1), (name("unread"), 2)].into();
        let of_a = |index| (a.clone(), index);
        assert_eq!(
            assign_ranges(&subscriptions, &counts),
            [vec![of_a(0), of_a(1), (b, 0)], vec![of_a(2), of_a(3)], vec![of_a(4)], vec![]]
        );
    }

    #[test]
    fn a_subscription_of_a_later_version_is_understood_and_a_torn_one_is_an_error() {
        let later = Bytes::from_static(b"\0\x09\0\0\0\x01\0\x01a\xff\xff\xff\xffmore fields");
        assert_eq!(decode_subscription(later.clone()).unwrap(), [name("a")].into());
        assert!((0..13).all(|length| decode_subscription(later.slice(..length)).is_err()));
    }
}
