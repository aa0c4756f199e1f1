//! What a broker can ask of the controller, and what it answers. Both cross the wire as JSON.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Alteration, Growth, NewTopic};
use crate::config::Overrides;
use crate::ids::{BrokerRun, PartitionId, TopicId};
use crate::metadata::{Broker, Proposal, TopicDefinition};
use crate::refusal::Refusal;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    CreateTopic(NewTopic),
    GrowTopic(Growth),
    DeleteTopic(TopicKey),
    AlterSettings(Alteration),
    ElectLeaders(Election, Vec<PartitionId>),
    ReserveProducerIds,
    Register {
        broker: Broker,
        /// The logs that may lack records. Only a run's first registration counts.
        damaged: Vec<PartitionId>,
        /// The deleted topics of which it has no data left.
        cleaned: Vec<TopicId>,
    },
    /// Prepares a stop. The broker repeats it until nothing remains, or its patience ends.
    Drain(BrokerRun),
    Leave(BrokerRun),
    ChangeInSync(BrokerRun, Vec<Proposal>),
    /// Cannot be mended. It is to give up its claim and go offline, if another replica is in sync.
    ReplicaDamaged(BrokerRun, PartitionId),
    /// These need no longer be offline, as of these versions of their partitions' states.
    ReplicasRestored(BrokerRun, Vec<(PartitionId, u32)>),
    /// A write has failed: what was flushed is intact, but these take no more until a restart.
    ReplicasFailed(BrokerRun, Vec<PartitionId>),
    /// No start would find data of these deleted topics there.
    Cleaned(BrokerRun, Vec<TopicId>),
}

impl Command {
    /// Whether a client asked for it, who may next ask any broker about the result.
    pub fn is_for_a_client(&self) -> bool {
        use Command::*;
        matches!(
            self,
            CreateTopic(_) | GrowTopic(_) | DeleteTopic(_) | AlterSettings(_) | ElectLeaders(..)
        )
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TopicKey {
    Name(String),
    Id(TopicId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Election {
    Preferred,
    Unclean,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Done,
    /// The one that was created or deleted.
    Topic(TopicSummary),
    /// One for each partition, in the command's order.
    Elections(Vec<Result<(), Refusal>>),
    ProducerIds(Range<i64>),
    /// How many partitions a draining broker should still wait for.
    Remaining(usize),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopicSummary {
    pub id: TopicId,
    pub name: Arc<str>,
    pub overrides: Overrides,
    pub partitions: i32,
    pub replication_factor: i16,
}

impl TopicSummary {
    pub(super) fn of(topic: &TopicDefinition) -> Self {
        Self {
            id: topic.id,
            name: topic.name.clone(),
            overrides: topic.overrides.clone(),
            partitions: topic.partitions.len() as i32,
            replication_factor: topic.partitions[0].replicas.len() as i16,
        }
    }
}
