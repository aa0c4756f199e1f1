//! Decisions about leaders and in-sync sets. Each makes at most one change a topic.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::{
    ElectionNotNeeded, EligibleLeadersNotAvailable, PreferredLeaderNotAvailable,
};

use super::partition::{Gains, Revision, remove};
use super::{Controller, Election};
use crate::ids::{BrokerId, BrokerRun, PartitionId, TopicId};
use crate::metadata::{Change, ClusterImage, PartitionState, Proposal, Standing};
use crate::refusal::Refusal;

/// The partitions that one decision has revised so far.
pub(super) struct Revisions {
    image: ClusterImage,
    revised: BTreeMap<TopicId, BTreeMap<i32, PartitionState>>,
    gains: Gains,
}

impl Revisions {
    fn new(image: &ClusterImage) -> Self {
        Self { image: image.clone(), revised: BTreeMap::new(), gains: Gains::default() }
    }

    /// Edits a partition and settles it. Returns `None` if there is no such partition.
    pub fn revise<T>(
        &mut self,
        id: PartitionId,
        edit: impl FnOnce(&mut Revision) -> T,
    ) -> Option<T> {
        let topic = self.image.topic_by_id(id.topic)?;
        let revised = self.revised.get(&id.topic).and_then(|it| it.get(&id.index));
        let before = revised.or(topic.partition(id.index))?;
        let mut revision = Revision::new(before.clone(), &self.image, &topic.config);
        let outcome = edit(&mut revision);
        revision.settle(&mut self.gains);
        let Revision { mut state, elected_uncleanly, .. } = revision;
        if elected_uncleanly {
            tracing::warn!(
                "unclean election: broker {} is to lead {}-{}, and may lack acknowledged records",
                state.leader,
                topic.name,
                id.index
            );
        }
        if state != *before {
            state.version = before.version.wrapping_add(1);
            self.revised.entry(id.topic).or_default().insert(id.index, state);
        }
        Some(outcome)
    }
}

