//! Carries a salvage out. Up to the move of the old run, nothing is changed that a start would miss.

use std::io;
use std::path::{Path, PathBuf};

use super::plan::{Original, Rewrite};
use super::sifter::Piece;
use super::{Patient, Salvage};
use crate::ids::ShardId;
use crate::record::batches;
use crate::runtime::{DirectFile, Flush, Runtime};
use crate::storage::checkpoint::Checkpoint;
use crate::storage::directory::{Run, SET_ASIDE, create_within};
use crate::storage::label::Label;
use crate::storage::layout::{self, LOG, OFFSET_INDEX, TIME_INDEX, UNAPPLIED};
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
            if let Err(error) = patient.write_files(runtime, &self.root, &shelf).await {
                for patient in &self.patients {
                    patient.discard_files(runtime, &shelf).await;
                }
                return Err(error);
            }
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
        if rewrites.is_empty() && first_journalled.is_none() {
            return Ok(());
        }
        create_within(runtime, root, directory).await?;
        Label::write(runtime, directory, remains.checkpointed.id.topic).await?;
        if let Some(first) = first_journalled {
            let path = layout::segment_file(directory, first.header().base_offset(), UNAPPLIED);
            runtime.write_file(&path, 0, remains.journalled.clone(), Flush::Yes).await?;
        }
        for Rewrite { base, revision, original, pieces } in rewrites {
            let old = match original {
                Some(original) => original.read_again(runtime).await?,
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

    /// Gives back the space that a failed salvage has taken, which a start may need.
    async fn discard_files(&self, runtime: &impl Runtime, shelf: &Path) {
        for &Rewrite { base, revision, .. } in &self.plan.rewrites {
            let _ =
                runtime.remove(&layout::draft_file(&self.remains.directory, base, revision)).await;
            let _ = runtime.remove(&layout::segment_file(&shelf.join(&self.name), base, LOG)).await;
        }
    }

    /// If this is cut off, the next start puts the drafts in place and ignores the other files.
    async fn clear_up(&self, runtime: &impl Runtime, root: &Path, shelf: &Path) -> io::Result<()> {
        let (directory, kept) = (&self.remains.directory, shelf.join(&self.name));
        for name in self.remains.unapplied_files() {
            create_within(runtime, root, &kept).await?;
            runtime.rename(&directory.join(name), &kept.join(name)).await?;
            runtime.flush_directory(&kept).await?;
        }
        for &Rewrite { base, revision, ref original, .. } in &self.plan.rewrites {
            for extension in [OFFSET_INDEX, TIME_INDEX] {
                runtime.remove(&layout::segment_file(directory, base, extension)).await?;
            }
            // Unlike its copy, the file itself may yet yield the blocks that could not be read.
            if let Some(original) = original {
                runtime.rename(&original.path, &layout::segment_file(&kept, base, LOG)).await?;
                runtime.flush_directory(&kept).await?;
            }
            let draft = layout::draft_file(directory, base, revision);
            runtime.rename(&draft, &layout::segment_file(directory, base, LOG)).await?;
            runtime.flush_directory(directory).await?;
        }
        Ok(())
    }
}

impl Original {
    /// A failing disk may not yield twice what the plan has picked.
    async fn read_again(&self, runtime: &impl Runtime) -> io::Result<Vec<u8>> {
        let (bytes, error) = read_despite_errors(runtime, &self.path, self.size).await?;
        if crc32fast::hash(&bytes) == self.checksum {
            return Ok(bytes);
        }
        Err(error.unwrap_or_else(|| layout::invalid(&self.path, "two reads of the file differ")))
    }
}
