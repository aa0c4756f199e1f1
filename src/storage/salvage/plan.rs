//! Reads all of one log, and works out what it is to become. Changes nothing.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::sifter::{Piece, Sifted, Sifter, Source};
use crate::ids::{LeaderEpoch, Offset};
use crate::record::batches;
use crate::runtime::{DirectoryEntry, Runtime};
use crate::storage::config::LogConfig;
use crate::storage::index::Index;
use crate::storage::index_files::read_index;
use crate::storage::layout::{self, LOG, UNAPPLIED};
use crate::storage::reopening::segment_files;
use crate::storage::scan::read_despite_errors;
use crate::storage::segment::Segment;
use crate::storage::summary::Summary;

/// What a data directory has of one log.
pub struct Remains {
    pub directory: PathBuf,
    pub listing: Vec<DirectoryEntry>,
    pub checkpointed: Summary,
    /// Otherwise its checkpoint is lost, and `checkpointed` is blank.
    pub is_known: bool,
    pub flushed: Offset,
    /// The journal's batches.
    pub journalled: Vec<u8>,
}

/// A segment that is written anew, as a draft.
pub struct Rewrite {
    pub base: Offset,
    pub revision: u32,
    pub original: Option<Original>,
    pub pieces: Vec<Piece>,
}

/// A segment's file, as it was read.
pub struct Original {
    pub path: PathBuf,
    pub size: u64,
    pub checksum: u32,
}

pub struct Plan {
    pub summary: Summary,
    pub rewrites: Vec<Rewrite>,
    /// A file that loses its padding, since another now follows it.
    pub trim: Option<(PathBuf, u64)>,
    pub lost: Vec<Range<Offset>>,
    pub damaged_files: Vec<PathBuf>,
    pub read_errors: Vec<io::Error>,
    /// The last file is damaged, and nothing says how far it went.
    pub end_is_unknown: bool,
}

impl Remains {
    /// See [`Sifter::latest_epoch`].
    pub async fn plan(
        &self,
        runtime: &impl Runtime,
        config: LogConfig,
        latest_epoch: Option<LeaderEpoch>,
    ) -> io::Result<Plan> {
        let old = &self.checkpointed;
        let may_have_gaps = !self.is_known && config.compaction.is_some();
        let mut sifter = Sifter {
            summary: old.clone(),
            config,
            now_ms: runtime.wall_clock_ms(),
            checkpointed_end: old.end,
            gaps_below: if may_have_gaps { Offset(i64::MAX) } else { old.holes.gaps_below },
            flushed: self.flushed,
            may_be_torn: self.is_known,
            latest_epoch,
            spares: self.spares(runtime).await?,
            next: old.segments[0].base,
            lost: Vec::new(),
        };
        let later = segment_files(&self.listing).into_iter().map(|(base, _)| base);
        let later = later.filter(|&base| base > old.active().base && !old.is_cut);
        let bases: Vec<_> = old.segments.iter().map(|it| it.base).chain(later).collect();
        let (mut all, mut read_errors) = (Vec::new(), Vec::new());
        for (index, &base) in bases.iter().enumerate() {
            let (checkpointed, file) = (old.segment(base), self.file(base));
            let (mut bytes, error) = match &file {
                Some((path, size)) => read_despite_errors(runtime, path, *size).await?,
                None => Default::default(),
            };
            let checksum = crc32fast::hash(&bytes);
            let file = file.map(|(path, size)| Original { path, size, checksum });
            if let Some(closed) = checkpointed.filter(|_| old.is_cut || base < old.active().base) {
                bytes.truncate(closed.size.0 as usize);
            }
            let (end, index) = (bases.get(index + 1).copied(), self.index(runtime, base).await);
            let is_unreadable = error.is_some();
            read_errors.extend(error);
            let source = Source { base, end, bytes, is_unreadable, checkpointed, index };
            let mut sifted = sifter.sift(source);
            if !sifted.differs {
                sifted.pieces = Vec::new();
                if let Some(same) = checkpointed.filter(|it| it.size == sifted.segment.size) {
                    sifted.segment = same.clone();
                }
            }
            all.push((sifted, file));
        }
        let end_is_unknown = !self.is_known && all.last().is_some_and(|(last, _)| last.is_damaged);
        // Spare batches get a segment of their own, which saves copying the last one. And no segment
        // that takes appends may end in a gap.
        if sifter.has_spares() {
            if all.last().is_some_and(|(last, _)| last.segment.base < sifter.next) {
                all.push((sifter.begin(sifter.next), None));
            }
            sifter.take_spares(&mut all.last_mut().expect("a log has a segment").0);
        }
        sifter.skip_to(self.flushed, false);
        if all.last().is_some_and(|(last, _)| last.end < sifter.next) {
            all.push((sifter.begin(sifter.next), None));
        }
        Ok(Plan { end_is_unknown, read_errors, ..self.conclude(sifter, all) })
    }

