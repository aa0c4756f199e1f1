//! `corelog produce`: writes each line of standard input as a record, as
//! kafka-console-producer.sh does.

mod lines;
mod reader;

use std::cell::Cell;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use kafka_protocol::messages::TopicName;

use self::lines::{Lines, TooLong};
use self::reader::{Fields, Reader};
use super::flags::{ClientFlags, key_value, topic_name};
use super::properties::{NO_JAVA, Properties};
use super::warn;
use crate::client::producer::{
    Loss, MAX_IDEMPOTENT_IN_FLIGHT, NewRecord, Producer, ProducerOptions,
};
use crate::client::{self, Cluster};
use crate::record::{Codec, MAX_DECOMPRESSED_BYTES};

const LINE_READERS: [&str; 2] =
    ["kafka.tools.ConsoleProducer$LineMessageReader", "org.apache.kafka.tools.LineMessageReader"];

#[derive(clap::Args)]
#[command(
    mut_arg("command_config", |flag| flag.visible_alias("producer.config")),
    mut_arg("command_property", |flag| flag.visible_alias("producer-property")),
)]
pub struct Args {
    /// The topic to write to
    #[arg(long, value_parser = topic_name)]
    topic: TopicName,
    /// How to read a line: parse.key, key.separator, parse.headers, headers.delimiter,
    /// headers.separator, headers.key.separator, null.marker or ignore.error
    #[arg(long, alias = "reader-property", value_name = "KEY=VALUE", value_parser = key_value)]
    property: Vec<(String, String)>,
    /// A file of such properties
    #[arg(long, value_name = "FILE")]
    reader_config: Option<PathBuf>,
    /// none, gzip, snappy, lz4 or zstd; gzip if the value is left out [default: none]
    #[arg(long, value_name = "CODEC", num_args = 0..=1, default_missing_value = "gzip")]
    compression_codec: Option<Codec>,
    /// all (-1), 1 or 0 [default: all]
    #[arg(long, value_name = "ACKS", allow_negative_numbers = true)]
    request_required_acks: Option<String>,
    /// Wait for each record's acknowledgement before sending the next, and stop at a failure
    #[arg(long)]
    sync: bool,
    /// The largest batch, before compression [default: 262144]
    #[arg(long, value_name = "BYTES")]
    batch_size: Option<u32>,
    /// The same as --batch-size, over which it wins
    #[arg(long, hide = true)]
    max_partition_memory_bytes: Option<u32>,
    /// Stop reading while this much is unacknowledged [default: 33554432]
    #[arg(long, value_name = "BYTES")]
    max_memory_bytes: Option<u32>,
    /// How often to retry a batch [default: until delivery.timeout.ms]
    #[arg(long, value_name = "N")]
    message_send_max_retries: Option<u32>,
    /// How long to wait before a retry [default: 100]
    #[arg(long, value_name = "MS")]
    retry_backoff_ms: Option<u64>,
    /// How long to wait for a reply [default: 30000]
    #[arg(long, value_name = "MS")]
    request_timeout_ms: Option<u64>,
    /// How long to wait for the cluster and the topic at the start
    #[arg(long, value_name = "MS")]
    max_block_ms: Option<u64>,
    /// How often to look for new partitions [default: 300000]
    #[arg(long, value_name = "MS")]
    metadata_expiry_ms: Option<u64>,
    /// The longest wait for a batch to fill, which is always met: no record waits for that
    #[arg(long, hide = true)]
    timeout: Option<u64>,
    /// Accepted; the kernel sizes the socket's buffer
    #[arg(long, hide = true, allow_negative_numbers = true)]
    socket_buffer_size: Option<i32>,
    #[arg(long, hide = true)]
    line_reader: Option<String>,
    #[command(flatten)]
    client: ClientFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut reading = Properties::load(args.reader_config.as_deref(), &args.property)?;
    reading.set("--line-reader", args.line_reader.as_ref());
    reading.allow_only("--line-reader", &LINE_READERS, NO_JAVA)?;
    let reader = Reader::new(reading)?;
    let (connection, options) = args.options()?;

