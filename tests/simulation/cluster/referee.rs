//! Checks the rules of `docs/replication.md` between steps, by looking into ZooKeeper and every broker.
//!
//! Rule 6 is about what clients are told, so the ledger checks it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use corelog::ids::{BrokerId, BrokerRun, LeaderEpoch, Offset, PartitionId};
use corelog::metadata::{ClusterImage, PartitionState, Topic};
use corelog::shard::ReplicaStatus;

use crate::broker::Broker;
use crate::machine::zookeeper::Ensemble;
use crate::machine::{World, log};

/// The default retention, which no test outlasts. So it excuses no dropped record.
const NEVER_DUE_MS: i64 = 7 * 24 * 3_600_000;

pub struct Referee {
    world: Rc<World>,
    brokers: Vec<Rc<Broker>>,
    zookeeper: Rc<Ensemble>,
    revision: Cell<usize>,
    image: RefCell<Option<Rc<ClusterImage>>>,
    histories: RefCell<BTreeMap<PartitionId, History>>,
    /// For a test in which committed records are lost on purpose.
    pub allows_loss: Cell<bool>,
    /// Its disk has been harmed, so it may lack what it and the controller believe it to have.
    pub suspect: Cell<Option<BrokerId>>,
}

#[derive(Default)]
struct History {
    /// The highest watermark that any replica has had, and the epoch of the record before it.
    committed: Offset,
    committed_in: Option<LeaderEpoch>,
    highest_start: Offset,
    /// The highest start at which a replica has begun without having had the records before it.
    fresh_start: Offset,
    /// Whether the topic's settings have ever called for these.
    was_compacted: bool,
    had_retention: bool,
    /// The run, the flushed offset and the end with which each broker's replica was last seen.
    last_seen: BTreeMap<BrokerId, (BrokerRun, ReplicaStatus)>,
    /// Whom the controller has chosen for each epoch.
    elected: BTreeMap<LeaderEpoch, BrokerId>,
    /// The run that has led in each epoch, and where its log ended at first.
    led: BTreeMap<LeaderEpoch, (BrokerRun, Offset)>,
    /// Those that the last commit has added to the in-sync set of a leader that stays.
    joiners: Vec<BrokerId>,
    /// Each run's own highest watermark.
    watermarks: BTreeMap<BrokerRun, Offset>,
}

impl Referee {
    pub(super) fn new(world: Rc<World>, brokers: Vec<Rc<Broker>>, zookeeper: Rc<Ensemble>) -> Self {
        let (revision, image, histories, allows_loss, suspect) = Default::default();
        Self { world, brokers, zookeeper, revision, image, histories, allows_loss, suspect }
    }

    pub(super) fn image(&self) -> Rc<ClusterImage> {
        self.image.borrow().clone().expect("the cluster has been founded")
    }

    /// No replica has dropped a record at or above this by retention or DeleteRecords.
    pub fn highest_start(&self, partition: PartitionId) -> i64 {
        self.inspect_replicas();
        self.recall(partition, |history| history.highest_start.0)
    }

    /// Every replica knows the producers of the batches at or above this.
    pub fn fresh_start(&self, partition: PartitionId) -> i64 {
        self.inspect_replicas();
        self.recall(partition, |history| history.fresh_start.0)
    }

    pub fn was_compacted(&self, partition: PartitionId) -> bool {
        self.recall(partition, |history| history.was_compacted)
    }

    pub fn had_retention(&self, partition: PartitionId) -> bool {
        self.recall(partition, |history| history.had_retention)
    }

    fn recall<T: Default>(&self, partition: PartitionId, look: impl Fn(&History) -> T) -> T {
        self.histories.borrow().get(&partition).map(look).unwrap_or_default()
    }

