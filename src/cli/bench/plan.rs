//! What load to generate: the flags, the presets, and the plan that they come to.

use std::fmt;
use std::time::Duration;

use anyhow::ensure;
use clap::{ValueEnum, value_parser};
use serde::{Serialize, Serializer};

use crate::record::Codec;

/// Brokers refuse larger requests unless told otherwise.
const MAX_REQUEST_BYTES: u64 = 100 << 20;
/// Each connection holds a request of its own.
const MAX_PREPARED_BYTES: u64 = 1 << 30;
/// About what a record takes beside its value.
const RECORD_OVERHEAD_BYTES: u64 = 10;
/// How much a consumer is given to read, unless `--records` says.
const FILL_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
#[group(id = "load")]
pub struct Flags {
    /// A preset for the flags below, each of which overrides it
    #[arg(long)]
    workload: Option<Workload>,
    /// What to measure [default: produce]
    #[arg(long)]
    mode: Option<Mode>,
    /// Seconds to measure for [default: 10, or until the records end]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    duration: Option<Duration>,
    /// Seconds of load before that [default: 2, or 0 when consuming or with --records]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    warmup: Option<Duration>,
    /// End after this many records, rounded up to whole requests
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    records: Option<u64>,
    /// Records to produce, or commits to make, a second, in all [default: as many as the broker takes]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    rate: Option<u64>,
    /// Partitions of the topic, if it is created [default: 16]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    partitions: Option<u32>,
    /// Connections, shared out over the leaders, of which each gets one at least [default: 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    connections: Option<u32>,
    /// Connections that fetch, or a group's members [default: --connections, but end to end at most 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    consumers: Option<u32>,
    /// Make the consumers a group, which divides the partitions and commits
    #[arg(long)]
    group: bool,
    /// How often a group's members commit
    #[arg(long, value_name = "MS", default_value_t = 1000, requires = "group")]
    commit_ms: u32,
    /// How often a group's members heartbeat, which is how they learn of a rebalance
    #[arg(long, value_name = "MS", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u32).range(1..=5000))]
    heartbeat_ms: u32,
    /// Unanswered requests on a connection [default: 5]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    in_flight: Option<u32>,
    /// Partitions in a Produce request, with one batch each [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    partitions_per_request: Option<u32>,
    /// Records in a batch [default: 16]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    batch_records: Option<u32>,
    /// Bytes in a record's value [default: 100]
    #[arg(long, value_name = "BYTES")]
    record_size: Option<u32>,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(long, default_value = "none")]
    codec: Codec,
    /// Fill values with words, not with random bytes
    #[arg(long)]
    compressible: bool,
    /// Which acknowledgement to wait for
    #[arg(long, default_value = "all", allow_negative_numbers = true)]
    acks: Acks,
    /// The most that a fetch asks of one partition
    #[arg(long, value_name = "BYTES", default_value_t = 1 << 20)]
    #[arg(value_parser = value_parser!(i32).range(1..))]
    fetch_size: i32,
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.parse() {
        Ok(seconds @ 0.0..=1e7) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a number of seconds, such as 10 or 0.5"),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// 16 partitions, 4 connections; a request is one batch of 256 x 1 KiB
    Bulk,
    /// 1,000 partitions, 32 connections; a request is one 1 KiB record for each of 16 partitions
    Keyed,
    /// 16 partitions, 64 connections; a request is one record of 100 bytes
    Tiny,
    /// 1 partition, 1 connection, 1 request in flight, of one 1 KiB record
    Lone,
    /// Fetches bulk's data from the start, on 4 connections
    ColdRead,
    /// 64 connections, each with a group of its own; a request commits one partition's offset
    Commits,
    /// 500 members, each on its own connection, join one group on 1,000 partitions
    Rebalance,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// From a request to its acknowledgement
    Produce,
    /// Reading a topic once, from start to end
    Consume,
    /// From a request to a consumer's having its records
    EndToEnd,
    /// From the commit of an offset to its acknowledgement
    Commit,
    /// From the last member's joining a group until it is stable
    Rebalance,
}

impl Mode {
    pub fn produces(self) -> bool {
        matches!(self, Mode::Produce | Mode::EndToEnd)
    }

    pub fn consumes(self) -> bool {
        matches!(self, Mode::Consume | Mode::EndToEnd)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Acks {
    #[value(name = "0")]
    None = 0,
    #[value(name = "1")]
    Leader = 1,
    #[value(alias = "-1")]
    All = -1,
}

impl fmt::Display for Acks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().unwrap_or_default().get_name())
    }
}

/// The flags, with every default filled in. A report shows it as its settings.
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub workload: Option<Workload>,
    pub mode: Mode,
    #[serde(skip)]
    pub duration: Option<Duration>,
    #[serde(skip)]
    pub warmup: Duration,
    pub records: Option<u64>,
    pub rate: Option<u64>,
    pub partitions: u32,
    pub connections: u32,
    pub consumers: u32,
    pub group: bool,
    pub commit_ms: u32,
    pub heartbeat_ms: u32,
    pub in_flight: u32,
    pub partitions_per_request: u32,
    pub batch_records: u32,
    pub record_size: u32,
    #[serde(serialize_with = "as_text")]
    pub codec: Codec,
    pub compressible: bool,
    #[serde(serialize_with = "as_text")]
    pub acks: Acks,
    pub fetch_size: i32,
}

