//! Produce. Batches are validated where the connection is, and appended by their partitions' shards.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::call::{Call, Hangup, Reply, status};
use super::decode::Decoder;
use super::inflation::Inflation;
use super::topic_ref::{TopicRef, route};
use super::{field_limit, legacy};
use crate::metadata::Topic;
use crate::record::{self, BatchHeader, Codec, Rejection, TimestampType};
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::shard::{Acknowledgement, Append, ByShard, answered};
use crate::transport::Frame;

/// They carry the old record formats, and are refused. They are advertised all the same, because
/// older librdkafka stops compressing when they are not.
pub const LEGACY_VERSIONS: RangeInclusive<i16> = 0..=2;
const FIRST_VERSION_WITH_ZSTD: i16 = 7;
const FIRST_VERSION_WITH_IDS: i16 = 13;
const ACKS_ALL: i16 = -1;

/// Where an append's outcome goes in the response.
#[derive(Clone, Copy)]
struct Slot {
    topic: usize,
    partition: usize,
    log_append_time: bool,
}

pub async fn handle<R: Runtime>(call: Call<R>, request: ProduceRequest) -> Result<Reply, Hangup> {
    let shard = call.shard();
    let (acks, timeout) = (request.acks, Duration::from_millis(request.timeout_ms.max(0) as u64));
    let acknowledgement = match acks {
        ACKS_ALL => Acknowledgement::Committed { timeout },
        _ => Acknowledgement::Flushed,
    };
    // The log keeps a large batch's memory if nothing else does, which is only right if that memory
    // holds little besides the batch.
    let batches = request.topic_data.iter().flat_map(|topic| &topic.partition_data);
    let keeps_frame = batches
        .filter_map(|data| data.records.as_ref())
        .find(|batch| !batch.is_empty() && batch.len() < call.frame_bytes / 2);
    let keeps_frame = keeps_frame.cloned();

    let (mut response, appends) = sort_out(&call, request).await;
    call.client.state.affinity.note(appends.only_shard());
    let mut answers = SmallVec::<[_; 2]>::new();
    for (owner, appends) in appends.into_groups() {
        let (reply, answer) = oneshot::channel();
        shard.post(owner, move |shard| shard.append(appends, acknowledgement, reply)).await;
        answers.push(answer);
    }

    Ok(Reply::later(async move {
        for answer in answers {
            for (slot, outcome) in answered(answer).await {
                let entry = &mut response.responses[slot.topic].partition_responses[slot.partition];
                (entry.error_code, entry.error_message) = status(&outcome);
                if entry.error_code == ResponseError::UnknownProducerId.code() {
                    // The log is empty. Without its start, the Java client retries for ever.
                    entry.log_start_offset = 0;
                }
                if let Ok(stored) = outcome {
                    entry.base_offset = stored.base.0;
                    entry.log_start_offset = stored.log_start.0;
                    if slot.log_append_time {
                        entry.log_append_time_ms = stored.max_timestamp;
                    }
                }
            }
        }
        drop(keeps_frame);
        if acks == 0 { silence(&response) } else { call.frame(&response) }
    }))
}

/// Returns a response that already holds the refusals, and the batches that have passed.
async fn sort_out<R: Runtime>(
    call: &Call<R>,
    request: ProduceRequest,
) -> (ProduceResponse, ByShard<Append<Slot>>) {
    let shard = call.shard();
    let (image, now_ms) = (shard.image(), shard.runtime.wall_clock_ms());
    let (mut appends, mut inflation) =
        (ByShard::default(), Inflation::new(shard, call.frame_bytes));
    let mut responses = Vec::with_capacity(request.topic_data.len());
    for TopicProduceData { name, topic_id, partition_data, .. } in request.topic_data {
        let reference = TopicRef::new(call.version >= FIRST_VERSION_WITH_IDS, &name, topic_id);
        let topic = reference.find(&image);
        let mut entries = Vec::with_capacity(partition_data.len());
        for PartitionProduceData { index, records, .. } in partition_data {
            let mut entry =
                PartitionProduceResponse::default().with_index(index).with_base_offset(-1);
            let records = records.unwrap_or_default();
            let header = BatchHeader::parse(&records).ok().copied();
            let compressed = header.is_some_and(|header| header.codec() != Codec::None);
            let admitted = async {
                let topic = topic.clone()?;
                let (owner, partition) = route(shard, topic, index)?;
                check_open(topic)?;
                check_acks(topic, index, request.acks)?;
                check_header(header, call.version)?;
                let rules = &topic.config.rules;
                let validated = match compressed {
                    true => inflation.validate(records, rules, now_ms).await,
                    false => record::validate(records, rules, now_ms),
                };
                let batch = check_batch(topic, validated, &mut entry)?;
                let log_append_time = rules.timestamp_type == TimestampType::LogAppendTime;
                let tag =
                    Slot { topic: responses.len(), partition: entries.len(), log_append_time };
                appends.push(owner, Append { partition, batch, tag });
                Ok(())
            };
            let admitted = admitted.await;
            (entry.error_code, entry.error_message) = status(&admitted);
            entries.push(entry);
            // Decompressing or compressing many batches can take long.
            if compressed || topic.as_ref().is_ok_and(|topic| topic.config.rules.codec.is_some()) {
                shard.runtime.yield_if_due().await;
            }
        }
        let (name, id) = reference.into_fields();
        let response = TopicProduceResponse::default().with_name(name.into()).with_topic_id(id);
        responses.push(response.with_partition_responses(entries));
    }
    (ProduceResponse::default().with_responses(responses), appends)
}

