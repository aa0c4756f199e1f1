//! `corelog consume`: prints records as they arrive, as kafka-console-consumer.sh does.

mod formatter;
mod printer;
mod relay;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgGroup;
use kafka_protocol::messages::TopicName;
use regex::Regex;

use self::formatter::Formatter;
use self::printer::Printer;
use self::relay::Relay;
use super::flags::{ClientFlags, group_id, key_value, topic_name, whole_name};
use super::properties::Properties;
use super::warn;
use crate::client::consumer::{
    Consumer, ConsumerOptions, FetchOptions, Position, Subscriber, Subscription,
};
use crate::client::group::MemberOptions;
use crate::client::{self, Cluster, Isolation};
use crate::ids::Offset;

#[derive(clap::Args)]
#[command(
    group = ArgGroup::new("topics").required(true),
    mut_arg("command_config", |flag| flag.visible_alias("consumer.config")),
    mut_arg("command_property", |flag| flag.visible_alias("consumer-property")),
)]
pub struct Args {
    /// The topic to read
    #[arg(long, group = "topics", value_parser = topic_name)]
    topic: Option<TopicName>,
    /// Read every topic that matches, now or later
    #[arg(long, alias = "whitelist", group = "topics", value_name = "REGEX", value_parser = whole_name)]
    include: Option<Regex>,
    /// Share the topics with a consumer group, and go on from where it has got to
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Read only this partition
    #[arg(long, value_name = "N", conflicts_with = "include")]
    partition: Option<i32>,
    /// Where to start in that partition: a number, earliest or latest [default: latest]
    #[arg(long, requires = "partition", conflicts_with_all = ["from_beginning", "include"], value_parser = position)]
    offset: Option<Position>,
    /// Start with the oldest records, and not with new ones
    #[arg(long)]
    from_beginning: bool,
    /// Stop after this many records
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    max_messages: Option<i64>,
    /// Stop when no record has come for this long
    #[arg(long, value_name = "MS", allow_negative_numbers = true)]
    timeout_ms: Option<i64>,
    /// read_committed hides open and aborted transactions [default: read_uncommitted]
    #[arg(long, value_name = "LEVEL")]
    isolation_level: Option<String>,
    /// What to print: print.timestamp, print.partition, print.offset, print.headers, print.key,
    /// print.value, key.separator, line.separator, headers.separator or null.literal
    #[arg(long, alias = "formatter-property", value_name = "KEY=VALUE", value_parser = key_value)]
    property: Vec<(String, String)>,
    /// A file of such properties
    #[arg(long, value_name = "FILE")]
    formatter_config: Option<PathBuf>,
    /// Kafka's DefaultMessageFormatter or NoOpMessageFormatter, by its full name
    #[arg(long, value_name = "CLASS")]
    formatter: Option<String>,
    /// Kafka's String, ByteArray, Short, Integer or Long deserializer, as in LongDeserializer
    #[arg(long, value_name = "CLASS")]
    key_deserializer: Option<String>,
    /// The same for values
    #[arg(long, value_name = "CLASS")]
    value_deserializer: Option<String>,
    /// Skip a record that its deserializer cannot read
    #[arg(long)]
    skip_message_on_error: bool,
    #[command(flatten)]
    client: ClientFlags,
}

