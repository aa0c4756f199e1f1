//! A connection to a broker that has proved itself. It belongs to one core.

use std::cell::RefCell;

use super::decode::decode;
use super::encode::{Builder, encode};
use super::link::{DetachedLink, Link};
use super::{Message, PeerError};
use crate::ids::BrokerRun;
use crate::runtime::Runtime;

/// Whatever a leader has accepted must reach its followers, so only the length's type limits a frame.
const MAX_FRAME_BYTES: usize = i32::MAX as usize;

pub struct Channel<R: Runtime> {
    link: Link<R>,
    peer: BrokerRun,
    builder: RefCell<Builder>,
}

/// A channel on its way between cores.
pub struct DetachedChannel<R: Runtime> {
    link: DetachedLink<R>,
    peer: BrokerRun,
}

impl<R: Runtime> Channel<R> {
    pub(super) fn new(link: Link<R>, peer: BrokerRun) -> Self {
        Self { link, peer, builder: RefCell::default() }
    }

    pub fn peer(&self) -> BrokerRun {
        self.peer
    }

    /// Queues a message, which goes out while some task receives or flushes. The caller bounds the
    /// queue, by [`Channel::unsent_bytes`] or by what it has in flight.
    pub fn send(&self, message: Message) {
        self.link.send(encode(&mut self.builder.borrow_mut(), message));
    }

    /// Waits for a message, and meanwhile sends what is queued. One task at a time may call it. Once
    /// a call has failed or been dropped, the channel is good only for a last [`Channel::flush`].
    pub async fn receive(&self) -> Result<Message, PeerError> {
        let message = decode(self.link.receive(MAX_FRAME_BYTES).await?)?;
        match message.is_plausible() {
            true => Ok(message),
            false => Err(PeerError::damaged("it has an impossible offset or version")),
        }
    }

    /// Waits until the socket has taken all that is queued, as for a last word before closing.
    pub async fn flush(&self) -> Result<(), PeerError> {
        Ok(self.link.flush().await?)
    }

    pub fn unsent_bytes(&self) -> usize {
        self.link.unsent_bytes()
    }

    /// Counts parts of frames too, so that a large frame on a slow network is not taken for silence.
    pub fn bytes_received(&self) -> u64 {
        self.link.bytes_received()
    }

    pub fn detach(self) -> DetachedChannel<R> {
        DetachedChannel { link: self.link.detach(), peer: self.peer }
    }

    pub fn attach(runtime: &R, channel: DetachedChannel<R>) -> Self {
        Self::new(Link::attach(runtime, channel.link), channel.peer)
    }
}
