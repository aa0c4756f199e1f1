//! The rules by which the metadata changes. Does no I/O: it turns requests into changes, which its
//! host on the first shard commits and publishes.

mod brokers;
mod command;
mod default_factor;
mod leadership;
mod liveness;
mod offsets_topic;
mod partition;
mod placement;
mod settings;
mod succession;
mod topics;

use std::ops::Range;

pub use command::{Command, Election, Outcome, TopicKey, TopicSummary};
pub use liveness::{Liveness, Presence};
pub use settings::{Alteration, Resource};
pub use succession::{Contact, Move, PULSE_INTERVAL, Succession};
pub use topics::{Growth, NewTopic, Placement};

pub use crate::metadata::check_topic_name;

use crate::config::BrokerConfig;
use crate::ids::{BrokerId, ProducerId};
use crate::metadata::{Change, ClusterImage};
use crate::refusal::Refusal;

const PRODUCER_ID_BLOCK: i64 = 1000;

/// Drafts one commit. Each decision sees those before it.
pub struct Controller<'a> {
    image: ClusterImage,
    changes: Vec<Change>,
    config: &'a BrokerConfig,
    random: &'a dyn Fn() -> u64,
    wall_clock_ms: i64,
}

impl<'a> Controller<'a> {
    pub fn new(
        image: ClusterImage,
        config: &'a BrokerConfig,
        random: &'a dyn Fn() -> u64,
        wall_clock_ms: i64,
    ) -> Self {
        Self { image, changes: Vec::new(), config, random, wall_clock_ms }
    }

    /// The image with this draft's changes.
    pub fn image(&self) -> &ClusterImage {
        &self.image
    }

    /// A command that is refused changes nothing.
    pub fn execute(&mut self, command: Command) -> Result<Outcome, Refusal> {
        match command {
            Command::CreateTopic(topic) => return self.create_topic(topic).map(Outcome::Topic),
            Command::DeleteTopic(key) => return self.delete_topic(&key).map(Outcome::Topic),
            Command::ElectLeaders(election, partitions) => {
                return Ok(Outcome::Elections(self.elect_leaders(election, &partitions)));
            }
            Command::ReserveProducerIds => {
                return Ok(Outcome::ProducerIds(self.reserve_producer_ids()));
            }
            Command::Drain(run) => return self.drain(run).map(Outcome::Remaining),
            Command::GrowTopic(growth) => self.grow_topic(growth)?,
            Command::AlterSettings(alteration) => self.alter_settings(alteration)?,
            Command::Register { broker, damaged, cleaned } => {
                self.register(broker, &damaged, &cleaned)?;
            }
            Command::Leave(run) => self.fence(&[run]),
            Command::ChangeInSync(run, proposals) => self.change_in_sync(run, &proposals),
            Command::ReplicaDamaged(run, partition) => self.give_up_replica(run, partition)?,
            Command::ReplicasRestored(run, partitions) => {
                self.restore_replicas(run, &partitions)?
            }
            Command::ReplicasFailed(run, partitions) => self.fail_replicas(run, &partitions)?,
            Command::Cleaned(run, topics) => {
                self.registered(run)?;
                self.note_cleaned(run.id, &topics);
            }
        }
        Ok(Outcome::Done)
    }

    /// From now on the settings of `controller` count, which may differ from its predecessor's.
    pub fn take_over(&mut self, controller: BrokerId) {
        if self.image.controller != controller {
            self.decide(Change::SetController(controller));
        }
        self.settle_all();
    }

    /// Drops the draft's changes, for a request that only asks whether it would succeed.
    pub fn discard(&mut self) {
        self.changes.clear();
    }

    /// The changes to commit and the image after them, if there are any.
    pub fn finish(mut self) -> Option<(Vec<Change>, ClusterImage)> {
        self.image.version.0 += 1;
        (!self.changes.is_empty()).then_some((self.changes, self.image))
    }

    fn reserve_producer_ids(&mut self) -> Range<i64> {
        let start = self.image.next_producer_id().0;
        let end = start + PRODUCER_ID_BLOCK;
        self.decide(Change::ReserveProducerIds(ProducerId(end)));
        start..end
    }

    fn decide(&mut self, change: Change) {
        self.image.apply(&change).expect("the change's settings have been checked");
        self.changes.push(change);
    }
}

#[cfg(test)]
mod tests;
