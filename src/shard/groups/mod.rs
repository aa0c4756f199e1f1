//! Keeps a coordinator for each partition of the offsets topic that this shard leads, and takes
//! requests to the right one.

mod host;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::future::join_all;
use kafka_protocol::ResponseError::{self, CoordinatorNotAvailable, NotCoordinator};
use tokio::sync::oneshot;

use super::Shard;
use crate::controller::{Command, NewTopic};
use crate::coordinator::{Context, Coordinator, partition_of};
use crate::ids::{BrokerId, PartitionId, ShardId};
use crate::metadata::{ClusterImage, OFFSETS_TOPIC};
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use host::Host;

/// By the index of their partitions.
pub struct Coordinators<R: Runtime>(RefCell<BTreeMap<i32, Rc<Host<R>>>>);

impl<R: Runtime> Default for Coordinators<R> {
    fn default() -> Self {
        Self(RefCell::default())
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
            let host = shard.coordinators.0.borrow().get(&home.partition).cloned();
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

    /// Returns once this shard's coordinators have loaded, and durably hold no commit of a topic that
    /// its image lacks. One whose log has failed catches up when it is next loaded.
    pub(super) async fn purge_commits(&self) {
        self.settle_coordinators().await;
        self.ask_coordinators_here(Coordinator::forget_deleted_topics).await;
    }

    /// Returns once this shard's coordinators have loaded, and what that wrote is committed.
    pub(super) async fn settle_coordinators(&self) {
        join_all(self.hosts().iter().map(Host::settled)).await;
    }

    /// Starts a coordinator for each leadership that `image` gives this shard, and discards the others.
    pub(super) fn follow_leadership(self: &Rc<Self>, image: &ClusterImage) {
        let Some(topic) = image.topic(OFFSETS_TOPIC) else { return };
        for (index, state) in (0..).zip(&topic.partitions) {
            let epoch = (state.leader == self.broker_id()).then_some(state.leader_epoch);
            let mut hosts = self.coordinators.0.borrow_mut();
            if hosts.get(&index).map(|host| host.epoch) == epoch {
                continue;
            }
            hosts.remove(&index).inspect(|host| host.discard());
            let partition = self.partition(PartitionId { topic: topic.id, index });
            if let (Some(epoch), Ok(partition)) = (epoch, partition) {
                hosts.insert(index, Host::start(self, partition, epoch));
            }
        }
    }

    pub(super) fn stop_coordinators(&self) {
        self.coordinators.0.take().values().for_each(|host| host.discard());
    }

    fn hosts(&self) -> Vec<Rc<Host<R>>> {
        self.coordinators.0.borrow().values().cloned().collect()
    }

    async fn create_offsets_topic(self: &Rc<Self>) -> Result<(), Refusal> {
        let command = Command::CreateTopic(NewTopic::with_defaults(OFFSETS_TOPIC.into()));
        match self.decide(vec![command], false).await?.remove(0) {
            Err(refusal) if refusal.error != ResponseError::TopicAlreadyExists => Err(refusal),
            _ => Ok(()),
        }
    }
}
