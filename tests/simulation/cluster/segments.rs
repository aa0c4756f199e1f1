//! Compares the replicas' files.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use corelog::ids::{BrokerId, Offset, PartitionId};
use corelog::record::{Record, batches};
use corelog::storage::layout::{LOG, partition_directory};

use super::Cluster;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const REPAIR_PATIENCE: Duration = Duration::from_secs(120);

/// A replica's segment files, in order.
pub fn files(cluster: &Cluster, broker: BrokerId, partition: PartitionId) -> Vec<PathBuf> {
    let name = cluster.image().topic_by_id(partition.topic).unwrap().name.clone();
    let directory = partition_directory(&name, partition.index);
    let mut files = cluster.broker(broker).disk.find("/", LOG);
    files.retain(|file| file.parent().is_some_and(|it| it.ends_with(Path::new(&directory))));
    files.retain(|file| !is_set_aside(file));
    files
}

pub fn log(cluster: &Cluster, broker: BrokerId, partition: PartitionId) -> Vec<u8> {
    let disk = &cluster.broker(broker).disk;
    files(cluster, broker, partition).iter().flat_map(|file| disk.read(file)).collect()
}

/// For a cluster that has stopped cleanly.
pub fn assert_equal(cluster: &Cluster) {
    if let Some(difference) = difference(cluster) {
        panic!("{difference}");
    }
    for topic in cluster.image().topics() {
        for (id, state) in topic.partition_ids().zip(&topic.partitions) {
            for &broker in state.replicas.iter().filter(|&&it| !is_suspect(cluster, it)) {
                let log = log(cluster, broker, id);
                assert_eq!(intact_bytes(&log), log.len(), "broker {broker} has stray bytes");
            }
        }
    }
}

/// Waits until a running cluster has found and repaired all damage.
pub async fn until_equal(cluster: &Cluster) {
    let wait = async {
        // A draft of compaction may be damaged too, and has yet to replace a segment.
        let has_draft = |id| !cluster.broker(id).disk.find("/", "cleaned").iter().all(is_set_aside);
        while difference(cluster).is_some() || cluster.referee.suspect.get().is_some_and(has_draft)
        {
            cluster.world.sleep(POLL_INTERVAL).await;
        }
    };
    if cluster.world.within(REPAIR_PATIENCE, wait).await.is_none() {
        assert_eq!(difference(cluster), None, "damage is not repaired");
    }
}

/// Each replica compacts by itself, and learns of a new start a little later than its leader. So
/// they are compared from the highest start on, and by the last value of each key if compacted.
fn difference(cluster: &Cluster) -> Option<String> {
    for topic in cluster.image().topics() {
        for (id, state) in topic.partition_ids().zip(&topic.partitions) {
            let start = cluster.referee.highest_start(id);
            let essence = |&broker| {
                let log = log(cluster, broker, id);
                // Damage to records below the start need not be repaired.
                let log = if is_suspect(cluster, broker) { intact_end(&log) } else { &log };
                let log = &log[..intact_bytes(log)];
                match cluster.referee.was_compacted(id) {
                    true => last_values(log, start),
                    false => whole_batches(log, start),
                }
            };
            let copies: Vec<_> = state.replicas.iter().map(essence).collect();
            if copies.iter().any(|copy| *copy != copies[0]) {
                let offsets = Vec::from_iter(copies.iter().map(|it| Vec::from_iter(it.keys())));
                let (name, index, replicas) = (&topic.name, id.index, &state.replicas);
                return Some(format!("{name}-{index} differs between {replicas:?}: {offsets:?}"));
            }
        }
    }
    None
}

fn is_set_aside(file: impl AsRef<Path>) -> bool {
    file.as_ref().iter().any(|part| part == "set-aside")
}

fn is_suspect(cluster: &Cluster, broker: BrokerId) -> bool {
    cluster.referee.suspect.get() == Some(broker)
}

fn intact_bytes(log: &[u8]) -> usize {
    batches(log).take_while(|it| it.verify_checksum().is_ok()).map(|it| it.bytes().len()).sum()
}

/// What follows the last damage.
fn intact_end(log: &[u8]) -> &[u8] {
    let padding = log.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let (mut from, mut next) = (0, intact_bytes(log));
    while next < padding {
        from = next + 1;
        next = from + intact_bytes(&log[from..]);
    }
    // No checksum covers an offset, but one that is too high has the next batch go back.
    let (mut position, mut end) = (from, Offset(0));
    for batch in batches(&log[from..next]) {
        if batch.header().base_offset() < end {
            from = position;
        }
        (position, end) = (position + batch.bytes().len(), batch.header().next_offset());
    }
    &log[from..]
}

fn whole_batches(log: &[u8], start: i64) -> BTreeMap<i64, Vec<u8>> {
    let kept = batches(log).filter(|batch| batch.header().next_offset().0 > start);
    kept.map(|batch| (batch.header().base_offset().0, batch.bytes().to_vec())).collect()
}

fn last_values(log: &[u8], start: i64) -> BTreeMap<i64, Vec<u8>> {
    let mut table = BTreeMap::new();
    for batch in batches(log) {
        let note = |record: Record<'_>| {
            let entry = record.value.map(|value| (record.offset.0, value.to_vec()));
            table.insert(record.key.unwrap().to_vec(), entry);
            ControlFlow::<()>::Continue(())
        };
        batch.for_each_record(note).unwrap();
    }
    table.into_values().flatten().filter(|(offset, _)| *offset >= start).collect()
}
