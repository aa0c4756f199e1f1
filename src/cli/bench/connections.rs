//! The connections that carry a run's load, each to a leader or coordinator, each with a task.

use std::cell::RefCell;
use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::JoinSet;

use super::commit::Committer;
use super::consume::Consumer;
use super::groups::Groups;
use super::pace::Pace;
use super::pipeline::{Load, Pipeline};
use super::plan::{Acks, Mode, Plan};
use super::produce::{Payload, Producer};
use super::tally::Tally;
use super::topic::Layout;
use crate::client::Cluster;
use crate::client::group::Tenure;

#[derive(Default)]
pub struct Connections {
    tasks: JoinSet<Result<()>>,
    /// Looks out for new leaders.
    lookout: JoinSet<Result<()>>,
    /// With a rate, the time from one request of a connection to its next.
    pub interval: Duration,
}

impl Connections {
    /// Their tasks begin once the caller waits. Also returns the plan with its numbers of
    /// partitions and connections as they turned out.
    pub async fn open(
        cluster: &Arc<Cluster>,
        groups: &Groups,
        plan: &Plan,
        layout: &Rc<Layout>,
        tenures: &[Arc<Tenure>],
        tally: &Rc<RefCell<Tally>>,
    ) -> Result<(Self, Plan)> {
        let consumers = connect_consumers(cluster, plan, layout, tenures, tally).await?;
        let (topic, payload) = (&layout.topic, Payload::new(plan));
        let (mut producers, mut committers) = (Vec::new(), Vec::new());
        if plan.mode.produces() {
            for share in layout.shares(plan.connections) {
                producers.push(
                    Producer::connect(share, topic, &payload, plan, cluster.options()).await?,
                );
            }
        }
        if plan.mode == Mode::Commit {
            for (place, partition) in (0..plan.connections).zip(topic.partitions.iter().cycle()) {
                let group = groups.numbered(place as usize);
                let partition = (topic.name.clone(), partition.index);
                committers.push(Committer::connect(cluster, group, partition, plan).await?);
            }
        }
        let plan = Plan {
            partitions: topic.partitions.len() as u32,
            connections: (producers.len() + committers.len()) as u32,
            consumers: if plan.group { plan.consumers } else { consumers.len() as u32 },
            ..plan.clone()
        };

        let mut all = Self::default();
        for consumer in consumers {
            let tally = tally.clone();
            all.tasks.spawn_local(async move { consumer.run(&tally).await });
        }
        all.spawn_paced(producers, &plan, tally)?;
        all.spawn_paced(committers, &plan, tally)?;
        if plan.mode == Mode::Produce && plan.acks == Acks::None {
            let (cluster, layout, tally) = (cluster.clone(), layout.clone(), tally.clone());
            all.tasks
                .spawn_local(async move { payload.count_stored(&cluster, &layout, &tally).await });
        }
        let (cluster, layout) = (cluster.clone(), layout.clone());
        all.lookout.spawn_local(async move { layout.watch(&cluster).await });
        Ok((all, plan))
    }

    /// With a rate, every connection sends once in an interval, each at another moment.
    fn spawn_paced<L: Load + 'static>(
        &mut self,
        all: Vec<Pipeline<L>>,
        plan: &Plan,
        tally: &Rc<RefCell<Tally>>,
    ) -> Result<()> {
        let round: u64 = all.iter().map(Pipeline::request_records).sum();
        let interval = plan.rate.map(|rate| Duration::from_secs_f64(round as f64 / rate as f64));
        self.interval += interval.unwrap_or_default();
        let now = Instant::now();
        for (place, pipeline) in (0..).zip(all) {
            let pace = |interval| Pace::new(now + interval * place / plan.connections, interval);
            let (pace, tally) = (interval.map(pace).transpose()?, tally.clone());
            self.tasks.spawn_local(async move { pipeline.run(pace, &tally).await });
        }
        Ok(())
    }

    pub fn are_done(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Waits until one has done its work or failed, or a leader has changed.
    pub async fn next_end(&mut self) -> Result<()> {
        tokio::select! {
            Some(outcome) = self.tasks.join_next() => outcome?,
            Some(outcome) = self.lookout.join_next() => outcome?,
            else => pending().await,
        }
    }

    pub async fn close(&mut self) {
        self.tasks.shutdown().await;
        self.lookout.shutdown().await;
    }
}

/// A group's member has a connection to each broker that leads some of its partitions.
async fn connect_consumers(
    cluster: &Cluster,
    plan: &Plan,
    layout: &Layout,
    tenures: &[Arc<Tenure>],
    tally: &RefCell<Tally>,
) -> Result<Vec<Consumer>> {
    let mut shares = Vec::new();
    for tenure in tenures {
        let owns = |index| tenure.partitions.contains(&(layout.topic.name.clone(), index));
        shares.extend(layout.by_leader(owns).into_iter().map(|it| (it, Some(tenure.clone()))));
    }
    if plan.mode.consumes() && !plan.group {
        let own = layout.shares(plan.consumers).map(|it| (it.address, it.own_partitions()));
        shares.extend(own.map(|share| (share, None)));
    }
    let (from, options) = (tally.borrow().positions.clone(), cluster.options());
    let mut consumers = Vec::new();
    for (share, tenure) in shares.into_iter().filter(|((_, owned), _)| !owned.is_empty()) {
        consumers.push(Consumer::connect(share, tenure, layout, &from, plan, options).await?);
    }
    Ok(consumers)
}
