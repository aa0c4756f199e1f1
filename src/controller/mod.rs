//! The rules by which the metadata changes. Does no I/O: it turns requests into changes, which its
//! host on the first shard commits and publishes.

mod offsets_topic;
mod settings;
mod topics;

use std::ops::Range;

pub use settings::{Alteration, Resource};
pub use topics::{Growth, NewTopic, Placement, check_topic_name};

use crate::config::BrokerConfig;
use crate::ids::{BrokerId, ProducerId};
use crate::metadata::{Change, ClusterImage};

const PRODUCER_ID_BLOCK: i64 = 1000;

/// Drafts one commit. Each decision sees those before it.
pub struct Controller<'a> {
    image: ClusterImage,
    changes: Vec<Change>,
    config: &'a BrokerConfig,
    random: &'a dyn Fn() -> u64,
}

impl<'a> Controller<'a> {
    pub fn new(image: ClusterImage, config: &'a BrokerConfig, random: &'a dyn Fn() -> u64) -> Self {
        Self { image, changes: Vec::new(), config, random }
    }

    /// The image with this draft's changes.
    pub fn image(&self) -> &ClusterImage {
        &self.image
    }

    pub fn reserve_producer_ids(&mut self) -> Range<i64> {
        let start = self.image.next_producer_id().0;
        let end = start + PRODUCER_ID_BLOCK;
        self.decide(Change::ReserveProducerIds(ProducerId(end)));
        start..end
    }

    /// A restarted broker leads only in a new epoch, since its log may end before it did in the last.
    pub fn broker_restarted(&mut self, broker: BrokerId) {
        if self.image.partition_count() > 0 {
            self.decide(Change::RaiseLeaderEpochs(broker));
        }
    }

    /// To be called once no data of a deleted topic is left.
    pub fn forget_deleted_topics(&mut self) {
        if self.image.has_deleted_topics() {
            self.decide(Change::ForgetDeletedTopics);
        }
    }

    /// Drops the draft's changes, for a request that only asks whether it would succeed.
    pub fn discard(&mut self) {
        self.changes.clear();
    }

    /// The changes to commit and the image after them, if there are any.
    pub fn finish(self) -> Option<(Vec<Change>, ClusterImage)> {
        (!self.changes.is_empty()).then_some((self.changes, self.image))
    }

    fn decide(&mut self, change: Change) {
        self.image.apply(&change).expect("the change's settings have been checked");
        self.changes.push(change);
    }
}

#[cfg(test)]
mod tests;