fn check_open(topic: &Topic) -> Result<(), Refusal> {
    if topic.is_internal() {
        let message = format!("Only the broker writes to {}.", topic.name);
        return Err(Refusal::new(ResponseError::InvalidTopicException, message));
    }
    Ok(())
}

fn check_acks(topic: &Topic, index: i32, acks: i16) -> Result<(), Refusal> {
    if !(ACKS_ALL..=1).contains(&acks) {
        let message = format!("acks is {acks}; expected 0, 1 or -1.");
        return Err(Refusal::new(ResponseError::InvalidRequiredAcks, message));
    }
    let state = &topic.partitions[index as usize];
    // The recorded minimum never exceeds the replicas, but as in Kafka a higher setting refuses.
    let needed =
        topic.config.min_insync_replicas.unwrap_or(0).max(state.min_in_sync.into()) as usize;
    let present = state.in_sync.len();
    if acks == ACKS_ALL && present < needed {
        let message = format!("min.insync.replicas is {needed}, but {present} are in sync.");
        return Err(Refusal::new(ResponseError::NotEnoughReplicas, message));
    }
    Ok(())
}

/// The rules that depend on more than the batch. A malformed header is left to validation.
fn check_header(header: Option<BatchHeader>, version: i16) -> Result<(), Refusal> {
    match header {
        Some(header) if header.is_transactional() => {
            Err(Refusal::new(ResponseError::InvalidTxnState, "corelog has no transactions."))
        }
        Some(header) if version < FIRST_VERSION_WITH_ZSTD && header.codec() == Codec::Zstd => {
            let message = format!("zstd needs Produce version {FIRST_VERSION_WITH_ZSTD}.");
            Err(Refusal::new(ResponseError::UnsupportedCompressionType, message))
        }
        _ => Ok(()),
    }
}

/// Notes in `entry` which record was at fault, if one was.
fn check_batch(
    topic: &Topic,
    validated: Result<Bytes, Rejection>,
    entry: &mut PartitionProduceResponse,
) -> Result<Bytes, Refusal> {
    let batch = validated.map_err(|rejection| {
        let Rejection { error, message, record } = rejection;
        entry.record_errors.extend(record.map(|index| {
            BatchIndexAndErrorMessage::default()
                .with_batch_index(index)
                .with_batch_index_error_message(Some(message.clone().into()))
        }));
        Refusal { error, message }
    })?;
    let (bytes, limit) = (batch.len(), topic.config.segment_bytes);
    if bytes > limit as usize {
        let message = format!("The batch has {bytes} bytes, but segment.bytes is {limit}.");
        return Err(Refusal::new(ResponseError::RecordListTooLarge, message));
    }
    Ok(batch)
}

/// With `acks=0` there is no reply, so closing the connection is the only way to report an error.
fn silence(response: &ProduceResponse) -> Result<Frame, Hangup> {
    let mut entries = response.responses.iter().flat_map(|topic| &topic.partition_responses);
    match entries.find_map(|entry| entry.error_message.as_ref()) {
        Some(message) => Err(Hangup(format!("a produce with acks=0 was refused: {message}"))),
        None => Ok(Frame::new()),
    }
}

/// Refuses every partition of a request in one of the [`LEGACY_VERSIONS`], which the protocol
/// library no longer has.
pub fn refuse_legacy<R: Runtime>(call: &Call<R>, body: &[u8]) -> Result<Reply, Hangup> {
    const MAX_FIELDS: usize = 100_000;
    // Version 3 differs only by a transactional id in front.
    let as_version_3 = [&(-1_i16).to_be_bytes(), body].concat().into();
    let request: ProduceRequest =
        Decoder::new(as_version_3, field_limit(call, MAX_FIELDS)).read(3)?;
    if request.acks == 0 {
        return Err(Hangup(format!("Produce version {} is too old", call.version)));
    }
    let topics = request.topic_data.iter().map(|it| (it.name.as_str(), &it.partition_data[..]));
    let mut reply = legacy::topics(topics, |reply, partition| {
        reply.put_i32(partition.index);
        reply.put_i16(ResponseError::UnsupportedVersion.code());
        // The offset, and in version 2 the timestamp, are -1.
        reply.put_bytes(0xff, if call.version == 2 { 16 } else { 8 });
    });
    let throttle_time_bytes = if call.version == 0 { 0 } else { 4 };
    reply.put_bytes(0, throttle_time_bytes);
    Ok(Reply::Now(legacy::frame(call.correlation_id, &reply)))
}
