//! Typed requests to one broker, any number of them in flight. A task owns the socket.

use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use kafka_protocol::protocol::Request;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{Address, Dialect, Error, FrameReader, FrameWriter, Link, Result, Roster};

/// A handle to a connection, which closes with the last one. Its callers bound what is in flight.
#[derive(Clone)]
pub struct Connection {
    calls: UnboundedSender<Call>,
    shared: Arc<Shared>,
}

struct Shared {
    dialect: Dialect,
    next_correlation_id: AtomicI32,
    failure: OnceLock<Error>,
}

struct Call {
    frame: BytesMut,
    reply: Option<Reply>,
}

struct Reply {
    waiter: oneshot::Sender<Bytes>,
    /// How long the broker may hold the request back, beyond the request timeout.
    hold: Duration,
}

impl Connection {
    pub(super) async fn open(address: &Address, roster: &Arc<Roster>) -> Result<Connection> {
        let link = Link::open(address, &roster.options);
        let Link { dialect, writer, reader } =
            roster.unless_gone(address, Duration::ZERO, link).await?;
        let (calls, queued) = unbounded_channel();
        let shared =
            Shared { dialect, next_correlation_id: AtomicI32::new(1), failure: OnceLock::new() };
        let shared = Arc::new(shared);
        tokio::spawn(drive(writer, reader, queued, shared.clone(), roster.clone()));
        Ok(Connection { calls, shared })
    }

    pub fn dialect(&self) -> &Dialect {
        &self.shared.dialect
    }

    /// Whether the connection has failed, after which every request on it fails.
    pub fn is_broken(&self) -> bool {
        self.calls.is_closed()
    }

    /// Sends `request` in the newest version that both sides know.
    pub async fn send<R: Request>(&self, request: &R) -> Result<R::Response> {
        self.send_as(request, self.dialect().version::<R>()?).await
    }

    /// As [`Connection::send`], but in no version after `newest`.
    pub async fn send_up_to<R: Request>(&self, request: &R, newest: i16) -> Result<R::Response> {
        self.send_as(request, self.dialect().version::<R>()?.min(newest)).await
    }

    /// As [`Connection::send`], for a request that the broker may `hold` for a long time.
    pub async fn send_held<R: Request>(&self, request: &R, hold: Duration) -> Result<R::Response> {
        self.call(request, self.dialect().version::<R>()?, hold).await
    }

    /// Queues `request` at once, so that requests go out in the order of these calls however their
    /// futures are polled.
    pub fn send_as<R: Request>(
        &self,
        request: &R,
        version: i16,
    ) -> impl Future<Output = Result<R::Response>> + use<R> {
        self.call(request, version, Duration::ZERO)
    }

    fn call<R: Request>(
        &self,
        request: &R,
        version: i16,
        hold: Duration,
    ) -> impl Future<Output = Result<R::Response>> + use<R> {
        let (waiter, frame) = oneshot::channel();
        let queued = self.queue(request, version, Some(Reply { waiter, hold }));
        let Connection { calls, shared } = self.clone();
        async move {
            let correlation_id = queued?;
            let frame = frame.await.map_err(|_| shared.failure())?;
            // Held until here, to keep the connection open for the reply.
            drop(calls);
            shared.dialect.decode::<R>(frame, version, correlation_id)
        }
    }

    /// Queues a request that gets no reply, as a Produce with `acks=0`.
    pub fn send_unanswered<R: Request>(&self, request: &R, version: i16) -> Result<()> {
        self.queue(request, version, None).map(drop)
    }

    fn queue<R: Request>(&self, request: &R, version: i16, reply: Option<Reply>) -> Result<i32> {
        let correlation_id = self.shared.next_correlation_id.fetch_add(1, Ordering::Relaxed);
        let frame = self.dialect().encode(request, version, correlation_id)?;
        self.calls.send(Call { frame, reply }).map_err(|_| self.shared.failure())?;
        Ok(correlation_id)
    }
}

impl Shared {
    fn failure(&self) -> Error {
        self.failure.get().cloned().unwrap_or_else(|| Error::Disconnected {
            address: self.dialect.address().clone(),
            reason: "the client is stopping".into(),
        })
    }
}

/// Writes and reads at the same time, since a broker stops reading while its replies are not taken.
async fn drive(
    mut writer: FrameWriter,
    mut reader: FrameReader,
    mut calls: UnboundedReceiver<Call>,
    shared: Arc<Shared>,
    roster: Arc<Roster>,
) {
    let address = || shared.dialect.address().clone();
    let (expect, mut expected) = unbounded_channel::<Reply>();
    let write = async {
        while let Some(Call { frame, reply }) = calls.recv().await {
            if let Some(reply) = reply {
                assert!(expect.send(reply).is_ok(), "the receiver outlives this future");
            }
            writer.write(&frame).await?;
        }
        Ok(())
    };
    // Kept out here, so that no waiter wakes before the failure has been recorded.
    let mut oldest = None;
    let read = async {
        loop {
            // Reading while idle notices a closed socket before a request is lost to it.
            oldest = tokio::select! {
                biased;
                reply = expected.recv() => reply,
                frame = reader.read() => {
                    frame?;
                    let reason = "it sent a reply to no request".into();
                    return Err(Error::Malformed { address: address(), reason });
                }
            };
            let hold = oldest.as_ref().map_or(Duration::ZERO, |it| it.hold);
            let after = roster.options.request_timeout + hold;
            let late = |_| Error::TimedOut { address: address(), after };
            let frame = roster.unless_gone(shared.dialect.address(), hold, reader.read());
            let frame = timeout(after, frame).await.map_err(late)??;
            // The caller may have stopped waiting.
            let _ = oldest.take().map(|reply| reply.waiter.send(frame));
        }
    };
    let outcome = tokio::select! {
        biased;
        outcome = read => outcome,
        outcome = write => outcome,
    };
    if let Err(failure) = outcome {
        shared.failure.get_or_init(|| failure);
    }
}
