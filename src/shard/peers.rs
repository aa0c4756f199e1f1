//! Opens connections to other brokers, and takes theirs to the shard that serves them.

use std::rc::Rc;

use bytes::Bytes;

use super::Shard;
use super::control::HOST;
use crate::ids::BrokerId;
use crate::metadata::Endpoint;
use crate::peer::{self, Channel, PeerError, Purpose};
use crate::runtime::Runtime;
use crate::transport::FrameReader;

impl<R: Runtime> Shard<R> {
    /// Takes over a connection whose first frame was `hello`. Fails with what is worth a warning.
    pub async fn accept_peer(
        self: &Rc<Self>,
        stream: R::Stream,
        reader: FrameReader,
        hello: Bytes,
    ) -> Result<(), String> {
        let me = self.credentials.get().ok_or("it is a broker, but this one is in no cluster")?;
        let (channel, purpose) = match peer::answer(&self.runtime, me, stream, reader, hello).await
        {
            Ok(answered) => answered,
            Err(error) if error.is_routine() => return Ok(()),
            Err(error) => return Err(error.to_string()),
        };
        let to = match purpose {
            Purpose::Replication(to) | Purpose::Lending(to) => to,
            Purpose::Control | Purpose::Poll => HOST,
        };
        // The leader may still be thinking of an earlier run, which had more shards.
        if to.0 < self.shard_count() {
            let channel = channel.detach();
            let serve = move |shard: &Rc<Self>| {
                let channel = Channel::attach(&shard.runtime, channel);
                shard.runtime.spawn(shard.clone().serve_peer(channel, purpose));
            };
            self.post(to, serve).await;
        }
        Ok(())
    }

    pub(super) async fn dial(
        &self,
        to: BrokerId,
        Endpoint { host, port, .. }: &Endpoint,
        purpose: Purpose,
    ) -> Result<Channel<R>, PeerError> {
        let me = self.credentials.get().expect("only a cluster's broker has peers");
        peer::dial(&self.runtime, me, to, host, *port, purpose).await
    }

    async fn serve_peer(self: Rc<Self>, channel: Channel<R>, purpose: Purpose) {
        let peer = channel.peer().id;
        let end = match purpose {
            Purpose::Control => self.control().serve_session(channel).await,
            Purpose::Poll => self.control().answer_poll(channel).await,
            Purpose::Replication(_) => Err(self.serve_uplink(channel).await),
            Purpose::Lending(_) => self.lend(channel).await,
        };
        if let Some(error) = end.err().filter(|error| !error.is_routine()) {
            tracing::warn!("closing a connection from broker {peer}: {error}");
        }
    }
}
