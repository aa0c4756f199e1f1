//! One thread's executor, clock and dice, shared by every machine and client of a simulation.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use corelog::runtime::{Deadlines, Sleep};
use fastrand::Rng;
use futures_lite::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::oneshot;

use super::log;
use super::network::Network;

/// What takes longer than this in virtual time hangs.
const PATIENCE: Duration = Duration::from_secs(120);
/// Running a task takes up to this long, so that I/O also completes while tasks are ready.
const LONGEST_STEP_NS: u64 = 20_000;
const START_MS: i64 = 1_800_000_000_000;

/// Tasks that die together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process(usize);

/// The test, its clients and the network.
pub(super) const OUTSIDE: Process = Process(0);

pub struct World {
    pub network: Network,
    rng: RefCell<Rng>,
    start: Instant,
    elapsed: Cell<Duration>,
    deadlines: Rc<Deadlines>,
    timer: Rc<Cell<Option<Instant>>>,
    tasks: RefCell<Vec<Option<Task>>>,
    ready: Arc<Mutex<Vec<usize>>>,
    processes: Cell<usize>,
    /// Each with those of its tasks that would have run.
    frozen: RefCell<Vec<(Process, Vec<usize>)>>,
    /// How far the wall clocks of processes are ahead.
    skews_ms: RefCell<BTreeMap<Process, i64>>,
    tallies: RefCell<BTreeMap<String, u64>>,
    watcher: RefCell<Option<Watcher>>,
    history: RefCell<crc32fast::Hasher>,
}

type Watcher = Box<dyn Fn()>;

struct Task {
    process: Process,
    future: LocalBoxFuture<'static, ()>,
    alarm: Arc<Alarm>,
    waker: Waker,
}

struct Alarm {
    task: usize,
    rung: AtomicBool,
    ready: Arc<Mutex<Vec<usize>>>,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.rung.swap(true, Ordering::Relaxed) {
            self.ready.lock().unwrap().push(self.task);
        }
    }
}

/// Runs `test` to its end, and returns a checksum of all that happened. A failure prints the seed
/// and the log.
pub fn simulate(seed: u64, test: impl AsyncFnOnce(Rc<World>) + 'static) -> u32 {
    let _log = log::Capture::begin(seed);
    let timer = Rc::new(Cell::new(None));
    let setting = timer.clone();
    let world = Rc::new(World {
        network: Network::default(),
        rng: RefCell::new(Rng::with_seed(seed)),
        start: Instant::now(),
        elapsed: Cell::default(),
        deadlines: Deadlines::new(move |deadline| setting.set(Some(deadline))),
        timer,
        tasks: RefCell::default(),
        ready: Arc::default(),
        processes: Cell::new(0),
        frozen: RefCell::default(),
        skews_ms: RefCell::default(),
        tallies: RefCell::default(),
        watcher: RefCell::default(),
        history: RefCell::default(),
    });
    let (test_task, handle) = (0, world.clone());
    world.spawn_in(OUTSIDE, async move { test(handle).await });
    while world.tasks.borrow()[test_task].is_some() {
        world.step();
    }
    drop((world.watcher.take(), world.tasks.take()));
    world.network.dismantle();
    world.history.take().finalize()
}

impl World {
    /// Runs one of the tasks that are ready, or else jumps to the next deadline.
    fn step(&self) {
        let chosen = {
            let mut ready = self.ready.lock().unwrap();
            let count = ready.len();
            (count > 0).then(|| ready.swap_remove(self.between(0..=count - 1)))
        };
        let passed = match chosen {
            Some(id) => {
                self.run(id);
                Duration::from_nanos(self.random() % LONGEST_STEP_NS)
            }
            None => self.timer.get().expect("every task waits for another") - self.now(),
        };
        self.elapsed.update(|elapsed| elapsed + passed);
        if self.timer.get().is_some_and(|deadline| deadline <= self.now()) {
            self.timer.set(None);
            self.deadlines.expire(self.now());
        }
    }

    fn run(&self, id: usize) {
        let Some(mut task) = self.tasks.borrow_mut()[id].take() else { return };
        let process = task.process;
        if let Some((_, held)) = self.frozen.borrow_mut().iter_mut().find(|it| it.0 == process) {
            self.tasks.borrow_mut()[id] = Some(task);
            return held.push(id);
        }
        log::set_speaker(self.elapsed.get(), process.0);
        self.witness(&id.to_le_bytes());
        task.alarm.rung.store(false, Ordering::Relaxed);
        if task.future.poll(&mut Context::from_waker(&task.waker)).is_pending() {
            self.tasks.borrow_mut()[id] = Some(task);
        }
        self.watcher.borrow().iter().for_each(|watcher| watcher());
    }

    /// Has `watcher` called after every step.
    pub fn watch(&self, watcher: impl Fn() + 'static) {
        self.watcher.replace(Some(Box::new(watcher)));
    }

    /// Adds to the checksum by which two runs are compared.
    pub fn witness(&self, bytes: &[u8]) {
        self.history.borrow_mut().update(bytes);
    }

