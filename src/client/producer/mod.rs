//! Writes records to one topic: batched, pipelined, and in order through retries.

mod partitioner;
mod queue;

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use kafka_protocol::ResponseError::{self, MessageTooLarge, RecordListTooLarge};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    ApiVersionsRequest, InitProducerIdRequest, ProduceRequest, TopicName,
};
use tokio::time::{Instant, sleep};

use self::partitioner::Partitioner;
pub use self::queue::NewRecord;
use self::queue::{Identity, Queue};
use super::{Cluster, Error, Result, Topic, check};
use crate::ids::{BrokerId, ProducerId};
use crate::record::Codec;

/// Brokers remember this many of a producer's batches, to know a retry from a new one.
pub const MAX_IDEMPOTENT_IN_FLIGHT: usize = 5;

pub struct ProducerOptions {
    pub acks: i16,
    pub is_idempotent: bool,
    pub codec: Codec,
    pub batch_bytes: usize,
    pub request_bytes: usize,
    /// No more input is awaited while this much is unacknowledged.
    pub buffer_bytes: usize,
    /// Batches in flight to one partition. Above 1, only idempotence keeps retries in order.
    pub in_flight: usize,
    pub retries: u32,
    /// How long a partition may fail before the producer gives up.
    pub delivery_timeout: Duration,
    pub metadata_max_age: Duration,
}

/// Records that are given up on while the rest go on.
#[derive(Debug, thiserror::Error)]
pub enum Loss {
    #[error("a record of {0} bytes was refused as too large; raise the topic's max.message.bytes")]
    TooLarge(usize),
    #[error("{records} records sent with acks=0 may be lost: {cause}")]
    Unconfirmed { records: i32, cause: Error },
}

/// What became of one request's batches, each with its partition's place in the topic.
type Outcomes = Vec<(usize, Result<()>)>;

pub struct Producer<'a> {
    cluster: &'a Cluster,
    options: ProducerOptions,
    on_loss: &'a dyn Fn(Loss),
    identity: Option<Identity>,
    topic: Topic,
    refreshed_at: Instant,
    partitioner: Partitioner,
    /// One for each of the topic's partitions.
    queues: Vec<Queue>,
    /// The partitions whose last attempt failed: since when, and how often.
    failing: BTreeMap<usize, (Instant, u32)>,
    in_flight: FuturesOrdered<BoxFuture<'static, Outcomes>>,
}

impl<'a> Producer<'a> {
    /// Finds the topic, or has the broker create it.
    pub async fn new(
        cluster: &'a Cluster,
        topic: &TopicName,
        options: ProducerOptions,
        on_loss: &'a dyn Fn(Loss),
    ) -> Result<Self> {
        let topic = cluster.topic(topic, true).await?;
        let identity = match options.is_idempotent {
            true => Some(cluster.retry(|| new_identity(cluster)).await?),
            false => None,
        };
        let mut producer = Producer {
            cluster,
            on_loss,
            identity,
            topic,
            refreshed_at: Instant::now(),
            partitioner: Partitioner::new(options.batch_bytes),
            queues: Vec::new(),
            failing: BTreeMap::new(),
            in_flight: FuturesOrdered::new(),
            options,
        };
        producer.add_queues();
        Ok(producer)
    }

    /// Queues a record for [`Producer::send_until`] or [`Producer::flush`] to send.
    pub fn push(&mut self, record: NewRecord<'_>) {
        self.queues[self.partitioner.choose(&record, &self.topic.partitions)].push(record);
    }

    /// Sends what is queued until `input` is ready, which is not awaited while the buffer is full.
    /// After an error the producer is of no more use.
    pub async fn send_until<T>(&mut self, input: impl Future<Output = T>) -> Result<T> {
        let mut input = pin!(input);
        loop {
            self.dispatch().await?;
            // Lets the connections write, even if the input is always ready.
            tokio::task::yield_now().await;
            let buffered_bytes: usize = self.queues.iter().map(Queue::size).sum();
            let has_room = buffered_bytes < self.options.buffer_bytes || self.in_flight.is_empty();
            tokio::select! {
                biased;
                Some(outcomes) = self.in_flight.next() => self.settle(outcomes)?,
                input = &mut input, if has_room => return Ok(input),
            }
        }
    }

    /// Sends until every record has been acknowledged, or reported as a [`Loss`].
    pub async fn flush(&mut self) -> Result<()> {
        loop {
            self.dispatch().await?;
            let Some(outcomes) = self.in_flight.next().await else { return Ok(()) };
            self.settle(outcomes)?;
        }
    }

    /// Sends all that is due. On return, every queue is empty or has a batch in flight.
    async fn dispatch(&mut self) -> Result<()> {
        if self.refreshed_at.elapsed() > self.options.metadata_max_age {
            self.refresh().await?;
        }
        loop {
            while self.send_round().await? {}
            if !self.queues.iter().any(Queue::is_stalled) {
                return Ok(());
            }
            while let Some(outcomes) = self.in_flight.next().await {
                self.settle(outcomes)?;
            }
            if !self.failing.is_empty() {
                sleep(self.cluster.options().retry_backoff).await;
            }
            self.refresh().await?;
            self.queues.iter_mut().for_each(Queue::resume);
        }
    }

