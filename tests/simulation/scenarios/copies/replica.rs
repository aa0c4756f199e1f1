//! A store on a machine of its own, and the least of replication that its logs need.

use std::cell::{Cell, RefCell};
use std::num::NonZeroUsize;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use corelog::ids::{LeaderEpoch, Offset, PartitionId, ShardId, TopicId};
use corelog::record::batches;
use corelog::storage::directory::{Catalog, DataDirectory};
use corelog::storage::{
    Claim, CopyError, Log, LogConfig, LogObserver, LogSpec, Outline, ReadError, Reading, Store,
    StoreLimits, layout,
};

use crate::broker::DATA;
use crate::machine::{Disk, Machine, World};

pub const PARTITIONS: usize = 2;
const TOPIC: TopicId = TopicId(uuid::Uuid::max());

pub struct Replica {
    pub world: Rc<World>,
    pub disk: Rc<Disk>,
    /// For the next start, in place of random ones.
    pub limits: Cell<Option<StoreLimits>>,
    config: LogConfig,
    machine: RefCell<Option<Machine>>,
    copies: RefCell<Vec<Rc<LogCopy>>>,
}

/// One partition in one run of a replica.
pub struct LogCopy {
    pub machine: Machine,
    pub store: Rc<Store<Machine>>,
    pub log: Rc<Log>,
    pub watermark: Cell<Offset>,
    pub leads: Cell<bool>,
    /// The leader's outline at the last alignment, unless that must be repeated.
    pub followed: RefCell<Option<Outline>>,
}

struct OneTopic;

impl Catalog for OneTopic {
    fn topic_id(&self, _: &str, _: i32) -> Option<TopicId> {
        Some(TOPIC)
    }

    fn was_deleted(&self, _: TopicId) -> bool {
        false
    }
}

impl LogObserver for LogCopy {
    fn log_changed(&self) {
        assert!(self.log.flushed_offset() <= self.log.end_offset());
    }

    fn high_watermark(&self) -> Offset {
        self.watermark.get()
    }

    fn leads(&self) -> bool {
        self.leads.get()
    }
}

/// Limits so small that a little traffic meets all of them.
pub fn draw_limits(world: &World) -> StoreLimits {
    StoreLimits {
        unwritten_bytes: world.scale(4 << 10..=4 << 20),
        cache_bytes: world.scale(4 << 10..=8 << 20),
        bypass_bytes: world.scale(512..=128 << 10),
        journal_bytes: world.scale(16 << 10..=256 << 10),
        logs_to_flush_together: world.scale(1..=4),
        open_files: NonZeroUsize::new(world.scale(1..=32)).unwrap(),
        compaction_bytes: world.scale(200..=20 << 10),
        producers: usize::MAX,
        producer_expiration: Duration::from_secs(3600),
        retention_interval: Duration::from_millis(300),
        compaction_interval: Duration::from_millis(world.scale(50..=1000) as u64),
    }
}

pub fn new_machine(world: &Rc<World>, disk: &Rc<Disk>) -> Machine {
    Machine { world: world.clone(), disk: disk.clone(), process: world.new_process() }
}

impl Replica {
    pub fn new(world: &Rc<World>, config: LogConfig) -> Self {
        let disk = Rc::<Disk>::default();
        disk.make_directories(DATA);
        let (limits, machine, copies) = Default::default();
        Self { world: world.clone(), disk, limits, config, machine, copies }
    }

    /// A caller that gives up on this must kill the replica.
    pub async fn start(&self) {
        let (machine, config) = (new_machine(&self.world, &self.disk), self.config);
        self.machine.replace(Some(machine.clone()));
        let spec = move |id: PartitionId| LogSpec {
            id,
            directory_name: layout::partition_directory("copied", id.index),
            config,
        };
        let limits = self.limits.get().unwrap_or_else(|| draw_limits(&self.world));
        let recover = self.world.spawn(machine.process, async move {
            let directory = DataDirectory::open(&machine, Path::new(DATA), 1, &OneTopic).await?;
            let claim = |id| Claim::Ours(spec(id));
            let recovery = Store::recover(machine.clone(), &directory, ShardId(0), limits, claim);
            let (store, _) = recovery.await?;
            directory.finish_recovery(&machine, false).await?;
            std::io::Result::Ok((machine, store))
        });
        let (machine, store) = self.world.expect("a start", recover).await.unwrap();
        let copies = (0..PARTITIONS as i32).map(|index| {
            let id = PartitionId { topic: TOPIC, index };
            let recovered = store.logs().into_iter().find(|log| log.id() == id);
            LogCopy::new(&machine, &store, recovered.unwrap_or_else(|| store.create_log(spec(id))))
        });
        self.copies.replace(copies.collect());
        store.start();
    }

    pub fn copy(&self, partition: usize) -> Rc<LogCopy> {
        self.copies.borrow()[partition].clone()
    }

    pub fn copies(&self) -> Vec<Rc<LogCopy>> {
        self.copies.borrow().clone()
    }

    /// A caller that gives up on this must kill the replica.
    pub async fn stop(&self) {
        self.copy(0).run(async |it| it.store.close().await).await.unwrap();
        self.kill();
    }

    pub fn kill(&self) {
        self.machine.take().inspect(|machine| self.world.kill(machine.process));
        self.copies.take();
    }

    pub fn cut_power(&self) {
        self.kill();
        self.disk.cut_power(&self.world);
    }
}

