//! `corelog cluster status`: the brokers of any Kafka cluster, and what is wrong with it.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;

use futures_util::future::join_all;
use kafka_protocol::messages::{MetadataRequest, TopicName};
use serde::Serialize;

use crate::cli::exit_code;
use crate::cli::flags::{ClientFlags, Format};
use crate::client::{self, Cluster, Metadata, Partition, Settings};
use crate::ids::BrokerId;

/// How many of the unhealthy partitions the text lists.
const LISTED_PARTITIONS: usize = 20;

#[derive(clap::Args)]
#[command(
    after_help = "The exit code is 1 unless the cluster is healthy.",
    mut_arg("json", |flag| flag.help("Print JSON, with every unhealthy partition")),
)]
pub struct Args {
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    client: ClientFlags,
}

#[derive(Serialize)]
struct Status {
    healthy: bool,
    controller: Option<BrokerId>,
    brokers: Vec<Broker>,
    topics: usize,
    partitions: usize,
    /// The sum of the partitions' leader epochs, which every election raises.
    leader_changes: i64,
    /// The worst first.
    unhealthy_partitions: Vec<Unhealthy>,
}

#[derive(Serialize)]
struct Broker {
    id: BrokerId,
    address: Option<String>,
    state: State,
    replicas: usize,
    leaders: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Up,
    /// The cluster lists it, but it does not answer here.
    Unreachable,
    /// It holds replicas, and some broker does not list it.
    Gone,
}

