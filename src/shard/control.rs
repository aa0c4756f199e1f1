//! Hosts the controller on the first shard: commits what it decides, and publishes the result.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use tokio::sync::Mutex;

use super::Shard;
use crate::controller::{Command, Controller, Outcome};
use crate::ids::{ProducerId, ShardId};
use crate::metadata::{Change, ClusterImage, MetadataStore};
use crate::refusal::Refusal;
use crate::runtime::Runtime;

const HOST: ShardId = ShardId(0);

pub struct ControllerHost {
    /// Held from a decision until every shard has its result.
    store: Mutex<Box<dyn MetadataStore>>,
    /// Reserved, and not yet handed out.
    producer_ids: RefCell<Range<i64>>,
}

impl<R: Runtime> Shard<R> {
    pub fn host_controller(&self, store: Box<dyn MetadataStore>) {
        let host = ControllerHost { store: Mutex::new(store), producer_ids: RefCell::new(0..0) };
        assert!(self.id == HOST && self.controller.set(host).is_ok());
    }

    /// Has the controller decide something. On return it is durable, and in effect on every shard.
    pub async fn decide(
        self: &Rc<Self>,
        commands: Vec<Command>,
        validate_only: bool,
    ) -> Result<Vec<Result<Outcome, Refusal>>, Refusal> {
        let decision = move |controller: &mut Controller<'_>| {
            let outcomes = commands.into_iter().map(|it| controller.execute(it)).collect();
            if validate_only {
                controller.discard();
            }
            outcomes
        };
        self.call(HOST, async move |host| host.decide_here(decision).await).await
    }

    pub async fn new_producer_id(self: &Rc<Self>) -> Result<ProducerId, Refusal> {
        let take = async |shard: Rc<Self>| {
            let ids = &shard.host().producer_ids;
            loop {
                if let Some(id) = ids.borrow_mut().next() {
                    return Ok(ProducerId(id));
                }
                // Of those that queued up for a block, only the first reserves one.
                let reserve = |controller: &mut Controller<'_>| {
                    ids.borrow().is_empty().then(|| controller.execute(Command::ReserveProducerIds))
                };
                if let Some(Ok(Outcome::ProducerIds(block))) = shard.decide_here(reserve).await? {
                    ids.replace(block);
                }
            }
        };
        self.call(HOST, take).await
    }

    /// Waits for a decision that is under way, and lets no other begin.
    pub async fn stop_controller(&self) {
        std::mem::forget(self.host().store.lock().await);
    }

    fn host(&self) -> &ControllerHost {
        self.controller.get().expect("the controller starts before any client is served")
    }

    pub async fn decide_here<T>(
        self: &Rc<Self>,
        decision: impl FnOnce(&mut Controller<'_>) -> T,
    ) -> Result<T, Refusal> {
        let mut store = self.host().store.lock().await;
        let random = || self.runtime.random();
        let mut controller = Controller::new(
            (*self.image()).clone(),
            &self.config,
            &random,
            self.runtime.wall_clock_ms(),
        );
        let outcome = decision(&mut controller);
        if let Some((changes, image)) = controller.finish() {
            // A load tells a deleted topic's commits by its name, so that must stay free until then.
            if changes.iter().any(|change| matches!(change, Change::CreateTopic(_))) {
                self.call_all(async |shard| shard.settle_coordinators().await).await;
            }
            store.commit(&changes, &image).await.map_err(|error| {
                tracing::error!("{error}");
                let message = "The metadata could not be written; see the broker's log.";
                Refusal::new(ResponseError::KafkaStorageError, message)
            })?;
            self.publish(changes.into(), image).await;
        }
        Ok(outcome)
    }

    /// No client hears of a partition before its owner has it, so a first produce never fails while
    /// the second succeeds.
    async fn publish(self: &Rc<Self>, changes: Arc<[Change]>, image: ClusterImage) {
        let deletes = changes.iter().any(|change| matches!(change, Change::DeleteTopic(_)));
        let (next, failed) = (image.clone(), self.failed_directories().await);
        self.call_all(async move |shard| {
            shard.apply(&changes, &next, &failed).await;
            shard.follow_leadership(&next);
        })
        .await;
        self.call_all(async move |shard| *shard.image.borrow_mut() = Rc::new(image)).await;
        if deletes {
            self.call_all(async |shard| shard.purge_commits().await).await;
        }
    }
}
