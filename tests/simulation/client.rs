//! One connection that speaks Kafka's protocol, and the requests that most tests need.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;

use bytes::{BufMut, Bytes};
use corelog::runtime::Budget;
use corelog::transport::{Frame, FrameReader, FrameWriter};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    CreateTopicsRequest, DeleteRecordsRequest, DeleteTopicsRequest, FetchRequest,
    InitProducerIdRequest, ListOffsetsRequest, MetadataRequest, ProduceRequest, RequestHeader,
    ResponseHeader, TopicName,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use kafka_protocol::{ResponseError, error::ParseResponseErrorCode};
use uuid::Uuid;

use crate::broker::Troubles;
use crate::machine::{Socket, World};

pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;
pub const LARGEST_TIMESTAMP: i64 = -3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Closed,
    Refused(ResponseError),
}

pub type Outcome<T> = Result<T, Failure>;

pub fn accepted(error_code: i16) -> Outcome<()> {
    error_code.err().map_or(Ok(()), |error| Err(Failure::Refused(error)))
}

/// Both of a topic's names. A request carries the one that its version has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicKey {
    pub name: TopicName,
    pub id: Uuid,
}

pub struct Client {
    pub troubles: Rc<Troubles>,
    world: Rc<World>,
    socket: Socket,
    reader: FrameReader,
    requests: i32,
    unanswered: VecDeque<i32>,
}

impl Client {
    pub fn new(world: Rc<World>, socket: Socket, troubles: Rc<Troubles>) -> Self {
        let (reader, unanswered) = Default::default();
        Self { troubles, world, socket, reader, requests: 0, unanswered }
    }

    /// A closed connection shows only in `receive`, after the replies that it still holds.
    pub async fn send<Q: Request>(&mut self, version: i16, request: &Q) {
        let mut body = Vec::new();
        request.encode(&mut body, version).unwrap();
        self.send_body::<Q>(version, body).await;
    }

    pub async fn send_body<Q: Request>(&mut self, version: i16, body: Vec<u8>) {
        self.requests += 1;
        self.unanswered.push_back(self.requests);
        let header = RequestHeader::default()
            .with_request_api_key(Q::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.requests);
        let (mut front, header_version) = (Vec::new(), Q::header_version(version));
        front.put_u32((header.compute_size(header_version).unwrap() + body.len()) as u32);
        header.encode(&mut front, header_version).unwrap();
        let mut writer = FrameWriter::default();
        writer.push(Frame::from_iter([front.into(), body.into()]));
        let sent = poll_fn(|cx| writer.poll_send(cx, &self.socket));
        let _ = self.world.expect("sending a request", sent).await;
    }

    /// Says that the request just sent gets no reply.
    pub fn expect_no_reply(&mut self) {
        self.unanswered.pop_back();
    }

    pub async fn receive<Q: Request>(&mut self, version: i16) -> Outcome<Q::Response> {
        let mut body = self.receive_body(Q::Response::header_version(version)).await?;
        let response = Q::Response::decode(&mut body, version).unwrap();
        assert!(body.is_empty(), "a reply to API {} v{version} has surplus bytes", Q::KEY);
        Ok(response)
    }

    pub async fn receive_body(&mut self, header_version: i16) -> Outcome<Bytes> {
        let frame = async {
            let length = self.reader.length(&self.socket, usize::MAX).await?;
            let sleep = |duration| self.world.sleep_until(self.world.now() + duration);
            let unlimited = Budget::new(usize::MAX);
            self.reader.body(&self.socket, length, &unlimited, sleep).await.map(|(frame, _)| frame)
        };
        let mut frame = self.world.expect("a request", frame).await.or(Err(Failure::Closed))?;
        self.world.witness(&frame);
        let header = ResponseHeader::decode(&mut frame, header_version).unwrap();
        assert_eq!(Some(header.correlation_id), self.unanswered.pop_front(), "replies keep order");
        Ok(frame)
    }

    pub async fn call<Q: Request>(&mut self, version: i16, request: &Q) -> Outcome<Q::Response> {
        self.send(version, request).await;
        self.receive::<Q>(version).await
    }

