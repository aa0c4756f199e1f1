//! One client's connection: reads and dispatches requests while earlier ones wait, and sends the
//! replies in request order.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;

use super::call::{Client, ClientState, Hangup, Reply};
use super::dispatch;
use crate::ids::ShardId;
use crate::peer;
use crate::runtime::{Charge, Runtime, Sleep, Stream};
use crate::shard::Shard;
use crate::transport::{Frame, FrameError, FrameReader, FrameWriter, frame_bytes};

const MAX_PENDING_REQUESTS: usize = 1024;
/// One client's pending requests take at most this fraction of the shard's budget for them.
const CLIENT_SHARE: usize = 8;
/// A client with this much still to receive gets no further reply prepared.
const MAX_UNSENT_BYTES: usize = 1 << 20;
/// Roughly what a request in flight costs besides its frame.
const REQUEST_OVERHEAD_BYTES: usize = 512;
/// The connection is looked at this many times within `connections.max.idle.ms`.
const IDLE_CHECKS: u32 = 4;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

type Detached<R> = <<R as Runtime>::Stream as Stream>::Detached;

/// Has the shard `to` serve a connection that came in by `listener`.
pub async fn accept<R: Runtime>(
    shard: &Rc<Shard<R>>,
    to: ShardId,
    socket: Detached<R>,
    listener: Arc<str>,
) {
    let state =
        ClientState { listener, affinity: Default::default(), fetch_session: Cell::new(None) };
    hand_over(shard, to, socket, state, FrameReader::default()).await;
}

async fn hand_over<R: Runtime>(
    shard: &Rc<Shard<R>>,
    to: ShardId,
    socket: Detached<R>,
    state: ClientState,
    reader: FrameReader,
) {
    shard.post(to, move |shard| start(shard, socket, state, reader)).await;
}

fn start<R: Runtime>(
    shard: &Rc<Shard<R>>,
    socket: Detached<R>,
    state: ClientState,
    mut reader: FrameReader,
) {
    let stream = shard.runtime.attach(socket);
    let connection = Connection {
        client: Rc::new(Client { shard: shard.clone(), peer: stream.peer(), state }),
        stream,
        pending: RefCell::default(),
        pending_bytes: Cell::new(0),
        idle_checks: Cell::new(0),
    };
    shard.runtime.spawn(async move {
        match connection.serve(&mut reader).await {
            Ok(to) => {
                let Connection { client, stream, .. } = connection;
                let Some(Client { shard, state, .. }) = Rc::into_inner(client) else { return };
                hand_over(&shard, to, stream.detach(), state, reader).await;
            }
            Err(End::Gone) => {}
            Err(End::Hangup(Hangup(reason))) => warn_of_closing(&connection.client, &reason),
            Err(End::Peer(hello)) => {
                let Connection { client, stream, .. } = connection;
                if let Err(reason) = client.shard.accept_peer(stream, reader, hello).await {
                    warn_of_closing(&client, &reason);
                }
            }
        }
    });
}

fn warn_of_closing<R: Runtime>(client: &Client<R>, reason: &str) {
    let peer = client.peer.map_or("a client".into(), |peer| peer.to_string());
    tracing::warn!("closing the connection from {peer}: {reason}");
}

enum End {
    /// The client has left, or has been idle for too long.
    Gone,
    Hangup(Hangup),
    /// It is another broker, and has sent this greeting.
    Peer(Bytes),
}

impl From<io::Error> for End {
    fn from(_: io::Error) -> Self {
        Self::Gone
    }
}

impl From<FrameError> for End {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::Closed | FrameError::Io(_) => Self::Gone,
            FrameError::Stalled { .. } => Self::Hangup(Hangup(error.to_string())),
            FrameError::Length { .. } => Self::Hangup(Hangup(format!(
                "{error} (socket.request.max.bytes). Is it a Kafka client, and without TLS?"
            ))),
        }
    }
}

struct Connection<R: Runtime> {
    client: Rc<Client<R>>,
    stream: R::Stream,
    /// In request order, each with the memory that it holds.
    pending: RefCell<VecDeque<(Reply, Charge)>>,
    pending_bytes: Cell<usize>,
    /// How many have passed since something was last received or sent.
    idle_checks: Cell<u32>,
}

#[derive(Default)]
struct Outgoing {
    writer: FrameWriter,
    charges: Vec<Charge>,
    /// Runs while the client takes nothing of what it is sent.
    stall: Option<Sleep>,
}

impl<R: Runtime> Connection<R> {
    /// Returns the shard to move to, once every reply has been sent.
    async fn serve(&self, reader: &mut FrameReader) -> Result<ShardId, End> {
        let mut reading = pin!(self.read_requests(reader));
        let mut ending = None;
        let mut outgoing = Outgoing::default();
        let mut idle_check = self.next_idle_check();
        poll_fn(|cx| {
            if ending.is_none()
                && let Poll::Ready(outcome) = reading.as_mut().poll(cx)
            {
                ending = Some(outcome);
            }
            let was_full = self.is_full();
            let all_sent = self.poll_replies(cx, &mut outgoing)?.is_ready();
            if was_full && !self.is_full() {
                cx.waker().wake_by_ref();
            }
            // The requests before a bad one still get their replies.
            if let Some(outcome) = ending.take_if(|end| all_sent || matches!(end, Err(End::Gone))) {
                return Poll::Ready(outcome);
            }
            // A client that has read all that it was sent, and waits for more, is not idle. While it
            // is not being read, though, nothing else would show that it has gone.
            if !all_sent && outgoing.writer.unsent_bytes() == 0 && !self.is_full() {
                self.idle_checks.set(0);
            }
            self.poll_idle(cx, &mut idle_check).map(|()| Err(End::Gone))
        })
        .await
    }

