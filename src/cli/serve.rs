//! `corelog serve`, which stands in for kafka-server-start.sh.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Seek, SeekFrom, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::Context;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::{BrokerConfig, ConfigError, Notice};
use crate::node::process;

const DAEMON_LOG: &str = "corelog.log";

/// How `serve`, `stop` and `repair` name a broker's configuration.
#[derive(clap::Args)]
pub struct Settings {
    /// A file of Kafka's broker settings
    #[arg(value_name = "server.properties")]
    pub file: Option<PathBuf>,
    /// A setting that takes precedence over the file
    #[arg(long = "override", value_name = "KEY=VALUE")]
    pub overrides: Vec<String>,
}

impl Settings {
    pub fn load(&self) -> Result<(BrokerConfig, Vec<Notice>), ConfigError> {
        BrokerConfig::load(self.file.as_deref(), &self.overrides)
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// Return once the broker is ready, and log to corelog.log in its first data directory
    #[arg(long)]
    daemon: bool,
    /// This is the process that `--daemon` started. It says on standard output when it is ready
    #[arg(long, hide = true)]
    as_background_process: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (config, notices) = args.settings.load()?;
    start_logging();
    for notice in &notices {
        match notice.is_warning() {
            true => tracing::warn!("{notice}"),
            false if args.daemon => {}
            false => tracing::info!("{notice}"),
        }
    }
    if args.daemon {
        return start_in_background(&args.settings, &config);
    }
    if args.as_background_process {
        rustix::process::setsid().context("cannot leave the terminal's session")?;
    }
    process::run(config, |ready| {
        tracing::info!("{ready}");
        if args.as_background_process {
            let _ = writeln!(io::stdout(), "{ready}");
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

fn start_logging() {
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false);
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), Level::INFO);
    tracing_subscriber::registry().with(lines).with(ours).init();
}

/// Waits until the broker is ready. If it ends instead, shows what it has logged.
fn start_in_background(settings: &Settings, config: &BrokerConfig) -> anyhow::Result<ExitCode> {
    let path = config.log_dirs[0].join(DAEMON_LOG);
    let mut log = process::create_durably(&config.log_dirs[0])
        .and_then(|()| File::options().create(true).read(true).append(true).open(&path))
        .with_context(|| format!("cannot write {}; check log.dirs", path.display()))?;
    let logged_before = log.metadata()?.len();
    let mut broker = Command::new(std::env::current_exe()?)
        .arg0("corelog")
        .args(["serve", "--as-background-process"])
        .args(settings.overrides.iter().map(|setting| format!("--override={setting}")))
        .args(settings.file.as_deref().map(std::path::absolute).transpose()?)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(log.try_clone()?)
        .spawn()
        .context("cannot start the broker")?;

    let mut ready = String::new();
    BufReader::new(broker.stdout.take().expect("it is piped")).read_line(&mut ready)?;
    if !ready.is_empty() {
        let (ready, id) = (ready.trim_end(), broker.id());
        tracing::info!("{ready}; it is process {id}, and logs to {}", path.display());
        return Ok(ExitCode::SUCCESS);
    }
    broker.wait()?;
    let mut logged = Vec::new();
    log.seek(SeekFrom::Start(logged_before))?;
    log.read_to_end(&mut logged)?;
    io::stderr().write_all(&logged)?;
    Ok(ExitCode::FAILURE)
}
