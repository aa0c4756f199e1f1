//! Any replica may become the leader at any time, and any may crash at any step.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use corelog::ids::{LeaderEpoch, Offset, ProducerId};
use corelog::record::{BatchBuilder, Codec};
use corelog::storage::{CompactionConfig, LogConfig, Outline, ReadError, Reading};
use futures_lite::FutureExt;
use futures_util::future::join_all;

use super::history::{History, table};
use super::replica::{LogCopy, PARTITIONS, Replica};
use crate::machine::{Step, World, log, simulate};
use crate::scenarios::random::for_each_seed;

const REPLICAS: usize = 3;
const STEPS: usize = 250;

#[test]
fn copies_stay_true_through_divergence_compaction_and_crashes() {
    for_each_seed(0..24, |seed| simulate(seed, async |world| Stage::new(world).play().await));
}

struct Stage {
    world: Rc<World>,
    replicas: Vec<Replica>,
    histories: [History; PARTITIONS],
    leader: usize,
    epoch: LeaderEpoch,
    /// Of the one producer that each epoch has.
    sequences: [i32; PARTITIONS],
    largest_value_bytes: usize,
    keys: usize,
    /// For each replica and partition, how far compaction had got in the logs that it copied.
    whole_from: [[Offset; PARTITIONS]; REPLICAS],
    /// A leader that was amid such a copy lacks values which its followers may still have.
    tables_may_differ: bool,
}

impl Stage {
    fn new(world: Rc<World>) -> Self {
        let largest_value_bytes = world.pick(&[20, 300, 3000, 40_000]);
        let compaction = CompactionConfig {
            tombstone_retention_ms: world.scale(1..=2000) as i64,
            min_lag_ms: 0,
            max_lag_ms: i64::MAX,
            min_dirty_ratio: 0.05,
        };
        let config = LogConfig {
            segment_bytes: world.scale(400..=largest_value_bytes * 100) as u32,
            segment_ms: world.scale(200..=60_000) as i64,
            index_interval_bytes: world.scale(1..=4096) as u32,
            retention_ms: world.one_in(4).then(|| world.scale(1000..=10_000) as i64),
            retention_bytes: None,
            compaction: (!world.one_in(3)).then_some(compaction),
        };
        Self {
            replicas: (0..REPLICAS).map(|_| Replica::new(&world, config)).collect(),
            histories: Default::default(),
            leader: 0,
            epoch: LeaderEpoch(0),
            sequences: Default::default(),
            largest_value_bytes,
            keys: world.scale(2..=60),
            whole_from: Default::default(),
            tables_may_differ: false,
            world,
        }
    }

    async fn play(mut self) {
        join_all(self.replicas.iter().map(Replica::start)).await;
        self.elect(0);
        for _ in 0..STEPS {
            let anyone = self.world.between(0..=REPLICAS - 1);
            let follower = (self.leader + self.world.between(1..=REPLICAS - 1)) % REPLICAS;
            let partition = self.world.between(0..=PARTITIONS - 1);
            match self.world.between(1..=100) {
                1..=35 => self.append(partition).await,
                36..=65 => self.copy(follower, partition).await,
                66..=75 => self.commit(partition).await,
                76..=83 => self.world.pause(Duration::from_secs(3)).await,
                84..=88 if self.may_lead(anyone) => self.change_leader(anyone).await,
                89..=92 => self.restart(anyone).await,
                93..=96 => self.compare(follower, partition).await,
                _ => self.audit(anyone).await,
            }
        }
        for index in 0..REPLICAS {
            self.restart(index).await;
        }
        for follower in [1, 2].map(|step| (self.leader + step) % REPLICAS) {
            for partition in 0..PARTITIONS {
                self.compare(follower, partition).await;
            }
        }
        assert!(!log::has_line_with(&["WARN"]) && !log::has_line_with(&["ERROR"]));
    }

    fn leading(&self, partition: usize) -> Rc<LogCopy> {
        self.replicas[self.leader].copy(partition)
    }

    fn is_amid_copy(&self, index: usize) -> bool {
        let copies = self.replicas[index].copies().into_iter().zip(self.whole_from[index]);
        copies.into_iter().any(|(copy, whole_from)| copy.log.end_offset() < whole_from)
    }

    fn may_lead(&self, index: usize) -> bool {
        !self.is_amid_copy(index) || self.world.one_in(8)
    }

