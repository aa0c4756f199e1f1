//! Frames in both directions on one connection. The task that waits for a frame also does the sending.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use futures_util::task::AtomicWaker;

use super::PeerError;
use crate::runtime::{Budget, Runtime, Stream};
use crate::transport::{Frame, FrameReader, FrameWriter};

/// A frame up to half of this gets its memory at once, and a larger one as it arrives.
const ARRIVING_BYTES: usize = 256 << 20;

pub struct Link<R: Runtime> {
    runtime: R,
    stream: Metered<R::Stream>,
    /// Away while a frame is awaited, and lost if that wait is given up.
    reader: Cell<Option<FrameReader>>,
    writer: RefCell<FrameWriter>,
    /// Its own, since what brokers tell each other must not wait for what clients hold.
    arriving: Rc<Budget>,
    receiver: AtomicWaker,
    flusher: AtomicWaker,
}

pub struct DetachedLink<R: Runtime> {
    socket: <R::Stream as Stream>::Detached,
    reader: Option<FrameReader>,
    writer: FrameWriter,
}

impl<R: Runtime> Link<R> {
    pub fn new(runtime: &R, stream: R::Stream, reader: FrameReader) -> Self {
        Self {
            runtime: runtime.clone(),
            stream: Metered { stream, received: Cell::new(0) },
            reader: Cell::new(Some(reader)),
            writer: RefCell::default(),
            arriving: Budget::new(ARRIVING_BYTES),
            receiver: AtomicWaker::new(),
            flusher: AtomicWaker::new(),
        }
    }

    pub fn send(&self, frame: Frame) {
        self.writer.borrow_mut().push(frame);
        self.receiver.wake();
    }

    /// Returns a frame without its length.
    pub async fn receive(&self, limit: usize) -> Result<Bytes, PeerError> {
        let mut reader = self.reader.take().ok_or(PeerError::Closed)?;
        let frame = {
            let mut reading = pin!(async {
                let length = reader.length(&self.stream, limit).await?;
                let sleep = |duration| self.runtime.sleep(duration);
                Ok(reader.body(&self.stream, length, &self.arriving, sleep).await?.0)
            });
            poll_fn(|cx| {
                let sent = self.poll_send(cx);
                // A last word is still read when the other side no longer listens.
                if let Poll::Ready(frame) = reading.as_mut().poll(cx) {
                    return Poll::Ready(frame);
                }
                if let Poll::Ready(Err(error)) = sent {
                    return Poll::Ready(Err(PeerError::Io(error)));
                }
                self.receiver.register(cx.waker());
                Poll::Pending
            })
            .await?
        };
        self.reader.set(Some(reader));
        Ok(frame)
    }

    pub async fn flush(&self) -> io::Result<()> {
        poll_fn(|cx| {
            let sent = self.poll_send(cx);
            if sent.is_pending() {
                self.flusher.register(cx.waker());
            }
            sent
        })
        .await
    }

    fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let sent = ready!(self.writer.borrow_mut().poll_send(cx, &self.stream));
        // The socket wakes only the task that asked last.
        self.flusher.wake();
        Poll::Ready(sent)
    }

    pub fn unsent_bytes(&self) -> usize {
        self.writer.borrow().unsent_bytes()
    }

    pub fn bytes_received(&self) -> u64 {
        self.stream.received.get()
    }

    pub fn detach(self) -> DetachedLink<R> {
        let (reader, writer) = (self.reader.into_inner(), self.writer.into_inner());
        DetachedLink { socket: self.stream.detach(), reader, writer }
    }

    pub fn attach(runtime: &R, DetachedLink { socket, reader, writer }: DetachedLink<R>) -> Self {
        let link = Self::new(runtime, runtime.attach(socket), FrameReader::default());
        Self { reader: Cell::new(reader), writer: RefCell::new(writer), ..link }
    }
}

/// Counts the bytes that are read.
struct Metered<S> {
    stream: S,
    received: Cell<u64>,
}

impl<S: Stream> Stream for Metered<S> {
    type Detached = S::Detached;

    fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut BytesMut) -> Poll<io::Result<usize>> {
        let count = ready!(self.stream.poll_read(cx, buffer))?;
        self.received.update(|received| received + count as u64);
        Poll::Ready(Ok(count))
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.poll_readable(cx)
    }

    fn poll_write(&self, cx: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        self.stream.poll_write(cx, parts)
    }

    fn peer(&self) -> Option<SocketAddr> {
        self.stream.peer()
    }

    fn detach(self) -> S::Detached {
        self.stream.detach()
    }
}