impl Controller<'_> {
    /// Hands partitions back to their preferred leaders, where those are among `steady`.
    pub fn prefer_leaders(&mut self, steady: &[BrokerId]) {
        self.revise_where(
            |it| it.leader != it.replicas[0] && steady.contains(&it.replicas[0]),
            |_, partition| _ = partition.prefer(),
        );
    }

    pub(super) fn change_in_sync(&mut self, sender: BrokerRun, proposals: &[Proposal]) {
        let is_current = self.registered(sender).is_ok_and(|it| it.standing != Standing::Gone);
        self.revise(|revisions| {
            for proposal in proposals {
                revisions.revise(proposal.partition, |partition| {
                    if partition.state.version != proposal.version {
                        return;
                    }
                    // Even if nothing is granted: only a new version ends a leader's wait.
                    partition.state.version = proposal.version.wrapping_add(1);
                    if is_current && partition.state.leader == sender.id {
                        grant(partition, proposal);
                    }
                });
            }
        });
    }

    pub(super) fn fail_replicas(
        &mut self,
        run: BrokerRun,
        partitions: &[PartitionId],
    ) -> Result<(), Refusal> {
        self.registered(run)?;
        self.revise(|revisions| {
            partitions
                .iter()
                .for_each(|&id| _ = revisions.revise(id, |it| it.take_offline(run.id)));
        });
        Ok(())
    }

    pub(super) fn give_up_replica(
        &mut self,
        run: BrokerRun,
        id: PartitionId,
    ) -> Result<(), Refusal> {
        self.registered(run)?;
        let give_up = |partition: &mut Revision| {
            if partition.state.in_sync.iter().any(|&id| id != run.id && partition.is_fit(id)) {
                partition.distrust(run.id);
                partition.take_offline(run.id);
            }
        };
        self.revise(|revisions| revisions.revise(id, give_up));
        Ok(())
    }

    pub(super) fn restore_replicas(
        &mut self,
        run: BrokerRun,
        partitions: &[(PartitionId, u32)],
    ) -> Result<(), Refusal> {
        self.registered(run)?;
        self.revise(|revisions| {
            for &(id, version) in partitions {
                revisions.revise(id, |partition| {
                    // The replica may have failed again since.
                    if partition.state.version == version {
                        remove(&mut partition.state.offline, run.id);
                    }
                });
            }
        });
        Ok(())
    }

    pub(super) fn elect_leaders(
        &mut self,
        election: Election,
        partitions: &[PartitionId],
    ) -> Vec<Result<(), Refusal>> {
        let elect = match election {
            Election::Preferred => elect_preferred,
            Election::Unclean => elect_uncleanly,
        };
        self.revise(|revisions| {
            let outcomes = partitions.iter().map(|&id| revisions.revise(id, elect));
            outcomes.map(|it| it.unwrap_or_else(|| Err(Refusal::unknown_topic()))).collect()
        })
    }

    /// Brings a topic's partitions in line with its settings.
    pub(super) fn settle_topic(&mut self, id: TopicId) {
        if let Some(topic) = self.image.topic_by_id(id).cloned() {
            self.revise(|revisions| {
                topic.partition_ids().for_each(|id| _ = revisions.revise(id, |_| ()))
            });
        }
    }

    pub(super) fn settle_all(&mut self) {
        self.revise_where(|_| true, |_, _| ());
    }

    pub(super) fn revise_where(
        &mut self,
        concerns: impl Fn(&PartitionState) -> bool,
        mut edit: impl FnMut(PartitionId, &mut Revision),
    ) {
        let image = self.image.clone();
        let partitions = image.topics().flat_map(|it| it.partition_ids().zip(&it.partitions));
        self.revise(|revisions| {
            for (id, _) in partitions.filter(|(_, state)| concerns(state)) {
                revisions.revise(id, |partition| edit(id, partition));
            }
        });
    }

    pub(super) fn revise<T>(&mut self, decision: impl FnOnce(&mut Revisions) -> T) -> T {
        let mut revisions = Revisions::new(&self.image);
        let outcome = decision(&mut revisions);
        for (topic, partitions) in revisions.revised {
            self.decide(Change::UpdatePartitions { topic, partitions: Vec::from_iter(partitions) });
        }
        outcome
    }
}

fn grant(partition: &mut Revision, proposal: &Proposal) {
    let leader = partition.state.leader;
    proposal.leave.iter().filter(|&&id| id != leader).for_each(|&id| partition.leave(id));
    for &run in &proposal.join {
        // What an earlier run had copied, a later one may have lost.
        let is_current = partition.image().broker(run.id).is_some_and(|it| it.run() == run);
        if is_current && partition.is_fit(run.id) && partition.state.replicas.contains(&run.id) {
            partition.join(run.id);
        }
    }
    proposal.successor.inspect(|&id| partition.hand_over(id));
}

fn elect_preferred(partition: &mut Revision) -> Result<(), Refusal> {
    let preferred = partition.state.replicas[0];
    if partition.state.leader == preferred {
        return Err(Refusal::new(ElectionNotNeeded, "The preferred replica already leads."));
    }
    partition.prefer().then_some(()).ok_or_else(|| {
        let message = format!("Broker {preferred} is preferred, but not running or not in sync.");
        Refusal::new(PreferredLeaderNotAvailable, message)
    })
}

fn elect_uncleanly(partition: &mut Revision) -> Result<(), Refusal> {
    let PartitionState { leader, offline, replicas, .. } = &partition.state;
    if *leader != BrokerId::NOBODY && !offline.contains(leader) {
        return Err(Refusal::new(ElectionNotNeeded, "The partition has a leader."));
    }
    if !replicas.iter().any(|&id| partition.is_fit(id)) {
        return Err(Refusal::new(EligibleLeadersNotAvailable, "No replica is running."));
    }
    partition.allows_unclean = true;
    Ok(())
}
