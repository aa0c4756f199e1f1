//! One producing connection. It sends the same bytes again and again, with other partitions.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::task::Poll;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use bytes::Bytes;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};

use super::pace::Pace;
use super::plan::{Acks, Plan};
use super::tally::{Tally, Totals};
use super::topic::{Layout, Share};
use crate::client::{Cluster, Dialect, FrameReader, FrameWriter, Link, Options, Topic, check};
use crate::ids::Offset;
use crate::record::BatchBuilder;

/// Requests are joined into one write up to this size. Beyond it a system call costs little beside
/// the copying, and a small buffer stays in the processor's cache.
const WRITE_BYTES: usize = 256 << 10;

/// A frame begins with its length, API key and version.
const CORRELATION_ID_AT: usize = 8;

/// The one batch that a run sends.
#[derive(Clone)]
pub struct Payload {
    batch: Bytes,
    records: u64,
}

impl Payload {
    pub fn new(plan: &Plan) -> Self {
        let mut random = fastrand::Rng::new();
        let words: Vec<[u8; 8]> =
            (0..256).map(|_| std::array::from_fn(|_| random.lowercase() as u8)).collect();
        let now_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
        let mut builder = BatchBuilder::new(plan.codec);
        let mut value = vec![0; plan.record_size as usize];
        for _ in 0..plan.batch_records {
            if plan.compressible {
                for word in value.chunks_mut(8) {
                    word.copy_from_slice(&words[random.usize(..words.len())][..word.len()]);
                }
            } else {
                random.fill(&mut value);
            }
            builder.push(now_ms, None, Some(&value), &[]);
        }
        Self { batch: builder.finish(), records: plan.batch_records.into() }
    }

    fn times(&self, batches: u64) -> Totals {
        Totals { records: self.records * batches, bytes: self.batch.len() as u64 * batches }
    }

    /// With `acks=0` the topic's end offsets stand in for acknowledgements.
    pub async fn count_stored(
        &self,
        cluster: &Cluster,
        layout: &Layout,
        tally: &RefCell<Tally>,
    ) -> anyhow::Result<()> {
        let mut counted = 0;
        loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
            let stored = layout.growth(cluster).await? / self.records;
            if stored > counted {
                let amount = self.times(stored - counted);
                let mut tally = tally.borrow_mut();
                tally.on_stored(amount, Instant::now());
                tally.unanswered = tally.unanswered.saturating_sub(amount.records);
                counted = stored;
            }
        }
    }
}

pub struct Producer {
    sender: Sender,
    receiver: Receiver,
}

/// When each unanswered request was due, oldest first.
type Window = RefCell<VecDeque<Instant>>;

struct Sender {
    writer: FrameWriter,
    requests: Requests,
    request_records: u64,
    in_flight: usize,
    is_answered: bool,
}

struct Receiver {
    reader: FrameReader,
    dialect: Dialect,
    version: i16,
    payload: Payload,
    request_records: u64,
}

impl Producer {
    pub async fn connect(
        share: Share<'_>,
        topic: &Topic,
        payload: &Payload,
        plan: &Plan,
        options: &Options,
    ) -> anyhow::Result<Self> {
        let Link { dialect, writer, reader } = Link::open(share.address, options).await?;
        let version = topic.limit_version(dialect.version::<ProduceRequest>()?);
        let rotation = share.rotation(plan.partitions_per_request);
        let batches = rotation.len().min(plan.partitions_per_request as usize);
        let encode = |partition| {
            let data = PartitionProduceData::default()
                .with_index(partition)
                .with_records(Some(payload.batch.clone()));
            let data = TopicProduceData::default()
                .with_name(topic.name.clone())
                .with_topic_id(topic.wire_id())
                .with_partition_data(vec![data; batches]);
            let request = ProduceRequest::default()
                .with_acks(plan.acks as i16)
                .with_timeout_ms(options.request_timeout_ms())
                .with_topic_data(vec![data]);
            dialect.encode(&request, version, 0)
        };
        let in_flight = plan.in_flight as usize;
        let requests = Requests::new(&encode(0)?, &encode(-1)?, rotation, in_flight);
        let request_records = payload.times(batches as u64).records;
        let is_answered = plan.acks != Acks::None;
        let payload = payload.clone();
        Ok(Self {
            sender: Sender { writer, requests, request_records, in_flight, is_answered },
            receiver: Receiver { reader, dialect, version, payload, request_records },
        })
    }

    pub fn request_records(&self) -> u64 {
        self.sender.request_records
    }

