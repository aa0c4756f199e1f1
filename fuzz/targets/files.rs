//! One file of a crashed broker's data directory is replaced, and the broker starts.
//!
//! With its checksums left alone the file is damaged: the broker serves what was written, or says
//! that it cannot. With them repaired it is forged, and the broker has only to stay up.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::LazyLock;

use corelog::ids::{LeaderEpoch, Offset};
use corelog::record::{self, Batch, Codec, batches};
use corelog::runtime::BLOCK_BYTES;
use fastrand::Rng;

use super::batch::{self, NOW_MS};
use super::mutation::{self, overwrite};
use super::wire::{BACKGROUND_WORK, WORLD_SEED, rehearse, single_node};
use super::{Parts, Target, samples, take_mode};
use crate::broker::{Broker, DATA};
use crate::client::{Client, EARLIEST, LARGEST_TIMESTAMP, Outcome, TopicKey};
use crate::machine::log::has_line_with;
use crate::machine::{World, simulate};

macro_rules! targets {
    ($($target:ident $name:literal $kind:ident $mutate:expr;)*) => {$(
        pub static $target: Target = Target {
            name: $name,
            seeds: LazyLock::new(|| Kind::$kind.seeds()),
            mutate_part: $mutate,
            check: |parts| Kind::$kind.check(parts),
        };
    )*};
}

targets! {
    INDEX_FILES "index_files" Index mutation::bytes;
    SEGMENT "segment" Segment batch::mutate;
    JOURNAL "journal" Journal mutate_journal_frame;
    CHECKPOINT "checkpoint" Checkpoint mutation::varints;
    METADATA "metadata" Metadata mutation::json;
}

/// The bits of the mode. The others choose the file.
const FORGED: u8 = 1;
const WITHOUT_CHECKPOINT: u8 = 2;
const FILE_SHIFT: u8 = 2;

const FRAME_HEADER_BYTES: usize = 16;
const ENTRY_HEADER_BYTES: usize = 36;
/// A line of the metadata begins with eight digits and a space.
const LINE_CHECKSUM_BYTES: usize = 9;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Index,
    Segment,
    Journal,
    Checkpoint,
    Metadata,
}

/// Has closed segments with indexes, an open one, and batches that only the journal holds.
struct Crashed {
    files: BTreeMap<PathBuf, Vec<u8>>,
    topic: TopicKey,
    log: Vec<u8>,
}

static CRASHED: LazyLock<Crashed> = LazyLock::new(|| {
    rehearse(async |world| {
        let broker = one_shard(&world);
        broker.start().await.unwrap();
        let (mut client, mut log) = (broker.connect().await, Vec::new());
        let settings = [("segment.bytes", 700), ("index.interval.bytes", 100)];
        let topic = client.create_topic("events", 1, &settings).await.unwrap();
        let doomed = client.create_topic("doomed", 2, &[]).await.unwrap();
        client.delete_topic(&doomed).await.unwrap();
        for turn in 0..15 {
            if turn == 12 {
                world.sleep(2 * BACKGROUND_WORK).await;
            }
            let batch = batch::sample(Codec::ALL[turn % 2], 3 * turn as i32);
            let (offset, at) = (client.produce(&topic, 0, &batch).await.unwrap(), log.len());
            log.extend_from_slice(&batch);
            record::stamp(&mut log[at..], Offset(offset), LeaderEpoch(0));
        }
        broker.kill();
        let all = broker.disk.walk(DATA).into_iter().filter(|path| path.extension().is_some());
        let files = all.map(|path| (path.clone(), broker.disk.read(path))).collect();
        Crashed { files, topic, log }
    })
});

fn one_shard(world: &Rc<World>) -> Rc<Broker> {
    let broker = single_node(world);
    broker.set_shards(1);
    broker
}

