//! Splits what a connection sends into frames.
//!
//! One read takes many small frames. A large frame gets an allocation of its own, which the log can
//! then keep instead of copying it. Between frames the reader holds no buffer.

use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use futures_lite::FutureExt;

use super::PREFIX_BYTES;
use crate::runtime::{Budget, Charge, Sleep, Stream};

const READ_BYTES: usize = 64 << 10;
/// After a large frame another is likely, and whatever is read with its prefix must be copied.
const READ_BYTES_AFTER_LARGE: usize = 1 << 10;
/// What every connection may hold, however short memory is.
const LEAST_BYTES: usize = 512;
/// A peer that stops within a frame for this long loses its connection, and the memory that it holds.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// While others wait for that memory, it must send [`LEAST_PROGRESS_BYTES`] in each such period.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
const LEAST_PROGRESS_BYTES: usize = 32 << 10;

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the peer closed the connection")]
    Closed,
    #[error("a frame announces {announced} bytes; the limit is {limit}")]
    Length { announced: i32, limit: usize },
    #[error("nothing more of a frame of {length} bytes has come for {STALL_TIMEOUT:?}")]
    Stalled { length: usize },
    #[error("a frame of {length} bytes comes too slowly, and others wait for its memory")]
    Slow { length: usize },
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Default)]
pub struct FrameReader {
    buffer: BytesMut,
    last_was_large: bool,
}

impl FrameReader {
    /// Waits for the next frame's length. The reader can then still be handed to another core.
    pub async fn length(
        &mut self,
        stream: &impl Stream,
        limit: usize,
    ) -> Result<usize, FrameError> {
        self.length_within(stream, limit, || READ_BYTES).await
    }

    /// The same, but it reads ahead only as far as there is `room`, or a little in any case.
    pub async fn length_within(
        &mut self,
        stream: &impl Stream,
        limit: usize,
        room: impl Fn() -> usize,
    ) -> Result<usize, FrameError> {
        while self.buffer.len() < PREFIX_BYTES {
            let wish = if self.last_was_large { READ_BYTES_AFTER_LARGE } else { READ_BYTES };
            poll_fn(|cx| {
                if self.buffer.is_empty() {
                    self.buffer = BytesMut::new();
                }
                ready!(stream.poll_readable(cx))?;
                self.make_room(wish.min(room()).max(LEAST_BYTES));
                let read = stream.poll_read(cx, &mut self.buffer);
                // A few bytes must not keep the whole allocation for as long as they are needed.
                if self.buffer.len() < self.buffer.capacity() / 8 {
                    self.buffer = BytesMut::from(&self.buffer[..]);
                }
                Poll::Ready(check(ready!(read)))
            })
            .await?;
        }
        let announced = (&self.buffer[..]).get_i32();
        let length = usize::try_from(announced).ok().filter(|&length| length <= limit);
        length.ok_or(FrameError::Length { announced, limit })
    }

    /// The memory of what was read ahead. The frames that lie in it share it.
    pub fn held_bytes(&self) -> usize {
        self.buffer.capacity()
    }

    /// Whether the next frame will lie in other memory than the last.
    pub fn is_drained(&self) -> bool {
        self.buffer.len() <= PREFIX_BYTES
    }

    /// Reads the frame whose length was just returned, charging `budget` as it arrives.
    pub async fn body(
        &mut self,
        stream: &impl Stream,
        length: usize,
        budget: &Rc<Budget>,
        sleep: impl Fn(Duration) -> Sleep,
    ) -> Result<(Bytes, Charge), FrameError> {
        let whole = PREFIX_BYTES + length;
        self.last_was_large = whole > READ_BYTES / 2;
        let mut charge = budget.charge(0);
        while self.buffer.len() < whole {
            // Once memory is short, a peer gets room only in proportion to what it has sent.
            let plenty = budget.available().saturating_sub(whole) >= budget.limit() / 2;
            let step = (2 * self.buffer.len()).max(LEAST_BYTES);
            let target = if plenty || charge.is_overdrawn() { whole } else { step.min(whole) };
            if target > LEAST_BYTES {
                charge.grow(target - charge.bytes(), whole).await;
            }
            // With room for the next prefix, one read ends this frame and announces the next.
            self.make_room(target + PREFIX_BYTES);
            let is_in_the_way = || charge.bytes() > 0 && budget.is_contended();
            self.fill(stream, (target, length), is_in_the_way, &sleep).await?;
        }
        self.buffer.advance(PREFIX_BYTES);
        let frame = self.buffer.split_to(length).freeze();
        if self.is_drained() {
            // Lets go of the allocation, which now belongs to the frames alone.
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        Ok((frame, charge))
    }

    /// Reads until the buffer has `target` bytes of a frame of `length`.
    async fn fill(
        &mut self,
        stream: &impl Stream,
        (target, length): (usize, usize),
        is_in_the_way: impl Fn() -> bool,
        sleep: impl Fn(Duration) -> Sleep,
    ) -> Result<(), FrameError> {
        let mut silence = Duration::ZERO;
        loop {
            let before = self.buffer.len();
            let reading = async {
                while self.buffer.len() < target {
                    check(poll_fn(|cx| stream.poll_read(cx, &mut self.buffer)).await)?;
                }
                Ok::<_, FrameError>(true)
            };
            let pause = async {
                sleep(PROGRESS_INTERVAL).await;
                Ok(false)
            };
            if reading.or(pause).await? {
                return Ok(());
            }
            let progress = self.buffer.len() - before;
            silence = if progress == 0 { silence + PROGRESS_INTERVAL } else { Duration::ZERO };
            if silence >= STALL_TIMEOUT {
                return Err(FrameError::Stalled { length });
            }
            if progress < LEAST_PROGRESS_BYTES && is_in_the_way() {
                return Err(FrameError::Slow { length });
            }
        }
    }

    fn make_room(&mut self, capacity: usize) {
        if self.buffer.capacity() < capacity {
            let mut larger = BytesMut::with_capacity(capacity);
            larger.extend_from_slice(&self.buffer);
            self.buffer = larger;
        }
    }
}

fn check(read: io::Result<usize>) -> Result<(), FrameError> {
    if read? == 0 { Err(FrameError::Closed) } else { Ok(()) }
}
