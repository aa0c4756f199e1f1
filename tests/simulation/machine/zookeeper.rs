//! A ZooKeeper ensemble, as far as corelog uses one, with what can go wrong between it and a client.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::future::{pending, ready};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corelog::config::Settings;
use corelog::ids::BrokerId;
use corelog::metadata::ClusterImage;
use corelog::metadata::zookeeper::{Node, Registry, Rejected, Write, ZooKeeper};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::znodes::{SessionId, Znodes};
use super::{Process, World};

pub const ADDRESS: &str = "zookeeper:2181/apps/kafka";
const LONGEST_LATENCY: Duration = Duration::from_millis(3);
const LONGEST_DELAY: Duration = Duration::from_secs(5);

/// What becomes of a write whose client is told that the connection was lost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Lost,
    Made,
    /// It arrives up to five seconds later.
    Delayed,
}

pub struct Ensemble {
    world: Rc<World>,
    process: Process,
    /// Every state that there has been, and since when.
    history: RefCell<Vec<(Instant, Znodes)>>,
    sessions: RefCell<Vec<Session>>,
    is_down: Cell<bool>,
    cut_off: RefCell<BTreeSet<String>>,
    /// One write in this many fails; none if 0.
    pub write_failure_odds: Cell<usize>,
    /// A write that fails after this many others.
    doomed_write: Cell<Option<(usize, Fate)>>,
    /// How old a state a read may see, unless its client has synced or seen a newer one.
    pub lag: Cell<Duration>,
    /// Counts the calls of all clients.
    pub calls: Cell<usize>,
}

struct Session {
    host: String,
    timeout: Duration,
    has_died: bool,
    silent_since: Option<Instant>,
    has_expired: bool,
}

impl Ensemble {
    pub fn new(world: &Rc<World>) -> Rc<Self> {
        Rc::new(Self {
            world: world.clone(),
            process: world.new_process(),
            history: RefCell::new(vec![(world.now(), Znodes::default())]),
            sessions: RefCell::default(),
            is_down: Cell::new(false),
            cut_off: RefCell::default(),
            write_failure_odds: Cell::new(0),
            doomed_write: Cell::new(None),
            lag: Cell::default(),
            calls: Cell::new(0),
        })
    }

    /// A client whose session lasts until `session_timeout` after `process` has died.
    pub fn client(
        self: &Rc<Self>,
        host: &str,
        process: Process,
        session_timeout: Duration,
    ) -> Rc<dyn ZooKeeper> {
        let session = Rc::new(Cell::new(self.open_session(host, session_timeout)));
        let life = Life { ensemble: self.clone(), session: session.clone() };
        self.world.spawn_in(process, async move {
            let _life = life;
            pending().await
        });
        Rc::new(Client { ensemble: self.clone(), host: host.into(), session, seen: Cell::new(0) })
    }

    /// No session expires during an outage, and each has its whole timeout again afterwards.
    pub fn set_down(&self, is_down: bool) {
        self.world.note(format_args!("ZooKeeper is {}", if is_down { "down" } else { "up" }));
        self.expire_silent();
        if self.is_down.replace(is_down) {
            for session in &mut *self.sessions.borrow_mut() {
                session.silent_since = session.silent_since.map(|_| self.world.now());
            }
        }
    }

    pub fn set_cut_off(&self, host: &str, is_cut_off: bool) {
        self.world.note(format_args!("{host} is cut off from ZooKeeper: {is_cut_off}"));
        self.expire_silent();
        match is_cut_off {
            true => self.cut_off.borrow_mut().insert(host.into()),
            false => self.cut_off.borrow_mut().remove(host),
        };
        for session in self.sessions.borrow_mut().iter_mut().filter(|it| it.host == host) {
            if is_cut_off {
                session.silent_since.get_or_insert(self.world.now());
            } else if !session.has_died {
                session.silent_since = None;
            }
        }
    }

    /// Ends the host's sessions now. A living client then makes a new one.
    pub fn expire(&self, host: &str) {
        self.world.note(format_args!("the ZooKeeper sessions of {host} expire"));
        self.expire_where(|session| session.host == host);
    }

