//! Brokers come, drain and go.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError::{InvalidRequest, StaleBrokerEpoch};

use super::Controller;
use super::partition::{Revision, remove};
use crate::ids::{BrokerId, BrokerRun, DirectoryId, PartitionId, TopicId};
use crate::metadata::{Broker, Change, MislaidCopy, PartitionState, Standing};
use crate::refusal::Refusal;

/// Clients refresh their metadata every five minutes, and have noticed a deletion by then.
const NAME_IS_REMEMBERED_MS: i64 = 15 * 60 * 1000;

impl Controller<'_> {
    /// Gives up these brokers, all in one step. A run that has been replaced is ignored.
    pub fn fence(&mut self, brokers: &[BrokerRun]) {
        let mut fenced = Vec::new();
        for &run in brokers {
            if self.registered(run).is_ok() {
                self.set_standing(run.id, Standing::Gone);
                fenced.push(run.id);
            }
        }
        self.revise_where(|it| it.in_sync.iter().any(|id| fenced.contains(id)), |_, _| ());
    }

    pub(super) fn register(
        &mut self,
        mut broker: Broker,
        damaged: &[PartitionId],
        cleaned: &[TopicId],
    ) -> Result<(), Refusal> {
        broker.check().map_err(|problem| Refusal::new(InvalidRequest, problem))?;
        let id = broker.id;
        let earlier = self.image.broker(id).cloned();
        if earlier.as_ref().is_some_and(|it| it.incarnation > broker.incarnation) {
            return Err(stale(broker.run()));
        }
        let same_run = earlier.as_ref().filter(|it| it.incarnation == broker.incarnation);
        broker.standing = match same_run.map(|it| it.standing) {
            Some(Standing::Draining) => Standing::Draining,
            _ => Standing::Live,
        };
        if earlier.as_ref() != Some(&broker) {
            self.decide(Change::SetBroker(broker.clone().into()));
        }
        self.note_cleaned(id, cleaned);

        let recorded = earlier.as_ref().map_or(&[][..], |it| &it.directories);
        let damaged = BTreeSet::from_iter(damaged);
        self.revise_where(
            |state| state.replicas.contains(&id),
            |partition_id, partition| {
                if same_run.is_none() {
                    restart(partition, &broker, recorded);
                }
                if same_run.is_none() && damaged.contains(&partition_id) {
                    partition.distrust(id);
                    partition.take_offline(id);
                }
            },
        );
        if broker.standing == Standing::Live {
            self.add_replicas_on(id);
        }
        Ok(())
    }

    /// Returns the number of partitions for which the broker should stay a while.
    pub(super) fn drain(&mut self, run: BrokerRun) -> Result<usize, Refusal> {
        if self.registered(run)?.standing == Standing::Gone {
            return Ok(0);
        }
        self.set_standing(run.id, Standing::Draining);
        let mut remaining = 0;
        self.revise_where(
            |state| state.in_sync.contains(&run.id),
            |_, partition| {
                let PartitionState { replicas, in_sync, min_in_sync, .. } = &partition.state;
                let fit = || replicas.iter().filter(|&&id| partition.is_fit(id));
                let has_successor = fit().any(|id| in_sync.contains(id));
                let is_needed = !has_successor || in_sync.len() <= (*min_in_sync).into();
                if is_needed && fit().any(|id| !in_sync.contains(id)) {
                    remaining += 1;
                } else if has_successor {
                    partition.leave(run.id);
                }
            },
        );
        Ok(remaining)
    }

    /// The broker's record, if `run` is its latest.
    pub(super) fn registered(&self, run: BrokerRun) -> Result<&Broker, Refusal> {
        self.image.broker(run.id).filter(|it| it.run() == run).ok_or_else(|| stale(run))
    }

    fn set_standing(&mut self, id: BrokerId, standing: Standing) {
        if let Some(broker) = self.image.broker(id).filter(|it| it.standing != standing) {
            self.decide(Change::SetBroker(Broker { standing, ..broker.clone() }.into()));
        }
    }

    /// Also drops the tombstones that have served their time.
    pub(super) fn note_cleaned(&mut self, broker: BrokerId, cleaned: &[TopicId]) {
        let cleaned = BTreeSet::from_iter(cleaned);
        for recorded in self.image.clone().tombstones() {
            let mut tombstone = recorded.clone();
            if cleaned.contains(&tombstone.topic) && tombstone.holders.contains(&broker) {
                remove(&mut tombstone.holders, broker);
                tombstone.cleaned_at_ms = self.wall_clock_ms;
            }
            let age_ms = self.wall_clock_ms - tombstone.cleaned_at_ms;
            if tombstone.holders.is_empty() && age_ms >= NAME_IS_REMEMBERED_MS {
                self.decide(Change::RemoveTombstone(tombstone.topic));
            } else if tombstone != *recorded {
                self.decide(Change::SetTombstone(tombstone));
            }
        }
    }
}

/// What a new run of `broker` means for one of its replicas. The last run had `recorded`.
fn restart(partition: &mut Revision, broker: &Broker, recorded: &[(DirectoryId, u64)]) {
    let id = broker.id;
    partition.leader_restarted = partition.state.leader == id;
    remove(&mut partition.state.offline, id);
    if storage(broker, recorded) != Storage::Intact {
        if partition.has_claim(id) {
            let directories = recorded.to_vec();
            partition.state.mislaid.push(MislaidCopy { broker: id, directories });
        }
        partition.distrust(id);
    }
    let PartitionState { mislaid, eligible, behind, .. } = &mut partition.state;
    let Some(at) = mislaid.iter().position(|it| it.broker == id) else { return };
    match storage(broker, &mislaid[at].directories) {
        Storage::Absent => return,
        Storage::Intact => {
            eligible.push(id);
            behind.insert(0, id);
        }
        // After enough restarts its run numbers would pass for those of the original.
        Storage::Rewound => {}
    }
    mislaid.remove(at);
}

/// From best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Storage {
    Intact,
    Absent,
    /// A directory has been replaced by an earlier copy of itself.
    Rewound,
}

/// What has become of the `recorded` directories.
fn storage(broker: &Broker, recorded: &[(DirectoryId, u64)]) -> Storage {
    let fates = recorded.iter().map(|(directory, then)| {
        match broker.directories.iter().find(|(id, _)| id == directory) {
            Some((_, now)) if now > then => Storage::Intact,
            Some(_) => Storage::Rewound,
            None => Storage::Absent,
        }
    });
    fates.max().unwrap_or(Storage::Intact)
}

fn stale(run: BrokerRun) -> Refusal {
    let BrokerRun { id, incarnation } = run;
    let message = format!("Run {incarnation} of broker {id} is not the one that is registered.");
    Refusal::new(StaleBrokerEpoch, message)
}
