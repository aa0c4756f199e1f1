//! Opens a connection between two brokers, in one and a half round trips.
//!
//! Each side greets even a stranger, so that both can name what keeps them apart.

use std::time::Duration;

use bytes::Bytes;
use futures_lite::FutureExt;

use super::greeting::{Greeting, Meeting, Side, VERSIONS};
use super::link::Link;
use super::{Channel, Credentials, PeerError, Purpose};
use crate::ids::BrokerId;
use crate::runtime::Runtime;
use crate::transport::FrameReader;

const TIMEOUT: Duration = Duration::from_secs(2);
/// The limit on a frame from someone who has not proved the secret yet.
pub const MAX_GREETING_BYTES: usize = 1 << 10;

/// Connects to the broker `to`.
pub async fn dial<R: Runtime>(
    runtime: &R,
    me: &Credentials,
    to: BrokerId,
    host: &str,
    port: u16,
    purpose: Purpose,
) -> Result<Channel<R>, PeerError> {
    in_time(runtime, async {
        let link = Link::new(runtime, runtime.connect(host, port).await?, FrameReader::default());
        let ours = Greeting::new(me, VERSIONS, to, purpose, || runtime.random());
        link.send(ours.encode());
        let theirs = match link.receive(MAX_GREETING_BYTES).await {
            Err(PeerError::Closed) => Err(PeerError::NoGreeting),
            Err(PeerError::Damaged(_)) => Err(PeerError::NotABroker),
            frame => Greeting::decode(frame?),
        }?;
        conclude(link, me, Meeting { side: Side::Dialling, ours, theirs }).await
    })
    .await
}

/// Takes over a connection whose first frame was `hello`, and returns what it is for.
pub async fn answer<R: Runtime>(
    runtime: &R,
    me: &Credentials,
    stream: R::Stream,
    reader: FrameReader,
    hello: Bytes,
) -> Result<(Channel<R>, Purpose), PeerError> {
    in_time(runtime, async {
        if hello.len() > MAX_GREETING_BYTES {
            return Err(PeerError::NotABroker);
        }
        let theirs = Greeting::decode(hello)?;
        let purpose = theirs.purpose;
        let link = Link::new(runtime, stream, reader);
        let ours =
            Greeting::new(me, VERSIONS, theirs.run.id, Purpose::Control, || runtime.random());
        link.send(ours.encode());
        let channel = conclude(link, me, Meeting { side: Side::Answering, ours, theirs }).await?;
        let unknown = || PeerError::damaged("the agreed version has no such kind of connection");
        Ok((channel, purpose.ok_or_else(unknown)?))
    })
    .await
}

async fn conclude<R: Runtime>(
    link: Link<R>,
    me: &Credentials,
    meeting: Meeting,
) -> Result<Channel<R>, PeerError> {
    let agreed = meeting.agree();
    if agreed.is_ok() {
        link.send(meeting.proof(&me.secret));
    }
    let flushed = link.flush().await;
    agreed?;
    flushed?;
    meeting.check_proof(&me.secret, link.receive(MAX_GREETING_BYTES).await?)?;
    Ok(Channel::new(link, meeting.theirs.run))
}

async fn in_time<T>(
    runtime: &impl Runtime,
    work: impl Future<Output = Result<T, PeerError>>,
) -> Result<T, PeerError> {
    work.or(async {
        runtime.sleep(TIMEOUT).await;
        Err(PeerError::TimedOut)
    })
    .await
}
