//! The partitions that one of a shard's tasks has yet to look at.

use std::cell::RefCell;
use std::collections::BTreeSet;

use tokio::sync::Notify;

use crate::ids::PartitionId;

#[derive(Default)]
pub struct Worklist {
    partitions: RefCell<BTreeSet<PartitionId>>,
    wake: Notify,
}

impl Worklist {
    pub fn add(&self, partition: PartitionId) {
        self.partitions.borrow_mut().insert(partition);
        self.wake.notify_one();
    }

    /// Waits until there are any.
    pub async fn take(&self) -> BTreeSet<PartitionId> {
        while self.partitions.borrow().is_empty() {
            self.wake.notified().await;
        }
        self.partitions.take()
    }
}
