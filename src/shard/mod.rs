//! What one core owns: its partitions, its stores, and its snapshot of the metadata.
//!
//! Nothing here is shared. Another core reaches a shard by sending it a closure.

mod append;
mod bell;
mod control;
mod deletions;
mod fetch;
mod groups;
mod limits;
mod offsets;
mod partition;
mod peers;
mod replication;
mod topics;
mod usage;

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;
use tokio::sync::{Mutex, oneshot};

pub use append::{Acknowledgement, Append, Stored};
pub use bell::Bell;
pub use control::{Joining, Outcomes};
pub use fetch::{FetchLimits, FetchTarget, Fetched};
pub use groups::{Asked, GroupHome};
pub use limits::Limits;
pub use offsets::OffsetQuery;
pub use replication::ReplicaStatus;
pub use usage::DirectoryUsage;

use crate::config::BrokerConfig;
use crate::ids::{BrokerId, BrokerRun, ClusterId, Incarnation, PartitionId, ShardId};
use crate::metadata::{ClusterImage, TopicDefinition};
use crate::peer::Credentials;
use crate::runtime::{Budget, Inbox, Mailbox, Runtime, mailbox};
use crate::storage::Store;
use control::Control;
use deletions::Deletions;
use groups::Coordinators;
use limits::CONNECTION_BYTES;
use partition::Partition;
use replication::{Agenda, Downlinks};

pub struct Shard<R: Runtime> {
    pub runtime: R,
    pub id: ShardId,
    pub config: Arc<BrokerConfig>,
    /// Charged while a request arrives. Apart from `requests`, so that a stalled one holds up no
    /// request that is already whole.
    pub arriving: Rc<Budget>,
    /// Charged from then until its reply is ready.
    pub requests: Rc<Budget>,
    /// Charged from then until the reply has been sent.
    pub replies: Rc<Budget>,
    /// Charged for a read that has brought several requests, until the last has its reply.
    pub read_ahead: Rc<Budget>,
    /// Charged for the partitions that fetches keep in their sessions, or wait for.
    pub sessions: Rc<Budget>,
    /// Held while a reply is made whose size follows from what is stored, and not from its request.
    pub survey_turn: Mutex<()>,
    /// The same for metadata, which must not wait for a survey that waits for a replica.
    pub metadata_turn: Mutex<()>,
    /// Held while a batch is checked that decompresses to far more than its size.
    pub inflation_turn: Mutex<()>,
    /// Charged for the requests that have that turn, or wait for it.
    pub inflating: Rc<Budget>,
    pub limits: Limits,
    /// The clients' connections that this shard serves.
    connections: Cell<usize>,
    mailboxes: Arc<[Mailbox<Self>]>,
    run: Cell<BrokerRun>,
    /// In a cluster only.
    pub credentials: OnceCell<Credentials>,
    /// What clients are told, and their requests are routed by. Every shard has acted on it.
    image: RefCell<Rc<ClusterImage>>,
    /// What this shard has acted on, or is acting on.
    latest_image: RefCell<Rc<ClusterImage>>,
    /// One for each data directory.
    stores: RefCell<Vec<Rc<Store<R>>>>,
    partitions: RefCell<FxHashMap<PartitionId, Rc<Partition<R>>>>,
    deletions: Deletions,
    coordinators: Coordinators<R>,
    agenda: Rc<Agenda<R>>,
    downlinks: Downlinks<R>,
    stopping: Cell<bool>,
    /// On the first shard only. Its own tasks keep it alive.
    control: OnceCell<Weak<Control<R>>>,
}

/// A shard's place in its broker, before a core has taken it.
pub struct Seat<R: Runtime> {
    id: ShardId,
    config: Arc<BrokerConfig>,
    limits: Limits,
    mailboxes: Arc<[Mailbox<Shard<R>>]>,
    inbox: Inbox<Shard<R>>,
}

impl<R: Runtime> Seat<R> {
    /// One seat for each CPU of `config`.
    pub fn all(config: &Arc<BrokerConfig>, limits: Limits) -> Vec<Self> {
        let (mailboxes, inboxes): (Vec<_>, Vec<_>) = config.cpus.iter().map(|_| mailbox()).unzip();
        let mailboxes: Arc<[_]> = mailboxes.into();
        let seat = |(id, inbox)| {
            let (config, mailboxes) = (config.clone(), mailboxes.clone());
            Self { id: ShardId(id), config, limits, mailboxes, inbox }
        };
        inboxes.into_iter().enumerate().map(seat).collect()
    }

    /// Makes an empty shard on the calling core, which from now on runs its messages.
    pub fn occupy(self, runtime: R) -> Rc<Shard<R>> {
        let (no_cluster, settings) = (ClusterId(uuid::Uuid::nil()), self.config.settings.clone());
        let no_image = Rc::new(ClusterImage::new(no_cluster, BrokerId::NOBODY, settings));
        let shard = Rc::new(Shard {
            runtime,
            id: self.id,
            config: self.config,
            arriving: Budget::new(self.limits.request_bytes),
            requests: Budget::new(self.limits.request_bytes),
            replies: Budget::new(self.limits.reply_bytes),
            read_ahead: Budget::new(self.limits.read_ahead_bytes),
            sessions: Budget::new(self.limits.session_bytes),
            survey_turn: Mutex::new(()),
            metadata_turn: Mutex::new(()),
            inflation_turn: Mutex::new(()),
            inflating: Budget::new(self.limits.request_bytes / 2),
            limits: self.limits,
            connections: Cell::new(0),
            mailboxes: self.mailboxes,
            run: Cell::new(BrokerRun { id: BrokerId::NOBODY, incarnation: Incarnation(0) }),
            credentials: OnceCell::new(),
            image: RefCell::new(no_image.clone()),
            latest_image: RefCell::new(no_image),
            stores: RefCell::default(),
            partitions: RefCell::default(),
            deletions: Deletions::default(),
            coordinators: Coordinators::new(self.limits.group_bytes),
            agenda: Agenda::new(),
            downlinks: Downlinks::default(),
            stopping: Cell::new(false),
            control: OnceCell::new(),
        });
        shard.runtime.spawn(self.inbox.deliver_to(shard.clone(), shard.runtime.clone()));
        shard
    }
}

