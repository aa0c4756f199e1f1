//! A broker's dealings with the controller, on its first shard: the newest metadata, and the way to
//! whoever decides.
//!
//! A single node hosts the controller for good. In a cluster, `election` finds out who does; this
//! broker then is the `host`, or has a `session` with it.

mod election;
mod host;
mod membership;
mod producer_ids;
mod session;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_lite::FutureExt;
use kafka_protocol::ResponseError::{NotController, RequestTimedOut};
use tokio::sync::Notify;

pub use membership::Joining;

use super::Shard;
use crate::controller::{Command, Controller, Outcome};
use crate::ids::{MetadataVersion, ShardId};
use crate::metadata::{ClusterImage, MetadataStore};
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use host::Host;
use membership::{Membership, RETRY_DELAY};
use producer_ids::ProducerIds;
use session::Session;

pub(super) const HOST: ShardId = ShardId(0);
/// Longer than an election takes.
const CONTROLLER_PATIENCE: Duration = Duration::from_secs(5);
/// Deletions that come within this time share their checkpoints and their report.
const DELETION_REPORT_DELAY: Duration = Duration::from_secs(5);

pub type Outcomes = Vec<Result<Outcome, Refusal>>;

/// The outcomes, and the version of the metadata that has them.
type Decided = Result<(Outcomes, MetadataVersion), Refusal>;

pub struct Control<R: Runtime> {
    shard: Rc<Shard<R>>,
    /// The newest that is known to be committed. The shards follow at their own pace.
    image: RefCell<ClusterImage>,
    /// What all shards have.
    applied: Cell<MetadataVersion>,
    route: RefCell<Option<Route<R>>>,
    producer_ids: ProducerIds,
    /// `None` on a single node.
    membership: Option<Membership>,
    /// Any of the above may have changed.
    changed: Notify,
}

enum Route<R: Runtime> {
    Local(Rc<Host<R>>),
    Remote(Rc<Session<R>>),
}

impl<R: Runtime> Shard<R> {
    /// Makes this broker its own controller. The shards must have recovered.
    pub async fn control_alone(
        self: &Rc<Self>,
        store: Box<dyn MetadataStore>,
        registration: Command,
    ) -> Result<(), Refusal> {
        let (control, host) = (Control::start(self, None), Host::new(Some(store)));
        let begin = |controller: &mut Controller<'_>| {
            controller.execute(registration).map(|_| controller.take_over(self.broker_id()))
        };
        control.commit(&host, begin).await??;
        control.set_route(Some(Route::Local(host)));
        control.until_applied().await;
        // With ids in stock, producers can start even if the metadata's directory fails.
        control.stock_producer_ids(1).await?;
        let keeper = control.clone();
        self.runtime.spawn(async move { keeper.keep_spare_producer_ids().await });
        Ok(())
    }

    /// Has the controller decide `commands`, in one commit. On return that is durable, and in effect
    /// on every shard.
    pub async fn decide(
        self: &Rc<Self>,
        commands: Vec<Command>,
        validate_only: bool,
    ) -> Result<Outcomes, Refusal> {
        let any = |wanted: fn(&Command) -> bool| commands.iter().any(wanted);
        let creates = any(|command| matches!(command, Command::CreateTopic(_)));
        let deletes = any(|command| matches!(command, Command::DeleteTopic(_)));
        // A load tells a deleted topic's commits by its name, so that should stay free until then.
        if creates {
            self.call_all(async |shard| shard.settle_coordinators().await).await;
        }
        let submit =
            async move |first: Rc<Self>| first.control().submit(commands, validate_only).await;
        let outcomes = self.call(HOST, submit).await;
        if deletes {
            self.call_all(async |shard| shard.deletions.finished().await).await;
            self.call_all(async |shard| shard.settle_coordinators().await).await;
        }
        outcomes
    }

    /// As [`Self::decide`], for one command.
    pub async fn decide_one(self: &Rc<Self>, command: Command) -> Result<Outcome, Refusal> {
        self.decide(vec![command], false).await?.pop().expect("a command has an outcome")
    }

    /// Hands over what can be handed over, and waits for the metadata that is under way. No more
    /// follows.
    pub async fn stop_control(&self) {
        let control = self.control();
        control.leave().await;
        if let Some(Route::Local(host)) = control.set_route(None) {
            host.retire().await;
        }
        control.until_applied().await;
    }

    pub(super) fn control(&self) -> Rc<Control<R>> {
        self.control
            .get()
            .and_then(Weak::upgrade)
            .expect("control begins before any connection is served")
    }
}

