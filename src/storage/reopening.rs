//! Opens one log during recovery: its checkpoint, and then what its segments hold beyond that.

use std::io;
use std::path::PathBuf;

use super::layout::{self, SegmentFile};
use super::log::{FileEnd, Log, LogSpec};
use super::producers::Producers;
use super::recovering::{Leftover, Recovering};
use super::scan::{Rest, scan_segment};
use super::store::Store;
use super::summary::Summary;
use super::tidy::Shape;
use crate::ids::{LeaderEpoch, Offset, PartitionId};
use crate::runtime::{BLOCK_BYTES, DirectoryEntry, Runtime};

/// What the rest of a cluster means for a recovery.
pub struct Recourse<'a> {
    /// Whether other replicas can stand in for every log, so that a corrupt checkpoint or journal
    /// need not stop the start.
    pub covers_all: bool,
    /// The epoch that the controller has last handed out.
    pub latest_epoch: &'a dyn Fn(PartitionId) -> Option<LeaderEpoch>,
}

/// What is known of a log before its segments are read.
#[derive(Default)]
pub struct Evidence<'a> {
    pub summary: Option<Summary>,
    pub listing: Option<&'a [DirectoryEntry]>,
}

/// A partition's segment files, by base offset and size, in order.
type SegmentFiles = Vec<(Offset, u64)>;

impl<R: Runtime> Store<R> {
    pub(super) async fn open_log(
        &self,
        spec: LogSpec,
        evidence: Evidence<'_>,
        flushes_known: bool,
        recourse: Option<&Recourse<'_>>,
    ) -> io::Result<Recovering> {
        let log = self.create_log(spec);
        let directory_exists = evidence.listing.is_some();
        let listing = evidence.listing.unwrap_or_default();
        let mut files = segment_files(listing);
        let first_base = files.first().map_or(Offset(0), |&(base, _)| base);
        let mut checkpointed = evidence.summary.unwrap_or_else(|| Summary::new(log.id, first_base));
        if !flushes_known && checkpointed.end == first_base {
            checkpointed.producers = Producers::with_unknown_past(Default::default());
        }
        if self.tidy(&log, listing, &Shape::of(&checkpointed), false).await? {
            files = segment_files(&self.runtime.list_directory(&log.directory).await?);
        }
        if checkpointed.is_cut && missing_data(&log, &checkpointed, &files).is_none() {
            if directory_exists {
                self.cut_files(&log, checkpointed.active()).await?;
                files = segment_files(&self.runtime.list_directory(&log.directory).await?);
            }
            checkpointed.is_cut = false;
        }
        let mut summary = checkpointed.clone();
        let may_cut = summary.damaged_below.is_none() && flushes_known;
        summary.damaged_below.take_if(|_| recourse.is_none());

        let checks_epochs = flushes_known && latest_epoch(&summary, recourse).is_some();
        let scanned = match missing_data(&log, &summary, &files) {
            None => self.scan_new_data(&log, &mut summary, &files, may_cut, recourse).await?,
            Some(missing) => Err(missing),
        };
        if summary.holes.gaps_below > checkpointed.holes.gaps_below {
            // Only a lost checkpoint leaves gaps unknown, and tombstones may have been in them.
            summary.holes.purged_below = summary.holes.gaps_below;
            if log.state.borrow().config.compaction.is_none() {
                tracing::warn!(
                    "{}: offsets below {} are missing, and no checkpoint tells why. Unless the \
                     topic was once compacted or repaired, its segments are damaged",
                    log.directory.display(),
                    summary.holes.gaps_below
                );
            }
        }
        let active = summary.active();
        let file_size = size_of_file(&files, active.base);
        let leftover = file_size.map_or(Leftover::Nothing, |file_size| {
            let ends_cleanly = scanned.as_ref().is_ok_and(|rest| *rest != Rest::Damage)
                && file_size <= u64::from(active.size.0).next_multiple_of(BLOCK_BYTES as u64);
            Leftover::of(&checkpointed, &summary, ends_cleanly)
        });
        *log.files.lock().await = FileEnd {
            directory_exists,
            file_exists: file_size.is_some(),
            file_size: file_size.unwrap_or(0),
            ..FileEnd::default()
        };
        log.state.borrow_mut().restore(summary);
        let known_flushed = checkpointed.end.max(checkpointed.damaged_below.unwrap_or_default());
        Ok(Recovering {
            log,
            checkpointed,
            known_flushed,
            checks_epochs,
            damage: scanned.err(),
            leftover,
            unapplied: Vec::new(),
        })
    }

