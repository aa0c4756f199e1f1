//! Runs a broker in this process: takes its directories and ports, starts a shard on each CPU, and
//! stops them at SIGTERM or Ctrl-C.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use futures_lite::FutureExt;
use futures_util::future::join_all;
use rustix::process::{Resource, Rlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use socket2::{Domain, Socket, Type};
use tokio::sync::{Semaphore, oneshot};

use super::accepting::accept_forever;
use super::{lifecycle, lock, panics};
use crate::config::{BrokerConfig, Listener};
use crate::metadata::Endpoint;
use crate::metadata::zookeeper::{self, ZooKeeper};
use crate::runtime::linux::{self, Acceptor, Durability, Linux};
use crate::shard::{Limits, Seat, Shard};
use crate::storage::is_out_of_space;

/// The kernel releases a killed broker's lock and ports a moment after it has gone.
const RELEASE_WAIT: Duration = Duration::from_secs(1);
const LISTEN_BACKLOG: i32 = 4096;

enum Event {
    Ready(String),
    Signal,
    Ended(io::Result<()>),
}

/// Serves until a signal comes. `on_ready` gets a line that says where.
pub fn run(config: BrokerConfig, on_ready: impl Fn(&str)) -> anyhow::Result<()> {
    panics::end_the_process();
    let (events, received) = mpsc::channel();
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    let signalled = events.clone();
    thread::Builder::new().name("signals".into()).spawn(move || {
        signals.forever().for_each(|_| _ = signalled.send(Event::Signal));
    })?;

    let locks = config.log_dirs.iter().map(|root| take_directory(root));
    // Held until the process ends, since its shards do not end before that.
    std::mem::forget(locks.collect::<anyhow::Result<Vec<_>>>()?);
    check_apart(&config.log_dirs)?;
    let listeners = config.listeners.iter().map(bind).collect::<anyhow::Result<Vec<_>>>()?;

    // Its threads would otherwise be pinned to a shard's core.
    let zookeeper = config.cluster.as_ref().map(zookeeper::connect).transpose()?;

    if let Err(error) = linux::keep_resident_size_within(config.memory_limit_bytes) {
        tracing::warn!(
            "cannot watch /proc/self/statm: {error}; freed memory may exceed memory.limit.bytes"
        );
    }

    let config = Arc::new(config);
    let limits = Limits::new(&config, raise_descriptor_limit());
    let mut seats = Seat::<Linux>::all(&config, limits).into_iter().zip(&config.cpus).enumerate();
    let (_, (first_seat, &first_cpu)) = seats.next().expect("there is a CPU");
    for (id, (seat, &cpu)) in seats {
        linux::launch(&format!("shard-{id}"), cpu, async |runtime| _ = seat.occupy(runtime))?;
    }
    let (stop, stop_asked) = oneshot::channel();
    linux::launch("shard-0", first_cpu, async move |runtime| {
        let zookeeper = zookeeper.map(|client| Rc::new(client) as Rc<dyn ZooKeeper>);
        let outcome =
            serve(&first_seat.occupy(runtime), listeners, zookeeper, &events, stop_asked).await;
        let _ = events.send(Event::Ended(outcome));
    })?;

    let mut stop = Some(stop);
    loop {
        match received.recv()? {
            Event::Ready(line) => on_ready(&line),
            Event::Signal => {
                let stop = stop.take().context("stopped at once; the next start will recover")?;
                tracing::info!("stopping");
                let _ = stop.send(());
            }
            Event::Ended(outcome) => return Ok(outcome.inspect(|()| tracing::info!("stopped"))?),
        }
    }
}

async fn serve(
    first: &Rc<Shard<Linux>>,
    listeners: Vec<(TcpListener, Endpoint)>,
    zookeeper: Option<Rc<dyn ZooKeeper>>,
    events: &mpsc::Sender<Event>,
    stop_asked: oneshot::Receiver<()>,
) -> io::Result<()> {
    let endpoints = listeners.iter().map(|(_, endpoint)| endpoint.clone()).collect();
    lifecycle::start(first, endpoints, zookeeper).await?;
    let permits = Arc::new(Semaphore::new(first.limits.connections.min(Semaphore::MAX_PERMITS)));
    let mut addresses = Vec::new();
    let mut accepting = Vec::new();
    for (socket, endpoint) in listeners {
        addresses.push(socket.local_addr()?.to_string());
        accepting.push(accept_forever(
            first,
            Acceptor::new(socket, permits.clone())?,
            endpoint.listener.into(),
        ));
    }
    let serve_until_displaced = async {
        lifecycle::ready(first).await;
        let _ = events.send(Event::Ready(ready_line(first, &addresses)));
        Err(io::Error::other(first.displaced().await))
    };
    let run = async {
        async { stop_asked.await.or(Ok(())) }.or(serve_until_displaced).await?;
        lifecycle::stop(first).await
    };
    // Other brokers must reach this one while it joins, and while it hands its partitions over.
    run.or(async {
        join_all(accepting).await;
        Ok(())
    })
    .await
}

fn ready_line(first: &Shard<Linux>, addresses: &[String]) -> String {
    let roots: Vec<_> = first.config.log_dirs.iter().map(|root| root.to_string_lossy()).collect();
    format!(
        "broker {} is ready on {} (shards: {}, partitions: {}, data: {})",
        first.broker_id(),
        addresses.join(", "),
        first.shard_count(),
        first.image().partition_count(),
        roots.join(", "),
    )
}

/// A lock does not keep out its own process. Two stores in one directory would overwrite each
/// other's journals, and one directory inside another could be taken for a partition.
fn check_apart(roots: &[PathBuf]) -> anyhow::Result<()> {
    let real = roots.iter().map(|root| Ok((fs::canonicalize(root)?, root.display())));
    let mut real = real.collect::<io::Result<Vec<_>>>()?;
    real.sort_by(|a, b| a.0.cmp(&b.0));
    if let Some([(_, outer), (_, inner)]) =
        real.array_windows().find(|[a, b]| b.0.starts_with(&a.0))
    {
        bail!("{inner} is the same as {outer}, or lies in it; give log.dirs separate directories");
    }
    Ok(())
}

pub(super) fn take_directory(root: &Path) -> anyhow::Result<File> {
    let shown = root.display();
    create_durably(root).with_context(|| format!("cannot create {shown}; check log.dirs"))?;
    let lock = match once_released(ErrorKind::WouldBlock, || lock::acquire(root)) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            let holder = lock::holder(root).ok().flatten();
            let holder =
                holder.map_or(String::new(), |pid| format!(" (process {})", pid.as_raw_pid()));
            bail!(
                "{shown} is in use by another broker{holder}; stop it, or set log.dirs to another"
            );
        }
        lock => lock.with_context(|| format!("cannot lock {shown}; check log.dirs"))?,
    };
    match linux::probe_direct_io(root) {
        Ok(Durability::Disk) => {}
        Ok(Durability::None) => tracing::warn!(
            "{shown} is on tmpfs, which lives in memory: nothing there is durable. Set log.dirs to \
             a directory on a disk"
        ),
        Err(error) if error.kind() == ErrorKind::InvalidInput => bail!(
            "the file system of {shown} refuses direct I/O (O_DIRECT); set log.dirs to a directory \
             on one that has it, such as ext4 or XFS"
        ),
        Err(error) if is_out_of_space(&error) => {
            bail!("cannot write to {shown}: {}", lifecycle::with_advice(error))
        }
        Err(error) => bail!("cannot write to {shown}: {error}; check log.dirs"),
    }
    Ok(lock)
}

