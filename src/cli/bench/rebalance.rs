//! Times how long a group takes to become stable when all its members join at once.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use serde::Serialize;

use super::groups::{Groups, Seat, assemble};
use super::measure::cpu_time;
use super::plan::Plan;
use crate::client::{Cluster, Topic};

#[derive(Serialize)]
pub struct Report {
    topic: String,
    members: usize,
    partitions: usize,
    heartbeat_ms: u32,
    /// The number of the last generation, which is how many rebalances it took.
    generations: i32,
    /// From the first member's first join until the last member's.
    joining_ms: f64,
    /// From then until every member holds its assignment of the last generation.
    stable_ms: f64,
    /// What the generator itself used, connecting included.
    cpu_seconds: f64,
}

pub async fn measure(
    cluster: &Arc<Cluster>,
    groups: &Groups,
    plan: &Plan,
    topic: &Topic,
) -> Result<Report> {
    let cpu_before = cpu_time();
    let mut seats = assemble(cluster, groups.add(), topic, plan).await?;
    let cpu_seconds = (cpu_time() - cpu_before).as_secs_f64();
    let heartbeats = seats.iter_mut().map(|seat| seat.member.heartbeat(&seat.tenure));
    try_join_all(heartbeats).await.context("the group did not stay stable")?;

    let Seat { tenure, joined_at, .. } = &seats[0];
    let first_join = seats.iter().map(|seat| seat.joined_at).fold(*joined_at, Instant::min);
    let last_join = seats.iter().map(|seat| seat.joined_at).fold(first_join, Instant::max);
    let stable_at = seats.iter().map(|seat| seat.assigned_at).fold(last_join, Instant::max);
    let in_ms = |time: Duration| time.as_micros() as f64 / 1e3;
    Ok(Report {
        topic: topic.name.to_string(),
        members: seats.len(),
        partitions: topic.partitions.len(),
        heartbeat_ms: plan.heartbeat_ms,
        generations: tenure.generation,
        joining_ms: in_ms(last_join - first_join),
        stable_ms: in_ms(stable_at - last_join),
        cpu_seconds,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Topic      {}, partitions {}", self.topic, self.partitions)?;
        writeln!(f, "Group      members {}, heartbeat {} ms", self.members, self.heartbeat_ms)?;
        writeln!(f, "\nJoining    {:.1} ms from the first join to the last", self.joining_ms)?;
        writeln!(
            f,
            "Stable     {:.1} ms later, in generation {}",
            self.stable_ms, self.generations
        )?;
        writeln!(f, "Owners     exactly one for each partition")?;
        writeln!(f, "Generator  {:.2} s of CPU", self.cpu_seconds)
    }
}
