//! Encodes a Fetch response around the log's own memory. The protocol library would copy the
//! records, and wants each partition's in one piece.

use bytes::{BufMut, Bytes, BytesMut};

use super::session::Key;
use crate::api::topic_ref::TopicRef;
use crate::shard::Fetched;
use crate::transport::{Frame, PREFIX_BYTES};

const FIRST_FLEXIBLE_VERSION: i16 = 12;
const NO_PREFERRED_REPLICA: i32 = -1;

pub struct Response {
    pub version: i16,
    pub correlation_id: i32,
    pub read_committed: bool,
}

impl Response {
    pub fn encode(&self, error_code: i16, session_id: i32, results: &[(&Key, &Fetched)]) -> Frame {
        let bytes = BytesMut::with_capacity(128 + 48 * results.len());
        let mut out = Fields { bytes, flexible: self.version >= FIRST_FLEXIBLE_VERSION };
        // Where in `out` each partition's records belong.
        let mut gaps = Vec::with_capacity(results.len());

        out.bytes.put_bytes(0, PREFIX_BYTES);
        out.bytes.put_i32(self.correlation_id);
        out.end_struct();
        let throttle_time_ms = 0;
        out.bytes.put_i32(throttle_time_ms);
        if self.version >= 7 {
            out.bytes.put_i16(error_code);
            out.bytes.put_i32(session_id);
        }
        let topics = || results.chunk_by(|(a, _), (b, _)| a.0 == b.0);
        out.length(Some(topics().count()));
        for partitions in topics() {
            out.topic(&partitions[0].0.0);
            out.length(Some(partitions.len()));
            for ((_, index), result) in partitions {
                self.partition(&mut out, *index, result);
                gaps.push(out.bytes.len());
                out.end_struct();
            }
            out.end_struct();
        }
        out.end_struct();

        let record_bytes: usize = results.iter().map(|(_, result)| result.records.bytes()).sum();
        let length = (out.bytes.len() - PREFIX_BYTES + record_bytes) as i32;
        out.bytes[..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
        let fields: Bytes = out.bytes.freeze();
        let (mut frame, mut done) = (Frame::new(), 0);
        for (gap, (_, result)) in gaps.into_iter().zip(results) {
            if result.records.bytes() > 0 {
                frame.push(fields.slice(std::mem::replace(&mut done, gap)..gap));
                frame.extend(result.records.parts().iter().cloned());
            }
        }
        frame.push(fields.slice(done..));
        frame
    }

    fn partition(&self, out: &mut Fields, index: i32, result: &Fetched) {
        out.bytes.put_i32(index);
        out.bytes.put_i16(result.error.map_or(0, |error| error.code()));
        out.bytes.put_i64(result.high_watermark.0);
        let last_stable_offset = result.high_watermark;
        out.bytes.put_i64(last_stable_offset.0);
        if self.version >= 5 {
            out.bytes.put_i64(result.log_start.0);
        }
        let aborted_transactions = self.read_committed.then_some(0);
        out.length(aborted_transactions);
        if self.version >= 11 {
            out.bytes.put_i32(NO_PREFERRED_REPLICA);
        }
        out.length(Some(result.records.bytes()));
    }
}

struct Fields {
    bytes: BytesMut,
    flexible: bool,
}

impl Fields {
    /// The length of an array or of bytes. `None` is null.
    fn length(&mut self, length: Option<usize>) {
        if !self.flexible {
            return self.bytes.put_i32(length.map_or(-1, |length| length as i32));
        }
        let mut varint = length.map_or(0, |length| length + 1);
        while varint >= 0x80 {
            self.bytes.put_u8(varint as u8 | 0x80);
            varint >>= 7;
        }
        self.bytes.put_u8(varint as u8);
    }

    fn topic(&mut self, topic: &TopicRef) {
        match topic {
            TopicRef::Id(id) => self.bytes.put_slice(id.0.as_bytes()),
            TopicRef::Name(name) => {
                match self.flexible {
                    true => self.length(Some(name.len())),
                    false => self.bytes.put_i16(name.len() as i16),
                }
                self.bytes.put_slice(name.as_bytes());
            }
        }
    }

    /// Says that there are no tagged fields.
    fn end_struct(&mut self) {
        if self.flexible {
            self.bytes.put_u8(0);
        }
    }
}
