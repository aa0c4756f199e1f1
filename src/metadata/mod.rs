//! What the cluster consists of, and where that is kept. Only the controller writes it; every shard
//! reads a snapshot of its own.

mod broker;
mod change;
mod format_1;
mod image;
mod load;
mod local;
mod plausible;
mod topic;
pub mod zookeeper;

use std::io;

use futures_util::future::LocalBoxFuture;

pub use broker::{Broker, BrokerIds, Endpoint, Standing};
pub use change::{BrokerOverrides, Change, decode_changes, encode_changes};
pub use image::{ClusterImage, TopicChange};
pub use load::{Load, Loads};
pub use local::LocalStore;
pub use plausible::check_topic_name;
pub use topic::{
    MislaidCopy, OFFSETS_TOPIC, PartitionState, Proposal, Tombstone, Topic, TopicDefinition,
};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// Nothing was written.
    #[error("another broker has become the controller")]
    Deposed,
    /// It lacks commits that this controller has made.
    #[error("ZooKeeper has gone back to an earlier state")]
    Rewound,
    /// The outcome is unknown.
    #[error(transparent)]
    Failed(#[from] io::Error),
}

pub trait MetadataStore {
    /// Makes all of `changes` durable, or none. `after` is the image that they lead to.
    fn commit<'a>(
        &'a mut self,
        changes: &'a [Change],
        after: &'a ClusterImage,
    ) -> LocalBoxFuture<'a, Result<(), StoreError>>;
}
