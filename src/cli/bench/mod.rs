//! `corelog bench`: load-tests any Kafka broker or cluster.
//!
//! The generator may share its cores with the broker, so it is built to cost little: one thread,
//! requests that are encoded once, and a consumer that reads only the headers of batches.

mod commit;
mod connections;
mod consume;
mod groups;
mod measure;
mod pace;
mod pipeline;
mod plan;
mod produce;
mod rebalance;
mod report;
mod tally;
mod topic;
mod verify;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use serde::Serialize;
use tokio::task::LocalSet;

use super::flags::Servers;
use super::signals::Signals;
use super::{exit_code, warn};
use crate::client::{self, Cluster, Options};
use groups::Groups;
use measure::measure;
use plan::{Mode, Plan};
use topic::{Layout, Target};

#[derive(clap::Args)]
#[command(
    after_help = "The exit code is 1 if the broker answered with any error.",
    args_conflicts_with_subcommands = true
)]
pub struct Args {
    #[command(subcommand)]
    other: Option<Other>,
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

#[derive(clap::Subcommand)]
enum Other {
    /// Write numbered records through any faults, and report what was lost, doubled or reordered
    Verify(verify::Args),
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(Other::Verify(args)) = args.other {
        return verify::run(args);
    }
    let plan = Plan::new(&args.load)?;
    client::block_on(LocalSet::new().run_until(async {
        let cluster = Arc::new(Cluster::connect(args.servers.apply(Options::default())?).await?);
        // From here on a signal must not skip the deletion.
        let mut signals = Signals::catch()?;
        let target = Target::acquire(&cluster, &args.topic, plan.mode, plan.partitions).await?;
        let groups = Groups::default();
        let outcome = signals.guard(bench(&cluster, &plan, &target, &groups, args.json)).await;
        let releases = [
            signals.guard(groups.release(&cluster)).await,
            target.release(&cluster, &mut signals).await,
        ];
        let leftovers: Vec<_> = releases.into_iter().filter_map(Result::err).collect();
        leftovers.iter().for_each(|leftover| warn(&format!("{leftover:#}")));
        Ok(exit_code(outcome? && leftovers.is_empty()))
    }))
}

/// Prints the result, and returns whether the run was free of errors.
async fn bench(
    cluster: &Arc<Cluster>,
    plan: &Plan,
    target: &Target,
    groups: &Groups,
    json: bool,
) -> anyhow::Result<bool> {
    let fills = plan.mode == Mode::Consume && target.is_new;
    if fills {
        let layout = Layout::await_leaders(cluster, &target.name).await?;
        let filled = measure(cluster, groups, &plan.filling(), layout).await?;
        anyhow::ensure!(filled.errors.is_empty(), "cannot fill the topic: {}", filled.errors);
    }
    let layout = Layout::await_leaders(cluster, &target.name).await?;
    if plan.mode == Mode::Rebalance {
        let report = rebalance::measure(cluster, groups, plan, &layout.topic).await?;
        return print(&report, json).map(|()| true);
    }
    let mut report = measure(cluster, groups, plan, layout).await?;
    if fills {
        report.warnings.push("the records had just been written, so they may have been cached");
    }
    print(&report, json).map(|()| report.errors.is_empty())
}

fn print(report: &(impl Serialize + Display), json: bool) -> anyhow::Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? } else { report.to_string() };
    Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
}
