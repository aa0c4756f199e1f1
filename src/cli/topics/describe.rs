//! `corelog topics --describe`: gathers, filters and prints topics' settings and partitions.

use std::collections::BTreeMap;
use std::io::{self, Write};

use clap::{ArgGroup, value_parser};
use serde::Serialize;

use super::only_with;
use crate::cli::flags::Format;
use crate::client::{self, Cluster, Metadata, Source};
use crate::ids::BrokerId;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Describing",
    group = ArgGroup::new("health").multiple(true).conflicts_with_all(only_with(&["describe"])),
)]
pub struct Filters {
    /// Show only partitions with a replica that is out of sync
    #[arg(long, group = "health")]
    under_replicated_partitions: bool,
    /// Show only partitions without a leader
    #[arg(long, group = "health")]
    unavailable_partitions: bool,
    /// Show only partitions with fewer in-sync replicas than min.insync.replicas
    #[arg(long, group = "health")]
    under_min_isr_partitions: bool,
    /// Show only partitions with exactly min.insync.replicas in-sync replicas
    #[arg(long, group = "health")]
    at_min_isr_partitions: bool,
    /// Show only topics with a setting that is not the default, and not their partitions
    #[arg(long, conflicts_with = "health", conflicts_with_all = only_with(&["describe"]))]
    topics_with_overrides: bool,
    /// How many partitions to ask about in one request
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = value_parser!(i32).range(1..))]
    partition_size_limit_per_response: i32,
}

#[derive(Default, Serialize)]
pub struct Description {
    topic: String,
    topic_id: Option<String>,
    internal: bool,
    partition_count: usize,
    replication_factor: usize,
    /// The settings that are not at their defaults.
    configs: BTreeMap<String, Option<String>>,
    #[serde(skip)]
    min_isr: usize,
    partitions: Vec<PartitionDescription>,
}

#[derive(Default, Serialize)]
struct PartitionDescription {
    partition: i32,
    leader: Option<BrokerId>,
    replicas: Vec<BrokerId>,
    isr: Vec<BrokerId>,
    adding_replicas: Vec<BrokerId>,
    removing_replicas: Vec<BrokerId>,
    elr: Option<Vec<BrokerId>>,
    last_known_elr: Option<Vec<BrokerId>>,
}

/// Describes every topic of `metadata`.
pub async fn gather(
    cluster: &Cluster,
    metadata: Metadata,
    filters: &Filters,
) -> client::Result<Vec<Description>> {
    if metadata.topics.is_empty() {
        return Ok(Vec::new());
    }
    let names: Vec<_> = metadata.topics.iter().map(|topic| topic.name.clone()).collect();
    let (mut settings, mut reassignments, mut eligible) = tokio::try_join!(
        cluster.topic_settings(&names),
        cluster.reassignments(),
        cluster.eligible_leaders(&names, filters.partition_size_limit_per_response),
    )?;

    let mut described = Vec::new();
    for topic in metadata.topics {
        topic.check()?;
        let partitions = topic.partitions.into_iter().map(|partition| {
            let key = (topic.name.clone(), partition.index);
            let reassignment = reassignments.remove(&key).unwrap_or_default();
            let eligible = eligible.remove(&key).unwrap_or_default();
            PartitionDescription {
                partition: partition.index,
                leader: partition.leader.filter(|leader| metadata.brokers.contains_key(leader)),
                replicas: partition.replicas,
                isr: partition.in_sync,
                adding_replicas: reassignment.adding,
                removing_replicas: reassignment.removing,
                elr: eligible.current,
                last_known_elr: eligible.last_known,
            }
        });
        let partitions: Vec<_> = partitions.collect();
        let settings = settings.remove(&topic.name).unwrap_or_default();
        described.push(Description {
            topic: topic.name.to_string(),
            topic_id: topic.id.map(|id| id.to_string()),
            internal: topic.is_internal,
            partition_count: partitions.len(),
            replication_factor: partitions.first().map_or(0, |first| first.replication_factor()),
            min_isr: client::min_in_sync(&settings),
            configs: (settings
                .into_iter()
                .filter(|(_, setting)| setting.source != Source::DEFAULT))
            .map(|(name, setting)| (name, setting.value))
            .collect(),
            partitions,
        });
    }
    Ok(described)
}

pub fn print(mut topics: Vec<Description>, filters: &Filters, format: &Format) -> io::Result<()> {
    topics.retain_mut(|topic| filters.narrow(topic));
    format.print(&topics, |out, topics| {
        for topic in topics {
            if !filters.is_about_health() {
                topic.write_heading(out)?;
            }
            topic.partitions.iter().try_for_each(|partition| partition.write(&topic.topic, out))?;
        }
        Ok(())
    })
}

