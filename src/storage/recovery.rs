//! Brings a store back: the last checkpoint, then what the segments hold beyond it, then the journal.
//!
//! Damage past the last known flush is a torn tail, and is cut. Damage before it is corruption:
//! the log stays offline and its files stay as they are. Nothing is changed until the whole journal
//! has been read, because it may tell of later flushes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use super::checkpoint::Checkpoint;
use super::concurrent::{CONCURRENT_LOGS, for_each};
use super::directory::DataDirectory;
use super::journal::{self, Entry};
use super::layout::{self, SegmentFile};
use super::log::{FileEnd, Log, LogSpec, Status};
use super::pace::Tempo;
use super::producers::Producers;
use super::recovering::Recovering;
use super::scan::{Rest, scan_segment};
use super::store::{Store, StoreLimits};
use super::summary::Summary;
use super::tidy::Shape;
use crate::ids::{LeaderEpoch, Offset, PartitionId, ShardId};
use crate::record::batches;
use crate::runtime::{DirectFile, DirectoryEntry, Flush, Runtime};

/// What the metadata says about a partition of which there is data.
pub enum Claim {
    Ours(LogSpec),
    /// Another shard owns it, or it has been deleted.
    NotOurs,
    Unknown,
}

/// What the rest of a cluster means for a recovery.
pub struct Recourse<'a> {
    /// Whether other replicas can stand in for every log, so that a corrupt checkpoint or journal
    /// need not stop the start.
    pub covers_all: bool,
    /// The epoch that the controller has last handed out.
    pub latest_epoch: &'a dyn Fn(PartitionId) -> Option<LeaderEpoch>,
}

pub struct Recovered<R: Runtime> {
    pub store: Rc<Store<R>>,
    /// The journal held records of unknown topics.
    pub found_unknown: bool,
    /// A checkpoint or journal was corrupt, so any log may have lost records, even one that was not
    /// found. The caller must put them in doubt before the new run counts.
    pub lost_track: bool,
}

/// What is known of a log before its segments are read.
#[derive(Default)]
struct Evidence<'a> {
    summary: Option<Summary>,
    listing: Option<&'a [DirectoryEntry]>,
}

/// A partition's segment files, by base offset and size, in order.
type SegmentFiles = Vec<(Offset, u64)>;

impl<R: Runtime> Store<R> {
    /// Recovers the logs that `claim` gives to this shard, up to a checkpoint of the new run. Also
    /// returns whether the journal held records of unknown topics.
    pub async fn recover(
        runtime: R,
        directory: &DataDirectory,
        shard: ShardId,
        limits: StoreLimits,
        claim: impl Fn(PartitionId) -> Claim,
    ) -> io::Result<(Rc<Self>, bool)> {
        let recovered = Self::recover_with(runtime, directory, shard, limits, claim, None).await?;
        Ok((recovered.store, recovered.found_unknown))
    }

    /// The same, for a broker that may be one of a cluster.
    pub async fn recover_with(
        runtime: R,
        directory: &DataDirectory,
        shard: ShardId,
        limits: StoreLimits,
        claim: impl Fn(PartitionId) -> Claim,
        recourse: Option<&Recourse<'_>>,
    ) -> io::Result<Recovered<R>> {
        let store = Self::new(runtime, directory, shard, limits);
        let mut lost_track = false;
        let mut tolerate = |error: io::Error| {
            if !recourse.is_some_and(|it| it.covers_all) {
                let advice = "Run `corelog repair`, which salvages all that is intact";
                return Err(io::Error::new(error.kind(), format!("{error}. {advice}")));
            }
            tracing::error!("{error}. The replicas concerned must catch up before they may lead");
            lost_track = true;
            Ok(())
        };
        let mut evidence = BTreeMap::<PartitionId, Evidence>::new();
        for (id, listing) in &directory.partitions {
            evidence.entry(*id).or_default().listing = Some(listing);
        }
        let mut journals = Vec::new();
        if let Some(run) = &directory.previous_run {
            // With as many shards as before, each partition has the owner that it had.
            let same_owners = run.shards == directory.run.shards;
            for old in (0..run.shards).map(ShardId).filter(|&old| !same_owners || old == shard) {
                let checkpoint = Checkpoint::read(&store.runtime, &run.checkpoint(old)).await;
                let checkpoint = checkpoint.or_else(|error| tolerate(error).map(|()| None))?;
                journals.push((&run.path, old, checkpoint.as_ref().map(|it| it.replay_from)));
                for summary in checkpoint.into_iter().flat_map(|it| it.logs) {
                    let id = summary.id;
                    evidence.entry(id).or_default().summary = Some(summary);
                }
            }
        }
        // Without its checkpoints, nothing says that a damaged end was never acknowledged.
        let flushes_known =
            !journals.is_empty() && journals.iter().all(|(.., from)| from.is_some());

        let logs = RefCell::new(BTreeMap::new());
        for_each(evidence, CONCURRENT_LOGS, async |(id, evidence)| {
            if let Claim::Ours(spec) = claim(id) {
                let recovering = store.open_log(spec, evidence, flushes_known, recourse).await?;
                logs.borrow_mut().insert(id, recovering);
            }
            Ok(())
        })
        .await?;

        let mut logs = logs.into_inner();
        let mut found_unknown = false;
        let now_ms = store.runtime.wall_clock_ms();
        for (path, old, from) in journals {
            let mut with_log = |entry: Entry<'_>, act: &dyn Fn(&mut Recovering, Entry<'_>)| {
                if let Some(recovering) = logs.get_mut(&entry.log) {
                    return act(recovering, entry);
                }
                match claim(entry.log) {
                    Claim::Ours(spec) => {
                        let recovering = Recovering::new(store.create_log(spec));
                        act(logs.entry(entry.log).or_insert(recovering), entry);
                    }
                    Claim::NotOurs => {}
                    Claim::Unknown => found_unknown = true,
                }
            };
            if from.is_none() {
                let learn = |entry: Entry<'_>| with_log(entry, &Recovering::learn_generation);
                journal::replay(&store.runtime, path, old, from, learn).await?;
            }
            let replay = |entry: Entry<'_>| with_log(entry, &|log, it| log.replay(&it, now_ms));
            let hole = journal::replay(&store.runtime, path, old, from, replay).await?;
            hole.map_or(Ok(()), &mut tolerate)?;
        }