    fn elect(&mut self, leader: usize) {
        self.tables_may_differ |= self.is_amid_copy(leader);
        (self.leader, self.epoch) = (leader, LeaderEpoch(self.epoch.0 + 1));
        self.world.note(format_args!("{leader} leads in epoch {}", self.epoch));
        self.sequences = Default::default();
        for (index, replica) in self.replicas.iter().enumerate() {
            for copy in replica.copies() {
                copy.leads.set(index == leader);
                copy.followed.take();
            }
        }
        for partition in 0..PARTITIONS {
            let leader = self.leading(partition);
            self.histories[partition].begin(self.epoch, &leader);
        }
    }

    /// The old leader is often cut while its last appends are on their way to the disk.
    async fn change_leader(&mut self, leader: usize) {
        let old = self.leader;
        self.append(0).await;
        self.elect(leader);
        if old != leader && self.world.one_in(2) {
            self.align(old).await;
        }
    }

    async fn append(&mut self, partition: usize) {
        for _ in 0..self.world.scale(1..=8) {
            if self.world.one_in(2) {
                self.world.pause(Duration::from_millis(3)).await;
            }
            let (batch, leader) = (self.next_batch(partition), self.leading(partition));
            let now_ms = self.world.wall_clock_ms();
            let appended = leader.store.append(&leader.log, &mut batch.clone(), self.epoch, now_ms);
            self.histories[partition].note(self.epoch, appended.unwrap().base, &batch);
        }
    }

    fn next_batch(&mut self, partition: usize) -> Bytes {
        let (world, mut builder) = (&self.world, BatchBuilder::new(Codec::None));
        let count = world.scale(1..=6) as i32;
        if world.one_in(2) {
            let sequence = &mut self.sequences[partition];
            builder = builder.with_producer(ProducerId(self.epoch.0.into()), 0, *sequence);
            *sequence += count;
        }
        for _ in 0..count {
            let key = world.scale(1..=self.keys).to_be_bytes();
            let value = vec![world.random() as u8; world.scale(1..=self.largest_value_bytes)];
            let timestamp = world.wall_clock_ms() + world.scale(1..=100_000) as i64;
            builder.push(timestamp, Some(&key), (!world.one_in(4)).then_some(&value[..]), &[]);
        }
        builder.finish()
    }

    /// Moves the watermark without regard to the followers, so that any election may be unclean.
    async fn commit(&self, partition: usize) {
        let leader = self.leading(partition);
        let (start, flushed) = (leader.log.start_offset(), leader.log.flushed_offset());
        leader.watermark.set(flushed);
        leader.store.watermark_moved();
        if self.world.one_in(8) {
            let start = start + self.world.between(0..=(flushed - start) as usize) as i64;
            let delete = leader.run(async move |it| it.store.delete_records(&it.log, start).await);
            delete.await.unwrap();
        }
    }

    async fn copy(&mut self, index: usize, partition: usize) {
        for _ in 0..self.world.scale(1..=16) {
            let (follower, leader) =
                (self.replicas[index].copy(partition), self.leading(partition));
            if !follower.copy_from(&leader, self.world.scale(1..=1 << 20)).await {
                self.align(index).await;
            }
        }
    }

    /// Aligns all of a replica's logs at once, under readers, and perhaps crashes meanwhile.
    async fn align(&mut self, index: usize) {
        let mut plans = Vec::new();
        for (partition, copy) in self.replicas[index].copies().into_iter().enumerate() {
            let leader = self.leading(partition).log.outline();
            let mut agreed = copy.agreed_with(&leader);
            if self.world.one_in(4) {
                agreed = Offset(0).max(agreed + -(self.world.scale(1..=40) as i64));
            }
            let (own, flushed) = (copy.log.outline(), copy.log.flushed_offset());
            self.world.note(format_args!(
                "{index}/{partition}: {own:?} agrees to {agreed} with {leader:?}"
            ));
            let whole_from = &mut self.whole_from[index][partition];
            let must_stay = agreed > own.start + 6
                && [leader.start, leader.purged_below, own.gaps_below, *whole_from]
                    .iter()
                    .all(|&offset| offset + 6 <= agreed);
            *whole_from = leader.gaps_below.max(*whole_from);
            self.read_meanwhile(&copy);
            plans.push(Plan { copy, own, flushed, agreed, leader, must_stay });
        }
        let all = join_all(plans.iter().map(|it| it.copy.align(it.agreed, it.leader.clone())));
        let finished = self.perhaps_interrupted(index, all).await;
        if !finished {
            self.recover(index).await;
        }
        for (partition, plan) in plans.iter().enumerate() {
            let now = self.replicas[index].copy(partition).log.outline();
            let is_old = !finished && (plan.flushed..=plan.own.end).contains(&now.end);
            assert!(is_old || plan.is_fulfilled_by(&now), "{index}/{partition}: {now:?}");
            if finished && now.start == now.end {
                self.whole_from[index][partition] = plan.leader.gaps_below;
            }
        }
        if self.world.one_in(3) {
            self.audit(index).await;
        }
    }

