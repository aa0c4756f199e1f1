//! One broker's machine, on which a test starts, stops and crashes corelog.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::io;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use corelog::api;
use corelog::config::BrokerConfig;
use corelog::ids::{LeaderEpoch, ShardId};
use corelog::metadata::Endpoint;
use corelog::metadata::zookeeper::ZooKeeper;
use corelog::node::lifecycle;
use corelog::runtime::Runtime;
use corelog::shard::{Limits, Seat, Shard};
use futures_lite::FutureExt;
use tokio::sync::{Notify, mpsc};

use crate::client::Client;
use crate::machine::zookeeper::Ensemble;
use crate::machine::{Disk, Machine, Process, Socket, Step, World};

const LISTENER: &str = "PLAINTEXT";
pub const HOST: &str = "simulated";
pub const PORT: u16 = 9092;
/// The first data directory.
pub const DATA: &str = "/data";
pub const MORE_DATA: &str = "/more";

pub struct Broker {
    pub world: Rc<World>,
    pub host: String,
    pub disk: Rc<Disk>,
    zookeeper: Rc<Ensemble>,
    /// For the next start.
    pub config: RefCell<BrokerConfig>,
    pub limits: RefCell<Limits>,
    skew_ms: Cell<i64>,
    running: RefCell<Option<Running>>,
    started: Notify,
}

struct Running {
    shards: Rc<[Rc<Shard<Machine>>]>,
    stage: Rc<Cell<Stage>>,
    troubles: Rc<Troubles>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Down,
    Recovering,
    /// It serves connections, but the controller has not taken it in yet.
    Joining,
    Ready,
    Stopping,
}

/// What has been done to one run of the broker, and so which errors its clients must accept.
#[derive(Default)]
pub struct Troubles {
    pub writes_fail: Cell<bool>,
    pub stopping: Cell<bool>,
    pub ended: Cell<bool>,
}

impl Broker {
    /// Has two shards, one data directory and the limits of 64 MiB of memory.
    pub fn new(world: &Rc<World>) -> Rc<Self> {
        static DEFAULTS: LazyLock<BrokerConfig> =
            LazyLock::new(|| BrokerConfig::load(None, &[]).unwrap().0);
        Self::on(HOST, world, &Ensemble::new(world), DEFAULTS.clone())
    }

    /// The same on any host. It uses `zookeeper` only while its configuration has a cluster.
    pub fn on(
        host: &str,
        world: &Rc<World>,
        zookeeper: &Rc<Ensemble>,
        mut config: BrokerConfig,
    ) -> Rc<Self> {
        config.cpus = vec![0, 1];
        config.log_dirs = vec![DATA.into()];
        config.memory_limit_bytes = 64 << 20;
        Rc::new(Self {
            world: world.clone(),
            host: host.into(),
            disk: Rc::default(),
            zookeeper: zookeeper.clone(),
            limits: RefCell::new(Limits::new(&config, 1024)),
            config: RefCell::new(config),
            skew_ms: Cell::new(0),
            running: RefCell::default(),
            started: Notify::new(),
        })
    }

    pub fn set_shards(&self, count: usize) {
        self.config.borrow_mut().cpus = (0..count).collect();
    }

    pub fn set_directories(&self, roots: &[&str]) {
        self.config.borrow_mut().log_dirs = roots.iter().map(PathBuf::from).collect();
    }

    /// Picks limits so small that a little traffic meets all of them.
    pub fn draw_limits(&self) {
        let (world, limits) = (&self.world, &mut *self.limits.borrow_mut());
        limits.request_bytes = world.scale(32 << 10..=4 << 20);
        limits.reply_bytes = world.scale(1 << 10..=4 << 20);
        limits.window_bytes = world.scale(4 << 10..=4 << 20);
        let store = &mut limits.store;
        store.bypass_bytes = world.scale(512..=128 << 10);
        store.journal_bytes = world.scale(16 << 10..=512 << 10);
        store.unwritten_bytes = world.scale(4 << 10..=4 << 20);
        store.cache_bytes = world.scale(4 << 10..=8 << 20);
        store.compaction_bytes = world.scale(200..=20 << 10);
        store.compaction_interval = Duration::from_millis(world.scale(100..=2000) as u64);
        store.logs_to_flush_together = world.scale(1..=8);
        store.open_files = NonZeroUsize::new(world.scale(1..=32)).unwrap();
    }

