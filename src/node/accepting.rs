//! Takes connections from a listener. Runs on the first shard.

use std::collections::VecDeque;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use tokio::sync::oneshot;

use crate::api;
use crate::ids::ShardId;
use crate::runtime::Runtime;
use crate::runtime::linux::{Acceptor, Linux, Socket};
use crate::shard::Shard;

const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Deals connections to the shards in turn.
pub async fn accept_forever(first: &Rc<Shard<Linux>>, acceptor: Acceptor, listener: Arc<str>) {
    let mut last_warning = None;
    let mut warn = |problem: &dyn Display| {
        if last_warning.is_none_or(|at: Instant| at.elapsed() > WARNING_INTERVAL) {
            last_warning = Some(Instant::now());
            tracing::warn!("cannot accept a connection on {listener}: {problem}");
        }
    };
    let mut applicants = Applicants::default();
    for to in (0..first.shard_count()).map(ShardId).cycle() {
        match acceptor.accept().await {
            Ok(socket) if socket.has_permit() => {
                api::accept(first, to, socket, listener.clone()).await
            }
            Ok(socket) => {
                warn(&format_args!(
                    "there are {}, as many as open files and memory allow; raise `ulimit -n` or \
                     memory.limit.bytes",
                    first.limits.connections
                ));
                applicants.add(first, socket);
            }
            Err(error) => {
                warn(&error);
                first.runtime.sleep(ACCEPT_BACKOFF).await;
            }
        }
        first.runtime.yield_if_due().await;
    }
}

/// The connections beyond the limit for clients, oldest first. Dropping one's entry closes it, unless
/// it has shown itself to be from another broker by then.
#[derive(Default)]
struct Applicants(VecDeque<oneshot::Sender<()>>);

impl Applicants {
    /// The oldest makes way, so that silent ones cannot keep a broker out.
    fn add(&mut self, first: &Rc<Shard<Linux>>, socket: Socket) {
        let places = first.limits.applicants.div_ceil(first.config.listeners.len());
        if places == 0 {
            return;
        }
        self.0.retain(|entry| !entry.is_closed());
        if self.0.len() == places {
            self.0.pop_front();
        }
        let ((entry, dropped), shard) = (oneshot::channel(), first.clone());
        self.0.push_back(entry);
        first.runtime.spawn(async move {
            let stream = shard.runtime.attach(socket);
            api::accept_if_broker(&shard, stream).or(async { _ = dropped.await }).await;
        });
    }
}