fn as_text<S: Serializer>(value: &impl fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

impl Plan {
    pub fn new(flags: &Flags) -> anyhow::Result<Self> {
        let (partitions, connections, in_flight, per_request, batch_records, record_size) =
            match flags.workload {
                None => (16, 4, 5, 1, 16, 100),
                Some(Workload::Bulk | Workload::ColdRead) => (16, 4, 5, 1, 256, 1024),
                Some(Workload::Keyed) => (1000, 32, 5, 16, 1, 1024),
                Some(Workload::Tiny | Workload::Commits) => (16, 64, 5, 1, 1, 100),
                Some(Workload::Rebalance) => (1000, 500, 5, 1, 16, 100),
                Some(Workload::Lone) => (1, 1, 1, 1, 1, 1024),
            };
        let mode = flags.mode.unwrap_or(match flags.workload {
            Some(Workload::ColdRead) => Mode::Consume,
            Some(Workload::Commits) => Mode::Commit,
            Some(Workload::Rebalance) => Mode::Rebalance,
            _ => Mode::Produce,
        });
        let is_timed = mode != Mode::Consume && flags.records.is_none();
        let connections = flags.connections.unwrap_or(connections);
        let consumers = if mode == Mode::EndToEnd { connections.min(4) } else { connections };
        let plan = Self {
            workload: flags.workload,
            mode,
            duration: flags.duration.or(is_timed.then_some(Duration::from_secs(10))),
            warmup: flags.warmup.unwrap_or(Duration::from_secs(if is_timed { 2 } else { 0 })),
            records: flags.records,
            rate: flags.rate,
            partitions: flags.partitions.unwrap_or(partitions),
            connections,
            consumers: flags.consumers.unwrap_or(consumers),
            group: flags.group,
            commit_ms: flags.commit_ms,
            heartbeat_ms: flags.heartbeat_ms,
            in_flight: flags.in_flight.unwrap_or(in_flight),
            partitions_per_request: flags.partitions_per_request.unwrap_or(per_request),
            batch_records: flags.batch_records.unwrap_or(batch_records),
            record_size: flags.record_size.unwrap_or(record_size),
            codec: flags.codec,
            compressible: flags.compressible,
            acks: flags.acks,
            fetch_size: flags.fetch_size,
        };
        ensure!(
            mode != Mode::Rebalance
                || (flags.duration.or(flags.warmup), flags.records.or(flags.rate)) == (None, None),
            "a rebalance is timed once; leave out --duration, --warmup, --records and --rate"
        );
        plan.check().map(|()| plan)
    }

    /// The run that gives a consumer something to read.
    pub fn filling(&self) -> Self {
        Self {
            mode: Mode::Produce,
            duration: None,
            warmup: Duration::ZERO,
            records: self.records.or(Some(FILL_BYTES / self.record_bytes())),
            acks: Acks::All,
            group: false,
            ..self.clone()
        }
    }

    /// The records in a request, unless its broker leads too few partitions to fill it.
    pub fn request_records(&self) -> u64 {
        u64::from(self.partitions_per_request) * u64::from(self.batch_records)
    }

    fn record_bytes(&self) -> u64 {
        u64::from(self.record_size) + RECORD_OVERHEAD_BYTES
    }

    fn check(&self) -> anyhow::Result<()> {
        ensure!(self.duration != Some(Duration::ZERO), "--duration must be more than 0");
        ensure!(
            self.mode != Mode::Consume || self.rate.is_none(),
            "--rate paces producers; use it with --mode produce or end-to-end"
        );
        ensure!(
            self.mode != Mode::EndToEnd || self.acks != Acks::None,
            "--mode end-to-end finds records by their acknowledged offsets; use --acks 1 or all"
        );
        ensure!(
            self.mode.consumes() || !self.group,
            "--group is for consumers; use it with --mode consume or end-to-end"
        );
        let request_bytes = self.request_records().saturating_mul(self.record_bytes());
        ensure!(
            request_bytes <= MAX_REQUEST_BYTES,
            "a request would exceed {} MiB; lower --record-size, --batch-records or \
             --partitions-per-request",
            MAX_REQUEST_BYTES >> 20
        );
        ensure!(
            request_bytes * u64::from(self.connections) <= MAX_PREPARED_BYTES,
            "one request for each connection would exceed {} MiB; lower --connections",
            MAX_PREPARED_BYTES >> 20
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn plan(flags: &str) -> anyhow::Result<Plan> {
        let command = Flags::augment_args(clap::Command::new("bench").no_binary_name(true));
        Plan::new(&Flags::from_arg_matches(&command.try_get_matches_from(flags.split(' '))?)?)
    }

    #[test]
    fn a_flag_overrides_only_its_part_of_a_preset() {
        let plan = plan("--workload keyed --partitions 300 --acks -1").unwrap();
        assert_eq!((plan.partitions, plan.connections, plan.acks), (300, 32, Acks::All));
        assert_eq!((plan.request_records(), plan.record_size), (16, 1024));
    }

    #[test]
    fn a_run_with_an_end_of_its_own_has_no_clock() {
        for flags in ["--records 5", "--workload cold-read"] {
            let plan = plan(flags).unwrap();
            assert_eq!((plan.duration, plan.warmup), (None, Duration::ZERO));
        }
    }

    #[test]
    fn an_impossible_load_is_refused_by_the_flag_to_change() {
        for (flags, advice) in [
            ("--duration 0", "--duration"),
            ("--duration nan", "number of seconds"),
            ("--warmup 1e99", "number of seconds"),
            ("--mode consume --rate 5", "--rate"),
            ("--group", "--mode consume"),
            ("--workload rebalance --duration 5", "timed once"),
            ("--mode end-to-end --acks 0", "--acks"),
            ("--record-size 4000000000 --batch-records 4000000000", "--record-size"),
            ("--workload bulk --connections 10000", "--connections"),
        ] {
            assert!(plan(flags).unwrap_err().to_string().contains(advice), "{flags}");
        }
    }
}
