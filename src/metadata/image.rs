//! A snapshot of the metadata. Copies share their memory, so taking one is cheap.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use imbl::ordmap::DiffItem;
use imbl::{OrdMap, OrdSet};
use uuid::Uuid;

use super::{
    Broker, BrokerOverrides, Change, Loads, PartitionState, Standing, Tombstone, Topic,
    TopicDefinition,
};
use crate::config::{ConfigError, Overrides, Settings};
use crate::ids::{BrokerId, ClusterId, MetadataVersion, PartitionId, ProducerId, TopicId};

#[derive(Clone, Debug)]
pub struct ClusterImage {
    pub cluster_id: ClusterId,
    pub controller: BrokerId,
    pub version: MetadataVersion,
    /// The broker that holds this image, and whose defaults its topics have.
    holder: BrokerId,
    settings: Arc<Settings>,
    broker_overrides: Arc<BrokerOverrides>,
    brokers: OrdMap<BrokerId, Arc<Broker>>,
    topics: OrdMap<Arc<str>, Arc<Topic>>,
    topics_by_id: OrdMap<TopicId, Arc<Topic>>,
    /// Each name with its dots as underscores, and as it is.
    flattened_names: OrdMap<String, Arc<str>>,
    tombstones: OrdMap<TopicId, Tombstone>,
    deleted_names: OrdSet<(Arc<str>, TopicId)>,
    partition_count: usize,
    loads: Arc<Loads>,
    next_slots: Arc<BTreeMap<BrokerId, u32>>,
    next_producer_id: ProducerId,
}

/// A topic in an earlier image and in a later one.
pub type TopicChange<'a> = (Option<&'a Arc<Topic>>, Option<&'a Arc<Topic>>);

impl ClusterImage {
    /// An empty cluster. `settings` are those that `holder` was started with.
    pub fn new(cluster_id: ClusterId, holder: BrokerId, settings: Arc<Settings>) -> Self {
        Self {
            cluster_id,
            controller: BrokerId::NOBODY,
            version: MetadataVersion(0),
            holder,
            settings,
            broker_overrides: Arc::default(),
            brokers: OrdMap::new(),
            topics: OrdMap::new(),
            topics_by_id: OrdMap::new(),
            flattened_names: OrdMap::new(),
            tombstones: OrdMap::new(),
            deleted_names: OrdSet::new(),
            partition_count: 0,
            loads: Arc::default(),
            next_slots: Arc::default(),
            next_producer_id: ProducerId(0),
        }
    }

    /// Moves on to the next version. Fails, and changes nothing, if a change is not valid.
    pub fn commit(&mut self, changes: &[Change]) -> Result<(), ConfigError> {
        let mut next = self.clone();
        for change in changes {
            change.check(&next).map_err(ConfigError)?;
            next.apply(change)?;
        }
        next.version.0 += 1;
        *self = next;
        Ok(())
    }

    /// What `snapshot` describes, for the same cluster and holder.
    pub fn restored(
        &self,
        version: MetadataVersion,
        snapshot: &[Change],
    ) -> Result<Self, ConfigError> {
        let settings = self.settings.overridden(&Overrides::new(), &Overrides::new())?;
        let mut image = Self::new(self.cluster_id, self.holder, settings.into());
        image.commit(snapshot)?;
        Ok(Self { version, ..image })
    }

    /// The fewest changes that lead from an empty image to this one.
    pub fn as_changes(&self) -> Vec<Change> {
        let mut changes = vec![
            Change::ConfigureBrokers(self.broker_overrides().clone()),
            Change::ReserveProducerIds(self.next_producer_id),
            Change::SetController(self.controller),
            Change::SetNextSlots(BTreeMap::clone(&self.next_slots)),
        ];
        changes.extend(self.brokers.values().cloned().map(Change::SetBroker));
        changes.extend(self.topics().map(|topic| Change::CreateTopic(topic.definition.clone())));
        changes.extend(self.tombstones().cloned().map(Change::SetTombstone));
        changes
    }

    /// Each topic that differs, by id. What the two images share is not looked at.
    pub fn changed_topics<'a>(&'a self, earlier: &'a Self) -> Vec<TopicChange<'a>> {
        let changes = earlier.topics_by_id.diff(&self.topics_by_id).map(|item| match item {
            DiffItem::Add(_, after) => (None, Some(after)),
            DiffItem::Update { old: (_, before), new: (_, after) } => (Some(before), Some(after)),
            DiffItem::Remove(_, before) => (Some(before), None),
        });
        changes.collect()
    }

