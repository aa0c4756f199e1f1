//! What the cluster consists of, and where that is kept. Only the controller writes it; every shard
//! reads a snapshot of its own.

mod image;
mod local;

use std::io;

use futures_util::future::LocalBoxFuture;

pub use image::{
    Broker, BrokerOverrides, Change, ClusterImage, Endpoint, OFFSETS_TOPIC, PartitionState, Topic,
    TopicDefinition,
};
pub use local::LocalStore;

pub trait MetadataStore {
    /// Makes all of `changes` durable, or none. `after` is the image that they lead to. After an
    /// error the outcome is unknown.
    fn commit<'a>(
        &'a mut self,
        changes: &'a [Change],
        after: &'a ClusterImage,
    ) -> LocalBoxFuture<'a, io::Result<()>>;
}
