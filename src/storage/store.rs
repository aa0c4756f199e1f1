//! One shard's logs in one data directory, and what they share: the journal, open files and the
//! cache. The other files of this module add the store's behaviour, one concern each.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use lru::LruCache;
use rustc_hash::{FxBuildHasher, FxHashMap};
use tokio::sync::{Mutex, Notify, Semaphore};

use super::cache::Cache;
use super::concurrent::{CONCURRENT_LOGS, for_each};
use super::directory::DataDirectory;
use super::journal::Journal;
use super::layout;
use super::log::{Log, LogSpec, Status};
use super::pace::{Pace, Tempo};
use super::read::Load;
use super::space::Gauge;
use crate::ids::{Offset, PartitionId, ShardId};
use crate::runtime::{Runtime, Signal};

/// Each has a file open, and may be loading or rebuilding an index.
const CONCURRENT_READERS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct StoreLimits {
    /// Commits wait while the tails hold more than this, or less with very many logs. A checkpoint
    /// starts at half of it.
    pub unwritten_bytes: usize,
    pub cache_bytes: usize,
    /// A log with this much to commit skips the journal.
    pub bypass_bytes: usize,
    pub journal_bytes: usize,
    /// A checkpoint that writes to so many logs flushes their whole disk once, instead of each.
    pub logs_to_flush_together: usize,
    pub open_files: NonZeroUsize,
    /// For the keys of one pass.
    pub compaction_bytes: usize,
    /// Idempotent producers, each counted once for every log that remembers it.
    pub producers: usize,
    pub producer_expiration: Duration,
    pub retention_interval: Duration,
    pub compaction_interval: Duration,
}

pub struct Store<R: Runtime> {
    pub(super) runtime: R,
    pub(super) root: PathBuf,
    pub(super) limits: StoreLimits,
    pub(super) logs: RefCell<BTreeMap<PartitionId, Rc<Log>>>,
    /// Set by the first failed write. Nothing is written after that.
    pub(super) failed: Cell<bool>,
    pub(super) closing: Cell<bool>,
    pub(super) gauge: Gauge,
    pub(super) producer_count: Cell<usize>,

    pub(super) journal: Rc<Journal<R>>,
    pub(super) commit_queue: RefCell<VecDeque<Rc<Log>>>,
    pub(super) commit_wanted: Signal,

    pub(super) unwritten_bytes: Cell<usize>,
    pub(super) pace: Pace,
    /// Tails have shrunk, or a checkpoint has come further.
    pub(super) advanced: Notify,
    pub(super) checkpoint_path: PathBuf,
    pub(super) changed_since_checkpoint: Cell<bool>,
    pub(super) checkpoint_wanted: Signal,
    pub(super) checkpoints_begun: Cell<u64>,
    pub(super) checkpointing: Mutex<()>,

    /// The logs whose damaged files wait in `set-aside/`, whichever shard owns them.
    pub(super) shelved: RefCell<BTreeSet<PartitionId>>,
    pub(super) cut_slots: Semaphore,
    pub(super) alignment_ended: Notify,

    pub(super) cache: RefCell<Cache>,
    pub(super) loads: RefCell<FxHashMap<(PartitionId, Offset), Load>>,
    pub(super) readers: Semaphore,
    open_files: RefCell<OpenFiles<R::File>>,
}

type OpenFiles<F> = LruCache<(PartitionId, Offset), Rc<F>, FxBuildHasher>;

impl<R: Runtime> Store<R> {
    pub(super) fn new(
        runtime: R,
        directory: &DataDirectory,
        shard: ShardId,
        limits: StoreLimits,
    ) -> Rc<Self> {
        let run = &directory.run;
        Rc::new(Self {
            journal: Journal::new(runtime.clone(), run.path.clone(), shard, &limits),
            runtime,
            root: directory.root.clone(),
            limits,
            logs: RefCell::default(),
            failed: Cell::new(false),
            closing: Cell::new(false),
            gauge: Gauge::new(directory),
            producer_count: Cell::new(0),
            commit_queue: RefCell::default(),
            commit_wanted: Signal::default(),
            unwritten_bytes: Cell::new(0),
            pace: Pace::default(),
            advanced: Notify::new(),
            checkpoint_path: run.checkpoint(shard),
            changed_since_checkpoint: Cell::new(false),
            checkpoint_wanted: Signal::default(),
            checkpoints_begun: Cell::new(0),
            checkpointing: Mutex::new(()),
            shelved: RefCell::new(directory.shelved.clone()),
            cut_slots: Semaphore::new(CONCURRENT_LOGS),
            alignment_ended: Notify::new(),
            cache: RefCell::new(Cache::new(limits.cache_bytes)),
            loads: RefCell::default(),
            readers: Semaphore::new(CONCURRENT_READERS),
            open_files: RefCell::new(LruCache::unbounded_with_hasher(FxBuildHasher)),
        })
    }