fn position(text: &str) -> Result<Position, &'static str> {
    match (text.to_lowercase().as_str(), text.parse()) {
        ("earliest", _) => Ok(Position::Earliest),
        ("latest", _) => Ok(Position::Latest),
        (_, Ok(offset @ 0..)) => Ok(Position::At(Offset(offset))),
        _ => Err("expected earliest, latest or a whole number from 0"),
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut printing = Properties::load(args.formatter_config.as_deref(), &args.property)?;
    printing.set("key.deserializer", args.key_deserializer.as_ref());
    printing.set("value.deserializer", args.value_deserializer.as_ref());
    let formatter = Formatter::new(args.formatter.as_deref(), printing)?;
    // As in Kafka's script, a negative limit is none.
    let limit = args.max_messages.and_then(|limit| limit.try_into().ok()).unwrap_or(u64::MAX);
    let patience = args.timeout_ms.and_then(|ms| ms.try_into().ok()).map(Duration::from_millis);
    let printer = Printer::new(formatter, args.skip_message_on_error, limit)?;
    let written = printer.written();

    let (connection, options, membership) = args.options()?;
    let subscription = match (args.include, args.topic.unwrap_or_default(), args.partition) {
        (Some(pattern), ..) => Subscription::Matching(pattern),
        (None, topic, Some(index)) => Subscription::Partition((topic, index)),
        (None, topic, None) => Subscription::Topic(topic),
    };
    client::block_on(async {
        let cluster = Arc::new(Cluster::connect(connection).await?);
        let relay = Relay::new(patience)?;
        match membership {
            Some(membership) => {
                let subscriber = Subscriber::new(cluster, subscription, options, membership, warn);
                relay.in_group(subscriber, printer).await
            }
            None => relay.alone(Consumer::new(cluster, subscription, options, warn), printer).await,
        }
    })?;
    writeln!(io::stderr(), "Processed a total of {} messages", written.load(Ordering::Relaxed))?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn options(&self) -> Result<(client::Options, ConsumerOptions, Option<MemberOptions>)> {
        let mut given = self.client.properties()?;
        given.set("isolation.level", self.isolation_level.as_ref());
        given.set("group.id", self.group.as_ref());
        let connection = self.client.take_options(&mut given)?;
        let membership = membership(&mut given)?;
        ensure!(
            membership.is_none() || self.partition.is_none(),
            "a consumer group chooses the partitions; leave out --partition or the group"
        );

        let (earliest, latest) = (Some(Position::Earliest), Some(Position::Latest));
        let resets = [("earliest", earliest), ("latest", latest), ("none", None)];
        let reset = given.take_choice("auto.offset.reset", &resets)?;
        ensure!(
            !self.from_beginning || reset.is_none_or(|reset| reset == earliest),
            "--from-beginning and auto.offset.reset disagree; leave one out"
        );
        let start = self.offset.or(earliest.filter(|_| self.from_beginning));
        let start = start.or(reset.flatten().filter(|_| self.partition.is_none()));
        let levels = [
            ("read_uncommitted", Isolation::ReadUncommitted),
            ("read_committed", Isolation::ReadCommitted),
        ];
        let fetch = FetchOptions {
            isolation: given.take_choice("isolation.level", &levels)?.unwrap_or(levels[0].1),
            min_bytes: given.take_number("fetch.min.bytes")?.unwrap_or(1),
            max_bytes: given.take_number("fetch.max.bytes")?.unwrap_or(16 << 20),
            partition_bytes: given.take_number("max.partition.fetch.bytes")?.unwrap_or(1 << 20),
            max_wait: given.take_millis("fetch.max.wait.ms")?.unwrap_or(Duration::from_millis(500)),
        };
        let options = ConsumerOptions {
            start: start.unwrap_or(Position::Latest),
            reset: reset.unwrap_or(if start == earliest { earliest } else { latest }),
            create_topic: given.take_switch("allow.auto.create.topics")?.unwrap_or(true),
            fetch,
            metadata_max_age: (given.take_millis("metadata.max.age.ms")?)
                .unwrap_or(Duration::from_secs(5)),
        };
        given.finish();
        Ok((connection, options, membership))
    }
}

/// Takes the properties of a group's member, if there is a group.
fn membership(given: &mut Properties) -> Result<Option<MemberOptions>> {
    let Some(group) = given.take_text("group.id") else { return Ok(None) };
    ensure!(!group.trim().is_empty(), "the group's name is empty");
    let range = ["range", "org.apache.kafka.clients.consumer.RangeAssignor"];
    given.allow_only("partition.assignment.strategy", &range, "the only assignor is range")?;
    given.allow_only("group.protocol", &["classic"], "the only protocol is classic")?;
    let commits = given.take_switch("enable.auto.commit")?.unwrap_or(true);
    let instance_id = given.take_text("group.instance.id").map(|id| id.trim().to_owned().into());
    let mut time = |name, default_s| -> Result<Duration> {
        Ok(given.take_millis(name)?.unwrap_or(Duration::from_secs(default_s)))
    };
    let options = MemberOptions {
        group: group_id(group.trim())?,
        instance_id,
        session_timeout: time("session.timeout.ms", 45)?,
        rebalance_timeout: time("max.poll.interval.ms", 300)?,
        heartbeat_interval: time("heartbeat.interval.ms", 3)?,
        commit_interval: Some(time("auto.commit.interval.ms", 5)?).filter(|_| commits),
    };
    ensure!(
        options.heartbeat_interval < options.session_timeout,
        "heartbeat.interval.ms must be less than session.timeout.ms"
    );
    Ok(Some(options))
}
