//! Carries a salvage out. Up to the move of the old run, nothing is changed that a start would miss.

use std::io;
use std::path::{Path, PathBuf};

use super::plan::Rewrite;
use super::sifter::Piece;
use super::{Patient, Salvage};
use crate::ids::ShardId;
use crate::record::batches;
use crate::runtime::{DirectFile, Flush, Runtime};
use crate::storage::checkpoint::Checkpoint;
use crate::storage::directory::{Run, SET_ASIDE, create_within};
use crate::storage::layout::{self, LOG, OFFSET_INDEX, PARTITION_METADATA, TIME_INDEX, UNAPPLIED};
use crate::storage::scan::read_despite_errors;

impl Salvage {
    /// Where the originals are kept.
    pub fn shelf(&self) -> PathBuf {
        let run = self.run.as_ref().map_or(0, |run| run.number);
        self.root.join(SET_ASIDE).join(format!("before-repair-{run}"))
    }

    pub async fn apply(&self, runtime: &impl Runtime) -> io::Result<()> {
        let shelf = self.shelf();
        create_within(runtime, &self.root, &shelf).await?;
        for patient in &self.patients {
            patient.write_files(runtime, &self.root, &shelf).await?;
        }
        let run = Run::begin(runtime, &self.root, self.run.as_ref(), 1).await?;
        let logs = self.patients.iter().map(Patient::summary).chain(self.blanks.iter().cloned());
        Checkpoint { replay_from: 1, logs: logs.collect() }
            .write(runtime, &run.checkpoint(ShardId(0)))
            .await?;
        if let Some(old) = &self.run {
            runtime.rename(&old.path, &shelf.join("journal")).await?;
            runtime.flush_directory(&shelf).await?;
            runtime.flush_directory(old.path.parent().expect("it is in the journal's")).await?;
        }
        for patient in self.patients.iter().filter(|patient| !patient.is_left()) {
            patient.clear_up(runtime, &self.root, &shelf).await?;
        }
        Ok(())
    }
}

impl Patient {
    async fn write_files(
        &self,
        runtime: &impl Runtime,
        root: &Path,
        shelf: &Path,
    ) -> io::Result<()> {
        let (remains, plan, directory) = (&self.remains, &self.plan, &self.remains.directory);
        let first_journalled = batches(&remains.journalled).next().filter(|_| self.is_left());
        let rewrites = if self.is_left() { &[][..] } else { &plan.rewrites };
        if let Some((path, size)) = plan.trim.as_ref().filter(|_| !self.is_left()) {
            runtime.open_direct(path, false).await?.truncate(*size).await?;
        }
        if rewrites.is_empty() && first_journalled.is_none() && !self.is_mislabelled {
            return Ok(());
        }
        create_within(runtime, root, directory).await?;
        let label = layout::partition_metadata(remains.checkpointed.id.topic);
        runtime.write_file(&directory.join(PARTITION_METADATA), 0, label, Flush::Yes).await?;
        runtime.flush_directory(directory).await?;
        if let Some(first) = first_journalled {
            let path = layout::segment_file(directory, first.header().base_offset(), UNAPPLIED);
            runtime.write_file(&path, 0, remains.journalled.clone(), Flush::Yes).await?;
        }
        for Rewrite { base, revision, original, pieces } in rewrites {
            let old = match original {
                Some((path, size)) => read_despite_errors(runtime, path, *size).await?,
                None => Vec::new(),
            };
            let parts = pieces.iter().map(|piece| match piece {
                Piece::OfFile(range) => &old[range.clone()],
                Piece::Other(batch) => &batch[..],
            });
            let draft = layout::draft_file(directory, *base, *revision);
            runtime.write_file(&draft, 0, Vec::from_iter(parts).concat(), Flush::Yes).await?;
            if original.is_some() {
                let kept = shelf.join(&self.name);
                create_within(runtime, root, &kept).await?;
                runtime
                    .write_file(&layout::segment_file(&kept, *base, LOG), 0, old, Flush::Yes)
                    .await?;
                runtime.flush_directory(&kept).await?;
            }
        }
        runtime.flush_directory(directory).await
    }

    /// If this is cut off, the files that stay are ignored.
    async fn clear_up(&self, runtime: &impl Runtime, root: &Path, shelf: &Path) -> io::Result<()> {
        let (directory, kept) = (&self.remains.directory, shelf.join(&self.name));
        for name in self.remains.unapplied_files() {
            create_within(runtime, root, &kept).await?;
            runtime.rename(&directory.join(name), &kept.join(name)).await?;
            runtime.flush_directory(&kept).await?;
        }
        for rewrite in &self.plan.rewrites {
            for extension in [OFFSET_INDEX, TIME_INDEX] {
                runtime.remove(&layout::segment_file(directory, rewrite.base, extension)).await?;
            }
        }
        Ok(())
    }
}