    /// Waits until the broker is ready. A caller that gives up on this must kill the broker.
    pub async fn start(&self) -> io::Result<()> {
        self.world.expect("a start", self.launch()).await.inspect_err(|_| self.kill())?;
        self.started.notify_waiters();
        Ok(())
    }

    /// Starts a process. The future, which can be dropped, ends once that is ready or has failed.
    /// One that has failed is to be killed.
    pub fn launch(&self) -> impl Future<Output = io::Result<()>> + use<> {
        let config = Arc::new(self.config.borrow().clone());
        self.note(format_args!("start with {} shards", config.cpus.len()));
        config.log_dirs.iter().for_each(|root| self.disk.make_directories(root));
        let (world, process) = (&self.world, self.world.new_process());
        let machine = Machine { world: world.clone(), disk: self.disk.clone(), process };
        let seats = Seat::all(&config, *self.limits.borrow()).into_iter();
        let shards: Rc<[_]> = seats.map(|seat| seat.occupy(machine.clone())).collect();
        let (first, stage) = (shards[0].clone(), Rc::new(Cell::new(Stage::Recovering)));
        let running = Running { shards, stage: stage.clone(), troubles: Rc::default() };
        assert!(self.running.replace(Some(running)).is_none(), "the broker is running already");

        let (queue, backlog) = mpsc::unbounded_channel();
        world.boot(&self.host, process);
        world.set_skew_ms(process, self.skew_ms.get());
        world.network.listen(&self.host, PORT, move |socket| _ = queue.send(socket));
        let zookeeper = self.zookeeper_client(process);
        let endpoint = Endpoint { listener: LISTENER.into(), host: self.host.clone(), port: PORT };
        world.spawn(process, async move {
            let started = lifecycle::start(&first, vec![endpoint], zookeeper).await;
            started.inspect_err(|error| machine.world.note(format_args!("no start: {error}")))?;
            stage.set(Stage::Joining);
            machine.spawn(accept_forever(first.clone(), backlog));
            let watched = first.clone();
            machine.spawn(async move { panic!("{}", watched.displaced().await) });
            lifecycle::ready(&first).await;
            stage.update(|stage| if stage == Stage::Joining { Stage::Ready } else { stage });
            Ok(())
        })
    }

    pub fn zookeeper_client(&self, process: Process) -> Option<Rc<dyn ZooKeeper>> {
        let timeout = self.config.borrow().cluster.as_ref()?.zookeeper_session_timeout;
        Some(self.zookeeper.client(&self.host, process, timeout))
    }

    /// A caller that gives up on this must kill the broker.
    pub async fn stop(&self) -> io::Result<()> {
        self.note("stop");
        let first = self.while_running(|running| {
            running.stage.set(Stage::Stopping);
            running.troubles.stopping.set(true);
            running.shards[0].clone()
        });
        let stop = self.world.spawn(self.process(), async move { lifecycle::stop(&first).await });
        let outcome = self.world.expect("a stop", stop).await;
        self.kill();
        outcome
    }

    /// Gives up on `work` once the disk has seen `count` steps of these kinds.
    pub async fn for_steps<T>(
        &self,
        kinds: &[Step],
        count: usize,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let interruption = async {
            self.disk.steps(kinds, count).await;
            None
        };
        interruption.or(async { Some(work.await) }).await
    }

