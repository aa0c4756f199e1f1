//! Encodes replies in the old versions that the protocol library no longer has.

use bytes::{BufMut, Bytes};

use crate::transport::Frame;

/// A reply's array of topics, each with its name and its array of partitions.
pub fn topics<'a, P: 'a>(
    topics: impl ExactSizeIterator<Item = (&'a str, &'a [P])>,
    put_partition: impl Fn(&mut Vec<u8>, &P),
) -> Vec<u8> {
    let mut body = Vec::new();
    body.put_i32(topics.len() as i32);
    for (name, partitions) in topics {
        body.put_i16(name.len() as i16);
        body.put_slice(name.as_bytes());
        body.put_i32(partitions.len() as i32);
        partitions.iter().for_each(|partition| put_partition(&mut body, partition));
    }
    body
}

pub fn frame(correlation_id: i32, body: &[u8]) -> Frame {
    let header = correlation_id.to_be_bytes();
    let length = ((header.len() + body.len()) as i32).to_be_bytes();
    Frame::from([Bytes::from([&length, &header, body].concat())])
}