#[derive(Serialize)]
struct Unhealthy {
    problem: Problem,
    topic: String,
    partition: i32,
    leader: Option<BrokerId>,
    replicas: Vec<BrokerId>,
    isr: Vec<BrokerId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Problem {
    NoLeader,
    UnderMinInSync,
    UnderReplicated,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let status = client::block_on(async {
        let cluster = Cluster::connect(args.client.options()?).await?;
        Ok(cluster.retry(|| gather(&cluster)).await?)
    })?;
    args.format.print(&status, |out, status| status.write(out))?;
    Ok(exit_code(status.healthy))
}

async fn gather(cluster: &Cluster) -> client::Result<Status> {
    let metadata = cluster.metadata(None, false).await?;
    let lacks_replica = |partition: &Partition| partition.in_sync.len() < partition.replicas.len();
    let short = metadata.topics.iter().filter(|topic| topic.partitions.iter().any(lacks_replica));
    let short: Vec<_> = short.map(|topic| topic.name.clone()).collect();
    let settings =
        if short.is_empty() { BTreeMap::new() } else { cluster.topic_settings(&short).await? };
    // One that is cut off from its cluster would call it healthy, so each is asked whom it lists.
    let no_topics = MetadataRequest::default().with_topics(Some(Vec::new()));
    let views = metadata.brokers.values().map(async |address| {
        Some(Metadata::from(cluster.open(address).await.ok()?.send(&no_topics).await.ok()?))
    });
    let views = join_all(views).await;
    let brokers = metadata.brokers.iter().zip(&views).map(|((&id, address), own)| {
        let state = match own {
            _ if views.iter().flatten().any(|view| !view.brokers.contains_key(&id)) => State::Gone,
            Some(_) => State::Up,
            None => State::Unreachable,
        };
        (id, Broker { id, address: Some(address.to_string()), state, replicas: 0, leaders: 0 })
    });
    Ok(Status::new(&metadata, brokers.collect(), &settings))
}

impl Status {
    fn new(
        metadata: &Metadata,
        mut brokers: BTreeMap<BrokerId, Broker>,
        settings: &BTreeMap<TopicName, Settings>,
    ) -> Status {
        let mut unhealthy = Vec::new();
        for topic in &metadata.topics {
            let min_in_sync = settings.get(&topic.name).map_or(1, client::min_in_sync);
            for partition in &topic.partitions {
                let leader = partition.leader.filter(|it| metadata.brokers.contains_key(it));
                for &id in &partition.replicas {
                    let gone =
                        Broker { id, address: None, state: State::Gone, replicas: 0, leaders: 0 };
                    let broker = brokers.entry(id).or_insert(gone);
                    broker.replicas += 1;
                    broker.leaders += usize::from(leader == Some(id));
                }
                let problem = match partition.in_sync.len() {
                    _ if leader.is_none() => Problem::NoLeader,
                    count if count >= partition.replicas.len() => continue,
                    count if count < min_in_sync => Problem::UnderMinInSync,
                    _ => Problem::UnderReplicated,
                };
                unhealthy.push(Unhealthy {
                    problem,
                    topic: topic.name.to_string(),
                    partition: partition.index,
                    leader,
                    replicas: partition.replicas.clone(),
                    isr: partition.in_sync.clone(),
                });
            }
        }
        unhealthy.sort_by_key(|partition| partition.problem);
        let controller = metadata.controller.filter(|it| metadata.brokers.contains_key(it));
        let partitions = metadata.topics.iter().flat_map(|topic| &topic.partitions);
        let all_up = brokers.values().all(|broker| broker.state == State::Up);
        Status {
            healthy: controller.is_some() && all_up && unhealthy.is_empty(),
            controller,
            brokers: brokers.into_values().collect(),
            topics: metadata.topics.len(),
            partitions: partitions.clone().count(),
            leader_changes: partitions.map(|it| i64::from(it.leader_epoch.0.max(0))).sum(),
            unhealthy_partitions: unhealthy,
        }
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let addresses = self.brokers.iter().filter_map(|broker| broker.address.as_ref());
        let width = addresses.map(String::len).max().unwrap_or_default().max("ADDRESS".len());
        writeln!(out, "BROKER  {:<width$}  REPLICAS  LEADERS  STATE", "ADDRESS")?;
        for Broker { id, address, state, replicas, leaders } in &self.brokers {
            let state = match state {
                State::Up => "up",
                State::Unreachable => "unreachable",
                State::Gone => "gone",
            };
            let role = if self.controller == Some(*id) { ", controller" } else { "" };
            let address = address.as_deref().unwrap_or("-");
            writeln!(
                out,
                "{:<6}  {address:<width$}  {replicas:>8}  {leaders:>7}  {state}{role}",
                id.0
            )?;
        }
        let Status { topics, partitions, leader_changes, .. } = self;
        writeln!(
            out,
            "\nTopics: {topics}, partitions: {partitions}, leader changes: {leader_changes}"
        )?;
        if self.controller.is_none() {
            writeln!(out, "There is no controller.")?;
        }
        self.write_unhealthy(out)?;
        writeln!(out, "The cluster is {}.", if self.healthy { "healthy" } else { "not healthy" })
    }

    fn write_unhealthy(&self, out: &mut dyn Write) -> io::Result<()> {
        let list =
            |ids: &[BrokerId]| ids.iter().map(|id| id.to_string()).collect::<Vec<_>>().join(",");
        let mut room = LISTED_PARTITIONS;
        for alike in self.unhealthy_partitions.chunk_by(|a, b| a.problem == b.problem) {
            let title = match alike[0].problem {
                Problem::NoLeader => "Without a leader",
                Problem::UnderMinInSync => "Under min.insync.replicas",
                Problem::UnderReplicated => "Under-replicated",
            };
            writeln!(out, "{title}: {}", alike.len())?;
            let (listed, rest) = alike.split_at(room.min(alike.len()));
            room -= listed.len();
            for Unhealthy { topic, partition, leader, replicas, isr, .. } in listed {
                let leader = leader.map_or("none".into(), |leader| leader.to_string());
                let (replicas, isr) = (list(replicas), list(isr));
                writeln!(
                    out,
                    "  {topic}-{partition}  leader {leader}  replicas {replicas}  in sync {isr}"
                )?;
            }
            if !rest.is_empty() {
                writeln!(out, "  and {} that --json lists", rest.len())?;
            }
        }
        Ok(())
    }
}
