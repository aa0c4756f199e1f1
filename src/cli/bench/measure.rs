//! Conducts one run: connects, warms up, measures, and waits for what is still under way.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use indicatif::{HumanCount, ProgressBar, ProgressFinish};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::SetOnce;
use tokio::task::JoinSet;

use super::connections::Connections;
use super::groups::{Groups, assemble};
use super::plan::{Mode, Plan};
use super::report::{Figures, Report};
use super::tally::{Tally, Totals};
use super::topic::Layout;
use crate::client::group::Tenure;
use crate::client::{self, Cluster};
use crate::ids::Offset;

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
    let mut run = Run::start(cluster, groups, plan, layout, &origins).await?;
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
    run.is_finishing = true;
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
    (report.committed, report.reconnections) = (committed, run.reconnections);
    if run.reconnections > 0 {
        report
            .warnings
            .push("leaders changed, and the requests that this cut short were not timed");
    }
    Ok(report)
}

/// What this process has used so far.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// Dropping it closes its connections.
struct Run<'a> {
    cluster: &'a Arc<Cluster>,
    groups: &'a Groups,
    asked: &'a Plan,
    /// With the numbers of partitions and connections as they turned out.
    plan: Plan,
    tally: Rc<RefCell<Tally>>,
    layout: Rc<Layout>,
    connections: Connections,
    reconnections: u32,
    is_finishing: bool,
    tenures: Vec<Arc<Tenure>>,
    /// The tasks of a group's members, which heartbeat and commit until `done` is set.
    members: JoinSet<anyhow::Result<()>>,
    done: Rc<SetOnce<()>>,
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

impl<'a> Run<'a> {
    /// Forms the group, if there is to be one, and opens every connection.
    async fn start(
        cluster: &'a Arc<Cluster>,
        groups: &'a Groups,
        plan: &'a Plan,
        layout: Layout,
        origins: &BTreeMap<i32, Offset>,
    ) -> anyhow::Result<Self> {
        let mut run = Self {
            cluster,
            groups,
            asked: plan,
            plan: plan.clone(),
            tally: Rc::new(RefCell::new(Tally::new(plan))),
            layout: Rc::new(layout),
            connections: Connections::default(),
            reconnections: 0,
            is_finishing: false,
            tenures: Vec::new(),
            members: JoinSet::new(),
            done: Rc::default(),
            progress: ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear),
        };
        run.tally.borrow_mut().positions.extend(origins);
        if plan.group {
            for seat in assemble(cluster, groups.add(), &run.layout.topic, plan).await? {
                run.tenures.push(seat.tenure.clone());
                let (cluster, done) = (cluster.clone(), run.done.clone());
                run.members.spawn_local(async move { seat.hold(&cluster, &done).await });
            }
        }
        if let Err(error) = run.connect().await {
            run.reconnect(error).await?;
        }
        run.tally.borrow_mut().last_progress = Instant::now();
        Ok(run)
    }

    async fn connect(&mut self) -> anyhow::Result<()> {
        let Self { cluster, groups, asked, layout, tenures, tally, .. } = self;
        (self.connections, self.plan) =
            Connections::open(cluster, groups, asked, layout, tenures, tally).await?;
        Ok(())
    }

    /// Opens all connections anew, to the present leaders, unless `error` is a lasting one.
    async fn reconnect(&mut self, mut error: anyhow::Error) -> anyhow::Result<()> {
        self.connections.close().await;
        self.reconnections += 1;
        let cut_short = std::mem::take(&mut self.tally.borrow_mut().unanswered);
        if !self.is_finishing {
            let allowance = &mut self.tally.borrow_mut().allowance;
            *allowance = allowance.saturating_add(cut_short);
        }
        let retries = self.cluster.retries();
        loop {
            match error.downcast_ref::<client::Error>() {
                Some(cause) if retries.pause(cause.clone()).await.is_ok() => {}
                _ => return Err(error),
            }
            self.layout = Rc::new(self.layout.relocated(self.cluster).await?);
            error = match self.connect().await {
                Ok(()) => return Ok(()),
                Err(error) => error,
            };
        }
    }

    /// Closes the connections, and has a group's members commit all that has been read.
    async fn commit(&mut self) -> anyhow::Result<()> {
        self.connections.close().await;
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
            if self.connections.are_done() || self.tally.borrow().is_settled() {
                return Ok(true);
            }
            let left = limit.map_or(TICK, |limit| limit.saturating_sub(first.at.elapsed()));
            if left.is_zero() {
                return Ok(false);
            }
            tokio::select! {
                outcome = self.connections.next_end() => if let Err(error) = outcome {
                    self.reconnect(error).await?;
                },
                Some(outcome) = self.members.join_next() => outcome??,
                () = tokio::time::sleep(left.min(TICK)) => self.show(activity, &first),
            }
            let tally = self.tally.borrow();
            let patience = self.cluster.options().request_timeout + self.connections.interval;
            ensure!(
                tally.last_progress.elapsed() < patience,
                "no record has got through for {patience:.0?} (errors: {})",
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
