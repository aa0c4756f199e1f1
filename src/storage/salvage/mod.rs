//! Saves all that is intact in the data directory of a stopped broker, at the offsets that it had.
//!
//! A salvage is planned without a change to any file. It is carried out as a run of its own: new
//! segments are written as drafts, the journal's batches among them, and a checkpoint names them. Moving
//! the old run to `set-aside/` commits that, and the drafts then take the originals' places.

mod apply;
mod plan;
mod sifter;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use super::checkpoint::Checkpoint;
use super::directory::{Run, list_if_there};
use super::journal::{self, Entry};
use super::label::Label;
use super::layout;
use super::log::LogSpec;
use super::reopening::segment_files;
use super::summary::Summary;
use crate::ids::{LeaderEpoch, Offset, PartitionId, ShardId};
use crate::runtime::Runtime;
use plan::{Plan, Remains};

/// A log that the metadata gives to this broker.
pub struct Expected {
    pub spec: LogSpec,
    /// Another replica is known to hold every committed record.
    pub is_covered: bool,
    /// The epoch that the controller has last handed out.
    pub latest_epoch: LeaderEpoch,
}

pub struct Salvage {
    root: PathBuf,
    run: Option<Run>,
    /// What is wrong with the checkpoints and the journals.
    troubles: Vec<String>,
    patients: Vec<Patient>,
    /// Logs that may have been here, and must be in doubt.
    blanks: Vec<Summary>,
}

struct Patient {
    name: String,
    remains: Remains,
    plan: Plan,
    is_covered: bool,
    /// It may have lost records of which nothing is known.
    is_in_doubt: bool,
}

/// What the last run's checkpoint and journal say of one log.
#[derive(Default)]
struct Record {
    summary: Option<Summary>,
    /// The end that was flushed and the batches, by generation.
    journalled: BTreeMap<u32, (Offset, Vec<u8>)>,
}

impl Salvage {
    pub async fn plan(runtime: &impl Runtime, root: &Path, logs: &[Expected]) -> io::Result<Self> {
        let run = Run::last(runtime, root).await?;
        let (troubles, patients, blanks) = Default::default();
        let mut salvage = Self { root: root.to_owned(), run, troubles, patients, blanks };
        let (mut records, is_complete) = salvage.read_run(runtime).await?;
        for log in logs {
            let record = records.remove(&log.spec.id).unwrap_or_default();
            let patient = salvage.examine(runtime, log, record, is_complete).await?;
            salvage.patients.extend(patient);
        }
        Ok(salvage)
    }

    pub fn logs(&self) -> impl Iterator<Item = PartitionId> {
        self.patients.iter().map(|patient| patient.remains.checkpointed.id)
    }

    /// Whether a log may have had records here of which no trace is left.
    pub fn has_lost_track(&self) -> bool {
        !self.troubles.is_empty()
    }

    /// Has a log that no directory holds give up its claim at the next start.
    pub fn doubt(&mut self, log: PartitionId) {
        self.blanks
            .push(Summary { damaged_below: Some(Offset(0)), ..Summary::new(log, Offset(0)) });
    }

    /// Whether anything is wrong that a start would not put right.
    pub fn is_needed(&self) -> bool {
        self.has_lost_track() || self.patients.iter().any(|it| it.is_damaged() && !it.is_covered)
    }

    /// One line for each thing that is wrong.
    pub fn findings(&self) -> Vec<String> {
        let mut lines = self.troubles.clone();
        for patient in self.patients.iter().filter(|patient| patient.is_damaged()) {
            let Patient { name, plan, .. } = patient;
            lines.extend(plan.read_errors.iter().map(io::Error::to_string));
            lines.extend(plan.damaged_files.iter().map(|it| format!("{}: damaged", it.display())));
            if patient.is_left() || (patient.is_covered && !self.is_needed()) {
                lines.push(format!("{name}: left as it is; the broker repairs it from a replica"));
                continue;
            }
            lines.extend(plan.lost.iter().map(|lost| match lost.end - lost.start {
                1 => format!("{name}: offset {} is lost", lost.start),
                _ => format!("{name}: offsets {} to {} are lost", lost.start, lost.end + -1),
            }));
            if plan.end_is_unknown {
                lines.push(format!(
                    "{name}: any records from offset {} on are lost",
                    plan.summary.end
                ));
            } else if plan.lost.is_empty() {
                lines.push(format!("{name}: no record is lost"));
            }
        }
        lines
    }

