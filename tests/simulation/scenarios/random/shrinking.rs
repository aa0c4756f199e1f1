//! Retention, DeleteRecords and compaction shrink one log while it is written, read and crashed.
//!
//! There is one writer, with one batch in flight, so the model knows every record's offset.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use corelog::ids::ProducerId;
use corelog::record::{BatchBuilder, Codec, Header, batches};
use corelog::storage::layout::{DRAFT, LOG, OFFSET_INDEX};
use futures_lite::FutureExt;
use futures_util::future::join_all;
use kafka_protocol::ResponseError::OffsetOutOfRange;
use kafka_protocol::messages::create_topics_request::CreatableTopicConfig;

use super::{RUNS_A_SEED, Stage, excused, for_each_seed};
use crate::client::{Client, EARLIEST, Failure, LATEST, Outcome, TopicKey, create_request};
use crate::machine::{Step, World, simulate};

const LONG_MS: i64 = 100_000;

#[test]
fn compaction_keeps_each_keys_last_value_at_its_offset() {
    for_each_seed(0..12, |seed| simulate(seed, async |world| play(world, "compact").await));
}

#[test]
fn compaction_and_retention_delete_only_what_they_may() {
    for_each_seed(12..20, |seed| simulate(seed, async |world| play(world, "compact,delete").await));
}

#[test]
fn retention_deletes_only_what_it_may() {
    for_each_seed(20..26, |seed| simulate(seed, async |world| play(world, "delete").await));
}

/// With the writer at rest, nothing else flushes what compaction may have forgotten to.
#[test]
fn compaction_survives_a_power_cut_after_any_rename() {
    let play = async |world: Rc<World>| {
        let stage = Stage::new(world.clone());
        stage.broker.start().await.unwrap();
        let log = Log::create(&stage, "compact").await;
        for _ in 0..4 {
            log.write(&stage).await;
            let cut = async {
                stage.broker.disk.steps(&[Step::Rename], world.between(1..=5)).await;
                stage.broker.disk.steps(&Step::ALL, world.between(1..=4)).await;
            };
            cut.or(world.sleep(Duration::from_millis(2 * LONG_MS as u64))).await;
            stage.broker.cut_power();
            stage.broker.start().await.unwrap();
            log.check_nothing_has_come_back(&log.read(&stage).await.unwrap());
        }
    };
    (0..60).for_each(|seed| _ = simulate(seed, play));
}

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    key: usize,
    value: Option<Vec<u8>>,
    timestamp: i64,
}

struct Log {
    topic: TopicKey,
    compact: bool,
    retention_ms: Option<i64>,
    min_lag_ms: i64,
    tombstone_ms: i64,
    keys: usize,
    /// By offset, each with when it was first sent. Those from `acknowledged` on are in flight.
    entries: RefCell<Vec<(Entry, i64)>>,
    acknowledged: Cell<i64>,
    unacknowledged: RefCell<Option<Bytes>>,
    /// Each producer's next sequence, and the offset of its last batch.
    producers: RefCell<BTreeMap<i64, (i32, i64)>>,
    /// The highest start that DeleteRecords has asked for, and that it has been granted.
    start_asked: Cell<i64>,
    start_granted: Cell<i64>,
}

/// What one reading of the whole log has found.
#[derive(Default)]
struct Seen {
    offsets: Vec<i64>,
    batches: Vec<i64>,
    start: i64,
    end: i64,
}

async fn play(world: Rc<World>, policy: &str) {
    let stage = Stage::new(world.clone());
    stage.broker.start().await.unwrap();
    let log = Rc::new(Log::create(&stage, policy).await);
    stage.broker.kill();

    let (writer, reader, deleter) = (log.clone(), log.clone(), log.clone());
    let mut clients = vec![
        stage.cast(async move |stage| writer.write(stage).await),
        stage.cast(async move |stage| _ = reader.read(stage).await),
    ];
    if policy.contains("delete") {
        clients.push(stage.cast(async move |stage| deleter.delete_records(stage).await));
    }
    for _ in 0..RUNS_A_SEED {
        stage.start().await;
        stage.let_run().await;
        stage.end_run().await;
    }
    stage.start().await;
    stage.over.set(true);
    join_all(clients).await;
    log.write(&stage).await;
    log.check_nothing_has_come_back(&log.read(&stage).await.unwrap());

    world.sleep(Duration::from_millis(4 * LONG_MS as u64)).await;
    for _ in 0..2 {
        log.check_settled(&stage, &log.read(&stage).await.unwrap());
        stage.broker.cut_power();
        stage.broker.start().await.unwrap();
    }
}

