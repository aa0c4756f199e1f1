//! The frames that brokers exchange after the handshake.

use std::sync::LazyLock;

use corelog::ids::{BrokerId, MetadataVersion, PartitionId, TopicId};
use corelog::peer::{self, Message};
use corelog::transport::PREFIX_BYTES;
use fastrand::Rng;

use super::mutation::{self, overwrite};
use super::{Parts, Target, batch, impostor};

pub static TARGET: Target =
    Target { name: "peer_frames", seeds: LazyLock::new(seeds), mutate_part: mutate, check };

/// The checksum and the flatbuffer's length.
const HEADER_BYTES: usize = 8;

fn seeds() -> Vec<Parts> {
    let (version, outcomes) = (MetadataVersion(1), "{}".into());
    let answers = [
        Message::Response { id: 1, version, outcomes },
        Message::Loan(PartitionId { topic: TopicId::generate(|| 1), index: 0 }, Box::default()),
        Message::Vote { controller_is_gone: true },
    ];
    let frames = [BrokerId(1), BrokerId(2)].map(impostor::seeds).concat().concat();
    frames.into_iter().chain(answers.map(encode)).map(|frame| vec![frame]).collect()
}

fn check(parts: Parts) {
    for message in parts.into_iter().filter_map(decode) {
        assert_eq!(decode(encode(message.clone())), Some(message));
    }
}

pub fn encode(message: Message) -> Vec<u8> {
    peer::encode(&mut Default::default(), message).concat().split_off(PREFIX_BYTES)
}

/// Repairs the checksum first.
pub fn decode(mut frame: Vec<u8>) -> Option<Message> {
    [frame.len(), payload_start(&frame)].into_iter().find_map(|checked_bytes| {
        repair(&mut frame[..checked_bytes]);
        peer::decode(frame.clone().into()).ok()
    })
}

pub fn repair(checked: &mut [u8]) {
    let checksum = crc32fast::hash(checked.get(4..).unwrap_or_default());
    overwrite(checked, 0, &checksum.to_be_bytes());
}

fn payload_start(frame: &[u8]) -> usize {
    let length = frame.get(4..HEADER_BYTES).map(|it| u32::from_be_bytes(it.try_into().unwrap()));
    frame.len().min(HEADER_BYTES + length.unwrap_or(0) as usize)
}

pub fn mutate(frame: &mut Vec<u8>, rng: &mut Rng) {
    let mut payload = frame.split_off(payload_start(frame));
    match payload.first() {
        Some(b'[') if rng.u8(..8) > 0 => mutation::json(&mut payload, rng),
        Some(0) if rng.u8(..3) == 0 => {
            let (length, stamps) = (payload.len(), peer::stamps_checksum([&payload]));
            batch::mutate(&mut payload, rng);
            payload.resize(length, 0);
            batch::repair(&mut payload);
            if let Some(at) = frame.windows(4).position(|it| it == stamps.to_le_bytes()) {
                overwrite(frame, at, &peer::stamps_checksum([&payload]).to_le_bytes());
            }
        }
        _ => mutation::aligned(frame.get_mut(HEADER_BYTES..).unwrap_or_default(), rng),
    }
    frame.extend(payload);
}