    let has_failed = Cell::new(false);
    let on_loss = |loss: Loss| {
        has_failed.set(true);
        warn(&loss.to_string());
    };
    client::block_on(async {
        let cluster = Cluster::connect(connection).await?;
        let max_line_bytes = options.request_bytes;
        let producer = Producer::new(&cluster, &args.topic, options, &on_loss).await?;
        let feed = Feed { args: &args, producer, reader, has_failed: &has_failed, line_number: 0 };
        feed.run(Lines::new(max_line_bytes)).await
    })?;
    Ok(if has_failed.get() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

impl Args {
    fn options(&self) -> Result<(client::Options, ProducerOptions)> {
        let mut given = self.client.properties()?;
        given.set("compression.type", self.compression_codec);
        given.set("acks", self.request_required_acks.as_ref());
        given.set("batch.size", self.max_partition_memory_bytes.or(self.batch_size));
        given.set("buffer.memory", self.max_memory_bytes);
        given.set("retries", self.message_send_max_retries);
        given.set("retry.backoff.ms", self.retry_backoff_ms);
        given.set("request.timeout.ms", self.request_timeout_ms);
        given.set("metadata.max.age.ms", self.metadata_expiry_ms);
        given.set("max.block.ms", self.max_block_ms);
        let max_block_ms = given.take_text("max.block.ms");
        given.set("default.api.timeout.ms", max_block_ms);
        let connection = self.client.take_options(&mut given)?;

        given.allow_only("transactional.id", &[], "this command does not write transactions")?;
        given.allow_only("partitioner.class", &[], NO_JAVA)?;
        given.allow_only(
            "partitioner.ignore.keys",
            &["false"],
            "a key always picks the partition",
        )?;
        // An upper bound on a wait that never happens.
        given.take_millis("linger.ms")?;

        let acks = given.take_choice("acks", &[("all", -1), ("-1", -1), ("1", 1), ("0", 0)])?;
        let acks = acks.unwrap_or(-1);
        let is_idempotent = given.take_switch("enable.idempotence")?.unwrap_or(acks == -1);
        ensure!(!is_idempotent || acks == -1, "enable.idempotence=true needs acks=all");
        let most_in_flight = if is_idempotent { MAX_IDEMPOTENT_IN_FLIGHT } else { 1 };
        let in_flight = given.take_number("max.in.flight.requests.per.connection")?;
        let request_bytes = given.take_number("max.request.size")?.unwrap_or(1 << 20);
        // With its headers encoded, the longest line must still make a batch that can be read.
        let request_bytes = usize::min(request_bytes, MAX_DECOMPRESSED_BYTES / 4);
        let options = ProducerOptions {
            acks,
            is_idempotent,
            codec: given.take_with("compression.type", str::parse)?.unwrap_or(Codec::None),
            batch_bytes: given.take_number("batch.size")?.unwrap_or(256 << 10).min(request_bytes),
            request_bytes,
            buffer_bytes: given.take_number("buffer.memory")?.unwrap_or(32 << 20),
            in_flight: in_flight.unwrap_or(most_in_flight).clamp(1, most_in_flight),
            retries: given.take_number("retries")?.unwrap_or(u32::MAX),
            delivery_timeout: (given.take_millis("delivery.timeout.ms")?)
                .unwrap_or(Duration::from_secs(120)),
            metadata_max_age: (given.take_millis("metadata.max.age.ms")?)
                .unwrap_or(Duration::from_secs(300)),
        };
        given.finish();
        Ok((connection, options))
    }
}

/// Carries lines from standard input to the producer.
struct Feed<'a> {
    args: &'a Args,
    producer: Producer<'a>,
    reader: Reader,
    has_failed: &'a Cell<bool>,
    line_number: u64,
}

impl Feed<'_> {
    async fn run(mut self, mut lines: Lines) -> Result<()> {
        let undelivered = || format!("not every record reached {:?}", self.args.topic.as_str());
        let is_typed = io::stdin().is_terminal() && io::stdout().is_terminal();
        let mut input = lines::read_stdin();
        let read = loop {
            if is_typed {
                write!(io::stdout(), ">").and_then(|()| io::stdout().flush())?;
            }
            let chunk =
                match self.producer.send_until(input.recv()).await.with_context(undelivered)? {
                    Some(Ok(chunk)) => chunk,
                    Some(Err(error)) => break Err(error).context("cannot read standard input"),
                    None if lines.is_mid_line() => b"\n".to_vec(),
                    None => break Ok(()),
                };
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let mut rest = &chunk[..];
            while let Some(line) = lines.take(&mut rest) {
                if let Err(error) = self.push(line, now.as_millis() as i64) {
                    self.producer.flush().await.with_context(undelivered)?;
                    return Err(error.context(format!("stopped at line {}", self.line_number)));
                }
                if self.args.sync {
                    self.producer.flush().await.with_context(undelivered)?;
                    ensure!(!self.has_failed.get(), "stopped at line {}", self.line_number);
                }
            }
        };
        self.producer.flush().await.with_context(undelivered)?;
        read
    }

    fn push(&mut self, line: Result<&[u8], TooLong>, timestamp_ms: i64) -> Result<()> {
        self.line_number += 1;
        let Ok(line) = line else {
            self.has_failed.set(true);
            warn(&format!(
                "line {} is longer than max.request.size, and was not sent",
                self.line_number
            ));
            return Ok(());
        };
        let Fields { headers, key, value } = self.reader.parse(line)?;
        self.producer.push(NewRecord { timestamp_ms, key, value, headers: &headers });
        Ok(())
    }
}
