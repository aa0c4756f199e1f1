use std::ops::RangeInclusive;

use bytes::Bytes;
use uuid::Uuid;

use super::decode::decode;
use super::encode::{Builder, encode, wrap};
use super::frame::{Payload, seal};
use super::greeting::{Greeting, Meeting, Side};
use super::*;
use crate::ids::*;
use crate::storage::{Origin, Outline};
use crate::transport::{Frame, PREFIX_BYTES};

const PARTITION: PartitionId = PartitionId { topic: TopicId(Uuid::from_u64_pair(1, 2)), index: 3 };
const BATCHES: &[u8] = b"some record batches";

/// A frame as its receiver gets it.
fn received(frame: Frame) -> Bytes {
    let mut bytes = Bytes::from(frame.concat());
    assert_eq!(bytes.split_to(PREFIX_BYTES)[..], (bytes.len() as u32).to_be_bytes());
    bytes
}

fn copied(batches: &[&'static [u8]]) -> Copied {
    Copied {
        partition: PARTITION,
        epoch: LeaderEpoch(4),
        round: 5,
        from: Offset(6),
        until: Offset(7),
        watermark: Offset(8),
        log_start: Offset(9),
        deleted_below: Offset(10),
        origin: Origin { base: Offset(11), first_append_ms: 12, last_append_ms: 13 },
        batches: batches.iter().map(|&part| part.into()).collect(),
    }
}

fn one_of_each() -> Vec<Message> {
    let (partition, epoch, round) = (PARTITION, LeaderEpoch(4), 5);
    let outline = Outline {
        start: Offset(6),
        end: Offset(7),
        epochs: vec![(LeaderEpoch(1), Offset(8)), (LeaderEpoch(2), Offset(9))],
        gaps_below: Offset(10),
        purged_below: Offset(11),
        producers_below: crate::ids::ProducerId(12),
    };
    let lead = |outline, is_inquiry| Lead { partition, epoch, round, outline, is_inquiry };
    let (flushed, deleted_below, version) = (Offset(6), Offset(7), MetadataVersion(u64::MAX));
    let progress = |stance| Progress {
        partition,
        epoch,
        round,
        stance,
        is_full: stance == Stance::Lost,
        flushed,
        deleted_below,
    };
    vec![
        Message::Subscribe { version },
        Message::Heartbeat { applied: version },
        Message::Metadata { version, is_snapshot: true, changes: "changes".into() },
        Message::Request { id: 1, validate_only: true, commands: "commands".into() },
        Message::Response { id: 1, version, outcomes: "outcomes".into() },
        Message::Poll { epoch: ControllerEpoch(1) },
        Message::Vote { controller_is_gone: true },
        Message::Borrow { partition, offsets: Offset(1)..Offset(2) },
        Message::Loan(
            partition,
            Box::new(crate::storage::Loan {
                offsets: Offset(1)..Offset(2),
                batches: BATCHES.into(),
                lender: outline.clone(),
                clean_until: Offset(3),
                is_sound: true,
            }),
        ),
        Message::Lead(vec![lead(outline, false), lead(Outline::default(), true)]),
        Message::Copy(vec![copied(&[]), copied(&[BATCHES])]),
        Message::Copy(vec![]),
        Message::Progress(
            [Stance::Lost, Stance::InStep, Stance::Ahead, Stance::NotAhead].map(progress).into(),
        ),
    ]
}

/// Every truncation of `frame`, and every flip of one bit that is not among the last `spared` bytes.
fn damaged(frame: &Bytes, spared: usize) -> impl Iterator<Item = Bytes> {
    let flips = (0..8 * (frame.len() - spared)).map(|bit| {
        let mut bytes = frame.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        Bytes::from(bytes)
    });
    (0..frame.len()).map(|length| frame.slice(..length)).chain(flips)
}

#[test]
fn every_message_arrives_as_it_was_sent() {
    let mut builder = Builder::new();
    for message in one_of_each() {
        assert_eq!(decode(received(encode(&mut builder, message.clone()))).unwrap(), message);
    }
}

#[test]
fn batches_are_sent_as_parts_and_received_as_slices() {
    let entries = vec![copied(&[&BATCHES[..4], &BATCHES[4..]]), copied(&[]), copied(&[b"more"])];
    let frame = encode(&mut Builder::new(), Message::Copy(entries));
    assert_eq!(frame[1].as_ptr(), BATCHES.as_ptr());

    let frame = received(frame);
    let Ok(Message::Copy(entries)) = decode(frame.clone()) else { panic!("not a copy") };
    assert_eq!(entries, [copied(&[BATCHES]), copied(&[]), copied(&[b"more"])]);
    assert!(frame.as_ptr_range().contains(&entries[0].batches[0].as_ptr()));
}

#[test]
fn any_damage_to_a_message_is_an_error() {
    for message in one_of_each() {
        let frame = received(encode(&mut Builder::new(), message.clone()));
        let spared = if frame.ends_with(BATCHES) { BATCHES.len() } else { 0 };
        for bytes in damaged(&frame, spared) {
            assert!(matches!(decode(bytes), Err(PeerError::Damaged(_))), "{message:?}");
        }
    }
}

#[test]
fn a_bad_flatbuffer_under_a_good_checksum_causes_no_panic() {
    let (mut builder, mut refused) = (Builder::new(), 0);
    for message in one_of_each() {
        encode(&mut builder, message);
        for bytes in damaged(&Bytes::copy_from_slice(builder.finished_data()), 0) {
            refused += decode(received(seal(&[], &bytes, Payload::None))).is_err() as usize;
        }
    }
    assert!(refused > 0);
}

#[test]
fn a_field_from_a_later_release_is_skipped_but_a_message_is_not() {
    let later = |kind| {
        let mut builder = Builder::new();
        let table = builder.start_table();
        builder.push_slot_always(wire::Heartbeat::VT_APPLIED, 7u64);
        builder.push_slot_always(wire::Heartbeat::VT_APPLIED + 2, 8u64);
        let table = builder.end_table(table);
        decode(received(wrap(&mut builder, kind, table, Payload::None)))
    };
    let heartbeat = Message::Heartbeat { applied: MetadataVersion(7) };
    assert_eq!(later(wire::Message::Heartbeat).unwrap(), heartbeat);
    assert!(later(wire::Message(wire::Message::ENUM_MAX + 1)).is_err());
}

fn credentials(id: i32) -> Credentials {
    let run = BrokerRun { id: BrokerId(id), incarnation: Incarnation(1) };
    Credentials { cluster: ClusterId::generate(|| 1), secret: Secret::generate(|| 2), run }
}

fn greeting(from: i32, to: i32, versions: RangeInclusive<u16>, nonce: u64) -> Greeting {
    Greeting::new(&credentials(from), versions, BrokerId(to), Purpose::Poll, || nonce)
}

/// The meeting as the side that dials sees it, and as the other does.
fn meet(dialling: &Greeting, answering: &Greeting) -> [Meeting; 2] {
    [(Side::Dialling, dialling, answering), (Side::Answering, answering, dialling)].map(
        |(side, ours, theirs)| {
            let theirs = Greeting::decode(received(theirs.encode())).unwrap();
            Meeting { side, ours: ours.clone(), theirs }
        },
    )
}

#[test]
fn both_sides_choose_the_highest_version_that_they_share() {
    let cases = [
        (1..=1, 1..=1, Some(1)),
        (1..=2, 2..=3, Some(2)),
        (1..=5, 2..=3, Some(3)),
        (2..=4, 1..=2, Some(2)),
        (1..=2, 3..=4, None),
        (3..=4, 1..=2, None),
    ];
    for (ours, theirs, expected) in cases {
        for meeting in meet(&greeting(1, 2, ours, 0), &greeting(2, 1, theirs, 0)) {
            match meeting.agree() {
                Err(PeerError::NoCommonVersion { .. }) => assert_eq!(expected, None),
                agreed => assert_eq!(Some(agreed.unwrap()), expected),
            }
        }
    }
}

#[test]
fn a_proof_holds_for_one_direction_of_one_meeting() {
    let secret = credentials(1).secret;
    let (hello, welcome) = (greeting(1, 2, 1..=2, 3), greeting(2, 1, 1..=2, 4));
    let [dialling, answering] = meet(&hello, &welcome);
    let proof = received(dialling.proof(&secret));
    answering.check_proof(&secret, proof.clone()).unwrap();
    dialling.check_proof(&secret, received(answering.proof(&secret))).unwrap();

    let [_, other_nonce] = meet(&hello, &greeting(2, 1, 1..=2, 5));
    let [_, other_versions] = meet(&greeting(1, 2, 1..=1, 3), &welcome);
    let [other_side, _] = meet(&welcome, &hello);
    for meeting in [dialling, other_nonce, other_versions, other_side] {
        assert!(matches!(meeting.check_proof(&secret, proof.clone()), Err(PeerError::WrongSecret)));
    }
}

#[test]
fn any_damage_to_the_handshake_is_an_error() {
    let (secret, hello) = (credentials(1).secret, greeting(1, 2, 1..=1, 3));
    assert!(damaged(&received(hello.encode()), 0).all(|bytes| Greeting::decode(bytes).is_err()));
    let [dialling, answering] = meet(&hello, &greeting(2, 1, 1..=1, 4));
    let proof = received(dialling.proof(&secret));
    assert!(damaged(&proof, 0).all(|bytes| answering.check_proof(&secret, bytes).is_err()));
}

#[test]
fn a_hello_has_no_valid_api_key() {
    let hello = received(greeting(1, 2, 1..=1, 3).encode());
    assert!(is_hello(&hello) && i16::from_be_bytes([hello[0], hello[1]]) < 0);
    assert!(!is_hello(&[0, 18, 0, 3, 0, 0, 0, 1]) && !is_hello(&[]));
}

#[test]
fn a_secret_is_stored_as_base64_and_never_printed() {
    let secret = Secret::generate(|| 0);
    let stored = serde_json::to_string(&secret).unwrap();
    assert_eq!(stored, format!("\"{}=\"", "A".repeat(43)));
    assert!(serde_json::from_str::<Secret>(&stored).unwrap().has_signed(&[], &secret.sign(&[])));
    assert!(serde_json::from_str::<Secret>("\"AAAA\"").is_err());
    assert_eq!(format!("{secret:?}"), "Secret(..)");
}
