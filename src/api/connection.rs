//! One client's connection: reads and dispatches requests while earlier ones wait, and sends the
//! replies in request order.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;

use super::call::{Client, ClientState, Hangup};
use super::dispatch;
use super::outgoing::{Outgoing, Pending};
use crate::ids::ShardId;
use crate::peer;
use crate::runtime::{Runtime, Sleep, Stream};
use crate::shard::Shard;
use crate::transport::{FrameError, FrameReader};

/// A client with nothing pending may start a request of this size however short memory is.
const SMALL_REQUEST_BYTES: usize = 1 << 10;
/// Roughly what a request in flight costs besides its frame.
const REQUEST_OVERHEAD_BYTES: usize = 512;
/// The connection is looked at this many times within `connections.max.idle.ms`.
const IDLE_CHECKS: u32 = 4;
/// While others wait for memory that a client holds up, it must take [`LEAST_PROGRESS_BYTES`] of its
/// replies in each such period.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
const LEAST_PROGRESS_BYTES: usize = 32 << 10;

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
    let client = Client::new(shard, stream.peer(), state);
    shard.runtime.spawn(async move {
        let connection = Connection {
            client: &client,
            stream: &stream,
            outgoing: Outgoing::new(&client),
            idle_checks: Cell::new(0),
            progress_bytes: Cell::new(0),
        };
        let end = connection.serve(&mut reader).await;
        drop(connection);
        match end {
            Ok(to) => {
                let Some(Client { shard, state, .. }) = Rc::into_inner(client) else { return };
                hand_over(&shard, to, stream.detach(), state, reader).await;
            }
            Err(End::Gone) => {}
            Err(End::Hangup(Hangup(reason))) => warn_of_closing(&client, &reason),
            Err(End::Peer(hello)) => {
                // Boxed, or its state would be a part of every client's connection.
                let accepting = Box::pin(client.shard.accept_peer(stream, reader, hello));
                if let Err(reason) = accepting.await {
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
            FrameError::Stalled { .. } | FrameError::Slow { .. } => {
                Self::Hangup(Hangup(error.to_string()))
            }
            FrameError::Length { .. } => Self::Hangup(Hangup(format!(
                "{error} (socket.request.max.bytes, and an eighth of a CPU's memory.limit.bytes). \
                 Is it a Kafka client, and without TLS?"
            ))),
        }
    }
}

struct Connection<'a, R: Runtime> {
    client: &'a Rc<Client<R>>,
    stream: &'a R::Stream,
    outgoing: Outgoing<R>,
    /// How many have passed since something was last received or sent.
    idle_checks: Cell<u32>,
    /// What has been sent since the last look at a client that holds up its replies.
    progress_bytes: Cell<usize>,
}

impl<R: Runtime> Connection<'_, R> {
    /// Returns the shard to move to, once every reply has been sent.
    async fn serve(&self, reader: &mut FrameReader) -> Result<ShardId, End> {
        let outgoing = &self.outgoing;
        let is_paused = &self.client.is_paused;
        let mut reading = pin!(self.read_requests(reader));
        let (mut ending, mut stall_check) = (None, None);
        let mut idle_check = self.next_idle_check();
        poll_fn(|cx| {
            if ending.is_none()
                && let Poll::Ready(outcome) = reading.as_mut().poll(cx)
            {
                ending = Some(outcome);
            }
            let sent = outgoing.poll_send(cx, self.stream, |bytes| {
                self.idle_checks.set(0);
                self.progress_bytes.update(|sum| sum.saturating_add(bytes));
            });
            let all_sent = sent?.map_err(End::Hangup)?.is_ready();
            if is_paused.get() && !outgoing.is_full() {
                cx.waker().wake_by_ref();
            }
            // The requests before a bad one still get their replies.
            if let Some(outcome) = ending.take_if(|end| all_sent || matches!(end, Err(End::Gone))) {
                return Poll::Ready(outcome);
            }
            if let Poll::Ready(hangup) = self.poll_stall(cx, &mut stall_check) {
                return Poll::Ready(Err(End::Hangup(hangup)));
            }
            // A client that has read all that it was sent, and waits for more, is not idle. While it
            // is not being read, though, nothing else would show that it has gone.
            if !all_sent && !outgoing.has_unsent() && !is_paused.get() {
                self.idle_checks.set(0);
            }
            self.poll_idle(cx, &mut idle_check).map(|()| Err(End::Gone))
        })
        .await
    }

    async fn read_requests(&self, reader: &mut FrameReader) -> Result<ShardId, End> {
        let (shard, outgoing) = (&self.client.shard, &self.outgoing);
        let is_paused = &self.client.is_paused;
        let limit = shard.config.request_max_bytes.min(shard.limits.largest_bytes);
        let mut last_read = None;
        loop {
            let length =
                reader.length_within(self.stream, limit, || shard.read_ahead.available()).await?;
            let read_ahead = (last_read.take())
                .unwrap_or_else(|| Rc::new(shard.read_ahead.charge(reader.held_bytes())));
            // `serve` polls again when there is room.
            poll_fn(|_| {
                is_paused.set(outgoing.is_full());
                if is_paused.get() { Poll::Pending } else { Poll::Ready(()) }
            })
            .await;
            if let Some(to) = self.client.state.affinity.take_move(shard.id) {
                return Ok(to);
            }
            let sleep = |duration| shard.runtime.sleep(duration);
            let (frame, arriving) =
                reader.body(self.stream, length, &shard.arriving, sleep).await?;
            if peer::is_hello(&frame) {
                return Err(End::Peer(frame));
            }
            let bytes = length + REQUEST_OVERHEAD_BYTES;
            let mut charge = match length <= SMALL_REQUEST_BYTES && outgoing.is_empty() {
                true => shard.requests.charge(bytes),
                false => shard.requests.reserve(bytes).await,
            };
            drop(arriving);
            self.idle_checks.set(0);
            let reply = dispatch(self.client, frame, &mut charge).await.map_err(End::Hangup)?;
            last_read = (!reader.is_drained()).then(|| read_ahead.clone());
            outgoing.push(Pending { reply, charge, _read_ahead: read_ahead });
            shard.runtime.yield_if_due().await;
        }
    }

    /// A client may leave its replies unread, or queue requests behind one that waits, but not while
    /// others need that memory.
    fn poll_stall(&self, cx: &mut Context<'_>, check: &mut Option<Sleep>) -> Poll<Hangup> {
        while self.outgoing.is_held_up() {
            let next_check = || {
                self.progress_bytes.set(0);
                self.client.shard.runtime.sleep(PROGRESS_INTERVAL)
            };
            ready!(Pin::new(check.get_or_insert_with(next_check)).poll(cx));
            if self.progress_bytes.get() < LEAST_PROGRESS_BYTES && self.outgoing.is_in_the_way() {
                let reason = "it holds up its replies, and others wait for their memory";
                return Poll::Ready(Hangup(reason.into()));
            }
            *check = None;
        }
        *check = None;
        Poll::Pending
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