impl Log {
    async fn create(stage: &Stage, policy: &str) -> Self {
        let world = &stage.world;
        let draw_ms = || world.scale(1..=LONG_MS as usize) as i64 - 1;
        let retention_ms = (policy.contains("delete") && world.one_in(2)).then(draw_ms);
        let (min_lag_ms, tombstone_ms) = (if world.one_in(3) { draw_ms() } else { 0 }, draw_ms());
        let settings = [
            ("cleanup.policy", policy.to_owned()),
            ("segment.bytes", world.scale(8 << 10..=100 << 10).to_string()),
            ("segment.ms", (1 + draw_ms()).to_string()),
            ("index.interval.bytes", world.scale(1..=4 << 10).to_string()),
            ("retention.ms", retention_ms.unwrap_or(-1).to_string()),
            ("delete.retention.ms", tombstone_ms.to_string()),
            ("min.compaction.lag.ms", min_lag_ms.to_string()),
            ("max.compaction.lag.ms", LONG_MS.to_string()),
            ("min.cleanable.dirty.ratio", world.pick(&["0", "0.1", "0.5"]).to_owned()),
        ];
        world.note(format_args!("{settings:?}"));
        let mut request = create_request("log", 1, &[]);
        request.topics[0].configs.extend(settings.map(|(name, value)| {
            CreatableTopicConfig::default().with_name(name.into()).with_value(Some(value.into()))
        }));
        Self {
            topic: stage.broker.connect().await.create(&request).await.unwrap(),
            compact: policy.contains("compact"),
            retention_ms,
            min_lag_ms,
            tombstone_ms,
            keys: world.scale(2..=200),
            entries: RefCell::default(),
            acknowledged: Cell::new(0),
            unacknowledged: RefCell::default(),
            producers: RefCell::default(),
            start_asked: Cell::new(0),
            start_granted: Cell::new(0),
        }
    }

    async fn write(&self, stage: &Stage) {
        let (world, mut client) = (&stage.world, stage.broker.connect().await);
        if self.producers.borrow().is_empty() || world.one_in(5) {
            let Some(id) = excused(client.new_producer_id().await, &client, None) else { return };
            self.producers.borrow_mut().insert(id, (0, -1));
        }
        for _ in 0..world.scale(1..=12) {
            let batch = self.unacknowledged.take().unwrap_or_else(|| self.new_batch(world));
            let Some(offset) = excused(client.produce(&self.topic, 0, &batch).await, &client, None)
            else {
                return drop(self.unacknowledged.replace(Some(batch)));
            };
            assert_eq!(offset, self.acknowledged.replace(self.entries.borrow().len() as i64));
        }
    }

    fn new_batch(&self, world: &World) -> Bytes {
        let (mut entries, mut producers) = (self.entries.borrow_mut(), self.producers.borrow_mut());
        let (&id, (sequence, last_batch)) = producers.iter_mut().next_back().unwrap();
        let codec = if world.one_in(4) { world.pick(&Codec::ALL) } else { Codec::None };
        let mut builder = BatchBuilder::new(codec).with_producer(ProducerId(id), 0, *sequence);
        *last_batch = entries.len() as i64;
        for _ in 0..world.scale(1..=16) {
            let key = world.scale(1..=self.keys);
            let value = (!world.one_in(6))
                .then(|| world.random().to_le_bytes().repeat(world.scale(1..=40)));
            let timestamp = world.wall_clock_ms() - world.scale(1..=1_000_000) as i64;
            let header =
                Header { key: b"offset", value: Some(&(entries.len() as i64).to_le_bytes()) };
            builder.push(timestamp, Some(&key.to_le_bytes()), value.as_deref(), &[header]);
            entries.push((Entry { key, value, timestamp }, world.wall_clock_ms()));
            *sequence += 1;
        }
        builder.finish()
    }

    async fn delete_records(&self, stage: &Stage) {
        let (world, mut client) = (&stage.world, stage.broker.connect().await);
        if world.one_in(10) {
            let (from, end) = (self.start_asked.get() as usize, self.acknowledged.get() as usize);
            let start = (from + world.scale(1..=end - from + 1) - 1) as i64;
            self.start_asked.set(start);
            if excused(client.delete_records(&self.topic, 0, start).await, &client, None).is_some()
            {
                self.start_granted.set(start);
            }
        }
    }

    /// Reads and checks the whole log, unless the broker fails with a reason.
    async fn read(&self, stage: &Stage) -> Option<Seen> {
        let mut client = stage.broker.connect().await;
        let (granted, acknowledged) = (self.start_granted.get(), self.acknowledged.get());
        let seen = match self.read_to_end(&stage.world, &mut client).await {
            Err(Failure::Refused(OffsetOutOfRange)) => {
                assert!(self.retention_ms.is_some() || self.start_asked.get() > granted);
                return None;
            }
            outcome => excused(outcome, &client, None)?,
        };
        assert!(seen.start >= granted, "deleted records are back, from {}", seen.start);
        assert!(seen.end >= acknowledged, "the log ends at {}, not {acknowledged}", seen.end);
        self.check_absences(&seen, stage.world.wall_clock_ms());
        Some(seen)
    }

