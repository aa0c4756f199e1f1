//! What a handler is given, and what it returns.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use bytes::{BufMut, Bytes};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::messages::{BrokerId, ResponseHeader};
use kafka_protocol::protocol::{Encodable, HeaderVersion, StrBytes};
use tokio::sync::{Mutex, MutexGuard};

use super::affinity::Affinity;
use super::fetch::FetchSession;
use crate::metadata::ClusterImage;
use crate::refusal::Refusal;
use crate::runtime::{Charge, Runtime};
use crate::shard::Shard;
use crate::transport::{Frame, PREFIX_BYTES};

/// The last such fraction of the memory for replies is for clients that keep up with theirs.
const PROMPT_READERS_SHARE: usize = 4;

/// Why a connection is closed.
#[derive(Debug)]
pub struct Hangup(pub String);

impl Hangup {
    pub fn unencodable(error: impl Display) -> Self {
        Self(format!("cannot encode the reply: {error}"))
    }
}

pub enum Reply {
    Now(Frame),
    /// First polled when all earlier replies are ready. An empty frame sends nothing.
    Later(LocalBoxFuture<'static, Result<Frame, Hangup>>),
}

impl Reply {
    pub fn later(frame: impl Future<Output = Result<Frame, Hangup>> + 'static) -> Self {
        Self::Later(frame.boxed_local())
    }
}

/// A connection as its handlers see it.
pub struct Client<R: Runtime> {
    pub shard: Rc<Shard<R>>,
    pub peer: Option<SocketAddr>,
    pub state: ClientState,
    /// Whether the oldest request waits for as long as the client likes.
    pub is_parked: Cell<bool>,
    /// Whether its next request is not read, because of those in flight.
    pub is_paused: Cell<bool>,
    /// Whether its socket takes no more of its replies.
    pub is_unread: Cell<bool>,
    session_charge: RefCell<Charge>,
}

impl<R: Runtime> Client<R> {
    pub fn new(shard: &Rc<Shard<R>>, peer: Option<SocketAddr>, state: ClientState) -> Rc<Self> {
        let (is_parked, is_paused, is_unread) = Default::default();
        let (shard, session_charge) = (shard.clone(), shard.sessions.charge(0).into());
        let client = Self { shard, peer, state, is_parked, is_paused, is_unread, session_charge };
        client.charge_for_session();
        Rc::new(client)
    }

    /// Waits until a reply of unknown size may be made. A client that asks faster than it reads
    /// leaves a part of the memory to the others, or they would wait until all such were closed.
    pub async fn room_for_reply(&self) {
        let replies = &self.shard.replies;
        let is_behind = || self.is_paused.get() || self.is_unread.get();
        replies.room(|| if is_behind() { replies.limit() / PROMPT_READERS_SHARE } else { 0 }).await;
    }

    /// To be called when the fetch session that it keeps has changed.
    pub fn charge_for_session(&self) {
        let session = self.state.fetch_session.take();
        self.session_charge.borrow_mut().set(session.as_ref().map_or(0, FetchSession::bytes));
        self.state.fetch_session.set(session);
    }
}

/// What goes along when a connection moves to another shard.
pub struct ClientState {
    pub listener: Arc<str>,
    pub affinity: Affinity,
    pub fetch_session: Cell<Option<FetchSession>>,
}

/// A broker as a reply names it.
pub struct Address {
    pub id: BrokerId,
    pub host: StrBytes,
    pub port: i32,
    pub rack: Option<StrBytes>,
}

/// One request.
pub struct Call<R: Runtime> {
    pub client: Rc<Client<R>>,
    pub version: i16,
    pub correlation_id: i32,
    /// Only for JoinGroup, since it costs a copy.
    pub client_id: Option<StrBytes>,
    pub frame_bytes: usize,
}

impl<R: Runtime> Call<R> {
    pub fn shard(&self) -> &Rc<Shard<R>> {
        &self.client.shard
    }

    /// Has a [`Reply::Later`] wait for something that may take long. The request gives up its share
    /// of the memory for requests, so what it still holds must be small or charged elsewhere.
    pub async fn parked<T>(&self, event: impl Future<Output = T>) -> T {
        self.client.is_parked.set(true);
        let outcome = event.await;
        self.client.is_parked.set(false);
        outcome
    }

    /// Waits for the turn to gather a reply that may be as large as all that is stored of a kind.
    /// The handler keeps the turn until it returns a [`Reply::Now`].
    pub async fn survey(&self) -> MutexGuard<'_, ()> {
        self.take_turn(&self.shard().survey_turn).await
    }

    /// A crowd that asks for large replies then delays other clients by one of them at a time.
    pub async fn take_turn<'a>(&self, queue: &'a Mutex<()>) -> MutexGuard<'a, ()> {
        // Also beforehand, so that a client that is behind seldom waits while it has the turn.
        self.client.room_for_reply().await;
        let turn = queue.lock().await;
        self.shard().runtime.yield_if_due().await;
        self.client.room_for_reply().await;
        turn
    }

    /// Where this client reaches the brokers: on the listener that it came by.
    pub fn addresses(&self, image: &ClusterImage) -> impl Iterator<Item = Address> {
        image.live_brokers().filter_map(|broker| {
            let listener = &*self.client.state.listener;
            let endpoint = broker.endpoints.iter().find(|it| it.listener == listener)?;
            Some(Address {
                id: broker.id.0.into(),
                host: text(&endpoint.host),
                port: endpoint.port.into(),
                rack: broker.rack.as_deref().map(text),
            })
        })
    }

    pub fn reply<M: Encodable + HeaderVersion>(&self, response: &M) -> Result<Reply, Hangup> {
        self.frame(response).map(Reply::Now)
    }

    pub fn frame<M: Encodable + HeaderVersion>(&self, response: &M) -> Result<Frame, Hangup> {
        let header = ResponseHeader::default().with_correlation_id(self.correlation_id);
        let header_version = M::header_version(self.version);
        let encode = || -> anyhow::Result<Vec<u8>> {
            let size =
                header.compute_size(header_version)? + response.compute_size(self.version)?;
            let mut frame = Vec::with_capacity(PREFIX_BYTES + size);
            frame.put_i32(size.try_into()?);
            header.encode(&mut frame, header_version)?;
            response.encode(&mut frame, self.version)?;
            Ok(frame)
        };
        let frame = encode().map_err(Hangup::unencodable)?;
        Ok(Frame::from([Bytes::from(frame)]))
    }
}

/// Copies, so that the text does not keep a request's frame in memory.
pub fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

/// The error code and message of a reply's entry.
pub fn status<T>(outcome: &Result<T, Refusal>) -> (i16, Option<StrBytes>) {
    /// A message may quote what the client sent, and must still fit a string of the protocol.
    const MAX_MESSAGE_BYTES: usize = 2000;
    let Err(Refusal { error, message }) = outcome else { return (0, None) };
    (error.code(), Some(text(&message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)])))
}
