//! The settings in effect on a broker: those that it was started with, under those that have been
//! set at run time. Only the defaults of topic settings can be set that way.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::format::items;
use super::report::quoted;
use super::values::{Values, check};
use super::{ConfigError, Described, Kind, Source, TopicConfig, describe, table};

/// What has been set on one topic, on one broker or on all brokers, by name.
pub type Overrides = BTreeMap<String, String>;

/// A change to one setting.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    Set(String),
    Delete,
    /// Adds the entries of this list that the setting's list lacks.
    Append(String),
    Subtract(String),
}

/// The message of every error here is meant for the client.
#[derive(Clone, Debug)]
pub struct Settings {
    values: Values,
    topic_defaults: TopicConfig,
}

impl Settings {
    pub(super) fn new(values: Values) -> Result<Self, ConfigError> {
        Ok(Self { topic_defaults: TopicConfig::resolve(&values, &Overrides::new())?, values })
    }

    /// The same broker with these overrides in place of any that it had.
    pub fn overridden(&self, for_all: &Overrides, own: &Overrides) -> Result<Self, ConfigError> {
        let mut values = self.values.clone();
        values.dynamic = [
            (Source::DynamicBroker, check_dynamic(own)?),
            (Source::DynamicDefault, check_dynamic(for_all)?),
        ]
        .into();
        Self::new(values)
    }

    /// The settings of a topic with these overrides. They may still conflict with each other.
    pub fn topic_config(&self, overrides: &Overrides) -> Result<TopicConfig, ConfigError> {
        if overrides.is_empty() {
            return Ok(self.topic_defaults.clone());
        }
        TopicConfig::resolve(&self.values, overrides)
    }

    /// Changes one of the `overrides` that `source` has. The new value is not checked.
    pub fn edit(
        &self,
        source: Source,
        overrides: &mut Overrides,
        name: String,
        edit: Edit,
    ) -> Result<(), ConfigError> {
        let value = match edit {
            Edit::Delete => {
                overrides.remove(&name);
                return Ok(());
            }
            Edit::Set(value) => value,
            Edit::Append(more) => {
                let list = self.list(source, overrides, &name)?;
                Vec::from_iter(items(&list).chain(items(&more)).collect::<IndexSet<_>>()).join(",")
            }
            Edit::Subtract(less) => {
                let (list, less) = (self.list(source, overrides, &name)?, less.to_lowercase());
                let less: IndexSet<_> = items(&less).collect();
                Vec::from_iter(items(&list).filter(|item| !less.contains(item))).join(",")
            }
        };
        overrides.insert(name, value);
        Ok(())
    }

    /// A list's value as `source` has it, or else inherits it.
    fn list(&self, source: Source, own: &Overrides, name: &str) -> Result<String, ConfigError> {
        let setting = match source {
            Source::Topic => table::topic_setting(name),
            _ => table::broker_setting(name),
        };
        let Some(setting) = setting.filter(|it| it.format.kind() == Kind::List) else {
            let problem = "is not a list, so it can only be set or deleted";
            return Err(ConfigError(format!("{} {problem}", quoted(name))));
        };
        let mut stated = self.values.stated(setting);
        let inherited = stated.find(|it| it.source > source).map(|it| it.value).or(setting.default);
        let value = own.get(name).map(String::as_str).or(inherited);
        Ok(value.and_then(|value| setting.format.normalize(value)).unwrap_or_default())
    }

    /// The broker's settings by name, defaults included.
    pub fn describe(&self) -> Vec<Described> {
        describe::broker(&self.values)
    }

    /// What has been set for all brokers at run time.
    pub fn describe_for_all(&self) -> Vec<Described> {
        describe::all_brokers(&self.values)
    }

    /// All settings of a topic with these overrides by name, defaults included.
    pub fn describe_topic(&self, overrides: &Overrides) -> Vec<Described> {
        describe::topic(&self.values, overrides)
    }
}

/// Returns the values in their one spelling.
fn check_dynamic(overrides: &Overrides) -> Result<Overrides, ConfigError> {
    let checked = overrides.iter().map(|(name, text)| {
        let setting = table::broker_setting(name).or_else(|| table::topic_setting(name));
        match setting.and_then(|setting| Some((setting, setting.dynamic_name()?))) {
            Some((setting, dynamic)) if dynamic == name => {
                Ok((name.clone(), check(setting, name, text)?))
            }
            other => {
                let advice = match other {
                    Some((_, dynamic)) => format!("set {dynamic} instead"),
                    None => "only the defaults of topic settings can".to_owned(),
                };
                Err(format!("{} cannot be updated dynamically; {advice}", quoted(name)))
            }
        }
    });
    checked.collect::<Result<_, _>>().map_err(ConfigError)
}