    /// Returns whether there has been a commit.
    pub(super) fn follow_metadata(&self) -> bool {
        if self.revision.replace(self.zookeeper.revision()) == self.revision.get() {
            return false;
        }
        let before = self.image.borrow().clone();
        let after = match &before {
            Some(before) => self.zookeeper.image_after(before),
            None => self.zookeeper.image(&self.brokers[0].config.borrow().settings),
        };
        let Some(after) = after else { return false };
        let live = Vec::from_iter(after.live_brokers().map(|it| it.id.0));
        let (version, controller) = (after.version, after.controller);
        log::append(&format!("commit {version}: controller {controller}, brokers {live:?}\n"));
        if before.as_ref().is_some_and(|it| it.controller != controller) {
            self.world.tally("controller elections", 1);
        }
        let mut histories = self.histories.borrow_mut();
        for topic in after.topics() {
            for (id, state) in topic.partition_ids().zip(&topic.partitions) {
                let (history, config) = (histories.entry(id).or_default(), &topic.config);
                history.was_compacted |= config.compact;
                history.had_retention |= config.delete
                    && (config.retention_ms.is_some_and(|ms| ms < NEVER_DUE_MS)
                        || config.retention_bytes.is_some());
                let earlier = before.as_ref().and_then(|image| image.partition(id));
                if earlier != Some(state) {
                    let name = describe(topic, id, state);
                    log::append(&format!("  {name}\n"));
                    history.revise(&name, earlier, state);
                }
                if earlier.is_some_and(|it| it.offline.len() > state.offline.len()) {
                    self.world.tally("repairs: replicas back online", 1);
                }
                let is_new_epoch = earlier.is_some_and(|it| it.leader_epoch != state.leader_epoch);
                if is_new_epoch && state.leader != BrokerId::NOBODY {
                    self.world.tally("leader elections", 1);
                }
            }
        }
        self.image.replace(Some(after.into()));
        true
    }

    pub(super) fn inspect_replicas(&self) {
        let Some(image) = self.image.borrow().clone() else { return };
        let mut replicas = BTreeMap::<_, Vec<_>>::new();
        let mut registered = Vec::new();
        for shards in self.brokers.iter().filter_map(|broker| broker.shards()) {
            let run = shards[0].run();
            registered.extend(image.broker(run.id).filter(|it| it.run() == run).map(|it| it.id));
            for status in shards.iter().flat_map(|shard| shard.replicas()) {
                replicas.entry(status.id).or_default().push((run, status));
            }
        }
        let mut histories = self.histories.borrow_mut();
        for topic in image.topics() {
            for (id, state) in topic.partition_ids().zip(&topic.partitions) {
                let replicas = replicas.get(&id).map_or(&[][..], Vec::as_slice);
                let history = histories.get_mut(&id).expect("every commit has been seen");
                let suspect = self.suspect.get();
                for (run, replica) in replicas {
                    if history.track(*run, replica, suspect == Some(run.id)) {
                        self.world.tally("truncations", 1);
                    }
                }
                let mut verdict =
                    replicas.iter().try_for_each(|(run, it)| history.observe(*run, it));
                if !self.allows_loss.get() {
                    verdict =
                        verdict.and_then(|()| history.judge(state, replicas, &registered, suspect));
                }
                if let Err(breach) = verdict {
                    let (name, committed) = (describe(topic, id, state), history.committed);
                    panic!("{breach}\n{name}, committed {committed}\n{replicas:?}");
                }
            }
        }
    }
}

impl History {
    fn revise(&mut self, name: &str, before: Option<&PartitionState>, after: &PartitionState) {
        let elected = *self.elected.entry(after.leader_epoch).or_insert(after.leader);
        assert_eq!(elected, after.leader, "rule 2: an epoch has two leaders in {name}");
        let is_member = after.leader == BrokerId::NOBODY || after.in_sync.contains(&after.leader);
        assert!(is_member, "rule 5: the leader is not in sync in {name}");
        let Some(before) = before else { return };
        let moves_on = after.version > before.version && after.leader_epoch >= before.leader_epoch;
        assert!(moves_on, "rule 2: {name} follows {before:?}");
        if after.leader_epoch == before.leader_epoch {
            self.joiners.extend(after.in_sync.iter().filter(|id| !before.in_sync.contains(id)));
        }
    }

