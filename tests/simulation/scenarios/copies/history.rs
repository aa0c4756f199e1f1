//! All that any leader has appended to a partition, by which a replica's log is judged.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::rc::Rc;

use bytes::Bytes;
use corelog::ids::{LeaderEpoch, Offset};
use corelog::record::Batch;
use corelog::storage::{ReadError, Reading};

use super::replica::LogCopy;

#[derive(Default)]
pub struct History(BTreeMap<LeaderEpoch, Reign>);

struct Reign {
    /// The last epoch in its leader's log when it began.
    parent: Option<LeaderEpoch>,
    start: Offset,
    records: BTreeMap<Offset, Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub timestamp: i64,
    pub key: Vec<u8>,
    /// The value's checksum.
    pub value: Option<u32>,
}

pub fn entries(batch: &[u8]) -> Vec<(Offset, Entry)> {
    let mut all = Vec::new();
    let walked = Batch::parse(batch).unwrap().for_each_record(|record| {
        let (key, value) = (record.key.unwrap().to_vec(), record.value.map(crc32fast::hash));
        all.push((record.offset, Entry { timestamp: record.timestamp, key, value }));
        ControlFlow::<()>::Continue(())
    });
    walked.unwrap();
    all
}

/// Each key's value, by the records from `start` on.
pub fn table(batches: &[Bytes], start: Offset) -> BTreeMap<Vec<u8>, Offset> {
    let mut table = BTreeMap::new();
    let all = batches.iter().flat_map(|batch| entries(batch));
    for (offset, entry) in all.filter(|(offset, _)| *offset >= start) {
        match entry.value {
            Some(_) => table.insert(entry.key, offset),
            None => table.remove(&entry.key),
        };
    }
    table
}

impl History {
    pub fn begin(&mut self, epoch: LeaderEpoch, leader: &LogCopy) {
        let outline = leader.log.outline();
        let parent = outline.epochs.last().map(|it| it.0);
        self.0.insert(epoch, Reign { parent, start: outline.end, records: BTreeMap::new() });
    }

    /// `batch` is as its producer has sent it.
    pub fn note(&mut self, epoch: LeaderEpoch, base: Offset, batch: &[u8]) {
        let placed = entries(batch).into_iter().map(|(delta, entry)| (base + delta.0, entry));
        self.0.get_mut(&epoch).unwrap().records.extend(placed);
    }

    /// Checks that the log is one that a leader has had, less only what compaction may take.
    pub async fn audit(&self, copy: &Rc<LogCopy>) {
        let batches = copy.contents().await;
        let outline = copy.log.outline();
        assert!(copy.log.is_writable());
        let mut expected = BTreeMap::new();
        for (index, &(epoch, first)) in outline.epochs.iter().enumerate() {
            let (reign, next) = (&self.0[&epoch], outline.epochs.get(index + 1));
            assert_eq!(first, reign.start, "the start of epoch {epoch} in {outline:?}");
            if let Some((next, _)) = next.filter(|next| next.1 > outline.start) {
                assert_eq!(self.0[next].parent, Some(epoch), "{outline:?}");
            }
            let records = reign.records.range(..next.map_or(outline.end, |next| next.1));
            expected.extend(records.map(|(&offset, entry)| (offset, (epoch, entry.clone()))));
        }
        let mut found = BTreeMap::new();
        for batch in &batches {
            let epoch = Batch::parse(batch).unwrap().header().leader_epoch();
            for (offset, entry) in entries(batch).into_iter().filter(|it| it.0 >= outline.start) {
                assert!(found.last_key_value().is_none_or(|(&last, _)| last < offset));
                assert_eq!(Some(&(epoch, entry.clone())), expected.get(&offset), "at {offset}");
                found.insert(offset, entry.timestamp);
            }
        }
        let whole_from = outline.gaps_below.max(outline.start);
        assert_eq!(found.range(whole_from..).count() as i64, outline.end - whole_from);
        check_lookups(copy, &found).await;
    }
}

/// `found` has the timestamp of each record that the log had a moment ago.
async fn check_lookups(copy: &Rc<LogCopy>, found: &BTreeMap<Offset, i64>) {
    let (world, end) = (&copy.machine.world, copy.log.end_offset());
    let all: Vec<_> = found.iter().map(|(&offset, &timestamp)| (offset, timestamp)).collect();
    let stable_from = || copy.log.outline().gaps_below.max(copy.log.start_offset());
    let Some(&(first, _)) = all.first() else { return };
    let (offset, timestamp) = world.pick(&all);

    let read = copy.read(Reading::new(offset, end, 1, true)).await;
    let by_time = copy.run(async move |it| it.store.find_time(&it.log, timestamp, end).await).await;
    let largest =
        copy.run(async move |it| it.store.find_largest_timestamp(&it.log, end).await).await;
    assert_ne!(read.as_ref().err(), Some(&ReadError::Corrupt));
    if offset >= stable_from() {
        assert!(entries(&read.unwrap().0).iter().any(|it| it.0 == offset));
    }
    if first >= stable_from() {
        let reaching = |timestamp| all.iter().find(|it| it.1 >= timestamp).map(|it| it.0);
        assert_eq!(by_time.unwrap().map(|it| it.offset), reaching(timestamp));
        let peak = all.iter().map(|it| it.1).max().unwrap();
        assert_eq!(largest.unwrap().map(|it| it.offset), reaching(peak));
    }
}