    /// Ends the process. What it has not flushed stays visible, until a power cut takes it.
    pub fn kill(&self) {
        if let Some(running) = self.running.take() {
            self.note("the process ends");
            running.troubles.ended.set(true);
            self.world.network.close_all(&self.host);
            self.world.kill(running.shards[0].runtime.process);
            self.disk.repair();
        }
    }

    pub fn cut_power(&self) {
        self.kill();
        self.note("power cut");
        self.world.network.cut_power(&self.host);
        self.disk.cut_power(&self.world);
    }

    /// Empties the data directories of a broker that is down.
    pub fn wipe(&self) {
        assert_eq!(self.stage(), Stage::Down);
        self.note("the disk is wiped");
        self.config.borrow().log_dirs.iter().for_each(|root| self.disk.delete(root));
    }

    /// Sets the wall clock so far ahead of the true time, for this run and the later ones.
    pub fn set_clock(&self, skew_ms: i64) {
        self.note(format_args!("the clock is ahead by {skew_ms} ms"));
        self.skew_ms.set(skew_ms);
        if self.stage() != Stage::Down {
            self.world.set_skew_ms(self.process(), skew_ms);
        }
    }

    /// Holds the process still, as SIGSTOP does. Its connections stay open.
    pub fn freeze(&self) {
        self.note("frozen");
        self.world.freeze(self.process());
        self.zookeeper.set_cut_off(&self.host, true);
    }

    pub fn thaw(&self) {
        self.note("thawed");
        self.running.borrow().iter().for_each(|it| self.world.thaw(it.shards[0].runtime.process));
        self.zookeeper.set_cut_off(&self.host, false);
    }

    /// Fails the next `times` changes to paths that have `path_part`, until the process ends.
    pub fn fail_writes(&self, path_part: &str, times: usize) {
        self.note(format_args!("{times} writes to *{path_part}* fail"));
        self.troubles().writes_fail.set(true);
        self.disk.fail_writes(path_part, times);
    }

    pub fn leader_epoch(&self, topic: &str) -> LeaderEpoch {
        let image = self.while_running(|running| running.shards[0].image());
        image.topic(topic).expect("the topic exists").partitions[0].leader_epoch
    }

    pub fn troubles(&self) -> Rc<Troubles> {
        self.while_running(|running| running.troubles.clone())
    }

    pub fn stage(&self) -> Stage {
        self.running.borrow().as_ref().map_or(Stage::Down, |running| running.stage.get())
    }

    /// `None` unless the broker has recovered.
    pub fn shards(&self) -> Option<Rc<[Rc<Shard<Machine>>]>> {
        let has_recovered = !matches!(self.stage(), Stage::Down | Stage::Recovering);
        has_recovered.then(|| self.while_running(|running| running.shards.clone()))
    }

    /// Waits until [`Self::start`] has returned, and connects past the network to any shard.
    pub async fn connect(&self) -> Client {
        while self.stage() != Stage::Ready {
            self.started.notified().await;
        }
        let (near, far) = Socket::pair(&self.world);
        let first = self.while_running(|running| running.shards[0].clone());
        self.world.spawn_in(self.process(), async move { accept(&first, far).await });
        Client::new(self.world.clone(), near, self.troubles())
    }

    pub fn process(&self) -> Process {
        self.while_running(|running| running.shards[0].runtime.process)
    }

    fn while_running<T>(&self, look: impl FnOnce(&Running) -> T) -> T {
        look(self.running.borrow().as_ref().expect("the broker is running"))
    }

    fn note(&self, event: impl Display) {
        self.world.note(format_args!("{}: {event}", self.host));
    }
}

async fn accept_forever(first: Rc<Shard<Machine>>, mut backlog: mpsc::UnboundedReceiver<Socket>) {
    while let Some(socket) = backlog.recv().await {
        accept(&first, socket).await;
    }
}

async fn accept(first: &Rc<Shard<Machine>>, socket: Socket) {
    let to = ShardId(first.runtime.world.between(0..=first.shard_count() - 1));
    api::accept(first, to, socket, LISTENER.into()).await;
}
