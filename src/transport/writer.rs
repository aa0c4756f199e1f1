//! Sends frames, many in one call and without joining their parts.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use smallvec::SmallVec;

use crate::runtime::Stream;

/// Linux takes no more parts in one call.
const MAX_PARTS: usize = 1024;
/// A call takes no further part beyond this, so that it does not hold up its core.
const MAX_CALL_BYTES: usize = 512 << 10;
/// An idle connection keeps room for no more.
const KEPT_PARTS: usize = 32;

/// The parts of a frame, its length prefix included.
pub type Frame = SmallVec<[Bytes; 1]>;

pub fn frame_bytes(frame: &Frame) -> usize {
    frame.iter().map(Bytes::len).sum()
}

#[derive(Default)]
pub struct FrameWriter {
    parts: VecDeque<Bytes>,
    bytes: usize,
}

impl FrameWriter {
    pub fn push(&mut self, frame: Frame) {
        self.bytes += frame_bytes(&frame);
        self.parts.extend(frame);
    }

    pub fn unsent_bytes(&self) -> usize {
        self.bytes
    }

    /// Sends everything that was pushed.
    pub fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        stream: &impl Stream,
    ) -> Poll<io::Result<()>> {
        while self.bytes > 0 {
            let mut listed = 0;
            let slices: SmallVec<[IoSlice<'_>; 16]> = (self.parts.iter().take(MAX_PARTS))
                .take_while(|part| {
                    listed += part.len();
                    listed - part.len() < MAX_CALL_BYTES
                })
                .map(|part| IoSlice::new(part))
                .collect();
            let mut sent = ready!(stream.poll_write(cx, &slices))?;
            drop(slices);
            self.bytes -= sent;
            while let Some(part) = self.parts.pop_front_if(|part| part.len() <= sent) {
                sent -= part.len();
            }
            if let Some(part) = self.parts.front_mut() {
                part.advance(sent);
            }
        }
        self.parts.shrink_to(KEPT_PARTS);
        Poll::Ready(Ok(()))
    }
}
