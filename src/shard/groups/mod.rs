//! Keeps a coordinator for each partition of the offsets topic that this shard leads, and takes
//! requests to the right one.

mod host;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use futures_util::future::join_all;
use kafka_protocol::ResponseError::{
    self, CoordinatorLoadInProgress, CoordinatorNotAvailable, NotCoordinator,
};
use tokio::sync::oneshot;

use super::Shard;
use super::partition::Partition;
use crate::controller::{Command, NewTopic};
use crate::coordinator::{Context, Coordinator, partition_of};
use crate::ids::{BrokerId, ShardId};
use crate::metadata::OFFSETS_TOPIC;
use crate::refusal::Refusal;
use crate::runtime::{Budget, Runtime};
use host::Host;

const SETTLING_PATIENCE: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub struct Coordinators<R: Runtime> {
    /// By the index of their partitions.
    hosts: RefCell<BTreeMap<i32, Rc<Host<R>>>>,
    /// Charged for their groups.
    memory: Rc<Budget>,
    /// Charged for their records until those are committed, since a small request can write much.
    writes: Rc<Budget>,
    last_warning: Cell<Option<Instant>>,
}

impl<R: Runtime> Coordinators<R> {
    pub fn new(limit_bytes: usize) -> Self {
        let (memory, writes) = (Budget::new(limit_bytes), Budget::new(limit_bytes));
        Self { hosts: RefCell::default(), memory, writes, last_warning: Cell::new(None) }
    }

    /// What is kept for the groups that there are, so that a flood of new ones does not stop them.
    fn reserved_bytes(&self) -> usize {
        self.memory.limit() / 4
    }

    fn warn_if_full(&self, now: Instant) {
        /// A new group needs about this much.
        const MARGIN_BYTES: usize = 8 << 10;
        if self.memory.available() < self.reserved_bytes() + MARGIN_BYTES
            && self.last_warning.get().is_none_or(|at| now - at > WARNING_INTERVAL)
        {
            self.last_warning.set(Some(now));
            tracing::warn!(
                "the groups of one CPU have nearly used up their {} bytes, so new ones are refused; \
                 delete unused groups, or raise memory.limit.bytes",
                self.memory.limit()
            );
        }
    }
}

/// Where a group's coordinator is.
#[derive(Clone, Copy)]
pub struct GroupHome {
    pub broker: BrokerId,
    pub shard: ShardId,
    partition: i32,
}

/// A coordinator's reply on its way. It comes once the state that it reflects is committed.
pub struct Asked<T>(oneshot::Receiver<Result<T, ResponseError>>);

impl<T> Asked<T> {
    pub fn refused(error: ResponseError) -> Self {
        let (reply, answer) = oneshot::channel();
        let _ = reply.send(Err(error));
        Self(answer)
    }

    pub async fn reply(self) -> Result<T, ResponseError> {
        self.0.await.unwrap_or(Err(NotCoordinator))
    }
}

impl<R: Runtime> Shard<R> {
    /// Creates the offsets topic if this is its first use. Its coordinators are ready on return.
    pub async fn find_group(self: &Rc<Self>, group: &str) -> Result<GroupHome, Refusal> {
        loop {
            if let Some(topic) = self.image.borrow().topic(OFFSETS_TOPIC) {
                let partition = partition_of(group, topic.partitions.len());
                let broker = topic.partitions[partition as usize].leader;
                return Ok(GroupHome { broker, shard: self.owner(topic, partition), partition });
            }
            // Boxed, so that the futures of all later requests stay small.
            Box::pin(self.create_offsets_topic()).await.map_err(|refusal| {
                let message = format!("{OFFSETS_TOPIC} cannot be created. {}", refusal.message);
                Refusal::new(CoordinatorNotAvailable, message)
            })?;
        }
    }

    /// Has a coordinator run `handler`, after all that this shard has asked of it before.
    pub async fn ask_coordinator<T: Send + 'static>(
        self: &Rc<Self>,
        home: GroupHome,
        handler: impl FnOnce(&mut Coordinator, &Context<'_>) -> T + Send + 'static,
    ) -> Asked<T> {
        let (reply, answer) = oneshot::channel();
        let ask = move |shard: &Rc<Self>| {
            if shard.coordinators.writes.available() == 0 {
                return drop(reply.send(Err(CoordinatorLoadInProgress)));
            }
            let host = shard.coordinators.hosts.borrow().get(&home.partition).cloned();
            host.inspect(|host| host.run(shard, handler, reply));
        };
        self.post(home.shard, ask).await;
        Asked(answer)
    }

    /// Has each of this shard's coordinators run `handler`.
    pub async fn ask_coordinators_here<T: 'static>(
        &self,
        handler: impl FnOnce(&mut Coordinator, &Context<'_>) -> T + Copy + 'static,
    ) -> Vec<Result<T, ResponseError>> {
        join_all(self.hosts().iter().map(|host| host.ask(self, handler).reply())).await
    }

    /// Deletes the commits of topics that are gone. A coordinator that is still loading, or whose log
    /// has failed, does so at the end of its load.
    pub(super) fn purge_commits(&self) {
        self.hosts().iter().for_each(|host| _ = host.ask(self, Coordinator::forget_deleted_topics));
    }

    /// Returns once this shard's coordinators have loaded and what they wrote is committed, unless
    /// a replica holds that up.
    pub(super) async fn settle_coordinators(&self) {
        let hosts = self.hosts();
        let settled = async { _ = join_all(hosts.iter().map(|host| host.settled(self))).await };
        match self.config.cluster {
            Some(_) => settled.or(self.runtime.sleep(SETTLING_PATIENCE)).await,
            None => settled.await,
        }
    }

    /// Gives a partition of the offsets topic a coordinator for as long as it is led here.
    pub(super) fn follow_leadership(self: &Rc<Self>, partition: &Rc<Partition<R>>) {
        let (index, epoch) = (partition.log.id().index, partition.leads_in());
        let mut hosts = self.coordinators.hosts.borrow_mut();
        if hosts.get(&index).map(|host| host.epoch) != epoch && !self.stopping.get() {
            hosts.remove(&index).inspect(|host| host.discard());
            hosts.extend(epoch.map(|epoch| (index, Host::start(self, partition.clone(), epoch))));
        }
    }

    pub(super) fn stop_coordinators(&self) {
        self.coordinators.hosts.take().values().for_each(|host| host.discard());
    }

    fn hosts(&self) -> Vec<Rc<Host<R>>> {
        self.coordinators.hosts.borrow().values().cloned().collect()
    }

    async fn create_offsets_topic(self: &Rc<Self>) -> Result<(), Refusal> {
        let command = Command::CreateTopic(NewTopic::with_defaults(OFFSETS_TOPIC.into()));
        match self.decide_one(command).await {
            Err(refusal) if refusal.error != ResponseError::TopicAlreadyExists => Err(refusal),
            _ => Ok(()),
        }
    }
}
