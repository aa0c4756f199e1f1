//! Clients write, read and commit at random, while brokers, the network and ZooKeeper fail.

mod clients;
mod faults;

use std::cell::{Cell, RefCell};
use std::panic::catch_unwind;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::Notify;

use crate::broker::{DATA, MORE_DATA};
use crate::cluster::{Caller, Cluster, Ledger, segments};
use crate::machine::{World, log, simulate};
use crate::scenarios::random::for_each_seed;
use faults::Faults;

const FAULTS_A_SEED: usize = 12;
const RUSH: Duration = Duration::from_millis(30);

#[test]
fn random_faults_break_no_promise_of_a_cluster() {
    for_each_seed(0..10, run);
}

#[test]
fn a_clusters_run_replays_exactly_from_its_seed() {
    assert_eq!(run(1), run(1));
}

#[test]
fn a_cluster_on_disks_that_ignore_flushes_is_caught() {
    let test = async |world| {
        let stage = Stage::new(world).await;
        stage.cluster.brokers.iter().for_each(|broker| broker.disk.ignores_flushes.set(true));
        stage.play().await;
    };
    assert!((0..3).any(|seed| catch_unwind(|| simulate(seed, test)).is_err()));
}

fn run(seed: u64) -> u32 {
    simulate(seed, async |world| Stage::new(world).await.play().await)
}

/// What a topic is created with.
struct Design {
    shape: (usize, i16),
    settings: Vec<(&'static str, String)>,
}

struct Stage {
    world: Rc<World>,
    cluster: Rc<Cluster>,
    /// The partitions of the topics that stay.
    lasting: Vec<Rc<Ledger>>,
    /// Those of a topic that is deleted and created again and again.
    fleeting: RefCell<Vec<Rc<Ledger>>>,
    /// A disk with the only copy of a partition cannot be wiped, so some runs have none.
    least_factor: usize,
    /// The longest wait between a client's rounds.
    think_time: Duration,
    largest_batch_bytes: usize,
    /// Until then the clients hardly wait between their rounds.
    rush_until: Cell<Instant>,
    rush_begins: Notify,
    over: Cell<bool>,
}

impl Stage {
    async fn new(world: Rc<World>) -> Rc<Self> {
        let settings = [
            format!("broker.session.timeout.ms={}", world.pick(&[500, 1000, 2500])),
            format!("replica.lag.time.max.ms={}", world.pick(&[300, 1000, 5000])),
            format!("leader.imbalance.check.interval.seconds={}", world.pick(&[1, 5])),
            format!("controlled.shutdown.enable={}", !world.one_in(4)),
            format!("offsets.topic.segment.bytes={}", world.scale(2 << 10..=100 << 10)),
            format!("log.retention.check.interval.ms={}", world.scale(200..=2000)),
        ];
        world.note(format_args!("{settings:?}"));
        let settings = settings.each_ref().map(String::as_str);
        let cluster = Cluster::new(&world, world.pick(&[2, 3, 3, 3, 4, 5]), &settings);
        for broker in &cluster.brokers {
            broker.set_directories(&[DATA, MORE_DATA][..world.pick(&[1, 1, 2])]);
            faults::draw_machine(broker);
        }
        cluster.start_all().await;
        cluster.until_whole().await;
        let mut stage = Self {
            lasting: Vec::new(),
            fleeting: RefCell::default(),
            least_factor: world.pick(&[1, 2, 2]),
            think_time: Duration::from_millis(world.scale(500..=4000) as u64),
            largest_batch_bytes: world.pick(&[300, 300, 5 << 10, 60 << 10]),
            rush_until: Cell::new(world.now()),
            rush_begins: Notify::new(),
            over: Cell::new(false),
            cluster,
            world,
        };
        let mut caller = stage.caller();
        for name in &["first", "second", "third"][..stage.world.between(1..=3)] {
            let Design { shape, settings } = stage.draw_design();
            let create = async |it: &mut Caller| it.create_topic(name, shape, &settings).await;
            let topic = caller.insist("a creation", create).await.unwrap();
            stage.lasting.extend(Ledger::all(&stage.cluster, &topic));
        }
        Rc::new(stage)
    }

    fn draw_design(&self) -> Design {
        let world = &self.world;
        let most = self.cluster.brokers.len().min(3);
        let factor = if world.one_in(2) { most } else { world.between(self.least_factor..=most) };
        let draw_ms = || world.scale(200..=20_000).to_string();
        let mut settings = vec![
            (
                "segment.bytes",
                world.scale(2 << 10..=200 << 10).max(2 * self.largest_batch_bytes).to_string(),
            ),
            ("index.interval.bytes", world.scale(1..=4 << 10).to_string()),
        ];
        match world.between(1..=3) {
            1 => settings.extend([
                ("cleanup.policy", "compact".into()),
                ("segment.ms", draw_ms()),
                ("delete.retention.ms", draw_ms()),
                ("min.cleanable.dirty.ratio", "0".into()),
            ]),
            2 => settings.extend([("segment.ms", draw_ms()), ("retention.ms", draw_ms())]),
            _ => {}
        }
        if world.one_in(3) {
            settings.push(("min.insync.replicas", world.between(1..=factor).to_string()));
        }
        world.note(format_args!("a topic of factor {factor}: {settings:?}"));
        Design { shape: (world.between(1..=2), factor as i16), settings }
    }

    fn caller(&self) -> Caller {
        let mut caller = Caller::new(&self.cluster);
        caller.patience = Duration::from_millis(self.world.scale(1000..=8000) as u64);
        caller
    }

    fn ledgers(&self) -> Vec<Rc<Ledger>> {
        self.lasting.iter().chain(&*self.fleeting.borrow()).cloned().collect()
    }

    async fn play(self: Rc<Self>) {
        let clients = clients::cast(&self);
        self.world.spawn_in(self.world.new_process(), self.clone().rush_after_commits());
        let mut faults = Faults::new(&self.cluster);
        for _ in 0..FAULTS_A_SEED {
            faults.next(self.rush()).await;
        }
        faults.end().await;
        self.cluster.until_whole().await;
        self.over.set(true);
        join_all(clients).await;
        self.audit().await;
    }

    /// Makes the clients busy, and returns while they are. Most faults of the code show only then.
    async fn rush(&self) {
        self.rush_until.set(self.world.now() + RUSH);
        self.rush_begins.notify_waiters();
        self.world.sleep(RUSH / 2).await;
    }

    async fn rush_after_commits(self: Rc<Self>) {
        while !self.over.get() {
            let version = self.cluster.image().version;
            self.world.sleep(RUSH).await;
            if self.cluster.image().version != version && self.world.one_in(3) {
                self.rush().await;
            }
        }
    }

    async fn audit(&self) {
        let (cluster, mut caller) = (&self.cluster, Caller::new(&self.cluster));
        let ledgers: Vec<_> = self.ledgers().into_iter().filter(|it| it.exists()).collect();
        for ledger in &ledgers {
            ledger.audit(&mut caller).await;
        }
        cluster.until_whole().await;
        cluster.stop_all().await;
        segments::assert_equal(cluster);
        for ledger in &ledgers {
            let log = segments::log(cluster, cluster.state(ledger.id).replicas[0], ledger.id);
            ledger.audit_bytes(cluster.referee.highest_start(ledger.id), &log);
        }
        assert!(!log::has_line_with(&["unclean election"]), "a broker has raised a false alarm");
        for broker in &cluster.brokers {
            let strays = broker.disk.walk("/").into_iter().find(|it| it.ends_with("set-aside"));
            assert_eq!(strays, None, "{} has set data aside", broker.host);
        }
    }
}
