//! A data directory as a whole: what it holds at start-up, and the hand-over between two runs.
//!
//! Each run of the broker keeps its journals and checkpoints in `journal/<run>-of-<shards>-shards`.
//! The oldest such directory is the one that counts. A start recovers from it into a new one, and
//! drops it only when every shard has a checkpoint there. So recovery can be cut off and repeated,
//! with any number of shards.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use tokio::sync::OnceCell;

use super::checkpoint::Checkpoint;
use super::concurrent::{CONCURRENT_LOGS, for_each};
use super::journal;
use super::label::Label;
use super::layout::{self, DELETED_SUFFIX, PARTITION_METADATA};
use super::space::Fullness;
use crate::ids::{PartitionId, ShardId, TopicId};
use crate::runtime::{DirectoryEntry, Flush, Runtime};

const JOURNAL: &str = "journal";
/// An empty file in a run's directory, by which an earlier run's crash outlasts that run.
const CRASHED: &str = "crashed";
pub(super) const SET_ASIDE: &str = "set-aside";
/// Within that, for the logs that are being refilled from another replica.
const DAMAGED: &str = "damaged";

#[derive(Clone, Debug)]
pub struct Run {
    pub path: PathBuf,
    pub(super) number: u64,
    pub shards: usize,
}

impl Run {
    fn new(journal: &Path, number: u64, shards: usize) -> Self {
        Self { path: journal.join(format!("{number}-of-{shards}-shards")), number, shards }
    }

    fn parse(journal: &Path, name: &str) -> Option<Self> {
        let (number, shards) = name.strip_suffix("-shards")?.split_once("-of-")?;
        Some(Self::new(journal, number.parse().ok()?, shards.parse().ok()?))
    }

    /// The run that counts.
    pub(super) async fn last(runtime: &impl Runtime, root: &Path) -> io::Result<Option<Self>> {
        let journal = root.join(JOURNAL);
        let entries = list_if_there(runtime, &journal).await?;
        let runs = entries.iter().filter_map(|entry| Self::parse(&journal, &entry.name));
        Ok(runs.min_by_key(|run| run.number))
    }

    /// Creates the run after `previous`, in the place of any that were cut off.
    pub(super) async fn begin(
        runtime: &impl Runtime,
        root: &Path,
        previous: Option<&Self>,
        shards: usize,
    ) -> io::Result<Self> {
        let journal = root.join(JOURNAL);
        create_within(runtime, root, &journal).await?;
        // A killed start may have dropped the run before that one without flushing.
        runtime.flush_directory(&journal).await?;
        if let Some(run) = previous {
            // Files are removed on a checkpoint's word, so a killed broker's last must not go back.
            runtime.flush_directory(&run.path).await?;
        }
        for entry in runtime.list_directory(&journal).await? {
            let path = journal.join(&entry.name);
            let ours = entry.name.ends_with(DELETED_SUFFIX)
                || Self::parse(&journal, &entry.name).is_some();
            if ours && previous.is_none_or(|run| run.path != path) {
                runtime.remove(&path).await?;
            }
        }
        runtime.flush_directory(&journal).await?;
        let run = Self::new(&journal, previous.map_or(1, |run| run.number + 1), shards);
        runtime.create_directory(&run.path).await?;
        runtime.flush_directory(&journal).await?;
        if Self::has_crashed(runtime, previous).await? {
            runtime.write_file(&run.path.join(CRASHED), 0, Vec::new(), Flush::Yes).await?;
            runtime.flush_directory(&run.path).await?;
        }
        Ok(run)
    }

    /// Whether it has left journal files, which a clean stop removes, or has inherited a crash.
    async fn has_crashed(runtime: &impl Runtime, run: Option<&Self>) -> io::Result<bool> {
        let Some(run) = run else { return Ok(false) };
        let files = runtime.list_directory(&run.path).await?;
        Ok(files.iter().any(|file| file.name == CRASHED || file.name.ends_with(journal::SUFFIX)))
    }

    pub fn checkpoint(&self, shard: ShardId) -> PathBuf {
        self.path.join(format!("shard-{shard}.checkpoint"))
    }