impl Kind {
    fn paths(self) -> Vec<&'static PathBuf> {
        let ending = match self {
            Self::Index => "index",
            Self::Segment => ".log",
            Self::Journal => ".journal",
            Self::Checkpoint => ".checkpoint",
            Self::Metadata => "cluster.metadata",
        };
        CRASHED.files.keys().filter(|path| path.to_string_lossy().ends_with(ending)).collect()
    }

    fn seeds(self) -> Vec<Parts> {
        let mut seeds = Vec::new();
        for (file, path) in (0..).zip(self.paths()) {
            let original = &CRASHED.files[path];
            assert!(self != Self::Segment || !is_another_log(original, original));
            let parts = self.split(original);
            for variant in [0, FORGED, FORGED | WITHOUT_CHECKPOINT, WITHOUT_CHECKPOINT] {
                if self != Self::Checkpoint || variant & WITHOUT_CHECKPOINT == 0 {
                    seeds.push([vec![vec![file << FILE_SHIFT | variant]], parts.clone()].concat());
                }
            }
        }
        assert!(!seeds.is_empty());
        seeds
    }

    /// Into the units that have a checksum each.
    fn split(self, file: &[u8]) -> Parts {
        match self {
            Self::Index | Self::Checkpoint => vec![file.to_vec()],
            Self::Segment => batches(file).map(|batch| batch.bytes().to_vec()).collect(),
            Self::Journal => {
                let entry_bytes = |it: &[u8]| u32::from_le_bytes(it[4..8].try_into().unwrap());
                let frames = file.chunks(BLOCK_BYTES).take_while(|it| entry_bytes(it) > 0);
                frames
                    .map(|it| it[..FRAME_HEADER_BYTES + entry_bytes(it) as usize].to_vec())
                    .collect()
            }
            Self::Metadata => {
                let lines = file.trim_ascii_end().split(|&byte| byte == b'\n');
                lines.map(|line| line[LINE_CHECKSUM_BYTES..].to_vec()).collect()
            }
        }
    }

    fn assemble(self, path: &Path, parts: Parts, is_forged: bool) -> Vec<u8> {
        let mut old_lines = CRASHED.files[path].split(|&byte| byte == b'\n');
        let finish = |mut part: Vec<u8>| {
            match self {
                Self::Segment if is_forged => batch::repair(&mut part),
                Self::Checkpoint if is_forged => {
                    let checksum = crc32fast::hash(part.get(4..).unwrap_or_default());
                    overwrite(&mut part, 0, &checksum.to_le_bytes());
                }
                Self::Journal => {
                    if is_forged {
                        repair_journal_frame(&mut part, path);
                    }
                    part.resize(part.len().next_multiple_of(BLOCK_BYTES), 0);
                }
                Self::Metadata => {
                    let new = format!("{:08x} ", crc32fast::hash(&part));
                    let old = old_lines.next().and_then(|line| line.get(..LINE_CHECKSUM_BYTES));
                    let checksum = if is_forged { new.as_bytes() } else { old.unwrap_or_default() };
                    part = [checksum, &part, b"\n"].concat();
                }
                _ => {}
            }
            part
        };
        parts.into_iter().flat_map(finish).collect()
    }

    fn check(self, mut parts: Parts) {
        let (mode, paths) = (take_mode(&mut parts), self.paths());
        let path = paths[usize::from(mode >> FILE_SHIFT) % paths.len()];
        let contents = self.assemble(path, parts, mode & FORGED != 0);
        // An index has no checksum of its own, and is never taken on trust.
        let is_forged = (mode & FORGED != 0 && self != Self::Index)
            || (self == Self::Segment && is_another_log(&contents, &CRASHED.files[path]));
        let has_checkpoint = mode & WITHOUT_CHECKPOINT == 0;
        simulate(WORLD_SEED + 1, async move |world| {
            let broker = one_shard(&world);
            for (name, old) in &CRASHED.files {
                if has_checkpoint || name.extension().is_some_and(|it| it != "checkpoint") {
                    broker.disk.put(name, if name == path { &contents } else { old });
                }
            }
            if let Err(refusal) = broker.start().await {
                return assert!(!matches!(self, Self::Index | Self::Segment), "{refusal}");
            }
            let mut client = broker.connect().await;
            let (served, outcome) = read(&mut client).await;
            if !is_forged {
                self.judge(&served, outcome, has_checkpoint);
            }
            exercise(&mut client).await;
            world.sleep(BACKGROUND_WORK).await;
            if self != Self::Metadata {
                samples::assert_serves(&broker).await;
            }
            let _ = broker.stop().await;
        });
    }

    fn judge(self, served: &[u8], outcome: Outcome<()>, has_checkpoint: bool) {
        let records = |log| Vec::from_iter(batches(log).flat_map(|it| batch::contents(it.bytes())));
        let (served, written) = (records(served), records(&CRASHED.log));
        // Only a checkpoint tells a gap from compaction's.
        if self == Self::Segment && !has_checkpoint && has_line_with(&["WARN", "are missing"]) {
            return;
        }
        assert!(written.starts_with(&served), "what is served was never written");
        // Nothing tells a journal without its last writes from one that never had them.
        let may_be_short = match self {
            Self::Index => false,
            Self::Journal => true,
            Self::Segment if !has_checkpoint => true,
            _ => outcome.is_err(),
        };
        assert!(may_be_short || served == written, "records are missing, with {outcome:?}");
    }
}

