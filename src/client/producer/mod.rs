//! Writes records to one topic: batched, pipelined, and in order through retries. A partition or
//! a broker in trouble holds up no other, until the buffer is full.

mod lane;
mod partitioner;
mod queue;

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::ResponseError::{
    self, DuplicateSequenceNumber, MessageTooLarge, RecordListTooLarge,
};
use kafka_protocol::messages::{InitProducerIdRequest, TopicName};
use tokio::time::{Instant, sleep};

use self::lane::{Lane, News, Outcomes};
use self::partitioner::Partitioner;
pub use self::queue::NewRecord;
use self::queue::{Identity, Queue};
use super::{Cluster, Error, Result, Topic, check};
use crate::ids::{BrokerId, Offset, ProducerId};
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

/// The acknowledgement of a partition's oldest unacknowledged records.
pub struct Receipt {
    /// The partition's place in the topic.
    pub place: usize,
    pub records: i32,
    /// Of the first, if the broker has said.
    pub offset: Option<Offset>,
}

pub struct Producer<'a> {
    cluster: &'a Cluster,
    options: ProducerOptions,
    on_loss: &'a dyn Fn(Loss),
    pub on_receipt: &'a dyn Fn(Receipt),
    identity: Option<Identity>,
    topic: Topic,
    refreshed_at: Instant,
    /// Gives the topic's news, and the places of the stalled partitions that have waited for them.
    refresh: Option<LocalBoxFuture<'a, (Option<Topic>, Vec<usize>)>>,
    partitioner: Partitioner,
    /// One for each of the topic's partitions.
    queues: Vec<Queue>,
    /// The partitions with batches in flight: to which broker, and how many.
    flying: BTreeMap<usize, (BrokerId, usize)>,
    /// The partitions whose last attempt failed: since when, and how often.
    failing: BTreeMap<usize, (Instant, u32)>,
    lanes: BTreeMap<BrokerId, Lane<'a>>,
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
            on_receipt: &drop,
            identity,
            topic,
            refreshed_at: Instant::now(),
            refresh: None,
            partitioner: Partitioner::new(options.batch_bytes),
            queues: Vec::new(),
            failing: BTreeMap::new(),
            flying: BTreeMap::new(),
            lanes: BTreeMap::new(),
            options,
        };
        producer.add_queues();
        Ok(producer)
    }

    /// Queues a record for [`Producer::send_until`] or [`Producer::flush`] to send.
    pub fn push(&mut self, record: NewRecord<'_>) {
        let place = self.partitioner.choose(&record, &self.topic.partitions);
        self.push_to(place, record);
    }

    /// As [`Producer::push`], to the partition with this place in the topic.
    pub fn push_to(&mut self, place: usize, record: NewRecord<'_>) {
        self.queues[place].push(record);
    }

    /// Sends what is queued until `input` is ready, which is not awaited while the buffer is full.
    /// After an error the producer is of no more use.
    pub async fn send_until<T>(&mut self, input: impl Future<Output = T>) -> Result<T> {
        let mut input = pin!(input);
        loop {
            self.dispatch()?;
            // Lets the connections write, even if the input is always ready.
            tokio::task::yield_now().await;
            let has_room = self.buffered_bytes() < self.options.buffer_bytes.max(1);
            tokio::select! {
                biased;
                outcome = self.take_news() => outcome?,
                input = &mut input, if has_room => return Ok(input),
            }
        }
    }

    /// Sends until every record has been acknowledged, or reported as a [`Loss`].
    pub async fn flush(&mut self) -> Result<()> {
        while self.buffered_bytes() > 0 {
            self.dispatch()?;
            self.take_news().await?;
        }
        Ok(())
    }

    fn buffered_bytes(&self) -> usize {
        self.queues.iter().map(Queue::size).sum()
    }

    /// Sends all that is due. On return, every queue is empty or has news coming.
    fn dispatch(&mut self) -> Result<()> {
        while self.send_round()? {}
        if self.refresh.is_none() {
            self.start_refresh();
        }
        Ok(())
    }

    /// Sends each leader at most one request, and says whether any was sent.
    fn send_round(&mut self) -> Result<bool> {
        for place in 0..self.queues.len() {
            let Some(batch) = self.queues[place].due(self.options.in_flight) else { continue };
            let index = self.topic.partitions[place].index;
            let leader = match (self.topic.leader(index), self.flying.get(&place)) {
                (Ok(leader), None) => leader,
                // Replies keep their order only within a lane.
                (Ok(leader), Some(&(used, _))) if leader == used => leader,
                (_, Some(_)) => continue,
                (Err(error), None) => {
                    self.fail(place, error)?;
                    continue;
                }
            };
            let lane = self.lanes.entry(leader).or_insert_with(|| Lane::new(self.cluster, leader));
            lane.offer(place, batch, self.options.request_bytes);
        }
        let mut any_sent = false;
        for (&leader, lane) in &mut self.lanes {
            for place in lane.send(&self.topic, self.options.acks)? {
                self.queues[place].mark_sent();
                self.flying.entry(place).or_insert((leader, 0)).1 += 1;
                any_sent = true;
            }
        }
        Ok(any_sent)
    }

    /// Waits for one reply, connection or refresh, and acts on it. Dropping this loses nothing.
    async fn take_news(&mut self) -> Result<()> {
        poll_fn(|context| {
            if let Some(refresh) = &mut self.refresh
                && let Poll::Ready((topic, stalled)) = refresh.poll_unpin(context)
            {
                self.refresh = None;
                stalled.into_iter().for_each(|place| self.queues[place].resume());
                return Poll::Ready(topic.map_or(Ok(()), |topic| self.adopt(topic)));
            }
            match self.lanes.values_mut().find_map(|lane| lane.news(context)) {
                None => Poll::Pending,
                Some(News::Connected) => Poll::Ready(Ok(())),
                Some(News::Answered(outcomes)) => Poll::Ready(self.settle(outcomes)),
                Some(News::Unreachable(leader, error)) => {
                    Poll::Ready(self.fail_all(leader, &error))
                }
            }
        })
        .await
    }

    fn settle(&mut self, outcomes: Outcomes) -> Result<()> {
        for (place, outcome) in outcomes {
            let (_, flying) = self.flying.get_mut(&place).expect("it has been sent");
            *flying -= 1;
            if *flying == 0 {
                self.flying.remove(&place);
            }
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
                Ok(_) | Err(Error::Refused { code: DuplicateSequenceNumber, .. }) => {
                    let offset = outcome.ok().flatten();
                    (self.on_receipt)(Receipt { place, records: queue.release(), offset });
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

    /// Fails the partitions that have been waiting for a connection to `leader`.
    fn fail_all(&mut self, leader: BrokerId, error: &Error) -> Result<()> {
        for place in 0..self.queues.len() {
            let is_led = self.topic.partitions[place].leader == Some(leader);
            if is_led && !self.flying.contains_key(&place) && self.queues[place].due(1).is_some() {
                self.fail(place, error.clone())?;
            }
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

    /// Asks for new leaders and partitions, if it is time or a stalled partition has all its
    /// replies. If the cluster cannot say, the next attempt on the old ones shows what is wrong.
    fn start_refresh(&mut self) {
        let is_ready = |at: &usize| self.queues[*at].is_stalled() && !self.flying.contains_key(at);
        let stalled: Vec<_> = (0..self.queues.len()).filter(is_ready).collect();
        if stalled.is_empty() && self.refreshed_at.elapsed() <= self.options.metadata_max_age {
            return;
        }
        self.refreshed_at = Instant::now();
        let has_failed = stalled.iter().any(|place| self.failing.contains_key(place));
        let (cluster, names) = (self.cluster, [self.topic.name.clone()]);
        self.refresh = Some(Box::pin(async move {
            if has_failed {
                sleep(cluster.options().retry_backoff).await;
                cluster.doubt_metadata();
            }
            let metadata = cluster.metadata(Some(&names), false).await;
            let topic = metadata.ok().and_then(|mut metadata| metadata.topics.pop());
            (topic.filter(|topic| topic.check().is_ok()), stalled)
        }));
    }

    fn adopt(&mut self, mut topic: Topic) -> Result<()> {
        if topic.id.zip(self.topic.id).is_some_and(|(new, old)| new != old) {
            let message = "the topic was deleted and created anew".into();
            return Err(Error::refused(ResponseError::UnknownTopicId, message));
        }
        // Fewer partitions or an earlier epoch are the view of a broker that lags behind.
        if topic.partitions.len() >= self.queues.len() {
            for (new, old) in topic.partitions.iter_mut().zip(&self.topic.partitions) {
                if topic.id.is_some() && new.leader_epoch < old.leader_epoch {
                    new.clone_from(old);
                }
            }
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
