//! One broker's machine, on which a test starts, stops and crashes corelog.

use std::cell::{Cell, RefCell};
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
use corelog::node::lifecycle;
use corelog::runtime::Runtime;
use corelog::shard::{Limits, Seat, Shard};
use futures_lite::FutureExt;
use tokio::sync::Notify;

use crate::client::Client;
use crate::machine::{Disk, Machine, Socket, Step, World};

const LISTENER: &str = "PLAINTEXT";
pub const HOST: &str = "simulated";
pub const PORT: u16 = 9092;
/// The first data directory.
pub const DATA: &str = "/data";
pub const MORE_DATA: &str = "/more";

pub struct Broker {
    pub world: Rc<World>,
    pub disk: Rc<Disk>,
    /// For the next start.
    pub config: RefCell<BrokerConfig>,
    pub limits: RefCell<Limits>,
    running: RefCell<Option<Running>>,
    started: Notify,
}

struct Running {
    first: Rc<Shard<Machine>>,
    serving: bool,
    troubles: Rc<Troubles>,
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
        let mut config = DEFAULTS.clone();
        config.cpus = vec![0, 1];
        config.log_dirs = vec![DATA.into()];
        config.memory_limit_bytes = 64 << 20;
        Rc::new(Self {
            world: world.clone(),
            disk: Rc::default(),
            limits: RefCell::new(Limits::new(&config, 1024)),
            config: RefCell::new(config),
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
        let store = &mut limits.store;
        store.bypass_bytes = world.scale(512..=128 << 10);
        store.journal_bytes = world.scale(16 << 10..=512 << 10);
        store.unwritten_bytes = world.scale(4 << 10..=4 << 20);
        store.cache_bytes = world.scale(4 << 10..=8 << 20);
        store.compaction_bytes = world.scale(200..=20 << 10);
        store.compaction_interval = Duration::from_millis(world.scale(100..=2000) as u64);
        store.open_files = NonZeroUsize::new(world.scale(1..=32)).unwrap();
    }

    /// A caller that gives up on this must kill the broker.
    pub async fn start(&self) -> io::Result<()> {
        let config = Arc::new(self.config.borrow().clone());
        self.world.note(format_args!("start with {} shards", config.cpus.len()));
        config.log_dirs.iter().for_each(|root| self.disk.make_directories(root));
        let (world, disk) = (self.world.clone(), self.disk.clone());
        let machine = Machine { process: world.new_process(), world, disk };
        let seats = Seat::all(&config, *self.limits.borrow()).into_iter();
        let first = seats.map(|seat| seat.occupy(machine.clone())).reduce(|first, _| first);
        let first = first.expect("there is a shard");
        let running = Running { first: first.clone(), serving: false, troubles: Rc::default() };
        assert!(self.running.replace(Some(running)).is_none(), "the broker is running already");

        let endpoint = Endpoint { listener: LISTENER.into(), host: HOST.into(), port: PORT };
        let start = async move { lifecycle::start(&first, vec![endpoint], None).await };
        let outcome = self.world.expect("a start", self.world.spawn(machine.process, start)).await;
        outcome.inspect_err(|_| self.kill())?;
        self.running.borrow_mut().as_mut().unwrap().serving = true;
        self.started.notify_waiters();
        Ok(())
    }

    /// A caller that gives up on this must kill the broker.
    pub async fn stop(&self) -> io::Result<()> {
        self.world.note("stop");
        let first = {
            let mut running = self.running.borrow_mut();
            let running = running.as_mut().expect("the broker is running");
            running.serving = false;
            running.troubles.stopping.set(true);
            running.first.clone()
        };
        let process = first.runtime.process;
        let stop = self.world.spawn(process, async move { lifecycle::stop(&first).await });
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
            self.world.note("the process ends");
            running.troubles.ended.set(true);
            self.world.kill(running.first.runtime.process);
            self.disk.repair();
        }
    }

    pub fn cut_power(&self) {
        self.kill();
        self.world.note("power cut");
        self.disk.cut_power(&self.world);
    }

    /// Fails the next `times` changes to paths that have `path_part`, until the process ends.
    pub fn fail_writes(&self, path_part: &str, times: usize) {
        self.world.note(format_args!("{times} writes to *{path_part}* fail"));
        self.troubles().writes_fail.set(true);
        self.disk.fail_writes(path_part, times);
    }

    pub fn leader_epoch(&self, topic: &str) -> LeaderEpoch {
        let image = self.running.borrow().as_ref().expect("the broker is running").first.image();
        image.topic(topic).expect("the topic exists").partitions[0].leader_epoch
    }

    pub fn troubles(&self) -> Rc<Troubles> {
        self.running.borrow().as_ref().expect("the broker is running").troubles.clone()
    }

    /// Waits until the broker serves, and connects to any of its shards.
    pub async fn connect(&self) -> Client {
        loop {
            if let Some(running) = self.running.borrow().as_ref().filter(|it| it.serving) {
                let (near, far) = Socket::pair(&self.world);
                let first = running.first.clone();
                let to = ShardId(self.world.between(0..=first.shard_count() - 1));
                let accept = async move { api::accept(&first, to, far, LISTENER.into()).await };
                running.first.runtime.spawn(accept);
                return Client::new(self.world.clone(), near, running.troubles.clone());
            }
            self.started.notified().await;
        }
    }
}
