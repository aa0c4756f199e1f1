//! An `.index` and a `.timeindex` file, whose searches must agree with a scan.

use std::sync::LazyLock;

use corelog::ids::{Offset, Position};
use corelog::storage::index::{Index, Peak};

use super::{Parts, Target, mutation};

pub static TARGET: Target =
    Target { name: "index", seeds: LazyLock::new(seeds), mutate_part: mutation::bytes, check };

const BASE: Offset = Offset(1000);
const SIZE: Position = Position(i32::MAX as u32);

fn seeds() -> Vec<Parts> {
    let mut index = Index::new(BASE);
    for entry in 1..6 {
        let offset = BASE + (1 << (5 * entry));
        index.push(offset, Position(1 << (6 * entry)));
        index.push_peak(Peak { timestamp: 1 << (10 * entry), offset });
    }
    vec![<[_; 2]>::from(index.encode()).into()]
}

fn check(parts: Parts) {
    let [offsets, times, ..] = &parts[..] else { return };
    let Some(index) = Index::decode(BASE, SIZE, offsets, times) else { return };
    assert_eq!(index.encode(), (offsets.clone(), times.clone()));

    let number = |bytes: &[u8]| u32::from_be_bytes(bytes.try_into().unwrap());
    let entry = |it: &[u8]| (BASE + number(&it[..4]).into(), Position(number(&it[4..])));
    let entries: Vec<_> = offsets.chunks(8).map(entry).collect();
    assert!(entries.iter().all(|it| it.1 < SIZE));
    let near = entries.iter().flat_map(|it| [it.0 + -1, it.0, it.0 + 1]);
    for offset in near.chain([Offset(0), Offset(i64::MAX)]) {
        assert_eq!(index.floor(offset), entries.iter().copied().rfind(|it| it.0 <= offset));
        assert_eq!(index.ceiling(offset), entries.iter().copied().find(|it| it.0 >= offset));
    }

    let peak = |it: &[u8]| Peak {
        timestamp: i64::from_be_bytes(it[..8].try_into().unwrap()),
        offset: BASE + number(&it[8..]).into(),
    };
    let peaks: Vec<_> = times.chunks(12).map(peak).collect();
    for &Peak { timestamp, offset } in &peaks {
        let mut all = peaks.iter().copied();
        assert_eq!(
            index.first_reaching(timestamp),
            all.clone().find(|it| it.timestamp >= timestamp)
        );
        assert_eq!(index.peak_below(offset), all.rfind(|it| it.offset < offset));
    }
}