    /// The logs that have batches in their directories, as far as intact checkpoints tell.
    async fn logs_with_files(&self, runtime: &impl Runtime) -> io::Result<BTreeSet<PartitionId>> {
        let mut logs = BTreeSet::new();
        for shard in (0..self.shards).map(ShardId) {
            let checkpoint = match Checkpoint::read(runtime, &self.checkpoint(shard)).await {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => None,
                read => read?,
            };
            let summaries = checkpoint.iter().flat_map(|it| &it.logs);
            logs.extend(summaries.filter(|it| it.has_batches()).map(|it| it.id));
        }
        Ok(logs)
    }
}

/// What the metadata says about the data in a directory.
pub trait Catalog {
    /// The id of the topic that has this partition now, if this broker holds a replica of it.
    fn topic_id(&self, name: &str, partition: i32) -> Option<TopicId>;
    fn was_deleted(&self, topic: TopicId) -> bool;
}

pub struct DataDirectory {
    pub root: PathBuf,
    /// A run has crashed, and no later one has called [`Self::forget_crash`].
    pub has_crashed: bool,
    pub(super) fullness: Fullness,
    pub(super) previous_run: Option<Run>,
    pub(super) run: Run,
    pub(super) partitions: Vec<(PartitionId, Vec<DirectoryEntry>)>,
    pub(super) shelved: BTreeSet<PartitionId>,
}

impl DataDirectory {
    /// Finishes recorded deletions, sets unknown data aside, and prepares a run with `shards` shards.
    pub async fn open(
        runtime: &impl Runtime,
        root: &Path,
        shards: usize,
        catalog: &impl Catalog,
    ) -> io::Result<Self> {
        let previous_run = Run::last(runtime, root).await?;
        // Nearly every start can do without this.
        let vouched = OnceCell::new();
        let has_files = async |log| {
            let Some(run) = &previous_run else { return Ok(false) };
            Ok(vouched.get_or_try_init(|| run.logs_with_files(runtime)).await?.contains(&log))
        };
        let partitions = RefCell::new(Vec::new());
        let entries = runtime.list_directory(root).await?;
        let directories = entries.into_iter().filter(|entry| entry.is_directory);
        for_each(directories, CONCURRENT_LOGS, async |entry| {
            let found = survey(runtime, root, &entry.name, catalog, &has_files).await?;
            partitions.borrow_mut().extend(found);
            Ok(())
        })
        .await?;

        let has_crashed = Run::has_crashed(runtime, previous_run.as_ref()).await?;
        let run = Run::begin(runtime, root, previous_run.as_ref(), shards).await?;
        Ok(Self {
            root: root.to_owned(),
            has_crashed,
            fullness: Fullness::default(),
            previous_run,
            run,
            partitions: partitions.into_inner(),
            shelved: survey_shelves(runtime, root, catalog).await?,
        })
    }

    /// Rises with every start that has got through its recovery.
    pub fn run_number(&self) -> u64 {
        self.run.number
    }

    /// Makes the new run the one that counts, once every shard has recovered. The old one is kept
    /// if its journal holds records of unknown topics.
    pub async fn finish_recovery(&self, runtime: &impl Runtime, keep: bool) -> io::Result<()> {
        let Some(previous) = &self.previous_run else { return Ok(()) };
        let obsolete = previous.path.with_added_extension(&DELETED_SUFFIX[1..]);
        if keep {
            set_aside(runtime, &self.root, &previous.path).await?;
        } else {
            runtime.rename(&previous.path, &obsolete).await?;
        }
        runtime.flush_directory(&self.root.join(JOURNAL)).await?;
        runtime.remove(&obsolete).await
    }

    /// For a clean stop at which no log can lack a write for an earlier crash any longer.
    pub async fn forget_crash(runtime: &impl Runtime, root: &Path) -> io::Result<()> {
        let Some(run) = Run::last(runtime, root).await? else { return Ok(()) };
        runtime.remove(&run.path.join(CRASHED)).await
    }
}

