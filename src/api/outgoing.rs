//! A connection's replies, from when their requests are dispatched until they have been sent.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use super::call::{Client, Hangup, Reply};
use crate::runtime::{Charge, Runtime, Stream};
use crate::transport::{Frame, FrameWriter, frame_bytes};

const MAX_PENDING_REQUESTS: usize = 1024;
/// An idle connection keeps room for no more.
const KEPT_PENDING_REQUESTS: usize = 16;
/// One client's pending requests take at most this fraction of the shard's budget for them.
const CLIENT_SHARE: usize = 8;
/// The last such fraction of that budget is for clients that have nothing pending.
const NEWCOMERS_SHARE: usize = 4;
/// A client with this much still to receive gets no further reply prepared.
const MAX_UNSENT_BYTES: usize = 1 << 20;
/// Pending requests that take no more are in nobody's way.
const HARMLESS_BYTES: usize = 4 << 10;

pub struct Pending {
    pub reply: Reply,
    pub charge: Charge,
    /// For the memory that the request may share with those that were read with it.
    pub _read_ahead: Rc<Charge>,
}

pub struct Outgoing<R: Runtime> {
    client: Rc<Client<R>>,
    /// In request order.
    pending: RefCell<VecDeque<Pending>>,
    pending_bytes: Cell<usize>,
    writer: RefCell<FrameWriter>,
    /// For the most that the writer has held since it was last empty.
    unsent: RefCell<Charge>,
}

impl<R: Runtime> Outgoing<R> {
    pub fn new(client: &Rc<Client<R>>) -> Self {
        let (pending, pending_bytes, writer) = Default::default();
        let unsent = client.shard.replies.charge(0).into();
        client.shard.count_connections(1);
        Self { client: client.clone(), pending, pending_bytes, writer, unsent }
    }

    pub fn push(&self, mut entry: Pending) {
        let mut pending = self.pending.borrow_mut();
        match &entry.reply {
            Reply::Now(frame) if pending.is_empty() => {
                entry.charge = self.client.shard.replies.charge(frame_bytes(frame));
            }
            // It stays with the requests, since one before it may wait for room among the replies.
            Reply::Now(frame) => entry.charge.set(frame_bytes(frame)),
            Reply::Later(_) => {}
        }
        self.pending_bytes.update(|bytes| bytes + entry.charge.bytes());
        pending.push_back(entry);
    }

    pub fn is_empty(&self) -> bool {
        self.pending.borrow().is_empty() && !self.has_unsent()
    }

    pub fn has_unsent(&self) -> bool {
        self.writer.borrow().unsent_bytes() > 0
    }

    /// Whether the next request must wait for an earlier one's reply.
    pub fn is_full(&self) -> bool {
        let requests = &self.client.shard.requests;
        // A large request that waits for room would never find it among deep pipelines.
        let is_short =
            requests.available() < requests.limit() / NEWCOMERS_SHARE || requests.is_contended();
        self.pending.borrow().len() >= MAX_PENDING_REQUESTS
            || self.pending_bytes.get() >= requests.limit() / CLIENT_SHARE
            || (is_short && !self.is_empty())
    }

    /// Whether it holds memory that only the client's own doing can free.
    pub fn is_held_up(&self) -> bool {
        self.has_unsent() || (self.client.is_parked.get() && self.pending_bytes.get() > 0)
    }

    /// Whether others wait for a kind of memory of which it holds more than a little.
    pub fn is_in_the_way(&self) -> bool {
        let shard = &self.client.shard;
        (self.has_unsent() && shard.replies.is_contended())
            || (self.pending_bytes.get() > HARMLESS_BYTES && shard.requests.is_contended())
    }

    /// Sends the replies that are ready, in one call if it can. Ready when none is left.
    pub fn poll_send(
        &self,
        cx: &mut Context<'_>,
        stream: &impl Stream,
        on_progress: impl Fn(usize),
    ) -> Poll<io::Result<Result<(), Hangup>>> {
        let (mut writer, mut unsent) = (self.writer.borrow_mut(), self.unsent.borrow_mut());
        let replies = &self.client.shard.replies;
        loop {
            let mut waiting = false;
            let room = || MAX_UNSENT_BYTES.min(replies.available()).max(1);
            while !waiting && writer.unsent_bytes() < room() {
                match self.poll_next(cx) {
                    Poll::Ready(Ok(frame)) => {
                        writer.push(frame);
                        let bytes = unsent.bytes().max(writer.unsent_bytes());
                        unsent.set(bytes);
                    }
                    Poll::Ready(Err(hangup)) => {
                        let _ = writer.poll_send(cx, stream);
                        return Poll::Ready(Ok(Err(hangup)));
                    }
                    Poll::Pending => waiting = true,
                }
            }
            let before = writer.unsent_bytes();
            let sent = writer.poll_send(cx, stream);
            if writer.unsent_bytes() < before {
                on_progress(before - writer.unsent_bytes());
            }
            self.client.is_unread.set(sent.is_pending());
            ready!(sent)?;
            unsent.set(0);
            let mut pending = self.pending.borrow_mut();
            if pending.is_empty() {
                pending.shrink_to(KEPT_PENDING_REQUESTS);
                return Poll::Ready(Ok(Ok(())));
            }
            if waiting {
                return Poll::Pending;
            }
        }
    }

    fn poll_next(&self, cx: &mut Context<'_>) -> Poll<Result<Frame, Hangup>> {
        let mut pending = self.pending.borrow_mut();
        let Some(Pending { reply, charge, .. }) = pending.front_mut() else { return Poll::Pending };
        let outcome = match reply {
            Reply::Later(future) => future.as_mut().poll(cx),
            Reply::Now(frame) => Poll::Ready(Ok(std::mem::take(frame))),
        };
        if outcome.is_ready() || self.client.is_parked.get() {
            self.pending_bytes.update(|bytes| bytes - charge.bytes());
            charge.set(0);
        }
        if outcome.is_ready() {
            pending.pop_front();
        }
        outcome
    }
}

impl<R: Runtime> Drop for Outgoing<R> {
    fn drop(&mut self) {
        self.client.shard.count_connections(-1);
    }
}
