//! `corelog groups --describe`: each group's offsets and lag, its members, or its state.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use kafka_protocol::messages::GroupId;
use serde::Serialize;

use super::Args;
use super::table::{self, MISSING, or_missing};
use crate::cli::warn;
use crate::client::group::{Description, MemberDescription};
use crate::client::{self, Cluster, OffsetQuery, by_topic};
use crate::ids::{BrokerId, Offset};

/// How many groups are asked about at a time.
const CONCURRENCY: usize = 32;

#[derive(Serialize)]
struct Group {
    group: String,
    state: String,
    coordinator: String,
    coordinator_id: BrokerId,
    assignment_strategy: String,
    members: Vec<Member>,
    offsets: Vec<Partition>,
}

#[derive(Serialize)]
struct Member {
    consumer_id: String,
    group_instance_id: Option<String>,
    host: String,
    client_id: String,
    /// Partitions by topic.
    assignment: BTreeMap<String, Vec<i32>>,
}

#[derive(Serialize)]
struct Partition {
    topic: String,
    partition: i32,
    current_offset: Option<Offset>,
    log_end_offset: Option<Offset>,
    lag: Option<i64>,
    consumer_id: Option<String>,
    host: Option<String>,
    client_id: Option<String>,
}

/// Returns whether every group could be described.
pub async fn run(cluster: &Cluster, args: &Args) -> Result<bool> {
    let with_offsets = args.format.json || !(args.members || args.state.is_some());
    let names = args.groups(cluster).await?;
    let found = stream::iter(&names).map(|name| gather(cluster, name, with_offsets));
    let found: Vec<_> = found.buffered(CONCURRENCY).collect().await;

    let (mut groups, mut succeeded) = (Vec::new(), true);
    for (name, group) in names.iter().map(|name| name.as_str()).zip(found) {
        let problem = match group {
            Ok(Some(group)) => {
                groups.push(group);
                continue;
            }
            // It has been deleted since it was listed.
            Ok(None) if args.all_groups => continue,
            Ok(None) => format!("Consumer group '{name}' does not exist."),
            Err(error) => format!("Consumer group '{name}' cannot be described: {error}"),
        };
        args.complain(&problem);
        succeeded = false;
    }
    args.format.print(&groups, |out, groups| {
        groups.iter().try_for_each(|group| {
            out.flush()?;
            group.remark_on_state();
            match args.state {
                Some(_) => group.write_state(out),
                None if args.members => group.write_members(out, args.verbose),
                None => group.write_offsets(out),
            }
        })
    })?;
    Ok(succeeded)
}

async fn gather(
    cluster: &Cluster,
    name: &GroupId,
    with_offsets: bool,
) -> client::Result<Option<Group>> {
    let mut found = cluster.ask_coordinator(name, async |it| it.describe().await).await?;
    if !found.exists() {
        return Ok(None);
    }
    found.members.sort_by(|a, b| a.id.cmp(&b.id));
    let offsets = if with_offsets { lags(cluster, name, &found).await? } else { Vec::new() };
    Ok(Some(Group {
        group: name.to_string(),
        state: found.state.to_string(),
        coordinator: found.coordinator.1.to_string(),
        coordinator_id: found.coordinator.0,
        assignment_strategy: found.assignor.to_string(),
        members: found.members.into_iter().map(Member::from).collect(),
        offsets,
    }))
}

/// Every partition that has a commit or an owner.
async fn lags(
    cluster: &Cluster,
    name: &GroupId,
    group: &Description,
) -> client::Result<Vec<Partition>> {
    let committed = cluster.ask_coordinator(name, async |it| it.committed().await).await?;
    let mut owners: BTreeMap<_, _> = committed.keys().map(|partition| (partition, None)).collect();
    for member in &group.members {
        owners.extend(member.partitions.iter().map(|partition| (partition, Some(member))));
    }
    // The ends come after the commits, so that no lag is negative.
    let ends = cluster.offsets(owners.keys().copied().cloned(), OffsetQuery::Latest).await?;
    let rows = owners.into_iter().map(|(key @ (topic, index), owner)| {
        let current_offset = committed.get(key).copied();
        let log_end_offset = ends[key].clone().unwrap_or_else(|error| {
            warn(&format!("no end offset for {}-{index}: {error}", topic.as_str()));
            None
        });
        Partition {
            topic: topic.to_string(),
            partition: *index,
            current_offset,
            log_end_offset,
            lag: log_end_offset.zip(current_offset).map(|(end, current)| end - current),
            consumer_id: owner.map(|member| member.id.to_string()),
            host: owner.map(|member| member.host.to_string()),
            client_id: owner.map(|member| member.client_id.to_string()),
        }
    });
    Ok(rows.collect())
}

