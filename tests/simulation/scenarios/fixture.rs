//! A running broker with one topic, for the tests that bring about one situation.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use corelog::ids::Offset;
use corelog::record::{self, BatchBuilder, Codec, batches};
use corelog::storage::layout::LOG;

use crate::broker::{Broker, DATA};
use crate::client::{Client, Outcome, TopicKey};
use crate::machine::{Disk, World, simulate};

const SEEDS_A_TEST: u64 = 4;
pub const TOPIC: &str = "events";
pub const RECORDS_A_BATCH: i64 = 2;
/// The record at offset `n` has this timestamp, plus `n`.
pub const FIRST_TIMESTAMP: i64 = 1_700_000_000_000;
/// A batch with this much skips the journal.
pub const LARGE_BYTES: usize = 200 << 10;
pub const SMALL_BYTES: usize = 1000;
/// Holds eight small batches.
pub const SEGMENT_BYTES: usize = 9000;
/// Holds a large batch, but only if it is otherwise empty.
pub const LARGE_SEGMENT_BYTES: usize = LARGE_BYTES + SMALL_BYTES;

pub struct Fixture {
    pub world: Rc<World>,
    pub broker: Rc<Broker>,
    pub disk: Rc<Disk>,
    /// Has two partitions, on different shards.
    pub topic: TopicKey,
    /// Each partition's acknowledged batches, as its log must hold them.
    pub logs: [Vec<u8>; 2],
}

/// Runs `test` with a few seeds.
pub fn with_broker(test: impl AsyncFn(&mut Fixture) + Copy + 'static) {
    with_segments_of(SEGMENT_BYTES, test);
}

pub fn with_segments_of(bytes: usize, test: impl AsyncFn(&mut Fixture) + Copy + 'static) {
    for seed in 0..SEEDS_A_TEST {
        simulate(seed, async move |world| test(&mut Fixture::new(world, bytes).await).await);
    }
}

impl Fixture {
    pub async fn new(world: Rc<World>, segment_bytes: usize) -> Self {
        let broker = Broker::new(&world);
        broker.start().await.unwrap();
        let settings = [("segment.bytes", segment_bytes), ("index.interval.bytes", 2000)];
        let topic = broker.connect().await.create_topic(TOPIC, 2, &settings).await.unwrap();
        Self { world, disk: broker.disk.clone(), broker, topic, logs: Default::default() }
    }

    pub async fn client(&self) -> Client {
        self.broker.connect().await
    }

    pub fn end(&self, index: usize) -> i64 {
        batches(&self.logs[index]).last().map_or(0, |batch| batch.header().next_offset().0)
    }

    /// The size of partition 0's first batch.
    pub fn batch_bytes(&self) -> usize {
        batches(&self.logs[0]).next().unwrap().bytes().len()
    }

    /// The batch that would come next in a partition.
    pub fn next_batch(&self, index: usize, value_bytes: usize) -> Bytes {
        let mut builder = BatchBuilder::new(Codec::None);
        for offset in self.end(index)..self.end(index) + RECORDS_A_BATCH {
            let value = vec![b'a' + (offset % 26) as u8; value_bytes / RECORDS_A_BATCH as usize];
            builder.push(FIRST_TIMESTAMP + offset, None, Some(&value), &[]);
        }
        builder.finish()
    }

    pub fn acknowledged(&mut self, index: usize, batch: &[u8], offset: i64) {
        assert_eq!(offset, self.end(index));
        let mut stored = batch.to_vec();
        record::stamp(&mut stored, Offset(offset), self.broker.leader_epoch(TOPIC));
        self.logs[index].extend(stored);
    }

    pub async fn append(&mut self, index: usize, value_bytes: usize) -> Outcome<()> {
        let batch = self.next_batch(index, value_bytes);
        let offset = self.client().await.produce(&self.topic, index, &batch).await?;
        self.acknowledged(index, &batch, offset);
        Ok(())
    }

    /// Adds small batches to both partitions.
    pub async fn fill(&mut self, batches_each: usize) {
        for turn in 0..2 * batches_each {
            self.append(turn % 2, SMALL_BYTES).await.unwrap();
        }
    }

    /// The bytes up to a partition's end or its first error, and which of the two came.
    pub async fn read(&self, index: usize) -> (Vec<u8>, Outcome<()>) {
        let (mut client, mut bytes, mut offset) = (self.client().await, Vec::new(), 0);
        loop {
            let records = match client.fetch(&self.topic, index, offset, 1 << 20).await {
                Ok(result) if result.high_watermark == offset => return (bytes, Ok(())),
                Ok(result) => result.records.unwrap(),
                Err(failure) => return (bytes, Err(failure)),
            };
            offset = batches(&records).last().expect("progress").header().next_offset().0;
            bytes.extend_from_slice(&records);
        }
    }

    /// Checks that a partition takes a batch, and holds just what was acknowledged.
    pub async fn assert_works(&mut self, index: usize) {
        self.append(index, SMALL_BYTES).await.unwrap();
        let (bytes, outcome) = self.read(index).await;
        assert_eq!((bytes.len(), outcome), (self.logs[index].len(), Ok(())));
        assert!(bytes == self.logs[index], "partition {index} has other bytes");
    }

    pub async fn assert_all_work(&mut self) {
        self.assert_works(0).await;
        self.assert_works(1).await;
    }

    pub async fn start(&self) {
        self.broker.start().await.unwrap();
    }

    pub async fn stop(&self) {
        self.broker.stop().await.unwrap();
    }

    /// Returns why the broker does not start.
    pub async fn refusal(&self) -> String {
        self.broker.start().await.expect_err("the start is refused").to_string()
    }

    /// Lets enough virtual time pass for all work in the background.
    pub async fn idle(&self) {
        self.world.sleep(Duration::from_secs(60)).await;
    }

    pub fn directory(&self, index: usize) -> PathBuf {
        format!("{DATA}/{TOPIC}-{index}").into()
    }

    pub fn segments(&self, index: usize) -> Vec<PathBuf> {
        self.disk.find(self.directory(index), LOG)
    }

    /// What a partition's segment files hold, one after another.
    pub fn segment_bytes(&self, index: usize) -> Vec<u8> {
        self.segments(index).iter().flat_map(|file| self.disk.read(file)).collect()
    }
}