    /// Returns whether the replica has been cut since it was last seen.
    fn track(&mut self, run: BrokerRun, replica: &ReplicaStatus, is_suspect: bool) -> bool {
        let last = self.last_seen.insert(run.id, (run, replica.clone()));
        let is_renewed = last.as_ref().is_some_and(|(_, last)| {
            replica.generation != last.generation && replica.start > last.start
        });
        let last = last.map(|(run, last)| (run, last.flushed, last.end));
        let (last_run, flushed, end) = last.unwrap_or((run, Offset(0), Offset(0)));
        if is_suspect || is_renewed || replica.start > flushed || replica.flushed < flushed {
            self.fresh_start = self.fresh_start.max(replica.start);
        }
        last_run == run && replica.end < end
    }

    fn observe(&mut self, run: BrokerRun, replica: &ReplicaStatus) -> Result<(), String> {
        if replica.watermark > self.committed {
            self.committed = replica.watermark;
            self.committed_in = epoch_before(replica, replica.watermark);
        }
        self.highest_start = self.highest_start.max(replica.start);
        let Some(epoch) = replica.leads_in else { return Ok(()) };
        if replica.watermark > replica.flushed {
            return Err(format!("rule 1: the watermark of {run:?} is not flushed"));
        }
        let own_records = replica.epochs.last().filter(|(last, _)| *last == epoch);
        let start = own_records.map_or(replica.end, |(_, start)| *start);
        let (first_run, _) = *self.led.entry(epoch).or_insert((run, start));
        if self.elected.get(&epoch) != Some(&run.id) || first_run != run {
            return Err(format!("rule 2: {run:?} leads in epoch {epoch}, which is not its own"));
        }
        Ok(())
    }

    /// What the metadata says of a broker holds only for the run that it has `registered`.
    fn judge(
        &mut self,
        state: &PartitionState,
        replicas: &[(BrokerRun, ReplicaStatus)],
        registered: &[BrokerId],
        suspect: Option<BrokerId>,
    ) -> Result<(), String> {
        let joiners = std::mem::take(&mut self.joiners);
        let claimants = state.in_sync.iter().chain(&state.eligible);
        for id in claimants.filter(|&&id| registered.contains(&id) && Some(id) != suspect) {
            let replica = replicas.iter().find(|(run, _)| run.id == *id).map(|(_, it)| it);
            let flushed = replica.map_or(Offset(0), |it| it.flushed);
            if flushed < self.committed {
                return Err(format!("rules 1 and 5: broker {id} lacks committed records"));
            }
            // Compaction may have removed the only records of an epoch.
            let epoch = replica.and_then(|it| epoch_before(it, self.committed));
            if !self.was_compacted && epoch.zip(self.committed_in).is_some_and(|(a, b)| a != b) {
                return Err(format!("rule 4: broker {id} has other records than were committed"));
            }
            let epoch_start = self.led.get(&state.leader_epoch).map(|(_, start)| *start);
            if joiners.contains(id) && Some(flushed) < epoch_start {
                return Err(format!("rule 3: broker {id} has joined before the epoch's start"));
            }
        }
        // A follower of a compacted log starts over if it has missed a tombstone.
        let sound = replicas.iter().filter(|(run, _)| Some(run.id) != suspect);
        for (run, replica) in sound.filter(|_| !self.was_compacted) {
            let own = self.watermarks.entry(*run).or_default();
            // A damaged replica begins anew while it is offline.
            let is_offline = state.offline.contains(&run.id);
            *own = if is_offline { Offset(0) } else { replica.watermark.max(*own) };
            if replica.flushed < *own {
                return Err(format!("rule 4: {run:?} has cut committed records"));
            }
        }
        Ok(())
    }
}

/// That of the record before `offset`, if the replica has not dropped it.
fn epoch_before(replica: &ReplicaStatus, offset: Offset) -> Option<LeaderEpoch> {
    let found = replica.epochs.iter().rfind(|(_, start)| *start < offset);
    found.filter(|_| replica.start < offset).map(|(epoch, _)| *epoch)
}

fn describe(topic: &Topic, id: PartitionId, state: &PartitionState) -> String {
    format!("{}-{} {}", topic.name, id.index, serde_json::to_string(state).unwrap())
}
