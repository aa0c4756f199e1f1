//! What clients have sent to one partition of a cluster, and have been told of it. Each answer is
//! checked against all earlier ones. It goes by records, since compaction takes batches apart.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};
use std::rc::Rc;

use bytes::Bytes;
use corelog::ids::{PartitionId, TopicId};
use corelog::record::{BatchBuilder, Header, Record, batches};
use kafka_protocol::ResponseError::OffsetOutOfRange;

use super::{Caller, Cluster};
use crate::client::{Client, EARLIEST, Failure, LATEST, Outcome, TopicKey};

/// Those of one writer, in the order in which the partition must have them.
pub type Numbers = Range<usize>;

/// Records that share keys have those up to this.
const SHARED_KEYS: usize = 20;

pub struct Ledger {
    pub topic: TopicKey,
    pub id: PartitionId,
    cluster: Rc<Cluster>,
    name: String,
    /// By the number that each has in a header.
    sent: RefCell<Vec<Sent>>,
    /// The number of the record at each offset that a client has learned of.
    log: RefCell<BTreeMap<i64, usize>>,
    /// The offset of each of those, by writer and number.
    offsets: RefCell<BTreeMap<(u64, usize), i64>>,
    /// The keys of tombstones that may have been stored, and then purged before anyone saw them.
    doubtful_keys: RefCell<BTreeSet<u64>>,
    /// The highest end that a client has been told of.
    end: Cell<i64>,
    /// The highest start that DeleteRecords has granted.
    start: Cell<i64>,
    /// The highest that it has been asked for.
    asked_start: Cell<i64>,
}

struct Sent {
    writer: u64,
    key: u64,
    value: Option<Vec<u8>>,
}

impl Ledger {
    /// One for each of the topic's partitions; none if it has been deleted already.
    pub fn all(cluster: &Rc<Cluster>, key: &TopicKey) -> Vec<Rc<Self>> {
        let image = cluster.image();
        let Some(topic) = image.topic_by_id(TopicId(key.id)) else { return Vec::new() };
        let ledger = |id: PartitionId| Self::new(cluster, key, id.index);
        topic.partition_ids().map(ledger).collect()
    }

    pub fn new(cluster: &Rc<Cluster>, key: &TopicKey, index: i32) -> Rc<Self> {
        let (id, name) =
            (PartitionId { topic: TopicId(key.id), index }, format!("{}-{index}", key.name.0));
        let (topic, cluster) = (key.clone(), cluster.clone());
        let (sent, log, offsets, doubtful_keys, end, start, asked_start) = Default::default();
        Rc::new(Self {
            topic,
            id,
            cluster,
            name,
            sent,
            log,
            offsets,
            doubtful_keys,
            end,
            start,
            asked_start,
        })
    }

    pub fn index(&self) -> usize {
        self.id.index as usize
    }

    pub fn end(&self) -> i64 {
        self.end.get()
    }

    pub fn exists(&self) -> bool {
        self.cluster.image().partition(self.id).is_some()
    }

    pub fn was_compacted(&self) -> bool {
        self.cluster.referee.was_compacted(self.id)
    }

    /// Whether some replica has begun past `offset`, and so cannot know who wrote that record.
    pub fn may_be_unknown(&self, offset: i64) -> bool {
        offset < self.cluster.referee.fresh_start(self.id)
    }

    /// Whether a leader may let a new producer's second batch overtake its first, although no
    /// record has been dropped.
    pub fn may_take_for_forgotten(&self, producer: i64) -> bool {
        let image = self.cluster.image();
        self.was_compacted()
            || image.partition(self.id).is_some_and(|it| producer < it.lost_producers_below.0)
    }

    /// Fills a batch with a few new records. Those of no `writer` are sent once, and nobody learns
    /// whether they were stored. Each has a key of its own, so that it makes compaction remove nothing.
    pub fn compose(
        &self,
        mut batch: BatchBuilder,
        writer: Option<u64>,
        bytes: usize,
    ) -> (Bytes, Numbers) {
        let (world, mut sent) = (&self.cluster.world, self.sent.borrow_mut());
        let numbers = sent.len()..sent.len() + world.scale(1..=6);
        let (shares_keys, writer) = (writer.is_some(), writer.unwrap_or_else(|| world.random()));
        for number in numbers.clone() {
            let key =
                if shares_keys { world.scale(1..=SHARED_KEYS) } else { SHARED_KEYS + 1 + number };
            let key = key as u64;
            let words = bytes.div_ceil(8 * numbers.len());
            let value = (!world.one_in(6)).then(|| world.random().to_le_bytes().repeat(words));
            let header = Header { key: b"number", value: Some(&number.to_le_bytes()) };
            batch.push(
                world.wall_clock_ms(),
                Some(&key.to_le_bytes()),
                value.as_deref(),
                &[header],
            );
            sent.push(Sent { writer, key, value });
        }
        (batch.finish(), numbers)
    }