    fn conclude(&self, sifter: Sifter, all: Vec<(Sifted, Option<Original>)>) -> Plan {
        let Sifter { mut summary, next, lost, .. } = sifter;
        let (mut rewrites, mut damaged_files, mut trim) = (Vec::new(), Vec::new(), None);
        let count = all.len();
        summary.segments.clear();
        for (index, (sifted, file)) in all.into_iter().enumerate() {
            let Sifted { mut segment, pieces, differs, is_damaged, .. } = sifted;
            let (base, size, is_closed) = (segment.base, segment.size.0.into(), index + 1 < count);
            if let Some(old) = self.checkpointed.segment(base) {
                segment.revision = old.revision;
                if !old.is_empty() {
                    segment.first_append_ms = old.first_append_ms;
                }
                if !old.is_empty() && segment.size <= old.size {
                    segment.last_append_ms = old.last_append_ms;
                }
            }
            if is_closed {
                segment.index_peak();
            }
            damaged_files
                .extend(is_damaged.then(|| layout::segment_file(&self.directory, base, LOG)));
            if differs || (is_closed && file.is_none()) {
                segment.revision += 1;
                rewrites.push(Rewrite { base, revision: segment.revision, original: file, pieces });
            } else if let Some(padded) = file.filter(|it| is_closed && it.size > size) {
                trim = Some((padded.path, size));
            }
            summary.segments.push(segment);
        }
        if !self.is_known || !lost.is_empty() {
            summary.producers.excuse_all();
        }
        let holes = &mut summary.holes;
        if !self.is_known {
            holes.purged_below = holes.gaps_below;
        }
        holes.gaps_below = holes.gaps_below.max(lost.last().map_or(Offset(0), |it| it.end));
        // The next start then discards whatever else the files hold.
        (summary.end, summary.is_cut, summary.damaged_below) = (next, true, None);
        summary.watermark = summary.watermark.min(next);
        Plan {
            summary,
            rewrites,
            trim,
            lost,
            damaged_files,
            read_errors: Vec::new(),
            end_is_unknown: false,
        }
    }

    pub fn unapplied_files(&self) -> impl Iterator<Item = &str> {
        let names = self.listing.iter().map(|entry| &*entry.name);
        names.filter(|name| Path::new(name).extension().is_some_and(|it| it == UNAPPLIED))
    }

    async fn spares(&self, runtime: &impl Runtime) -> io::Result<BTreeMap<Offset, Bytes>> {
        let mut spares = BTreeMap::new();
        let mut take = |bytes: &[u8]| {
            for batch in batches(bytes).filter(|batch| batch.verify_checksum().is_ok()) {
                spares.insert(batch.header().base_offset(), Bytes::copy_from_slice(batch.bytes()));
            }
        };
        // A log that has been whole since may have gone on differently.
        if self.checkpointed.damaged_below.is_some() || !self.is_known {
            for name in self.unapplied_files() {
                take(&runtime.read_file(&self.directory.join(name)).await?.unwrap_or_default());
            }
        }
        take(&self.journalled);
        Ok(spares)
    }

    /// A segment lies under its draft's name until a broker has tidied up.
    fn file(&self, base: Offset) -> Option<(PathBuf, u64)> {
        let revision = self.checkpointed.segment(base).map_or(0, |it| it.revision);
        let draft = layout::draft_file(&self.directory, base, revision);
        [draft, layout::segment_file(&self.directory, base, LOG)].into_iter().find_map(|path| {
            let size = self.listing.iter().find(|entry| path.ends_with(&entry.name))?.size;
            Some((path, size))
        })
    }

    async fn index(&self, runtime: &impl Runtime, base: Offset) -> Option<Index> {
        let &Segment { saved, size, ref recent, .. } = self.checkpointed.segment(base)?;
        let mut index = read_index(runtime, &self.directory, base, saved, size).await?;
        index.extend(recent, Default::default());
        Some(index)
    }
}
