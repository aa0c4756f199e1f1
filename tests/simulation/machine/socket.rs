//! Connections in memory, whose reads and writes stop short at random.

use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, BytesMut};
use corelog::runtime::Stream;
use fastrand::Rng;

use super::world::{World, scale};

/// One end. What it has sent can still be read after it has been dropped.
pub struct Socket {
    incoming: Arc<Mutex<Pipe>>,
    outgoing: Arc<Mutex<Pipe>>,
}

struct Pipe {
    bytes: BytesMut,
    capacity: usize,
    closed: bool,
    /// Its reader gets an error in place of the end.
    was_reset: bool,
    /// The reader of an empty pipe, or the writer of a full one.
    waiting: Option<Waker>,
    rng: Rng,
}

impl Socket {
    pub fn pair(world: &World) -> (Self, Self) {
        let [there, back] = [(); 2].map(|()| {
            Arc::new(Mutex::new(Pipe {
                bytes: BytesMut::new(),
                capacity: world.scale(4 << 10..=1 << 20),
                closed: false,
                was_reset: false,
                waiting: None,
                rng: Rng::with_seed(world.random()),
            }))
        });
        let near = Self { incoming: back.clone(), outgoing: there.clone() };
        (near, Self { incoming: there, outgoing: back })
    }

    pub(super) fn close(&self) {
        for mut pipe in [&self.incoming, &self.outgoing].into_iter().flat_map(|it| it.lock()) {
            pipe.closed = true;
            pipe.wake();
        }
    }

    /// Closes the connection with an error for both ends. What the other end has sent is lost.
    pub(super) fn reset(&self) {
        self.incoming.lock().unwrap().bytes.clear();
        for pipe in [&self.incoming, &self.outgoing] {
            pipe.lock().unwrap().was_reset = true;
        }
        self.close();
    }
}

impl Pipe {
    fn some_of(&mut self, bytes: usize) -> usize {
        if bytes > 0 && self.rng.u8(..4) == 0 { scale(&mut self.rng, 1..=bytes) } else { bytes }
    }

    fn wait<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        self.waiting = Some(cx.waker().clone());
        Poll::Pending
    }

    fn wake(&mut self) {
        self.waiting.take().into_iter().for_each(Waker::wake);
    }
}

impl Stream for Socket {
    type Detached = Self;

    fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut BytesMut) -> Poll<io::Result<usize>> {
        let room = buffer.capacity() - buffer.len();
        assert!(room > 0, "a read into a full buffer looks like the end of the stream");
        ready!(self.poll_readable(cx))?;
        let pipe = &mut *self.incoming.lock().unwrap();
        if pipe.was_reset && pipe.bytes.is_empty() {
            return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
        }
        let count = pipe.some_of(room.min(pipe.bytes.len()));
        buffer.extend_from_slice(&pipe.bytes[..count]);
        pipe.bytes.advance(count);
        pipe.wake();
        Poll::Ready(Ok(count))
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let pipe = &mut *self.incoming.lock().unwrap();
        if pipe.bytes.is_empty() && !pipe.closed { pipe.wait(cx) } else { Poll::Ready(Ok(())) }
    }

    fn poll_write(&self, cx: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let pipe = &mut *self.outgoing.lock().unwrap();
        if pipe.closed {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        let room = pipe.capacity - pipe.bytes.len();
        if room == 0 {
            return pipe.wait(cx);
        }
        let count = pipe.some_of(room.min(parts.iter().map(|part| part.len()).sum()));
        let end = pipe.bytes.len() + count;
        for part in parts {
            let taken = part.len().min(end - pipe.bytes.len());
            pipe.bytes.extend_from_slice(&part[..taken]);
        }
        pipe.wake();
        Poll::Ready(Ok(count))
    }

    fn peer(&self) -> Option<SocketAddr> {
        None
    }

    fn detach(self) -> Self {
        self
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.close();
    }
}
