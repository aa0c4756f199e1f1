//! `corelog bench`: load-tests any Kafka broker or cluster.
//!
//! The generator may share its cores with the broker, so it is built to cost little: one thread,
//! requests that are encoded once, and a consumer that reads only the headers of batches.

mod consume;
mod measure;
mod pace;
mod plan;
mod produce;
mod report;
mod tally;
mod topic;

use std::io::{self, Write};
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::{Context, anyhow};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::LocalSet;

use super::flags::Servers;
use crate::client::{self, Cluster, Options};
use measure::measure;
use plan::{Mode, Plan};
use report::Report;
use topic::{Layout, Target};

#[derive(clap::Args)]
#[command(after_help = "The exit code is 1 if the broker answered with any error.")]
pub struct Args {
    #[command(flatten)]
    servers: Servers,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Load")]
    load: plan::Flags,
    #[command(flatten, next_help_heading = "Topic")]
    topic: topic::Flags,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let plan = Plan::new(&args.load)?;
    client::block_on(LocalSet::new().run_until(async {
        let cluster = Rc::new(Cluster::connect(args.servers.apply(Options::default())).await?);
        // From here on a signal must not skip the deletion.
        let mut signals = Signals::catch()?;
        let target = Target::acquire(&cluster, &args.topic, &plan).await?;
        let report = signals.guard(bench(&cluster, &plan, &target)).await;
        let outcome = report.and_then(|report| print(&report, args.json));
        let released = signals.guard(target.release(&cluster)).await;
        let leftover = || format!("topic {:?} is left behind", target.name.as_str());
        match (outcome, released.with_context(leftover)) {
            (Err(failure), Err(leftover)) => Err(anyhow!("{failure:#}; {leftover:#}")),
            (outcome, released) => released.and(outcome),
        }
    }))
}

async fn bench(cluster: &Rc<Cluster>, plan: &Plan, target: &Target) -> anyhow::Result<Report> {
    let fills = plan.mode == Mode::Consume && target.is_new;
    if fills {
        let layout = Layout::await_leaders(cluster, &target.name).await?;
        let filled = measure(cluster, &plan.filling(), layout).await?;
        anyhow::ensure!(filled.errors.is_empty(), "cannot fill the topic: {}", filled.errors);
    }
    let layout = Layout::await_leaders(cluster, &target.name).await?;
    let mut report = measure(cluster, plan, layout).await?;
    if fills {
        report.warnings.push("the records had just been written, so they may have been cached");
    }
    Ok(report)
}

fn print(report: &Report, json: bool) -> anyhow::Result<ExitCode> {
    let text = if json { serde_json::to_string_pretty(report)? } else { report.to_string() };
    writeln!(io::stdout(), "{}", text.trim_end())?;
    Ok(if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Ctrl-C and SIGTERM.
struct Signals([Signal; 2]);

impl Signals {
    fn catch() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    /// Runs `work` unless a signal comes first.
    async fn guard<T>(
        &mut self,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            outcome = work => outcome,
            _ = interrupt.recv() => Err(anyhow!("interrupted")),
            _ = terminate.recv() => Err(anyhow!("terminated")),
        }
    }
}
