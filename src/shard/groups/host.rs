//! Drives one coordinator for one leadership of its partition: loads it, appends its records, holds
//! its replies until they are committed, and wakes it for its timeouts.

use std::cell::{Cell, RefCell};
use std::future::pending;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use kafka_protocol::ResponseError::{self, CoordinatorLoadInProgress, CoordinatorNotAvailable};
use tokio::sync::{Notify, oneshot};

use super::Asked;
use crate::coordinator::{Answer, Context, Coordinator, Effects};
use crate::ids::LeaderEpoch;
use crate::metadata::OFFSETS_TOPIC;
use crate::runtime::{Charge, Runtime};
use crate::shard::Shard;
use crate::shard::partition::{CommitObserver, CommitWaiter, Partition};
use crate::storage::ReadError;

/// Requests wait for a load during its first moments, since a refusal makes clients back off.
const LOAD_PATIENCE: Duration = Duration::from_millis(250);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);

type Reply<T> = oneshot::Sender<Result<T, ResponseError>>;
type Request<R> = Box<dyn FnOnce(&Rc<Host<R>>, &Shard<R>)>;

pub struct Host<R: Runtime> {
    pub epoch: LeaderEpoch,
    partition: Rc<Partition<R>>,
    state: RefCell<State<R>>,
    load_ended: Notify,
    /// When the host's task wakes by itself.
    alarm: Cell<Option<Instant>>,
    alarm_changed: Notify,
}

enum State<R: Runtime> {
    /// Has the requests that wait, until patience runs out.
    Loading(Option<Vec<Request<R>>>),
    Active(Box<Coordinator>, Charge),
    Discarded,
}

impl<R: Runtime> Host<R> {
    pub fn start(
        shard: &Rc<Shard<R>>,
        partition: Rc<Partition<R>>,
        epoch: LeaderEpoch,
    ) -> Rc<Self> {
        let host = Rc::new(Self {
            epoch,
            partition,
            state: RefCell::new(State::Loading(Some(Vec::new()))),
            load_ended: Notify::new(),
            alarm: Cell::new(None),
            alarm_changed: Notify::new(),
        });
        let (task, here) = (host.clone(), shard.clone());
        shard.runtime.spawn(async move {
            task.load(&here).await;
            task.keep_time(&here).await;
        });
        host
    }

    pub fn ask<T: 'static>(
        self: &Rc<Self>,
        shard: &Shard<R>,
        handler: impl FnOnce(&mut Coordinator, &Context<'_>) -> T + 'static,
    ) -> Asked<T> {
        let (reply, answer) = oneshot::channel();
        self.run(shard, handler, reply);
        Asked(answer)
    }

    pub fn run<T: 'static>(
        self: &Rc<Self>,
        shard: &Shard<R>,
        handler: impl FnOnce(&mut Coordinator, &Context<'_>) -> T + 'static,
        reply: Reply<T>,
    ) {
        if !self.is_in_office() {
            self.discard();
        }
        let mut state = self.state.borrow_mut();
        let (coordinator, charge) = match &mut *state {
            State::Active(coordinator, charge) => (coordinator, charge),
            State::Loading(Some(waiting)) => {
                return waiting.push(Box::new(|host, shard| host.run(shard, handler, reply)));
            }
            State::Loading(None) => return drop(reply.send(Err(CoordinatorLoadInProgress))),
            State::Discarded => return drop(reply.send(Err(CoordinatorNotAvailable))),
        };
        let (now, wall_clock_ms) = (shard.runtime.now(), shard.runtime.wall_clock_ms());
        let (image, is_frozen) = (&shard.latest_image(), self.partition.is_frozen());
        let all = &shard.coordinators;
        let (room_bytes, reserved_bytes) = (all.memory.available(), all.reserved_bytes());
        let context = Context { now, wall_clock_ms, image, is_frozen, room_bytes, reserved_bytes };
        let outcome = handler(coordinator, &context);
        charge.set(coordinator.bytes());
        all.warn_if_full(now);
        let Effects { batches, answers } = coordinator.take_effects();
        if coordinator.next_deadline().is_some_and(|due| self.alarm.get().is_none_or(|at| due < at))
        {
            self.alarm_changed.notify_one();
        }
        drop(state);

        let bytes = batches.iter().map(|batch| batch.len()).sum();
        for mut batch in batches {
            if self.partition.append(&mut batch, self.epoch, wall_clock_ms).is_err() {
                return self.discard();
            }
        }
        self.hold(shard, bytes, reply, outcome, answers);
    }

    /// Waits for the load's end, and for the commit of all that has been written.
    pub async fn settled(self: &Rc<Self>, shard: &Shard<R>) {
        while matches!(*self.state.borrow(), State::Loading(_)) {
            self.load_ended.notified().await;
        }
        if self.is_in_office() {
            let (reply, answer) = oneshot::channel();
            self.hold(shard, 0, reply, (), Vec::new());
            let _ = answer.await;
        }
    }

