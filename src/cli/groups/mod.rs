//! `corelog groups`: lists, describes, rewinds and deletes consumer groups, as
//! kafka-consumer-groups.sh does.

mod delete;
mod describe;
mod list;
mod plan_file;
mod reset;
mod table;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::ArgGroup;
use kafka_protocol::messages::{GroupId, TopicName};

use super::exit_code;
use super::flags::{ClientFlags, Format, group_id};
use crate::client::{self, Cluster, TopicPartition};

#[derive(clap::Args)]
#[command(
    group = ArgGroup::new("action").required(true),
    group = ArgGroup::new("groups").conflicts_with("list"),
    group = ArgGroup::new("view"),
    mut_arg("json", |flag| flag.conflicts_with_all(["delete", "delete_offsets", "export"])),
)]
pub struct Args {
    /// List groups' names
    #[arg(long, group = "action")]
    list: bool,
    /// Show groups' offsets and lag, their members, or their state
    #[arg(long, group = "action", requires = "groups")]
    describe: bool,
    /// Move the offsets of groups that have no members; only shows how, without --execute
    #[arg(long, group = "action", requires_all = ["groups", "scenario"])]
    reset_offsets: bool,
    /// Delete groups that have no members, with their offsets
    #[arg(long, group = "action", requires = "groups")]
    delete: bool,
    /// Delete a group's offsets in topics that it does not read any more
    #[arg(long, group = "action", requires_all = ["group", "topic"], conflicts_with = "all_groups")]
    delete_offsets: bool,

    /// The group to act on; may be repeated
    #[arg(long, group = "groups", value_parser = group_id)]
    group: Vec<GroupId>,
    /// Act on every group
    #[arg(long, group = "groups")]
    all_groups: bool,
    /// A topic, or some of its partitions as in orders:0,1; may be repeated
    #[arg(
        long, value_name = "TOPIC[:N,...]", value_parser = Scope::parse,
        conflicts_with_all = only_with(&["reset_offsets", "delete_offsets"]),
    )]
    topic: Vec<Scope>,

    /// Describe each partition's offset, lag and owner, which is the default
    #[arg(long, group = "view", conflicts_with_all = only_with(&["describe"]))]
    offsets: bool,
    /// Describe the members
    #[arg(long, group = "view", conflicts_with_all = only_with(&["describe"]))]
    members: bool,
    /// Describe or list the state. A list keeps to the states that are given, as in stable,empty
    #[arg(
        long, group = "view", value_name = "STATE,...", num_args = 0..=1, value_delimiter = ',',
        value_parser = list::state, conflicts_with_all = only_with(&["list", "describe"]),
    )]
    state: Option<Vec<&'static str>>,
    /// List the type, and keep to the types that are given: classic or consumer
    #[arg(
        long = "type", value_name = "TYPE,...", num_args = 0..=1, value_delimiter = ',',
        value_parser = list::group_type, conflicts_with_all = only_with(&["list"]),
    )]
    group_type: Option<Vec<&'static str>>,
    /// With --members, also show each one's partitions
    #[arg(long)]
    verbose: bool,
    /// How long to retry; stands for default.api.timeout.ms
    #[arg(long, value_name = "MS")]
    timeout: Option<u64>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    reset: reset::Flags,
    #[command(flatten)]
    client: ClientFlags,
}

/// The conflicts of a flag that belongs to `actions`: all the other actions.
fn only_with(actions: &[&str]) -> impl Iterator<Item = &'static str> {
    let all = ["list", "describe", "reset_offsets", "delete", "delete_offsets"];
    all.into_iter().filter(|action| !actions.contains(action))
}

/// One `--topic`.
#[derive(Clone)]
struct Scope {
    topic: TopicName,
    /// Empty for all.
    indexes: Vec<i32>,
}

impl Scope {
    fn parse(text: &str) -> Result<Scope, &'static str> {
        let (topic, indexes) = match text.split_once(':') {
            Some((topic, list)) => (topic, list.split(',').map(|it| it.trim().parse()).collect()),
            None => (text, Ok(Vec::new())),
        };
        let indexes = indexes.or(Err("expected partitions after the colon, as in orders:0,1"))?;
        Ok(Scope { topic: TopicName(topic.to_owned().into()), indexes })
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(
        args.list || args.state.as_ref().is_none_or(Vec::is_empty),
        "--state takes a value only with --list"
    );
    let mut given = args.client.properties()?;
    given.set("default.api.timeout.ms", args.timeout);
    let options = args.client.take_options(&mut given)?;
    given.finish();
    let succeeded = client::block_on(async {
        let cluster = &Cluster::connect(options).await?;
        match &args {
            Args { list: true, .. } => list::run(cluster, &args).await.map(|()| true),
            Args { describe: true, .. } => describe::run(cluster, &args).await,
            Args { reset_offsets: true, .. } => reset::run(cluster, &args).await,
            Args { delete: true, .. } => delete::groups(cluster, &args).await,
            _ => delete::offsets(cluster, &args).await,
        }
    })?;
    Ok(exit_code(succeeded))
}

impl Args {
    async fn groups(&self, cluster: &Cluster) -> client::Result<BTreeSet<GroupId>> {
        if self.all_groups {
            return Ok(cluster.retry(|| cluster.groups(&[])).await?.into_keys().collect());
        }
        Ok(self.group.iter().cloned().collect())
    }

    /// The partitions that `--topic` names.
    async fn partitions(&self, cluster: &Cluster) -> client::Result<Vec<TopicPartition>> {
        let mut partitions = BTreeSet::new();
        for Scope { topic, indexes } in &self.topic {
            if indexes.is_empty() {
                partitions.extend(cluster.topic(topic, false).await?.keys());
            }
            partitions.extend(indexes.iter().map(|&index| (topic.clone(), index)));
        }
        Ok(partitions.into_iter().collect())
    }

    /// Scripts look for these lines on standard output, unless that holds data.
    fn complain(&self, problem: &str) {
        let line = format!("\nError: {problem}\n");
        // The exit code tells of the failure even if nobody reads this.
        let _ = match self.format.json || self.reset.export {
            true => io::stderr().write_all(line.as_bytes()),
            false => io::stdout().write_all(line.as_bytes()),
        };
    }
}