    /// Starts the tasks that measure, commit, checkpoint, age the cache and shrink the logs.
    pub fn start(self: &Rc<Self>) {
        self.watch_space();
        self.runtime.spawn(self.clone().commit_forever());
        self.runtime.spawn(self.clone().checkpoint_forever());
        self.runtime.spawn(self.clone().age_cache_forever());
        self.runtime.spawn_background(self.clone().retain_forever());
        self.runtime.spawn_background(self.clone().compact_forever());
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn logs(&self) -> Vec<Rc<Log>> {
        self.logs.borrow().values().cloned().collect()
    }

    pub fn log_count(&self) -> usize {
        self.logs.borrow().len()
    }

    pub fn has_failed(&self) -> bool {
        self.failed.get()
    }

    /// Adds an empty log. It gets its directory along with its first segment.
    pub fn create_log(&self, spec: LogSpec) -> Rc<Log> {
        let directory = self.root.join(spec.directory_name);
        let log = Rc::new(Log::empty(spec.id, directory, spec.config));
        if self.failed.get() {
            log.set_status(Status::Failed);
        }
        self.logs.borrow_mut().insert(spec.id, log.clone());
        log
    }

    /// Removes logs whose deletion the metadata has recorded. Once the future has ended, their names
    /// are free.
    pub fn delete_logs(self: &Rc<Self>, logs: Vec<Rc<Log>>) -> impl Future<Output = ()> + use<R> {
        for log in &logs {
            self.logs.borrow_mut().remove(&log.id);
            log.set_status(Status::Deleted);
            self.drop_shelved(log);
        }
        let store = self.clone();
        async move { store.remove_deleted(&logs).await }
    }

    /// Returns whether no start will find a trace of the logs whose deletion has ended.
    pub async fn forget_deleted(&self) -> bool {
        !self.closing.get()
            && !self.failed.get()
            && self.check(self.checkpoint(Tempo::Gentle).await).is_some()
    }

    async fn remove_deleted(self: &Rc<Self>, logs: &[Rc<Log>]) {
        let Some(renamed) = self.check(self.rename_deleted(logs).await) else { return };
        let store = self.clone();
        self.runtime.spawn_background(async move {
            for path in renamed {
                if let Err(error) = store.runtime.remove(&path).await {
                    tracing::warn!("{error}; the next start tries again");
                }
            }
        });
    }

    /// A crash while a directory is being emptied must not leave half a partition under its name.
    async fn rename_deleted(&self, logs: &[Rc<Log>]) -> io::Result<Vec<PathBuf>> {
        let renamed = RefCell::new(Vec::new());
        for_each(logs, CONCURRENT_LOGS, async |log| {
            let files = log.files.lock().await;
            self.forget(log);
            if files.directory_exists {
                let path = layout::deleted_directory(&self.root, log.id);
                self.when_room(async || self.runtime.rename(&log.directory, &path).await).await?;
                renamed.borrow_mut().push(path);
            }
            self.runtime.yield_if_due().await;
            Ok(())
        })
        .await?;
        let renamed = renamed.into_inner();
        if !renamed.is_empty() {
            self.when_room(async || self.runtime.flush_directory(&self.root).await).await?;
        }
        Ok(renamed)
    }

    /// Drops all that memory holds of the log's batches and files.
    pub(super) fn forget(&self, log: &Log) {
        let mut state = log.state.borrow_mut();
        self.release_unwritten(std::mem::take(&mut state.tail).bytes());
        state.uncommitted_bytes = 0;
        self.cache.borrow_mut().forget(log.id, Offset(-1)..state.summary.end);
        for segment in &state.summary.segments {
            self.close_segment_file(log, segment.base);
        }
    }

    /// Whether retention and compaction may change the log.
    pub(super) fn may_reshape(&self, log: &Log) -> bool {
        log.state.borrow().takes_appends() && !self.closing.get()
    }

    pub(super) fn close_segment_file(&self, log: &Log, base: Offset) {
        self.open_files.borrow_mut().pop(&(log.id, base));
    }

    pub(super) fn release_unwritten(&self, bytes: usize) {
        self.unwritten_bytes.set(self.unwritten_bytes.get() - bytes);
        self.advanced.notify_waiters();
    }

    pub(super) async fn segment_file(
        &self,
        log: &Log,
        base: Offset,
        create: bool,
    ) -> io::Result<Rc<R::File>> {
        if let Some(file) = self.open_files.borrow_mut().get(&(log.id, base)) {
            return Ok(file.clone());
        }
        let shape = log.shape();
        let file = Rc::new(self.open_segment(log, base, create).await?);
        // A descriptor kept for a removed file would keep its space in use, and its old contents.
        let is_gone = log.is_deleted() || log.state.borrow().summary.segment(base).is_none();
        if !is_gone && log.shape() == shape {
            let mut open_files = self.open_files.borrow_mut();
            open_files.put((log.id, base), file.clone());
            if open_files.len() > self.limits.open_files.get() {
                open_files.pop_lru();
            }
        }
        Ok(file)
    }

    /// A segment that has just been compacted lies under its draft's name until it is tidied.
    async fn open_segment(&self, log: &Log, base: Offset, create: bool) -> io::Result<R::File> {
        let revision = {
            let state = log.state.borrow();
            state.summary.segment(base).filter(|_| !state.is_tidy()).map_or(0, |it| it.revision)
        };
        if revision > 0 {
            let draft = layout::draft_file(&log.directory, base, revision);
            match self.runtime.open_direct(&draft, false).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                opened => return opened,
            }
        }
        self.runtime
            .open_direct(&layout::segment_file(&log.directory, base, layout::LOG), create)
            .await
    }

    /// Takes the store offline if a write has failed. Nothing is retried, since the kernel may have
    /// dropped the data; and no checkpoint follows, so the journal keeps all that was acknowledged.
    pub(super) fn check<T>(&self, outcome: io::Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.fail(error)).ok()
    }

    pub(super) fn fail(&self, error: &io::Error) {
        if !self.failed.replace(true) {
            tracing::error!(
                "{error}. {} partitions take no more writes; fix the cause and restart",
                self.log_count()
            );
            let online = self.logs().into_iter().filter(|log| log.is_writable());
            online.for_each(|log| log.set_status(Status::Failed));
        }
    }
}
