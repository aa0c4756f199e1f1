//! Conducts one run: connects, warms up, measures, and waits for what is still under way.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use indicatif::{HumanCount, ProgressBar, ProgressFinish};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::SetOnce;
use tokio::task::JoinSet;

use super::commit::Committer;
use super::consume::Consumer;
use super::groups::{Groups, assemble};
use super::pace::Pace;
use super::pipeline::{Load, Pipeline};
use super::plan::{Acks, Mode, Plan};
use super::produce::{Payload, Producer};
use super::report::{Figures, Report};
use super::tally::{Tally, Totals};
use super::topic::Layout;
use crate::client::Cluster;

/// How often to look whether the run has ended, and to show its progress.
const TICK: Duration = Duration::from_millis(100);

pub async fn measure(
    cluster: &Arc<Cluster>,
    groups: &Groups,
    plan: &Plan,
    layout: Layout,
) -> anyhow::Result<Report> {
    let topic = layout.topic.name.to_string();
    ensure!(
        plan.mode != Mode::Consume || layout.starts != layout.ends,
        "topic {topic:?} holds no records to read"
    );
    let origins = match plan.mode {
        Mode::Consume => layout.starts.clone(),
        Mode::EndToEnd => layout.ends.clone(),
        _ => Default::default(),
    };
    let mut run = Run::start(cluster, groups, plan, layout).await?;
    let mut first = run.mark();
    if !plan.warmup.is_zero() {
        let ended = run.watch("warming up", Some(plan.warmup)).await?;
        ensure!(!ended, "the records ran out during the warm-up; shorten --warmup");
        first = run.mark();
        let mut tally = run.tally.borrow_mut();
        tally.produced.latency_ns.reset();
        tally.consumed.latency_ns.reset();
    }
    let activity = match plan.mode {
        Mode::Consume => "consuming",
        Mode::Commit => "committing",
        _ => "producing",
    };
    let ended = run.watch(activity, plan.duration).await?;
    let mut last = run.mark();
    if ended {
        last.at = run.tally.borrow().last_progress;
    }
    // The last requests add to the latencies, or a stall at the end would go unseen.
    run.tally.borrow_mut().allowance = 0;
    run.watch("finishing", None).await?;
    run.commit().await?;
    let commits = groups.committed(cluster).await?;
    let moves = commits
        .iter()
        .flatten()
        .map(|((_, index), &offset)| offset - origins.get(index).copied().unwrap_or_default());
    let committed = (!commits.is_empty()).then(|| moves.sum());

    let tally = run.tally.borrow();
    let seconds = (last.at - first.at).as_secs_f64().max(1e-9);
    let produced = Figures::new(first.produced, last.produced, &tally.produced, seconds);
    let consumed = Figures::new(first.consumed, last.consumed, &tally.consumed, seconds);
    let cpu_seconds = (last.cpu - first.cpu).as_secs_f64();
    let errors = tally.errors.clone();
    let figures = [produced, consumed];
    let mut report = Report::new(topic, run.plan.clone(), seconds, figures, cpu_seconds, errors);
    report.committed = committed;
    Ok(report)
}

/// What this process has used so far.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// Dropping it closes its connections.
struct Run {
    /// With the numbers of partitions and connections as they turned out.
    plan: Plan,
    tally: Rc<RefCell<Tally>>,
    tasks: JoinSet<anyhow::Result<()>>,
    /// Those of a group's members, which heartbeat and commit until `done` is set.
    members: JoinSet<anyhow::Result<()>>,
    done: Rc<SetOnce<()>>,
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
    async fn start(
        cluster: &Arc<Cluster>,
        groups: &Groups,
        plan: &Plan,
        layout: Layout,
    ) -> anyhow::Result<Self> {
        let mut run = Self {
            plan: Plan { partitions: layout.topic.partitions.len() as u32, ..plan.clone() },
            tally: Rc::new(RefCell::new(Tally::new(plan))),
            tasks: JoinSet::new(),
            members: JoinSet::new(),
            done: Rc::default(),
            patience: cluster.options().request_timeout,
            progress: ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear),
        };
        let consumers = run.connect_consumers(cluster, groups, &layout).await?;
        let payload = Payload::new(plan);
        let (mut producers, mut committers) = (Vec::new(), Vec::new());
        if plan.mode.produces() {
            let (topic, options) = (&layout.topic, cluster.options());
            for share in layout.shares(plan.connections) {
                producers.push(Producer::connect(share, topic, &payload, plan, options).await?);
            }
        }
        if plan.mode == Mode::Commit {
            for place in 0..plan.connections {
                let partition = (layout.topic.name.clone(), (place % run.plan.partitions) as i32);
                committers.push(Committer::connect(cluster, groups.add(), partition, plan).await?);
            }
        }

