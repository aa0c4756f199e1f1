//! `corelog topics`: creates, lists, describes, grows and deletes topics, as kafka-topics.sh does.

mod describe;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{ArgGroup, value_parser};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::{BrokerId, TopicName};

use super::flags::{ClientFlags, Format, key_value, topic_filter, topic_name};
use crate::client::{self, Cluster, Topic};
use crate::ids::TopicId;

#[derive(clap::Args)]
#[command(
    group = ArgGroup::new("action").required(true),
    mut_arg("json", |flag| flag.conflicts_with_all(only_with(&["list", "describe"]))),
)]
pub struct Args {
    /// List topics' names
    #[arg(long, group = "action")]
    list: bool,
    /// Show topics' settings and partitions
    #[arg(long, group = "action")]
    describe: bool,
    /// Create a topic
    #[arg(long, group = "action", requires = "topic")]
    create: bool,
    /// Give topics more partitions
    #[arg(long, group = "action", requires_all = ["topic", "partitions"])]
    alter: bool,
    /// Delete topics
    #[arg(long, group = "action", requires = "topic")]
    delete: bool,

    /// The topic to create; for the other actions, a regular expression
    #[arg(long)]
    topic: Option<String>,
    /// The topic to describe, in place of --topic
    #[arg(long, value_name = "ID", conflicts_with_all = only_with(&["describe"]))]
    topic_id: Option<TopicId>,
    /// How many partitions the topic is to have [default: the broker's]
    #[arg(
        long, value_name = "N", value_parser = value_parser!(i32).range(1..),
        conflicts_with_all = only_with(&["create", "alter"]),
    )]
    partitions: Option<i32>,
    /// How many copies each partition is to have [default: the broker's]
    #[arg(
        long, value_name = "N", value_parser = value_parser!(i16).range(1..),
        conflicts_with_all = only_with(&["create"]), conflicts_with = "replica_assignment",
    )]
    replication_factor: Option<i16>,
    /// Each partition's brokers, as in 1:2,2:3 for two partitions with two copies
    #[arg(
        long, value_name = "ID:ID,...", value_delimiter = ',', value_parser = Replicas::parse,
        conflicts_with_all = only_with(&["create", "alter"]),
    )]
    replica_assignment: Vec<Replicas>,
    /// A setting of the new topic
    #[arg(
        long, value_name = "KEY=VALUE", value_parser = key_value,
        conflicts_with_all = only_with(&["create"]),
    )]
    config: Vec<(String, String)>,
    /// Do nothing if no topic matches
    #[arg(long, conflicts_with_all = only_with(&["describe", "alter", "delete"]))]
    if_exists: bool,
    /// Do nothing if the topic exists
    #[arg(long, conflicts_with_all = only_with(&["create"]))]
    if_not_exists: bool,
    /// Leave out internal topics
    #[arg(long, conflicts_with_all = only_with(&["list", "describe"]))]
    exclude_internal: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    filters: describe::Filters,
    #[command(flatten)]
    client: ClientFlags,
}

/// The conflicts of a flag that belongs to `actions`: all the other actions.
fn only_with(actions: &[&str]) -> impl Iterator<Item = &'static str> {
    ["list", "describe", "create", "alter", "delete"].into_iter().filter(|it| !actions.contains(it))
}

#[derive(Clone)]
struct Replicas(Vec<BrokerId>);

impl Replicas {
    fn parse(text: &str) -> Result<Replicas, &'static str> {
        let brokers = text.split(':').map(|id| id.trim().parse().map(BrokerId));
        brokers
            .collect::<Result<_, _>>()
            .map(Replicas)
            .or(Err("expected broker ids, as in 1:2,2:3"))
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    anyhow::ensure!(
        !args.create || args.partitions.is_none() || args.replica_assignment.is_empty(),
        "--replica-assignment already says how many partitions to create; leave out --partitions"
    );
    let Err(error) = client::block_on(act(&args)) else { return Ok(ExitCode::SUCCESS) };
    match error.downcast_ref() {
        // Scripts look for this line on standard output.
        Some(refusal @ client::Error::Refused { .. }) if !args.format.json => {
            let _ = writeln!(io::stdout(), "Error while executing topic command : {refusal}");
            Ok(ExitCode::FAILURE)
        }
        _ => Err(error),
    }
}

