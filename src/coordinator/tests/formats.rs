//! The records, against the layouts of Kafka's schemas.

use super::super::records::{Profile, StoredMember};
use super::*;
use crate::ids::{LeaderEpoch, Offset};

const COMMIT_KEY: &[u8] = b"\0\x01\0\x01g\0\x01t\0\0\0\x07";
const GROUP_KEY: &[u8] = b"\0\x02\0\x01g";

/// Joins the fields whose versions include `version`.
fn value(version: u8, fields: &[(std::ops::RangeInclusive<u8>, &[u8])]) -> Vec<u8> {
    let present = fields.iter().filter(|(versions, _)| versions.contains(&version));
    [0, version].into_iter().chain(present.flat_map(|(_, bytes)| bytes.to_vec())).collect()
}

fn commit(version: u8) -> (Record<'static>, Vec<u8>) {
    let commit = Some(Commit {
        offset: Offset(5),
        leader_epoch: LeaderEpoch(if version == 3 { 2 } else { -1 }),
        metadata: "m".into(),
        committed_at_ms: 8,
        expires_at_ms: (version == 1).then_some(9),
    });
    let fields: &[(_, &[u8])] = &[
        (0..=3, &5_i64.to_be_bytes()),
        (3..=3, &2_i32.to_be_bytes()),
        (0..=3, b"\0\x01m"),
        (0..=3, &8_i64.to_be_bytes()),
        (1..=1, &9_i64.to_be_bytes()),
    ];
    (Record::Offset { group: "g", topic: "t", partition: 7, commit }, value(version, fields))
}

fn group(version: u8) -> (Record<'static>, Vec<u8>) {
    let profile = Profile {
        instance_id: (version == 3).then(|| "i".into()),
        client_id: "c".into(),
        client_host: "h".into(),
        rebalance_timeout_ms: if version == 0 { 10 } else { 30 },
        session_timeout_ms: 10,
    };
    let (subscription, assignment) = ("S".into(), "A".into());
    let snapshot = Some(Snapshot {
        protocol_type: "consumer".into(),
        generation: 4,
        protocol: Some("range".into()),
        leader: Some("m".into()),
        state_since_ms: if version >= 2 { 8 } else { -1 },
        members: vec![StoredMember { id: "m".into(), profile, subscription, assignment }],
    });
    let fields: &[(_, &[u8])] = &[
        (0..=3, b"\0\x08consumer\0\0\0\x04\0\x05range\0\x01m"),
        (2..=3, &8_i64.to_be_bytes()),
        (0..=3, b"\0\0\0\x01\0\x01m"),
        (3..=3, b"\0\x01i"),
        (0..=3, b"\0\x01c\0\x01h"),
        (1..=3, &30_i32.to_be_bytes()),
        (0..=3, &10_i32.to_be_bytes()),
        (0..=3, b"\0\0\0\x01S\0\0\0\x01A"),
    ];
    (Record::Group { group: "g", snapshot }, value(version, fields))
}

#[test]
fn records_are_written_as_kafka_writes_them() {
    for (key, (record, value)) in
        [(COMMIT_KEY, commit(3)), (COMMIT_KEY, commit(1)), (GROUP_KEY, group(3))]
    {
        let mut written = (Vec::new(), Vec::new());
        record.encode(&mut written.0, &mut written.1);
        assert_eq!(written, (key.to_vec(), value));
    }
}

#[test]
fn every_version_is_read_unless_it_is_cut_short() {
    for version in 0..=3 {
        for (key, (record, value)) in [(COMMIT_KEY, commit(version)), (GROUP_KEY, group(version))] {
            assert_eq!(Record::decode(key, Some(&value)), Some(record));
            assert!((0..value.len()).all(|end| Record::decode(key, Some(&value[..end])).is_none()));
        }
    }
    assert_eq!(Record::decode(COMMIT_KEY, Some(&commit(4).1)), None);
}

#[test]
fn a_groups_partition_follows_javas_hash() {
    // These hash to 99162322, -862545276, 1772899 and the least integer.
    let groups = ["hello", "Hello World", "\u{1f600}", "polygenelubricants"];
    assert_eq!(groups.map(|group| partition_of(group, 50)), [22, 26, 49, 0]);
}