    /// Extends `summary` by the intact batches that follow it. Returns what follows them, or what is
    /// corrupt.
    async fn scan_new_data(
        &self,
        log: &Log,
        summary: &mut Summary,
        files: &SegmentFiles,
        may_cut: bool,
        recourse: Option<&Recourse<'_>>,
    ) -> io::Result<Result<Rest, String>> {
        let latest_epoch = latest_epoch(summary, recourse);
        let (config, now_ms) = (log.state.borrow().config, self.runtime.wall_clock_ms());
        let first = files.partition_point(|&(base, _)| base < summary.active().base);
        for (index, &(base, file_size)) in files.iter().enumerate().skip(first) {
            if base != summary.active().base {
                // A checkpoint knows where gaps may be. Without one they may be anywhere.
                let skips = if may_cut { summary.may_skip_to(base) } else { base > summary.end };
                if base != summary.end && !skips {
                    let end = summary.end;
                    return Ok(Err(at(
                        log,
                        base,
                        &format!("the log before it ends at offset {end}"),
                    )));
                }
                summary.roll(base);
            }
            let start = summary.active().size;
            if file_size == u64::from(start.0) {
                continue;
            }
            let file = self.segment_file(log, base, false).await?;
            let mut has_wrong_epoch = false;
            let rest = scan_segment(&self.runtime, &*file, start, file_size, async |batch| {
                let batch = batch.header();
                let follows = if may_cut { summary.admits(batch) } else { summary.precedes(batch) };
                // No checksum covers the epoch, but a torn write cannot change that alone. Of two
                // that are out of order either may be the wrong one, so cutting here is no cure.
                let epoch = batch.leader_epoch();
                let goes_back = follows && Some(epoch) < summary.last_epoch();
                has_wrong_epoch = latest_epoch.is_some_and(|it| epoch > it || goes_back);
                let fits = follows
                    && !has_wrong_epoch
                    && summary.active().can_index(batch.last_offset(), batch.size());
                Ok(fits.then(|| summary.push(batch, &config, now_ms)).is_some())
            })
            .await;
            let rest = match rest {
                Ok(_) if has_wrong_epoch => return Ok(Err(ends_early(log, summary))),
                Ok(rest) => rest,
                // The error may pass, but a claim that has been given up is gone.
                Err(error) if recourse.is_some_and(|it| !it.covers_all) => return Err(error),
                Err(error) => return Ok(Err(format!("{error}, at offset {}", summary.end))),
            };
            // A segment is trimmed and flushed before the next one is created.
            let is_last = index + 1 == files.len();
            match rest {
                Rest::Nothing => {}
                _ if is_last && (may_cut || rest == Rest::Padding) => return Ok(Ok(rest)),
                _ => return Ok(Err(ends_early(log, summary))),
            }
        }
        Ok(Ok(Rest::Nothing))
    }
}

/// The bound on a log's epochs in a cluster. A checkpoint that knows of a later epoch shows that the
/// controller's word is out of date.
fn latest_epoch(checkpointed: &Summary, recourse: Option<&Recourse<'_>>) -> Option<LeaderEpoch> {
    (recourse?.latest_epoch)(checkpointed.id).filter(|&it| Some(it) >= checkpointed.last_epoch())
}

pub(super) fn segment_files(listing: &[DirectoryEntry]) -> SegmentFiles {
    let logs = listing.iter().filter_map(|entry| match layout::parse_segment_file(&entry.name)? {
        (base, SegmentFile::Log) => Some((base, entry.size)),
        _ => None,
    });
    let mut files: SegmentFiles = logs.collect();
    files.sort_unstable();
    files
}

fn size_of_file(files: &SegmentFiles, base: Offset) -> Option<u64> {
    files.binary_search_by_key(&base, |&(base, _)| base).ok().map(|index| files[index].1)
}

/// Names the first segment whose file is shorter than the checkpoint says.
fn missing_data(log: &Log, summary: &Summary, files: &SegmentFiles) -> Option<String> {
    summary.segments.iter().find_map(|segment| {
        let size = size_of_file(files, segment.base).unwrap_or(0);
        let problem = || format!("{size} of its {} bytes are there", segment.size);
        (size < u64::from(segment.size.0)).then(|| at(log, segment.base, &problem()))
    })
}

pub(super) fn ends_early(log: &Log, summary: &Summary) -> String {
    let (active, end) = (summary.active(), summary.end);
    at(log, active.base, &format!("no intact batch at position {}, offset {end}", active.size))
}

fn at(log: &Log, base: Offset, problem: &str) -> String {
    let path: PathBuf = layout::segment_file(&log.directory, base, layout::LOG);
    format!("{}: {problem}", path.display())
}
