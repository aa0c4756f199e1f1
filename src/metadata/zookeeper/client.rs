//! The real ZooKeeper, reached from a thread of its own.
//!
//! `zookeeper-client` reconnects with pauses that double, and repeats reads for as long as that
//! takes. So it is used for one connection at a time, on a tokio runtime that ends with it.

use std::time::{Duration, Instant};
use std::{io, thread};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, LocalBoxFuture};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{sleep, timeout, timeout_at};
use zookeeper_client::{
    Acls, Client, CreateMode, Error, MultiWriteError, SessionInfo, SessionState,
};

use super::service::{Node, Rejected, Write, ZooKeeper, split_address};
use crate::config::ClusterConfig;

const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// The silence after which another server is tried.
const SERVER_TIMEOUT: Duration = Duration::from_millis(2400);
/// A server that is starting may accept a connection and never answer.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(500);
const ROUND_PAUSE: Duration = Duration::from_millis(100);

/// Dropping one fails it.
type Call = Box<dyn FnOnce(Client) -> BoxFuture<'static, ()> + Send>;

/// Connects in the background, and stays connected until the result is dropped. The threads that
/// this starts inherit the caller's affinity.
pub fn connect(config: &ClusterConfig) -> io::Result<impl ZooKeeper + Send + use<>> {
    connect_to(&config.zookeeper, config.zookeeper_session_timeout)
}

/// As [`connect`], for a command, which has no broker's configuration.
pub fn connect_to(
    address: &str,
    session_timeout: Duration,
) -> io::Result<impl ZooKeeper + Send + use<>> {
    let (sender, calls) = mpsc::unbounded_channel();
    let servers = split_address(address).0.split(',').map(str::to_owned).collect();
    let dialer = Dialer { servers, session_timeout, session: None };
    thread::Builder::new().name("zookeeper".into()).spawn(move || run(dialer, calls))?;
    Ok(Handle { address: address.to_owned(), calls: sender })
}

struct Handle {
    address: String,
    calls: mpsc::UnboundedSender<Call>,
}

impl Handle {
    fn call<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send>(
        &self,
        work: impl FnOnce(Client) -> F + Send + 'static,
    ) -> LocalBoxFuture<'_, io::Result<T>> {
        let (reply, outcome) = oneshot::channel();
        let deadline = Instant::now() + CALL_TIMEOUT;
        _ = self.calls.send(Box::new(move |client| {
            async move { _ = reply.send(timeout_at(deadline.into(), work(client)).await) }.boxed()
        }));
        let explained = outcome.map(|outcome| {
            let (kind, problem) = match outcome {
                Ok(Ok(Ok(value))) => return Ok(value),
                Ok(Ok(Err(error))) if !is_about_connection(&error) => {
                    (io::ErrorKind::Other, format!("refuses a request: {error}"))
                }
                Ok(Err(_)) => (io::ErrorKind::TimedOut, "does not answer".to_owned()),
                _ => (io::ErrorKind::NotConnected, "cannot be reached".to_owned()),
            };
            Err(io::Error::new(kind, format!("ZooKeeper at {} {problem}", self.address)))
        });
        explained.boxed_local()
    }
}

impl ZooKeeper for Handle {
    fn address(&self) -> &str {
        &self.address
    }

    fn get(&self, path: String) -> LocalBoxFuture<'_, io::Result<Option<Node>>> {
        self.call(async move |client| match client.get_data(&path).await {
            Ok((data, stat)) => {
                let is_ours = stat.ephemeral_owner == client.session_id().0;
                Ok(Some(Node { data, version: stat.version, is_ours }))
            }
            Err(Error::NoNode) => Ok(None),
            Err(error) => Err(error),
        })
    }

    fn children(&self, path: String) -> LocalBoxFuture<'_, io::Result<Vec<String>>> {
        self.call(async move |client| match client.list_children(&path).await {
            Err(Error::NoNode) => Ok(Vec::new()),
            outcome => outcome,
        })
    }

    fn multi(&self, writes: Vec<Write>) -> LocalBoxFuture<'_, io::Result<Result<(), Rejected>>> {
        self.call(|client| multi(client, writes))
    }

    fn sync(&self) -> LocalBoxFuture<'_, io::Result<()>> {
        self.call(async |client| client.sync("/").await)
    }
}

