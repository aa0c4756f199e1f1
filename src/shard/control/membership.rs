//! A broker's life in a cluster: it registers with the controller, stays enrolled in ZooKeeper, and
//! hands its partitions over before it stops.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;

use super::Control;
use crate::config::ClusterConfig;
use crate::controller::{Command, Outcome, Succession};
use crate::metadata::zookeeper::{EnrolError, Registry};
use crate::metadata::{Broker, Standing};
use crate::runtime::Runtime;
use crate::shard::Shard;

pub const RETRY_DELAY: Duration = Duration::from_millis(100);
const ENROLMENT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a stop waits for followers to catch up, where it would else take partitions down.
const DRAIN_PATIENCE: Duration = Duration::from_secs(30);

/// What a recovered broker needs to take its place in a cluster.
pub struct Joining {
    pub config: ClusterConfig,
    pub registry: Registry,
    pub me: Broker,
    /// Sent at first, and whenever the controller has given this broker up.
    pub registration: Command,
}

pub struct Membership {
    pub config: ClusterConfig,
    pub registry: Registry,
    pub me: Broker,
    pub succession: RefCell<Succession>,
    stage: Cell<Stage>,
    zookeeper_is_away: Cell<bool>,
    /// Why this broker must not go on.
    displacement: RefCell<Option<String>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Serving,
    Draining,
    Left,
}

impl Membership {
    /// Logs when ZooKeeper goes away and when it is back, rather than each failure.
    pub fn reached<T>(&self, outcome: io::Result<T>) -> Option<T> {
        match (&outcome, self.zookeeper_is_away.replace(outcome.is_err())) {
            (Err(error), false) => tracing::warn!(
                "ZooKeeper does not answer: {error}. Leaders go on serving, but none can be \
                 elected and no topic changed"
            ),
            (Ok(_), true) => tracing::info!("ZooKeeper answers again"),
            _ => {}
        }
        outcome.ok()
    }
}

impl<R: Runtime> Shard<R> {
    /// Begins to take part in a cluster. The shards must have recovered.
    pub fn join(self: &Rc<Self>, Joining { config, registry, me, registration }: Joining) {
        let membership = Membership {
            succession: RefCell::new(Succession::new(me.run(), config.broker_session_timeout)),
            config,
            registry,
            me,
            stage: Cell::new(Stage::Serving),
            zookeeper_is_away: Cell::new(false),
            displacement: RefCell::new(None),
        };
        let control = Control::start(self, Some(membership));
        control.spawn_until_left(async |control| control.watch_controller().await);
        control.spawn_until_left(async |control| control.attend_controller().await);
        control.spawn_until_left(async |control| control.stay_enrolled().await);
        control.spawn_until_left(async |control| control.keep_spare_producer_ids().await);
        control.spawn_until_left(async move |control| control.stay_registered(registration).await);
    }

    /// Waits until every shard has metadata that counts this run of the broker in.
    pub async fn registered(&self) {
        let control = self.control();
        control.until(|| control.is_live()).await;
        control.until_applied().await;
    }

    /// Waits until another process has taken this broker's id, and says so.
    pub async fn displaced(&self) -> String {
        let control = self.control();
        let reason = || control.membership.as_ref()?.displacement.borrow().clone();
        control.until(|| reason().is_some()).await;
        reason().unwrap_or_default()
    }
}

impl<R: Runtime> Control<R> {
    pub(super) fn membership(&self) -> &Membership {
        self.membership.as_ref().expect("only a cluster's broker has peers")
    }

    pub(super) fn has_left(&self) -> bool {
        self.membership().stage.get() == Stage::Left
    }

    /// Without a controller this gives up soon, and the others find out by themselves.
    pub(super) async fn leave(&self) {
        let Some(membership) = &self.membership else { return };
        membership.stage.set(Stage::Draining);
        let (runtime, me) = (&self.shard.runtime, &membership.me);
        if membership.config.controlled_shutdown && self.is_live() && self.drain().await {
            let _ = self.shard.decide_one(Command::Leave(me.run())).await;
        }
        membership.stage.set(Stage::Left);
        self.changed.notify_waiters();
        async { _ = membership.registry.withdraw(me).await }
            .or(runtime.sleep(5 * RETRY_DELAY))
            .await;
    }

    /// Returns whether the controller has answered.
    async fn drain(&self) -> bool {
        let (runtime, me) = (&self.shard.runtime, self.shard.run());
        let (began, mut last_answer) = (runtime.now(), runtime.now());
        loop {
            match self.shard.decide_one(Command::Drain(me)).await {
                Ok(Outcome::Remaining(count @ 1..)) if runtime.now() - began > DRAIN_PATIENCE => {
                    tracing::warn!("{count} partitions lack other replicas that are in sync");
                    return true;
                }
                Ok(Outcome::Remaining(1..)) => last_answer = runtime.now(),
                Ok(_) => return true,
                // One try again covers a controller that was stopping too.
                Err(_) if runtime.now() - last_answer < 10 * RETRY_DELAY => {}
                Err(refusal) => {
                    tracing::warn!("stopping without a hand-over. {}", refusal.message);
                    return false;
                }
            }
            runtime.sleep(RETRY_DELAY).await;
        }
    }

    fn is_live(&self) -> bool {
        let image = self.image.borrow();
        let recorded = image.broker(self.shard.broker_id());
        recorded.is_some_and(|it| it.run() == self.shard.run() && it.standing != Standing::Gone)
    }

    async fn stay_registered(&self, registration: Command) {
        let (membership, me) = (self.membership(), self.shard.run());
        loop {
            self.until(|| !self.is_live() && self.route.borrow().is_some()).await;
            if membership.stage.get() != Stage::Serving {
                return;
            }
            let recorded = self.image.borrow().broker(me.id).cloned();
            if let Some(other) = recorded.filter(|it| it.incarnation > me.incarnation) {
                let (host, port) = (other.peer_endpoint.host, other.peer_endpoint.port);
                return self.displace(format!(
                    "broker.id {} has been taken by the broker at {host}:{port}; give each its own",
                    me.id
                ));
            }
            if self.shard.decide_one(registration.clone()).await.is_err() {
                self.shard.runtime.sleep(RETRY_DELAY).await;
            }
        }
    }

    async fn stay_enrolled(&self) {
        let membership = self.membership();
        loop {
            self.shard.runtime.sleep(ENROLMENT_INTERVAL).await;
            if let Err(EnrolError::Displaced(reason)) =
                membership.registry.stay_enrolled(&membership.me).await
            {
                return self.displace(reason);
            }
        }
    }

    fn displace(&self, reason: String) {
        self.membership().displacement.replace(Some(reason));
        self.changed.notify_waiters();
    }

    fn spawn_until_left(self: &Rc<Self>, task: impl AsyncFnOnce(&Self) + 'static) {
        let control = self.clone();
        self.shard.runtime.spawn(async move {
            control.until(|| control.has_left()).or(task(&control)).await;
        });
    }
}
