//! Reads and changes the settings of topics and brokers.

use std::collections::BTreeMap;
use std::slice;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest, TopicName};
use kafka_protocol::protocol::StrBytes;
use serde::Serialize;

use super::cluster::wait_until_visible;
use super::{Cluster, Connection, Error, Result, check};
use crate::ids::BrokerId;

const SET: i8 = 0;
const DELETE: i8 = 1;

/// What has settings.
#[derive(Clone, PartialEq)]
pub enum Resource {
    Topic(TopicName),
    Broker(BrokerId),
    /// What holds for each broker that has no value of its own.
    AllBrokers,
}

pub type Settings = BTreeMap<String, Setting>;

#[derive(Serialize)]
pub struct Setting {
    /// A secret has none.
    pub value: Option<String>,
    pub source: Source,
    pub sensitive: bool,
    /// The value in effect, and then those that it overrides.
    pub synonyms: Vec<Synonym>,
}

#[derive(Serialize)]
pub struct Synonym {
    pub source: Source,
    pub name: String,
    pub value: Option<String>,
}

/// Where a value comes from, by Kafka's name for that.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub struct Source(pub &'static str);

impl Source {
    const TOPIC: Source = Source("DYNAMIC_TOPIC_CONFIG");
    const BROKER: Source = Source("DYNAMIC_BROKER_CONFIG");
    const ALL_BROKERS: Source = Source("DYNAMIC_DEFAULT_BROKER_CONFIG");
    const FILE: Source = Source("STATIC_BROKER_CONFIG");
    pub const DEFAULT: Source = Source("DEFAULT_CONFIG");

    fn from_code(code: i8) -> Source {
        match code {
            1 => Source::TOPIC,
            2 => Source::BROKER,
            3 => Source::ALL_BROKERS,
            4 => Source::FILE,
            5 => Source::DEFAULT,
            _ => Source("UNKNOWN"),
        }
    }
}

impl Resource {
    /// Whether `setting` was set on this resource, and is not inherited.
    pub fn sets(&self, setting: &Setting) -> bool {
        let own = match self {
            Resource::Topic(_) => Source::TOPIC,
            Resource::Broker(_) => Source::BROKER,
            Resource::AllBrokers => Source::ALL_BROKERS,
        };
        setting.source == own
    }

    fn on_the_wire(&self) -> (i8, StrBytes) {
        match self {
            Resource::Topic(name) => (2, name.0.clone()),
            Resource::Broker(id) => (4, id.to_string().into()),
            Resource::AllBrokers => (4, StrBytes::default()),
        }
    }
}

/// Of a topic with these settings.
pub fn min_in_sync(settings: &Settings) -> usize {
    let value = settings.get("min.insync.replicas").and_then(|it| it.value.as_ref());
    value.and_then(|count| count.parse().ok()).unwrap_or(1)
}

impl Cluster {
    /// Every setting of each topic.
    pub async fn topic_settings(
        &self,
        names: &[TopicName],
    ) -> Result<BTreeMap<TopicName, Settings>> {
        let topics: Vec<_> = names.iter().cloned().map(Resource::Topic).collect();
        let found = describe(&self.any_broker().await?, &topics).await?;
        Ok(found.into_iter().map(|(name, settings)| (TopicName(name), settings)).collect())
    }

    /// Every setting of `resource`.
    pub async fn settings(&self, resource: &Resource) -> Result<Settings> {
        let found = describe(&self.keeper(resource).await?, slice::from_ref(resource)).await?;
        Ok(found.into_iter().next().map(|(_, settings)| settings).unwrap_or_default())
    }

    /// Sets each key that has a value and unsets the others, all or none, with retries.
    pub async fn alter_settings(
        &self,
        resource: &Resource,
        changes: &BTreeMap<String, Option<String>>,
    ) -> Result<()> {
        let entries = changes.iter().map(|(name, value)| {
            AlterableConfig::default()
                .with_name(name.clone().into())
                .with_config_operation(if value.is_some() { SET } else { DELETE })
                .with_value(value.clone().map(Into::into))
        });
        let (kind, name) = resource.on_the_wire();
        let altered = AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_configs(entries.collect());
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![altered]);
        self.retry(|| async {
            let results = self.keeper(resource).await?.send(&request).await?.responses;
            results.iter().try_for_each(|it| check(it.error_code, it.error_message.as_ref()))
        })
        .await?;
        wait_until_visible(async || {
            let settings = self.settings(resource).await?;
            Ok(changes.iter().all(|(name, wanted)| {
                match settings.get(name).filter(|setting| resource.sets(setting)) {
                    Some(setting) if setting.sensitive => wanted.is_some(),
                    setting => setting.and_then(|it| it.value.as_ref()) == wanted.as_ref(),
                }
            }))
        })
        .await;
        Ok(())
    }

    /// Only a broker itself answers for its settings.
    async fn keeper(&self, resource: &Resource) -> Result<Connection> {
        let Resource::Broker(id) = *resource else { return self.any_broker().await };
        if !self.metadata(Some(&[]), false).await?.brokers.contains_key(&id) {
            let message = format!("the cluster has no live broker {id}");
            return Err(Error::refused(ResponseError::BrokerIdNotRegistered, message));
        }
        self.broker(id).await
    }
}

async fn describe(broker: &Connection, wanted: &[Resource]) -> Result<Vec<(StrBytes, Settings)>> {
    let resources = wanted.iter().map(Resource::on_the_wire).map(|(kind, name)| {
        DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_configuration_keys(None)
    });
    let request = DescribeConfigsRequest::default()
        .with_resources(resources.collect())
        .with_include_synonyms(true);
    let results = broker.send(&request).await?.results.into_iter().map(|result| {
        check(result.error_code, result.error_message.as_ref())?;
        let settings = result.configs.into_iter().map(|it| (it.name.to_string(), it.into()));
        Ok((result.resource_name, settings.collect()))
    });
    results.collect()
}

impl From<DescribeConfigsResourceResult> for Setting {
    fn from(entry: DescribeConfigsResourceResult) -> Setting {
        let synonyms = entry.synonyms.into_iter().map(|synonym| Synonym {
            source: Source::from_code(synonym.source),
            name: synonym.name.to_string(),
            value: synonym.value.map(|value| value.to_string()),
        });
        Setting {
            value: entry.value.map(|value| value.to_string()),
            source: Source::from_code(entry.config_source),
            sensitive: entry.is_sensitive,
            synonyms: synonyms.collect(),
        }
    }
}