    async fn read_requests(&self, reader: &mut FrameReader) -> Result<ShardId, End> {
        let shard = &self.client.shard;
        loop {
            // `serve` polls again when there is room.
            poll_fn(|_| if self.is_full() { Poll::Pending } else { Poll::Ready(()) }).await;
            let length = reader.length(&self.stream, shard.config.request_max_bytes).await?;
            if let Some(to) = self.client.state.affinity.take_move(shard.id) {
                return Ok(to);
            }
            let sleep = |duration| shard.runtime.sleep(duration);
            let (frame, arriving) =
                reader.body(&self.stream, length, &shard.arriving, sleep).await?;
            if peer::is_hello(&frame) {
                return Err(End::Peer(frame));
            }
            let charge = shard.requests.reserve(length + REQUEST_OVERHEAD_BYTES).await;
            drop(arriving);
            self.idle_checks.set(0);
            let entry = match dispatch(&self.client, frame).await.map_err(End::Hangup)? {
                Reply::Now(frame) => {
                    let charge = shard.replies.charge(frame_bytes(&frame));
                    (Reply::Now(frame), charge)
                }
                later => (later, charge),
            };
            self.pending_bytes.update(|bytes| bytes + entry.1.bytes());
            self.pending.borrow_mut().push_back(entry);
            shard.runtime.yield_if_due().await;
        }
    }

    fn is_full(&self) -> bool {
        self.pending.borrow().len() >= MAX_PENDING_REQUESTS
            || self.pending_bytes.get() >= self.client.shard.requests.limit() / CLIENT_SHARE
    }

    /// Sends the replies that are ready, in one call if it can. Ready when none is left.
    fn poll_replies(&self, cx: &mut Context<'_>, outgoing: &mut Outgoing) -> Poll<Result<(), End>> {
        let Outgoing { writer, charges, stall } = outgoing;
        loop {
            let mut waiting = false;
            while !waiting && writer.unsent_bytes() < MAX_UNSENT_BYTES {
                match self.poll_next_reply(cx) {
                    Poll::Ready(Ok(frame)) => {
                        charges.push(self.client.shard.replies.charge(frame_bytes(&frame)));
                        writer.push(frame);
                    }
                    Poll::Ready(Err(hangup)) => {
                        let _ = writer.poll_send(cx, &self.stream);
                        return Poll::Ready(Err(End::Hangup(hangup)));
                    }
                    Poll::Pending => waiting = true,
                }
            }
            let unsent = writer.unsent_bytes();
            let sent = writer.poll_send(cx, &self.stream);
            if writer.unsent_bytes() < unsent {
                self.idle_checks.set(0);
                *stall = None;
            }
            if sent?.is_pending() {
                return self.poll_stall(cx, stall).map(|hangup| Err(End::Hangup(hangup)));
            }
            charges.clear();
            if self.pending.borrow().is_empty() {
                return Poll::Ready(Ok(()));
            }
            if waiting {
                return Poll::Pending;
            }
        }
    }

    fn poll_next_reply(&self, cx: &mut Context<'_>) -> Poll<Result<Frame, Hangup>> {
        let mut pending = self.pending.borrow_mut();
        let outcome = match pending.front_mut() {
            None => return Poll::Pending,
            Some((Reply::Later(future), _)) => ready!(future.as_mut().poll(cx)),
            Some((Reply::Now(frame), _)) => Ok(std::mem::take(frame)),
        };
        let released = pending.pop_front().map_or(0, |(_, charge)| charge.bytes());
        self.pending_bytes.update(|bytes| bytes - released);
        Poll::Ready(outcome)
    }

    /// A client may leave its replies unread, but not while others need that memory.
    fn poll_stall(&self, cx: &mut Context<'_>, stall: &mut Option<Sleep>) -> Poll<Hangup> {
        let Shard { runtime, replies, .. } = &*self.client.shard;
        loop {
            ready!(Pin::new(stall.get_or_insert_with(|| runtime.sleep(STALL_TIMEOUT))).poll(cx));
            if replies.available() < replies.limit() / 4 {
                let reason = "it does not read its replies, and memory for them is short";
                return Poll::Ready(Hangup(reason.into()));
            }
            *stall = None;
        }
    }

    fn next_idle_check(&self) -> Sleep {
        let shard = &self.client.shard;
        shard.runtime.sleep(shard.config.connections_max_idle / IDLE_CHECKS)
    }

    /// Counting checks spares each request a look at the clock.
    fn poll_idle(&self, cx: &mut Context<'_>, check: &mut Sleep) -> Poll<()> {
        while self.idle_checks.get() <= IDLE_CHECKS {
            ready!(Pin::new(&mut *check).poll(cx));
            self.idle_checks.update(|checks| checks + 1);
            *check = self.next_idle_check();
        }
        Poll::Ready(())
    }
}