    pub fn acknowledged(&self, numbers: Numbers, base: i64) {
        self.cluster.world.tally("acknowledged batches", 1);
        (base..).zip(numbers).for_each(|(offset, number)| self.place(number, offset));
    }

    /// Their producer has given up on these.
    pub fn abandoned(&self, numbers: Numbers) {
        let sent = self.sent.borrow();
        let tombstones = sent[numbers].iter().filter(|it| it.value.is_none());
        self.doubtful_keys.borrow_mut().extend(tombstones.map(|it| it.key));
    }

    /// For a test in which committed records are lost on purpose.
    pub fn forget_from(&self, end: i64) {
        self.log.borrow_mut().retain(|&offset, _| offset < end);
        self.offsets.borrow_mut().retain(|_, offset| *offset < end);
        self.end.set(end);
    }

    /// Reads once from `offset`, and returns the offset after what came, and the watermark.
    pub async fn fetch(&self, caller: &mut Caller, offset: i64) -> Outcome<(i64, i64)> {
        self.fetch_into(caller, offset, &mut Vec::new()).await
    }

    /// Asks for both ends, and returns the start.
    pub async fn check_ends(&self, caller: &mut Caller) -> Outcome<i64> {
        let granted = self.start.get();
        let ends = async |client: &mut Client| {
            let start = client.find(&self.topic, self.index(), EARLIEST).await?.0;
            Ok((start, client.find(&self.topic, self.index(), LATEST).await?.0))
        };
        let ((start, end), promised) = self.ask_leader(caller, ends).await?;
        // These go by name, so without a rightful leader they may be about another topic.
        if let Some(promised) = promised {
            self.ends_at(end, promised);
            // A harmed disk may have lost a deletion, and passed the old start on to an empty replica.
            let is_excused = self.cluster.referee.suspect.get().is_some();
            assert!(
                start >= granted || is_excused,
                "{}: deleted records are back, from {start}",
                self.name
            );
        }
        Ok(start)
    }

    pub async fn delete_records(&self, caller: &mut Caller, start: i64) -> Outcome<()> {
        self.asked_start.update(|asked| asked.max(start));
        let delete =
            async |it: &mut Client| it.delete_records(&self.topic, self.index(), start).await;
        assert!(self.ask_leader(caller, delete).await?.0 >= start);
        self.start.update(|granted| granted.max(start));
        Ok(())
    }

