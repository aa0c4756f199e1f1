//! What goes wrong, and how it is put right. Faults overlap, since repairs come at random too.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use corelog::ids::BrokerId;
use corelog::metadata::{PartitionState, Standing};
use corelog::storage::identity;

use super::plan::{Fault, Plan};
use crate::broker::{Broker, Stage};
use crate::cluster::Cluster;
use crate::machine::{Backup, READ_ERROR, Step, World, log};

/// No two readings differ by `producer.id.expiration.ms`, after which retries are not recognised.
const LARGEST_SKEW_MS: usize = 11 * 3600 * 1000;
const CAPACITY_BYTES: u64 = 64 << 20;

pub struct Faults<'a> {
    world: Rc<World>,
    cluster: Rc<Cluster>,
    plan: &'a Plan,
    frozen: BTreeSet<BrokerId>,
    /// The controller does not know yet that this one's disk is empty.
    wiped: Option<BrokerId>,
    /// Of the victim's disk.
    backup: Option<Backup>,
    /// The victim may refuse to start on a disk that seems to be another's.
    has_damaged_identity: bool,
    restart_requests: usize,
    /// Their starts have failed, and their processes are yet to end.
    failed: Rc<RefCell<Vec<(BrokerId, io::Error)>>>,
}

pub fn draw_machine(broker: &Broker) {
    broker.set_shards(broker.world.pick(&[1, 1, 2, 2, 3]));
    broker.draw_limits();
}

pub fn draw_clock(broker: &Broker) {
    let world = &broker.world;
    broker.set_clock(world.scale(100..=LARGEST_SKEW_MS) as i64 * world.pick(&[-1, 1]));
}

/// Leaves as much as lets a follower copy, lets groups commit, lets a few writes end, or nothing.
fn fill(broker: &Broker) {
    let (world, disk) = (&broker.world, &broker.disk);
    let free_bytes = world.pick(&[12 << 20, 4 << 20, world.scale(1..=256 << 10), 0]);
    world.note(format_args!("the disk of {} has {free_bytes} bytes free", broker.host));
    disk.capacity_bytes.set(Some(CAPACITY_BYTES));
    disk.copies_on_write.set(world.one_in(3));
    disk.leave_free(free_bytes as u64);
}

impl<'a> Faults<'a> {
    pub fn new(cluster: &Rc<Cluster>, plan: &'a Plan) -> Self {
        let (world, cluster) = (cluster.world.clone(), cluster.clone());
        let (frozen, wiped, backup, has_damaged_identity, failed) = Default::default();
        Self {
            world,
            cluster,
            plan,
            frozen,
            wiped,
            backup,
            has_damaged_identity,
            restart_requests: 0,
            failed,
        }
    }

    /// Lets some time pass, causes a fault right after `prelude`, and perhaps repairs something.
    pub async fn next(&mut self, prelude: impl Future<Output = ()>) {
        let world = self.world.clone();
        if let Some(victim) = self.plan.victim.filter(|_| self.plan.kinds.contains(&Fault::Restore))
            && (self.backup.is_none() || world.one_in(2))
            && !self.has_damaged_identity
        {
            world.note(format_args!("the disk of broker {victim} is copied"));
            self.backup = Some(self.cluster.broker(victim).disk.back_up());
        }
        self.pass_time().await;
        prelude.await;
        let fault = world.pick(&self.plan.kinds);
        if self.cause(fault).await {
            world.tally(&format!("faults: {fault:?}"), 1);
        }
        self.pass_time().await;
        self.repair(|| !world.one_in(3));
    }

    pub async fn end(&mut self) {
        self.repair(|| true);
        // A start that began while ZooKeeper was away may yet fail.
        let (world, cluster) = (self.world.clone(), self.cluster.clone());
        let restart = async {
            loop {
                world.sleep(Duration::from_millis(50)).await;
                self.restart_after_failed_reads();
                self.start_brokers(|| true);
                if cluster.brokers.iter().all(|broker| broker.stage() == Stage::Ready) {
                    return;
                }
            }
        };
        world.expect("the last start", restart).await;
    }

