//! `corelog groups --reset-offsets`: works out new offsets, and with `--execute` commits them.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::ArgGroup;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, SpanRelativeTo, Timestamp};
use kafka_protocol::messages::GroupId;
use serde::Serialize;

use super::plan_file::{self, Plan};
use super::{Args, only_with, table};
use crate::cli::warn;
use crate::client::group::{Offsets, commit_request};
use crate::client::{self, Cluster, OffsetQuery, TopicPartition};
use crate::ids::Offset;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Resetting offsets",
    group = ArgGroup::new("scenario").conflicts_with_all(only_with(&["reset_offsets"])),
)]
pub struct Flags {
    /// To the oldest record
    #[arg(long, group = "scenario")]
    to_earliest: bool,
    /// To the end
    #[arg(long, group = "scenario")]
    to_latest: bool,
    /// To where the group is, or else to the end
    #[arg(long, group = "scenario")]
    to_current: bool,
    /// To this offset
    #[arg(long, group = "scenario", value_name = "OFFSET", allow_negative_numbers = true)]
    to_offset: Option<i64>,
    /// Forward by this many records, or back if it is negative
    #[arg(long, group = "scenario", value_name = "N", allow_negative_numbers = true)]
    shift_by: Option<i64>,
    /// To the first record since a time, as in 2025-01-31T12:00:00.000; in UTC unless it says
    #[arg(long, group = "scenario", value_name = "TIME", value_parser = datetime_ms)]
    to_datetime: Option<i64>,
    /// To the first record since this long ago, as in PT15M or P1DT12H
    #[arg(long, group = "scenario", value_name = "DURATION", value_parser = ago_ms)]
    by_duration: Option<i64>,
    /// To the offsets in a file that --export wrote
    #[arg(long, group = "scenario", value_name = "FILE")]
    from_file: Option<PathBuf>,
    /// In place of --topic, every partition in which the group has an offset
    #[arg(long, conflicts_with = "topic", conflicts_with_all = only_with(&["reset_offsets"]))]
    all_topics: bool,
    /// Only show the new offsets, which is the default
    #[arg(long, conflicts_with = "execute", conflicts_with_all = only_with(&["reset_offsets"]))]
    dry_run: bool,
    /// Commit the new offsets
    #[arg(long, conflicts_with_all = only_with(&["reset_offsets"]))]
    execute: bool,
    /// Print the new offsets as CSV
    #[arg(long, conflicts_with_all = only_with(&["reset_offsets"]))]
    pub export: bool,
}

fn datetime_ms(text: &str) -> Result<i64, &'static str> {
    let in_utc = |_| TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?);
    let time = text.parse::<Timestamp>().or_else(in_utc);
    time.map(since_epoch_ms).or(Err("expected a time such as 2025-01-31T12:00:00.000+01:00"))
}

fn ago_ms(text: &str) -> Result<i64, &'static str> {
    let days = SpanRelativeTo::days_are_24_hours();
    let duration = text.parse::<Span>().and_then(|span| span.to_duration(days));
    let time = duration.and_then(|duration| Timestamp::now().checked_sub(duration));
    time.map(since_epoch_ms).or(Err("expected days to seconds in ISO 8601, such as P1DT2H30M"))
}

/// A negative time would mean one of the special lookups.
fn since_epoch_ms(time: Timestamp) -> i64 {
    time.as_millisecond().max(0)
}

#[derive(Serialize)]
struct Row<'a> {
    group: &'a str,
    topic: &'a str,
    partition: i32,
    new_offset: Offset,
}

/// Returns whether every group could be reset.
pub async fn run(cluster: &Cluster, args: &Args) -> Result<bool> {
    let flags = &args.reset;
    ensure!(
        flags.all_topics || !args.topic.is_empty() || flags.from_file.is_some(),
        "--reset-offsets needs --topic or --all-topics"
    );
    let lone_group = args.group.first().filter(|_| args.group.len() == 1);
    let file = flags.from_file.as_ref().map(|path| {
        plan_file::read(path, lone_group).with_context(|| format!("cannot use {path:?}"))
    });
    let (file, named) = (file.transpose()?, args.partitions(cluster).await?);
    if !flags.execute && !flags.dry_run {
        warn("this is a dry run; add --execute to make the change");
    }

    let (mut plan, mut succeeded) = (Plan::new(), true);
    for group in args.groups(cluster).await? {
        match flags.reset(cluster, &group, &named, file.as_ref()).await {
            Ok(offsets) => drop(plan.insert(group, offsets)),
            Err(error) => {
                args.complain(&format!("{error:#}"));
                succeeded = false;
            }
        }
    }
    if flags.export {
        return plan_file::write(&plan, lone_group.is_none()).map(|()| succeeded);
    }
    let rows = plan.iter().flat_map(|(group, offsets)| {
        offsets.iter().map(|(it, &new_offset)| Row {
            group,
            topic: &it.0,
            partition: it.1,
            new_offset,
        })
    });
    args.format.print(&rows.collect::<Vec<_>>(), |out, rows| {
        let columns = [("GROUP", 30), ("TOPIC", 30), ("PARTITION", 10), ("NEW-OFFSET", 15)];
        let cells = |&Row { group, topic, partition, new_offset }| {
            vec![group.into(), topic.into(), partition.to_string(), new_offset.to_string()]
        };
        writeln!(out)?;
        table::write(out, &columns, rows.iter().map(cells))
    })?;
    Ok(succeeded)
}