        run.plan.connections = (producers.len() + committers.len()) as u32;
        run.tally.borrow_mut().last_progress = Instant::now();
        for consumer in consumers {
            let tally = run.tally.clone();
            run.tasks.spawn_local(async move { consumer.run(&tally).await });
        }
        run.spawn_paced(producers)?;
        run.spawn_paced(committers)?;
        if plan.mode == Mode::Produce && plan.acks == Acks::None {
            let (cluster, tally) = (cluster.clone(), run.tally.clone());
            let count = async move { payload.count_stored(&cluster, &layout, &tally).await };
            run.tasks.spawn_local(count);
        }
        Ok(run)
    }

    /// A group's member has a connection to each broker that leads some of its partitions.
    async fn connect_consumers(
        &mut self,
        cluster: &Arc<Cluster>,
        groups: &Groups,
        layout: &Layout,
    ) -> anyhow::Result<Vec<Consumer>> {
        let (plan, mut shares) = (&self.plan, Vec::new());
        if plan.group {
            for seat in assemble(cluster, groups.add(), &layout.topic, plan).await? {
                let owns =
                    |index| seat.tenure.partitions.contains(&(layout.topic.name.clone(), index));
                let owned = layout.by_leader(owns).into_iter();
                shares.extend(owned.map(|share| (share, Some(seat.tenure.clone()))));
                let (cluster, done) = (cluster.clone(), self.done.clone());
                self.members.spawn_local(async move { seat.hold(&cluster, &done).await });
            }
        } else if plan.mode.consumes() {
            let own = layout.shares(plan.consumers).map(|it| (it.address, it.own_partitions()));
            shares.extend(own.map(|share| (share, None)));
        }
        let mut consumers = Vec::new();
        for (share, tenure) in shares.into_iter().filter(|((_, owned), _)| !owned.is_empty()) {
            consumers
                .push(Consumer::connect(share, tenure, layout, plan, cluster.options()).await?);
        }
        if !plan.group {
            self.plan.consumers = consumers.len() as u32;
        }
        Ok(consumers)
    }

    /// With a rate, every connection sends once in an interval, each at another moment.
    fn spawn_paced<L: Load + 'static>(&mut self, all: Vec<Pipeline<L>>) -> anyhow::Result<()> {
        let round: u64 = all.iter().map(Pipeline::request_records).sum();
        let Plan { rate, connections, .. } = self.plan;
        let interval = rate.map(|rate| Duration::from_secs_f64(round as f64 / rate as f64));
        self.patience += interval.unwrap_or_default();
        let now = Instant::now();
        for (place, pipeline) in (0..).zip(all) {
            let pace = |interval| Pace::new(now + interval * place / connections, interval);
            let (pace, tally) = (interval.map(pace).transpose()?, self.tally.clone());
            self.tasks.spawn_local(async move { pipeline.run(pace, &tally).await });
        }
        Ok(())
    }

    /// Closes the connections, and has a group's members commit all that has been read.
    async fn commit(&mut self) -> anyhow::Result<()> {
        self.tasks.shutdown().await;
        self.done.set(())?;
        while let Some(outcome) = self.members.join_next().await {
            outcome??;
        }
        Ok(())
    }

    fn mark(&self) -> Mark {
        let tally = self.tally.borrow();
        Mark {
            at: Instant::now(),
            cpu: cpu_time(),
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
                Some(outcome) = self.members.join_next() => outcome??,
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
        let (flow, from) = match self.plan.mode.consumes() {
            true => (&tally.consumed, first.consumed),
            false => (&tally.produced, first.produced),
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
