//! The bytes around a flatbuffer, as `schemas/peer.fbs` lays them out.

use bytes::{Buf, BufMut, Bytes};
use smallvec::smallvec;

use super::PeerError;
use crate::record::batches;
use crate::transport::{Frame, PREFIX_BYTES};

/// Begins a greeting. A Kafka request has its API's key here, which is never negative.
pub const MARK: &[u8] = b"\xC0log";
/// The checksum and the flatbuffer's length.
const HEADER_BYTES: usize = 8;

/// Whether a connection's first frame, without its length, comes from another broker.
pub fn is_hello(frame: &[u8]) -> bool {
    frame.starts_with(MARK)
}

pub enum Payload<'a> {
    None,
    Checked(Bytes),
    /// Record batches, which have a checksum of their own.
    Batches(&'a mut dyn Iterator<Item = Bytes>),
}

pub fn seal(mark: &[u8], flatbuffer: &[u8], payload: Payload<'_>) -> Frame {
    let mut frame: Frame = smallvec![Bytes::new()];
    let checksum = match payload {
        Payload::None => checksum(flatbuffer, &[]),
        Payload::Checked(bytes) => {
            frame.push(bytes);
            checksum(flatbuffer, &frame[1])
        }
        Payload::Batches(parts) => {
            frame.extend(parts);
            checksum(flatbuffer, &[])
        }
    };
    let head_bytes = mark.len() + HEADER_BYTES + flatbuffer.len();
    let length = head_bytes + crate::transport::frame_bytes(&frame);
    let mut head = Vec::with_capacity(PREFIX_BYTES + head_bytes);
    head.put_i32(length.try_into().expect("no message comes near 2 GiB"));
    head.put_slice(mark);
    head.put_u32(checksum);
    head.put_u32(flatbuffer.len() as u32);
    head.put_slice(flatbuffer);
    frame[0] = head.into();
    frame
}

fn checksum(flatbuffer: &[u8], payload: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&(flatbuffer.len() as u32).to_be_bytes());
    hasher.update(flatbuffer);
    hasher.update(payload);
    hasher.finalize()
}

/// Covers what the batches' own checksums do not. Each part holds whole batches.
pub fn stamps_checksum(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for part in parts {
        for header in batches(part.as_ref()).map(|batch| batch.header()) {
            hasher.update(&header.base_offset().0.to_be_bytes());
            hasher.update(&header.leader_epoch().0.to_be_bytes());
        }
    }
    hasher.finalize()
}

/// A received frame. Only its flatbuffer can tell whether the checksum covers the payload.
pub struct Opened {
    checksum: u32,
    pub flatbuffer: Bytes,
    pub payload: Bytes,
}

impl Opened {
    /// `frame` comes without its length and mark.
    pub fn new(mut frame: Bytes) -> Result<Self, PeerError> {
        if frame.len() >= HEADER_BYTES {
            let (checksum, length) = (frame.get_u32(), frame.get_u32() as usize);
            if length <= frame.len() {
                return Ok(Self { checksum, flatbuffer: frame.split_to(length), payload: frame });
            }
        }
        Err(PeerError::damaged("it ends too early"))
    }

    pub fn check(&self, payload_is_batches: bool) -> Result<(), PeerError> {
        let payload = if payload_is_batches { &[] } else { &self.payload[..] };
        if checksum(&self.flatbuffer, payload) != self.checksum {
            return Err(PeerError::damaged("its checksum is wrong"));
        }
        Ok(())
    }
}
