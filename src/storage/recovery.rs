//! Brings a store back: the last checkpoint, then what the segments hold beyond it, then the journal.
//!
//! Damage past the last known flush is a torn tail, and is cut. Damage before it is corruption:
//! the log stays offline and its files stay as they are. Nothing is changed until the whole journal
//! has been read, because it may tell of later flushes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use super::checkpoint::Checkpoint;
use super::concurrent::{CONCURRENT_LOGS, for_each};
use super::deferred::DeferredFlushes;
use super::directory::DataDirectory;
use super::journal::{self, Entry};
use super::layout;
use super::log::{LogSpec, Status};
use super::pace::Tempo;
use super::recovering::{Leftover, Recovering};
use super::reopening::{Evidence, Recourse, ends_early};
use super::store::{Store, StoreLimits};
use super::summary::Summary;
use crate::ids::{PartitionId, ShardId};
use crate::record::batches;
use crate::runtime::{DirectFile, Flush, Runtime};

/// What the metadata says about a partition of which there is data.
pub enum Claim {
    Ours(LogSpec),
    /// Another shard owns it, or it has been deleted.
    NotOurs,
    Unknown,
}

pub struct Recovered<R: Runtime> {
    pub store: Rc<Store<R>>,
    /// The journal held records of unknown topics.
    pub found_unknown: bool,
    /// A checkpoint or journal was corrupt, so any log may have lost records, even one that was not
    /// found. The caller must put them in doubt before the new run counts.
    pub lost_track: bool,
}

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

        let unflushed = logs.values().filter(|it| it.leftover == Leftover::Unflushed).count();
        let deferred = DeferredFlushes::new(unflushed, &limits);
        let settle = async |log| store.settle(log, &deferred).await;
        for_each(logs.into_values(), CONCURRENT_LOGS, settle).await?;
        deferred.flush().await?;
        store.checkpoint(Tempo::Full).await?;
        store.measure().await;
        Ok(Recovered { store, found_unknown, lost_track })
    }

    async fn settle(
        &self,
        recovering: Recovering,
        deferred: &DeferredFlushes<R::File>,
    ) -> io::Result<()> {
        let Recovering { log, checkpointed, known_flushed, leftover, mut unapplied, .. } =
            recovering;
        let incomplete = || ends_early(&log, &log.state.borrow().summary);
        let damage = recovering.damage.or((log.end_offset() < known_flushed).then(incomplete));
        let mut files = log.files.lock().await;
        let Some(damage) = damage else {
            let (base, written) = log.state.borrow().written;
            match leftover {
                Leftover::Nothing => {}
                Leftover::Unflushed => {
                    let file = self.segment_file(&log, base, false).await?;
                    if !deferred.take_on(&file) {
                        file.flush().await?;
                    }
                }
                Leftover::Unsettled => {
                    files.file_size = written.0.into();
                    self.segment_file(&log, base, false).await?.truncate(files.file_size).await?;
                    self.runtime.flush_directory(&log.directory).await?;
                }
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
