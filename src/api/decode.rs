//! Decodes requests within a limit on their fields.
//!
//! An element of a few bytes on the wire takes about a hundred in memory, and the decoder believes
//! any array length up to the number of bytes that remain. So this buffer counts the fields that
//! are read, and claims to have no more bytes than fields are left.

use std::ops::Range;

use bytes::{Buf, Bytes};
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};

use super::call::Hangup;
use crate::runtime::Charge;

/// The widest fixed field, a UUID.
const FIELD_BYTES: usize = 16;
/// Roughly what a field takes once it is decoded, with its part of the reply.
pub const DECODED_FIELD_BYTES: usize = 128;

pub struct Decoder {
    bytes: Bytes,
    max_fields: usize,
    fields_left: usize,
}

impl Decoder {
    pub fn new(bytes: Bytes, max_fields: usize) -> Self {
        Self { bytes, max_fields, fields_left: max_fields + FIELD_BYTES }
    }

    /// Begins a new count.
    pub fn allow(&mut self, max_fields: usize) {
        *self = Self::new(std::mem::take(&mut self.bytes), max_fields);
    }

    /// Adds to `charge` the fields that were read since the count began, and returns their number.
    /// Some clients send surplus bytes after a request's body, which are ignored.
    pub fn finish(self, charge: &mut Charge) -> usize {
        let fields = self.max_fields + FIELD_BYTES - self.fields_left;
        charge.set(charge.bytes() + fields * DECODED_FIELD_BYTES);
        fields
    }

    pub fn read<T: Decodable>(&mut self, version: i16) -> Result<T, Hangup> {
        self.read_with(|decoder| T::decode(decoder, version))
    }

    pub fn read_with<T>(
        &mut self,
        decode: impl FnOnce(&mut Self) -> anyhow::Result<T>,
    ) -> Result<T, Hangup> {
        decode(self).map_err(|error| {
            let limit = self.max_fields;
            let cause = format!("{error:#}");
            Hangup(format!(
                "the request is malformed, or has over {limit} fields: {}",
                cause.trim()
            ))
        })
    }

    pub fn into_rest(self) -> Bytes {
        self.bytes
    }
}

impl Buf for Decoder {
    fn remaining(&self) -> usize {
        self.bytes.len().min(self.fields_left)
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes[..self.remaining()]
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        self.fields_left = self.fields_left.saturating_sub(1);
    }
}

impl ByteBuf for Decoder {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.bytes.peek_bytes(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.bytes.get_bytes(size)
    }

    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        self.bytes.try_get_bytes(size)
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::MetadataRequest;

    use super::*;

    fn metadata_request(topics: usize, name_bytes: usize) -> Bytes {
        let topic = [&(name_bytes as i16).to_be_bytes()[..], &vec![b'a'; name_bytes]].concat();
        [&(topics as i32).to_be_bytes()[..], &topic.repeat(topics)].concat().into()
    }

    #[test]
    fn the_limit_counts_fields_and_not_bytes() {
        let decode = |request| Decoder::new(request, 100).read::<MetadataRequest>(1);
        assert_eq!(decode(metadata_request(99, 5000)).unwrap().topics.unwrap().len(), 99);
        assert!(decode(metadata_request(200, 0)).unwrap_err().0.contains("over 100 fields"));
    }
}
