//! ListOffsets in version 0, which the protocol library no longer has. Burrow, and other users of
//! sarama, send it whatever the broker advertises.
//!
//! The reply has room for a list of offsets a partition. It holds the one that version 1 would
//! give, or none.

use bytes::{Buf, BufMut};
use kafka_protocol::messages::list_offsets_request::ListOffsetsTopic;
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};
use kafka_protocol::protocol::buf::ByteBuf;
use kafka_protocol::protocol::{Decodable, StrBytes};

use super::call::{Call, Hangup, Reply};
use super::decode::Decoder;
use super::field_limit;
use super::legacy;
use super::list_offsets::respond;
use crate::runtime::{Charge, Runtime};

const MAX_FIELDS: usize = 1_000_000;

pub fn handle<R: Runtime>(
    call: Call<R>,
    mut body: Decoder,
    charge: &mut Charge,
) -> Result<Reply, Hangup> {
    body.allow(field_limit(&call, MAX_FIELDS));
    let request = body.read_with(decode)?;
    body.finish(charge);
    Ok(Reply::later(async move {
        Ok(legacy::frame(call.correlation_id, &encode(&respond(&call, request).await)))
    }))
}

fn decode(body: &mut Decoder) -> anyhow::Result<ListOffsetsRequest> {
    let mut request = ListOffsetsRequest::default().with_replica_id(body.try_get_i32()?.into());
    for _ in 0..body.try_get_i32()? {
        let name_bytes = body.try_get_i16()?.try_into()?;
        let name = StrBytes::from_utf8(body.try_get_bytes(name_bytes)?)?;
        let mut topic = ListOffsetsTopic::default().with_name(name.into());
        for _ in 0..body.try_get_i32()? {
            topic.partitions.push(Decodable::decode(body, 1)?);
            let _max_offsets = body.try_get_i32()?;
        }
        request.topics.push(topic);
    }
    Ok(request)
}

fn encode(response: &ListOffsetsResponse) -> Vec<u8> {
    let topics = response.topics.iter().map(|topic| (topic.name.as_str(), &topic.partitions[..]));
    legacy::topics(topics, |reply, partition| {
        reply.put_i32(partition.partition_index);
        reply.put_i16(partition.error_code);
        let found = partition.offset >= 0;
        reply.put_i32(found.into());
        if found {
            reply.put_i64(partition.offset);
        }
    })
}
