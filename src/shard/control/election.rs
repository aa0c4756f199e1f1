//! Keeps a cluster's broker in touch with the controller, and makes it the controller when that is
//! gone.

use std::time::Duration;

use futures_lite::FutureExt;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::host::Host;
use super::{Control, Route};
use crate::controller::{Contact, Move, PULSE_INTERVAL, Presence};
use crate::ids::{BrokerId, BrokerRun, ControllerEpoch};
use crate::metadata::zookeeper::Mandate;
use crate::metadata::{Broker, StoreError};
use crate::peer::{Channel, Message, PeerError, Purpose};
use crate::runtime::Runtime;

const TICK: Duration = Duration::from_millis(50);
/// A broker that finds no controller looks at every tick for this long, and then less often.
const HASTE: Duration = Duration::from_secs(2);
const POLL_PATIENCE: Duration = Duration::from_millis(250);

impl<R: Runtime> Control<R> {
    /// Reads who holds the office, and claims it when that is due.
    pub(super) async fn watch_controller(&self) {
        let (membership, runtime) = (self.membership(), &self.shard.runtime);
        let is_in_touch = || membership.succession.borrow().contact() == Contact::Good;
        let mut last_in_touch = runtime.now();
        loop {
            if let Some(reign) = membership.reached(membership.registry.reign().await) {
                membership.succession.borrow_mut().observe(reign, runtime.now());
                self.changed.notify_waiters();
                if self.seek_office().await {
                    last_in_touch = runtime.now();
                }
            }
            if is_in_touch() {
                self.within(PULSE_INTERVAL, || !is_in_touch()).await;
                last_in_touch = runtime.now();
            } else if runtime.now() - last_in_touch < HASTE {
                runtime.sleep(TICK).await;
            } else {
                // Cut off from the controller, it can still learn that it leads nothing any more.
                self.catch_up().await;
                runtime.sleep(5 * TICK).await;
            }
        }
    }

    /// Keeps a session with whichever other broker holds the office.
    pub(super) async fn attend_controller(&self) {
        let membership = self.membership();
        let holder = || {
            let succession = membership.succession.borrow();
            let is_another = |holder: &&Broker| holder.id != membership.me.id;
            succession.holder().filter(is_another).filter(|_| self.host().is_none()).cloned()
        };
        let mut complained_of = None;
        loop {
            self.until(|| holder().is_some()).await;
            let Some(controller) = holder() else { continue };
            let run = controller.run();
            let is_outdated = || holder().as_ref().map(Broker::run) != Some(run);
            let error = self.attend(&controller, is_outdated).await.err();
            let is_refused = error.as_ref().is_some_and(PeerError::is_refused);
            let contact = if is_refused { Contact::Ended } else { Contact::Lost };
            let was_in_touch = membership.succession.borrow().contact() == Contact::Good;
            membership.succession.borrow_mut().note_contact(run, contact);
            self.changed.notify_waiters();
            if !is_outdated() && (complained_of.replace(run) != Some(run) || was_in_touch) {
                let cause = error.map_or("it is silent".into(), |error| error.to_string());
                tracing::info!("no contact with the controller, broker {}: {cause}", run.id);
            }
            if !was_in_touch {
                self.within(TICK, is_outdated).await;
            }
        }
    }

    pub(in crate::shard) async fn answer_poll(&self, channel: Channel<R>) -> Result<(), PeerError> {
        let answer = async {
            let Message::Poll { epoch } = channel.receive().await? else { return Ok(()) };
            let controller_is_gone = self.membership().succession.borrow().has_lost(epoch);
            channel.send(Message::Vote { controller_is_gone });
            channel.flush().await
        };
        let give_up = async {
            self.shard.runtime.sleep(4 * POLL_PATIENCE).await;
            Ok(())
        };
        answer.or(give_up).await
    }

    /// Returns whether this broker has been the controller meanwhile.
    async fn seek_office(&self) -> bool {
        let (membership, runtime) = (self.membership(), &self.shard.runtime);
        let (next, epoch, lost) = {
            let succession = membership.succession.borrow();
            let epoch = succession.epoch();
            let lost = succession.holder().map(Broker::run).filter(|_| succession.has_lost(epoch));
            (succession.next_move(&self.image.borrow(), runtime.now()), epoch, lost)
        };
        let is_due = match next {
            Move::Wait => false,
            Move::Poll { voters, needed } => self.poll(epoch, voters, needed).await,
            Move::Claim => true,
        };
        if !is_due {
            return false;
        }
        let claim = membership.registry.claim(epoch, &membership.me).await;
        let Some(mandate) = membership.reached(claim).flatten() else { return false };
        membership.succession.borrow_mut().note_claim(runtime.now());
        self.hold_office(mandate, lost).await;
        true
    }