    pub fn fail_write(&self, after_others: usize, fate: Fate) {
        self.doomed_write.set(Some((after_others, fate)));
    }

    /// The nodes as they are now.
    pub fn znodes(&self) -> Znodes {
        self.expire_silent();
        self.newest()
    }

    /// Changes the nodes as an operator would.
    pub fn replace(&self, znodes: Znodes) {
        self.history.borrow_mut().push((self.world.now(), znodes));
    }

    /// The committed metadata, read at once and whatever the faults. `None` without a cluster.
    pub fn image(&self, settings: &Arc<Settings>) -> Option<ClusterImage> {
        let registry = Registry::new(Rc::new(Frozen(self.znodes())));
        futures_lite::future::block_on(async {
            let cluster = registry.charter().await.unwrap()?.id;
            let empty = ClusterImage::new(cluster, BrokerId::NOBODY, settings.clone());
            Some(registry.catch_up(&empty).await.unwrap().unwrap_or(empty))
        })
    }

    /// Rises with every change to the nodes.
    pub fn revision(&self) -> usize {
        self.history.borrow().len()
    }

    /// As [`Self::image`], but reads only what `image` lacks. `None` if it lacks nothing.
    pub fn image_after(&self, image: &ClusterImage) -> Option<ClusterImage> {
        let registry = Registry::new(Rc::new(Frozen(self.newest())));
        futures_lite::future::block_on(registry.catch_up(image)).unwrap()
    }

    fn newest(&self) -> Znodes {
        self.history.borrow().last().expect("there is a first state").1.clone()
    }

    fn open_session(&self, host: &str, timeout: Duration) -> SessionId {
        let silent_since = self.cut_off.borrow().contains(host).then(|| self.world.now());
        let mut sessions = self.sessions.borrow_mut();
        let host = host.into();
        sessions.push(Session { host, timeout, has_died: false, silent_since, has_expired: false });
        sessions.len() - 1
    }

    /// Runs before anything is looked at, which is as good as on time.
    fn expire_silent(&self) {
        let (now, is_up) = (self.world.now(), !self.is_down.get());
        self.expire_where(|it| is_up && it.silent_since.is_some_and(|at| at + it.timeout <= now));
    }

    fn expire_where(&self, is_over: impl Fn(&Session) -> bool) {
        for (id, session) in self.sessions.borrow_mut().iter_mut().enumerate() {
            if !session.has_expired && is_over(session) {
                session.has_expired = true;
                self.replace(self.newest().without_session(id));
            }
        }
    }

    fn next_fate(&self) -> Option<Fate> {
        match self.doomed_write.take() {
            Some((0, fate)) => return Some(fate),
            Some((others, fate)) => self.doomed_write.set(Some((others - 1, fate))),
            None => {}
        }
        let odds = self.write_failure_odds.get();
        let fails = odds > 0 && self.world.one_in(odds);
        fails.then(|| self.world.pick(&[Fate::Lost, Fate::Made, Fate::Delayed]))
    }

    fn apply(&self, session: SessionId, writes: &[Write]) -> io::Result<Result<(), Rejected>> {
        let znodes = self.znodes();
        if self.is_down.get() || self.sessions.borrow()[session].has_expired {
            return Err(out_of_reach());
        }
        Ok(znodes.after(session, writes).map(|znodes| self.replace(znodes)))
    }
}

/// Dropped when a client's process dies.
struct Life {
    ensemble: Rc<Ensemble>,
    session: Rc<Cell<SessionId>>,
}

impl Drop for Life {
    fn drop(&mut self) {
        let now = self.ensemble.world.now();
        let session = &mut self.ensemble.sessions.borrow_mut()[self.session.get()];
        session.has_died = true;
        session.silent_since.get_or_insert(now);
    }
}

struct Client {
    ensemble: Rc<Ensemble>,
    host: String,
    session: Rc<Cell<SessionId>>,
    /// The newest state of the history that it has seen.
    seen: Cell<usize>,
}