    /// Also returns whether there is every checkpoint, so that a log without a summary was blank.
    async fn read_run(
        &mut self,
        runtime: &impl Runtime,
    ) -> io::Result<(BTreeMap<PartitionId, Record>, bool)> {
        let mut records = BTreeMap::<_, Record>::new();
        let Some(run) = &self.run else { return Ok((records, false)) };
        let mut is_complete = true;
        for shard in (0..run.shards).map(ShardId) {
            let path = run.checkpoint(shard);
            let checkpoint = Checkpoint::read(runtime, &path).await;
            let checkpoint = checkpoint
                .and_then(|found| {
                    found.ok_or_else(|| layout::invalid(&path, "the file is missing"))
                })
                .inspect_err(|error| self.troubles.push(format!("{error}; it is rebuilt")))
                .ok();
            let from = checkpoint.as_ref().map(|it| it.replay_from);
            is_complete &= from.is_some();
            for summary in checkpoint.into_iter().flat_map(|it| it.logs) {
                let record = records.entry(summary.id).or_default();
                record.summary = Some(summary);
            }
            let note = |entry: Entry<'_>| {
                let record = records.entry(entry.log).or_default();
                let (flushed, batches) = record.journalled.entry(entry.generation).or_default();
                *flushed = entry.end.max(*flushed);
                batches.extend_from_slice(entry.batches);
            };
            if let Some(hole) = journal::replay(runtime, &run.path, shard, from, note).await? {
                self.troubles.push(format!(
                    "{hole}. Records that were the last of their partitions cannot be named, and \
                     their offsets will be used again"
                ));
            }
        }
        Ok((records, is_complete))
    }

    /// `None` if the log is not in this directory.
    async fn examine(
        &self,
        runtime: &impl Runtime,
        Expected { spec, is_covered, latest_epoch }: &Expected,
        Record { summary, mut journalled }: Record,
        is_complete: bool,
    ) -> io::Result<Option<Patient>> {
        let (name, directory) = (spec.directory_name.clone(), self.root.join(&spec.directory_name));
        let listing = list_if_there(runtime, &directory).await?;
        let first_base = segment_files(&listing).first().map(|&(base, _)| base);
        let had_files = summary.as_ref().is_some_and(Summary::has_batches);
        let is_ours = match Label::read(runtime, &directory, Some(spec.id.topic)).await? {
            Label::Expected | Label::Marred => true,
            Label::Illegible => had_files,
            Label::Other(_) => false,
        };
        if summary.is_none() && journalled.is_empty() && !is_ours {
            return Ok(None);
        }
        if first_base.is_some() && !is_ours {
            let problem = "it seems to hold another topic of this name; move it elsewhere";
            return Err(layout::invalid(&directory, problem));
        }

        // A start that has neither a checkpoint nor a sound log records no more than the damage.
        let is_known =
            summary.as_ref().map_or(is_complete, |it| had_files || it.damaged_below.is_none());
        let checkpointed = summary.unwrap_or_else(|| {
            let latest = journalled.keys().copied().max().filter(|_| !is_known);
            let blank = Summary::new(spec.id, first_base.unwrap_or_default());
            Summary { generation: latest.unwrap_or(0), ..blank }
        });
        let (noted, journalled) = journalled.remove(&checkpointed.generation).unwrap_or_default();
        let flushed =
            noted.max(checkpointed.end).max(checkpointed.damaged_below.unwrap_or_default());
        let is_in_doubt = self.has_lost_track() || checkpointed.damaged_below.is_some();
        let remains = Remains { directory, listing, checkpointed, is_known, flushed, journalled };
        let plan =
            remains.plan(runtime, spec.config, (!is_covered).then_some(*latest_epoch)).await?;
        Ok(Some(Patient { name, remains, plan, is_covered: *is_covered, is_in_doubt }))
    }
}

impl Patient {
    fn is_damaged(&self) -> bool {
        !(self.plan.lost.is_empty() && self.plan.damaged_files.is_empty())
            || (self.remains.checkpointed.damaged_below.is_some() && !self.is_covered)
    }

    /// With a gap where the others have records, it could one day lead without them.
    fn is_left(&self) -> bool {
        self.is_covered && !self.plan.lost.is_empty()
    }

    fn summary(&self) -> Summary {
        let Remains { checkpointed, flushed, .. } = &self.remains;
        if self.is_left() {
            let lacks_some = self.is_in_doubt || *flushed > checkpointed.end;
            return Summary {
                damaged_below: lacks_some.then_some(*flushed),
                ..checkpointed.clone()
            };
        }
        let doubt = (self.is_covered && self.is_in_doubt).then_some(self.plan.summary.end);
        Summary { damaged_below: doubt, ..self.plan.summary.clone() }
    }
}
