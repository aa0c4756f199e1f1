//! The part of replication that depends on time: late followers, late commits, marks that no
//! records have carried, and what the controller must hear. An idle partition is not on it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;

use super::Replica;
use super::worklist::Worklist;
use crate::controller::Command;
use crate::ids::PartitionId;
use crate::metadata::Proposal;
use crate::runtime::Runtime;
use crate::shard::Shard;
use crate::shard::partition::Partition;

pub const TICK: Duration = Duration::from_millis(50);

/// Time as a count of ticks. A late tick counts once, so a broker that was itself held up does not
/// blame its followers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(u64);

impl Tick {
    pub const NEVER: Self = Self(u64::MAX);
}

pub struct Agenda<R: Runtime> {
    now: Cell<Tick>,
    partitions: RefCell<Vec<Rc<Partition<R>>>>,
    /// The logs that have failed, until the controller has heard.
    failures: RefCell<BTreeSet<PartitionId>>,
    /// The logs in which a reader has met damage.
    pub(super) damaged: Worklist,
    /// The replicas that the controller has taken offline.
    pub(super) offline: Worklist,
    is_reporting: Cell<bool>,
    wake: Notify,
}

impl<R: Runtime> Agenda<R> {
    pub fn new() -> Rc<Self> {
        Rc::new(Self {
            now: Cell::new(Tick(0)),
            partitions: RefCell::default(),
            failures: RefCell::default(),
            damaged: Worklist::default(),
            offline: Worklist::default(),
            is_reporting: Cell::new(false),
            wake: Notify::new(),
        })
    }

    pub fn clear(&self) {
        self.partitions.take();
    }

    /// The first tick by which `timeout` has surely passed.
    pub fn after(&self, timeout: Duration) -> Tick {
        Tick(self.now.get().0 + timeout.as_millis() as u64 / TICK.as_millis() as u64 + 2)
    }

    pub(super) fn note_failure(&self, log: PartitionId) {
        self.failures.borrow_mut().insert(log);
        self.wake.notify_one();
    }
}

impl<R: Runtime> Replica<R> {
    pub(super) fn put_on_agenda(&self) {
        if !self.is_on_agenda.replace(true) {
            self.agenda.partitions.borrow_mut().push(self.partition());
            self.agenda.wake.notify_one();
        }
    }
}

impl<R: Runtime> Shard<R> {
    pub(in crate::shard) async fn keep_agenda(self: Rc<Self>, max_lag: Duration) {
        let agenda = &self.agenda;
        while !self.stopping.get() {
            while agenda.partitions.borrow().is_empty() && agenda.failures.borrow().is_empty() {
                agenda.wake.notified().await;
            }
            self.runtime.sleep(TICK).await;
            agenda.now.update(|now| Tick(now.0 + 1));
            let (may_report, mut proposals) = (!agenda.is_reporting.get(), Vec::new());
            for some in agenda.partitions.take().chunks(256) {
                for partition in some {
                    self.conclude_inquiry(partition);
                    let is_busy = partition.tick(agenda.now.get(), max_lag);
                    partition.replica.is_on_agenda.set(is_busy);
                    agenda.partitions.borrow_mut().extend(is_busy.then(|| partition.clone()));
                    proposals.extend(may_report.then(|| partition.proposal()).flatten());
                }
                self.runtime.yield_if_due().await;
            }
            self.downlinks.wake();
            if may_report && !(proposals.is_empty() && agenda.failures.borrow().is_empty()) {
                agenda.is_reporting.set(true);
                self.runtime.spawn(self.clone().report(proposals));
            }
        }
    }

    /// What does not get through is still there at a later tick.
    async fn report(self: Rc<Self>, proposals: Vec<Proposal>) {
        let failures = self.agenda.failures.take();
        let commands = vec![
            Command::ReplicasFailed(self.run(), failures.iter().copied().collect()),
            Command::ChangeInSync(self.run(), proposals),
        ];
        if !self.decide(commands, false).await.is_ok_and(|outcomes| outcomes[0].is_ok()) {
            failures.into_iter().for_each(|log| self.agenda.note_failure(log));
            self.runtime.sleep(4 * TICK).await;
        }
        self.agenda.is_reporting.set(false);
    }
}
