//! The connection on which one shard feeds its partitions' followers on one shard of another broker.
//!
//! Partitions with something to send queue up, and each turn sends what they have in as few frames
//! as it can. What is sent and not yet flushed is bounded by a window. Partitions that the follower
//! is catching up with go second, and have a smaller window of their own.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tokio::sync::Notify;

use crate::ids::{BrokerRun, LeaderEpoch, ShardId};
use crate::metadata::{Broker, ClusterImage, Endpoint};
use crate::peer::{Channel, Copied, Lead, Message, PeerError, Purpose};
use crate::replication::{Step, Ticket};
use crate::runtime::{Budget, Runtime, Signal};
use crate::shard::Shard;
use crate::shard::partition::Partition;
use crate::storage::{Origin, ReadError, Reading};

const MAX_COPY_BYTES: usize = 1 << 20;
const MAX_ENTRIES_A_FRAME: usize = 1024;
/// The follower keeps a copy of this size where it arrived, so it must not pin a frame of others.
const OWN_FRAME_BYTES: usize = 32 << 10;
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const REDIAL_DELAY: Duration = Duration::from_millis(100);

type Destination = (BrokerRun, ShardId);

pub struct Downlinks<R: Runtime>(RefCell<BTreeMap<Destination, Rc<Downlink<R>>>>);

impl<R: Runtime> Default for Downlinks<R> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<R: Runtime> Downlinks<R> {
    /// Closes those to the runs that `image` does not have alive, or all.
    pub fn close_unless_live(&self, image: Option<&ClusterImage>) {
        let is_live = |run| image.is_some_and(|it| it.live_brokers().any(|it| it.run() == run));
        let mut links = self.0.borrow_mut();
        let closed = links.extract_if(.., |(run, _), _| !is_live(*run));
        closed.for_each(|(_, link)| link.closed.notify_one());
    }

    /// Lets them see whether room has come free in their windows.
    pub(super) fn wake(&self) {
        let links = self.0.borrow();
        let waiting =
            links.values().filter(|link| link.lanes.iter().any(|it| !it.queue.borrow().is_empty()));
        waiting.for_each(|link| link.wake.raise());
    }
}

pub struct Downlink<R: Runtime> {
    run: BrokerRun,
    channel: RefCell<Option<Rc<Channel<R>>>>,
    /// For the partitions whose watermark waits for this follower, and for the others.
    lanes: [Lane<R>; 2],
    wake: Signal,
    closed: Notify,
}

struct Lane<R: Runtime> {
    queue: RefCell<VecDeque<Rc<Partition<R>>>>,
    window: Rc<Budget>,
}

/// A copy whose records are being read.
struct Order {
    epoch: LeaderEpoch,
    ticket: Ticket,
    origin: Origin,
    reading: Reading,
    window: Rc<Budget>,
}

impl<R: Runtime> Shard<R> {
    /// The link to the shard of `broker` that owns the partitions in `slot`.
    pub(super) fn downlink(self: &Rc<Self>, broker: &Broker, slot: u32) -> Rc<Downlink<R>> {
        let (run, to) = (broker.run(), ShardId::of_slot(slot, broker.shards));
        let open = || {
            let link = Rc::new(Downlink {
                run,
                channel: RefCell::new(None),
                lanes: [1, 2].map(|part| Lane {
                    queue: RefCell::default(),
                    window: Budget::new(self.limits.window_bytes / part),
                }),
                wake: Signal::default(),
                closed: Notify::new(),
            });
            let (shard, task, endpoint) =
                (self.clone(), link.clone(), broker.peer_endpoint.clone());
            self.runtime.spawn(async move {
                task.closed.notified().or(task.stay_connected(&shard, &endpoint, to)).await;
                task.channel.take();
                task.lanes.iter().for_each(|lane| drop(lane.queue.take()));
            });
            link
        };
        self.downlinks.0.borrow_mut().entry((run, to)).or_insert_with(open).clone()
    }
}

