//! Settings, under Kafka's names. `table` lists them, and everything else here follows from it.

mod cluster;
mod describe;
mod format;
mod listeners;
mod machine;
pub mod properties;
mod report;
mod settings;
mod table;
mod topic;
mod unused;
mod values;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use cluster::{ClusterConfig, parse_ensemble};
pub use describe::{Described, Kind, Source, Synonym};
pub use listeners::Listener;
use machine::Machine;
pub use report::{ConfigError, Notice};
pub use settings::{Edit, Overrides, Settings};
pub use topic::TopicConfig;
use values::Values;

use crate::ids::BrokerId;

/// Everything that a broker is started with. No duration exceeds a hundred years.
#[derive(Clone, Debug)]
pub struct BrokerConfig {
    pub broker_id: Option<BrokerId>,
    pub rack: Option<String>,
    /// At least one.
    pub listeners: Vec<Listener>,
    /// At least one.
    pub log_dirs: Vec<PathBuf>,
    /// At least one, distinct and in rising order.
    pub cpus: Vec<usize>,
    /// For all shards together.
    pub memory_limit_bytes: usize,
    pub num_partitions: i32,
    /// `None` for as many as the brokers allow, up to three.
    pub default_replication_factor: Option<i16>,
    pub auto_create_topics: bool,
    pub delete_topics: bool,
    pub request_max_bytes: usize,
    pub fetch_max_bytes: usize,
    /// At least one.
    pub page_max_partitions: i32,
    pub connections_max_idle: Duration,
    pub producer_id_expiration: Duration,
    pub retention_check_interval: Duration,
    pub cleaner_backoff: Duration,
    pub cleaner_buffer_bytes: usize,
    /// 0 if there is no scrub.
    pub scrub_bytes_a_second: usize,
    pub groups: GroupConfig,
    /// `None` for a single node.
    pub cluster: Option<ClusterConfig>,
    /// Without what has been set at run time, which the metadata adds.
    pub settings: Arc<Settings>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GroupConfig {
    pub offsets_topic_partitions: i32,
    /// `None` for as many as the brokers allow, up to three.
    pub offsets_topic_replication_factor: Option<i16>,
    pub offsets_topic_segment_bytes: u32,
    pub offsets_retention: Duration,
    pub offsets_retention_check_interval: Duration,
    pub offset_metadata_max_bytes: usize,
    pub min_session_timeout: Duration,
    pub max_session_timeout: Duration,
    pub initial_rebalance_delay: Duration,
    pub max_size: usize,
}

impl BrokerConfig {
    /// Reads `file`, then `overrides` of the form `key=value`. Call it before pinning the thread,
    /// whose affinity bounds `cpu.set`.
    pub fn load(
        file: Option<&Path>,
        overrides: &[String],
    ) -> Result<(Self, Vec<Notice>), ConfigError> {
        let (values, mut notices) = Values::load(file, overrides)?;
        let config = Self::resolve(values, &Machine::inspect()?)?;
        notices.extend(cluster::risks(&config));
        Ok((config, notices))
    }

    fn resolve(mut values: Values, machine: &Machine) -> Result<Self, ConfigError> {
        // Whoever advertises an address means to be reached at it, as under Kafka's default.
        if values.given("advertised.listeners").is_some() {
            values.derive_default("listeners", "PLAINTEXT://:9092".to_owned());
        }
        values.ordered("log.cleaner.min.compaction.lag.ms", "log.cleaner.max.compaction.lag.ms")?;
        let cpus = machine.cpus(&mut values)?;
        let listeners = listeners::resolve(&values)?;
        Ok(Self {
            broker_id: broker_id(&values)?,
            rack: values.given("broker.rack").map(str::to_owned),
            cluster: ClusterConfig::resolve(&mut values, &listeners)?,
            listeners,
            log_dirs: log_dirs(&values)?,
            memory_limit_bytes: machine.memory_limit(&mut values, cpus.len())?,
            cpus,
            num_partitions: values.get("num.partitions"),
            default_replication_factor: values
                .given("default.replication.factor")
                .map(values::parse_checked),
            auto_create_topics: values.get("auto.create.topics.enable"),
            delete_topics: values.get("delete.topic.enable"),
            request_max_bytes: values.get("socket.request.max.bytes"),
            fetch_max_bytes: values.get("fetch.max.bytes"),
            page_max_partitions: values.get("max.request.partition.size.limit"),
            connections_max_idle: values.millis("connections.max.idle.ms"),
            producer_id_expiration: values.millis("producer.id.expiration.ms"),
            retention_check_interval: values.millis("log.retention.check.interval.ms"),
            cleaner_backoff: values.millis("log.cleaner.backoff.ms"),
            cleaner_buffer_bytes: values.get("log.cleaner.dedupe.buffer.size"),
            scrub_bytes_a_second: values.get("log.scrub.bytes.per.second"),
            groups: GroupConfig::resolve(&values)?,
            settings: Arc::new(Settings::new(values)?),
        })
    }
}

impl GroupConfig {
    fn resolve(values: &Values) -> Result<Self, ConfigError> {
        values.ordered("group.min.session.timeout.ms", "group.max.session.timeout.ms")?;
        Ok(Self {
            offsets_topic_partitions: values.get("offsets.topic.num.partitions"),
            offsets_topic_replication_factor: values
                .given("offsets.topic.replication.factor")
                .map(values::parse_checked),
            offsets_topic_segment_bytes: values.get("offsets.topic.segment.bytes"),
            offsets_retention: Duration::from_mins(values.get("offsets.retention.minutes"))
                .min(values::FOR_EVER),
            offsets_retention_check_interval: values.millis("offsets.retention.check.interval.ms"),
            offset_metadata_max_bytes: values.get("offset.metadata.max.bytes"),
            min_session_timeout: values.millis("group.min.session.timeout.ms"),
            max_session_timeout: values.millis("group.max.session.timeout.ms"),
            initial_rebalance_delay: values.millis("group.initial.rebalance.delay.ms"),
            max_size: values.get("group.max.size"),
        })
    }
}

fn broker_id(values: &Values) -> Result<Option<BrokerId>, ConfigError> {
    if let (Some(id), Some(node_id)) = (values.given("broker.id"), values.given("node.id"))
        && id != node_id
    {
        return Err(values.refuse("node.id", &format!("broker.id is {id}, so remove one of them")));
    }
    Ok(Some(BrokerId(values.get("broker.id"))).filter(|id| id.0 >= 0))
}

fn log_dirs(values: &Values) -> Result<Vec<PathBuf>, ConfigError> {
    let dirs: Vec<_> =
        format::items(&values.get::<String>("log.dirs")).map(PathBuf::from).collect();
    if (1..dirs.len()).any(|index| dirs[..index].contains(&dirs[index])) {
        return Err(values.refuse("log.dirs", "name each directory once"));
    }
    Ok(dirs)
}

#[cfg(test)]
mod reference;
#[cfg(test)]
mod tests;
