//! What goes wrong, and how it is put right. Faults overlap, since repairs come at random too.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use corelog::ids::BrokerId;
use corelog::metadata::{PartitionState, Standing};

use crate::broker::{Broker, Stage};
use crate::cluster::Cluster;
use crate::machine::{Step, World};

pub struct Faults {
    world: Rc<World>,
    cluster: Rc<Cluster>,
    frozen: BTreeSet<BrokerId>,
    /// The controller does not know yet that this one's disk is empty.
    wiped: Option<BrokerId>,
    /// Their starts have failed, and their processes are yet to end.
    failed: Rc<RefCell<Vec<BrokerId>>>,
}

pub fn draw_machine(broker: &Broker) {
    broker.set_shards(broker.world.between(1..=3));
    broker.draw_limits();
}

impl Faults {
    pub fn new(cluster: &Rc<Cluster>) -> Self {
        let (world, cluster) = (cluster.world.clone(), cluster.clone());
        Self { world, cluster, frozen: BTreeSet::new(), wiped: None, failed: Rc::default() }
    }

    /// Lets some time pass, causes a fault right after `prelude`, and perhaps repairs something.
    pub async fn next(&mut self, prelude: impl Future<Output = ()>) {
        self.pass_time().await;
        prelude.await;
        self.cause().await;
        self.pass_time().await;
        let world = self.world.clone();
        self.repair(|| !world.one_in(3));
    }

    pub async fn end(&mut self) {
        self.repair(|| true);
        // A start that began while ZooKeeper was away may yet fail.
        let (world, cluster) = (self.world.clone(), self.cluster.clone());
        let restart = async {
            while cluster.brokers.iter().any(|broker| broker.stage() != Stage::Ready) {
                world.sleep(Duration::from_millis(100)).await;
                self.start_brokers(|| true);
            }
        };
        world.expect("the last start", restart).await;
    }

    async fn pass_time(&mut self) {
        let world = &self.world;
        let most_ms = world.pick(&[100, 1000, 4000, 8000]);
        world.sleep(Duration::from_millis(world.between(1..=most_ms) as u64)).await;
        self.end_failed_processes();
    }

    async fn cause(&mut self) {
        let (world, cluster) = (self.world.clone(), self.cluster.clone());
        let controller = Some(cluster.image().controller).filter(|_| world.one_in(4));
        let id = controller.unwrap_or_else(|| world.pick(&cluster.ids()));
        let (broker, zookeeper) = (cluster.broker(id), &cluster.zookeeper);
        let is_serving = broker.shards().is_some() && !self.frozen.contains(&id);
        match world.between(1..=22) {
            1..=4 => {
                let (kind, patience) = ([world.pick(&Step::ALL)], world.pick(&[0, 1]));
                world.within(Duration::from_secs(patience), broker.disk.steps(&kind, 1)).await;
                self.crash(id);
            }
            5 | 6 if is_serving => {
                let patience = Duration::from_millis(world.scale(100..=60_000) as u64);
                let has_failed_writes = broker.troubles().writes_fail.get();
                let outcome = world.within(patience, broker.stop()).await;
                assert!(
                    has_failed_writes || outcome.is_none_or(|it| it.is_ok()),
                    "a stop has failed"
                );
                self.crash(id);
            }
            7 => cluster.brokers.iter().for_each(|broker| broker.cut_power()),
            8 | 9 if is_serving => {
                self.frozen.insert(id);
                broker.freeze();
            }
            10 | 11 => cluster.isolate(id),
            12 | 13 => {
                for _ in 0..world.between(1..=4) {
                    cluster.cut(world.pick(&cluster.ids()), world.pick(&cluster.ids()));
                }
            }
            14 => {
                world.note(format_args!("connections of broker {id} are reset"));
                world.network.reset(&world, &broker.host);
            }
            15 => zookeeper.set_down(true),
            16 if world.one_in(2) => zookeeper.expire(&broker.host),
            16 => zookeeper.set_cut_off(&broker.host, true),
            17 => {
                zookeeper.write_failure_odds.set(world.between(2..=10));
                zookeeper.lag.set(Duration::from_millis(world.scale(1..=2000) as u64));
            }
            18 if is_serving => {
                broker.fail_writes(world.pick(&["", ".log", "journal"]), world.scale(1..=100));
            }
            19 | 20 => {
                broker.disk.delay.set(Duration::from_millis(world.scale(10..=300) as u64));
                world.note(format_args!("the disk of broker {id} is slow"));
            }
            _ => {
                self.crash(id);
                self.pass_time().await;
                if self.may_wipe(id) {
                    self.wiped = Some(id);
                    broker.wipe();
                }
            }
        }
    }

    fn crash(&self, id: BrokerId) {
        let broker = self.cluster.broker(id);
        if self.world.one_in(2) { broker.kill() } else { broker.cut_power() }
    }

    /// Whether another replica of each partition holds what is committed, and keeps its claim.
    fn may_wipe(&self, id: BrokerId) -> bool {
        let image = self.cluster.image();
        let is_covered = |state: &PartitionState| {
            // A set that may shrink to one could yet shrink to this broker.
            let stays_covered = state.min_in_sync > 1 || image.standing(id) == Standing::Gone;
            stays_covered && state.in_sync.iter().chain(&state.eligible).any(|&other| other != id)
        };
        let partitions = image.topics().flat_map(|topic| &topic.partitions);
        self.wiped.is_none_or(|wiped| self.cluster.is_live(wiped))
            && partitions.filter(|state| state.replicas.contains(&id)).all(is_covered)
    }

    fn repair(&mut self, is_due: impl Fn() -> bool) {
        let cluster = self.cluster.clone();
        self.frozen.extract_if(.., |_| is_due()).for_each(|id| cluster.broker(id).thaw());
        if is_due() {
            cluster.heal();
        }
        if is_due() {
            cluster.zookeeper.set_down(false);
            cluster.zookeeper.write_failure_odds.set(0);
            cluster.zookeeper.lag.take();
            for id in cluster.ids().into_iter().filter(|id| !self.frozen.contains(id)) {
                cluster.zookeeper.set_cut_off(&cluster.broker(id).host, false);
            }
        }
        cluster.brokers.iter().filter(|_| is_due()).for_each(|it| _ = it.disk.delay.take());
        // Only a restart brings a failed disk back.
        for broker in cluster.brokers.iter().filter(|it| it.stage() != Stage::Down) {
            if broker.troubles().writes_fail.get() && is_due() {
                broker.kill();
            }
        }
        self.start_brokers(is_due);
    }

    fn start_brokers(&mut self, is_due: impl Fn() -> bool) {
        self.end_failed_processes();
        for id in self.cluster.ids() {
            let broker = self.cluster.broker(id);
            if broker.stage() == Stage::Down && is_due() {
                draw_machine(broker);
                let (launched, failed) = (broker.launch(), self.failed.clone());
                self.world.spawn_in(broker.process(), async move {
                    if let Err(error) = launched.await {
                        let is_excused = error.to_string().contains("cannot be reached");
                        assert!(is_excused, "broker {id} does not start: {error}");
                        failed.borrow_mut().push(id);
                    }
                });
            }
        }
    }

    fn end_failed_processes(&self) {
        self.failed.take().into_iter().for_each(|id| self.cluster.broker(id).kill());
    }
}