async fn act(args: &Args) -> Result<()> {
    let pattern = args.topic.as_deref().filter(|_| !args.create);
    let filter = pattern.map(topic_filter).transpose().context("--topic is not valid")?;
    let cluster = Cluster::connect(args.client.options()?).await?;
    if args.create {
        return create(&cluster, args).await;
    }
    let selected = || async {
        let mut metadata = cluster.metadata(None, false).await?;
        metadata.topics.retain(|topic| {
            let is_named = match args.topic_id {
                Some(id) => topic.id == Some(id),
                None => filter.as_ref().is_none_or(|filter| filter.is_match(&topic.name)),
            };
            is_named && !(topic.is_internal && args.exclude_internal)
        });
        Ok(metadata)
    };

    if args.describe {
        // Retried as a whole, since a topic may be deleted between two requests.
        let described =
            || async { describe::gather(&cluster, selected().await?, &args.filters).await };
        let topics = cluster.retry(described).await?;
        args.require_match(topics.len())?;
        return Ok(describe::print(topics, &args.filters, &args.format)?);
    }
    let topics = cluster.retry(selected).await?.topics;
    if args.list {
        let names: Vec<&str> = topics.iter().map(|topic| topic.name.as_str()).collect();
        return Ok(args
            .format
            .print(&names, |out, names| writeln!(out, "{}", names.join("\n")))?);
    }
    args.require_match(topics.len())?;
    if let Some(count) = args.partitions {
        for topic in &topics {
            cluster.create_partitions(growth(topic, count, &args.replica_assignment)).await?;
        }
    } else if args.delete && !topics.is_empty() {
        let names: Vec<TopicName> = topics.into_iter().map(|topic| topic.name).collect();
        cluster.delete_topics(&names).await?;
    }
    Ok(())
}

impl Args {
    fn require_match(&self, match_count: usize) -> client::Result<()> {
        let message = match (self.topic_id, &self.topic) {
            _ if match_count > 0 || self.if_exists => return Ok(()),
            (None, None) => return Ok(()),
            (Some(id), _) => format!("TopicId '{id}' does not exist as expected"),
            (None, Some(pattern)) => format!("Topic '{pattern}' does not exist as expected"),
        };
        Err(client::Error::refused(ResponseError::UnknownTopicOrPartition, message))
    }
}

async fn create(cluster: &Cluster, args: &Args) -> Result<()> {
    let name = topic_name(args.topic.as_deref().unwrap_or_default())?;
    let assignments = args.replica_assignment.iter().zip(0..).map(|(replicas, index)| {
        let assignment = CreatableReplicaAssignment::default().with_partition_index(index);
        assignment.with_broker_ids(replicas.0.clone())
    });
    let settings = args.config.iter().map(|(key, value)| {
        let setting = CreatableTopicConfig::default().with_name(key.clone().into());
        setting.with_value(Some(value.trim().to_owned().into()))
    });
    let topic = CreatableTopic::default()
        .with_name(name.clone())
        .with_num_partitions(args.partitions.unwrap_or(-1))
        .with_replication_factor(args.replication_factor.unwrap_or(-1))
        .with_assignments(assignments.collect())
        .with_configs(settings.collect());
    match cluster.create_topic(topic).await {
        Ok(()) => Ok(writeln!(io::stdout(), "Created topic {}.", *name)?),
        Err(error)
            if error.code() == Some(ResponseError::TopicAlreadyExists) && args.if_not_exists =>
        {
            Ok(())
        }
        Err(error) => Err(error.into()),
    }
}

/// The `assignment`, if there is one, also lists the partitions that the topic already has.
fn growth(topic: &Topic, count: i32, assignment: &[Replicas]) -> CreatePartitionsTopic {
    let added = assignment.iter().skip(topic.partitions.len());
    let added = added.map(|it| CreatePartitionsAssignment::default().with_broker_ids(it.0.clone()));
    CreatePartitionsTopic::default()
        .with_name(topic.name.clone())
        .with_count(count)
        .with_assignments((!assignment.is_empty()).then(|| added.collect()))
}
