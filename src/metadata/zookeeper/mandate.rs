//! The controller's writes. Each checks its epoch, so none lands after a later claim.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::Mutex;

use super::log::{Head, Label, Record, commit_name};
use super::{CONTROLLER, HEAD, LOG, PULSE, Registry, Rejected, SNAPSHOT, Write, json};
use crate::ids::ControllerEpoch;
use crate::metadata::{Change, ClusterImage, MetadataStore, StoreError};

/// A snapshot is due after this many commits, or once they are larger than the last one.
const COMMITS_A_SNAPSHOT: u64 = 500;
const LEAST_BYTES_A_SNAPSHOT: u64 = 64 << 10;
/// If pulses have taken no snapshot by then, a commit waits for one.
const MOST_COMMITS: u64 = 4 * COMMITS_A_SNAPSHOT;
const DELETES_A_MULTI: usize = 500;

/// The right to write the metadata, until the next claim.
#[derive(Clone)]
pub struct Mandate(Rc<Term>);

struct Term {
    registry: Registry,
    epoch: ControllerEpoch,
    records: Cell<u64>,
    /// Set during a commit, and for good if that fails or is dropped, since it may yet land.
    is_in_doubt: Cell<bool>,
    /// `None` before the first commit.
    log: RefCell<Option<Log>>,
    snapshotting: Mutex<()>,
}

#[derive(Clone)]
struct Log {
    head: Head,
    /// Each commit demands it, so none lands in a ZooKeeper that has gone back to a backup.
    head_node_version: i32,
    image: ClusterImage,
    snapshot: Label,
}

impl Log {
    fn commits(&self) -> u64 {
        self.head.version.0 - self.snapshot.head.version.0
    }

    fn wants_snapshot(&self) -> bool {
        let bytes = self.head.bytes - self.snapshot.head.bytes;
        self.commits() >= COMMITS_A_SNAPSHOT
            || bytes > LEAST_BYTES_A_SNAPSHOT.max(self.snapshot.bytes as u64)
    }
}

impl Mandate {
    pub(super) fn new(registry: Registry, epoch: ControllerEpoch) -> Self {
        Self(Rc::new(Term {
            registry,
            epoch,
            records: Cell::new(0),
            is_in_doubt: Cell::new(false),
            log: RefCell::default(),
            snapshotting: Mutex::default(),
        }))
    }

    pub fn epoch(&self) -> ControllerEpoch {
        self.0.epoch
    }

    /// Shows that the controller lives. Then takes a snapshot if one is due, which is done here so
    /// that commits need not wait for it.
    pub async fn pulse(&self) -> Result<(), StoreError> {
        self.0.write(vec![self.0.registry.set(PULSE, Vec::new(), None)]).await?;
        let committed = self.0.log.borrow().as_ref().map(|log| log.head.version);
        if committed.is_some() && Some(self.0.registry.head_as_seen().await?.0.version) < committed
        {
            return Err(StoreError::Rewound);
        }
        self.0.snapshot_if(Log::wants_snapshot).await;
        Ok(())
    }

    /// Gives a ZooKeeper that is behind `image` a snapshot of it, and returns whether it was. Only
    /// for the controller of the epoch before, since no other is sure to have the newest image.
    pub async fn restore(&self, image: &ClusterImage) -> Result<bool, StoreError> {
        let registry = &self.0.registry;
        let (found, node_version) = registry.head().await?;
        if found.cluster != image.cluster_id || found.version >= image.version {
            return Ok(false);
        }
        let head = Head { version: image.version, ..found };
        let record = self.0.write_parts(head, &image.as_changes()).await?;
        let snapshot = registry.set(SNAPSHOT, record.node(), None);
        self.0.write(vec![snapshot, registry.set(HEAD, json(&head), Some(node_version))]).await?;
        Ok(true)
    }

    /// Its first commit must follow the newest metadata. After a failed one it refuses all others.
    pub fn store(&self) -> Box<dyn MetadataStore> {
        Box::new(self.clone())
    }
}

impl MetadataStore for Mandate {
    fn commit<'a>(
        &'a mut self,
        changes: &'a [Change],
        after: &'a ClusterImage,
    ) -> LocalBoxFuture<'a, Result<(), StoreError>> {
        self.0.commit(changes, after).boxed_local()
    }
}

