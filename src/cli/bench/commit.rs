//! What a committing connection sends: ever higher offsets of one partition, for its own group.

use std::time::Instant;

use anyhow::Context;
use kafka_protocol::messages::{GroupId, OffsetCommitRequest, OffsetCommitResponse};

use super::pipeline::{Load, Numbers, Pipeline};
use super::plan::Plan;
use super::tally::{Tally, Totals};
use crate::client::group::{commit_request, commit_version};
use crate::client::{Cluster, Link, TopicPartition, check};
use crate::ids::Offset;

pub struct Committer {
    group: GroupId,
    partition: TopicPartition,
    /// What the group had committed when this connection was opened.
    committed: u32,
}

impl Committer {
    pub async fn connect(
        cluster: &Cluster,
        group: GroupId,
        partition: TopicPartition,
        plan: &Plan,
    ) -> anyhow::Result<Pipeline<Self>> {
        // This waits until the coordinator has loaded its groups.
        let committed = cluster.ask_coordinator(&group, async |it| it.committed().await).await?;
        let committed = committed.get(&partition).map_or(0, |offset| offset.0 as u32);
        let (_, address) = cluster.retry(|| cluster.find_coordinator(&group)).await?;
        let link = Link::open(&address, cluster.options()).await?;
        let version = commit_version(&link.dialect)?;
        Pipeline::new(link, version, Self { group, partition, committed }, plan.in_flight)
    }
}

impl Load for Committer {
    type Request = OffsetCommitRequest;

    /// The number is the lower half of the offset.
    fn request(&self, number: i32) -> OffsetCommitRequest {
        let offset = Offset(number.cast_unsigned().into());
        commit_request(&self.group, &[(self.partition.clone(), offset)].into())
    }

    /// From 1, so that a group's offset counts its commits.
    fn numbers(&self) -> Numbers {
        Box::new((1..=u32::MAX).cycle().skip(self.committed as usize).map(u32::cast_signed))
    }

    fn records(&self) -> u64 {
        1
    }

    fn is_answered(&self) -> bool {
        true
    }

    fn on_reply(
        &self,
        reply: OffsetCommitResponse,
        due: Instant,
        tally: &mut Tally,
    ) -> anyhow::Result<()> {
        let answer = reply.topics.first().and_then(|topic| topic.partitions.first());
        let answer = answer.context("the reply to a commit names no partition")?;
        if tally.errors.note(check(answer.error_code, None)).context("a commit was refused")? {
            let now = Instant::now();
            tally.on_stored(Totals { records: 1, bytes: 0 }, now);
            tally.produced.time(due, now);
        }
        Ok(())
    }
}