impl Filters {
    fn is_about_health(&self) -> bool {
        self.under_replicated_partitions
            || self.unavailable_partitions
            || self.under_min_isr_partitions
            || self.at_min_isr_partitions
    }

    /// Removes the partitions that are not to be shown, and says whether the topic is.
    fn narrow(&self, topic: &mut Description) -> bool {
        if self.topics_with_overrides {
            topic.partitions.clear();
            return !topic.configs.is_empty();
        }
        topic.partitions.retain(|partition| {
            let (in_sync, is_offline) = (partition.isr.len(), partition.leader.is_none());
            !self.is_about_health()
                || (self.under_replicated_partitions && in_sync < partition.replication_factor())
                || (self.unavailable_partitions && is_offline)
                || (self.under_min_isr_partitions && (is_offline || in_sync < topic.min_isr))
                || (self.at_min_isr_partitions && in_sync == topic.min_isr)
        });
        !topic.partitions.is_empty()
    }
}

impl Description {
    fn write_heading(&self, out: &mut dyn Write) -> io::Result<()> {
        write!(out, "Topic: {}", self.topic)?;
        if let Some(id) = &self.topic_id {
            write!(out, "\tTopicId: {id}")?;
        }
        write!(out, "\tPartitionCount: {}", self.partition_count)?;
        write!(out, "\tReplicationFactor: {}", self.replication_factor)?;
        let settings = self.configs.iter();
        let settings =
            settings.map(|(name, it)| format!("{name}={}", it.as_deref().unwrap_or("null")));
        writeln!(out, "\tConfigs: {}", settings.collect::<Vec<_>>().join(","))
    }
}

impl PartitionDescription {
    /// Replicas that a reassignment is still adding do not count.
    fn replication_factor(&self) -> usize {
        self.replicas.iter().filter(|replica| !self.adding_replicas.contains(replica)).count()
    }

    fn write(&self, topic: &str, out: &mut dyn Write) -> io::Result<()> {
        let list =
            |ids: &[BrokerId]| ids.iter().map(|id| id.to_string()).collect::<Vec<_>>().join(",");
        let if_known = |ids: &Option<Vec<BrokerId>>| ids.as_deref().map_or("N/A".into(), list);
        let leader = self.leader.map_or("none".into(), |leader| leader.to_string());
        write!(out, "\tTopic: {topic}\tPartition: {}\tLeader: {leader}", self.partition)?;
        write!(out, "\tReplicas: {}\tIsr: {}", list(&self.replicas), list(&self.isr))?;
        if !self.adding_replicas.is_empty() || !self.removing_replicas.is_empty() {
            write!(out, "\tAdding Replicas: {}", list(&self.adding_replicas))?;
            write!(out, "\tRemoving Replicas: {}", list(&self.removing_replicas))?;
        }
        writeln!(
            out,
            "\tElr: {}\tLastKnownElr: {}",
            if_known(&self.elr),
            if_known(&self.last_known_elr)
        )
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    /// The partitions that `flag` shows of a topic with three replicas, of which two must be in sync.
    fn shown(flag: &str) -> Vec<i32> {
        let command = crate::cli::topics::Args::augment_args(Command::new("topics"));
        let matches = command.get_matches_from(["topics", "--describe", flag]);
        let brokers = |count: i32| (0..count).map(BrokerId).collect();
        // For each partition: its replicas, how many of them are in sync, and whether one leads.
        let states = [(3, 3, true), (3, 2, true), (3, 1, true), (3, 1, false), (4, 3, true)];
        let partitions = states.into_iter().zip(0..).map(|((replicas, isr, leads), partition)| {
            PartitionDescription {
                partition,
                leader: leads.then_some(BrokerId(0)),
                replicas: brokers(replicas),
                isr: brokers(isr),
                adding_replicas: (3..replicas).map(BrokerId).collect(),
                ..Default::default()
            }
        });
        let mut topic =
            Description { min_isr: 2, partitions: partitions.collect(), ..Default::default() };
        Filters::from_arg_matches(&matches).unwrap().narrow(&mut topic);
        topic.partitions.iter().map(|partition| partition.partition).collect()
    }

    #[test]
    fn each_health_filter_picks_its_partitions() {
        assert_eq!(shown("--under-replicated-partitions"), [1, 2, 3]);
        assert_eq!(shown("--unavailable-partitions"), [3]);
        assert_eq!(shown("--under-min-isr-partitions"), [2, 3]);
        assert_eq!(shown("--at-min-isr-partitions"), [1]);
    }
}
