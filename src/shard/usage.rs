//! What the data directories hold and which have failed, gathered from all shards.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::Shard;
use crate::ids::PartitionId;
use crate::runtime::{Runtime, Space};

type LogBytes = Vec<(PartitionId, u64)>;

pub struct DirectoryUsage {
    pub space: Space,
    /// In the order of the ids. A size includes what is still on its way to the segments.
    pub log_bytes: LogBytes,
}

impl<R: Runtime> Shard<R> {
    /// An entry for each of `log.dirs`, with the `wanted` logs or with all. It is `None` if the
    /// directory has failed on any shard.
    pub async fn directory_usage(
        self: &Rc<Self>,
        wanted: Option<FxHashSet<PartitionId>>,
    ) -> Vec<Option<DirectoryUsage>> {
        let wanted = wanted.map(Arc::new);
        let mut shards = self.call_all(async move |shard| shard.log_bytes(wanted.as_deref())).await;
        let mut usages = Vec::new();
        for (index, root) in self.config.log_dirs.iter().enumerate() {
            let space = self.runtime.space(root).await.inspect_err(|it| tracing::warn!("{it}"));
            let parts: Option<Vec<_>> = shards.iter_mut().map(|it| it[index].take()).collect();
            usages.push(space.ok().zip(parts).map(|(space, parts)| {
                let mut log_bytes = parts.concat();
                log_bytes.sort();
                DirectoryUsage { space, log_bytes }
            }));
        }
        usages
    }

    /// The places in `log.dirs` of the directories in which a write has failed on any shard.
    pub(super) async fn failed_directories(self: &Rc<Self>) -> Vec<usize> {
        let by_shard = self.call_all(async |shard| {
            let stores = shard.stores.borrow();
            Vec::from_iter((0..stores.len()).filter(|&index| stores[index].has_failed()))
        });
        by_shard.await.concat()
    }

    fn log_bytes(&self, wanted: Option<&FxHashSet<PartitionId>>) -> Vec<Option<LogBytes>> {
        let stores = self.stores.borrow();
        let by_store = stores.iter().map(|store| {
            let logs = store.logs().into_iter();
            let logs = logs.filter(|log| wanted.is_none_or(|ids| ids.contains(&log.id())));
            (!store.has_failed()).then(|| logs.map(|log| (log.id(), log.size_bytes())).collect())
        });
        by_store.collect()
    }
}
