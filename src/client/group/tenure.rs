//! One generation's hold on some partitions.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::SetOnce;

use super::Offsets;
use crate::client::TopicPartition;
use crate::ids::Offset;

/// Shared by a member and whoever reads its partitions, which may be on another thread. The reader
/// says how far it has got, and the member says when to stop.
pub struct Tenure {
    pub generation: i32,
    pub partitions: BTreeSet<TopicPartition>,
    progress: Mutex<Offsets>,
    ended: SetOnce<()>,
}

impl Tenure {
    pub(super) fn new(generation: i32, partitions: BTreeSet<TopicPartition>) -> Tenure {
        Tenure { generation, partitions, progress: Mutex::default(), ended: SetOnce::new() }
    }

    /// Notes that all before `next` has been dealt with, and may be committed.
    pub fn advance(&self, partition: TopicPartition, next: Offset) {
        self.progress().insert(partition, next);
    }

    pub(super) fn progress(&self) -> MutexGuard<'_, Offsets> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Asks the reader to stop. What it still gets done counts.
    pub fn end(&self) {
        let _already_ended = self.ended.set(());
    }

    pub fn has_ended(&self) -> bool {
        self.ended.initialized()
    }

    pub async fn ended(&self) {
        self.ended.wait().await;
    }
}
