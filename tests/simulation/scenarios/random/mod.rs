//! Clients of every kind work at random, while the broker is killed, stopped and deprived of power.
//!
//! Each kind of client is a function that does one round of work on a [`Stage`].

mod admin;
mod audit;
mod consumers;
mod producers;
mod shrinking;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use futures_util::future::join_all;
use kafka_protocol::ResponseError::{
    CoordinatorLoadInProgress, KafkaStorageError, NotLeaderOrFollower, UnknownTopicId,
    UnknownTopicOrPartition,
};

use crate::broker::{Broker, DATA, MORE_DATA};
use crate::client::{Client, Failure, Outcome};
use crate::machine::{Step, World, simulate};
use crate::model::{Model, Partition, Topic};

const QUICK_SEEDS: Range<u64> = 0..32;
const RUNS_A_SEED: usize = 8;

#[test]
fn random_operations_and_crashes_break_no_promise() {
    for_each_seed(QUICK_SEEDS, run);
}

/// `CORELOG_SEEDS` takes the place of `quick`.
pub fn for_each_seed(quick: Range<u64>, run: impl Fn(u64) -> u32) {
    let seeds = std::env::var("CORELOG_SEEDS").map_or(quick, |text| {
        let number = |text: &str| text.parse().expect("CORELOG_SEEDS is like 17 or 100..200");
        match text.split_once("..") {
            Some((first, end)) => number(first)..number(end),
            None => number(&text)..number(&text) + 1,
        }
    });
    let fails = |&seed: &u64| catch_unwind(AssertUnwindSafe(|| run(seed))).is_err();
    let failed: Vec<_> = seeds.filter(fails).collect();
    assert!(failed.is_empty(), "these seeds failed, and CORELOG_SEEDS repeats one: {failed:?}");
}

#[test]
fn a_run_replays_exactly_from_its_seed() {
    let histories = [1, 2].map(run);
    assert_eq!([1, 2].map(run), histories);
    assert_ne!(histories[0], histories[1]);
}

#[test]
fn a_disk_that_ignores_flushes_is_caught() {
    for seed in QUICK_SEEDS.take(3) {
        let test = async |world| {
            let stage = Stage::new(world);
            stage.broker.disk.ignores_flushes.set(true);
            stage.play().await;
        };
        assert!(catch_unwind(|| simulate(seed, test)).is_err(), "seed {seed} noticed nothing");
    }
}

fn run(seed: u64) -> u32 {
    simulate(seed, async |world| Stage::new(world).play().await)
}

struct Stage {
    world: Rc<World>,
    broker: Rc<Broker>,
    model: Model,
    /// The longest wait between a client's rounds.
    think_time: Duration,
    largest_batch_bytes: usize,
    /// Clients begin no round before this.
    idle_until: Cell<Instant>,
    over: Cell<bool>,
}

/// One partition of one topic. While any is held, the topic's name is not used again.
#[derive(Clone)]
struct Target {
    topic: Rc<Topic>,
    index: usize,
}

impl Target {
    fn model(&self) -> &RefCell<Partition> {
        &self.topic.partitions[self.index]
    }

    fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self.model(), other.model())
    }
}

impl Stage {
    fn new(world: Rc<World>) -> Rc<Self> {
        let broker = Broker::new(&world);
        broker.set_directories(&[DATA, MORE_DATA][..world.between(1..=2)]);
        Rc::new(Self {
            broker,
            model: Model::default(),
            think_time: Duration::from_millis(world.scale(50..=1000) as u64),
            largest_batch_bytes: world.pick(&[300, 5 << 10, 60 << 10, 600 << 10]),
            idle_until: Cell::new(world.now()),
            over: Cell::new(false),
            world,
        })
    }

    async fn play(self: Rc<Self>) {
        let (mut names, mut producers) = (admin::Names::default(), Vec::new());
        producers.resize_with(2, producers::Idempotent::default);
        let mut clients = Vec::new();
        clients.push(self.cast(async move |stage| admin::round(stage, &mut names).await));
        clients.push(self.cast(consumers::search));
        for mut producer in producers {
            clients.push(self.cast(async move |stage| producer.round(stage).await));
            clients.push(self.cast(producers::plain_round));
            clients.push(self.cast(consumers::follow));
        }
        for _ in 0..RUNS_A_SEED {
            self.start().await;
            self.let_run().await;
            self.end_run().await;
        }
        self.start().await;
        self.over.set(true);
        join_all(clients).await;
        audit::finale(&self).await;
    }

