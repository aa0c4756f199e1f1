//! Clients write, read and commit at random, while brokers, disks, the network and ZooKeeper fail.

mod clients;
mod faults;
mod plan;
mod topics;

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
use plan::{Fault, Plan};
use topics::Design;

const RUSH: Duration = Duration::from_millis(20);

#[test]
fn random_faults_break_no_promise_of_a_cluster() {
    for_each_seed(0..40, run);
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
    assert!((0..40).any(|seed| catch_unwind(|| simulate(seed, test)).is_err()));
}

fn run(seed: u64) -> u32 {
    simulate(seed, async move |world| {
        let start = world.now();
        Stage::new(world.clone()).await.play().await;
        world.tally("simulated seconds", (world.now() - start).as_secs_f64().round() as u64);
        world.tally("repairs: segments", log::count_lines_with(&["repaired from"]) as u64);
        // tests/simulate reads this.
        println!("seed {seed} passed: {}", serde_json::json!(world.tallies()));
    })
}

struct Stage {
    world: Rc<World>,
    cluster: Rc<Cluster>,
    plan: Plan,
    /// The partitions of the topics that stay.
    lasting: RefCell<Vec<Rc<Ledger>>>,
    /// Those of a topic that is deleted and created again and again.
    fleeting: RefCell<Vec<Rc<Ledger>>>,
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
        let plan = Plan::draw(&world);
        let timeout_ms = plan.session_timeout_ms;
        let mut settings = vec![
            format!("broker.session.timeout.ms={timeout_ms}"),
            format!("replica.lag.time.max.ms={}", world.pick(&[300, timeout_ms, 2 * timeout_ms])),
            format!("leader.imbalance.check.interval.seconds={}", world.pick(&[1, 5])),
            format!("controlled.shutdown.enable={}", !world.one_in(4)),
            format!("offsets.topic.segment.bytes={}", world.scale(1 << 10..=100 << 10)),
            format!("log.retention.check.interval.ms={}", world.scale(200..=2000)),
            "log.retention.ms=-1".into(),
        ];
        if plan.victim.is_some() {
            settings.push("min.insync.replicas=2".into());
            settings
                .push(format!("log.scrub.bytes.per.second={}", world.scale(32 << 20..=256 << 20)));
        }
        world.note(format_args!("{plan:?} {settings:?}"));
        let settings = Vec::from_iter(settings.iter().map(String::as_str));
        let cluster = Cluster::new(&world, plan.brokers, &settings);
        for broker in &cluster.brokers {
            broker.set_directories(&[DATA, MORE_DATA][..world.pick(&[1, 1, 1, 2])]);
            faults::draw_machine(broker);
            if plan.kinds.contains(&Fault::ClockJump) {
                faults::draw_clock(broker);
            }
        }
        cluster.start_all().await;
        cluster.until_whole().await;
        let stage = Rc::new(Self {
            lasting: RefCell::default(),
            fleeting: RefCell::default(),
            think_time: Duration::from_millis(world.scale(300..=3000) as u64),
            largest_batch_bytes: world.pick(&[300, 300, 300, 5 << 10, 5 << 10, 60 << 10]),
            rush_until: Cell::new(world.now()),
            rush_begins: Notify::new(),
            over: Cell::new(false),
            plan,
            cluster,
            world,
        });
        stage.create_topics().await;
        stage
    }

    async fn create_topics(&self) {
        let mut caller = self.caller();
        for name in &["first", "second", "third"][..self.world.pick(&[1, 1, 2, 3])] {
            let Design { shape, settings } = self.draw_design();
            let create = async |it: &mut Caller| it.create_topic(name, shape, &settings).await;
            self.adopt(&caller.insist("a creation", create).await.unwrap());
        }
        // Made while brokers are away, the offsets topic could be on the victim alone.
        if self.plan.victim.is_some() {
            let find = async |it: &mut Caller| it.coordinator("a").await;
            caller.insist("finding a coordinator", find).await.unwrap();
            self.cluster.until_whole().await;
        }
    }

    fn caller(&self) -> Caller {
        let mut caller = Caller::new(&self.cluster);
        caller.patience = Duration::from_millis(self.plan.session_timeout_ms as u64)
            * self.world.scale(2..=6) as u32;
        caller
    }

    fn ledgers(&self) -> Vec<Rc<Ledger>> {
        self.lasting.borrow().iter().chain(&*self.fleeting.borrow()).cloned().collect()
    }

    async fn play(self: Rc<Self>) {
        let clients = clients::cast(&self);
        self.world.spawn_in(self.world.new_process(), self.clone().rush_after_commits());
        let mut faults = Faults::new(&self.cluster, &self.plan);
        for _ in 0..self.plan.faults {
            faults.next(self.rush()).await;
        }
        faults.end().await;
        self.cluster.until_whole().await;
        self.over.set(true);
        self.rush_begins.notify_waiters();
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
        let suspect = cluster.referee.suspect.get();
        if suspect.is_some() {
            segments::until_equal(cluster).await;
        }
        cluster.until_whole().await;
        // A write that its client gave up on may still be on its way to a slow follower.
        let is_all_committed = || {
            let brokers = cluster.brokers.iter().filter_map(|broker| broker.shards());
            let mut replicas =
                brokers.flat_map(|all| Vec::from_iter(all.iter().flat_map(|it| it.replicas())));
            replicas.all(|it| it.leads_in.is_none() || it.watermark == it.end)
        };
        cluster.until("all is committed", is_all_committed).await;
        cluster.stop_all().await;
        segments::assert_equal(cluster);
        for ledger in &ledgers {
            let holder =
                cluster.state(ledger.id).replicas.into_iter().find(|&id| Some(id) != suspect);
            let log = segments::log(cluster, holder.expect("a second replica"), ledger.id);
            ledger.audit_bytes(cluster.referee.highest_start(ledger.id), &log);
        }
        assert!(!log::has_line_with(&["unclean election"]), "a broker has raised a false alarm");
        for id in cluster.ids().into_iter().filter(|&id| Some(id) != suspect) {
            let broker = cluster.broker(id);
            let strays = broker.disk.walk("/").into_iter().find(|it| it.ends_with("set-aside"));
            assert_eq!(strays, None, "{} has set data aside", broker.host);
        }
    }
}
