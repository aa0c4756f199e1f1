//! What a producing connection sends: the same batch again and again, to other partitions.

use std::cell::RefCell;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use bytes::Bytes;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};

use super::pipeline::{Load, Numbers, Pipeline};
use super::plan::{Acks, Plan};
use super::tally::{Tally, Totals};
use super::topic::{Layout, Share};
use crate::client::{Cluster, Link, Options, Topic, check};
use crate::ids::Offset;
use crate::record::BatchBuilder;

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
        let mut counted = tally.borrow().produced.totals.records / self.records;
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
    /// With its topic, and no partitions yet.
    empty: ProduceRequest,
    payload: Payload,
    /// The partitions, in turn.
    rotation: Vec<i32>,
    request_batches: usize,
}

impl Producer {
    pub async fn connect(
        share: Share<'_>,
        topic: &Topic,
        payload: &Payload,
        plan: &Plan,
        options: &Options,
    ) -> anyhow::Result<Pipeline<Self>> {
        let link = Link::open(share.address, options).await?;
        let version = topic.limit_version(link.dialect.version::<ProduceRequest>()?);
        let rotation = share.rotation(plan.partitions_per_request);
        let request_batches = rotation.len().min(plan.partitions_per_request as usize);
        let data = TopicProduceData::default()
            .with_name(topic.name.clone())
            .with_topic_id(topic.wire_id());
        let empty = ProduceRequest::default()
            .with_acks(plan.acks as i16)
            .with_timeout_ms(options.request_timeout_ms())
            .with_topic_data(vec![data]);
        let producer = Self { empty, payload: payload.clone(), rotation, request_batches };
        Pipeline::new(link, version, producer, plan.in_flight)
    }
}

impl Load for Producer {
    type Request = ProduceRequest;

    fn request(&self, partition: i32) -> ProduceRequest {
        let data = PartitionProduceData::default()
            .with_index(partition)
            .with_records(Some(self.payload.batch.clone()));
        let mut request = self.empty.clone();
        request.topic_data[0].partition_data = vec![data; self.request_batches];
        request
    }

    fn numbers(&self) -> Numbers {
        let rotation = self.rotation.clone();
        Box::new((0..rotation.len()).cycle().map(move |turn| rotation[turn]))
    }

    fn records(&self) -> u64 {
        self.payload.times(self.request_batches as u64).records
    }

    fn is_answered(&self) -> bool {
        self.empty.acks != Acks::None as i16
    }

    fn on_reply(
        &self,
        reply: ProduceResponse,
        due: Instant,
        tally: &mut Tally,
    ) -> anyhow::Result<()> {
        let now = Instant::now();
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
        Ok(())
    }
}