    /// Sends each leader at most one request, and says whether any batch was due.
    async fn send_round(&mut self) -> Result<bool> {
        let mut by_leader =
            BTreeMap::<BrokerId, (usize, Vec<(usize, PartitionProduceData)>)>::new();
        for place in 0..self.queues.len() {
            let Some(batch) = self.queues[place].due(self.options.in_flight) else { continue };
            let index = self.topic.partitions[place].index;
            let (size, batches) = match self.topic.leader(index) {
                Ok(leader) => by_leader.entry(leader).or_default(),
                Err(error) => {
                    self.fail(place, error)?;
                    continue;
                }
            };
            if batches.is_empty() || *size + batch.len() <= self.options.request_bytes {
                *size += batch.len();
                let data = PartitionProduceData::default().with_index(index);
                batches.push((place, data.with_records(Some(batch.clone()))));
            }
        }
        let any_due = !by_leader.is_empty();
        for (leader, (_, batches)) in by_leader {
            let (places, batches): (Vec<_>, _) = batches.into_iter().unzip();
            let sent = self.send(leader, places.clone(), batches).await;
            for place in places {
                match &sent {
                    Ok(()) => self.queues[place].mark_sent(),
                    Err(error) => self.fail(place, error.clone())?,
                }
            }
        }
        Ok(any_due)
    }

    async fn send(
        &mut self,
        leader: BrokerId,
        places: Vec<usize>,
        batches: Vec<PartitionProduceData>,
    ) -> Result<()> {
        let broker = self.cluster.broker(leader).await?;
        let version = self.topic.limit_version(broker.dialect().version::<ProduceRequest>()?);
        let indexes: Vec<i32> = batches.iter().map(|batch| batch.index).collect();
        let topic = TopicProduceData::default()
            .with_name(self.topic.name.clone())
            .with_topic_id(self.topic.wire_id())
            .with_partition_data(batches);
        let request = ProduceRequest::default()
            .with_acks(self.options.acks)
            .with_timeout_ms(self.cluster.options().request_timeout_ms())
            .with_topic_data(vec![topic]);

        self.in_flight.push_back(if self.options.acks == 0 {
            // The broker refuses such a request by closing the connection, so the answer to any
            // later request shows that it has not.
            broker.send_unanswered(&request, version)?;
            let alive = broker.send_as(&ApiVersionsRequest::default(), 0).map(|it| it.map(drop));
            alive.map(|alive| places.into_iter().map(|at| (at, alive.clone())).collect()).boxed()
        } else {
            let outcomes = broker.send_as(&request, version).map(move |reply| {
                let topics = reply.iter().flat_map(|reply| &reply.responses);
                let answers: BTreeMap<i32, Result<()>> = topics
                    .flat_map(|topic| &topic.partition_responses)
                    .map(|it| (it.index, check(it.error_code, it.error_message.as_ref())))
                    .collect();
                let unanswered =
                    Err(reply.err().unwrap_or(ResponseError::UnknownServerError.into()));
                let outcome = |index| answers.get(index).unwrap_or(&unanswered).clone();
                places.into_iter().zip(indexes.iter().map(outcome)).collect()
            });
            outcomes.boxed()
        });
        Ok(())
    }

    fn settle(&mut self, outcomes: Outcomes) -> Result<()> {
        for (place, outcome) in outcomes {
            let queue = &mut self.queues[place];
            if queue.is_stalled() {
                continue;
            }
            match outcome {
                Err(cause) if self.options.acks == 0 => {
                    (self.on_loss)(Loss::Unconfirmed { records: queue.release(), cause });
                    queue.stall();
                }
                Err(Error::Refused { code: MessageTooLarge | RecordListTooLarge, .. }) => {
                    queue.stall();
                    if let Some(size) = queue.repack() {
                        (self.on_loss)(Loss::TooLarge(size));
                    }
                }
                Ok(())
                | Err(Error::Refused { code: ResponseError::DuplicateSequenceNumber, .. }) => {
                    queue.release();
                }
                Err(error) => {
                    self.fail(place, error)?;
                    continue;
                }
            }
            self.failing.remove(&place);
        }
        Ok(())
    }

    /// Stalls a partition for a retry, or hands `error` back if there is to be none.
    fn fail(&mut self, place: usize, error: Error) -> Result<()> {
        self.queues[place].stall();
        let (since, failures) = self.failing.entry(place).or_insert((Instant::now(), 0));
        *failures = failures.saturating_add(1);
        let is_spent =
            *failures > self.options.retries || since.elapsed() >= self.options.delivery_timeout;
        if is_spent || !error.is_retriable() { Err(error) } else { Ok(()) }
    }

    /// Learns of new leaders and partitions. If the cluster cannot say, the next attempt on the
    /// old ones shows what is wrong.
    async fn refresh(&mut self) -> Result<()> {
        self.refreshed_at = Instant::now();
        let name = std::slice::from_ref(&self.topic.name);
        let metadata = self.cluster.metadata(Some(name), false).await;
        let topic = metadata.ok().and_then(|mut metadata| metadata.topics.pop());
        let Some(topic) = topic.filter(|topic| topic.check().is_ok()) else { return Ok(()) };
        if topic.id.zip(self.topic.id).is_some_and(|(new, old)| new != old) {
            let message = "the topic was deleted and created anew".into();
            return Err(Error::refused(ResponseError::UnknownTopicId, message));
        }
        // Fewer partitions are the view of a broker that lags behind.
        if topic.partitions.len() >= self.queues.len() {
            self.topic = topic;
            self.add_queues();
        }
        Ok(())
    }

    fn add_queues(&mut self) {
        let ProducerOptions { codec, batch_bytes, .. } = self.options;
        let new = || Queue::new(codec, self.identity, batch_bytes);
        self.queues.resize_with(self.topic.partitions.len(), new);
    }
}

async fn new_identity(cluster: &Cluster) -> Result<Identity> {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let reply = cluster.any_broker().await?.send(&request).await?;
    check(reply.error_code, None)?;
    Ok(Identity { id: ProducerId(reply.producer_id.0), epoch: reply.producer_epoch })
}
