//! What clients have sent and been told. Each answer is checked against all earlier ones, and then
//! becomes a promise that later ones must keep.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use corelog::record::{Batch, HEADER_BYTES, batches};
use uuid::Uuid;

use crate::client::{LARGEST_TIMESTAMP, TopicKey};

/// The broker fills in a batch's offset and leader epoch, which lie before this.
const STAMP_BYTES: usize = 16;

#[derive(Default)]
pub struct Model {
    /// Those that have been created, and not yet deleted for certain.
    pub topics: RefCell<Vec<Rc<Topic>>>,
    pub deleted_topics: RefCell<BTreeSet<Uuid>>,
    producer_ids: RefCell<BTreeSet<i64>>,
}

impl Model {
    pub fn producer_id_given(&self, id: i64) {
        assert!(self.producer_ids.borrow_mut().insert(id), "producer id {id} was given twice");
    }
}

pub struct Topic {
    pub key: TopicKey,
    pub partitions: Vec<RefCell<Partition>>,
    /// Its deletion has been asked for, so it may vanish at any time.
    pub doomed: Cell<bool>,
}

impl Topic {
    pub fn new(key: TopicKey, partitions: usize) -> Rc<Self> {
        let partition = |index| {
            let name = format!("{}-{index}", key.name.0);
            RefCell::new(Partition { name, ..Partition::default() })
        };
        let partitions = (0..partitions).map(partition).collect();
        Rc::new(Self { key, partitions, doomed: Cell::new(false) })
    }
}

/// Names a sequence of batches whose order the broker must keep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Writer(pub u64);

#[derive(Default)]
pub struct Partition {
    pub name: String,
    /// In the order in which they were first sent.
    sent: Vec<Sent>,
    /// Places in `sent`, by the part of the header that the broker leaves alone.
    by_header: BTreeMap<Bytes, usize>,
    /// Places in `sent`, by base offset.
    log: BTreeMap<i64, usize>,
    /// The largest end that a client has been told of.
    committed: i64,
}

struct Sent {
    bytes: Bytes,
    writer: Writer,
    timestamps: Vec<i64>,
    /// Its offset, and when a client first learned that.
    stored: Option<(i64, Instant)>,
}

impl Partition {
    pub fn committed(&self) -> i64 {
        self.committed
    }

    /// The offset below which every batch is known.
    pub fn known_end(&self) -> i64 {
        self.known_records().count() as i64
    }

    /// When a client first learned of a batch at or after `offset`.
    pub fn known_since(&self, offset: i64) -> Option<Instant> {
        self.log.range(offset..).filter_map(|(_, &it)| Some(self.sent[it].stored?.1)).min()
    }

    /// Records a batch before it is first sent. No other may have the same bytes.
    pub fn sending(&mut self, bytes: &Bytes, writer: Writer) {
        let mut timestamps = Vec::new();
        let note = |record: corelog::record::Record<'_>| {
            timestamps.push(record.timestamp);
            ControlFlow::<()>::Continue(())
        };
        Batch::parse(bytes).unwrap().for_each_record(note).unwrap();
        let header = bytes.slice(STAMP_BYTES..HEADER_BYTES);
        assert!(self.by_header.insert(header, self.sent.len()).is_none());
        self.sent.push(Sent { bytes: bytes.clone(), writer, timestamps, stored: None });
    }

    /// A client was told, by an acknowledgement or a fetch, that the batch is at `offset`.
    pub fn stored(&mut self, bytes: &[u8], offset: i64, now: Instant) {
        let name = &self.name;
        let place = self.by_header.get(&bytes[STAMP_BYTES..HEADER_BYTES]).copied();
        let place = place.filter(|&it| self.sent[it].bytes[STAMP_BYTES..] == bytes[STAMP_BYTES..]);
        let place = place.unwrap_or_else(|| panic!("{name}: nobody sent the batch at {offset}"));
        let batch = &self.sent[place];
        if let Some((known, _)) = batch.stored {
            return assert_eq!(offset, known, "{name}: a batch has moved, or is there twice");
        }
        let end = offset + batch.timestamps.len() as i64;
        if let Some((&base, &other)) = self.log.range(..end).next_back() {
            let other_end = base + self.sent[other].timestamps.len() as i64;
            assert!(other_end <= offset, "{name}: the batch at {base} was replaced at {offset}");
        }
        for (other, sent) in self.sent.iter().enumerate() {
            if let Some((base, _)) = sent.stored.filter(|_| sent.writer == batch.writer) {
                let in_order = (other < place) == (base < offset);
                assert!(in_order, "{name}: the batches at {base} and {offset} are out of order");
            }
        }
        self.sent[place].stored = Some((offset, now));
        self.log.insert(offset, place);
        self.committed = self.committed.max(end);
    }

    /// A request that was sent when `promised` was committed has been told where the log ends.
    pub fn ends_at(&mut self, end: i64, promised: i64) {
        assert!(end >= promised, "{}: the log ends at {end}, but had {promised}", self.name);
        self.committed = self.committed.max(end);
    }

    /// Checks records that were read from `offset`, and returns the offset after them.
    pub fn read(&mut self, offset: i64, records: &[u8], now: Instant) -> i64 {
        let (mut next, mut bytes) = (offset, 0);
        for batch in batches(records) {
            let (base, end) = (batch.header().base_offset().0, batch.header().next_offset().0);
            let follows = if bytes == 0 { (base..end).contains(&next) } else { base == next };
            assert!(follows, "{}: expected offset {next}, got {base}..{end}", self.name);
            self.stored(batch.bytes(), base, now);
            (next, bytes) = (end, bytes + batch.bytes().len());
        }
        assert_eq!(bytes, records.len(), "{}: stray bytes follow offset {next}", self.name);
        next
    }

    /// Checks the offset and timestamp that a search for `time` found, in a log that reached at
    /// least `promised`. Every batch that was there by the time of the answer must be known.
    pub fn found(&self, time: i64, answer: (i64, i64), promised: i64) {
        const NOTHING: (i64, i64) = (-1, -1);
        let seen = self.known_records().take(promised.max(answer.0 + 1) as usize);
        let expected = match time {
            LARGEST_TIMESTAMP => seen.min_by_key(|&(_, timestamp)| -timestamp),
            _ => { seen }.find(|&(_, timestamp)| timestamp >= time),
        };
        assert_eq!(answer, expected.unwrap_or(NOTHING), "{}: a search for {time}", self.name);
    }

    /// The offsets and timestamps, up to the first batch that no client has seen.
    fn known_records(&self) -> impl Iterator<Item = (i64, i64)> {
        let timestamps = |place: usize| self.sent[place].timestamps.iter().copied();
        let records = self.log.iter().flat_map(move |(&base, &it)| (base..).zip(timestamps(it)));
        (0..).zip(records).map_while(|(offset, record)| (record.0 == offset).then_some(record))
    }
}