impl<R: Runtime> Control<R> {
    fn start(shard: &Rc<Shard<R>>, membership: Option<Membership>) -> Rc<Self> {
        let image = ClusterImage::clone(&shard.image());
        let control = Rc::new(Self {
            shard: shard.clone(),
            applied: Cell::new(image.version),
            image: RefCell::new(image),
            route: RefCell::new(None),
            producer_ids: ProducerIds::default(),
            membership,
            changed: Notify::new(),
        });
        assert!(shard.id == HOST && shard.control.set(Rc::downgrade(&control)).is_ok());
        shard.runtime.spawn(control.clone().publish_forever());
        shard.runtime.spawn(control.clone().report_deletions_forever());
        control
    }

    async fn submit(
        &self,
        commands: Vec<Command>,
        validate_only: bool,
    ) -> Result<Outcomes, Refusal> {
        self.within(CONTROLLER_PATIENCE, || self.route.borrow().is_some()).await;
        let (outcomes, version) = match (self.host(), self.session()) {
            (Some(host), _) => self.execute(&host, commands, validate_only).await?,
            (_, Some(session)) => session.request(&commands, validate_only).await?,
            _ => return Err(no_controller()),
        };
        self.until(|| self.applied.get() >= version).await;
        Ok(outcomes)
    }

    /// Every commit is in one order, so it does not matter who tells of it.
    fn adopt(&self, image: ClusterImage) {
        if image.version > self.version() {
            self.image.replace(image);
            self.changed.notify_waiters();
        }
    }

    /// No client hears of a partition before its owner has it, so a first produce never fails while
    /// the second succeeds.
    async fn publish_forever(self: Rc<Self>) {
        loop {
            self.until(|| self.version() > self.applied.get()).await;
            let image = self.image.borrow().clone();
            self.free_reused_names(&image).await;
            let failed = self.shard.failed_directories().await;
            let version = image.version;
            self.shard.call_all(async move |shard| shard.apply(image, &failed).await).await;
            self.shard.call_all(async |shard| _ = shard.image.replace(shard.latest_image())).await;
            self.applied.set(version);
            self.changed.notify_waiters();
        }
    }

    /// A name's earlier partitions may have been on other shards than its new ones.
    async fn free_reused_names(&self, next: &ClusterImage) {
        let present = self.shard.image();
        let changes = next.changed_topics(&present).into_iter();
        let created = changes.filter_map(|(before, after)| after.filter(|_| before.is_none()));
        for name in created.filter(|topic| topic.reuses_name).map(|topic| topic.name.clone()) {
            self.shard.call_all(async move |shard| shard.deletions.finished_for(&name).await).await;
        }
    }

    /// Tells the controller of the deleted topics whose tombstones this broker no longer needs.
    async fn report_deletions_forever(self: Rc<Self>) {
        let shard = &self.shard;
        let held = || {
            let (image, me) = (shard.image(), shard.broker_id());
            Vec::from_iter(
                image.tombstones().filter(|it| it.holders.contains(&me)).map(|it| it.topic),
            )
        };
        loop {
            let seen = self.applied.get();
            self.until(|| self.applied.get() > seen).await;
            while !held().is_empty() {
                shard.runtime.sleep(DELETION_REPORT_DELAY).await;
                let report = Command::Cleaned(shard.run(), held());
                if shard
                    .call_all(async |it| it.forget_deleted_topics().await)
                    .await
                    .contains(&false)
                {
                    // A directory has failed. The next start reports them.
                    return;
                }
                if shard.decide_one(report).await.is_err() {
                    self.rest_after_failure().await;
                }
            }
        }
    }

    fn version(&self) -> MetadataVersion {
        self.image.borrow().version
    }

    fn host(&self) -> Option<Rc<Host<R>>> {
        if let Some(Route::Local(host)) = &*self.route.borrow() { Some(host.clone()) } else { None }
    }

    fn session(&self) -> Option<Rc<Session<R>>> {
        if let Some(Route::Remote(it)) = &*self.route.borrow() { Some(it.clone()) } else { None }
    }

    fn set_route(&self, route: Option<Route<R>>) -> Option<Route<R>> {
        self.changed.notify_waiters();
        self.route.replace(route)
    }

    async fn until(&self, condition: impl Fn() -> bool) {
        while !condition() {
            self.changed.notified().await;
        }
    }

    async fn until_applied(&self) {
        let version = self.version();
        self.until(|| self.applied.get() >= version).await;
    }

    /// A single node logs each failure, and its disk does not come back as ZooKeeper does.
    async fn rest_after_failure(&self) {
        let delay = if self.membership.is_some() { RETRY_DELAY } else { Duration::from_secs(60) };
        self.shard.runtime.sleep(delay).await;
    }

    async fn within(&self, patience: Duration, condition: impl Fn() -> bool) {
        self.until(condition).or(self.shard.runtime.sleep(patience)).await;
    }
}

fn no_controller() -> Refusal {
    Refusal::new(NotController, "This broker reaches no controller that reaches ZooKeeper.")
}

fn outcome_unknown() -> Refusal {
    Refusal::new(RequestTimedOut, "The controller or ZooKeeper went away; it may have been done.")
}
