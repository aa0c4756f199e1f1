//! Settings as DescribeConfigs and CreateTopics report them.

use super::Overrides;
use super::table::{SETTINGS, Setting};
use super::values::{Stated, Values};

#[derive(Clone, Debug, PartialEq)]
pub struct Described {
    pub name: &'static str,
    pub value: Option<String>,
    pub source: Source,
    pub read_only: bool,
    /// Whether the value is withheld. No setting of the table holds a secret.
    pub sensitive: bool,
    pub kind: Kind,
    pub documentation: &'static str,
    /// Every place that gives the setting a value, the one in effect first.
    pub synonyms: Vec<Synonym>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Synonym {
    pub name: &'static str,
    pub value: Option<String>,
    pub source: Source,
}

/// Where a value comes from. Each source beats those after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Topic = 1,
    /// Set at run time for this broker.
    DynamicBroker = 2,
    /// Set at run time for all brokers.
    DynamicDefault = 3,
    StaticBroker = 4,
    Default = 5,
}

impl Source {
    /// The value on the wire.
    pub fn code(self) -> i8 {
        self as i8
    }
}

/// A value's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Boolean = 1,
    String = 2,
    Int = 3,
    Long = 5,
    Double = 6,
    List = 7,
}

impl Kind {
    /// The value on the wire.
    pub fn code(self) -> i8 {
        self as i8
    }
}

pub(super) fn broker(values: &Values) -> Vec<Described> {
    let under_each_name = SETTINGS.iter().flat_map(|setting| {
        setting.broker_names.iter().map(move |&name| {
            let mut described = describe(values, setting, name);
            // A coarser unit cannot express every value, so it shows only what it was given itself.
            if setting.scale(name) > 1 {
                described.synonyms.retain(|synonym| synonym.name == name);
                let own = described.synonyms.first();
                described.value = own.and_then(|synonym| synonym.value.clone());
                described.source = own.map_or(Source::Default, |synonym| synonym.source);
            }
            described
        })
    });
    sorted(under_each_name)
}

pub(super) fn all_brokers(values: &Values) -> Vec<Described> {
    sorted(SETTINGS.iter().filter_map(|setting| {
        let mut described = describe(values, setting, setting.dynamic_name()?);
        described.synonyms.retain(|synonym| synonym.source == Source::DynamicDefault);
        let Synonym { value, source, .. } = described.synonyms.first()?.clone();
        Some(Described { value, source, ..described })
    }))
}

pub(super) fn topic(values: &Values, overrides: &Overrides) -> Vec<Described> {
    sorted(SETTINGS.iter().filter_map(|setting| {
        let name = setting.topic_name?;
        let mut described = Described { read_only: false, ..describe(values, setting, name) };
        if let Some(text) = overrides.get(name) {
            let (value, source) = (setting.format.normalize(text), Source::Topic);
            described.synonyms.insert(0, Synonym { name, value: value.clone(), source });
            described = Described { value, source, ..described };
        }
        Some(described)
    }))
}

fn describe(values: &Values, setting: &Setting, name: &'static str) -> Described {
    let given = values.stated(setting).map(|Stated { source, name, value }| Synonym {
        name,
        value: Some(value.to_owned()),
        source,
    });
    // Kafka shows a default that it has in hours only under that name.
    let default = default_synonym(values, setting);
    let default =
        default.filter(|default| default.name == name || setting.scale(default.name) == 1);
    let synonyms: Vec<_> = given.chain(default).collect();
    Described {
        name,
        value: values.effective(setting),
        source: synonyms.first().map_or(Source::Default, |synonym| synonym.source),
        read_only: setting.dynamic_name() != Some(name),
        sensitive: false,
        kind: setting.format.kind(),
        documentation: setting.documentation,
        synonyms,
    }
}

/// Kafka states a default in the coarsest unit that the setting has.
fn default_synonym(values: &Values, setting: &Setting) -> Option<Synonym> {
    let default = values.default_of(setting)?;
    let name = *setting.broker_names.iter().rev().max_by_key(|name| setting.scale(name))?;
    let scaled = default.parse().map(|count: i64| (count / setting.scale(name)).to_string());
    let value = Some(scaled.unwrap_or_else(|_| default.to_owned()));
    Some(Synonym { name, value, source: Source::Default })
}

fn sorted(settings: impl Iterator<Item = Described>) -> Vec<Described> {
    let mut settings: Vec<_> = settings.collect();
    settings.sort_by_key(|setting| setting.name);
    settings
}