impl From<MemberDescription> for Member {
    fn from(member: MemberDescription) -> Member {
        let topics = by_topic(member.partitions);
        Member {
            consumer_id: member.id.to_string(),
            group_instance_id: member.instance_id.map(|id| id.to_string()),
            host: member.host.to_string(),
            client_id: member.client_id.to_string(),
            assignment: topics.map(|(topic, indexes)| (topic.to_string(), indexes)).collect(),
        }
    }
}

impl Group {
    fn remark_on_state(&self) {
        let (mut err, group) = (io::stderr(), &self.group);
        let _ = match self.state.as_str() {
            "Stable" => Ok(()),
            "Empty" => writeln!(err, "\nConsumer group '{group}' has no active members."),
            _ => writeln!(err, "\nWarning: Consumer group '{group}' is rebalancing."),
        };
    }

    fn write_offsets(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.offsets.is_empty() {
            return Ok(());
        }
        let columns = [
            ("GROUP", 15),
            ("TOPIC", 15),
            ("PARTITION", 10),
            ("CURRENT-OFFSET", 15),
            ("LOG-END-OFFSET", 15),
            ("LAG", 15),
            ("CONSUMER-ID", 15),
            ("HOST", 15),
            ("CLIENT-ID", 0),
        ];
        let rows = self.offsets.iter().map(|row| {
            vec![
                self.group.clone(),
                row.topic.clone(),
                row.partition.to_string(),
                or_missing(row.current_offset),
                or_missing(row.log_end_offset),
                or_missing(row.lag),
                or_missing(row.consumer_id.as_ref()),
                or_missing(row.host.as_ref()),
                or_missing(row.client_id.as_ref()),
            ]
        });
        writeln!(out)?;
        table::write(out, &columns, rows)
    }

    fn write_members(&self, out: &mut dyn Write, verbose: bool) -> io::Result<()> {
        if self.members.is_empty() {
            return Ok(());
        }
        let has_static = self.members.iter().any(|member| member.group_instance_id.is_some());
        let shown = [true, true, has_static, true, true, true, verbose];
        let columns = [
            ("GROUP", 15),
            ("CONSUMER-ID", 15),
            ("GROUP-INSTANCE-ID", 17),
            ("HOST", 15),
            ("CLIENT-ID", 15),
            ("#PARTITIONS", 15),
            ("ASSIGNMENT", 0),
        ];
        let rows = self.members.iter().map(|member| {
            let cells = [
                self.group.clone(),
                member.consumer_id.clone(),
                or_missing(member.group_instance_id.as_ref()),
                member.host.clone(),
                member.client_id.clone(),
                member.assignment.values().map(Vec::len).sum::<usize>().to_string(),
                member.assignment_text(),
            ];
            table::only(cells, shown)
        });
        writeln!(out)?;
        table::write(out, &table::only(columns, shown), rows)
    }

    fn write_state(&self, out: &mut dyn Write) -> io::Result<()> {
        let columns = [
            ("GROUP", 25),
            ("COORDINATOR (ID)", 25),
            ("ASSIGNMENT-STRATEGY", 20),
            ("STATE", 15),
            ("#MEMBERS", 0),
        ];
        let row = vec![
            self.group.clone(),
            format!("{}  ({})", self.coordinator, self.coordinator_id),
            self.assignment_strategy.clone(),
            self.state.clone(),
            self.members.len().to_string(),
        ];
        writeln!(out)?;
        table::write(out, &columns, [row])
    }
}

impl Member {
    /// As in `(0,1), (0)` for two topics, which Kafka's script does not name.
    fn assignment_text(&self) -> String {
        let topics = self.assignment.values().map(|indexes| {
            let indexes: Vec<_> = indexes.iter().map(i32::to_string).collect();
            format!("({})", indexes.join(","))
        });
        let topics: Vec<_> = topics.collect();
        if topics.is_empty() { MISSING.to_owned() } else { topics.join(", ") }
    }
}