impl<R: Runtime> Downlink<R> {
    pub fn connected_run(&self) -> Option<BrokerRun> {
        self.channel.borrow().is_some().then_some(self.run)
    }

    pub fn queue(&self, partition: Rc<Partition<R>>, is_awaited: bool) {
        self.lanes[usize::from(!is_awaited)].queue.borrow_mut().push_back(partition);
        self.wake.raise();
    }

    async fn stay_connected(
        self: &Rc<Self>,
        shard: &Rc<Shard<R>>,
        endpoint: &Endpoint,
        to: ShardId,
    ) {
        let mut has_complained = false;
        loop {
            let error = match shard.dial(self.run.id, endpoint, Purpose::Replication(to)).await {
                // The metadata will tell of the new run, which gets a link of its own.
                Ok(channel) if channel.peer() != self.run => None,
                Ok(channel) => {
                    has_complained = false;
                    let channel = Rc::new(channel);
                    self.set_channel(shard, Some(channel.clone()));
                    let Err(error) = self
                        .send(shard, &channel)
                        .or(self.receive(shard, &channel))
                        .or(probe(shard, &channel))
                        .await;
                    self.set_channel(shard, None);
                    Some(error)
                }
                Err(error) => Some(error),
            };
            if let Some(error) = error.filter(|error| !error.is_routine() && !has_complained) {
                has_complained = true;
                tracing::warn!("cannot replicate to broker {}: {error}", self.run.id);
            }
            shard.runtime.sleep(REDIAL_DELAY).await;
        }
    }

    fn set_channel(&self, shard: &Shard<R>, channel: Option<Rc<Channel<R>>>) {
        self.channel.replace(channel);
        for partition in shard.partitions.borrow().values() {
            if partition.with_feed(self, |feed, _, _| feed.connect(self.connected_run())).is_some()
            {
                partition.feed_followers();
            }
        }
    }

    async fn receive(
        &self,
        shard: &Rc<Shard<R>>,
        channel: &Channel<R>,
    ) -> Result<Infallible, PeerError> {
        loop {
            let Message::Progress(reports) = channel.receive().await? else { continue };
            for progress in reports {
                let partition = shard.partitions.borrow().get(&progress.partition).cloned();
                if let Some(partition) = partition {
                    partition.on_progress(self, &progress);
                    shard.conclude_inquiry(&partition);
                }
            }
            self.wake.raise();
            shard.runtime.yield_if_due().await;
        }
    }

    async fn send(
        self: &Rc<Self>,
        shard: &Shard<R>,
        channel: &Channel<R>,
    ) -> Result<Infallible, PeerError> {
        loop {
            let is_drained = self.take_turn(shard, &mut Frames::new(channel));
            if is_drained { self.wake.raised().await } else { shard.runtime.yield_if_due().await }
        }
    }

    /// Returns whether there is nothing more that may be sent now.
    fn take_turn(self: &Rc<Self>, shard: &Shard<R>, frames: &mut Frames<'_, R>) -> bool {
        for _ in 0..MAX_ENTRIES_A_FRAME {
            let Some((partition, window)) = self.next_in_line() else { return true };
            partition.leave_queue(self);
            let (store, log) = (&partition.store, &partition.log);
            let step = partition.with_feed(self, |feed, epoch, marks| {
                Some((epoch, feed.next_step(marks, log.end_offset())?))
            });
            match step.flatten() {
                None => {}
                Some((epoch, Step::Lead { round })) => {
                    let (outline, is_inquiry) = (log.outline(), partition.leads_in().is_none());
                    frames.leads.push(Lead {
                        partition: log.id(),
                        epoch,
                        round,
                        outline,
                        is_inquiry,
                    });
                }
                Some((epoch, Step::Copy(ticket))) => {
                    let (origin, until) = log.origin(ticket.from);
                    let mut reading =
                        Reading::for_follower(ticket.from, until, copy_bytes(&window));
                    store.read_memory(log, &mut reading);
                    let is_ready = reading.is_done() || reading.next > ticket.from;
                    let order = Order { epoch, ticket, origin, reading, window };
                    match is_ready {
                        true => self.deliver(&partition, order, frames),
                        false => self.read_disk(shard, partition, order),
                    }
                }
            }
        }
        false
    }