impl Client {
    /// A message's way in either direction.
    async fn travel(&self) -> io::Result<()> {
        let ensemble = &self.ensemble;
        ensemble.world.pause(LONGEST_LATENCY).await;
        if ensemble.is_down.get() || ensemble.cut_off.borrow().contains(&self.host) {
            return Err(out_of_reach());
        }
        ensemble.expire_silent();
        let Session { has_expired, timeout, .. } = ensemble.sessions.borrow()[self.session.get()];
        if has_expired {
            self.session.set(ensemble.open_session(&self.host, timeout));
            self.see_all();
            return Err(out_of_reach());
        }
        Ok(())
    }

    async fn call<T>(&self, serve: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        self.ensemble.calls.update(|calls| calls + 1);
        self.travel().await?;
        let outcome = serve.await;
        self.travel().await?;
        outcome
    }

    fn see_all(&self) {
        self.seen.set(self.ensemble.history.borrow().len() - 1);
    }

    /// What this client's server has.
    fn view(&self) -> Znodes {
        let Ensemble { world, history, lag, .. } = &*self.ensemble;
        let history = history.borrow();
        let arrived = history.partition_point(|(since, _)| *since + lag.get() <= world.now());
        let oldest = self.seen.get().max(arrived.saturating_sub(1));
        self.seen.set(world.between(oldest..=history.len() - 1));
        history[self.seen.get()].1.clone()
    }

    async fn write(&self, writes: Vec<Write>) -> io::Result<Result<(), Rejected>> {
        let (ensemble, session) = (self.ensemble.clone(), self.session.get());
        let world = &self.ensemble.world;
        let fate = ensemble.next_fate();
        fate.inspect(|fate| world.note(format_args!("a write of {} fails: {fate:?}", self.host)));
        let longest = match fate {
            Some(Fate::Lost) => return Err(out_of_reach()),
            Some(Fate::Delayed) => LONGEST_DELAY,
            _ => LONGEST_LATENCY,
        };
        // The ensemble goes on with it if the client dies.
        let outcome = world.spawn(ensemble.process, async move {
            ensemble.world.pause(longest).await;
            ensemble.apply(session, &writes)
        });
        if fate == Some(Fate::Delayed) {
            return Err(out_of_reach());
        }
        let outcome = outcome.await;
        if fate.is_some() {
            return Err(out_of_reach());
        }
        self.see_all();
        outcome
    }
}

impl ZooKeeper for Client {
    fn address(&self) -> &str {
        ADDRESS
    }

    fn get(&self, path: String) -> LocalBoxFuture<'_, io::Result<Option<Node>>> {
        self.call(async move { Ok(self.view().get(&path, Some(self.session.get()))) }).boxed_local()
    }

    fn children(&self, path: String) -> LocalBoxFuture<'_, io::Result<Vec<String>>> {
        let list = async move {
            let mut children = self.view().children(&path);
            self.ensemble.world.shuffle(&mut children);
            Ok(children)
        };
        self.call(list).boxed_local()
    }

    fn multi(&self, writes: Vec<Write>) -> LocalBoxFuture<'_, io::Result<Result<(), Rejected>>> {
        self.call(self.write(writes)).boxed_local()
    }

    fn sync(&self) -> LocalBoxFuture<'_, io::Result<()>> {
        let sync = async {
            self.see_all();
            Ok(())
        };
        self.call(sync).boxed_local()
    }
}

/// Answers from one state, without letting time pass.
struct Frozen(Znodes);

impl ZooKeeper for Frozen {
    fn address(&self) -> &str {
        ADDRESS
    }

    fn get(&self, path: String) -> LocalBoxFuture<'_, io::Result<Option<Node>>> {
        ready(Ok(self.0.get(&path, None))).boxed_local()
    }

    fn children(&self, path: String) -> LocalBoxFuture<'_, io::Result<Vec<String>>> {
        ready(Ok(self.0.children(&path))).boxed_local()
    }

    fn multi(&self, _: Vec<Write>) -> LocalBoxFuture<'_, io::Result<Result<(), Rejected>>> {
        unreachable!("reading the metadata writes nothing")
    }

    fn sync(&self) -> LocalBoxFuture<'_, io::Result<()>> {
        ready(Ok(())).boxed_local()
    }
}

fn out_of_reach() -> io::Error {
    let message = format!("ZooKeeper at {ADDRESS} cannot be reached");
    io::Error::new(io::ErrorKind::NotConnected, message)
}