    /// Fails, and changes nothing, if a setting's name or value is not valid.
    pub fn apply(&mut self, change: &Change) -> Result<(), ConfigError> {
        match change {
            Change::CreateTopic(definition) => {
                self.define(definition.clone())?;
                self.flattened_names.insert(flatten(&definition.name), definition.name.clone());
                self.count_in(&definition.partitions);
            }
            Change::AddPartitions { topic, partitions } => self.edit(*topic, |image, all| {
                all.extend_from_slice(partitions);
                image.count_in(partitions);
            }),
            Change::UpdatePartitions { topic, partitions } => self.edit(*topic, |image, all| {
                for (index, after) in partitions {
                    let Some(state) = all.get_mut(*index as usize) else { continue };
                    if state.replicas != after.replicas {
                        Arc::make_mut(&mut image.loads).replace(&state.replicas, &after.replicas);
                    }
                    state.clone_from(after);
                }
            }),
            Change::ConfigureTopic { topic, overrides } => {
                if let Some(topic) = self.topic_by_id(*topic) {
                    let (overrides, rest) = (overrides.clone(), TopicDefinition::clone(topic));
                    self.define(TopicDefinition { overrides, ..rest }.into())?;
                }
            }
            Change::ConfigureBrokers(overrides) => {
                let own = overrides.by_broker.get(&self.holder).cloned().unwrap_or_default();
                self.settings = self.settings.overridden(&overrides.for_all, &own)?.into();
                self.broker_overrides = overrides.clone().into();
                for topic in self.topics.clone().values() {
                    self.define(topic.definition.clone())?;
                }
            }
            Change::DeleteTopic(id) => self.delete(*id),
            Change::SetTombstone(tombstone) => self.set_tombstone(tombstone.clone()),
            Change::RemoveTombstone(id) => {
                if let Some(tombstone) = self.tombstones.remove(id) {
                    self.deleted_names.remove(&(tombstone.name, *id));
                }
            }
            Change::SetBroker(broker) => _ = self.brokers.insert(broker.id, broker.clone()),
            Change::SetController(id) => self.controller = *id,
            Change::SetNextSlots(slots) => Arc::make_mut(&mut self.next_slots).extend(slots),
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

    fn edit(&mut self, id: TopicId, edit: impl FnOnce(&mut Self, &mut Vec<PartitionState>)) {
        let Some(topic) = self.topic_by_id(id) else { return };
        let (mut definition, config) = (TopicDefinition::clone(topic), topic.config.clone());
        edit(self, &mut definition.partitions);
        self.insert(Topic { definition: definition.into(), config });
    }

    fn insert(&mut self, topic: Topic) {
        let topic = Arc::new(topic);
        self.topics.insert(topic.name.clone(), topic.clone());
        self.topics_by_id.insert(topic.id, topic);
    }

    fn count_in(&mut self, partitions: &[PartitionState]) {
        self.partition_count += partitions.len();
        Arc::make_mut(&mut self.loads).add(partitions);
    }

    fn delete(&mut self, id: TopicId) {
        let Some(topic) = self.topics_by_id.remove(&id) else { return };
        self.topics.remove(&topic.name);
        self.flattened_names.remove(&flatten(&topic.name));
        self.partition_count -= topic.partitions.len();
        Arc::make_mut(&mut self.loads).remove(&topic.partitions);
        self.set_tombstone(topic.tombstone());
    }

    fn set_tombstone(&mut self, tombstone: Tombstone) {
        self.deleted_names.insert((tombstone.name.clone(), tombstone.topic));
        self.tombstones.insert(tombstone.topic, tombstone);
    }

    pub fn holder(&self) -> BrokerId {
        self.holder
    }

    /// Also one that is gone.
    pub fn broker(&self, id: BrokerId) -> Option<&Broker> {
        self.brokers.get(&id).map(|broker| &**broker)
    }

    /// All that have ever registered, by id.
    pub fn brokers(&self) -> impl Iterator<Item = &Broker> {
        self.brokers.values().map(|broker| &**broker)
    }

    /// Those that are live or draining, by id.
    pub fn live_brokers(&self) -> impl Iterator<Item = &Broker> {
        self.brokers().filter(|broker| broker.standing != Standing::Gone)
    }

    pub fn standing(&self, id: BrokerId) -> Standing {
        self.broker(id).map_or(Standing::Gone, |broker| broker.standing)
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

    pub fn partition(&self, id: PartitionId) -> Option<&PartitionState> {
        self.topic_by_id(id.topic)?.partition(id.index)
    }

    pub fn tombstones(&self) -> impl Iterator<Item = &Tombstone> {
        self.tombstones.values()
    }

    /// Those of which some broker may have data left.
    pub fn deleted_topics(&self) -> impl Iterator<Item = TopicId> {
        self.tombstones().filter(|it| !it.holders.is_empty()).map(|it| it.topic)
    }

    pub fn was_deleted(&self, id: TopicId) -> bool {
        self.tombstones.contains_key(&id)
    }

    pub fn name_was_deleted(&self, name: &str) -> bool {
        let first = (Arc::from(name), TopicId(Uuid::nil()));
        self.deleted_names.get_next(&first).is_some_and(|(found, _)| **found == *name)
    }

    pub fn partition_count(&self) -> usize {
        self.partition_count
    }

    pub fn loads(&self) -> &Loads {
        &self.loads
    }

    /// `None` if no partition has ever been placed with this preferred leader.
    pub fn next_slot(&self, leader: BrokerId) -> Option<u32> {
        self.next_slots.get(&leader).copied()
    }

    pub fn next_producer_id(&self) -> ProducerId {
        self.next_producer_id
    }
}

fn flatten(name: &str) -> String {
    name.replace('.', "_")
}
