//! The commands, one file each: its `Args`, and a `run` that takes them.
//!
//! A command writes to standard output with `writeln!` and passes the error up, so that a closed
//! pipe ends it quietly; `println!` would panic.

mod bench;
pub mod cluster;
mod configs;
mod consume;
mod delete_records;
mod discovery;
mod dump_log;
pub mod flags;
mod groups;
mod install_tools;
mod offsets;
mod produce;
mod properties;
mod repair;
mod serve;
mod signals;
mod spelling;
mod stop;
mod topics;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// A Kafka-compatible message broker, and the tools to work with it or with any other
#[derive(Parser)]
#[command(
    name = "corelog",
    bin_name = "corelog",
    version,
    propagate_version = true,
    infer_long_args = true
)]
enum Command {
    /// Run a broker
    Serve(serve::Args),
    /// Stop brokers on this machine, and wait until they have ended
    Stop(stop::Args),
    /// Salvage what is intact in the damaged data directories of a stopped broker
    Repair(repair::Args),
    /// Run a cluster on this machine, or show the health of any
    Cluster(cluster::Args),
    /// Create, list, describe, grow or delete topics
    Topics(topics::Args),
    /// Write each line of standard input to a topic
    Produce(produce::Args),
    /// Print a topic's records
    Consume(consume::Args),
    /// Look up partitions' offsets
    Offsets(offsets::Args),
    /// List, describe, rewind or delete consumer groups
    Groups(groups::Args),
    /// Show or change the settings of topics and brokers
    Configs(configs::Args),
    /// Delete partitions' oldest records
    DeleteRecords(delete_records::Args),
    /// Print the batches, records and indexes in a partition's files
    DumpLog(dump_log::Args),
    /// Measure the throughput and latency of any Kafka broker
    Bench(bench::Args),
    /// Link the names of Kafka's scripts to this binary
    InstallTools(install_tools::Args),
}

/// Kafka's scripts, without their `.sh`, and the command that stands in for each.
const SCRIPTS: &[(&str, &str)] = &[
    ("kafka-server-start", "serve"),
    ("kafka-server-stop", "stop"),
    ("kafka-topics", "topics"),
    ("kafka-console-producer", "produce"),
    ("kafka-console-consumer", "consume"),
    ("kafka-get-offsets", "offsets"),
    ("kafka-consumer-groups", "groups"),
    ("kafka-configs", "configs"),
    ("kafka-delete-records", "delete-records"),
    ("kafka-dump-log", "dump-log"),
];

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Command::Serve(args) => serve::run(args),
            Command::Stop(args) => stop::run(args),
            Command::Repair(args) => repair::run(args),
            Command::Cluster(args) => cluster::run(args),
            Command::Topics(args) => topics::run(args),
            Command::Produce(args) => produce::run(args),
            Command::Consume(args) => consume::run(args),
            Command::Offsets(args) => offsets::run(args),
            Command::Groups(args) => groups::run(args),
            Command::Configs(args) => configs::run(args),
            Command::DeleteRecords(args) => delete_records::run(args),
            Command::DumpLog(args) => dump_log::run(args),
            Command::Bench(args) => bench::run(args),
            Command::InstallTools(args) => install_tools::run(args),
        }
    }
}

/// Runs the command that the process's name and arguments ask for.
pub fn main() -> ExitCode {
    let words = spelling::standardize(Command::command(), SCRIPTS, std::env::args_os());
    match Command::parse_from(words).run() {
        Ok(code) => code,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            warn(&format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// For a command that has reported its own failures.
fn exit_code(succeeded: bool) -> ExitCode {
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Reports a problem on standard error. If that is closed, there is nobody left to tell.
fn warn(problem: &str) {
    let _ = writeln!(io::stderr(), "corelog: {problem}");
}

/// Whether the reader of our output has gone, as `head` does. The client's errors have no
/// `io::Error` for a source, so a broken socket is never taken for this.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let cause = error.root_cause().downcast_ref::<io::Error>();
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_consistent_flags() {
        Command::command().debug_assert();
    }

    #[test]
    fn every_script_names_a_command() {
        for (script, command) in SCRIPTS {
            assert!(Command::command().find_subcommand(command).is_some(), "{script}");
        }
    }
}
