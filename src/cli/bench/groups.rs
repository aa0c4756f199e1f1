//! The consumer groups of a run: naming them, bringing members together, and deleting them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::GroupId;
use tokio::sync::SetOnce;
use tokio::time::timeout;

use super::plan::Plan;
use crate::client::group::{Coordinator, Member, MemberOptions, Offsets, Tenure};
use crate::client::{self, Cluster, Error, Topic};

/// Short, since a member that Ctrl-C catches halfway into a group delays its deletion this long.
const SESSION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a group may take to become stable.
const PATIENCE: Duration = Duration::from_secs(60);

/// The groups that this run has made up.
#[derive(Default)]
pub struct Groups(RefCell<Vec<GroupId>>);

impl Groups {
    pub fn add(&self) -> GroupId {
        let group = GroupId(format!("corelog-bench-{:016x}", fastrand::u64(..)).into());
        self.0.borrow_mut().push(group.clone());
        group
    }

    /// The group that was added in this place, or else a new one.
    pub fn numbered(&self, place: usize) -> GroupId {
        let known = self.0.borrow().get(place).cloned();
        known.unwrap_or_else(|| self.add())
    }

    /// Reads back what each of them has committed.
    pub async fn committed(&self, cluster: &Cluster) -> client::Result<Vec<Offsets>> {
        let groups = self.0.borrow().clone();
        let asked = groups.iter().map(|it| cluster.ask_coordinator(it, Coordinator::committed));
        try_join_all(asked).await
    }

    /// Deletes them, with any members that an interrupted run has left in them.
    pub async fn release(&self, cluster: &Cluster) -> Result<()> {
        let groups = self.0.take();
        let deleted = groups.iter().map(|group| async move {
            let deleted = cluster.ask_coordinator(group, dissolve).await;
            deleted.with_context(|| format!("group {:?} is left behind", group.as_str()))
        });
        try_join_all(deleted).await.map(drop)
    }
}

async fn dissolve(coordinator: &Coordinator) -> client::Result<()> {
    let members = coordinator.describe().await?.members;
    if !members.is_empty() {
        coordinator.remove(&members.into_iter().map(|it| it.id).collect::<Vec<_>>()).await?;
    }
    coordinator.delete().await.or_else(|error| match error.code() {
        Some(ResponseError::GroupIdNotFound) => Ok(()),
        // A join was still on its way. This code makes for a retry.
        Some(ResponseError::NonEmptyGroup) => {
            Err(Error::refused(ResponseError::RequestTimedOut, "it still has members".into()))
        }
        _ => Err(error),
    })
}

/// A member of a stable group.
pub struct Seat {
    pub member: Member,
    pub tenure: Arc<Tenure>,
    /// When it first asked to join.
    pub joined_at: Instant,
    /// When it got this tenure.
    pub assigned_at: Instant,
}

/// Connects `plan.consumers` members, and then has them all join at once. Returns when all are in
/// one generation, having checked that each partition has exactly one owner.
pub async fn assemble(
    cluster: &Arc<Cluster>,
    group: GroupId,
    topic: &Topic,
    plan: &Plan,
) -> Result<Vec<Seat>> {
    let options = MemberOptions {
        group,
        instance_id: None,
        session_timeout: SESSION_TIMEOUT,
        rebalance_timeout: PATIENCE,
        heartbeat_interval: Duration::from_millis(plan.heartbeat_ms.into()),
        commit_interval: Some(Duration::from_millis(plan.commit_ms.into())),
    };
    // This waits until the coordinator has loaded its groups.
    cluster.ask_coordinator(&options.group, Coordinator::committed).await?;
    let mut members = Vec::new();
    for _ in 0..plan.consumers {
        let mut member = Member::new(cluster.clone(), options.clone());
        member.connect().await?;
        members.push(member);
    }
    let roll =
        Roll { members: members.len(), counts: RefCell::default(), complete: SetOnce::new() };
    let seats = try_join_all(members.into_iter().map(|member| roll.attend(member, topic)));
    let seats = timeout(PATIENCE, seats).await;
    let seats = seats.with_context(|| format!("the group is not stable after {PATIENCE:?}"))??;
    check_owners(seats.iter().map(|seat| &*seat.tenure), topic)?;
    Ok(seats)
}

/// Counts the members that have their assignment.
struct Roll {
    members: usize,
    /// By generation.
    counts: RefCell<BTreeMap<i32, usize>>,
    complete: SetOnce<()>,
}

impl Roll {
    async fn attend(&self, mut member: Member, topic: &Topic) -> Result<Seat> {
        let (joined_at, mut generation) = (Instant::now(), None);
        loop {
            let tenure = member.join(slice::from_ref(&topic.name)).await?;
            let assigned_at = Instant::now();
            if generation.replace(tenure.generation) != generation {
                self.count(tenure.generation);
            }
            tokio::select! {
                biased;
                _ = self.complete.wait() => {}
                () = tenure.ended() => continue,
                Err(error) = member.keep(&tenure) => return Err(error.into()),
            }
            return Ok(Seat { member, tenure, joined_at, assigned_at });
        }
    }

    fn count(&self, generation: i32) {
        let mut counts = self.counts.borrow_mut();
        let count = counts.entry(generation).or_default();
        *count += 1;
        if *count == self.members {
            let _ = self.complete.set(());
        }
    }
}

fn check_owners<'a>(tenures: impl Iterator<Item = &'a Tenure>, topic: &Topic) -> Result<()> {
    let mut unowned: BTreeSet<_> = topic.keys().collect();
    for partition @ (_, index) in tenures.flat_map(|tenure| &tenure.partitions) {
        ensure!(unowned.remove(partition), "partition {index} has two owners, or does not exist");
    }
    match unowned.first() {
        Some((_, index)) => bail!("partition {index} has no owner"),
        None => Ok(()),
    }
}

impl Seat {
    /// Heartbeats and commits until `done` is set, and then commits once more.
    pub async fn hold(mut self, cluster: &Cluster, done: &SetOnce<()>) -> Result<()> {
        tokio::select! {
            biased;
            _ = done.wait() => Ok(self.member.commit(&cluster.retries()).await?),
            () = self.tenure.ended() => bail!("the group rebalanced during the run"),
            Err(error) = self.member.keep(&self.tenure) => Err(error.into()),
        }
    }
}
