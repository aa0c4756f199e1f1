//! Keeps a shard's partitions in step with the metadata, from recovery to the clean stop.

use std::collections::BTreeSet;
use std::io;
use std::rc::Rc;

use futures_util::future::join_all;

use super::Shard;
use super::partition::Partition;
use crate::ids::{BrokerRun, PartitionId};
use crate::metadata::{ClusterImage, Topic};
use crate::peer::Credentials;
use crate::replication::Trust;
use crate::runtime::Runtime;
use crate::storage::directory::DataDirectory;
use crate::storage::{Claim, Log, LogConfig, LogSpec, Recourse, Recovered, Room, Store, layout};

/// A look at the clock costs as much as one at a partition.
const PARTITIONS_A_TURN: usize = 256;

/// What one shard has found at its start.
pub struct Recovery {
    /// For each directory, whether its journal held records of unknown topics.
    pub found_unknown: Vec<bool>,
    /// The logs that may lack records.
    pub damaged: Vec<PartitionId>,
}

impl<R: Runtime> Shard<R> {
    /// Recovers this shard's partitions. They get roles once the metadata knows of `run`.
    pub async fn recover(
        &self,
        run: BrokerRun,
        image: ClusterImage,
        directories: &[DataDirectory],
    ) -> io::Result<Recovery> {
        self.run.set(run);
        let image = Rc::new(image);
        self.image.replace(image.clone());
        self.latest_image.replace(image.clone());
        let claim = |id: PartitionId| match image.topic_by_id(id.topic) {
            Some(topic) if self.owns(topic, id) => Claim::Ours(log_spec(topic, id)),
            Some(topic) if topic.partition(id.index).is_some() => Claim::NotOurs,
            None if image.was_deleted(id.topic) => Claim::NotOurs,
            _ => Claim::Unknown,
        };
        let own = || image.topics().flat_map(|topic| self.own_partitions(topic));
        let is_covered = |id| image.partition(id).is_some_and(|it| it.has_claimant_besides(run.id));
        let latest_epoch = |id| image.partition(id).map(|state| state.leader_epoch);
        let recourse = self
            .config
            .cluster
            .as_ref()
            .map(|_| Recourse { covers_all: own().all(is_covered), latest_epoch: &latest_epoch });
        let recoveries = directories.iter().map(|directory| {
            let (runtime, limits) = (self.runtime.clone(), self.limits.store);
            Store::recover_with(runtime, directory, self.id, limits, claim, recourse.as_ref())
        });
        let has_crashed = directories.iter().any(|directory| directory.has_crashed);
        let trust = if has_crashed { Trust::Crashed } else { Trust::Restarted };
        let mut recovery = Recovery { found_unknown: Vec::new(), damaged: Vec::new() };
        let mut vouched_for = BTreeSet::new();
        let mut has_lost_track = false;
        for recovered in join_all(recoveries).await {
            let Recovered { store, found_unknown, lost_track } = recovered?;
            has_lost_track |= lost_track;
            for log in store.logs() {
                self.check_recovered(&store, &log, &image)?;
                vouched_for.extend((!lost_track).then(|| log.id()));
                self.adopt(&store, log, trust);
            }
            self.stores.borrow_mut().push(store);
            recovery.found_unknown.push(found_unknown);
        }
        for topic in image.topics() {
            self.own_partitions(topic)
                .for_each(|id| _ = self.find_or_create(topic, id, &[], trust));
        }
        let stores = self.stores.borrow().clone();
        for store in stores {
            if has_lost_track {
                let mut logs = store.logs();
                logs.retain(|log| !vouched_for.contains(&log.id()));
                store.doubt(&logs).await?;
            }
            let in_doubt = store.logs().into_iter().filter(|log| log.is_in_doubt());
            recovery.damaged.extend(in_doubt.map(|log| log.id()));
        }
        Ok(recovery)
    }

    /// Begins to commit, and with `credentials` to replicate. Every shard must have recovered.
    pub fn start(self: &Rc<Self>, credentials: Option<Credentials>) {
        self.stores.borrow().iter().for_each(Store::start);
        if self.config.scrub_bytes_a_second > 0 {
            let stores = self.stores.borrow();
            let share = self.config.scrub_bytes_a_second as f64
                / (self.shard_count() * stores.len()) as f64;
            stores
                .iter()
                .for_each(|it| self.runtime.spawn_background(it.clone().scrub_forever(share)));
        }
        if let Some((credentials, cluster)) = credentials.zip(self.config.cluster.as_ref()) {
            self.credentials.get_or_init(|| credentials);
            self.runtime.spawn(self.clone().keep_agenda(cluster.replica_max_lag));
            self.runtime.spawn(self.clone().reinstate_forever());
            self.runtime.spawn_background(self.clone().mend_forever());
        }
    }

    /// Refuses further requests, and leaves the files as a clean stop does.
    pub async fn stop(&self) -> io::Result<()> {
        self.stopping.set(true);
        self.stop_coordinators();
        self.downlinks.close_unless_live(None);
        let stores = self.stores.borrow().clone();
        let closed = join_all(stores.iter().map(|store| store.close())).await;
        self.deletions.finished().await;
        closed.into_iter().collect()
    }

