//! Keeps a shard's partitions in step with the metadata, from recovery to the clean stop.

use std::io;
use std::rc::Rc;

use futures_util::future::join_all;

use super::Shard;
use super::partition::Partition;
use crate::ids::{BrokerId, PartitionId};
use crate::metadata::{Change, ClusterImage, Topic};
use crate::runtime::Runtime;
use crate::storage::directory::DataDirectory;
use crate::storage::{Claim, Log, LogConfig, LogSpec, Store, layout};

impl<R: Runtime> Shard<R> {
    /// Recovers this shard's partitions. Returns for each directory whether its journal held
    /// records of unknown topics.
    pub async fn recover(
        &self,
        broker_id: BrokerId,
        image: ClusterImage,
        directories: &[DataDirectory],
    ) -> io::Result<Vec<bool>> {
        self.broker_id.set(broker_id);
        let claim = |id: PartitionId| match image.topic_by_id(id.topic) {
            Some(topic) if self.owns(topic, id) => Claim::Ours(log_spec(topic, id)),
            Some(topic) if topic.partition(id.index).is_some() => Claim::NotOurs,
            None if image.was_deleted(id.topic) => Claim::NotOurs,
            _ => Claim::Unknown,
        };
        let recoveries = directories.iter().map(|directory| {
            Store::recover(self.runtime.clone(), directory, self.id, self.limits.store, claim)
        });
        let mut found_unknown = Vec::new();
        for recovered in join_all(recoveries).await {
            let (store, unknown) = recovered?;
            for log in store.logs() {
                let topic = image.topic_by_id(log.id().topic).expect("it has been claimed");
                if let Some(first) = self.partitions.borrow().get(&log.id()) {
                    let name = layout::partition_directory(&topic.name, log.id().index);
                    let (first, second) = (first.store.root().display(), store.root().display());
                    return Err(io::Error::other(format!(
                        "both {first} and {second} have a record of partition {name}; if its \
                         directory was moved or copied from one to the other, undo that"
                    )));
                }
                self.adopt(topic, &store, log);
            }
            self.stores.borrow_mut().push(store);
            found_unknown.push(unknown);
        }
        image.topics().for_each(|topic| self.create_partitions(topic, &[]));
        self.image.replace(Rc::new(image));
        Ok(found_unknown)
    }

    /// Begins to commit. Every shard must have recovered.
    pub fn start(&self) {
        self.stores.borrow().iter().for_each(Store::start);
    }

    /// Refuses further requests, and leaves the files as a clean stop does.
    pub async fn stop(&self) -> io::Result<()> {
        self.stopping.set(true);
        self.stop_coordinators();
        let stores = self.stores.borrow().clone();
        join_all(stores.iter().map(|store| store.close())).await.into_iter().collect()
    }

    /// Acts on `changes`, which lead from this shard's image to `next`. New partitions avoid the
    /// `failed` directories.
    pub(super) async fn apply(&self, changes: &[Change], next: &ClusterImage, failed: &[usize]) {
        let previous = self.image();
        let mut deleted = Vec::new();
        for change in changes {
            match change {
                Change::CreateTopic(topic) => {
                    next.topic_by_id(topic.id)
                        .inspect(|topic| self.create_partitions(topic, failed));
                }
                Change::AddPartitions { topic, .. } => {
                    next.topic_by_id(*topic).inspect(|topic| self.create_partitions(topic, failed));
                }
                Change::ConfigureTopic { topic, .. } => {
                    next.topic_by_id(*topic).inspect(|topic| self.configure_logs(topic));
                }
                Change::ConfigureBrokers(_) => {
                    next.topics().for_each(|topic| self.configure_logs(topic));
                }
                Change::DeleteTopic(id) => {
                    let ids =
                        previous.topic_by_id(*id).into_iter().flat_map(|it| it.partition_ids());
                    deleted.extend(ids.filter_map(|id| self.partitions.borrow_mut().remove(&id)));
                }
                Change::UpdatePartitions { topic, partitions } => {
                    for (index, state) in partitions {
                        let id = PartitionId { topic: *topic, index: *index };
                        let partitions = self.partitions.borrow();
                        partitions.get(&id).inspect(|it| it.leader_epoch.set(state.leader_epoch));
                    }
                }
                _ => {}
            }
        }
        let stores = self.stores.borrow().clone();
        for store in stores {
            let here = deleted.iter().filter(|partition| Rc::ptr_eq(&partition.store, &store));
            let logs: Vec<_> = here.map(|partition| partition.log.clone()).collect();
            if !logs.is_empty() {
                store.delete_logs(&logs).await;
            }
        }
    }

    fn owns(&self, topic: &Topic, id: PartitionId) -> bool {
        topic.partition(id.index).is_some() && self.owner(topic, id.index) == self.id
    }

    /// Gives an empty log to each of this shard's partitions that has none.
    fn create_partitions(&self, topic: &Topic, failed: &[usize]) {
        let stores = self.stores.borrow();
        for id in topic.partition_ids().filter(|&id| self.owns(topic, id)) {
            if !self.partitions.borrow().contains_key(&id) {
                // Shards begin at different directories, so that few partitions still spread out.
                let turns = stores.iter().enumerate().cycle().skip(self.id.0).take(stores.len());
                let (_, store) = turns
                    .min_by_key(|(index, store)| (failed.contains(index), store.log_count()))
                    .expect("there is a data directory");
                self.adopt(topic, store, store.create_log(log_spec(topic, id)));
            }
        }
    }

    fn configure_logs(&self, topic: &Topic) {
        let partitions = self.partitions.borrow();
        for partition in topic.partition_ids().filter_map(|id| partitions.get(&id)) {
            partition.log.configure(log_spec(topic, partition.log.id()).config);
        }
    }

    fn adopt(&self, topic: &Topic, store: &Rc<Store<R>>, log: Rc<Log>) {
        let id = log.id();
        let epoch = topic.partitions[id.index as usize].leader_epoch;
        self.partitions.borrow_mut().insert(id, Partition::new(store.clone(), log, epoch));
    }
}

fn log_spec(topic: &Topic, id: PartitionId) -> LogSpec {
    let config = LogConfig::from(&topic.config);
    LogSpec { id, directory_name: layout::partition_directory(&topic.name, id.index), config }
}
