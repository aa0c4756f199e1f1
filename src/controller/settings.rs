//! Changing the settings of topics and brokers.

use kafka_protocol::ResponseError::{InvalidConfig, InvalidRequest};
use serde::{Deserialize, Serialize};

use super::offsets_topic::check_offsets_topic;
use super::{Controller, check_topic_name};
use crate::config::{ConfigError, Edit, Overrides, Source, TopicConfig};
use crate::ids::BrokerId;
use crate::metadata::Change;
use crate::refusal::Refusal;

/// Twice what the values take if every setting has its longest number or word.
const VALUES_BYTES: usize = 1 << 10;
/// For the two lists of throttled replicas.
const VALUES_BYTES_A_PARTITION: usize = 128;

/// What has settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Topic(String),
    Broker(BrokerId),
    AllBrokers,
}

/// Takes effect as a whole, or not at all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alteration {
    pub resource: Resource,
    /// Whether the overrides that `edits` does not name are deleted.
    pub replaces_all: bool,
    pub edits: Vec<(String, Edit)>,
}

impl Controller<'_> {
    pub(super) fn alter_settings(&mut self, alteration: Alteration) -> Result<(), Refusal> {
        let Alteration { resource, replaces_all, edits } = alteration;
        let settings = self.image.settings().clone();
        let edit = |source, overrides: &mut Overrides| {
            if replaces_all {
                overrides.clear();
            }
            let mut edits = edits.into_iter();
            edits
                .try_for_each(|(name, edit)| settings.edit(source, overrides, name, edit))
                .map_err(invalid_config)
        };
        let mut brokers = self.image.broker_overrides().clone();
        match resource {
            Resource::Topic(name) => {
                check_topic_name(&name)?;
                let topic = self.image.topic(&name).ok_or_else(Refusal::unknown_topic)?.clone();
                let mut overrides = topic.overrides.clone();
                edit(Source::Topic, &mut overrides)?;
                self.check_topic_settings(&name, &overrides)?;
                check_size(&overrides, &topic.overrides, topic.partitions.len())?;
                if overrides != topic.overrides {
                    self.decide(Change::ConfigureTopic { topic: topic.id, overrides });
                    self.settle_topic(topic.id);
                }
                return Ok(());
            }
            Resource::Broker(id) => {
                let overrides = brokers.by_broker.entry(id).or_default();
                let before = overrides.clone();
                edit(Source::DynamicBroker, overrides)?;
                check_size(overrides, &before, 0)?;
                brokers.by_broker.retain(|_, overrides| !overrides.is_empty());
            }
            Resource::AllBrokers => {
                edit(Source::DynamicDefault, &mut brokers.for_all)?;
                check_size(&brokers.for_all, &self.image.broker_overrides().for_all, 0)?;
            }
        }
        if brokers != *self.image.broker_overrides() {
            let (change, mut image) = (Change::ConfigureBrokers(brokers), self.image.clone());
            // Kafka has this error for a broker's bad value, and the other for a topic's.
            (image.apply(&change).and_then(|()| image.check_settings()))
                .map_err(|error| Refusal::new(InvalidRequest, error.to_string()))?;
            self.image = image;
            self.changes.push(change);
            self.settle_all();
        }
        Ok(())
    }

    pub(super) fn check_topic_settings(
        &self,
        name: &str,
        overrides: &Overrides,
    ) -> Result<TopicConfig, Refusal> {
        let config = self.image.settings().topic_config(overrides).map_err(invalid_config)?;
        config.check().map_err(invalid_config)?;
        check_offsets_topic(name, &config).map(|()| config)
    }
}

/// Every broker keeps all settings in memory. What is stored may stay as large as it is.
pub(super) fn check_size(
    overrides: &Overrides,
    before: &Overrides,
    partitions: usize,
) -> Result<(), Refusal> {
    let size = |overrides: &Overrides| overrides.values().map(String::len).sum::<usize>();
    let (bytes, limit) = (size(overrides), VALUES_BYTES + partitions * VALUES_BYTES_A_PARTITION);
    if bytes <= limit.max(size(before)) {
        return Ok(());
    }
    let message = format!(
        "The settings' values have {bytes} bytes together; the limit is {limit}. Shorten or delete \
         the longest."
    );
    Err(Refusal::new(InvalidConfig, message))
}

fn invalid_config(error: ConfigError) -> Refusal {
    Refusal::new(InvalidConfig, error.to_string())
}