        for_each(logs.into_values(), CONCURRENT_LOGS, async |log| store.settle(log).await).await?;
        store.checkpoint(Tempo::Full).await?;
        store.measure().await;
        Ok(Recovered { store, found_unknown, lost_track })
    }

    async fn open_log(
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
        let damage = match missing_data(&log, &summary, &files) {
            None => self.scan_new_data(&log, &mut summary, &files, may_cut, recourse).await?,
            missing => missing,
        };
        if summary.holes.gaps_below > checkpointed.holes.gaps_below {
            // Only a lost checkpoint leaves gaps unknown, and tombstones may have been in them.
            summary.holes.purged_below = summary.holes.gaps_below;
        }
        let active = summary.active();
        let file_size = size_of_file(&files, active.base);
        let unsettled = file_size.is_some_and(|size| {
            size != u64::from(active.size.0) || active.is_empty() || summary.end != checkpointed.end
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
            damage,
            unsettled,
            unapplied: Vec::new(),
        })
    }

    /// Extends `summary` by the intact batches that follow it. Returns what is corrupt, if anything.
    async fn scan_new_data(
        &self,
        log: &Log,
        summary: &mut Summary,
        files: &SegmentFiles,
        may_cut: bool,
        recourse: Option<&Recourse<'_>>,
    ) -> io::Result<Option<String>> {
        let latest_epoch = latest_epoch(summary, recourse);
        let (config, now_ms) = (log.state.borrow().config, self.runtime.wall_clock_ms());
        let first = files.partition_point(|&(base, _)| base < summary.active().base);
        for (index, &(base, file_size)) in files.iter().enumerate().skip(first) {
            if base != summary.active().base {
                // A checkpoint knows where gaps may be. Without one they may be anywhere.
                let skips = if may_cut { summary.may_skip_to(base) } else { base > summary.end };
                if base != summary.end && !skips {
                    let end = summary.end;
                    return Ok(Some(at(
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
                Ok(_) if has_wrong_epoch => return Ok(Some(ends_early(log, summary))),
                Ok(rest) => rest,
                // The error may pass, but a claim that has been given up is gone.
                Err(error) if recourse.is_some_and(|it| !it.covers_all) => return Err(error),
                Err(error) => return Ok(Some(format!("{error}, at offset {}", summary.end))),
            };
            // A segment is trimmed and flushed before the next one is created.
            let is_last = index + 1 == files.len();
            if rest != Rest::Nothing && !(is_last && (may_cut || rest == Rest::Padding)) {
                return Ok(Some(ends_early(log, summary)));
            }
        }
        Ok(None)
    }

    async fn settle(&self, recovering: Recovering) -> io::Result<()> {
        let Recovering { log, checkpointed, known_flushed, unsettled, mut unapplied, .. } =
            recovering;
        let incomplete = || ends_early(&log, &log.state.borrow().summary);
        let damage = recovering.damage.or((log.end_offset() < known_flushed).then(incomplete));
        let mut files = log.files.lock().await;
        let Some(damage) = damage else {
            let (base, written) = log.state.borrow().written;
            if unsettled {
                // Besides cutting a torn tail, this flushes what a killed broker had not.
                files.file_size = written.0.into();
                self.segment_file(&log, base, false).await?.truncate(files.file_size).await?;
                self.runtime.flush_directory(&log.directory).await?;
            }
            // The last run's journal holds the tail until the first checkpoint has ended.
            let state = &mut *log.state.borrow_mut();
            (state.flushed, state.uncommitted_bytes) = (state.summary.end, 0);
            self.unwritten_bytes.update(|bytes| bytes + state.tail.bytes());
            return Ok(());
        };

        let tail = std::mem::take(&mut log.state.borrow_mut().tail);
        let mut saved = Vec::new();
        tail.copy_last(tail.bytes(), |part| saved.extend_from_slice(part));
        saved.append(&mut unapplied);
        let first = batches(&saved).next().map(|batch| batch.header().base_offset());
        if let Some(first) = first {
            self.create_log_directory(&log, &mut files).await?;
            let path = layout::segment_file(&log.directory, first, layout::UNAPPLIED);
            self.runtime.write_file(&path, 0, saved, Flush::Yes).await?;
            self.runtime.flush_directory(&log.directory).await?;
        }
        tracing::error!(
            "{damage}, but the log was flushed up to offset {known_flushed}. The partition is \
             offline here. Unless another replica leads it, its files stay untouched: restore them, \
             or stop the broker and run `corelog repair`"
        );
        let summary = Summary { damaged_below: Some(known_flushed), ..checkpointed };
        log.state.borrow_mut().restore(summary);
        log.set_status(Status::Damaged);
        Ok(())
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

fn ends_early(log: &Log, summary: &Summary) -> String {
    let (active, end) = (summary.active(), summary.end);
    at(log, active.base, &format!("no intact batch at position {}, offset {end}", active.size))
}

fn at(log: &Log, base: Offset, problem: &str) -> String {
    let path: PathBuf = layout::segment_file(&log.directory, base, layout::LOG);
    format!("{}: {problem}", path.display())
}