    pub async fn create_topic(
        &mut self,
        name: &str,
        partitions: usize,
        settings: &[(&'static str, usize)],
    ) -> Outcome<TopicKey> {
        self.create(&create_request(name, partitions, settings)).await
    }

    pub async fn create(&mut self, request: &CreateTopicsRequest) -> Outcome<TopicKey> {
        let result = self.call(7, request).await?.topics.remove(0);
        accepted(result.error_code).map(|()| TopicKey { name: result.name, id: result.topic_id })
    }

    pub async fn delete_topic(&mut self, topic: &TopicKey) -> Outcome<()> {
        let request = DeleteTopicsRequest::default().with_topic_names(vec![topic.name.clone()]);
        accepted(self.call(5, &request).await?.responses[0].error_code)
    }

    pub async fn topics(&mut self) -> Outcome<Vec<TopicKey>> {
        let topics = self.call(12, &MetadataRequest::default().with_topics(None)).await?.topics;
        Ok(topics
            .into_iter()
            .map(|it| TopicKey { name: it.name.unwrap(), id: it.topic_id })
            .collect())
    }

    pub async fn new_producer_id(&mut self) -> Outcome<i64> {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        let response = self.call(4, &request).await?;
        accepted(response.error_code).map(|()| response.producer_id.0)
    }

    /// Returns the batch's offset.
    pub async fn produce(&mut self, topic: &TopicKey, index: usize, batch: &Bytes) -> Outcome<i64> {
        let response = self.call(13, &produce_request([(topic, index, batch)])).await?;
        let result = &response.responses[0].partition_responses[0];
        accepted(result.error_code).map(|()| result.base_offset)
    }

    pub async fn fetch(
        &mut self,
        topic: &TopicKey,
        index: usize,
        offset: i64,
        max_bytes: usize,
    ) -> Outcome<PartitionData> {
        let wish = fetch_topic(topic, index, offset, max_bytes);
        let mut response = self.call(13, &FetchRequest::default().with_topics(vec![wish])).await?;
        let result = response.responses.remove(0).partitions.remove(0);
        accepted(result.error_code).map(|()| result)
    }

    /// Returns the log's start.
    pub async fn delete_records(
        &mut self,
        topic: &TopicKey,
        index: usize,
        start: i64,
    ) -> Outcome<i64> {
        let response = self.call(2, &delete_records_request(topic, index, start)).await?;
        let result = &response.topics[0].partitions[0];
        accepted(result.error_code).map(|()| result.low_watermark)
    }

    /// Returns an offset and its timestamp.
    pub async fn find(&mut self, topic: &TopicKey, index: usize, time: i64) -> Outcome<(i64, i64)> {
        let response = self.call(7, &offsets_request(topic, index, time)).await?;
        let result = &response.topics[0].partitions[0];
        accepted(result.error_code).map(|()| (result.offset, result.timestamp))
    }
}

pub fn topic_name(name: &str) -> TopicName {
    StrBytes::from_string(name.to_owned()).into()
}

pub fn create_request(
    name: &str,
    partitions: usize,
    settings: &[(&'static str, usize)],
) -> CreateTopicsRequest {
    let settings = settings.iter().map(|&(name, value)| {
        let value = Some(value.to_string().into());
        CreatableTopicConfig::default().with_name(name.into()).with_value(value)
    });
    let topic = CreatableTopic::default()
        .with_name(topic_name(name))
        .with_num_partitions(partitions as i32)
        .with_replication_factor(1)
        .with_configs(settings.collect());
    CreateTopicsRequest::default().with_topics(vec![topic])
}

/// Has one topic entry for each batch.
pub fn produce_request<'a>(
    batches: impl IntoIterator<Item = (&'a TopicKey, usize, &'a Bytes)>,
) -> ProduceRequest {
    let topics = batches.into_iter().map(|(topic, index, batch)| {
        let data = PartitionProduceData::default().with_index(index as i32);
        TopicProduceData::default()
            .with_name(topic.name.clone())
            .with_topic_id(topic.id)
            .with_partition_data(vec![data.with_records(Some(batch.clone()))])
    });
    ProduceRequest::default()
        .with_acks(-1)
        .with_timeout_ms(30_000)
        .with_topic_data(topics.collect())
}

pub fn fetch_topic(topic: &TopicKey, index: usize, offset: i64, max_bytes: usize) -> FetchTopic {
    let partition = FetchPartition::default()
        .with_partition(index as i32)
        .with_fetch_offset(offset)
        .with_partition_max_bytes(max_bytes as i32);
    let named = FetchTopic::default().with_topic(topic.name.clone()).with_topic_id(topic.id);
    named.with_partitions(vec![partition])
}

pub fn offsets_request(topic: &TopicKey, index: usize, time: i64) -> ListOffsetsRequest {
    let partition = ListOffsetsPartition::default().with_partition_index(index as i32);
    let topic = ListOffsetsTopic::default().with_name(topic.name.clone());
    let topics = vec![topic.with_partitions(vec![partition.with_timestamp(time)])];
    ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(topics)
}

pub fn delete_records_request(topic: &TopicKey, index: usize, start: i64) -> DeleteRecordsRequest {
    let partition = DeleteRecordsPartition::default().with_partition_index(index as i32);
    let topic = DeleteRecordsTopic::default().with_name(topic.name.clone());
    DeleteRecordsRequest::default()
        .with_topics(vec![topic.with_partitions(vec![partition.with_offset(start)])])
}
