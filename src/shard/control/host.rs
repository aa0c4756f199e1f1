//! Hosts the controller: commits what it decides, and passes that on to the other brokers.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::FutureExt;
use kafka_protocol::ResponseError::{InvalidRequest, KafkaStorageError};
use tokio::sync::Mutex;

use super::{Control, Decided, no_controller, outcome_unknown};
use crate::controller::{Command, Controller, Liveness, Presence};
use crate::ids::{BrokerRun, MetadataVersion};
use crate::metadata::{Change, MetadataStore, StoreError, encode_changes};
use crate::peer::{Channel, Message, PeerError};
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::storage::is_out_of_space;

/// A client's change is answered once every broker shows it, or after this long.
const SPREAD_PATIENCE: Duration = Duration::from_secs(1);
/// A new controller commits before the others have found it. They need no snapshot for that.
const REMEMBERED_COMMITS: usize = 8;

pub struct Host<R: Runtime> {
    /// Held from a decision until it is committed. `None` while what the store holds is unknown.
    pub store: Mutex<Option<Box<dyn MetadataStore>>>,
    pub liveness: RefCell<Liveness>,
    subscribers: RefCell<BTreeMap<BrokerRun, Rc<Subscriber<R>>>>,
    /// Its last ones, encoded.
    commits: RefCell<VecDeque<(MetadataVersion, Bytes)>>,
}

struct Subscriber<R: Runtime> {
    channel: Channel<R>,
    sent: Cell<MetadataVersion>,
    applied: Cell<MetadataVersion>,
}

impl<R: Runtime> Host<R> {
    pub fn new(store: Option<Box<dyn MetadataStore>>) -> Rc<Self> {
        let (liveness, subscribers, commits) = Default::default();
        Rc::new(Self { store: Mutex::new(store), liveness, subscribers, commits })
    }

    /// Waits for a decision that is under way, and lets no other succeed.
    pub async fn retire(&self) {
        self.store.lock().await.take();
    }

    fn remember(&self, version: MetadataVersion, changes: &[Change]) {
        let mut commits = self.commits.borrow_mut();
        if commits.len() == REMEMBERED_COMMITS {
            commits.pop_front();
        }
        commits.push_back((version, encode_changes(changes).into()));
    }

    fn is_subscribed(&self, subscriber: &Rc<Subscriber<R>>) -> bool {
        let run = subscriber.channel.peer();
        self.subscribers.borrow().get(&run).is_some_and(|it| Rc::ptr_eq(it, subscriber))
    }
}

impl<R: Runtime> Control<R> {
    pub(super) async fn execute(
        &self,
        host: &Host<R>,
        commands: Vec<Command>,
        validate_only: bool,
    ) -> Decided {
        let is_for_a_client = commands.iter().any(Command::is_for_a_client);
        let decision = self.commit(host, |controller| {
            let outcomes = commands.into_iter().map(|it| controller.execute(it)).collect();
            if validate_only {
                controller.discard();
            }
            outcomes
        });
        let (outcomes, version) = (decision.await?, self.version());
        if is_for_a_client {
            let has_it = |subscriber: &Rc<Subscriber<R>>| subscriber.applied.get() >= version;
            let has_spread =
                || self.applied.get() >= version && host.subscribers.borrow().values().all(has_it);
            self.within(SPREAD_PATIENCE, has_spread).await;
        }
        Ok((outcomes, version))
    }

