//! A snapshot of the metadata. Copies share their memory, so taking one is cheap.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::config::{BrokerConfig, ConfigError, TopicConfig};
use crate::ids::{BrokerId, ClusterId, LeaderEpoch, PartitionId, ProducerId, TopicId};

/// The unit in which metadata is stored and passed on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    CreateTopic(Arc<TopicDefinition>),
    DeleteTopic(TopicId),
    /// No data of the topics deleted so far is left.
    ForgetDeletedTopics,
    /// Every partition that this broker leads begins a new leader epoch.
    RaiseLeaderEpochs(BrokerId),
    /// The ids below this one may have been handed out.
    ReserveProducerIds(ProducerId),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicDefinition {
    pub id: TopicId,
    pub name: Arc<str>,
    /// The settings that were set on the topic itself.
    pub overrides: BTreeMap<String, String>,
    /// Partitions take consecutive slots, and slots are dealt to the shards in turn.
    pub first_slot: u64,
    /// A topic of this name was deleted shortly before, and its producers may still be running.
    pub reuses_name: bool,
    pub partitions: Vec<PartitionState>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionState {
    pub leader: BrokerId,
    pub leader_epoch: LeaderEpoch,
    pub replicas: Vec<BrokerId>,
    pub in_sync: Vec<BrokerId>,
}

#[derive(Debug)]
pub struct Topic {
    pub definition: Arc<TopicDefinition>,
    /// The overrides on top of this broker's defaults.
    pub config: TopicConfig,
}

impl Deref for Topic {
    type Target = TopicDefinition;

    fn deref(&self) -> &TopicDefinition {
        &self.definition
    }
}

impl TopicDefinition {
    pub fn partition(&self, index: i32) -> Option<&PartitionState> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    pub fn partition_ids(&self) -> impl Iterator<Item = PartitionId> {
        (0..self.partitions.len() as i32).map(|index| PartitionId { topic: self.id, index })
    }
}

#[derive(Clone, Debug)]
pub struct Broker {
    pub id: BrokerId,
    pub rack: Option<String>,
    pub endpoints: Vec<Endpoint>,
}

/// Where clients reach one of a broker's listeners.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub listener: String,
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug)]
pub struct ClusterImage {
    pub cluster_id: ClusterId,
    pub controller: BrokerId,
    /// The live ones.
    pub brokers: Arc<[Broker]>,
    topics: OrdMap<Arc<str>, Arc<Topic>>,
    topics_by_id: OrdMap<TopicId, Arc<Topic>>,
    /// Each name with its dots as underscores, and as it is.
    flattened_names: OrdMap<String, Arc<str>>,
    deleted_topics: OrdSet<TopicId>,
    /// Those of `deleted_topics`, as far as this image has seen them.
    deleted_names: OrdSet<Arc<str>>,
    partition_count: usize,
    next_slot: u64,
    next_producer_id: ProducerId,
}

impl ClusterImage {
    pub fn new(cluster_id: ClusterId, controller: BrokerId, brokers: Vec<Broker>) -> Self {
        Self {
            cluster_id,
            controller,
            brokers: brokers.into(),
            topics: OrdMap::new(),
            topics_by_id: OrdMap::new(),
            flattened_names: OrdMap::new(),
            deleted_topics: OrdSet::new(),
            deleted_names: OrdSet::new(),
            partition_count: 0,
            next_slot: 0,
            next_producer_id: ProducerId(0),
        }
    }

    /// Fails, and changes nothing, if a topic's settings are not valid on this broker.
    pub fn apply(&mut self, change: &Change, broker: &BrokerConfig) -> Result<(), ConfigError> {
        match change {
            Change::CreateTopic(definition) => {
                let config = broker.topic_config(&definition.overrides)?;
                self.insert(Topic { definition: definition.clone(), config });
            }
            Change::DeleteTopic(id) => {
                self.deleted_names.extend(self.topics_by_id.get(id).map(|it| it.name.clone()));
                self.remove(*id);
                self.deleted_topics.insert(*id);
            }
            Change::RaiseLeaderEpochs(leader) => {
                for topic in self.topics.clone().values() {
                    let mut definition = TopicDefinition::clone(topic);
                    let led = definition.partitions.iter_mut().filter(|it| it.leader == *leader);
                    led.for_each(|partition| partition.leader_epoch.0 += 1);
                    self.insert(Topic {
                        definition: definition.into(),
                        config: topic.config.clone(),
                    });
                }
            }
            Change::ForgetDeletedTopics => {
                (self.deleted_topics, self.deleted_names) = Default::default()
            }
            Change::ReserveProducerIds(end) => self.next_producer_id = *end,
        }
        Ok(())
    }

    fn insert(&mut self, topic: Topic) {
        self.remove(topic.id);
        self.flattened_names.insert(flatten(&topic.name), topic.name.clone());
        self.partition_count += topic.partitions.len();
        self.next_slot = self.next_slot.max(topic.first_slot + topic.partitions.len() as u64);
        let topic = Arc::new(topic);
        self.topics.insert(topic.name.clone(), topic.clone());
        self.topics_by_id.insert(topic.id, topic);
    }

    fn remove(&mut self, id: TopicId) {
        if let Some(topic) = self.topics_by_id.remove(&id) {
            self.topics.remove(&topic.name);
            self.flattened_names.remove(&flatten(&topic.name));
            self.partition_count -= topic.partitions.len();
        }
    }

    /// The fewest changes that lead from an empty image to this one.
    pub fn as_changes(&self) -> Vec<Change> {
        let topics = self.topics().map(|topic| Change::CreateTopic(topic.definition.clone()));
        let deleted = self.deleted_topics.iter().copied().map(Change::DeleteTopic);
        topics.chain(deleted).chain([Change::ReserveProducerIds(self.next_producer_id)]).collect()
    }

    /// In the order of their names.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topics.values()
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics.get(name)
    }

    pub fn topic_by_id(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics_by_id.get(&id)
    }

    /// A topic whose name differs from `name` at most in dots for underscores.
    pub fn namesake(&self, name: &str) -> Option<&str> {
        self.flattened_names.get(&flatten(name)).map(|name| &**name)
    }

    pub fn was_deleted(&self, id: TopicId) -> bool {
        self.deleted_topics.contains(&id)
    }

    pub fn name_was_deleted(&self, name: &str) -> bool {
        self.deleted_names.contains(name)
    }

    pub fn has_deleted_topics(&self) -> bool {
        !self.deleted_topics.is_empty()
    }

    pub fn partition_count(&self) -> usize {
        self.partition_count
    }

    pub fn next_slot(&self) -> u64 {
        self.next_slot
    }

    pub fn next_producer_id(&self) -> ProducerId {
        self.next_producer_id
    }
}

fn flatten(name: &str) -> String {
    name.replace('.', "_")
}
