//! `corelog bench verify`: writes numbered records through whatever befalls a cluster, reads them
//! back, and reports every broken promise.

mod ledger;
mod read;
mod report;
mod write;

use std::cell::RefCell;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use tokio::sync::SetOnce;
use tokio::time::sleep;

use self::ledger::{Ledger, Stamp};
use self::report::Report;
use super::plan::{Mode, seconds};
use super::topic::{self, Layout, Target};
use crate::cli::flags::Servers;
use crate::cli::signals::Signals;
use crate::cli::{exit_code, warn};
use crate::client::{self, Cluster, Options};

#[derive(clap::Args)]
#[command(
    after_help = "The exit code is 1 if a record was lost, doubled, reordered, misplaced or \
                        changed, or if none was acknowledged."
)]
pub struct Args {
    #[command(flatten)]
    servers: Servers,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Seconds to write for [default: until Ctrl-C or SIGTERM]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    duration: Option<Duration>,
    /// Records a second, which go to the partitions in turn
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    rate: u32,
    /// Partitions of the topic, if it is created
    #[arg(long, value_name = "N", default_value_t = 16)]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    partitions: u32,
    /// Bytes in a record's value
    #[arg(long, value_name = "BYTES", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u32).range(Stamp::BYTES as i64..=1_000_000))]
    record_size: u32,
    /// How long to wait for a connection or a reply
    #[arg(long, value_name = "MS", default_value_t = 5000, value_parser = value_parser!(u32).range(1..))]
    request_timeout_ms: u32,
    /// How long to wait before a retry
    #[arg(long, value_name = "MS", default_value_t = 20)]
    retry_backoff_ms: u32,
    /// How long a partition may fail before all unacknowledged records count as failed
    #[arg(long, value_name = "MS", default_value_t = 60_000)]
    delivery_timeout_ms: u32,
    #[command(flatten, next_help_heading = "Topic")]
    topic: topic::Flags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let request_timeout = millis(args.request_timeout_ms);
    let options = args.servers.apply(Options {
        connect_timeout: request_timeout,
        request_timeout,
        retry_backoff: millis(args.retry_backoff_ms),
        ..Options::default()
    })?;
    client::block_on(async {
        // Creating or deleting many partitions may take longer than a record is allowed to.
        let patient = Options { bootstrap: options.bootstrap.clone(), ..Options::default() };
        let admin = Cluster::connect(patient).await?;
        let mut signals = Signals::catch()?;
        let target = Target::acquire(&admin, &args.topic, Mode::Produce, args.partitions).await?;
        let report = async {
            let layout = signals.guard(Layout::await_leaders(&admin, &target.name)).await?;
            verify(&args, options, &layout, &mut signals).await
        };
        let report = report.await;
        if let Ok(report) = &report {
            let printed = super::print(report, args.json);
            if report.findings.is_violation() {
                warn(&format!("topic {:?} is kept as evidence", target.name.as_str()));
                return Ok(ExitCode::FAILURE);
            }
            printed.unwrap_or_else(|error| warn(&format!("cannot print the result: {error}")));
        }
        let released = target.release(&admin, &mut signals).await;
        let released = released.inspect_err(|error| warn(&format!("{error:#}")));
        ensure!(report?.acknowledged > 0, "no record was acknowledged, so nothing is shown");
        Ok(exit_code(released.is_ok()))
    })
}

fn millis(count: u32) -> Duration {
    Duration::from_millis(count.into())
}

async fn verify(
    args: &Args,
    options: Options,
    layout: &Layout,
    signals: &mut Signals,
) -> Result<Report> {
    // Apart, so that no write queues behind a fetch that waits.
    let writing = Cluster::connect(options.clone()).await?;
    let retry_backoff = Options::default().retry_backoff;
    let reading = Arc::new(Cluster::connect(Options { retry_backoff, ..options }).await?);
    let ledger = RefCell::new(Ledger::new(layout.topic.partitions.len()));
    let (stamp, ending, began) =
        (Stamp::new(args.record_size as usize), SetOnce::new(), Instant::now());
    let end = async {
        tokio::select! {
            () = sleep(args.duration.unwrap_or(Duration::MAX)) => {}
            _ = signals.next() => {}
        }
        let _ = ending.set(());
        signals.next().await
    };
    tokio::select! {
        written = write::until(&ending, &writing, &layout.topic, args, &stamp, &ledger) => written?,
        Err(error) = read::along(&reading, layout, &stamp, &ledger) => return Err(error),
        what = end => anyhow::bail!(what),
    }
    let seconds = began.elapsed().as_secs_f64();
    let mut ledger = ledger.into_inner();
    ledger.close(Instant::now());
    let logs = signals.guard(read::all(&reading, layout, &stamp, &ledger)).await;
    let logs = logs.context("cannot read the records back")?;
    Ok(Report::new(layout.topic.name.to_string(), seconds, &ledger, &logs))
}