    /// Reads the whole log while nobody writes, and checks that it has all that it must.
    pub async fn audit(&self, caller: &mut Caller) {
        let read_all = async |caller: &mut Caller| 'anew: loop {
            let start = self.check_ends(caller).await?;
            let (mut next, mut offsets) = (start, Vec::new());
            loop {
                match self.fetch_into(caller, next, &mut offsets).await {
                    Ok((after, end)) if after >= end => return Ok((start, offsets, end)),
                    Ok((after, _)) => next = after,
                    Err(Failure::Refused(OffsetOutOfRange)) => continue 'anew,
                    Err(failure) => return Err(failure),
                }
            }
        };
        let (start, offsets, end) = caller.insist("reading a whole log", read_all).await.unwrap();
        self.ends_at(end, self.end());
        let (referee, name) = (&self.cluster.referee, &self.name);
        let dropped = referee.highest_start(self.id);
        assert!(
            dropped <= self.asked_start.get() || referee.had_retention(self.id),
            "{name} has dropped the records below {dropped}, though nothing called for that"
        );
        self.check_contents(start, &offsets);
    }

    /// Checks the records in a whole log, which begins at `start`.
    pub fn audit_bytes(&self, start: i64, bytes: &[u8]) {
        let mut offsets = Vec::new();
        self.read(start, bytes, &mut offsets);
        self.check_contents(start, &offsets);
    }

    /// A reader of `offsets` must end up with the last value of each key.
    fn check_contents(&self, start: i64, offsets: &[i64]) {
        let (log, sent) = (self.log.borrow(), self.sent.borrow());
        let is_compacted = self.was_compacted();
        let table = |offsets: &mut dyn Iterator<Item = &i64>| {
            let key = |offset: i64| {
                if is_compacted { sent[log[&offset]].key } else { offset as u64 }
            };
            let mut table: BTreeMap<_, _> = offsets.map(|&offset| (key(offset), offset)).collect();
            table.retain(|_, offset| !is_compacted || sent[log[offset]].value.is_some());
            table
        };
        let found = table(&mut offsets.iter());
        let mut expected = table(&mut log.range(start..).map(|(offset, _)| offset));
        let is_doubtful = |key: &u64| is_compacted && self.doubtful_keys.borrow().contains(key);
        expected.retain(|key, _| found.contains_key(key) || !is_doubtful(key));
        assert_eq!(found, expected, "{} has other records", self.name);
    }

    async fn fetch_into(
        &self,
        caller: &mut Caller,
        offset: i64,
        offsets: &mut Vec<i64>,
    ) -> Outcome<(i64, i64)> {
        let max_bytes = self.cluster.world.scale(2000..=1 << 20);
        let fetch =
            async |it: &mut Client| it.fetch(&self.topic, self.index(), offset, max_bytes).await;
        let (result, promised) = self.ask_leader(caller, fetch).await?;
        let next = self.read(offset, &result.records.unwrap_or_default(), offsets);
        let (name, end) = (&self.name, result.high_watermark);
        assert!(next == offset || next <= end, "{name}: records above the watermark are served");
        self.ends_at(end, promised.unwrap_or(0));
        Ok((next, end))
    }

    /// Also returns the end that the answer must reach, if it comes from the rightful leader.
    async fn ask_leader<T>(
        &self,
        caller: &mut Caller,
        talk: impl AsyncFnOnce(&mut Client) -> Outcome<T>,
    ) -> Outcome<(T, Option<i64>)> {
        let leader = caller.leader(self.id).await?;
        let (promised, tenure) = (self.end(), self.cluster.tenure(leader, self.id));
        let answer = caller.ask(leader, talk).await?;
        let is_rightful = tenure.is_some() && tenure == self.cluster.tenure(leader, self.id);
        Ok((answer, is_rightful.then_some(promised)))
    }

    fn ends_at(&self, end: i64, promised: i64) {
        assert!(end >= promised, "rule 6: {} ends at {end}, but had {promised}", self.name);
        self.end.update(|known| known.max(end));
    }

    /// Checks batches that were read from `from`, and returns the offset after them.
    fn read(&self, from: i64, bytes: &[u8], offsets: &mut Vec<i64>) -> i64 {
        let (name, mut next) = (&self.name, from);
        for batch in batches(bytes) {
            batch.verify_checksum().unwrap();
            let base = batch.header().base_offset().0;
            let is_repeated = next > from && base < next;
            assert!(!is_repeated, "{name} goes back from {next} to {base}");
            assert!(base <= next || self.was_compacted(), "{name} has a gap from {next} to {base}");
            let check = |record: Record<'_>| {
                let number = record.headers().next().and_then(|it| it.value?.try_into().ok());
                let (number, offset) = (usize::from_le_bytes(number.unwrap()), record.offset.0);
                let is_ours = self.sent.borrow().get(number).is_some_and(|it| {
                    (record.key, record.value) == (Some(&it.key.to_le_bytes()), it.value.as_deref())
                });
                assert!(is_ours, "{name}: nobody sent the record at {offset}");
                self.place(number, offset);
                offsets.extend((offset >= next).then_some(offset));
                ControlFlow::<()>::Continue(())
            };
            batch.for_each_record(check).unwrap();
            next = next.max(batch.header().next_offset().0);
        }
        next
    }

    /// A client was told, by an acknowledgement or a fetch, that a record is at `offset`.
    fn place(&self, number: usize, offset: i64) {
        let (name, writer) = (&self.name, self.sent.borrow()[number].writer);
        if let Some(known) = self.log.borrow_mut().insert(offset, number) {
            return assert_eq!(number, known, "{name}: the record at {offset} has been replaced");
        }
        self.end.update(|end| end.max(offset + 1));
        let mut offsets = self.offsets.borrow_mut();
        let is_excused = |other: i64| self.may_be_unknown(other.min(offset));
        if let Some(other) = offsets.insert((writer, number), offset) {
            assert!(is_excused(other), "{name}: a record is both at {other} and at {offset}");
        }
        let earlier = offsets.range((writer, 0)..(writer, number)).next_back();
        let later = offsets.range((writer, number + 1)..=(writer, usize::MAX)).next();
        let misplaced = earlier.filter(|it| *it.1 > offset).or(later.filter(|it| *it.1 < offset));
        if let Some((_, &other)) = misplaced {
            assert!(
                is_excused(other),
                "{name}: the records at {other} and {offset} are out of order"
            );
        }
    }
}
