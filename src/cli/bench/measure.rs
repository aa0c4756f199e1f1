//! Conducts one run: connects, warms up, measures, and waits for what is still under way.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use indicatif::{HumanCount, ProgressBar, ProgressFinish};
use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinSet;

use super::consume::Consumer;
use super::pace::Pace;
use super::plan::{Acks, Mode, Plan};
use super::produce::{Payload, Producer};
use super::report::{Figures, Report};
use super::tally::{Tally, Totals};
use super::topic::Layout;
use crate::client::Cluster;

/// How often to look whether the run has ended, and to show its progress.
const TICK: Duration = Duration::from_millis(100);

pub async fn measure(cluster: &Rc<Cluster>, plan: &Plan, layout: Layout) -> anyhow::Result<Report> {
    let topic = layout.topic.name.to_string();
    ensure!(
        plan.mode != Mode::Consume || layout.starts != layout.ends,
        "topic {topic:?} holds no records to read"
    );
    let mut run = Run::start(cluster, plan, layout).await?;
    let mut first = run.mark();
    if !plan.warmup.is_zero() {
        let ended = run.watch("warming up", Some(plan.warmup)).await?;
        ensure!(!ended, "the records ran out during the warm-up; shorten --warmup");
        first = run.mark();
        let mut tally = run.tally.borrow_mut();
        tally.produced.latency_ns.reset();
        tally.consumed.latency_ns.reset();
    }
    let activity = if plan.mode == Mode::Consume { "consuming" } else { "producing" };
    let ended = run.watch(activity, plan.duration).await?;
    let mut last = run.mark();
    if ended {
        last.at = run.tally.borrow().last_progress;
    }
    // The last requests add to the latencies, or a stall at the end would go unseen.
    run.tally.borrow_mut().allowance = 0;
    run.watch("finishing", None).await?;

    let tally = run.tally.borrow();
    let seconds = (last.at - first.at).as_secs_f64().max(1e-9);
    let produced = Figures::new(first.produced, last.produced, &tally.produced, seconds);
    let consumed = Figures::new(first.consumed, last.consumed, &tally.consumed, seconds);
    let cpu_seconds = (last.cpu - first.cpu).as_secs_f64();
    let errors = tally.errors.clone();
    Ok(Report::new(topic, run.plan.clone(), seconds, [produced, consumed], cpu_seconds, errors))
}

/// Dropping it closes its connections.
struct Run {
    /// With the numbers of partitions and connections as they turned out.
    plan: Plan,
    tally: Rc<RefCell<Tally>>,
    tasks: JoinSet<anyhow::Result<()>>,
    /// How long no record may arrive before the run is given up.
    patience: Duration,
    /// Draws only on a terminal.
    progress: ProgressBar,
}

/// The totals at one moment.
struct Mark {
    at: Instant,
    cpu: Duration,
    produced: Totals,
    consumed: Totals,
}

impl Run {
    /// Opens every connection. Their tasks begin once the caller waits.
    async fn start(cluster: &Rc<Cluster>, plan: &Plan, layout: Layout) -> anyhow::Result<Self> {
        let options = cluster.options();
        let payload = Payload::new(plan);
        let (mut producers, mut consumers) = (Vec::new(), Vec::new());
        if plan.mode != Mode::Consume {
            for share in layout.shares(plan.connections) {
                producers
                    .push(Producer::connect(share, &layout.topic, &payload, plan, options).await?);
            }
        }
        if plan.mode != Mode::Produce {
            for share in layout.shares(plan.consumers).filter(|s| !s.own_partitions().is_empty()) {
                consumers.push(Consumer::connect(share, &layout, plan, options).await?);
            }
        }

        let plan = Plan {
            partitions: layout.topic.partitions.len() as u32,
            connections: producers.len() as u32,
            consumers: consumers.len() as u32,
            ..plan.clone()
        };
        let tally = Rc::new(RefCell::new(Tally::new(&plan)));
        let mut tasks = JoinSet::new();
        for consumer in consumers {
            let tally = tally.clone();
            tasks.spawn_local(async move { consumer.run(&tally).await });
        }
        // In one interval every connection sends once, each at another moment.
        let round: u64 = producers.iter().map(Producer::request_records).sum();
        let interval = plan.rate.map(|rate| Duration::from_secs_f64(round as f64 / rate as f64));
        let now = Instant::now();
        for (place, producer) in (0..).zip(producers) {
            let pace = |interval| Pace::new(now + interval * place / plan.connections, interval);
            let (pace, tally) = (interval.map(pace).transpose()?, tally.clone());
            tasks.spawn_local(async move { producer.run(pace, &tally).await });
        }
        if plan.mode == Mode::Produce && plan.acks == Acks::None {
            let (cluster, tally) = (cluster.clone(), tally.clone());
            tasks.spawn_local(async move { payload.count_stored(&cluster, &layout, &tally).await });
        }
        let patience = options.request_timeout + interval.unwrap_or_default();
        let progress = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        Ok(Self { plan, tally, tasks, patience, progress })
    }

    fn mark(&self) -> Mark {
        let tally = self.tally.borrow();
        Mark {
            at: Instant::now(),
            cpu: clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default(),
            produced: tally.produced.totals,
            consumed: tally.consumed.totals,
        }
    }

    /// Lets the connections work for `limit`, or until they have finished. Returns whether they have.
    async fn watch(&mut self, activity: &str, limit: Option<Duration>) -> anyhow::Result<bool> {
        let first = self.mark();
        loop {
            if self.tasks.is_empty() || self.tally.borrow().is_settled() {
                return Ok(true);
            }
            let left = limit.map_or(TICK, |limit| limit.saturating_sub(first.at.elapsed()));
            if left.is_zero() {
                return Ok(false);
            }
            tokio::select! {
                Some(outcome) = self.tasks.join_next() => outcome??,
                () = tokio::time::sleep(left.min(TICK)) => self.show(activity, &first),
            }
            let tally = self.tally.borrow();
            ensure!(
                tally.last_progress.elapsed() < self.patience,
                "no record has got through for {:.0?} (errors: {})",
                self.patience,
                tally.errors
            );
        }
    }

    fn show(&self, activity: &str, first: &Mark) {
        if self.progress.is_hidden() {
            return;
        }
        let (tally, seconds) = (self.tally.borrow(), first.at.elapsed().as_secs_f64());
        let (flow, from) = match self.plan.mode {
            Mode::Produce => (&tally.produced, first.produced),
            Mode::Consume | Mode::EndToEnd => (&tally.consumed, first.consumed),
        };
        let figures = Figures::new(from, flow.totals, flow, seconds);
        self.progress.set_message(format!(
            "{activity}  {seconds:.1} s  {} records/s  {:.1} MiB/s{}  errors: {}",
            HumanCount(figures.records_per_s as u64),
            figures.mib_per_s,
            figures.latency_us.map_or(String::new(), |us| format!("  p99 {:.3} ms", us.p99 / 1e3)),
            tally.errors
        ));
    }
}
