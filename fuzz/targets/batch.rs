//! A producer's batch, in any codec and under any topic's rules.

use std::ops::ControlFlow;
use std::sync::LazyLock;

use bytes::Bytes;
use corelog::ids::{LeaderEpoch, Offset, ProducerId};
use corelog::record::{
    self, Batch, BatchBuilder, Codec, HEADER_BYTES, Header, Rules, TimestampType,
};
use corelog::storage::segment::Segment;
use fastrand::Rng;

use super::mutation::{self, overwrite};
use super::{Parts, Target, take_mode};

pub static TARGET: Target =
    Target { name: "batch", seeds: LazyLock::new(seeds), mutate_part: mutate, check };

pub const NOW_MS: i64 = 1_800_000_000_000;
/// The position and width of each number in a header.
const FIELDS: [(usize, usize); 10] =
    [(0, 8), (12, 4), (21, 2), (23, 4), (27, 8), (35, 8), (43, 8), (51, 2), (53, 4), (57, 4)];
pub const EPOCH_AT: usize = 12;
const LENGTH_AT: usize = 8;
const CHECKSUM_AT: usize = 17;

/// Has three records, whose contents depend on `sequence`.
pub fn sample(codec: Codec, sequence: i32) -> Bytes {
    let mut builder = BatchBuilder::new(codec).with_producer(ProducerId(7), 0, sequence);
    let (time, value) = (NOW_MS + i64::from(sequence), format!("value {sequence} ").repeat(3));
    builder.push(time, Some(b"a"), Some(value.as_bytes()), &[]);
    builder.push(time + 2, Some(b"b"), None, &[Header { key: b"name", value: Some(b"text") }]);
    builder.push(time + 1, Some(b"a"), Some(b""), &[Header { key: b"", value: None }]);
    builder.finish()
}

fn seeds() -> Vec<Parts> {
    let mut batches = Vec::from(Codec::ALL.map(|codec| sample(codec, 0).to_vec()));
    // Clients send snappy both bare and in blocks, and the builder writes only one of the two.
    let (header, records) = batches[0].split_at(HEADER_BYTES);
    let bare = snap::raw::Encoder::new().compress_vec(records).unwrap();
    let blocks =
        [b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01", &(bare.len() as u32).to_be_bytes()[..], &bare];
    let snappy = [&blocks.concat(), &bare].map(|records| {
        let mut batch = [header, records].concat();
        batch[22] = Codec::Snappy as u8;
        batch
    });
    batches.extend(snappy);
    let modes = [0, 1, 2, 7, 8, 12, 16, 20];
    batches.iter().flat_map(|batch| modes.map(|mode| vec![vec![mode], batch.clone()])).collect()
}

pub fn mutate(batch: &mut Vec<u8>, rng: &mut Rng) {
    if batch.len() <= HEADER_BYTES {
        return mutation::bytes(batch, rng);
    }
    if rng.bool() {
        let (at, width) = FIELDS[rng.usize(..FIELDS.len())];
        return overwrite(batch, at, &mutation::number(width, rng).to_be_bytes()[8 - width..]);
    }
    let mut records = batch.split_off(HEADER_BYTES);
    mutation::bytes(&mut records, rng);
    batch.extend(records);
}

/// Gives a batch the length and the checksum that fit its bytes.
pub fn repair(batch: &mut [u8]) {
    if batch.len() >= HEADER_BYTES {
        overwrite(batch, LENGTH_AT, &((batch.len() - EPOCH_AT) as u32).to_be_bytes());
        let checksum = crc_fast::crc32_iscsi(&batch[CHECKSUM_AT + 4..]);
        overwrite(batch, CHECKSUM_AT, &checksum.to_be_bytes());
    }
}

fn check(mut parts: Parts) {
    let mode = take_mode(&mut parts);
    let tolerance_ms = if mode & 2 == 0 { i64::MAX } else { 1000 };
    let rules = Rules {
        max_batch_bytes: 1 << 20,
        timestamp_type: [TimestampType::CreateTime, TimestampType::LogAppendTime]
            [usize::from(mode & 1)],
        timestamp_before_max_ms: tolerance_ms,
        timestamp_after_max_ms: tolerance_ms,
        require_keys: mode & 2 != 0,
        codec: usize::from(mode >> 2).checked_sub(1).map(|it| Codec::ALL[it % Codec::ALL.len()]),
    };
    for mut sent in parts {
        repair(&mut sent);
        if let Ok(accepted) = record::validate(sent.clone().into(), &rules, NOW_MS) {
            assert_eq!(
                record::validate(accepted.clone(), &rules, NOW_MS).err().filter(|_| mode & 1 == 0),
                None
            );
            check_accepted(&sent, accepted.into());
        }
    }
}

fn check_accepted(sent: &[u8], mut stored: Vec<u8>) {
    let untimed = |batch| contents(batch).into_iter().map(|it| it.2).collect::<Vec<_>>();
    assert_eq!(untimed(&stored), untimed(sent), "validation keeps every record");

    let base = Offset(1 << 40);
    record::stamp(&mut stored, base, LeaderEpoch(3));
    let (batch, all) = (Batch::parse(&stored).unwrap(), contents(&stored));
    let header = batch.header();
    assert!(all.iter().map(|it| it.0.0).eq(base.0..header.next_offset().0));
    assert_eq!(all.iter().map(|it| it.1).fold(-1, i64::max), header.max_timestamp());
    let mut segment = Segment::new(base);
    assert!(segment.can_index(header.last_offset(), header.size()));
    segment.push_after(base, header, 0, NOW_MS);
    assert_eq!(segment.size.0 as usize, stored.len());

    let kept = batch.filtered(Some(NOW_MS), |record| record.offset.0 % 2 == 0).unwrap();
    assert_eq!(contents(&kept), Vec::from_iter(all.into_iter().step_by(2)));
}

/// Each record's offset, its timestamp, and a checksum of the rest.
pub fn contents(bytes: &[u8]) -> Vec<(Offset, i64, u32)> {
    use std::hash::Hash;
    let (batch, mut all) = (Batch::parse(bytes).unwrap(), Vec::new());
    batch.verify_checksum().unwrap();
    let walked = batch.for_each_record(|record| {
        let mut hasher = crc32fast::Hasher::new();
        (record.key, record.value).hash(&mut hasher);
        record.headers().for_each(|header| (header.key, header.value).hash(&mut hasher));
        all.push((record.offset, record.timestamp, hasher.finalize()));
        ControlFlow::<()>::Continue(())
    });
    walked.expect("an accepted batch can be walked");
    all
}