    /// Has a client do round after round. The future ends after its last.
    fn cast(
        self: &Rc<Self>,
        mut round: impl AsyncFnMut(&Self) + 'static,
    ) -> futures_lite::future::BoxedLocal<()> {
        let stage = self.clone();
        let client = async move {
            while !stage.over.get() {
                round(&stage).await;
                stage.world.pause(stage.think_time).await;
                stage.world.sleep_until(stage.idle_until.get()).await;
            }
        };
        self.world.spawn(self.world.new_process(), client).boxed_local()
    }

    /// Starts the broker, with crashes during its recovery.
    async fn start(&self) {
        loop {
            if self.world.one_in(2) {
                self.broker.set_shards(self.world.between(1..=4));
            }
            self.broker.draw_limits();
            match self.perhaps_interrupted(self.broker.start()).await {
                Some(outcome) => return outcome.expect("a crash is no reason to refuse a start"),
                None => self.crash(),
            }
        }
    }

    async fn let_run(&self) {
        let world = &self.world;
        audit::nothing_is_set_aside(self);
        if world.one_in(3) {
            audit::everything_is_there(self).await;
        }
        self.busy_time().await;
        if world.one_in(4) {
            let idle = Duration::from_millis(world.scale(1000..=60_000) as u64);
            self.idle_until.set(world.now() + idle);
            world.sleep(idle).await;
            self.busy_time().await;
        }
        if world.one_in(6) {
            let path_part = world.pick(&["", "", ".log", "journal", "metadata", "index", "-0"]);
            self.broker.fail_writes(path_part, world.scale(1..=1000));
            self.busy_time().await;
        }
    }

    async fn busy_time(&self) {
        let steps = async {
            self.broker.disk.steps(&Step::ALL, self.world.scale(16..=1000)).await;
            self.broker.disk.steps(&[self.world.pick(&Step::ALL)], 1).await;
        };
        steps.or(self.world.sleep(Duration::from_secs(2))).await;
    }

    async fn end_run(&self) {
        let troubles = self.broker.troubles();
        if self.world.one_in(3)
            && let Some(outcome) = self.perhaps_interrupted(self.broker.stop()).await
            && !troubles.writes_fail.get()
        {
            outcome.expect("a stop succeeds");
            audit::segments_are_whole(self);
        }
        self.crash();
    }

    /// Often gives up on `work`, after some steps on the disk.
    async fn perhaps_interrupted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (world, broker) = (&self.world, &self.broker);
        match world.between(1..=3) {
            1 => broker.for_steps(&Step::ALL, world.scale(4..=250), work).await,
            2 => broker.for_steps(&[world.pick(&Step::ALL)], world.scale(1..=30), work).await,
            _ => Some(work.await),
        }
    }

    fn crash(&self) {
        if self.world.one_in(2) { self.broker.kill() } else { self.broker.cut_power() }
    }

    /// Between one and `most` distinct partitions, or none if there is no topic.
    fn some_targets(&self, most: usize) -> Vec<Target> {
        let mut all = self.all_targets();
        let count = self.world.scale(1..=most).min(all.len());
        (0..count).map(|_| all.swap_remove(self.world.between(0..=all.len() - 1))).collect()
    }

    fn all_targets(&self) -> Vec<Target> {
        let topics = self.model.topics.borrow();
        let partitions = topics.iter().flat_map(|topic| {
            (0..topic.partitions.len()).map(|index| Target { topic: topic.clone(), index })
        });
        partitions.collect()
    }
}

/// The result, or `None` after a failure that the broker had a reason for.
#[track_caller]
fn excused<T>(outcome: Outcome<T>, client: &Client, topic: Option<&Topic>) -> Option<T> {
    let Err(failure) = outcome else { return outcome.ok() };
    let has_reason = match failure {
        Failure::Closed => client.troubles.ended.get(),
        Failure::Refused(NotLeaderOrFollower) => client.troubles.stopping.get(),
        Failure::Refused(KafkaStorageError) => client.troubles.writes_fail.get(),
        // What a producer is told when no ids can be reserved.
        Failure::Refused(CoordinatorLoadInProgress) => {
            topic.is_none() && (client.troubles.stopping.get() || client.troubles.writes_fail.get())
        }
        Failure::Refused(UnknownTopicOrPartition | UnknownTopicId) => {
            topic.is_some_and(|topic| topic.doomed.get())
        }
        Failure::Refused(_) => false,
    };
    assert!(has_reason, "{failure:?} without a reason, for {:?}", topic.map(|topic| &topic.key));
    None
}