    fn read_meanwhile(&self, copy: &Rc<LogCopy>) {
        drop(copy.run(async |it| {
            for _ in 0..4 {
                let (world, end) = (&it.machine.world, it.log.end_offset());
                let from = Offset(world.between(0..=end.0 as usize) as i64);
                let mut reading = Reading::new(from.max(it.log.start_offset()), end, 1000, true);
                assert_ne!(it.store.read(&it.log, &mut reading).await, Err(ReadError::Corrupt));
                world.pause(Duration::from_millis(50)).await;
            }
        }));
    }

    /// Returns whether `work` has ended before the replica's disk took some number of steps.
    async fn perhaps_interrupted(&self, index: usize, work: impl Future) -> bool {
        let (world, disk) = (&self.world, &self.replicas[index].disk);
        let interruption = async {
            match world.between(0..=5) {
                0 => disk.steps(&Step::ALL, world.between(1..=60)).await,
                1 => disk.steps(&[world.pick(&Step::ALL)], world.between(1..=4)).await,
                _ => std::future::pending().await,
            }
            false
        };
        let work = async {
            work.await;
            true
        };
        interruption.or(work).await
    }

    async fn restart(&mut self, index: usize) {
        let replica = &self.replicas[index];
        let flushed: Vec<_> = replica.copies().iter().map(|it| it.log.flushed_offset()).collect();
        if self.world.one_in(4) {
            self.perhaps_interrupted(index, replica.stop()).await;
        }
        self.recover(index).await;
        for (copy, flushed) in self.replicas[index].copies().iter().zip(flushed) {
            assert!(copy.log.end_offset() >= flushed, "replica {index} has lost records");
        }
    }

    async fn recover(&mut self, index: usize) {
        let replica = &self.replicas[index];
        loop {
            self.world.note(format_args!("{index} crashes"));
            if self.world.one_in(3) {
                replica.kill()
            } else {
                replica.cut_power()
            }
            if self.perhaps_interrupted(index, replica.start()).await {
                break;
            }
        }
        self.audit(index).await;
        if index == self.leader {
            self.elect(index);
        }
    }

    async fn audit(&self, index: usize) {
        for (history, copy) in self.histories.iter().zip(self.replicas[index].copies()) {
            history.audit(&copy).await;
        }
    }

    /// A follower that has caught up gives each key the value that its leader does.
    async fn compare(&mut self, index: usize, partition: usize) {
        self.world.note(format_args!("{index}/{partition} catches up"));
        let (follower, leader) = (self.replicas[index].copy(partition), self.leading(partition));
        follower.catch_up(&leader).await;
        self.whole_from[index][partition] = leader.log.outline().gaps_below;
        self.histories[partition].audit(&follower).await;
        let (own, leaders) = (follower.contents().await, leader.contents().await);
        let start = follower.log.start_offset().max(leader.log.start_offset());
        assert_eq!(follower.log.end_offset(), leader.log.end_offset());
        if !self.tables_may_differ {
            assert_eq!(table(&own, start), table(&leaders, start));
        }
    }
}

/// One log as it was before an alignment.
struct Plan {
    copy: Rc<LogCopy>,
    own: Outline,
    flushed: Offset,
    agreed: Offset,
    leader: Outline,
    /// Nothing calls for a start from scratch.
    must_stay: bool,
}

impl Plan {
    fn is_fulfilled_by(&self, now: &Outline) -> bool {
        let is_empty = now.start == now.end;
        match self.must_stay {
            true => !is_empty && (0..6).contains(&(self.agreed - now.end)),
            false => now.end >= self.leader.start && (is_empty || now.end <= self.agreed),
        }
    }
}
