//! Reading, building and validating batches, against Kafka's own files and seeded random input.

use std::ops::ControlFlow;

use bytes::Bytes;
use corelog::ids::{LeaderEpoch, Offset, ProducerId};
use corelog::record::{
    Batch, BatchBuilder, BatchError, BatchHeader, Codec, HEADER_BYTES, Header, Rules,
    TimestampType, batches, stamp, validate,
};
use kafka_protocol::ResponseError::{
    self, CorruptMessage, InvalidRecord, InvalidTimestamp, MessageTooLarge,
    UnsupportedCompressionType,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

const NOW_MS: i64 = 1_800_000_000_000;

const RULES: Rules = Rules {
    max_batch_bytes: 1 << 20,
    timestamp_type: TimestampType::CreateTime,
    timestamp_before_max_ms: i64::MAX,
    timestamp_after_max_ms: i64::MAX,
    require_keys: false,
    codec: None,
};

// Where the header's fields lie.
const LENGTH: usize = 8;
const MAGIC: usize = 16;
const CRC: usize = 17;
const ATTRIBUTES: usize = 21;
const LAST_OFFSET_DELTA: usize = 23;
const MAX_TIMESTAMP: usize = 35;
const PRODUCER_ID: usize = 43;
const COUNT: usize = 57;

type Field = Option<Vec<u8>>;
/// A timestamp, a key, a value and headers.
type Owned = (i64, Field, Field, Vec<(Vec<u8>, Field)>);

fn build(codec: Codec, records: &[Owned]) -> Bytes {
    let mut builder = BatchBuilder::new(codec);
    for (timestamp, key, value, headers) in records {
        let headers: Vec<_> =
            headers.iter().map(|(key, value)| Header { key, value: value.as_deref() }).collect();
        builder.push(*timestamp, key.as_deref(), value.as_deref(), &headers);
    }
    builder.finish()
}

fn read(batch: &[u8]) -> Result<Vec<Owned>, BatchError> {
    let batch = Batch::parse(batch)?;
    batch.verify_checksum()?;
    let own = |field: Option<&[u8]>| field.map(<[u8]>::to_vec);
    let mut records = Vec::new();
    batch.for_each_record(|record| {
        let headers = record.headers().map(|h| (h.key.to_vec(), own(h.value))).collect();
        records.push((record.timestamp, own(record.key), own(record.value), headers));
        ControlFlow::<()>::Continue(())
    })?;
    Ok(records)
}

fn keyed_at(timestamps: &[i64]) -> Vec<Owned> {
    timestamps.iter().map(|&at| (at, Some(b"k".into()), Some(vec![7; 500]), vec![])).collect()
}

fn sample(codec: Codec) -> Bytes {
    build(codec, &keyed_at(&[NOW_MS - 1, NOW_MS + 5, NOW_MS]))
}

/// Overwrites bytes and mends the CRC, as a faulty client would.
fn patched(batch: &[u8], at: usize, bytes: &[u8]) -> Bytes {
    let mut batch = batch.to_vec();
    batch[at..][..bytes.len()].copy_from_slice(bytes);
    let crc = crc_fast::crc32_iscsi(&batch[ATTRIBUTES..]);
    batch[CRC..ATTRIBUTES].copy_from_slice(&crc.to_be_bytes());
    batch.into()
}

/// A batch that states `count` records and holds these bytes.
fn holding(count: usize, records: &[u8]) -> Bytes {
    let header = build(Codec::None, &keyed_at(&vec![NOW_MS; count]));
    let batch = [&header[..HEADER_BYTES], records].concat();
    patched(&batch, LENGTH, &(batch.len() as i32 - 12).to_be_bytes())
}

fn refusal(batch: Bytes, rules: &Rules) -> (ResponseError, Option<i32>) {
    let rejection = validate(batch, rules, NOW_MS).unwrap_err();
    (rejection.error, rejection.record)
}

fn kafka_log() -> Vec<u8> {
    let segment =
        |base: i64| std::fs::read(format!("tests/kafka-files/orders-0/{base:020}.log")).unwrap();
    [segment(0), segment(380)].concat()
}

#[test]
fn every_record_that_kafka_wrote_is_read() {
    let log = kafka_log();
    let mut next = Offset(0);
    for batch in batches(&log) {
        assert_eq!(batch.verify_checksum(), Ok(()));
        assert_eq!(batch.header().base_offset(), next);
        let gap = batch.for_each_record(|record| {
            if record.offset != next {
                return ControlFlow::Break(record.offset);
            }
            next = next + 1;
            ControlFlow::Continue(())
        });
        assert_eq!(gap, Ok(None));
        assert_eq!(batch.header().next_offset(), next);
    }
    assert_eq!(next, Offset(1004));
    assert!(Codec::ALL.iter().all(|&codec| batches(&log).any(|b| b.header().codec() == codec)));

    let (timestamp, key, value, headers) = read(&log).unwrap().remove(1);
    assert_eq!((timestamp, key), (1798876520878, Some(b"k1".into())));
    assert!(value.unwrap().starts_with(b"order 1 996ad860"));
    assert_eq!(headers, [(b"codec".into(), Some(b"none".into()))]);
}

#[test]
fn what_kafka_accepted_passes_without_a_copy() {
    for batch in batches(&kafka_log()).filter(|batch| !batch.header().is_control()) {
        let mut sent = batch.bytes().to_vec();
        stamp(&mut sent, Offset(0), LeaderEpoch(-1));
        let sent = Bytes::from(sent);
        let address = sent.as_ptr();
        let accepted = validate(sent, &RULES, NOW_MS).unwrap();
        assert!(accepted.as_ptr() == address && accepted.is_unique());
    }
}

#[test]
fn the_builder_writes_the_bytes_that_kafka_wrote() {
    let log = kafka_log();
    let original = Batch::parse(&log).unwrap();
    let header = original.header();
    let mut builder = BatchBuilder::new(Codec::None).with_producer(
        header.producer_id().unwrap(),
        header.producer_epoch(),
        header.base_sequence(),
    );
    let copied = original.for_each_record(|record| {
        let headers: Vec<_> = record.headers().collect();
        builder.push(record.timestamp, record.key, record.value, &headers);
        ControlFlow::<()>::Continue(())
    });
    assert_eq!((copied, builder.size()), (Ok(None), header.size()));
    let mut built = builder.finish().to_vec();
    stamp(&mut built, header.base_offset(), header.leader_epoch());
    assert_eq!(built, original.bytes());
}

#[test]
fn a_cut_batch_is_truncated_and_ends_the_iteration() {
    let batch = sample(Codec::None);
    assert_eq!(BatchHeader::parse(&batch[..HEADER_BYTES - 1]), Err(BatchError::Truncated));
    assert_eq!(BatchHeader::parse(&batch[..HEADER_BYTES]).unwrap().size(), batch.len());
    let cut = &batch[..batch.len() - 1];
    assert_eq!(Batch::parse(cut).unwrap_err(), BatchError::Truncated);
    assert_eq!(batches(&[&batch, &batch, cut].concat()).count(), 2);
}

#[test]
fn offsets_that_would_overflow_are_refused() {
    let at = |base: i64| patched(&sample(Codec::None), 0, &base.to_be_bytes());
    assert_eq!(BatchHeader::parse(&at(i64::MAX - 3)).unwrap().next_offset(), Offset(i64::MAX));
    assert!(matches!(BatchHeader::parse(&at(i64::MAX - 2)), Err(BatchError::Offsets { .. })));
}

#[test]
fn sequences_wrap_to_zero() {
    let mut builder = BatchBuilder::new(Codec::None).with_producer(ProducerId(0), 0, i32::MAX - 1);
    (0..3).for_each(|_| builder.push(0, None, None, &[]));
    assert_eq!(BatchHeader::parse(&builder.finish()).unwrap().last_sequence(), 0);
    assert_eq!(BatchHeader::parse(&sample(Codec::None)).unwrap().last_sequence(), -1);
}

#[test]
fn codecs_have_kafkas_names() {
    assert_eq!(Codec::ALL.map(|c| c.to_string()), ["none", "gzip", "snappy", "lz4", "zstd"]);
    assert_eq!(Codec::ALL.map(|codec| codec.name().parse::<Codec>().unwrap()), Codec::ALL);
    assert_eq!("uncompressed".parse::<Codec>().unwrap(), Codec::None);
    assert!("producer".parse::<Codec>().is_err());
}

#[test]
fn a_faulty_header_gets_its_error_code() {
    let good = sample(Codec::None);
    let with = |at, bytes: &[u8]| patched(&good, at, bytes);
    let mut flipped = good.to_vec();
    flipped[100] ^= 1;
    for (fault, batch, error) in [
        ("no bytes", Bytes::new(), InvalidRecord),
        ("cut short", good.slice(..100), InvalidRecord),
        ("two batches", good.repeat(2).into(), InvalidRecord),
        ("a surplus byte", [&good[..], &[0]].concat().into(), InvalidRecord),
        ("an old format", with(MAGIC, &[1]), InvalidRecord),
        ("an unknown format", with(MAGIC, &[3]), CorruptMessage),
        ("a short length", with(LENGTH, &48_i32.to_be_bytes()), CorruptMessage),
        ("a negative length", with(LENGTH, &[0xff; 4]), CorruptMessage),
        ("a flipped bit", flipped.into(), CorruptMessage),
        ("a base offset", with(0, &1_i64.to_be_bytes()), InvalidRecord),
        ("a negative range", with(LAST_OFFSET_DELTA, &[0xff; 4]), InvalidRecord),
        ("a wrong count", with(COUNT, &2_i32.to_be_bytes()), InvalidRecord),
        ("no records", BatchBuilder::new(Codec::None).finish(), InvalidRecord),
        ("a control batch", with(ATTRIBUTES, &[0, 0x30]), InvalidRecord),
        ("a producer without a sequence", with(PRODUCER_ID, &[0; 8]), InvalidRecord),
        ("an unknown codec", with(ATTRIBUTES, &[0, 5]), UnsupportedCompressionType),
        ("a false codec", with(ATTRIBUTES, &[0, 1]), InvalidRecord),
    ] {
        assert_eq!(refusal(batch, &RULES), (error, None), "{fault}");
    }
}

#[test]
fn a_malformed_record_is_named() {
    // Length, attributes, timestamp delta, offset delta, key, value, headers; 2n stands for n.
    let first = [12, 0, 0, 0, 1, 1, 0];
    let with = |second: &[u8]| holding(2, &[&first, second].concat());
    assert!(validate(with(&[16, 0, 0, 2, 1, 1, 2, 0, 1]), &RULES, NOW_MS).is_ok());
    for (fault, second) in [
        ("missing", &[][..]),
        ("longer than the batch", &[14, 0, 0, 2, 1, 1, 0]),
        ("longer than its fields", &[14, 0, 0, 2, 1, 1, 0, 0]),
        ("a repeated offset", &first),
        ("an offset beyond the batch", &[12, 0, 0, 4, 1, 1, 0]),
        ("a key beyond the record", &[12, 0, 0, 2, 20, 1, 0]),
        ("a key of -2 bytes", &[12, 0, 0, 2, 3, 1, 0]),
        ("a negative number of headers", &[12, 0, 0, 2, 1, 1, 1]),
        ("a missing header", &[12, 0, 0, 2, 1, 1, 2]),
        ("a null header key", &[16, 0, 0, 2, 1, 1, 2, 1, 1]),
    ] {
        assert_eq!(refusal(with(second), &RULES), (InvalidRecord, Some(1)), "{fault}");
    }
    assert_eq!(refusal(holding(1, &first.repeat(2)), &RULES), (InvalidRecord, None));
}

#[test]
fn the_size_limit_holds_before_and_after_recompression() {
    let batch = sample(Codec::Zstd);
    let exact = Rules { max_batch_bytes: batch.len(), ..RULES };
    assert!(validate(batch.clone(), &exact, NOW_MS).is_ok());
    let smaller = Rules { max_batch_bytes: batch.len() - 1, ..RULES };
    assert_eq!(refusal(batch.clone(), &smaller), (MessageTooLarge, None));
    assert_eq!(
        refusal(batch, &Rules { codec: Some(Codec::None), ..exact }),
        (MessageTooLarge, None)
    );
}

#[test]
fn create_times_must_be_in_range_or_absent() {
    let rules = Rules { timestamp_before_max_ms: 10, timestamp_after_max_ms: 20, ..RULES };
    let at = |timestamps: &[i64]| build(Codec::Lz4, &keyed_at(timestamps));
    assert!(validate(at(&[NOW_MS - 10, -1, NOW_MS + 20]), &rules, NOW_MS).is_ok());
    assert_eq!(refusal(at(&[NOW_MS, NOW_MS - 11]), &rules), (InvalidTimestamp, Some(1)));
    assert_eq!(refusal(at(&[NOW_MS + 21]), &rules), (InvalidTimestamp, Some(0)));
    let append_time = Rules { timestamp_type: TimestampType::LogAppendTime, ..rules };
    assert!(validate(at(&[0]), &append_time, NOW_MS).is_ok());
}

#[test]
fn a_missing_key_is_refused_but_a_bad_timestamp_is_reported_first() {
    let mut records = keyed_at(&[NOW_MS, NOW_MS, 0]);
    records[1].1 = None;
    let batch = build(Codec::None, &records);
    let compacted = Rules { require_keys: true, ..RULES };
    assert_eq!(refusal(batch.clone(), &compacted), (InvalidRecord, Some(1)));
    let strict = Rules { timestamp_before_max_ms: 10, ..compacted };
    assert_eq!(refusal(batch, &strict), (InvalidTimestamp, Some(2)));
}

#[test]
fn an_unset_or_wrong_largest_timestamp_is_corrected() {
    for codec in Codec::ALL {
        for stated in [-1, NOW_MS, i64::MAX] {
            let sent = patched(&sample(codec), MAX_TIMESTAMP, &stated.to_be_bytes());
            assert_eq!(validate(sent, &RULES, NOW_MS), Ok(sample(codec)), "{codec}");
        }
    }
}

#[test]
fn log_append_time_is_the_brokers_to_set() {
    let rules = Rules { timestamp_type: TimestampType::LogAppendTime, ..RULES };
    for codec in Codec::ALL {
        let stored = validate(sample(codec), &rules, 42).unwrap();
        assert_eq!(read(&stored), Ok(keyed_at(&[42; 3])));
        assert_eq!(refusal(stored.clone(), &rules), (InvalidTimestamp, None));
        assert_eq!(validate(stored, &RULES, NOW_MS), Ok(sample(codec)));
    }
}

fn any_records() -> impl Strategy<Value = Vec<Owned>> {
    let bytes = || vec(0..4_u8, 0..150);
    let field = || proptest::option::of(bytes());
    vec((-1..i64::MAX, field(), field(), vec((bytes(), field()), 0..3)), 1..8)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn records_survive_building_and_recompression(
        records in any_records(),
        sent in select(&Codec::ALL),
        stored in select(&Codec::ALL),
    ) {
        let rules = Rules { codec: Some(stored), ..RULES };
        let batch = validate(build(sent, &records), &rules, NOW_MS).unwrap();
        prop_assert_eq!(&batch, &build(stored, &records));
        prop_assert_eq!(read(&batch), Ok(records));
    }

    #[test]
    fn a_mutated_batch_is_refused_or_readable(
        records in any_records(),
        codec in select(&Codec::ALL),
        mutations in vec(any::<(Index, u8)>(), 40),
    ) {
        let batch = build(codec, &records);
        for (at, byte) in mutations {
            let mutated = patched(&batch, at.index(batch.len()), &[byte]);
            let readable = read(&mutated).is_ok();
            if let Ok(accepted) = validate(mutated, &RULES, NOW_MS) {
                prop_assert!(readable);
                prop_assert_eq!(read(&accepted).unwrap().len(), records.len());
            }
        }
    }
}