    /// Returns only if it fails.
    pub async fn run(self, pace: Option<Pace>, tally: &RefCell<Tally>) -> anyhow::Result<()> {
        let window = Window::default();
        // All the replies that have come are taken first, so that one write replaces them all.
        tokio::select! {
            biased;
            failure = self.receiver.run(&window, tally) => failure,
            failure = self.sender.run(pace, &window, tally) => failure,
        }
    }
}

impl Sender {
    async fn run(
        mut self,
        mut pace: Option<Pace>,
        window: &Window,
        tally: &RefCell<Tally>,
    ) -> anyhow::Result<()> {
        let room = || self.in_flight - window.borrow().len();
        loop {
            // No waker is needed: only the receiver makes room, and this is polled right after it.
            poll_fn(|_| if room() > 0 { Poll::Ready(()) } else { Poll::Pending }).await;
            if let Some(pace) = &mut pace {
                pace.wait().await.context("cannot wait for the next request to be due")?;
            }
            let (now, most) = (Instant::now(), room().min(self.requests.capacity()));
            let mut count = 0;
            while count < most
                && let Some(due) = pace.as_mut().map_or(Some(now), |pace| pace.take(now))
                && tally.borrow_mut().admit(self.request_records)
            {
                window.borrow_mut().extend(self.is_answered.then_some(due));
                count += 1;
            }
            if count == 0 {
                return pending().await;
            }
            self.writer.write(self.requests.next(count)).await?;
        }
    }
}

impl Receiver {
    async fn run(mut self, window: &Window, tally: &RefCell<Tally>) -> anyhow::Result<()> {
        let mut correlation_id = 0_i32;
        loop {
            let frame = self.reader.read().await?;
            let now = Instant::now();
            let due = window.borrow_mut().pop_front();
            let due = due.context("the broker sent a reply to no request")?;
            let reply =
                self.dialect.decode::<ProduceRequest>(frame, self.version, correlation_id)?;
            correlation_id = correlation_id.wrapping_add(1);

            let mut tally = tally.borrow_mut();
            let mut stored = 0;
            for answer in reply.responses.iter().flat_map(|topic| &topic.partition_responses) {
                let outcome = check(answer.error_code, answer.error_message.as_ref());
                if tally.errors.note(outcome).context("a batch was refused")? {
                    tally.on_placed(answer.index, Offset(answer.base_offset), due);
                    stored += 1;
                }
            }
            if stored > 0 {
                tally.on_stored(self.payload.times(stored), now);
                tally.produced.time(due, now);
            }
            tally.unanswered -= self.request_records;
        }
    }
}

/// Copies of one encoded request, side by side, so that several go out in one write. Only their
/// correlation ids and partition numbers ever change.
struct Requests {
    frames: Vec<u8>,
    frame_bytes: usize,
    /// Where in a frame the partition numbers lie.
    partitions_at: Vec<usize>,
    rotation: Vec<i32>,
    turn: usize,
    correlation_id: i32,
}

impl Requests {
    /// Takes a request for partition 0 and the same for partition -1. They differ just where the
    /// partition numbers lie, whatever the version's layout.
    fn new(frame: &[u8], contrast: &[u8], rotation: Vec<i32>, in_flight: usize) -> Self {
        let differing = (0..frame.len()).filter(|&at| frame[at] != contrast[at]);
        Self {
            frames: frame.repeat((WRITE_BYTES / frame.len()).clamp(1, in_flight)),
            frame_bytes: frame.len(),
            partitions_at: differing.step_by(size_of::<i32>()).collect(),
            rotation,
            turn: 0,
            correlation_id: 0,
        }
    }

    fn capacity(&self) -> usize {
        self.frames.len() / self.frame_bytes
    }

    fn next(&mut self, count: usize) -> &[u8] {
        let frames = &mut self.frames[..count * self.frame_bytes];
        for frame in frames.chunks_exact_mut(self.frame_bytes) {
            let mut put =
                |at, number: i32| frame[at..at + 4].copy_from_slice(&number.to_be_bytes());
            put(CORRELATION_ID_AT, self.correlation_id);
            self.correlation_id = self.correlation_id.wrapping_add(1);
            for &at in &self.partitions_at {
                put(at, self.rotation[self.turn]);
                self.turn = (self.turn + 1) % self.rotation.len();
            }
        }
        frames
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_differ_only_in_correlation_id_and_partitions() {
        let frame = |id: i32, first: i32, second: i32| {
            [7, 7, id, first, 7, second, 7].map(i32::to_be_bytes).concat()
        };
        let mut requests = Requests::new(&frame(0, 0, 0), &frame(0, -1, -1), vec![3, 4, 5], 2);
        assert_eq!(requests.capacity(), 2);
        assert_eq!(requests.next(2), [frame(0, 3, 4), frame(1, 5, 3)].concat());
        assert_eq!(requests.next(1), frame(2, 4, 5));
    }
}