/// Looks into one directory, and returns it if it holds segments of a live partition.
async fn survey(
    runtime: &impl Runtime,
    root: &Path,
    name: &str,
    catalog: &impl Catalog,
    has_files: &impl AsyncFn(PartitionId) -> io::Result<bool>,
) -> io::Result<Option<(PartitionId, Vec<DirectoryEntry>)>> {
    let path = root.join(name);
    if name.ends_with(DELETED_SUFFIX) {
        return runtime.remove(&path).await.map(|()| None);
    }
    let Some((topic_name, index)) = layout::parse_partition_directory(name) else {
        return Ok(None);
    };
    let entries = runtime.list_directory(&path).await?;
    if entries.iter().all(|entry| entry.name == PARTITION_METADATA) {
        return runtime.remove(&path).await.map(|()| None);
    }
    let expected = catalog.topic_id(topic_name, index);
    let log = expected.map(|topic| PartitionId { topic, index });
    let label = match (Label::read(runtime, &path, expected).await, log) {
        (Err(_), Some(log)) if has_files(log).await? => Label::Illegible,
        (read, _) => read?,
    };
    match (label, log) {
        (Label::Expected, Some(log)) => return Ok(Some((log, entries))),
        (Label::Marred | Label::Illegible, Some(log))
            if label == Label::Marred || has_files(log).await? =>
        {
            Label::write(runtime, &path, log.topic).await?;
            let file = path.join(PARTITION_METADATA);
            tracing::warn!("{} was damaged or missing; wrote it anew", file.display());
            return Ok(Some((log, entries)));
        }
        (Label::Other(topic), _) if catalog.was_deleted(topic) => {
            let doomed = layout::deleted_directory(root, PartitionId { topic, index });
            runtime.rename(&path, &doomed).await?;
            runtime.flush_directory(root).await?;
            runtime.remove(&doomed).await?;
        }
        _ => set_aside(runtime, root, &path).await?,
    }
    Ok(None)
}

/// Removes the damaged files of deleted topics, and returns the logs that have others.
async fn survey_shelves(
    runtime: &impl Runtime,
    root: &Path,
    catalog: &impl Catalog,
) -> io::Result<BTreeSet<PartitionId>> {
    let mut shelved = BTreeSet::new();
    for entry in list_if_there(runtime, &root.join(SET_ASIDE).join(DAMAGED)).await? {
        let Some((topic, index)) = layout::parse_partition_directory(&entry.name) else { continue };
        let Ok(topic) = topic.parse() else { continue };
        let log = PartitionId { topic, index };
        match catalog.was_deleted(topic) {
            true => runtime.remove(&shelf_of(root, log)).await?,
            false => _ = shelved.insert(log),
        }
    }
    Ok(shelved)
}

pub(super) async fn list_if_there(
    runtime: &impl Runtime,
    directory: &Path,
) -> io::Result<Vec<DirectoryEntry>> {
    match runtime.list_directory(directory).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed,
    }
}

pub(super) fn shelf_of(root: &Path, log: PartitionId) -> PathBuf {
    root.join(SET_ASIDE).join(DAMAGED).join(format!("{}-{}", log.topic, log.index))
}

/// Moves the directory of a log that is to be refilled.
pub(super) async fn shelve(
    runtime: &impl Runtime,
    root: &Path,
    log: PartitionId,
    directory: &Path,
) -> io::Result<()> {
    let target = move_into(runtime, root, &shelf_of(root, log), directory).await?;
    tracing::warn!(
        "{} is damaged, and is being refilled from its leader. Until then its files are in {}",
        directory.display(),
        target.display()
    );
    runtime.flush_directory(root).await
}

async fn set_aside(runtime: &impl Runtime, root: &Path, path: &Path) -> io::Result<()> {
    let target = move_into(runtime, root, &root.join(SET_ASIDE), path).await?;
    tracing::warn!(
        "{} holds data of a topic that the metadata does not know; moved it to {}",
        path.display(),
        target.display()
    );
    Ok(())
}

/// Moves `path` into a directory of `shelf` that is named by the time, and returns where it then is.
async fn move_into(
    runtime: &impl Runtime,
    root: &Path,
    shelf: &Path,
    path: &Path,
) -> io::Result<PathBuf> {
    let batch = shelf.join(runtime.wall_clock_ms().to_string());
    let target = batch.join(path.file_name().expect("an entry has a name"));
    create_within(runtime, root, &batch).await?;
    runtime.rename(path, &target).await?;
    runtime.flush_directory(&batch).await?;
    Ok(target)
}

/// Durably creates `directory`, and its parents up to `root`.
pub(super) async fn create_within(
    runtime: &impl Runtime,
    root: &Path,
    directory: &Path,
) -> io::Result<()> {
    let mut parent = root.to_owned();
    for name in directory.strip_prefix(root).expect("it lies in the root") {
        runtime.create_directory(&parent.join(name)).await?;
        runtime.flush_directory(&parent).await?;
        parent.push(name);
    }
    Ok(())
}