    pub(super) async fn commit<T>(
        &self,
        host: &Host<R>,
        decision: impl FnOnce(&mut Controller<'_>) -> T,
    ) -> Result<T, Refusal> {
        let mut slot = host.store.lock().await;
        let store = slot.as_mut().ok_or_else(no_controller)?;
        let (runtime, image) = (&self.shard.runtime, self.image.borrow().clone());
        let random = || runtime.random();
        let mut controller =
            Controller::new(image, &self.shard.config, &random, runtime.wall_clock_ms());
        let outcome = decision(&mut controller);
        let Some((changes, image)) = controller.finish() else { return Ok(outcome) };
        match store.commit(&changes, &image).await {
            Ok(()) => {}
            Err(error) if self.membership.is_none() => {
                tracing::error!("{error}");
                let message = match error {
                    StoreError::Failed(cause) if is_out_of_space(&cause) => {
                        "The broker's disk is full. Try again once there is room."
                    }
                    _ => "The metadata could not be written; see the broker's log.",
                };
                return Err(Refusal::new(KafkaStorageError, message));
            }
            Err(error) => {
                tracing::warn!("cannot commit the metadata: {error}");
                *slot = None;
                return Err(outcome_unknown());
            }
        }
        if self.membership.is_some() {
            host.remember(image.version, &changes);
        }
        self.adopt(image);
        self.inform_subscribers(host);
        Ok(outcome)
    }

    /// Gives each broker the commits that it lacks, or else all of the metadata.
    pub(super) fn inform_subscribers(&self, host: &Host<R>) {
        let (image, mut snapshot) = (self.image.borrow(), None::<Bytes>);
        for subscriber in host.subscribers.borrow().values() {
            let send = |version, is_snapshot, changes: &Bytes| {
                let changes = changes.clone();
                subscriber.channel.send(Message::Metadata { version, is_snapshot, changes });
                subscriber.sent.set(version);
            };
            for (version, changes) in &*host.commits.borrow() {
                if subscriber.sent.get().0 == version.0 - 1 {
                    send(*version, false, changes);
                }
            }
            if subscriber.sent.get() < image.version {
                let encode = || encode_changes(&image.as_changes()).into();
                send(image.version, true, snapshot.get_or_insert_with(encode));
            }
        }
    }

    /// Serves another broker's session, for as long as this one is the controller.
    pub(in crate::shard) async fn serve_session(
        self: &Rc<Self>,
        channel: Channel<R>,
    ) -> Result<(), PeerError> {
        // Others may read of this broker's claim before it has heard that the claim has succeeded.
        self.within(Duration::from_secs(1), || self.host().is_some() || self.has_left()).await;
        let Some(host) = self.host() else { return Ok(()) };
        let (run, unsubscribed) = (channel.peer(), MetadataVersion(u64::MAX));
        let (sent, applied) = (Cell::new(unsubscribed), Cell::new(MetadataVersion(0)));
        let subscriber = Rc::new(Subscriber { channel, sent, applied });

        let is_hosting = || self.host().is_some_and(|present| Rc::ptr_eq(&present, &host));
        // What replaced it may be a late word on an older connection, so the broker must call again.
        let is_replaced =
            || subscriber.sent.get() != unsubscribed && !host.is_subscribed(&subscriber);
        let obsolete = async {
            self.until(|| !is_hosting() || is_replaced()).await;
            Ok(Presence::Closed)
        };
        let silent = async { Ok(self.keep_alive(&subscriber.channel).await) };
        let end = obsolete.or(silent).or(self.take_requests(&host, &subscriber)).await;
        if host.is_subscribed(&subscriber) {
            host.subscribers.borrow_mut().remove(&run);
            host.liveness.borrow_mut().note(run, *end.as_ref().unwrap_or(&Presence::Closed));
            self.changed.notify_waiters();
        }
        end.map(drop)
    }

    async fn take_requests(
        self: &Rc<Self>,
        host: &Rc<Host<R>>,
        subscriber: &Rc<Subscriber<R>>,
    ) -> Result<Presence, PeerError> {
        let run = subscriber.channel.peer();
        loop {
            match subscriber.channel.receive().await? {
                Message::Subscribe { version } => {
                    subscriber.sent.set(version);
                    host.subscribers.borrow_mut().insert(run, subscriber.clone());
                    host.liveness.borrow_mut().note(run, Presence::Connected);
                    self.inform_subscribers(host);
                    self.changed.notify_waiters();
                }
                Message::Heartbeat { applied }
                    if subscriber.applied.replace(applied) != applied =>
                {
                    self.changed.notify_waiters();
                }
                Message::Request { id, validate_only, commands } => {
                    let (control, host, from) = (self.clone(), host.clone(), subscriber.clone());
                    self.shard.runtime.spawn(async move {
                        let decided = match serde_json::from_slice(&commands) {
                            Ok(commands) => control.execute(&host, commands, validate_only).await,
                            Err(error) => Err(unreadable(&error)),
                        };
                        let version = decided.as_ref().map_or(MetadataVersion(0), |it| it.1);
                        let outcomes = serde_json::to_vec(&decided.map(|(outcomes, _)| outcomes));
                        let outcomes = outcomes.expect("an outcome is plain data").into();
                        from.channel.send(Message::Response { id, version, outcomes });
                    });
                }
                _ => {}
            }
        }
    }
}

fn unreadable(error: &serde_json::Error) -> Refusal {
    let message = format!("The controller runs a release that cannot do this: {error}");
    Refusal::new(InvalidRequest, message)
}