impl Term {
    async fn commit(&self, changes: &[Change], after: &ClusterImage) -> Result<(), StoreError> {
        let registry = &self.registry;
        if self.is_in_doubt.replace(true) {
            let problem = "an earlier commit to ZooKeeper has failed";
            return Err(StoreError::Failed(io::Error::other(problem)));
        }
        let known = self.log.borrow().as_ref().map(|log| (log.head, log.head_node_version));
        let (before, node_version) = match known {
            Some(head) => head,
            None => registry.head().await?,
        };
        if before.version.0 + 1 != after.version.0 {
            // Nobody else moves the head while this epoch lasts.
            self.write(Vec::new()).await?;
            let problem = format!("commit {} cannot follow {}", after.version, before.version);
            return Err(StoreError::Failed(registry.invalid(HEAD, problem)));
        }
        let first_snapshot = match known {
            Some(_) => None,
            None => Some(self.read_snapshot().await?.0),
        };

        let mut record =
            self.write_parts(Head { version: after.version, ..before }, changes).await?;
        record.label.head.bytes += record.label.bytes as u64;
        let head = record.label.head;
        let create = registry.create(&commit_name(head.version), record.node());
        self.write(vec![create, registry.set(HEAD, json(&head), Some(node_version))]).await?;

        let snapshot = self.log.take().map(|log| log.snapshot).or(first_snapshot);
        let snapshot = snapshot.expect("the first commit has read it");
        let head_node_version = node_version.wrapping_add(1);
        self.log.replace(Some(Log { head, head_node_version, image: after.clone(), snapshot }));
        self.is_in_doubt.set(false);
        self.snapshot_if(|log| log.commits() >= MOST_COMMITS).await;
        Ok(())
    }

    /// A failure harms nothing, and the next call tries again.
    async fn snapshot_if(&self, is_due: impl Fn(&Log) -> bool) {
        let Ok(_alone) = self.snapshotting.try_lock() else { return };
        let Some(log) = self.log.borrow().as_ref().filter(|log| is_due(log)).cloned() else {
            return;
        };
        match self.snapshot(&log).await {
            Ok(label) => self.log.borrow_mut().as_mut().expect("it stays known").snapshot = label,
            Err(StoreError::Deposed) => {}
            Err(error) => tracing::warn!("cannot take a snapshot of the metadata: {error}"),
        }
    }

    /// Commits go on meanwhile.
    async fn snapshot(&self, log: &Log) -> Result<Label, StoreError> {
        let registry = &self.registry;
        let (mut label, node_version) = self.read_snapshot().await?;
        if label.head.version < log.head.version {
            let record = self.write_parts(log.head, &log.image.as_changes()).await?;
            // The conditions keep out an earlier attempt that is still under way, and a snapshot
            // that would be ahead of the head.
            let path = registry.path(&commit_name(log.head.version));
            let set = registry.set(SNAPSHOT, record.node(), Some(node_version));
            self.write(vec![set, Write::Check { path, version: 0 }]).await?;
            label = record.label;
        }
        let mut obsolete = registry.zookeeper.children(registry.path(LOG)).await?;
        obsolete.retain(|child| label.supersedes(child));
        for children in obsolete.chunks(DELETES_A_MULTI) {
            let delete = |child| Write::Delete { path: registry.path(&format!("{LOG}/{child}")) };
            self.write(children.iter().map(delete).collect()).await?;
        }
        Ok(label)
    }

    /// The label, and the version of its node.
    async fn read_snapshot(&self) -> Result<(Label, i32), StoreError> {
        let node = self.registry.require(SNAPSHOT).await?;
        let (label, _) = self.registry.split(SNAPSHOT, &node.data)?;
        Ok((label, node.version))
    }

    /// Writes all of a record but the node that makes it count. Most have nothing else.
    async fn write_parts(&self, head: Head, changes: &[Change]) -> Result<Record, StoreError> {
        self.records.update(|records| records + 1);
        let writer = format!("{}.{}", self.epoch, self.records.get());
        let record = Record::new(head, writer, changes)?;
        for (name, data) in record.parts() {
            self.write(vec![self.registry.create(&name, data)]).await?;
        }
        Ok(record)
    }

    async fn write(&self, mut writes: Vec<Write>) -> Result<(), StoreError> {
        let registry = &self.registry;
        writes.insert(0, Write::Check { path: registry.path(CONTROLLER), version: self.epoch.0 });
        registry.write(writes).await?.map_err(|rejected| match rejected {
            Rejected(0) => StoreError::Deposed,
            _ => StoreError::Failed(registry.invalid(LOG, "it has changed unexpectedly")),
        })
    }
}