impl LogCopy {
    fn new(machine: &Machine, store: &Rc<Store<Machine>>, log: Rc<Log>) -> Rc<Self> {
        Rc::new_cyclic(|copy: &Weak<Self>| {
            log.observe(copy.clone());
            let (machine, store) = (machine.clone(), store.clone());
            let (watermark, (leads, followed)) =
                (log.stored_watermark().into(), Default::default());
            Self { machine, store, log, watermark, leads, followed }
        })
    }

    /// Starts `work` as a task that dies with the replica.
    pub fn run<T: 'static, F: AsyncFnOnce(Rc<Self>) -> T + 'static>(
        self: &Rc<Self>,
        work: F,
    ) -> impl Future<Output = T> + use<T, F> {
        let (copy, world) = (self.clone(), self.machine.world.clone());
        let task = async move { world.expect("a replica's work", work(copy)).await };
        self.machine.world.spawn(self.machine.process, task)
    }

    /// The offset up to which the epochs say that this log is the leader's.
    pub fn agreed_with(&self, leader: &Outline) -> Offset {
        let own = self.log.outline();
        let end_of = |epoch: LeaderEpoch, log: &Outline| {
            let index = log.epochs.iter().position(|it| it.0 == epoch)?;
            Some(log.epochs.get(index + 1).map_or(log.end, |next| next.1))
        };
        let common = |&(epoch, _): &(_, _)| end_of(epoch, &own).min(end_of(epoch, leader));
        own.epochs.iter().rev().find_map(common).unwrap_or(Offset(0))
    }

    pub async fn align(self: &Rc<Self>, agreed: Offset, leader: Outline) {
        self.run(async move |it| {
            let had_work = it.store.needs_alignment(&it.log, agreed, &leader);
            it.store.align(&it.log, agreed, &leader).await.unwrap();
            let (start, end) = (it.log.start_offset(), it.log.end_offset());
            assert!(!had_work || it.log.flushed_offset() == end);
            assert!(!it.store.needs_alignment(&it.log, end, &leader));
            it.watermark.set(it.watermark.get().clamp(start, end));
            it.followed.replace(Some(leader));
        })
        .await;
    }

    pub async fn align_with(self: &Rc<Self>, leader: &Self) {
        let outline = leader.log.outline();
        self.align(self.agreed_with(&outline), outline).await;
    }

    /// Copies the leader's next batches. Returns false if the log must be aligned first.
    pub async fn copy_from(&self, leader: &Rc<Self>, max_bytes: usize) -> bool {
        let Some(purged_below) = self.followed.borrow().as_ref().map(|it| it.purged_below) else {
            return false;
        };
        let end = self.log.end_offset();
        let mut from = end;
        while from < leader.log.end_offset() {
            let (origin, until) = leader.log.origin(from);
            let read = leader.read(Reading::for_follower(from, until, max_bytes)).await;
            let is_outdated = leader.log.start_offset() > end
                || leader.log.purged_below() > purged_below.max(end);
            if is_outdated {
                return false;
            }
            let (bytes, next) = read.unwrap();
            if bytes.is_empty() {
                assert!(next > from, "a follower makes progress");
                from = next;
                continue;
            }
            match self.store.append_copy(&self.log, bytes, origin) {
                Err(CopyError::NeedsAlignment) => return false,
                outcome => outcome.unwrap(),
            }
            break;
        }
        self.watermark.set(leader.watermark.get().min(self.log.flushed_offset()));
        self.store.follow_start(&self.log, leader.log.start_offset().min(self.watermark.get()));
        true
    }

    pub async fn catch_up(self: &Rc<Self>, leader: &Rc<Self>) {
        self.align_with(leader).await;
        while self.log.end_offset() < leader.log.end_offset() {
            if !self.copy_from(leader, self.machine.world.scale(1..=1 << 20)).await {
                self.align_with(leader).await;
            }
        }
        self.flush().await;
    }

    pub async fn flush(&self) {
        self.until("a flush", || self.log.flushed_offset() == self.log.end_offset()).await;
    }

    pub async fn until(&self, what: &str, condition: impl Fn() -> bool) {
        let world = &self.machine.world;
        let wait = async {
            while !condition() {
                world.sleep(Duration::from_millis(2)).await;
            }
        };
        world.expect(what, wait).await;
    }

    /// Returns the batches, and the offset to go on from.
    pub async fn read(self: &Rc<Self>, mut reading: Reading) -> Result<(Bytes, Offset), ReadError> {
        self.run(async move |it| {
            it.store.read(&it.log, &mut reading).await?;
            Ok((reading.records.parts().concat().into(), reading.next))
        })
        .await
    }

    /// The batches from the log's start to its end.
    pub async fn contents(self: &Rc<Self>) -> Vec<Bytes> {
        loop {
            let purged_below = self.log.purged_below();
            let all = self.read_through().await;
            // Else it may have read a value, and come too late for its tombstone.
            if self.log.purged_below() == purged_below {
                return all;
            }
        }
    }

    async fn read_through(self: &Rc<Self>) -> Vec<Bytes> {
        let (mut from, end, mut all) = (Offset(0), self.log.end_offset(), Vec::new());
        while from.max(self.log.start_offset()) < end {
            let max_bytes = self.machine.world.scale(1 << 10..=1 << 20);
            let reading = Reading::new(from.max(self.log.start_offset()), end, max_bytes, true);
            match self.read(reading).await {
                Err(ReadError::BelowStart) => {}
                outcome => {
                    let bytes;
                    (bytes, from) = outcome.unwrap();
                    all.extend(batches(&bytes).map(|batch| bytes.slice_ref(batch.bytes())));
                }
            }
        }
        all
    }
}