    async fn read_to_end(&self, world: &World, client: &mut Client) -> Outcome<Seen> {
        let mut next = client.find(&self.topic, 0, EARLIEST).await?.0;
        let mut seen = Seen::default();
        loop {
            let result = client.fetch(&self.topic, 0, next, world.scale(2000..=1 << 20)).await?;
            let records = result.records.unwrap();
            if records.is_empty() && next < result.high_watermark {
                // Records that came during the fetch may have replaced all that it could see.
                let end = client.find(&self.topic, 0, LATEST).await?.0;
                assert!(self.compact && end > result.high_watermark, "stuck at {next}");
            }
            for batch in batches(&records) {
                batch.verify_checksum().unwrap();
                assert!(batch.header().next_offset().0 > next, "a batch before {next} is served");
                let check = |record: corelog::record::Record<'_>| {
                    let offset = record.offset.0;
                    let key = usize::from_le_bytes(record.key.unwrap().try_into().unwrap());
                    let (value, timestamp) = (record.value.map(<[u8]>::to_vec), record.timestamp);
                    assert_eq!(
                        Entry { key, value, timestamp },
                        self.entries.borrow()[offset as usize].0
                    );
                    assert_eq!(
                        record.headers().next().unwrap().value.unwrap(),
                        offset.to_le_bytes()
                    );
                    seen.offsets.extend((offset >= next).then_some(offset));
                    ControlFlow::<()>::Continue(())
                };
                batch.for_each_record(check).unwrap();
                seen.batches.push(batch.header().base_offset().0);
                next = batch.header().next_offset().0;
            }
            if next >= result.high_watermark {
                break;
            }
        }
        // What the start passed during the reading may have been missed.
        (seen.start, seen.end) = (client.find(&self.topic, 0, EARLIEST).await?.0, next);
        Ok(seen)
    }

    /// Whatever is missing must have had a reason to go.
    fn check_absences(&self, seen: &Seen, now_ms: i64) {
        let entries = self.entries.borrow();
        let last: BTreeMap<_, _> =
            (0..).zip(entries.iter()).map(|(at, (it, _))| (it.key, at)).collect();
        for (offset, (entry, sent_ms)) in (0..seen.end).zip(entries.iter()) {
            let age_ms = now_ms - sent_ms;
            let may_be_missing = if offset < seen.start {
                offset < self.start_asked.get() || self.retention_ms.is_some_and(|ms| age_ms > ms)
            } else {
                let expired_tombstone = entry.value.is_none() && age_ms >= self.tombstone_ms;
                self.compact
                    && age_ms >= self.min_lag_ms
                    && (last[&entry.key] > offset || expired_tombstone)
            };
            let is_there = offset >= seen.start && seen.offsets.binary_search(&offset).is_ok();
            assert!(is_there || may_be_missing, "offset {offset} is lost: {entry:?}");
        }
        for (id, &(_, batch)) in self.producers.borrow().iter() {
            let is_due = (seen.start..seen.end).contains(&batch);
            assert!(!is_due || seen.batches.contains(&batch), "producer {id}'s last batch is gone");
        }
    }

    /// A reader that has reached the end must not hold a value that a tombstone has deleted.
    fn check_nothing_has_come_back(&self, seen: &Seen) {
        let entries = self.entries.borrow();
        let values = |offsets: &mut dyn Iterator<Item = i64>| {
            let visible = offsets.filter(|&at| at >= seen.start).map(|at| &entries[at as usize].0);
            let mut table: BTreeMap<_, _> = visible.map(|it| (it.key, it.value.clone())).collect();
            table.retain(|_, value| value.is_some());
            table
        };
        assert_eq!(values(&mut seen.offsets.iter().copied()), values(&mut (0..seen.end)));
    }

    /// After a long rest all that may go has gone, files included.
    fn check_settled(&self, stage: &Stage, seen: &Seen) {
        self.check_nothing_has_come_back(seen);
        let (entries, disk) = (self.entries.borrow(), &stage.broker.disk);
        assert_eq!(seen.end, entries.len() as i64);
        assert!(self.retention_ms.is_none() || seen.start == seen.end, "old records are left");
        if self.compact {
            let mut keys = BTreeMap::new();
            for &offset in &seen.offsets {
                let entry = &entries[offset as usize].0;
                assert!(entry.value.is_some(), "the tombstone at {offset} is left");
                assert_eq!(
                    keys.insert(entry.key, offset),
                    None,
                    "key {} is there twice",
                    entry.key
                );
            }
        }
        let segments = disk.find("/", LOG);
        let ends_below_start = |pair: &[std::path::PathBuf]| {
            pair[1].file_stem().unwrap().to_str().unwrap().parse::<i64>().unwrap() <= seen.start
        };
        assert!(!segments.windows(2).any(ends_below_start), "{segments:?} from {}", seen.start);
        assert!(!segments.is_empty() && disk.find("/", DRAFT).is_empty());
        let indexes = disk.find("/", OFFSET_INDEX);
        assert!(indexes.iter().all(|index| segments.contains(&index.with_extension(LOG))));
    }
}