async fn multi(client: Client, writes: Vec<Write>) -> Result<Result<(), Rejected>, Error> {
    let mut multi = client.new_multi_writer();
    for write in writes {
        match write {
            Write::Check { path, version } => multi.add_check_version(&path, version)?,
            Write::Create { path, data, is_ephemeral } => {
                let mode =
                    if is_ephemeral { CreateMode::Ephemeral } else { CreateMode::Persistent };
                multi.add_create(&path, &data, &mode.with_acls(Acls::anyone_all()))?;
            }
            Write::Set { path, data, version } => multi.add_set_data(&path, &data, version)?,
            Write::Delete { path } => multi.add_delete(&path, None)?,
        }
    }
    match multi.commit().await {
        Ok(_) => Ok(Ok(())),
        Err(MultiWriteError::OperationFailed {
            index,
            source: Error::NoNode | Error::NodeExists | Error::BadVersion,
        }) => Ok(Err(Rejected(index))),
        Err(error) => Err(error.into()),
    }
}

fn is_about_connection(error: &Error) -> bool {
    use Error::*;
    // The library reports a socket's errors as custom ones.
    matches!(
        error,
        ConnectionLoss
            | SessionExpired
            | SessionMoved
            | ClientClosed
            | Timeout
            | Throttled
            | Custom(_)
    )
}

fn run(mut dialer: Dialer, mut calls: mpsc::UnboundedReceiver<Call>) {
    while !calls.is_closed() {
        match tokio::runtime::Builder::new_current_thread().enable_time().build() {
            Ok(runtime) => runtime.block_on(async {
                if let Some(client) = establish(&mut dialer, &mut calls).await {
                    // A server that hangs up at once must not make this spin.
                    let earliest_retry = sleep(ROUND_PAUSE);
                    serve(client, &mut calls).await;
                    earliest_retry.await;
                }
            }),
            Err(error) => return tracing::error!("cannot start the ZooKeeper client: {error}"),
        }
    }
}

/// Calls wait for the connection only until it is plain that it will take a while. `None` if no
/// more will come.
async fn establish(
    dialer: &mut Dialer,
    calls: &mut mpsc::UnboundedReceiver<Call>,
) -> Option<Client> {
    let all_refuse = Notify::new();
    let fail_calls = async {
        _ = timeout(CALL_TIMEOUT, all_refuse.notified()).await;
        while calls.recv().await.is_some() {}
    };
    tokio::select! {
        client = dialer.dial(&all_refuse) => Some(client),
        () = fail_calls => None,
    }
}

/// Returns when the connection is lost, or no more calls will come.
async fn serve(client: Client, calls: &mut mpsc::UnboundedReceiver<Call>) {
    let mut state = client.state_watcher();
    // This server may be behind the last one. Reads that follow a sync wait for it.
    drop(client.sync("/"));
    while state.state() == SessionState::SyncConnected {
        tokio::select! {
            _ = state.changed() => {}
            call = calls.recv() => match call {
                Some(call) => _ = tokio::spawn(call(client.clone())),
                None => {
                    // That closes the session, so its ephemeral nodes go at once.
                    drop(client);
                    _ = timeout(CALL_TIMEOUT, state.changed()).await;
                    return;
                }
            },
        }
    }
}

struct Dialer {
    servers: Vec<String>,
    session_timeout: Duration,
    /// The one to resume.
    session: Option<SessionInfo>,
}

impl Dialer {
    /// Tries the servers in turn until one answers.
    async fn dial(&mut self, all_refuse: &Notify) -> Client {
        let began = Instant::now();
        fastrand::shuffle(&mut self.servers);
        let patiences = [HANDSHAKE_TIMEOUT, HANDSHAKE_TIMEOUT, HANDSHAKE_TIMEOUT, CALL_TIMEOUT];
        for patience in patiences.into_iter().cycle() {
            let mut refusals = 0;
            for server in self.servers.clone() {
                match timeout(patience, self.open(&server)).await {
                    Ok(Ok(client)) => return client,
                    Ok(Err(_)) => refusals += 1,
                    Err(_) => {}
                }
            }
            if refusals == self.servers.len() {
                all_refuse.notify_one();
            }
            // A server that has lost its data hangs up on an old session, without calling it expired.
            self.session.take_if(|_| began.elapsed() > self.session_timeout);
            sleep(ROUND_PAUSE).await;
        }
        unreachable!("a cycle has no end")
    }

    async fn open(&mut self, server: &str) -> Result<Client, Error> {
        let connector = Client::connector()
            .with_session_timeout(self.session_timeout)
            .with_connection_timeout(SERVER_TIMEOUT)
            .with_fail_eagerly();
        if let Some(session) = self.session.clone() {
            match connector.clone().with_session(session).connect(server).await {
                Err(Error::SessionExpired) => self.session = None,
                outcome => return outcome,
            }
        }
        let client = connector.connect(server).await?;
        self.session = Some(client.session().clone());
        Ok(client)
    }
}