impl Flags {
    async fn reset(
        &self,
        cluster: &Cluster,
        group: &GroupId,
        named: &[TopicPartition],
        file: Option<&Plan>,
    ) -> Result<Offsets> {
        let name = group.as_str();
        let found = cluster.ask_coordinator(group, async |it| it.describe().await).await?;
        ensure!(
            !found.exists() || found.state.as_str() == "Empty",
            "Assignments can only be reset if the group '{name}' is inactive, but the current \
             state is {}.",
            found.state
        );
        let committed = cluster.ask_coordinator(group, async |it| it.committed().await).await?;
        let planned = file.map(|file| {
            file.get(group).with_context(|| format!("No reset plan for group {name} found"))
        });
        let planned = planned.transpose()?;
        let partitions = match planned.or(self.all_topics.then_some(&committed)) {
            Some(offsets) => offsets.keys().cloned().collect(),
            None => named.to_vec(),
        };
        let offsets = self.targets(cluster, &partitions, planned.unwrap_or(&committed)).await;
        let offsets = offsets.with_context(|| format!("Cannot reset group '{name}'"))?;
        if self.execute && !offsets.is_empty() {
            let request = commit_request(group, &offsets);
            let commit = cluster.ask_coordinator(group, async |it| it.commit(&request).await);
            commit.await.with_context(|| format!("Cannot commit the offsets of group '{name}'"))?;
        }
        Ok(offsets)
    }

    /// Where `partitions` are to go. `known` holds the file's offsets, or else the group's.
    async fn targets(
        &self,
        cluster: &Cluster,
        partitions: &[TopicPartition],
        known: &Offsets,
    ) -> Result<Offsets> {
        // The ends come first: a record that arrives between the lookups must not be skipped.
        let ends = look_up(cluster, partitions, OffsetQuery::Latest).await?;
        let starts = look_up(cluster, partitions, OffsetQuery::Earliest).await?;
        let since = match self.to_datetime.or(self.by_duration) {
            Some(time_ms) => Some(look_up(cluster, partitions, OffsetQuery::Time(time_ms)).await?),
            None => None,
        };
        let mut targets = Offsets::new();
        for partition @ (topic, index) in partitions {
            let name = format!("{}-{index}", topic.as_str());
            let (Some(&start), Some(&end)) = (starts.get(partition), ends.get(partition)) else {
                bail!("the broker names no offsets for {name}");
            };
            let within_log = |wanted: Offset| {
                let nearest = wanted.min(end).max(start);
                if nearest != wanted {
                    warn(&format!("{name} has no offset {wanted}; the nearest is {nearest}"));
                }
                nearest
            };
            let present = known.get(partition).copied();
            let target = if let Some(since) = &since {
                since.get(partition).copied().unwrap_or(end)
            } else if let Some(shift) = self.shift_by {
                let present =
                    present.with_context(|| format!("it has no offset in {name} to shift"))?;
                within_log(Offset(present.0.saturating_add(shift)))
            } else if self.to_earliest {
                start
            } else if self.to_latest {
                end
            } else if self.to_current {
                present.unwrap_or(end)
            } else {
                within_log(self.to_offset.map(Offset).or(present).unwrap_or(end))
            };
            targets.insert(partition.clone(), target);
        }
        Ok(targets)
    }
}

/// Leaves out the partitions in which no record fits the query.
async fn look_up(
    cluster: &Cluster,
    partitions: &[TopicPartition],
    query: OffsetQuery,
) -> client::Result<Offsets> {
    let found = cluster.offsets(partitions.iter().cloned(), query).await?.into_iter();
    found.filter_map(|(key, it)| Some(it.transpose()?.map(|offset| (key, offset)))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_in_utc_unless_it_has_an_offset() {
        for text in [
            "1970-01-02T00:00:00.250",
            "1970-01-02T00:00:00.250Z",
            "1970-01-02T01:00:00.250+01",
            "1970-01-02T01:30:00.250+0130",
            "1970-01-01T22:00:00.250-02:00",
        ] {
            assert_eq!(datetime_ms(text), Ok(86_400_250), "{text}");
        }
        assert_eq!(datetime_ms("1969-12-31T23:59:59.999"), Ok(0));
        assert!(datetime_ms("1970-02-30T00:00:00.000").is_err());
    }

    #[test]
    fn a_duration_counts_back_from_now_and_has_no_months() {
        let before = Timestamp::now().as_millisecond();
        let now = ago_ms("P1DT1H0.5S").unwrap() + 90_000_500;
        assert!((before..=Timestamp::now().as_millisecond()).contains(&now));
        assert!(ago_ms("P1M").is_err() && ago_ms("15").is_err());
    }
}
