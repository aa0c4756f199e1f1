//! Lookups in a segment's sparse index, from one that fits a cache line to one of a full segment.

use std::hint::black_box;

use corelog::ids::{Offset, Position};
use corelog::storage::index::{Index, Peak};
use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};

const RECORDS_AN_ENTRY: i64 = 30;
const BYTES_AN_ENTRY: u32 = 4096;

fn index_of(entries: u32) -> Index {
    let mut index = Index::new(Offset(0));
    for entry in 1..=entries {
        let offset = Offset(i64::from(entry) * RECORDS_AN_ENTRY);
        index.push(offset, Position(entry * BYTES_AN_ENTRY));
        index.push_peak(Peak { timestamp: offset.0, offset });
    }
    index
}

fn lookups(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("index");
    for entries in [16, 1 << 10, 1 << 15, 1 << 18] {
        let index = index_of(entries);
        let mut random = fastrand::Rng::with_seed(1);
        let mut key = || random.i64(0..i64::from(entries) * RECORDS_AN_ENTRY);
        group.bench_function(BenchmarkId::new("by offset", entries), |bencher| {
            bencher.iter(|| black_box(&index).floor(Offset(key())));
        });
        group.bench_function(BenchmarkId::new("by time", entries), |bencher| {
            bencher.iter(|| black_box(&index).first_reaching(key()));
        });
    }
    group.finish();
}

criterion_group!(benches, lookups);
criterion_main!(benches);
