//! `corelog cluster local`: ZooKeeper and several brokers, as child processes on loopback.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::value_parser;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::child::Child;
use super::{write_properties, zookeeper};
use crate::cli::flags::key_value;
use crate::cli::signals::Signals;
use crate::cli::stop::stop;
use crate::cli::warn;
use crate::client;
use crate::node::lock;

/// How often to look at the children.
const TICK: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// How many brokers to run, with the ids from 1
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..=32))]
    brokers: u16,
    /// Where the settings, data and logs go. A later run goes on from them
    #[arg(long, value_name = "DIR", default_value = "corelog-cluster")]
    directory: PathBuf,
    /// The first broker's port; the others have those after it
    #[arg(long, default_value_t = 9092, value_parser = value_parser!(u16).range(1..))]
    port: u16,
    /// ZooKeeper's port
    #[arg(long, value_name = "PORT", default_value_t = 2181, value_parser = value_parser!(u16).range(1..))]
    zookeeper_port: u16,
    /// A setting for every broker
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = key_value)]
    overrides: Vec<(String, String)>,
}

struct Broker {
    id: u16,
    address: String,
    home: PathBuf,
    child: Child,
    has_ended: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(args.port.checked_add(args.brokers - 1).is_some(), "--port leaves too few ports");
    let directory = std::path::absolute(&args.directory)?;
    let lock = fs::create_dir_all(&directory).and_then(|()| lock::acquire(&directory));
    let _lock = lock.map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => {
            anyhow!("a cluster is already running in {}", directory.display())
        }
        _ => {
            anyhow!("cannot write to {}: {error}; choose another --directory", directory.display())
        }
    })?;
    if home(&directory, args.brokers + 1).exists() {
        warn("the directory has had more brokers, whose replicas will be missing; see --brokers");
    }

    let mut zookeeper =
        zookeeper::Server::start(args.zookeeper_port, &directory.join("zookeeper"))?;
    client::block_on(async {
        let mut signals = Signals::catch()?;
        let start = |id| Broker::start(id, &directory, &zookeeper, &args);
        let mut brokers = (1..=args.brokers).map(start).collect::<Result<Vec<_>>>()?;
        let served = tokio::select! {
            Err(error) = serve(&mut zookeeper, &mut brokers) => Err(error),
            _ = signals.next() => Ok(()),
        };
        // One at a time and before ZooKeeper, so that each can hand its partitions over.
        let _ = writeln!(io::stdout(), "Stopping; Ctrl-C again does not wait.");
        for broker in brokers.iter().rev() {
            // By its lock, since one that has ended may have been started again by hand.
            if let Some(pid) = lock::holder(&broker.home.join("data"))? {
                signals.guard(async { spawn_blocking(move || stop(pid)).await? }).await?;
            }
        }
        served.map(|()| ExitCode::SUCCESS)
    })
}

fn home(directory: &Path, id: u16) -> PathBuf {
    directory.join(format!("broker-{id}"))
}

/// Waits until all are ready, says how to connect, and then tells of each that ends.
async fn serve(zookeeper: &mut zookeeper::Server, brokers: &mut [Broker]) -> Result<()> {
    while brokers.iter_mut().map(Broker::is_ready).collect::<Result<Vec<_>>>()?.contains(&false) {
        sleep(TICK).await;
    }
    introduce(zookeeper, brokers)?;
    let mut has_zookeeper = true;
    loop {
        sleep(TICK).await;
        for broker in brokers.iter_mut().filter(|broker| !broker.has_ended) {
            if let Some(status) = broker.child.outcome()? {
                broker.has_ended = true;
                warn(&format!(
                    "broker {} has ended ({status}); to start it again, run: corelog serve -daemon {}",
                    broker.id,
                    broker.home.join("server.properties").display()
                ));
            }
        }
        if has_zookeeper && let Some(status) = zookeeper.child.outcome()? {
            has_zookeeper = false;
            warn(&format!(
                "ZooKeeper has ended ({status}); the leaders go on serving, but nothing can change \
                 until this command is run anew"
            ));
        }
    }
}

fn introduce(zookeeper: &zookeeper::Server, brokers: &[Broker]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let mut row = |name: &str, address: &str, child: &Child| {
        writeln!(
            out,
            "{name:<10} {address:<16} process {:<8} log {}",
            child.id(),
            child.log.display()
        )
    };
    row("ZooKeeper", &zookeeper.address().to_string(), &zookeeper.child)?;
    for broker in brokers {
        row(&format!("Broker {}", broker.id), &broker.address, &broker.child)?;
    }
    let servers: Vec<_> = brokers.iter().map(|broker| broker.address.as_str()).collect();
    writeln!(out, "\nThe cluster is ready, and Ctrl-C stops it. To connect:")?;
    writeln!(out, "  corelog cluster status --bootstrap-server {}", servers.join(","))
}

impl Broker {
    fn start(
        id: u16,
        directory: &Path,
        zookeeper: &zookeeper::Server,
        args: &Args,
    ) -> Result<Self> {
        let (home, address) = (home(directory, id), format!("127.0.0.1:{}", args.port + (id - 1)));
        let mut settings = vec![
            ("broker.id", id.to_string()),
            ("listeners", format!("PLAINTEXT://{address}")),
            ("log.dirs", home.join("data").display().to_string()),
            ("zookeeper.connect", zookeeper.address().to_string()),
        ];
        for (name, value) in &args.overrides {
            ensure!(
                settings[..4].iter().all(|it| it.0 != name),
                "{name} cannot be overridden here"
            );
            settings.push((name, value.clone()));
        }
        let file = home.join("server.properties");
        let written = fs::create_dir_all(&home).and_then(|()| write_properties(&file, &settings));
        written.with_context(|| format!("cannot write {}", file.display()))?;
        let binary = env::current_exe().context("cannot find the path of this binary")?;
        let words = [binary.as_os_str(), "serve".as_ref(), file.as_os_str()];
        let child = Child::spawn(&words, &home.join("corelog.log"))?;
        Ok(Self { id, address, home, child, has_ended: false })
    }

    fn is_ready(&mut self) -> Result<bool> {
        if let Some(status) = self.child.outcome()? {
            bail!("broker {} did not start ({status}); {}", self.id, self.child.last_words());
        }
        Ok(self.child.logged()?.contains("ready on "))
    }
}
