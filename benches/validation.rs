//! How fast a producer's batch is validated, by its shape and codec.

use std::hint::black_box;

use bytes::Bytes;
use corelog::record::{BatchBuilder, Codec, Rules, TimestampType, validate};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

const NOW_MS: i64 = 1_800_000_000_000;

const RULES: Rules = Rules {
    max_batch_bytes: 1 << 20,
    timestamp_type: TimestampType::CreateTime,
    timestamp_before_max_ms: i64::MAX,
    timestamp_after_max_ms: i64::MAX,
    require_keys: false,
    codec: None,
};

/// Values are words drawn from a small vocabulary, so that every codec has work to do.
fn batch(codec: Codec, records: usize, value_bytes: usize) -> Bytes {
    let mut random = fastrand::Rng::with_seed(1);
    let words: Vec<_> = (0..256).map(|_| random.u64(..).to_le_bytes()).collect();
    let mut builder = BatchBuilder::new(codec);
    for _ in 0..records {
        let text = std::iter::repeat_with(|| words[random.usize(..words.len())]).flatten();
        builder.push(NOW_MS, None, Some(&text.take(value_bytes).collect::<Vec<_>>()), &[]);
    }
    builder.finish()
}

fn validation(criterion: &mut Criterion) {
    for (records, value_bytes) in [(1, 100), (1, 1024), (160, 100), (256, 1024)] {
        let mut group = criterion.benchmark_group(format!("validate {records} x {value_bytes} B"));
        group.throughput(Throughput::Bytes((records * value_bytes) as u64));
        for codec in Codec::ALL {
            let mut batch = batch(codec, records, value_bytes);
            group.bench_function(codec.name(), |bencher| {
                bencher.iter(|| {
                    let sent = black_box(std::mem::take(&mut batch));
                    batch = validate(sent, black_box(&RULES), NOW_MS).expect("the batch is valid");
                });
            });
        }
        group.finish();
    }
}

criterion_group!(benches, validation);
criterion_main!(benches);