    fn next_in_line(&self) -> Option<(Rc<Partition<R>>, Rc<Budget>)> {
        let mut open = self.lanes.iter().filter(|lane| lane.window.available() > 0);
        open.find_map(|lane| Some((lane.queue.borrow_mut().pop_front()?, lane.window.clone())))
    }

    fn read_disk(self: &Rc<Self>, shard: &Shard<R>, partition: Rc<Partition<R>>, mut order: Order) {
        let at_most = partition.store.bytes_from_at_most(&partition.log, order.ticket.from);
        let (link, room) =
            (self.clone(), order.window.charge(at_most.min(copy_bytes(&order.window))));
        shard.runtime.spawn(async move {
            let read = partition.store.read(&partition.log, &mut order.reading).await;
            drop(room);
            let Some(channel) = link.channel.borrow().clone() else { return };
            if read.is_ok() {
                return link.deliver(&partition, order, &mut Frames::new(&channel));
            }
            if read == Err(ReadError::Corrupt) {
                partition.yield_to(&link);
            }
            partition.with_feed(&link, |feed, epoch, _| {
                (epoch == order.epoch).then(|| feed.failed(order.ticket.round))
            });
        });
    }

    fn deliver(&self, partition: &Partition<R>, order: Order, frames: &mut Frames<'_, R>) {
        let Order { epoch, ticket, origin, reading, window } = order;
        let (until, bytes) = (reading.next, reading.records.bytes());
        let marks = partition.with_feed(self, |feed, current, marks| {
            (current == epoch).then(|| feed.sent(ticket, until, marks, window.charge(bytes)))?
        });
        let Some(marks) = marks.flatten() else { return };
        let copy = Copied {
            partition: partition.log.id(),
            epoch,
            round: ticket.round,
            from: ticket.from,
            until,
            watermark: marks.watermark,
            log_start: marks.log_start,
            deleted_below: marks.deleted_below,
            origin,
            batches: reading.records.parts().into(),
        };
        frames.push(copy, bytes);
        partition.feed_followers();
    }
}

/// Has TCP find out when an idle connection is cut, so that idle partitions learn of that too.
async fn probe<R: Runtime>(
    shard: &Shard<R>,
    channel: &Channel<R>,
) -> Result<Infallible, PeerError> {
    loop {
        shard.runtime.sleep(PROBE_INTERVAL).await;
        if channel.unsent_bytes() == 0 {
            channel.send(Message::Copy(Vec::new()));
        }
    }
}

fn copy_bytes(window: &Budget) -> usize {
    MAX_COPY_BYTES.min(window.limit() / 4)
}

/// Gathers entries into frames, and sends the last when it is dropped.
struct Frames<'a, R: Runtime> {
    channel: &'a Channel<R>,
    leads: Vec<Lead>,
    copies: Vec<Copied>,
    bytes: usize,
}

impl<'a, R: Runtime> Frames<'a, R> {
    fn new(channel: &'a Channel<R>) -> Self {
        Self { channel, leads: Vec::new(), copies: Vec::new(), bytes: 0 }
    }

    fn push(&mut self, copy: Copied, bytes: usize) {
        let goes_alone = bytes >= OWN_FRAME_BYTES;
        if goes_alone {
            self.send_copies();
        }
        self.copies.push(copy);
        self.bytes += bytes;
        if goes_alone || self.bytes >= MAX_COPY_BYTES {
            self.send_copies();
        }
    }

    fn send_copies(&mut self) {
        if !self.copies.is_empty() {
            self.bytes = 0;
            self.channel.send(Message::Copy(std::mem::take(&mut self.copies)));
        }
    }
}

impl<R: Runtime> Drop for Frames<'_, R> {
    fn drop(&mut self) {
        self.send_copies();
        if !self.leads.is_empty() {
            self.channel.send(Message::Lead(std::mem::take(&mut self.leads)));
        }
    }
}
