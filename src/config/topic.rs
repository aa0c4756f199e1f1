//! A topic's settings: its own overrides on top of the broker's values.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::format::items;
use super::report::{nearest, quoted};
use super::table::{self, SETTINGS};
use super::values::{Values, check, parse_checked};
use super::{ConfigError, Overrides};
use crate::record::{Codec, Rules, TimestampType};

#[derive(Clone, Debug, PartialEq)]
pub struct TopicConfig {
    pub rules: Rules,
    pub segment_bytes: u32,
    pub segment_ms: i64,
    pub index_interval_bytes: u32,
    /// `None` for half the replicas, rounded up.
    pub min_insync_replicas: Option<i32>,
    /// Whether a replica that may lack committed records leads when no other can.
    pub unclean_election: bool,
    /// Whether `cleanup.policy` has `delete`.
    pub delete: bool,
    /// Whether `cleanup.policy` has `compact`.
    pub compact: bool,
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,
    pub delete_retention_ms: i64,
    pub min_compaction_lag_ms: i64,
    pub max_compaction_lag_ms: i64,
    pub min_cleanable_dirty_ratio: f64,
}

impl TopicConfig {
    pub(super) fn resolve(broker: &Values, overrides: &Overrides) -> Result<Self, ConfigError> {
        let values = TopicValues::check(broker, overrides)?;
        let policy: String = values.get("cleanup.policy");
        let compact = items(&policy).any(|item| item == "compact");
        Ok(Self {
            rules: values.rules(compact),
            segment_bytes: values.get("segment.bytes"),
            segment_ms: values.get("segment.ms"),
            index_interval_bytes: values.get("index.interval.bytes"),
            min_insync_replicas: values.configured("min.insync.replicas"),
            unclean_election: values.get("unclean.leader.election.enable"),
            delete: items(&policy).any(|item| item == "delete"),
            compact,
            retention_ms: Some(values.get("retention.ms")).filter(|ms| *ms >= 0),
            retention_bytes: values.get::<i64>("retention.bytes").try_into().ok(),
            delete_retention_ms: values.get("delete.retention.ms"),
            min_compaction_lag_ms: values.get("min.compaction.lag.ms"),
            max_compaction_lag_ms: values.get("max.compaction.lag.ms"),
            min_cleanable_dirty_ratio: values.get("min.cleanable.dirty.ratio"),
        })
    }

    /// Refuses settings that conflict with each other.
    pub fn check(&self) -> Result<(), ConfigError> {
        let (min, max) = (self.min_compaction_lag_ms, self.max_compaction_lag_ms);
        if min > max {
            return Err(ConfigError(format!(
                "min.compaction.lag.ms is {min}; expected at most max.compaction.lag.ms, {max}"
            )));
        }
        Ok(())
    }
}

struct TopicValues<'a> {
    broker: &'a Values,
    own: BTreeMap<&'a str, String>,
}

impl<'a> TopicValues<'a> {
    fn check(broker: &'a Values, overrides: &'a Overrides) -> Result<Self, ConfigError> {
        let checked = overrides.iter().map(|(name, text)| {
            let setting = table::topic_setting(name).ok_or_else(|| {
                let synonym = table::broker_setting(name).and_then(|setting| setting.topic_name);
                let known = SETTINGS.iter().filter_map(|setting| setting.topic_name);
                let nearest = synonym.unwrap_or_else(|| nearest(name, known));
                format!("unknown topic setting {}; the nearest is {nearest}", quoted(name))
            })?;
            Ok((name.as_str(), check(setting, name, text)?))
        });
        Ok(Self { broker, own: checked.collect::<Result<_, _>>().map_err(ConfigError)? })
    }

    /// What the topic or the broker has set.
    fn configured<T: FromStr>(&self, name: &str) -> Option<T> {
        let inherited = || self.broker.configured(table::topic_setting(name)?);
        self.own.get(name).cloned().or_else(inherited).map(|value| parse_checked(&value))
    }

    fn get<T: FromStr>(&self, name: &str) -> T {
        self.configured(name).unwrap_or_else(|| {
            let default = table::topic_setting(name).and_then(|setting| setting.default);
            parse_checked(default.expect("the setting is in the table"))
        })
    }

    fn rules(&self, compact: bool) -> Rules {
        let timestamp_limit = |name| match self.get(name) {
            i64::MAX => self.get("message.timestamp.difference.max.ms"),
            limit_ms => limit_ms,
        };
        Rules {
            max_batch_bytes: self.get("max.message.bytes"),
            timestamp_type: match self.get::<String>("message.timestamp.type").as_str() {
                "LogAppendTime" => TimestampType::LogAppendTime,
                _ => TimestampType::CreateTime,
            },
            timestamp_before_max_ms: timestamp_limit("message.timestamp.before.max.ms"),
            timestamp_after_max_ms: timestamp_limit("message.timestamp.after.max.ms"),
            require_keys: compact,
            codec: match self.get::<String>("compression.type").as_str() {
                "uncompressed" => Some(Codec::None),
                "gzip" => Some(Codec::Gzip),
                "snappy" => Some(Codec::Snappy),
                "lz4" => Some(Codec::Lz4),
                "zstd" => Some(Codec::Zstd),
                _ => None,
            },
        }
    }
}
