//! The result of a run, as a table or as JSON.

use std::fmt;

use indicatif::HumanCount;
use serde::Serialize;

use super::plan::{Mode, Plan};
use super::tally::{Errors, Flow, Totals};

#[derive(Serialize)]
pub struct Report {
    topic: String,
    settings: Plan,
    warmup_seconds: f64,
    seconds: f64,
    /// Of the producers, or of the consumers if there are any.
    #[serde(flatten)]
    figures: Figures,
    /// End to end, those of the producers.
    produce: Option<Figures>,
    /// With groups, how far their offsets have moved in all, as read back from the broker.
    pub committed: Option<i64>,
    /// What the generator itself used while it measured.
    cpu_seconds: f64,
    pub errors: Errors,
    /// How often the connections were opened anew, because a leader had changed or failed.
    pub reconnections: u32,
    pub warnings: Vec<&'static str>,
}

#[derive(Serialize)]
pub struct Figures {
    records: u64,
    bytes: u64,
    pub records_per_s: f64,
    pub mib_per_s: f64,
    /// With the warm-up and the last replies.
    total_records: u64,
    pub latency_us: Option<Latency>,
}

#[derive(Serialize)]
pub struct Latency {
    samples: u64,
    mean: f64,
    p50: f64,
    p90: f64,
    pub p99: f64,
    p999: f64,
    max: f64,
}

impl Figures {
    pub fn new(first: Totals, last: Totals, flow: &Flow, seconds: f64) -> Self {
        let (records, bytes) = (last.records - first.records, last.bytes - first.bytes);
        let histogram = &flow.latency_ns;
        let quantile = |quantile| histogram.value_at_quantile(quantile) as f64 / 1e3;
        Self {
            records,
            bytes,
            records_per_s: records as f64 / seconds,
            mib_per_s: bytes as f64 / f64::from(1 << 20) / seconds,
            total_records: flow.totals.records,
            latency_us: (!histogram.is_empty()).then(|| Latency {
                samples: histogram.len(),
                mean: histogram.mean().round() / 1e3,
                p50: quantile(0.5),
                p90: quantile(0.9),
                p99: quantile(0.99),
                p999: quantile(0.999),
                max: quantile(1.0),
            }),
        }
    }

    fn write_row(&self, f: &mut fmt::Formatter<'_>, name: &str) -> fmt::Result {
        let rate = HumanCount(self.records_per_s.round() as u64).to_string();
        write!(f, "{name:<10} {rate:>11} {:>9.1}", self.mib_per_s)?;
        if let Some(Latency { p50, p90, p99, p999, max, .. }) = self.latency_us {
            [p50, p90, p99, p999, max].iter().try_for_each(|us| write!(f, " {:>9.3}", us / 1e3))?;
        }
        writeln!(f)
    }
}

impl Report {
    pub fn new(
        topic: String,
        settings: Plan,
        seconds: f64,
        [produced, consumed]: [Figures; 2],
        cpu_seconds: f64,
        errors: Errors,
    ) -> Self {
        let mut warnings = Vec::new();
        if cpu_seconds > 0.9 * seconds {
            warnings.push("the generator was busy all the time, so the broker may be faster");
        }
        if settings.rate.is_some_and(|rate| produced.records_per_s < 0.95 * rate as f64) {
            warnings.push("the set rate was not reached");
        }
        let (figures, produce) = match settings.mode {
            Mode::Produce | Mode::Commit | Mode::Rebalance => (produced, None),
            Mode::Consume => (consumed, None),
            Mode::EndToEnd => (consumed, Some(produced)),
        };
        let warmup_seconds = settings.warmup.as_secs_f64();
        Self {
            topic,
            settings,
            warmup_seconds,
            seconds,
            figures,
            produce,
            committed: None,
            cpu_seconds,
            errors,
            reconnections: 0,
            warnings,
        }
    }

    fn write_settings(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plan = &self.settings;
        writeln!(f, "Topic      {}, partitions {}", self.topic, plan.partitions)?;
        let pace = plan.rate.map(|rate| format!("{} {}/s", HumanCount(rate), self.unit()));
        let pace = pace.as_deref().unwrap_or("closed loop");
        if plan.mode == Mode::Commit {
            let Plan { connections, in_flight, .. } = plan;
            writeln!(
                f,
                "Groups     {connections}, a connection each, in flight {in_flight}, {pace}"
            )?;
        }
        if plan.mode.produces() {
            write!(f, "Producers  connections {}, in flight {}", plan.connections, plan.in_flight)?;
            writeln!(f, ", acks {}, {pace}", plan.acks)?;
            write!(
                f,
                "Request    partitions {}",
                plan.partitions_per_request.min(plan.partitions)
            )?;
            write!(f, ", batch {} x {} bytes", plan.batch_records, plan.record_size)?;
            writeln!(f, ", codec {}", plan.codec)?;
        }
        if plan.mode.consumes() {
            let kind = if plan.group { "members" } else { "connections" };
            writeln!(f, "Consumers  {kind} {}, fetch size {}", plan.consumers, plan.fetch_size)?;
        }
        if plan.group {
            writeln!(
                f,
                "Group      commit {} ms, heartbeat {} ms",
                plan.commit_ms, plan.heartbeat_ms
            )?;
        }
        Ok(())
    }

    fn unit(&self) -> &'static str {
        if self.settings.mode == Mode::Commit { "commits" } else { "records" }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_settings(f)?;
        write!(f, "\n{:>22}", format!("{}/s", self.unit()))?;
        for title in ["MiB/s", "p50 ms", "p90 ms", "p99 ms", "p99.9 ms", "max ms"] {
            write!(f, " {title:>9}")?;
        }
        writeln!(f)?;
        if let Some(produce) = &self.produce {
            produce.write_row(f, "produce")?;
        }
        let name = match self.settings.mode {
            Mode::Produce => "produce",
            Mode::Consume => "consume",
            Mode::EndToEnd => "end to end",
            Mode::Commit | Mode::Rebalance => "commit",
        };
        self.figures.write_row(f, name)?;
        let (records, cpu) = (HumanCount(self.figures.records), self.cpu_seconds);
        writeln!(f, "\nMeasured   {records} {} in {:.2} s", self.unit(), self.seconds)?;
        if let Some(committed) = self.committed {
            writeln!(f, "Committed  offsets have moved by {committed}")?;
        }
        writeln!(f, "Generator  {cpu:.2} s of CPU, {:.0}% of a core", 100.0 * cpu / self.seconds)?;
        writeln!(f, "Errors     {}", self.errors)?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "Warning    {warning}"))
    }
}