    /// Mostly too little for a silent broker to be given up, or just enough.
    async fn pass_time(&mut self) {
        let (world, timeout_ms) = (&self.world, self.plan.session_timeout_ms);
        let most_ms = world.pick(&[100, timeout_ms, 2 * timeout_ms, 5 * timeout_ms]);
        world.sleep(Duration::from_millis(world.between(1..=most_ms) as u64)).await;
        self.end_failed_processes();
    }

    /// Returns whether the fault was possible.
    async fn cause(&mut self, fault: Fault) -> bool {
        self.end_failed_processes();
        let (world, cluster) = (self.world.clone(), self.cluster.clone());
        let controller = Some(cluster.image().controller).filter(|_| world.one_in(4));
        let id = controller.unwrap_or_else(|| world.pick(&cluster.ids()));
        let (broker, zookeeper) = (cluster.broker(id), &cluster.zookeeper);
        let is_serving = broker.shards().is_some() && !self.frozen.contains(&id);
        let draw_ms = |range| Duration::from_millis(world.scale(range) as u64);
        match fault {
            Fault::Stop | Fault::Freeze | Fault::FailedWrites if !is_serving => return false,
            Fault::Crash => {
                let (kind, patience) = ([world.pick(&Step::ALL)], world.pick(&[0, 1]));
                let steps = broker.disk.steps(&kind, world.scale(1..=4));
                world.within(Duration::from_secs(patience), steps).await;
                self.crash(id);
            }
            Fault::CrashInRecovery => {
                self.crash(id);
                self.start(id);
                let steps = broker.disk.steps(&Step::ALL, world.between(1..=60));
                world.within(Duration::from_secs(1), steps).await;
                self.crash(id);
            }
            Fault::Stop => {
                let has_failed_writes = broker.troubles().writes_fail.get();
                let outcome = world.within(draw_ms(10..=10_000), broker.stop()).await;
                let is_full = broker.disk.capacity_bytes.get().is_some();
                let is_excused =
                    has_failed_writes || is_full || cluster.referee.suspect.get() == Some(id);
                if let Some(Err(error)) = outcome {
                    assert!(is_excused, "a stop has failed: {error}");
                }
                self.crash(id);
            }
            Fault::Blackout => self.black_out(),
            Fault::Freeze => {
                self.frozen.insert(id);
                broker.freeze();
            }
            Fault::Isolation => cluster.isolate(id),
            Fault::OneWayCuts => {
                for _ in 0..world.between(1..=4) {
                    cluster.cut(world.pick(&cluster.ids()), world.pick(&cluster.ids()));
                }
            }
            Fault::Resets => {
                world.note(format_args!("connections of broker {id} are reset"));
                world.network.reset(&world, &broker.host);
            }
            Fault::NetworkDelay => {
                let delay = draw_ms(5..=1000);
                world.note(format_args!("the network delays broker {id} by {delay:?}"));
                world.network.delay(&broker.host, delay);
            }
            Fault::ClockJump => draw_clock(broker),
            Fault::ZooKeeperOutage => zookeeper.set_down(true),
            Fault::ZooKeeperCut => zookeeper.set_cut_off(&broker.host, true),
            Fault::SessionExpiry => zookeeper.expire(&broker.host),
            Fault::UnknownZooKeeperWrites => {
                zookeeper.write_failure_odds.set(world.between(2..=10));
                zookeeper.lag.set(draw_ms(1..=2000));
            }
            Fault::FailedWrites => {
                broker.fail_writes(world.pick(&["", ".log", "journal"]), world.scale(1..=100));
            }
            Fault::SlowDisk => {
                broker.disk.delay.set(draw_ms(10..=300));
                world.note(format_args!("the disk of broker {id} is slow"));
            }
            Fault::FullDisk if world.one_in(4) => cluster.brokers.iter().for_each(|it| fill(it)),
            Fault::FullDisk => fill(broker),
            Fault::Wipe if self.plan.victim.is_none() => {
                self.crash(id);
                self.pass_time().await;
                if !self.may_wipe(id) {
                    return false;
                }
                self.wiped = Some(id);
                broker.wipe();
            }
            _ => return self.harm(fault, self.plan.victim.expect("the plan has a victim")),
        }
        true
    }

