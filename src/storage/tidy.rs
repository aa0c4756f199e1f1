//! Makes a log's directory match a checkpoint, after retention or compaction has changed the log.
//!
//! The checkpoint is what commits such a change, and the files follow. So the same steps run after
//! each checkpoint and at recovery, and can be cut off and repeated.

use std::io;

use super::layout::{self, SegmentFile};
use super::log::Log;
use super::store::Store;
use super::summary::Summary;
use crate::ids::Offset;
use crate::runtime::{DirectoryEntry, Runtime};

/// The base offset and revision of each of a log's segments, in order.
pub struct Shape(Vec<(Offset, u32)>);

impl Shape {
    pub fn of(summary: &Summary) -> Self {
        Self(summary.segments.iter().map(|segment| (segment.base, segment.revision)).collect())
    }

    fn revision(&self, base: Offset) -> Option<u32> {
        self.0.binary_search_by_key(&base, |&(base, _)| base).ok().map(|index| self.0[index].1)
    }

    /// A segment after the last has been rolled since, and one before it has been dropped or merged.
    fn has_dropped(&self, base: Offset) -> bool {
        self.revision(base).is_none() && self.0.last().is_some_and(|&(last, _)| base < last)
    }
}

impl<R: Runtime> Store<R> {
    /// `entries` is the directory's listing. A draft that `shape` does not know is left alone if a
    /// compaction may be at work. Returns whether anything has changed.
    pub(super) async fn tidy(
        &self,
        log: &Log,
        entries: &[DirectoryEntry],
        shape: &Shape,
        may_be_compacting: bool,
    ) -> io::Result<bool> {
        let (mut renamed, mut obsolete) = (false, Vec::new());
        for entry in entries {
            let Some((base, kind)) = layout::parse_segment_file(&entry.name) else { continue };
            let path = log.directory.join(&entry.name);
            match kind {
                _ if shape.has_dropped(base) => obsolete.push((base, path)),
                SegmentFile::Draft(revision) if shape.revision(base) == Some(revision) => {
                    let segment = layout::segment_file(&log.directory, base, layout::LOG);
                    self.runtime.rename(&path, &segment).await?;
                    renamed = true;
                }
                SegmentFile::Draft(_) if !may_be_compacting => obsolete.push((base, path)),
                _ => {}
            }
        }
        // In this order the files make a whole log without a checkpoint too, at most times.
        if renamed {
            self.runtime.flush_directory(&log.directory).await?;
        }
        obsolete.sort();
        for (_, path) in &obsolete {
            self.runtime.remove(path).await?;
        }
        Ok(renamed || !obsolete.is_empty())
    }
}