    /// Adds a line to the log that a failure prints.
    pub fn note(&self, event: impl Display) {
        log::append(&format!("{event}\n"));
    }

    /// Counts what has happened, to show that a run did something.
    pub fn tally(&self, what: &str, count: u64) {
        *self.tallies.borrow_mut().entry(what.into()).or_default() += count;
    }

    pub fn tallies(&self) -> BTreeMap<String, u64> {
        self.tallies.borrow().clone()
    }

    pub fn new_process(&self) -> Process {
        self.processes.update(|count| count + 1);
        Process(self.processes.get())
    }

    /// Switches a host on if need be, and makes it the home of `process`.
    pub fn boot(&self, host: &str, process: Process) {
        self.note(format_args!("process [{}] runs on {host}", process.0));
        self.network.boot(host, process);
    }

    /// Starts a task now. The returned future waits for its result, and can be dropped.
    pub fn spawn<T: 'static, F: Future<Output = T> + 'static>(
        &self,
        process: Process,
        task: F,
    ) -> impl Future<Output = T> + use<T, F> {
        let (result, awaited) = oneshot::channel();
        self.spawn_in(process, async move { _ = result.send(task.await) });
        async { awaited.await.expect("the task's process is alive") }
    }

    pub fn spawn_in(&self, process: Process, task: impl Future<Output = ()> + 'static) {
        let mut tasks = self.tasks.borrow_mut();
        let (rung, ready) = (AtomicBool::new(false), self.ready.clone());
        let alarm = Arc::new(Alarm { task: tasks.len(), rung, ready });
        let waker = Waker::from(alarm.clone());
        waker.wake_by_ref();
        tasks.push(Some(Task { process, future: task.boxed_local(), alarm, waker }));
    }

    pub fn kill(&self, process: Process) {
        let dying = |slot: &mut Option<Task>| slot.take_if(|task| task.process == process);
        let dead: Vec<_> = self.tasks.borrow_mut().iter_mut().filter_map(dying).collect();
        drop(dead);
    }

    /// Runs none of a process's tasks until it thaws.
    pub fn freeze(&self, process: Process) {
        self.frozen.borrow_mut().push((process, Vec::new()));
    }

    pub fn thaw(&self, process: Process) {
        for (_, held) in self.frozen.borrow_mut().extract_if(.., |it| it.0 == process) {
            self.ready.lock().unwrap().extend(held);
        }
    }

    pub fn now(&self) -> Instant {
        self.start + self.elapsed.get()
    }

    pub fn wall_clock_ms(&self) -> i64 {
        START_MS + self.elapsed.get().as_millis() as i64
    }

    pub fn set_skew_ms(&self, process: Process, skew_ms: i64) {
        self.skews_ms.borrow_mut().insert(process, skew_ms);
    }

    pub(super) fn skew_ms(&self, process: Process) -> i64 {
        self.skews_ms.borrow().get(&process).copied().unwrap_or(0)
    }

    pub fn sleep_until(&self, deadline: Instant) -> Sleep {
        self.deadlines.sleep_until(deadline)
    }

    pub fn sleep(&self, duration: Duration) -> Sleep {
        self.sleep_until(self.now() + duration)
    }

    /// Sleeps for a time of any order of magnitude up to `longest`.
    pub fn pause(&self, longest: Duration) -> Sleep {
        self.sleep(self.draw_duration(longest))
    }

    pub fn draw_duration(&self, longest: Duration) -> Duration {
        Duration::from_micros(self.scale(1..=longest.as_micros() as usize) as u64)
    }

    /// Fails if `work` does not end.
    pub async fn expect<T>(&self, what: &str, work: impl Future<Output = T>) -> T {
        self.within(PATIENCE, work).await.unwrap_or_else(|| panic!("{what} hangs"))
    }

    /// Gives up on `work` after `limit`.
    pub async fn within<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let deadline = async {
            self.sleep(limit).await;
            None
        };
        async { Some(work.await) }.or(deadline).await
    }

    pub fn random(&self) -> u64 {
        self.rng.borrow_mut().u64(..)
    }

    pub fn one_in(&self, cases: usize) -> bool {
        self.between(1..=cases) == 1
    }

    pub fn between(&self, range: RangeInclusive<usize>) -> usize {
        self.rng.borrow_mut().usize(range)
    }

    /// A number for which each order of magnitude is as likely as another.
    pub fn scale(&self, range: RangeInclusive<usize>) -> usize {
        scale(&mut self.rng.borrow_mut(), range)
    }

    pub fn shuffle<T>(&self, items: &mut [T]) {
        self.rng.borrow_mut().shuffle(items);
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.between(0..=choices.len() - 1)].clone()
    }
}

pub fn scale(rng: &mut Rng, range: RangeInclusive<usize>) -> usize {
    let (least, most) = range.into_inner();
    let floor = 1 << rng.u32(least.ilog2()..=most.ilog2());
    rng.usize(floor.max(least)..=(2 * floor - 1).min(most))
}
