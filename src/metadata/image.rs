//! A snapshot of the metadata. Copies share their memory, so taking one is cheap.

use std::collections::BTreeMap;
use std::ops::{Bound, Deref};
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::config::{ConfigError, Overrides, Settings, TopicConfig};
use crate::ids::{BrokerId, ClusterId, LeaderEpoch, PartitionId, ProducerId, TopicId};

/// Holds the groups and their commits.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// The unit in which metadata is stored and passed on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    CreateTopic(Arc<TopicDefinition>),
    AddPartitions {
        topic: TopicId,
        partitions: Vec<PartitionState>,
    },
    /// Replaces a topic's overrides.
    ConfigureTopic {
        topic: TopicId,
        overrides: Overrides,
    },
    ConfigureBrokers(BrokerOverrides),
    DeleteTopic(TopicId),
    /// No data of the topics deleted so far is left.
    ForgetDeletedTopics,
    /// Every partition that this broker leads begins a new leader epoch.
    RaiseLeaderEpochs(BrokerId),
    /// The ids below this one may have been handed out.
    ReserveProducerIds(ProducerId),
}

/// The brokers' settings that were set at run time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerOverrides {
    pub for_all: Overrides,
    pub by_broker: BTreeMap<BrokerId, Overrides>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicDefinition {
    pub id: TopicId,
    pub name: Arc<str>,
    /// The settings that were set on the topic itself.
    pub overrides: Overrides,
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
    pub fn is_internal(&self) -> bool {
        &*self.name == OFFSETS_TOPIC
    }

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
    /// The broker that holds this image, and whose defaults its topics have.
    holder: BrokerId,
    settings: Arc<Settings>,
    broker_overrides: Arc<BrokerOverrides>,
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
    /// An empty cluster, which `holder` controls. `settings` are those that it was started with.
    pub fn new(
        cluster_id: ClusterId,
        holder: BrokerId,
        brokers: Vec<Broker>,
        settings: Arc<Settings>,
    ) -> Self {
        Self {
            cluster_id,
            controller: holder,
            brokers: brokers.into(),
            holder,
            settings,
            broker_overrides: Arc::default(),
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

    /// Fails, and changes nothing, if a setting's name or value is not valid.
    pub fn apply(&mut self, change: &Change) -> Result<(), ConfigError> {
        match change {
            Change::CreateTopic(definition) => self.define(definition.clone())?,
            Change::AddPartitions { topic, partitions } => {
                self.redefine(*topic, |it| it.partitions.extend_from_slice(partitions))?;
            }
            Change::ConfigureTopic { topic, overrides } => {
                self.redefine(*topic, |it| it.overrides = overrides.clone())?;
            }
            Change::ConfigureBrokers(overrides) => {
                let own = overrides.by_broker.get(&self.holder).cloned().unwrap_or_default();
                self.settings = self.settings.overridden(&overrides.for_all, &own)?.into();
                self.broker_overrides = overrides.clone().into();
                for topic in self.topics.clone().values() {
                    self.define(topic.definition.clone())?;
                }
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

    /// Refuses settings that conflict. [`Self::apply`] does not, since a state that is long past
    /// may conflict with the file that the broker has today.
    pub fn check_settings(&self) -> Result<(), ConfigError> {
        self.settings.topic_config(&Overrides::new())?.check()?;
        self.topics().try_for_each(|it| it.config.check().map_err(|error| error.in_topic(&it.name)))
    }

    fn define(&mut self, definition: Arc<TopicDefinition>) -> Result<(), ConfigError> {
        let config = self.settings.topic_config(&definition.overrides);
        let config = config.map_err(|error| error.in_topic(&definition.name))?;
        self.insert(Topic { definition, config });
        Ok(())
    }

    fn redefine(
        &mut self,
        id: TopicId,
        edit: impl FnOnce(&mut TopicDefinition),
    ) -> Result<(), ConfigError> {
        let Some(topic) = self.topic_by_id(id) else { return Ok(()) };
        let mut definition = TopicDefinition::clone(topic);
        edit(&mut definition);
        self.define(definition.into())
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
        let start = [
            Change::ConfigureBrokers(self.broker_overrides().clone()),
            Change::ReserveProducerIds(self.next_producer_id),
        ];
        start.into_iter().chain(topics).chain(deleted).collect()
    }

    /// Those in effect on this broker.
    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }

    pub fn broker_overrides(&self) -> &BrokerOverrides {
        &self.broker_overrides
    }

    /// In the order of their names.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topics.values()
    }

    /// In the order of their names, from `first` on.
    pub fn topics_from(&self, first: &str) -> impl Iterator<Item = &Arc<Topic>> {
        let names = (Bound::Included(first), Bound::Unbounded);
        self.topics.range::<_, str>(names).map(|(_, topic)| topic)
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