    /// The requests that wait for the load or for other members are told to find the coordinator anew.
    pub fn discard(&self) {
        self.state.replace(State::Discarded);
        self.load_ended.notify_waiters();
        self.alarm_changed.notify_one();
    }

    fn hold<T: 'static>(
        self: &Rc<Self>,
        shard: &Shard<R>,
        bytes: usize,
        reply: Reply<T>,
        outcome: T,
        answers: Vec<Answer>,
    ) {
        let replies = Cell::new(Some((reply, outcome, answers)));
        let observer = Rc::new(Held {
            host: self.clone(),
            replies,
            _written: shard.coordinators.writes.charge(bytes),
        });
        let end = self.partition.log.end_offset();
        let waiter = CommitWaiter { end, bytes, observer, ticket: 0 };
        self.partition.await_commit(waiter, shard.agenda.after(COMMIT_TIMEOUT));
    }

    fn is_in_office(&self) -> bool {
        self.partition.log.is_writable() && self.partition.leads_in() == Some(self.epoch)
    }

    async fn load(self: &Rc<Self>, shard: &Shard<R>) {
        let lose_patience = async {
            shard.runtime.sleep(LOAD_PATIENCE).await;
            self.go_on_as(State::Loading(None)).into_iter().for_each(|it| it(self, shard));
            pending().await
        };
        let waiting = match self.read_log(shard).or(lose_patience).await {
            Ok(coordinator) => {
                self.go_on_as(State::Active(coordinator, shard.coordinators.memory.charge(0)))
            }
            Err(cause) => {
                let index = self.partition.log.id().index;
                tracing::error!("the groups in {OFFSETS_TOPIC}-{index} are not available: {cause}");
                self.go_on_as(State::Discarded)
            }
        };
        self.ask(shard, Coordinator::activate);
        waiting.into_iter().for_each(|request| request(self, shard));
        self.load_ended.notify_waiters();
    }

    /// Returns the requests that have waited. A host that was discarded meanwhile stays so.
    fn go_on_as(&self, next: State<R>) -> Vec<Request<R>> {
        let mut state = self.state.borrow_mut();
        let State::Loading(waiting) = &mut *state else { return Vec::new() };
        let waiting = waiting.take().unwrap_or_default();
        *state = next;
        waiting
    }

    async fn read_log(self: &Rc<Self>, shard: &Shard<R>) -> Result<Box<Coordinator>, String> {
        let Partition { store, log, .. } = &*self.partition;
        loop {
            let mut coordinator = Box::new(Coordinator::new(shard.config.groups.clone()));
            // What is not committed yet will be, or the leadership ends first. Every reply waits for it.
            let (from, until) = (log.start_offset(), log.end_offset());
            match store.scan(log, from, until, |it| Ok(coordinator.replay_batch(it).err())).await {
                Ok(None) => return Ok(coordinator),
                Ok(Some(malformed)) => return Err(malformed),
                Err(ReadError::Corrupt)
                    if self.partition.has_followers() && self.is_in_office() =>
                {
                    self.await_mending(shard).await;
                }
                Err(_) => {
                    return Err("the partition cannot be read, for the reason given above".into());
                }
            }
        }
    }

    async fn await_mending(&self, shard: &Shard<R>) {
        let damage = self.partition.log.damage();
        loop {
            shard.runtime.sleep(LOAD_PATIENCE).await;
            if damage.is_empty() || self.partition.log.damage() != damage || !self.is_in_office() {
                return;
            }
        }
    }

    /// Ends when the coordinator is discarded.
    async fn keep_time(self: &Rc<Self>, shard: &Shard<R>) {
        loop {
            let deadline = match &*self.state.borrow() {
                State::Active(coordinator, _) => coordinator.next_deadline(),
                _ => return,
            };
            self.alarm.set(deadline);
            let ring = async {
                let Some(deadline) = deadline else { return pending().await };
                shard.runtime.sleep_until(deadline).await;
                self.ask(shard, Coordinator::advance);
            };
            ring.or(self.alarm_changed.notified()).await;
        }
    }
}

/// Sends its replies when it is dropped, which the partition does at the commit.
struct Held<R: Runtime, T> {
    host: Rc<Host<R>>,
    replies: Cell<Option<Replies<T>>>,
    _written: Charge,
}

/// The request's own, and those that it has brought about for others.
type Replies<T> = (Reply<T>, T, Vec<Answer>);

impl<R: Runtime, T> CommitObserver for Held<R, T> {
    fn failed(&self, _: usize, _: ResponseError) {
        let Some((reply, ..)) = self.replies.take() else { return };
        if !self.host.is_in_office() {
            return self.host.discard();
        }
        // Only followers are late. The records stay in the log, so the state still matches it.
        let _ = reply.send(Err(CoordinatorNotAvailable));
    }
}

impl<R: Runtime, T> Drop for Held<R, T> {
    fn drop(&mut self) {
        if let Some((reply, outcome, answers)) = self.replies.take() {
            answers.into_iter().for_each(|answer| answer());
            let _ = reply.send(Ok(outcome));
        }
    }
}
