//! The Kafka client that the commands use. It works against any broker from Kafka 2.1 on, and runs
//! on tokio, so that the commands also work where io_uring is blocked.
//!
//! From the bottom: a [`Link`] is a socket whose API versions have been agreed, a [`Connection`]
//! pipelines typed requests over one, and a [`Cluster`] finds the right broker and retries.
//! The [`producer`] and the [`consumer`] stream records through a cluster, and a member of a
//! [`group`] learns which partitions are its to read.

mod address;
mod admin;
mod cluster;
mod connection;
pub mod consumer;
mod error;
pub mod group;
mod leaders;
mod link;
mod list_offsets;
mod metadata;
pub mod producer;
mod roster;
mod settings;

use std::time::Duration;

pub use address::Address;
pub use admin::{EligibleLeaders, Reassignment};
pub use cluster::{Cluster, Retries};
pub use connection::Connection;
pub use error::{Error, Result, check};
pub use leaders::{Answers, TopicPartition, by_topic};
pub use link::{Dialect, FrameReader, FrameWriter, Link};
pub use list_offsets::{FoundOffsets, Isolation, OffsetQuery};
pub use metadata::{Metadata, Partition, Topic};
use roster::Roster;
pub use settings::{Resource, Setting, Settings, Source, Synonym, min_in_sync};

/// How to reach a cluster, and how long to wait for it.
#[derive(Clone, Debug)]
pub struct Options {
    pub bootstrap: Vec<Address>,
    pub client_id: String,
    /// How long to wait for the first broker, which may still be starting.
    pub bootstrap_timeout: Duration,
    /// How long to wait for one connection, with its negotiation.
    pub connect_timeout: Duration,
    /// How long to wait for one reply.
    pub request_timeout: Duration,
    /// How long to keep retrying an operation.
    pub retry_timeout: Duration,
    pub retry_backoff: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            bootstrap: vec![Address { host: "localhost".into(), port: 9092 }],
            client_id: "corelog".into(),
            bootstrap_timeout: Duration::from_secs(3),
            connect_timeout: Duration::from_secs(10),
            request_timeout: Duration::from_secs(30),
            retry_timeout: Duration::from_secs(60),
            retry_backoff: Duration::from_millis(100),
        }
    }
}

impl Options {
    /// The request timeout, for the requests that tell it to the broker.
    pub fn request_timeout_ms(&self) -> i32 {
        as_millis(self.request_timeout)
    }
}

/// A time as requests give it.
fn as_millis(time: Duration) -> i32 {
    time.as_millis().try_into().unwrap_or(i32::MAX)
}

/// Runs `work` to its end on this thread.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A thread that is stuck in a name lookup, or on a terminal, must not keep the process alive.
    runtime.shutdown_background();
    outcome
}
