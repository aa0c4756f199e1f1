//! A directory of format 1 opens, wherever its upgrade is cut off.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::{fs, io};

use corelog::ids::{Offset, PartitionId, ShardId, TopicId};
use corelog::storage::directory::{Catalog, DataDirectory};
use corelog::storage::identity::{self, Identity};
use corelog::storage::{Claim, LogConfig, LogSpec, Store, layout};
use futures_lite::FutureExt;

use super::replica::{draw_limits, new_machine};
use crate::broker::DATA;
use crate::machine::{Disk, Machine, Step, simulate};

const CONFIG: LogConfig = LogConfig {
    segment_bytes: 600,
    segment_ms: i64::MAX,
    index_interval_bytes: 100,
    retention_ms: None,
    retention_bytes: None,
    compaction: None,
};

#[derive(Clone)]
struct Topics(BTreeMap<TopicId, &'static str>);

impl Catalog for Topics {
    fn topic_id(&self, name: &str, _: i32) -> Option<TopicId> {
        self.0.iter().find(|(_, known)| **known == name).map(|(&id, _)| id)
    }

    fn was_deleted(&self, _: TopicId) -> bool {
        false
    }
}

#[test]
fn an_upgrade_from_format_1_can_be_cut_off_at_any_step() {
    let unpacked = tempfile::tempdir().unwrap();
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/format-1.tar.gz");
    let tar = Command::new("tar").arg("-xmf").arg(archive).arg("-C").arg(unpacked.path()).status();
    assert!(tar.unwrap().success());
    for steps in 1.. {
        let source = unpacked.path().to_owned();
        let finished = Rc::new(std::cell::Cell::new(false));
        let report = finished.clone();
        simulate(steps as u64, async move |world| {
            let disk = Rc::<Disk>::default();
            load(&disk, &source, Path::new(DATA));
            let first = new_machine(&world, &disk);
            let attempt = world.spawn(first.process, open(first.clone()));
            let interruption = async {
                disk.steps(&Step::ALL, steps).await;
                false
            };
            report.set(interruption.or(async { attempt.await.is_ok() }).await);
            world.kill(first.process);
            disk.cut_power(&world);

            let is_new = |file: &PathBuf| disk.read(file).get(4..12) == Some(b"corelog2");
            let identity = disk.read(Path::new(DATA).join(identity::FILE_NAME));
            let is_marked = identity.starts_with(b"corelog.format.version=2");
            assert!(is_marked || !disk.find(DATA, "checkpoint").iter().any(is_new));
            let logs = open(new_machine(&world, &disk)).await.unwrap();
            assert_eq!(logs["events"], [3, 30, 30, 0].map(Offset));
            assert_eq!(logs["table"], [0, 2, 2, 2].map(Offset));
        });
        if finished.get() {
            break;
        }
    }
}

fn load(disk: &Disk, from: &Path, to: &Path) {
    disk.make_directories(to);
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.file_type().unwrap().is_dir() {
            true => load(disk, &entry.path(), &to.join(entry.file_name())),
            false => disk.put(to.join(entry.file_name()), &fs::read(entry.path()).unwrap()),
        }
    }
}

/// Returns each topic's start, end and watermark, and the offset below which it may have gaps.
async fn open(machine: Machine) -> io::Result<BTreeMap<&'static str, [Offset; 4]>> {
    let root = PathBuf::from(DATA);
    let topics = Topics(BTreeMap::from(["events", "table", "__consumer_offsets"].map(|name| {
        let directory = root.join(layout::partition_directory(name, 0));
        let contents = machine.disk.read(directory.join(layout::PARTITION_METADATA));
        (layout::parse_partition_metadata(&contents).unwrap(), name)
    })));
    let found = Identity::read(&machine, &root).await?.unwrap();
    let (cluster, broker) = (found.cluster, found.broker);
    identity::claim(&machine, std::slice::from_ref(&root), vec![Some(found)], cluster, broker)
        .await?;

    let directory = DataDirectory::open(&machine, &root, 1, &topics).await?;
    let claim = |id: PartitionId| {
        let directory_name = layout::partition_directory(topics.0[&id.topic], id.index);
        Claim::Ours(LogSpec { id, directory_name, config: CONFIG })
    };
    let limits = draw_limits(&machine.world);
    let (store, _) = Store::recover(machine.clone(), &directory, ShardId(0), limits, claim).await?;
    directory.finish_recovery(&machine, false).await?;
    let describe = store.logs().into_iter().map(|log| {
        let (outline, watermark) = (log.outline(), log.stored_watermark());
        (topics.0[&log.id().topic], [outline.start, outline.end, watermark, outline.gaps_below])
    });
    Ok(describe.collect())
}
