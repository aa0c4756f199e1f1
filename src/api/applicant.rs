//! A connection beyond the limit for clients, which is served only if it is from another broker.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;

use crate::peer;
use crate::runtime::{Budget, Runtime};
use crate::shard::Shard;
use crate::transport::FrameReader;

/// A broker greets as soon as it has connected.
const GREETING_TIMEOUT: Duration = Duration::from_secs(1);

/// Returns once the connection is closed, or has been taken over.
pub async fn accept_if_broker<R: Runtime>(shard: &Rc<Shard<R>>, stream: R::Stream) {
    let (mut reader, budget) = (FrameReader::default(), Budget::new(peer::MAX_GREETING_BYTES));
    let first_frame = async {
        let length = reader.length_within(&stream, budget.limit(), || 0).await.ok()?;
        let sleep = |duration| shard.runtime.sleep(duration);
        Some(reader.body(&stream, length, &budget, sleep).await.ok()?.0)
    };
    let silence = async {
        shard.runtime.sleep(GREETING_TIMEOUT).await;
        None
    };
    if let Some(hello) = first_frame.or(silence).await.filter(|frame| peer::is_hello(frame))
        && let Err(reason) = shard.accept_peer(stream, reader, hello).await
    {
        tracing::warn!("closing a connection beyond the limit for clients: {reason}");
    }
}
