//! Removes deleted topics' partitions in the background, so that the next failover does not wait.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::Notify;

use super::Shard;
use crate::metadata::Topic;
use crate::runtime::Runtime;

#[derive(Default)]
pub struct Deletions {
    /// The names whose directories may not be free yet, and how many deletions hold each.
    names: RefCell<BTreeMap<Arc<str>, usize>>,
    ended: Notify,
}

impl Deletions {
    pub async fn finished(&self) {
        while !self.names.borrow().is_empty() {
            self.ended.notified().await;
        }
    }

    pub async fn finished_for(&self, name: &str) {
        while self.names.borrow().contains_key(name) {
            self.ended.notified().await;
        }
    }

    fn begin(&self, name: &Arc<str>) {
        *self.names.borrow_mut().entry(name.clone()).or_default() += 1;
    }

    fn end(&self, name: &Arc<str>) {
        let mut names = self.names.borrow_mut();
        if let Some(count @ 2..) = names.remove(name) {
            names.insert(name.clone(), count - 1);
        }
        self.ended.notify_waiters();
    }
}

impl<R: Runtime> Shard<R> {
    pub(super) fn delete_topics(self: &Rc<Self>, topics: &[&Arc<Topic>]) {
        let ids = topics.iter().flat_map(|topic| topic.partition_ids());
        let deleted: Vec<_> =
            ids.filter_map(|id| self.partitions.borrow_mut().remove(&id)).collect();
        deleted.iter().for_each(|partition| partition.retire());
        let stores = self.stores.borrow().clone();
        let removals = Vec::from_iter(stores.iter().map(|store| {
            let here = deleted.iter().filter(|partition| Rc::ptr_eq(&partition.store, store));
            store.delete_logs(here.map(|partition| partition.log.clone()).collect())
        }));
        let (shard, names) =
            (self.clone(), Vec::from_iter(topics.iter().map(|it| it.name.clone())));
        names.iter().for_each(|name| self.deletions.begin(name));
        self.runtime.spawn(async move {
            join_all(removals).await;
            names.iter().for_each(|name| shard.deletions.end(name));
        });
    }

    /// Returns whether no start will find a trace here of the topics that have been deleted so far.
    pub(super) async fn forget_deleted_topics(&self) -> bool {
        self.deletions.finished().await;
        let stores = self.stores.borrow().clone();
        !join_all(stores.iter().map(|store| store.forget_deleted())).await.contains(&false)
    }
}
