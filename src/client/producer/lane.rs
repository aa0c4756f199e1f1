//! A producer's connection to one leader, and the requests in flight on it.

use std::collections::BTreeMap;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ApiVersionsRequest, ProduceRequest, ProduceResponse};

use crate::client::{Cluster, Connection, Error, Result, Topic, check};
use crate::ids::{BrokerId, Offset};

/// What became of one request's batches, each with its partition's place in the topic.
pub type Outcomes = Vec<(usize, Result<Option<Offset>>)>;

pub enum News {
    Connected,
    Unreachable(BrokerId, Error),
    Answered(Outcomes),
}

pub struct Lane<'a> {
    cluster: &'a Cluster,
    leader: BrokerId,
    connection: Option<Connection>,
    connecting: Option<LocalBoxFuture<'a, Result<Connection>>>,
    /// The next request's batches, by their partitions' places.
    offered: Vec<(usize, Bytes)>,
    offered_bytes: usize,
    replies: FuturesOrdered<LocalBoxFuture<'static, Outcomes>>,
}

impl<'a> Lane<'a> {
    pub fn new(cluster: &'a Cluster, leader: BrokerId) -> Self {
        Lane {
            cluster,
            leader,
            connection: None,
            connecting: None,
            offered: Vec::new(),
            offered_bytes: 0,
            replies: FuturesOrdered::new(),
        }
    }

    /// Adds `batch` to the next request, if that has room.
    pub fn offer(&mut self, place: usize, batch: &Bytes, request_bytes: usize) {
        if self.offered.is_empty() || self.offered_bytes + batch.len() <= request_bytes {
            self.offered_bytes += batch.len();
            self.offered.push((place, batch.clone()));
        }
    }

    /// Sends what has been offered, and returns its places. Without a connection it sends nothing,
    /// and sets about getting one.
    pub fn send(&mut self, topic: &Topic, acks: i16) -> Result<Vec<usize>> {
        let offered = std::mem::take(&mut self.offered);
        self.offered_bytes = 0;
        if offered.is_empty() {
            return Ok(Vec::new());
        }
        let Some(broker) = self.connection.as_ref().filter(|it| !it.is_broken()) else {
            self.connecting.get_or_insert_with(|| self.cluster.broker(self.leader).boxed_local());
            return Ok(Vec::new());
        };
        let version = topic.limit_version(broker.dialect().version::<ProduceRequest>()?);
        let sent: Vec<_> =
            offered.iter().map(|&(at, _)| (at, topic.partitions[at].index)).collect();
        let batches = offered.into_iter().map(|(place, batch)| {
            let data = PartitionProduceData::default().with_index(topic.partitions[place].index);
            data.with_records(Some(batch))
        });
        let data = TopicProduceData::default()
            .with_name(topic.name.clone())
            .with_topic_id(topic.wire_id())
            .with_partition_data(batches.collect());
        let request = ProduceRequest::default()
            .with_acks(acks)
            .with_timeout_ms(self.cluster.options().request_timeout_ms())
            .with_topic_data(vec![data]);

        let places = sent.iter().map(|&(place, _)| place).collect();
        self.replies.push_back(if acks == 0 {
            // The broker refuses such a request by closing the connection, so the answer to any
            // later request shows that it has not.
            broker.send_unanswered(&request, version)?;
            let alive = broker.send_as(&ApiVersionsRequest::default(), 0);
            let alive = alive.map(|reply| reply.map(|_| None));
            alive
                .map(move |it| sent.iter().map(|&(at, _)| (at, it.clone())).collect())
                .boxed_local()
        } else {
            broker.send_as(&request, version).map(move |it| outcomes(it, &sent)).boxed_local()
        });
        Ok(places)
    }

    /// If there is none, `context` is woken when there is.
    pub fn news(&mut self, context: &mut Context<'_>) -> Option<News> {
        if let Poll::Ready(Some(outcomes)) = self.replies.poll_next_unpin(context) {
            return Some(News::Answered(outcomes));
        }
        let Poll::Ready(connection) = self.connecting.as_mut()?.poll_unpin(context) else {
            return None;
        };
        (self.connecting, self.connection) = (None, connection.clone().ok());
        Some(connection.map_or_else(|it| News::Unreachable(self.leader, it), |_| News::Connected))
    }
}

/// `sent` has each batch's place and partition index.
fn outcomes(reply: Result<ProduceResponse>, sent: &[(usize, i32)]) -> Outcomes {
    let topics = reply.iter().flat_map(|reply| &reply.responses);
    let answers = topics.flat_map(|topic| &topic.partition_responses).map(|answer| {
        let offset = (answer.base_offset >= 0).then_some(Offset(answer.base_offset));
        (answer.index, check(answer.error_code, answer.error_message.as_ref()).map(|()| offset))
    });
    let answers: BTreeMap<_, _> = answers.collect();
    let unanswered = Err(reply.err().unwrap_or(ResponseError::UnknownServerError.into()));
    let outcome = |index| answers.get(&index).unwrap_or(&unanswered).clone();
    sent.iter().map(|&(place, index)| (place, outcome(index))).collect()
}
