//! Creating, growing and deleting topics.

use std::sync::Arc;

use kafka_protocol::ResponseError::{
    InvalidPartitions, InvalidReplicaAssignment, InvalidReplicationFactor, InvalidRequest,
    InvalidTopicException, PolicyViolation, TopicAlreadyExists, TopicDeletionDisabled,
};
use serde::{Deserialize, Serialize};

use super::default_factor::DEFAULT_FACTOR;
use super::partition::{Gains, Revision};
use super::placement::{assign_slots, candidates, spread};
use super::settings::check_size;
use super::{Controller, TopicKey, TopicSummary};
use crate::config::{Overrides, TopicConfig};
use crate::ids::{LeaderEpoch, TopicId};
use crate::metadata::{BrokerIds, Change, PartitionState, TopicDefinition, check_topic_name};
use crate::refusal::Refusal;

const MAX_PARTITIONS_A_TOPIC: usize = 100_000;
const MAX_PARTITIONS: usize = 200_000;
/// There may be one partition for this much of the controller's memory.
const MEMORY_A_PARTITION: usize = 16 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewTopic {
    pub name: String,
    pub placement: Placement,
    pub overrides: Overrides,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    /// `None` takes the broker's default.
    Spread { partitions: Option<i32>, replication_factor: Option<i16> },
    /// Each partition's replicas, the preferred leader first.
    Assigned(Vec<BrokerIds>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Growth {
    pub topic: String,
    /// With the partitions that the topic already has.
    pub count: i32,
    /// Each new partition's replicas, the preferred leader first.
    pub assignment: Option<Vec<BrokerIds>>,
}

impl NewTopic {
    pub fn with_defaults(name: String) -> Self {
        let placement = Placement::Spread { partitions: None, replication_factor: None };
        Self { name, placement, overrides: Overrides::new() }
    }
}

impl Controller<'_> {
    pub(super) fn create_topic(&mut self, mut topic: NewTopic) -> Result<TopicSummary, Refusal> {
        self.prepare_offsets_topic(&mut topic)?;
        let NewTopic { name, placement, overrides } = topic;
        check_topic_name(&name)?;
        if self.image.topic(&name).is_some() {
            return Err(Refusal::new(
                TopicAlreadyExists,
                format!("Topic '{name}' already exists."),
            ));
        }
        if let Some(other) = self.image.namesake(&name) {
            // Monitoring tools, like Kafka itself, take the two characters for one in metric names.
            let message = format!("Topic '{name}' collides with existing topic: {other}");
            return Err(Refusal::new(InvalidTopicException, message));
        }
        let mut takes_default_factor = false;
        let replicas = match placement {
            Placement::Spread { partitions, replication_factor } => {
                let count =
                    self.check_count(0, partitions.unwrap_or(self.config.num_partitions))?;
                let chosen = replication_factor.or(self.configured_factor(&name));
                takes_default_factor = chosen.is_none();
                let factor = self.check_factor(chosen)?;
                spread(&self.image, &[], count, factor)
            }
            Placement::Assigned(replicas) => {
                self.check_count(0, replicas.len().try_into().unwrap_or(i32::MAX))?;
                self.check_assignment(&replicas, replicas[0].len())?;
                replicas
            }
        };
        let config = self.check_topic_settings(&name, &overrides)?;
        check_size(&overrides, &Overrides::new(), replicas.len())?;
        let reuses_name = self.image.name_was_deleted(&name);
        let definition = TopicDefinition {
            id: TopicId::generate(self.random),
            reuses_name,
            name: name.into(),
            overrides,
            created_at_ms: self.wall_clock_ms,
            takes_default_factor,
            partitions: self.new_partitions(replicas, &config, reuses_name),
        };
        let summary = TopicSummary::of(&definition);
        self.decide(Change::CreateTopic(Arc::new(definition)));
        Ok(summary)
    }

    pub(super) fn grow_topic(&mut self, growth: Growth) -> Result<(), Refusal> {
        let Growth { topic: name, count, assignment } = growth;
        let topic = self.image.topic(&name).ok_or_else(Refusal::unknown_topic)?.clone();
        if topic.is_internal() {
            let message =
                format!("{name} cannot grow, since its partition count places the groups.");
            return Err(Refusal::new(InvalidRequest, message));
        }
        let (present, factor) = (topic.partitions.len(), topic.partitions[0].replicas.len());
        if count <= present as i32 {
            let message = format!(
                "Topic already has {present} partition(s); {count} would not be an increase."
            );
            return Err(Refusal::new(InvalidPartitions, message));
        }
        let added = self.check_count(present, count)? - present;
        let replicas = match assignment {
            None => {
                let chosen = (!topic.takes_default_factor).then_some(factor as i16);
                spread(&self.image, &topic.partitions, added, self.check_factor(chosen)?)
            }
            Some(replicas) if replicas.len() == added => {
                self.check_assignment(&replicas, factor)?;
                replicas
            }
            Some(replicas) => {
                let assigned = replicas.len();
                let message =
                    format!("{added} partition(s) would be added, but {assigned} are assigned.");
                return Err(Refusal::new(InvalidReplicaAssignment, message));
            }
        };
        let partitions = self.new_partitions(replicas, &topic.config, topic.reuses_name);
        self.decide(Change::AddPartitions { topic: topic.id, partitions });
        Ok(())
    }

    pub(super) fn delete_topic(&mut self, key: &TopicKey) -> Result<TopicSummary, Refusal> {
        let topic = match key {
            TopicKey::Name(name) => self.image.topic(name).ok_or_else(Refusal::unknown_topic)?,
            TopicKey::Id(id) => {
                self.image.topic_by_id(*id).ok_or_else(Refusal::unknown_topic_id)?
            }
        };
        if !self.config.delete_topics {
            return Err(Refusal::new(TopicDeletionDisabled, "delete.topic.enable is false."));
        }
        if topic.is_internal() {
            let message = format!("{} holds the groups; delete those instead.", topic.name);
            return Err(Refusal::new(InvalidRequest, message));
        }
        let summary = TopicSummary::of(topic);
        self.decide(Change::DeleteTopic(summary.id));
        Ok(summary)
    }

    fn new_partitions(
        &mut self,
        replicas: Vec<BrokerIds>,
        config: &TopicConfig,
        reuses_name: bool,
    ) -> Vec<PartitionState> {
        let (states, next_slots) = assign_slots(&self.image, replicas);
        self.decide(Change::SetNextSlots(next_slots));
        let mut gains = Gains::default();
        // An assignment may name brokers that are away.
        let settled = states.into_iter().map(|mut state| {
            if reuses_name {
                state.lost_producers_below = self.image.next_producer_id();
            }
            let mut revision = Revision::new(state, &self.image, config);
            revision.settle(&mut gains);
            PartitionState { leader_epoch: LeaderEpoch(0), ..revision.state }
        });
        settled.collect()
    }

    /// Checks that a topic with `present` partitions may have `wanted`.
    fn check_count(&self, present: usize, wanted: i32) -> Result<usize, Refusal> {
        let allowed = 1..=MAX_PARTITIONS_A_TOPIC;
        let Some(wanted) = usize::try_from(wanted).ok().filter(|it| allowed.contains(it)) else {
            let message =
                format!("A topic has 1 to {MAX_PARTITIONS_A_TOPIC} partitions, not {wanted}.");
            return Err(Refusal::new(InvalidPartitions, message));
        };
        let limit = MAX_PARTITIONS.min(self.config.memory_limit_bytes / MEMORY_A_PARTITION);
        if self.image.partition_count() - present + wanted > limit {
            let message = format!(
                "All topics together may have {limit} partitions: one for each 16 KiB of \
                 memory.limit.bytes, and {MAX_PARTITIONS} at most."
            );
            return Err(Refusal::new(PolicyViolation, message));
        }
        Ok(wanted)
    }

    /// Without a `chosen` factor, the topic gets as much of the default as the brokers allow.
    fn check_factor(&self, chosen: Option<i16>) -> Result<usize, Refusal> {
        let brokers = candidates(&self.image).count();
        let factor = chosen.unwrap_or(brokers.clamp(1, DEFAULT_FACTOR) as i16);
        usize::try_from(factor).ok().filter(|it| (1..=brokers).contains(it)).ok_or_else(|| {
            let message = format!(
                "The replication factor is {factor}; it must be from 1 to the number of brokers, \
                 which is {brokers}."
            );
            Refusal::new(InvalidReplicationFactor, message)
        })
    }

    fn check_assignment(&self, partitions: &[BrokerIds], factor: usize) -> Result<(), Refusal> {
        let refuse = |message: String| Err(Refusal::new(InvalidReplicaAssignment, message));
        for replicas in partitions {
            if replicas.is_empty() || replicas.len() != factor {
                return refuse("Every partition needs the same number of replicas, from 1.".into());
            }
            for (index, id) in replicas.iter().enumerate() {
                if self.image.broker(*id).is_none() {
                    return refuse(format!("There is no broker {id}."));
                }
                if replicas[..index].contains(id) {
                    return refuse(format!("Broker {id} is named twice for one partition."));
                }
            }
        }
        Ok(())
    }
}
