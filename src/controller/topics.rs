//! Creating, growing and deleting topics.

use std::sync::Arc;

use kafka_protocol::ResponseError::{
    InvalidPartitions, InvalidReplicaAssignment, InvalidReplicationFactor, InvalidRequest,
    InvalidTopicException, PolicyViolation, TopicAlreadyExists, TopicDeletionDisabled,
};

use super::Controller;
use crate::config::Overrides;
use crate::ids::{BrokerId, LeaderEpoch, TopicId};
use crate::metadata::{Change, PartitionState, Topic, TopicDefinition};
use crate::refusal::Refusal;

/// With a partition's number, the longest name is the longest that a directory can have.
const MAX_NAME_BYTES: usize = 249;
const MAX_PARTITIONS_A_TOPIC: usize = 100_000;
const MAX_PARTITIONS: usize = 200_000;
pub const DEFAULT_REPLICAS: usize = 3;

pub struct NewTopic {
    pub name: String,
    pub placement: Placement,
    pub overrides: Overrides,
}

pub enum Placement {
    /// `None` takes the broker's default.
    Spread { partitions: Option<i32>, replication_factor: Option<i16> },
    /// Each partition's replicas, the preferred leader first.
    Assigned(Vec<Vec<BrokerId>>),
}

pub struct Growth {
    pub topic: String,
    /// With the partitions that the topic already has.
    pub count: i32,
    /// Each new partition's replicas, the preferred leader first.
    pub assignment: Option<Vec<Vec<BrokerId>>>,
}

impl NewTopic {
    pub fn with_defaults(name: String) -> Self {
        let placement = Placement::Spread { partitions: None, replication_factor: None };
        Self { name, placement, overrides: Overrides::new() }
    }
}

pub fn check_topic_name(name: &str) -> Result<(), Refusal> {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let problem = if name.is_empty() || name.len() > MAX_NAME_BYTES {
        format!("it must have 1 to {MAX_NAME_BYTES} characters, not {}", name.len())
    } else if !name.bytes().all(legal) {
        format!("{name:?} has a character other than ASCII letters, digits, '.', '_' and '-'")
    } else if matches!(name, "." | ".." | "__cluster_metadata") {
        format!("it cannot be {name:?}")
    } else {
        return Ok(());
    };
    Err(Refusal::new(InvalidTopicException, format!("Topic name is invalid: {problem}.")))
}

impl Controller<'_> {
    pub fn create_topic(&mut self, mut topic: NewTopic) -> Result<Arc<Topic>, Refusal> {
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
        let first_slot = self.image.next_slot();
        let partitions = match placement {
            Placement::Spread { partitions, replication_factor } => {
                let count =
                    self.check_count(0, partitions.unwrap_or(self.config.num_partitions))?;
                self.spread(first_slot, count, self.replica_count(replication_factor)?)
            }
            Placement::Assigned(replicas) => {
                self.check_count(0, replicas.len().try_into().unwrap_or(i32::MAX))?;
                self.check_assignment(&replicas, replicas[0].len())?;
                replicas.into_iter().map(new_partition).collect()
            }
        };
        self.check_topic_settings(&name, &overrides)?;
        let id = TopicId::generate(self.random);
        let reuses_name = self.image.name_was_deleted(&name);
        let definition = TopicDefinition {
            id,
            name: name.into(),
            overrides,
            first_slot,
            reuses_name,
            partitions,
        };
        self.decide(Change::CreateTopic(Arc::new(definition)));
        Ok(self.image.topic_by_id(id).expect("it has just been created").clone())
    }

    pub fn grow_topic(&mut self, growth: Growth) -> Result<(), Refusal> {
        let Growth { topic: name, count, assignment } = growth;
        let topic = self.image.topic(&name).ok_or_else(Refusal::unknown_topic)?;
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
        let partitions = match assignment {
            None => self.spread(topic.first_slot + present as u64, added, factor),
            Some(replicas) if replicas.len() == added => {
                self.check_assignment(&replicas, factor)?;
                replicas.into_iter().map(new_partition).collect()
            }
            Some(replicas) => {
                let assigned = replicas.len();
                let message =
                    format!("{added} partition(s) would be added, but {assigned} are assigned.");
                return Err(Refusal::new(InvalidReplicaAssignment, message));
            }
        };
        self.decide(Change::AddPartitions { topic: topic.id, partitions });
        Ok(())
    }

    pub fn delete_topic(&mut self, id: TopicId) -> Result<(), Refusal> {
        if !self.config.delete_topics {
            return Err(Refusal::new(TopicDeletionDisabled, "delete.topic.enable is false."));
        }
        if let Some(topic) = self.image.topic_by_id(id).filter(|topic| topic.is_internal()) {
            let message = format!("{} holds the groups; delete those instead.", topic.name);
            return Err(Refusal::new(InvalidRequest, message));
        }
        self.decide(Change::DeleteTopic(id));
        Ok(())
    }

    /// Checks that a topic with `present` partitions may have `wanted`.
    fn check_count(&self, present: usize, wanted: i32) -> Result<usize, Refusal> {
        let allowed = 1..=MAX_PARTITIONS_A_TOPIC;
        let Some(wanted) = usize::try_from(wanted).ok().filter(|it| allowed.contains(it)) else {
            let message =
                format!("A topic has 1 to {MAX_PARTITIONS_A_TOPIC} partitions, not {wanted}.");
            return Err(Refusal::new(InvalidPartitions, message));
        };
        if self.image.partition_count() - present + wanted > MAX_PARTITIONS {
            let message = format!("All topics together may have {MAX_PARTITIONS} partitions.");
            return Err(Refusal::new(PolicyViolation, message));
        }
        Ok(wanted)
    }

    fn replica_count(&self, requested: Option<i16>) -> Result<usize, Refusal> {
        let brokers = self.image.brokers.len();
        let Some(factor) = requested.or(self.config.default_replication_factor) else {
            return Ok(brokers.min(DEFAULT_REPLICAS));
        };
        usize::try_from(factor).ok().filter(|it| (1..=brokers).contains(it)).ok_or_else(|| {
            let message = format!(
                "The replication factor is {factor}; it must be from 1 to the number of brokers, \
                 which is {brokers}."
            );
            Refusal::new(InvalidReplicationFactor, message)
        })
    }

    fn spread(&self, first_slot: u64, count: usize, replicas: usize) -> Vec<PartitionState> {
        let brokers = &self.image.brokers;
        let place = |slot: usize| (slot..slot + replicas).map(|at| brokers[at % brokers.len()].id);
        (first_slot as usize..)
            .take(count)
            .map(|slot| new_partition(place(slot).collect()))
            .collect()
    }

    fn check_assignment(&self, partitions: &[Vec<BrokerId>], factor: usize) -> Result<(), Refusal> {
        let refuse = |message: String| Err(Refusal::new(InvalidReplicaAssignment, message));
        for replicas in partitions {
            if replicas.is_empty() || replicas.len() != factor {
                return refuse("Every partition needs the same number of replicas, from 1.".into());
            }
            for (index, id) in replicas.iter().enumerate() {
                if !self.image.brokers.iter().any(|broker| broker.id == *id) {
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

fn new_partition(replicas: Vec<BrokerId>) -> PartitionState {
    let (leader, in_sync) = (replicas[0], replicas.clone());
    PartitionState { leader, leader_epoch: LeaderEpoch(0), replicas, in_sync }
}