    /// Whether `needed` of the `voters` have lost the controller of `epoch` too.
    async fn poll(&self, epoch: ControllerEpoch, voters: Vec<BrokerId>, needed: usize) -> bool {
        let ask = async |id| {
            let endpoint = self.image.borrow().broker(id)?.peer_endpoint.clone();
            let channel = self.shard.dial(id, &endpoint, Purpose::Poll).await.ok()?;
            channel.send(Message::Poll { epoch });
            let vote = channel.receive().await.ok()?;
            matches!(vote, Message::Vote { controller_is_gone: true }).then_some(())
        };
        let votes: FuturesUnordered<_> = voters.into_iter().map(ask).collect();
        let ayes = votes.filter_map(std::future::ready).take(needed);
        ayes.take_until(self.shard.runtime.sleep(POLL_PATIENCE)).count().await == needed
    }

    async fn hold_office(&self, mandate: Mandate, lost_predecessor: Option<BrokerRun>) {
        let me = self.membership().me.run();
        tracing::info!("broker {} is the controller, in epoch {}", me.id, mandate.epoch());
        let host = Host::new(None);
        host.liveness.borrow_mut().note(me, Presence::Connected);
        lost_predecessor.inspect(|&run| host.liveness.borrow_mut().note(run, Presence::Closed));
        self.set_route(Some(Route::Local(host.clone())));
        self.keep_mandate(&host, mandate).or(self.watch_brokers(&host)).await;
        self.set_route(None);
        host.retire().await;
        tracing::info!("broker {} is no longer the controller", me.id);
    }

    /// Returns once another broker has claimed the office.
    async fn keep_mandate(&self, host: &Host<R>, mut mandate: Mandate) {
        let (membership, runtime) = (self.membership(), &self.shard.runtime);
        // A commit that fails drops the store. Only a new epoch rules out that it lands late.
        let has_store = || !host.store.try_lock().is_ok_and(|store| store.is_none());
        let mut has_newest = false;
        loop {
            let mut store = host.store.lock().await;
            if has_newest {
                self.restore_zookeeper(&mandate).await;
            }
            if !self.catch_up().await {
                // It gives no pulse meanwhile, so a broker that can read the metadata takes over.
                drop(store);
                runtime.sleep(2 * TICK).await;
                if membership.registry.reign().await.is_ok_and(|it| it.epoch > mandate.epoch()) {
                    return;
                }
                continue;
            }
            (*store, has_newest) = (Some(mandate.store()), true);
            drop(store);
            self.inform_subscribers(host);
            let _ = self.commit(host, |controller| controller.take_over(membership.me.id)).await;
            while has_store() {
                match mandate.pulse().await {
                    Err(StoreError::Deposed) => return,
                    Err(StoreError::Rewound) => host.retire().await,
                    Err(StoreError::Failed(error)) => _ = membership.reached::<()>(Err(error)),
                    Ok(()) => _ = membership.reached(Ok(())),
                }
                runtime.sleep(PULSE_INTERVAL).await;
            }
            mandate = loop {
                let claim = membership.registry.claim(mandate.epoch(), &membership.me).await;
                match membership.reached(claim) {
                    Some(Some(mandate)) => break mandate,
                    Some(None) => return,
                    None => runtime.sleep(2 * TICK).await,
                }
            };
        }
    }

    /// Fences the brokers that are gone, and gives leaderships back to those that have returned.
    async fn watch_brokers(&self, host: &Host<R>) {
        let config = &self.membership().config;
        let mut since_rebalance = Duration::ZERO;
        loop {
            self.shard.runtime.sleep(TICK).await;
            let live: Vec<_> = self.image.borrow().live_brokers().map(Broker::run).collect();
            let timeout = config.broker_session_timeout;
            let gone = host.liveness.borrow_mut().tick(TICK, timeout, &live);
            if !gone.is_empty() && self.commit(host, |it| it.fence(&gone)).await.is_ok() {
                gone.iter().for_each(|run| tracing::warn!("broker {} is gone", run.id));
            }
            since_rebalance += TICK;
            if let Some(interval) =
                config.preferred_leader_interval.filter(|it| since_rebalance >= *it)
            {
                since_rebalance = Duration::ZERO;
                let steady =
                    Vec::from_iter(host.liveness.borrow().steady(interval).map(|it| it.id));
                let _ = self.commit(host, |controller| controller.prefer_leaders(&steady)).await;
            }
        }
    }

    /// After a failure, catching up fails too, and this is tried again.
    async fn restore_zookeeper(&self, mandate: &Mandate) {
        let image = self.image.borrow().clone();
        if mandate.restore(&image).await.is_ok_and(|was_behind| was_behind) {
            tracing::warn!(
                "ZooKeeper had lost metadata, as after a restore from a backup. It has been given \
                 the controller's, up to commit {}",
                image.version
            );
        }
    }

    /// Reads the newest metadata from ZooKeeper, and says whether that has worked.
    async fn catch_up(&self) -> bool {
        let (membership, image) = (self.membership(), self.image.borrow().clone());
        let newer = membership.reached(membership.registry.catch_up(&image).await);
        newer.map(|newer| newer.map(|image| self.adopt(image))).is_some()
    }
}