/// Whether intact batches from elsewhere have been given just the offsets of `original`'s. That too
/// is forgery, since no checksum covers a base offset.
fn is_another_log(segment: &[u8], original: &[u8]) -> bool {
    let mut next = batches(original).next().map(|batch| batch.header().base_offset());
    let mut in_order = batches(segment).take_while(|batch| {
        let header = batch.header();
        batch.verify_checksum().is_ok()
            && next.replace(header.next_offset()) == Some(header.base_offset())
    });
    let identity = |batch: Batch<'_>| (batch.header().base_offset(), batch.header().checksum());
    in_order.any(|batch| batches(&CRASHED.log).all(|it| identity(it) != identity(batch)))
}

/// The batches up to the partition's end or its first error, and which of the two came.
async fn read(client: &mut Client) -> (Vec<u8>, Outcome<()>) {
    let (mut served, topic) = (Vec::new(), &CRASHED.topic);
    let reading = async {
        let mut offset = client.find(topic, 0, EARLIEST).await?.0;
        loop {
            let records = client.fetch(topic, 0, offset, 300).await?.records.unwrap_or_default();
            let Some(last) = batches(&records).last() else { return Ok(()) };
            assert!(last.header().next_offset().0 > offset, "a fetch of {offset} goes back");
            offset = last.header().next_offset().0;
            served.extend_from_slice(&records);
        }
    };
    let outcome = reading.await;
    (served, outcome)
}

/// Makes the broker use what it has recovered. It may refuse any of this.
async fn exercise(client: &mut Client) {
    let topic = &CRASHED.topic;
    for time in [NOW_MS + 7, NOW_MS + 34, LARGEST_TIMESTAMP] {
        let _ = client.find(topic, 0, time).await;
    }
    for sequence in [42, 45, 48, 51] {
        let _ = client.produce(topic, 0, &batch::sample(Codec::None, sequence)).await;
    }
    let _ = client.new_producer_id().await;
    let _ = client.create_topic("doomed", 1, &[]).await;
    let _ = client.delete_records(topic, 0, 20).await;
}

fn mutate_journal_frame(frame: &mut Vec<u8>, rng: &mut Rng) {
    let mut batch = frame.split_off(frame.len().min(FRAME_HEADER_BYTES + ENTRY_HEADER_BYTES));
    if rng.bool() {
        mutation::aligned(frame, rng)
    } else {
        batch::mutate(&mut batch, rng)
    }
    frame.extend(batch);
}

fn repair_journal_frame(frame: &mut [u8], file: &Path) {
    let Some(entry_bytes) = frame.len().checked_sub(FRAME_HEADER_BYTES) else { return };
    batch::repair(frame.get_mut(FRAME_HEADER_BYTES + ENTRY_HEADER_BYTES..).unwrap_or_default());
    overwrite(frame, 4, &(entry_bytes as u32).to_le_bytes());
    let name = file.file_stem().unwrap().to_string_lossy();
    let salt = u64::from_str_radix(name.rsplit('-').next().unwrap(), 16).unwrap();
    let checksum = crc32fast::hash(&[&salt.to_le_bytes(), &frame[4..]].concat());
    overwrite(frame, 0, &checksum.to_le_bytes());
}
