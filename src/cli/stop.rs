//! `corelog stop`, which stands in for kafka-server-stop.sh.
//!
//! A broker is known by the lock that it holds on a data directory, so a stale process id never
//! gets a signal.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Signal};

use super::serve::Settings;
use crate::node::lock;
use crate::storage::identity::{self, Identity};

#[derive(clap::Args)]
pub struct Args {
    /// Without a configuration, all of this user's brokers are stopped
    #[command(flatten)]
    settings: Settings,
    /// Stop only the broker with this broker.id
    #[arg(long, value_name = "ID")]
    node_id: Option<i32>,
    /// Accepted for kafka-server-stop.sh. Every corelog broker has both roles
    #[arg(long, value_name = "ROLE", value_parser = ["broker", "controller", "broker,controller"])]
    process_role: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let directories = match args.settings {
        Settings { file: None, ref overrides } if overrides.is_empty() => locked_directories()?,
        settings => settings.load()?.0.log_dirs,
    };
    let mut brokers = Vec::new();
    for directory in directories {
        let identity = fs::read(directory.join(identity::FILE_NAME)).ok();
        let Some(identity) = identity.and_then(|contents| Identity::parse(&contents).ok()) else {
            continue;
        };
        if args.node_id.is_none_or(|id| id == identity.broker.0) {
            brokers.extend(lock::holder(&directory)?.filter(|pid| !brokers.contains(pid)));
        }
    }
    if brokers.is_empty() {
        writeln!(io::stdout(), "No kafka server to stop")?;
        return Ok(ExitCode::FAILURE);
    }
    brokers.into_iter().try_for_each(stop)?;
    Ok(ExitCode::SUCCESS)
}

/// Returns once the process has ended, however long it takes to hand its partitions over, so that
/// a script can start the next at once.
pub fn stop(pid: Pid) -> anyhow::Result<()> {
    terminate(pid).with_context(|| format!("cannot stop process {}", pid.as_raw_pid()))
}

fn terminate(pid: Pid) -> io::Result<()> {
    let process = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    rustix::process::pidfd_send_signal(&process, Signal::TERM)?;
    let mut ended = [PollFd::new(&process, PollFlags::IN)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut ended, None))?;
    Ok(())
}

/// The directories whose lock file one of this user's processes has open.
fn locked_directories() -> io::Result<Vec<PathBuf>> {
    let user = rustix::process::geteuid().as_raw();
    let processes = fs::read_dir("/proc")?.flatten();
    let own = processes.filter(|process| process.metadata().is_ok_and(|it| it.uid() == user));
    let descriptors = own.flat_map(|process| fs::read_dir(process.path().join("fd"))).flatten();
    let files = descriptors.flatten().flat_map(|descriptor| fs::read_link(descriptor.path()));
    let locks = files.filter(|file| file.ends_with(lock::FILE_NAME));
    Ok(locks.filter_map(|lock| lock.parent().map(Path::to_owned)).collect())
}