    fn harm(&mut self, fault: Fault, victim: BrokerId) -> bool {
        let (world, broker) = (self.world.clone(), self.cluster.broker(victim).clone());
        if fault != Fault::Wipe {
            self.cluster.referee.suspect.set(Some(victim));
        }
        match fault {
            Fault::FailedReads => {
                world.note(format_args!("reads of broker {victim} fail"));
                broker.disk.wear.failing_reads.set(world.scale(1..=20));
            }
            Fault::FlippedBit => {
                let flips = (0..world.scale(1..=4)).map(|_| broker.disk.flip_any_bit(&world));
                let files = Vec::from_iter(flips.flatten());
                self.has_damaged_identity |=
                    files.iter().any(|it| it.ends_with(identity::FILE_NAME));
                if world.one_in(2) {
                    self.crash(victim);
                }
                return !files.is_empty();
            }
            Fault::FlippedLastWrite => {
                if world.one_in(2) {
                    self.black_out();
                }
                broker.cut_power();
                return broker.disk.flip_bit_of_last_write(&world).is_some();
            }
            _ => {
                self.crash(victim);
                broker.wipe();
                self.has_damaged_identity = false;
                if let Some(backup) = self.backup.as_ref().filter(|_| fault == Fault::Restore) {
                    world.note("the copy is restored");
                    broker.disk.capacity_bytes.take();
                    broker.disk.restore(backup);
                }
            }
        }
        true
    }

    fn crash(&self, id: BrokerId) {
        let broker = self.cluster.broker(id);
        if self.world.one_in(2) { broker.kill() } else { broker.cut_power() }
    }

    fn black_out(&self) {
        self.cluster.brokers.iter().for_each(|broker| broker.cut_power());
    }

    /// Whether another replica of each partition holds what is committed, and keeps its claim.
    /// Until the broker is given up, a set that may shrink to one could yet shrink to it.
    fn may_wipe(&self, id: BrokerId) -> bool {
        let image = self.cluster.image();
        let is_covered = |state: &PartitionState| {
            state.in_sync.iter().chain(&state.eligible).any(|&it| it != id)
        };
        let partitions = image.topics().flat_map(|topic| &topic.partitions);
        image.standing(id) == Standing::Gone
            && self.wiped.is_none_or(|wiped| self.cluster.is_live(wiped))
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
        for disk in cluster.brokers.iter().filter(|_| is_due()).map(|broker| &broker.disk) {
            disk.delay.take();
            disk.capacity_bytes.take();
            disk.wear.failing_reads.take();
        }
        // Only a restart brings a failed disk back.
        for broker in cluster.brokers.iter().filter(|it| it.stage() != Stage::Down) {
            if broker.troubles().writes_fail.get() && is_due() {
                broker.kill();
            }
        }
        self.restart_after_failed_reads();
        self.start_brokers(is_due);
    }

    /// A read that a write depends on fails like the write, and the log then asks for a restart.
    fn restart_after_failed_reads(&mut self) {
        let Some(victim) = self.cluster.referee.suspect.get() else { return };
        let requests = log::count_lines_with(&[READ_ERROR, "fix the cause and restart"]);
        if std::mem::replace(&mut self.restart_requests, requests) < requests {
            self.cluster.broker(victim).kill();
        }
    }

    fn start_brokers(&mut self, is_due: impl Fn() -> bool) {
        self.end_failed_processes();
        for id in self.cluster.ids() {
            if self.cluster.broker(id).stage() == Stage::Down && is_due() {
                self.start(id);
            }
        }
    }

    fn start(&self, id: BrokerId) {
        let broker = self.cluster.broker(id);
        draw_machine(broker);
        let (launched, failed) = (broker.launch(), self.failed.clone());
        self.world.spawn_in(broker.process(), async move {
            let outcome = launched.await;
            failed.borrow_mut().extend(outcome.err().map(|error| (id, error)));
        });
    }

    fn end_failed_processes(&mut self) {
        for (id, error) in self.failed.take() {
            let is_full = error.kind() == io::ErrorKind::StorageFull;
            let (broker, error) = (self.cluster.broker(id), error.to_string());
            broker.kill();
            if is_full || error.contains("cannot be reached") || error.contains(READ_ERROR) {
                continue;
            }
            let needs_a_new_disk = self.has_damaged_identity && self.plan.victim == Some(id);
            assert!(needs_a_new_disk, "broker {id} does not start: {error}");
            self.has_damaged_identity = false;
            broker.wipe();
        }
    }
}
