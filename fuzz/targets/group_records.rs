//! Keys and values of the offsets topic, and the coordinator that loads them.

use std::sync::LazyLock;
use std::time::Instant;

use bytes::BufMut;
use corelog::coordinator::{Context, Coordinator, Record};
use corelog::ids::{BrokerId, ClusterId};
use corelog::metadata::ClusterImage;
use corelog::record::{Batch, BatchBuilder, Codec};

use super::batch::NOW_MS;
use super::wire::CONFIG;
use super::{Parts, Target, mutation};

pub static TARGET: Target = Target {
    name: "group_records",
    seeds: LazyLock::new(|| (0..=3).map(seed).collect()),
    mutate_part: mutation::bytes,
    check,
};

const TIMEOUTS_TO_PASS: usize = 8;

/// A commit and a group with two members, each as a key and a value of this version.
fn seed(version: i16) -> Parts {
    let string = |text: &str| [&(text.len() as i16).to_be_bytes(), text.as_bytes()].concat();
    let since = |first, field: &[u8]| if version >= first { field.to_vec() } else { Vec::new() };
    let (front, time) = (version.to_be_bytes().to_vec(), NOW_MS.to_be_bytes().to_vec());
    let expiry = if version == 1 { time.clone() } else { Vec::new() };
    let offset = 5i64.to_be_bytes().to_vec();
    let commit = [front.clone(), offset, since(3, &[0; 4]), string("note"), time.clone(), expiry];

    let mut group = [front, string("consumer"), vec![0, 0, 0, 1], string("range")].concat();
    group.extend([string("a"), since(2, &time), vec![0, 0, 0, 2]].concat());
    for id in ["a", "b"] {
        let timeout = 10_000i32.to_be_bytes().to_vec();
        group.extend(
            [string(id), since(3, &string(id)), string("client"), string("/host")].concat(),
        );
        group.extend([since(1, &timeout), timeout].concat());
        for field in [[vec![0, 0, 0, 0, 0, 1], string("events")].concat(), vec![1, 2]] {
            group.put_u32(field.len() as u32);
            group.extend(field);
        }
    }
    let commit_key = [vec![0, 1], string("group"), string("events"), vec![0; 4]];
    let parts =
        vec![commit_key.concat(), commit.concat(), [vec![0, 2], string("group")].concat(), group];
    assert!(parts.chunks(2).all(|pair| Record::decode(&pair[0], Some(&pair[1])).is_some()));
    parts
}

fn check(parts: Parts) {
    let mut coordinator = Coordinator::new(CONFIG.groups.clone());
    for pair in parts.chunks(2) {
        let (key, value) = (&pair[0], pair.get(1).map(Vec::as_slice));
        let record = Record::decode(key, value);
        let mut batch = BatchBuilder::new(Codec::None);
        batch.push(NOW_MS, Some(key), value, &[]);
        let replayed = coordinator.replay_batch(Batch::parse(&batch.finish()).unwrap());
        assert_eq!(replayed.is_ok(), record.is_some());
        if let Some(record) = record {
            let (mut key, mut encoded) = Default::default();
            record.encode(&mut key, &mut encoded);
            assert_eq!(Record::decode(&key, value.map(|_| &encoded[..])), Some(record));
        }
    }

    let image = ClusterImage::new(ClusterId::generate(|| 1), BrokerId(1), CONFIG.settings.clone());
    let start = Instant::now();
    let at = |now: Instant| {
        let wall_clock_ms = NOW_MS + (now - start).as_millis() as i64;
        let (room_bytes, reserved_bytes) = (1 << 20, 0);
        Context { now, wall_clock_ms, image: &image, is_frozen: false, room_bytes, reserved_bytes }
    };
    coordinator.activate(&at(start));
    for _ in 0..TIMEOUTS_TO_PASS {
        let Some(deadline) = coordinator.next_deadline() else { break };
        coordinator.advance(&at(deadline));
        drop(coordinator.take_effects());
    }
}