    /// Makes `next` the latest image, and acts on how it differs. New partitions avoid the `failed`
    /// directories.
    pub(super) async fn apply(self: &Rc<Self>, next: ClusterImage, failed: &[usize]) {
        let next = Rc::new(next);
        let previous = self.latest_image.replace(next.clone());
        let (mut kept, mut created, mut deleted) = (Vec::new(), Vec::new(), Vec::new());
        for change in next.changed_topics(&previous) {
            match change {
                (Some(before), Some(after)) => kept.push((Some(before), after)),
                (Some(before), None) => deleted.push(before),
                (None, after) => created.extend(after),
            }
        }
        if !next.live_brokers().eq(previous.live_brokers()) {
            self.downlinks.close_unless_live(Some(&next));
            let survivors = next.topics().filter(|it| previous.topic_by_id(it.id).is_some());
            kept = survivors.map(|topic| (None, topic)).collect();
        }
        // A failover does not wait for a deletion, but a new topic may need its name.
        for (before, topic) in kept {
            self.update_partitions(before.map(|it| &**it), topic, failed).await;
        }
        if !deleted.is_empty() {
            self.purge_commits();
            self.delete_topics(&deleted);
        }
        for topic in created {
            self.deletions.finished_for(&topic.name).await;
            self.update_partitions(None, topic, failed).await;
        }
    }

    /// Skips those that are as they were `before`.
    async fn update_partitions(
        self: &Rc<Self>,
        before: Option<&Topic>,
        topic: &Topic,
        failed: &[usize],
    ) {
        let before = before.filter(|before| before.config == topic.config);
        let version = |topic: &Topic, index| topic.partition(index).map(|state| state.version);
        let is_changed = |id: &PartitionId| {
            before.and_then(|before| version(before, id.index)) != version(topic, id.index)
        };
        for (count, id) in (1..).zip(self.own_partitions(topic).filter(is_changed)) {
            let partition = self.find_or_create(topic, id, failed, Trust::Whole);
            partition.log.configure(LogConfig::from(&topic.config));
            self.assign(&partition, topic);
            if count % PARTITIONS_A_TURN == 1 {
                self.runtime.yield_if_due().await;
            }
        }
    }

    fn check_recovered(&self, store: &Store<R>, log: &Log, image: &ClusterImage) -> io::Result<()> {
        let (id, root) = (log.id(), store.root().display());
        if let Some(first) = self.partitions.borrow().get(&id) {
            let (first, name) = (first.store.root().display(), self.partition_name(id));
            return Err(io::Error::other(format!(
                "both {first} and {root} have a record of partition {name}; if its directory was \
                 moved or copied from one to the other, undo that"
            )));
        }
        // Epochs would be used twice, and followers would then cut the wrong records.
        let recorded = image.topic_by_id(id.topic).and_then(|topic| topic.partition(id.index));
        let recorded = recorded.expect("it has been claimed").leader_epoch;
        match log.epoch_at(log.end_offset() + -1) {
            Some(written) if written > recorded && self.config.cluster.is_some() => {
                Err(io::Error::other(format!(
                    "{root} has records of {} from leader epoch {written}, but ZooKeeper knows only \
                     epoch {recorded}. Was it restored from a backup? Give it its newest data back",
                    self.partition_name(id)
                )))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn partition_name(&self, id: PartitionId) -> String {
        let image = self.latest_image();
        let topic = image.topic_by_id(id.topic).map_or("a deleted topic", |topic| &topic.name);
        layout::partition_directory(topic, id.index)
    }

    fn owns(&self, topic: &Topic, id: PartitionId) -> bool {
        topic.partition(id.index).is_some_and(|state| state.replicas.contains(&self.broker_id()))
            && self.owner(topic, id.index) == self.id
    }

    fn own_partitions(&self, topic: &Topic) -> impl Iterator<Item = PartitionId> {
        topic.partition_ids().filter(|&id| self.owns(topic, id))
    }

    fn find_or_create(
        &self,
        topic: &Topic,
        id: PartitionId,
        failed: &[usize],
        trust: Trust,
    ) -> Rc<Partition<R>> {
        if let Some(partition) = self.partitions.borrow().get(&id) {
            return partition.clone();
        }
        let stores = self.stores.borrow();
        // Shards begin at different directories, so that few partitions still spread out.
        let turns = stores.iter().enumerate().cycle().skip(self.id.0).take(stores.len());
        let (_, store) = turns
            .min_by_key(|(index, store)| {
                (failed.contains(index), store.room() < Room::ForAll, store.log_count())
            })
            .expect("there is a data directory");
        self.adopt(store, store.create_log(log_spec(topic, id)), trust)
    }

    fn adopt(&self, store: &Rc<Store<R>>, log: Rc<Log>, trust: Trust) -> Rc<Partition<R>> {
        let partition = Partition::new(store.clone(), log, self.agenda.clone(), trust);
        self.partitions.borrow_mut().insert(partition.log.id(), partition.clone());
        if store.has_failed() {
            partition.follow_log();
        }
        partition
    }
}

fn log_spec(topic: &Topic, id: PartitionId) -> LogSpec {
    let config = LogConfig::from(&topic.config);
    LogSpec { id, directory_name: layout::partition_directory(&topic.name, id.index), config }
}