/// Creates a directory and its parents so that a power cut does not take them away.
pub fn create_durably(directory: &Path) -> io::Result<()> {
    let directory = std::path::absolute(directory)?;
    let missing = directory.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    fs::create_dir_all(&directory)?;
    directory
        .ancestors()
        .skip(1)
        .take(missing)
        .try_for_each(|parent| File::open(parent)?.sync_all())
}

fn bind(listener: &Listener) -> anyhow::Result<(TcpListener, Endpoint)> {
    let Listener { name, host, port, .. } = listener;
    let listen = || {
        let addresses = match host.as_str() {
            "" => {
                vec![(Ipv6Addr::UNSPECIFIED, *port).into(), (Ipv4Addr::UNSPECIFIED, *port).into()]
            }
            host => {
                // Of a name's addresses, more clients try the IPv4 one.
                let mut addresses: Vec<_> = (host, *port).to_socket_addrs()?.collect();
                addresses.sort_by_key(std::net::SocketAddr::is_ipv6);
                addresses
            }
        };
        let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
        for address in addresses {
            outcome = listen_on(address);
            if !outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::AddrInUse) {
                break;
            }
        }
        outcome
    };
    let socket = once_released(ErrorKind::AddrInUse, listen).map_err(|error| {
        let advice = match error.kind() {
            ErrorKind::AddrInUse => "stop what is using that port, or set listeners to another",
            _ => "check listeners",
        };
        anyhow!("cannot listen on {host}:{port}: {error}; {advice}")
    })?;
    let port = listener.advertised_port.unwrap_or(socket.local_addr()?.port());
    Ok((socket, Endpoint { listener: name.clone(), host: listener.advertised_host.clone(), port }))
}

/// Without `SO_REUSEPORT`, so that a second broker on the port is an error.
fn listen_on(address: std::net::SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(LISTEN_BACKLOG)?;
    Ok(socket.into())
}

/// Repeats `attempt` for a moment while it fails with `busy`.
fn once_released<T>(busy: ErrorKind, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + RELEASE_WAIT;
    loop {
        match attempt() {
            Err(error) if error.kind() == busy && Instant::now() < deadline => {
                thread::sleep(RELEASE_WAIT / 100);
            }
            outcome => return outcome,
        }
    }
}

/// Returns how many files the process may have open.
fn raise_descriptor_limit() -> usize {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    rustix::process::getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}