impl<R: Runtime> Shard<R> {
    pub fn broker_id(&self) -> BrokerId {
        self.run().id
    }

    pub fn run(&self) -> BrokerRun {
        self.run.get()
    }

    pub fn image(&self) -> Rc<ClusterImage> {
        self.image.borrow().clone()
    }

    pub fn shard_count(&self) -> usize {
        self.mailboxes.len()
    }

    /// Notes connections that have come or gone. The caches give way to them.
    pub fn count_connections(&self, change: isize) {
        self.connections.update(|count| count.strict_add_signed(change));
        let (bytes, stores) = (self.connections.get() * CONNECTION_BYTES, self.stores.borrow());
        stores.iter().for_each(|store| store.make_way_for(bytes / stores.len()));
    }

    /// The shard that owns one of a topic's partitions.
    pub fn owner(&self, topic: &TopicDefinition, partition: i32) -> ShardId {
        ShardId::of_slot(topic.partitions[partition as usize].slot, self.shard_count())
    }

    /// Has `message` run on a shard, after all that this one has posted there before.
    pub async fn post(
        self: &Rc<Self>,
        to: ShardId,
        message: impl FnOnce(&Rc<Self>) + Send + 'static,
    ) {
        if to == self.id { message(self) } else { self.mailboxes[to.0].send(message).await }
    }

    /// Runs `task` on a shard. Once begun it runs to its end, even if the caller goes away.
    pub async fn call<T: Send + 'static>(
        self: &Rc<Self>,
        to: ShardId,
        task: impl AsyncFnOnce(Rc<Self>) -> T + Send + 'static,
    ) -> T {
        let (reply, answer) = oneshot::channel();
        let start = move |shard: &Rc<Self>| {
            let there = shard.clone();
            shard.runtime.spawn(async move { _ = reply.send(task(there).await) });
        };
        self.post(to, start).await;
        answered(answer).await
    }

    /// Runs `task` on every shard at once.
    pub async fn call_all<T: Send + 'static>(
        self: &Rc<Self>,
        task: impl AsyncFnOnce(Rc<Self>) -> T + Clone + Send + 'static,
    ) -> Vec<T> {
        join_all((0..self.shard_count()).map(|to| self.call(ShardId(to), task.clone()))).await
    }

    /// Runs `task` for each item on its shard, `concurrency` at a time. The results are in no order.
    pub async fn call_each<T: Send + 'static, U: Send + 'static>(
        self: &Rc<Self>,
        work: ByShard<T>,
        concurrency: usize,
        task: impl AsyncFn(&Self, T) -> U + Copy + Send + 'static,
    ) -> impl Iterator<Item = U> {
        let calls = work.into_groups().map(|(to, items)| {
            self.call(to, async move |shard| {
                let tasks = stream::iter(items).map(|item| task(&shard, item));
                tasks.buffer_unordered(concurrency).collect::<Vec<_>>().await
            })
        });
        join_all(calls).await.into_iter().flatten()
    }

    fn latest_image(&self) -> Rc<ClusterImage> {
        self.latest_image.borrow().clone()
    }

    fn partition(&self, id: PartitionId) -> Result<Rc<Partition<R>>, ResponseError> {
        if self.stopping.get() {
            return Err(ResponseError::NotLeaderOrFollower);
        }
        self.partitions.borrow().get(&id).cloned().ok_or(ResponseError::UnknownTopicOrPartition)
    }
}

/// Partitions and what waits for them hold each other. Only a simulated process outlives its shards.
impl<R: Runtime> Drop for Shard<R> {
    fn drop(&mut self) {
        self.partitions.take().values().for_each(|partition| partition.retire());
        self.agenda.clear();
    }
}

/// Waits for another shard's answer. It fails to come only when the process is ending.
pub async fn answered<T>(answer: oneshot::Receiver<T>) -> T {
    match answer.await {
        Ok(answer) => answer,
        Err(_) => std::future::pending().await,
    }
}

/// Work sorted by the shard that must do it, so that a request costs one message to each.
pub struct ByShard<T>(smallvec::SmallVec<[(ShardId, Vec<T>); 2]>);

impl<T> Default for ByShard<T> {
    fn default() -> Self {
        Self(smallvec::SmallVec::new())
    }
}

impl<T> ByShard<T> {
    pub fn push(&mut self, shard: ShardId, item: T) {
        match self.0.iter_mut().find(|(id, _)| *id == shard) {
            Some((_, items)) => items.push(item),
            None => self.0.push((shard, vec![item])),
        }
    }

    /// The shard that has all of the work, if one does.
    pub fn only_shard(&self) -> Option<ShardId> {
        if let [(shard, _)] = self.0[..] { Some(shard) } else { None }
    }

    pub fn into_groups(self) -> impl Iterator<Item = (ShardId, Vec<T>)> {
        self.0.into_iter()
    }
}
