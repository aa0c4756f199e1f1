//! `corelog offsets`: partitions' offsets by position or time, as kafka-get-offsets.sh prints them.

use std::ops::RangeInclusive;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use regex::Regex;
use serde::Serialize;

use super::flags::{ClientFlags, Format, topic_filter};
use super::{exit_code, warn};
use crate::client::{self, Cluster, FoundOffsets, OffsetQuery, Topic, TopicPartition};
use crate::ids::Offset;

#[derive(clap::Args)]
pub struct Args {
    /// The topics, as a regular expression [default: all]
    #[arg(long, value_name = "REGEX", value_parser = topic_filter)]
    topic: Option<Regex>,
    /// The partitions [default: all]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    partitions: Vec<i32>,
    /// Topics with their partitions, as in a:1,b:0-3,c,d:5-,:-2; a range excludes its end
    #[arg(
        long, value_name = "REGEX[:RANGE],...", value_delimiter = ',', value_parser = Rule::parse,
        conflicts_with_all = ["topic", "partitions"],
    )]
    topic_partitions: Vec<Rule>,
    /// latest (-1), earliest (-2), max-timestamp (-3), earliest-local (-4), latest-tiered (-5), or
    /// milliseconds since the epoch
    #[arg(long, default_value = "latest", allow_negative_numbers = true, value_parser = query)]
    time: OffsetQuery,
    /// Leave out internal topics
    #[arg(long)]
    exclude_internal_topics: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    client: ClientFlags,
}

#[derive(Serialize)]
struct Row<'a> {
    topic: &'a str,
    partition: i32,
    offset: Offset,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let found = client::block_on(look_up(&args))?;
    ensure!(!found.is_empty(), "Could not match any topic-partitions with the specified filters");

    let mut rows = Vec::new();
    for ((topic, index), offset) in &found {
        match offset {
            Ok(offset) => {
                rows.extend(offset.map(|offset| Row { topic, partition: *index, offset }))
            }
            Err(error) => warn(&format!("no offset for {}-{index}: {error}", topic.as_str())),
        }
    }
    if !args.format.json {
        // Kafka's order, in which partition 10 comes before 2.
        rows.sort_by_cached_key(|row| format!("{}-{}", row.topic, row.partition));
    }
    args.format.print(&rows, |out, rows| {
        rows.iter()
            .try_for_each(|row| writeln!(out, "{}:{}:{}", row.topic, row.partition, row.offset))
    })?;
    Ok(exit_code(found.values().all(Result::is_ok)))
}

async fn look_up(args: &Args) -> anyhow::Result<FoundOffsets> {
    let cluster = Cluster::connect(args.client.options()?).await?;
    let topics = cluster.retry(|| cluster.metadata(None, false)).await?.topics;
    Ok(cluster.offsets(topics.iter().flat_map(|topic| args.select(topic)), args.time).await?)
}

impl Args {
    fn select(&self, topic: &Topic) -> Vec<TopicPartition> {
        let is_named = self.topic.as_ref().is_none_or(|filter| filter.is_match(&topic.name));
        if !is_named || (topic.is_internal && self.exclude_internal_topics) {
            return Vec::new();
        }
        let rules = &self.topic_partitions;
        (topic.partitions.iter().map(|partition| partition.index))
            .filter(|index| self.partitions.is_empty() || self.partitions.contains(index))
            .filter(|&index| {
                rules.is_empty() || rules.iter().any(|it| it.allows(&topic.name, index))
            })
            .map(|index| (topic.name.clone(), index))
            .collect()
    }
}

/// One entry of `--topic-partitions`.
#[derive(Clone)]
struct Rule {
    topics: Regex,
    partitions: RangeInclusive<i64>,
}

impl Rule {
    fn parse(text: &str) -> anyhow::Result<Rule> {
        let (topics, range) = text.split_once(':').unwrap_or((text, ""));
        let bound = |text: &str, open: u32| {
            let number = if text.is_empty() { Ok(open) } else { text.parse() };
            number.map(i64::from).ok().context("expected N, N-M, N- or -M after the colon")
        };
        let partitions = match range.split_once('-') {
            Some((first, end)) => bound(first, 0)?..=bound(end, u32::MAX)? - 1,
            None => bound(range, 0)?..=bound(range, u32::MAX)?,
        };
        Ok(Rule {
            topics: topic_filter(if topics.is_empty() { ".*" } else { topics })?,
            partitions,
        })
    }

    fn allows(&self, topic: &str, index: i32) -> bool {
        self.partitions.contains(&index.into()) && self.topics.is_match(topic)
    }
}

fn query(text: &str) -> Result<OffsetQuery, &'static str> {
    Ok(match text {
        "latest" | "-1" => OffsetQuery::Latest,
        "earliest" | "-2" => OffsetQuery::Earliest,
        "max-timestamp" | "-3" => OffsetQuery::MaxTimestamp,
        "earliest-local" | "-4" => OffsetQuery::EarliestLocal,
        "latest-tiered" | "-5" => OffsetQuery::LatestTiered,
        _ => OffsetQuery::Time(text.parse().ok().filter(|ms| *ms >= 0).ok_or(
            "expected latest, earliest, max-timestamp, earliest-local, latest-tiered, \
             or milliseconds since the epoch",
        )?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_includes_its_start_and_excludes_its_end() {
        let allowed = |rule| {
            let rule = Rule::parse(rule).unwrap();
            (0..4).filter(|&index| rule.allows("a", index)).collect::<Vec<_>>()
        };
        assert_eq!(allowed("a"), [0, 1, 2, 3]);
        assert_eq!(allowed("a:2"), [2]);
        assert_eq!(allowed(":1-3"), [1, 2]);
        assert_eq!(allowed("a:2-"), [2, 3]);
        assert_eq!(allowed("a:-1"), [0]);
        assert!(allowed("b").is_empty());
        assert!(Rule::parse("a:x").is_err());
    }
}
