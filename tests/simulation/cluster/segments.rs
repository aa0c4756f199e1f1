//! Compares the replicas' files, once every broker has stopped cleanly.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use corelog::ids::{BrokerId, PartitionId};
use corelog::record::{Record, batches};
use corelog::storage::layout::{LOG, partition_directory};

use super::Cluster;

/// A replica's segment files, in order.
pub fn files(cluster: &Cluster, broker: BrokerId, partition: PartitionId) -> Vec<PathBuf> {
    let name = cluster.image().topic_by_id(partition.topic).unwrap().name.clone();
    let directory = partition_directory(&name, partition.index);
    let mut files = cluster.broker(broker).disk.find("/", LOG);
    files.retain(|file| file.parent().is_some_and(|it| it.ends_with(Path::new(&directory))));
    files
}

pub fn log(cluster: &Cluster, broker: BrokerId, partition: PartitionId) -> Vec<u8> {
    let disk = &cluster.broker(broker).disk;
    files(cluster, broker, partition).iter().flat_map(|file| disk.read(file)).collect()
}

/// Each replica compacts by itself, and learns of a new start a little later than its leader. So
/// they are compared from the highest start on, and by the last value of each key if compacted.
pub fn assert_equal(cluster: &Cluster) {
    for topic in cluster.image().topics() {
        for (id, state) in topic.partition_ids().zip(&topic.partitions) {
            let start = cluster.referee.highest_start(id);
            let essence = |&broker| match cluster.referee.was_compacted(id) {
                true => last_values(&log(cluster, broker, id), start),
                false => whole_batches(&log(cluster, broker, id), start),
            };
            let copies: Vec<_> = state.replicas.iter().map(essence).collect();
            let offsets = || Vec::from_iter(copies.iter().map(|it| Vec::from_iter(it.keys())));
            assert!(
                copies.iter().all(|copy| *copy == copies[0]),
                "{}-{} differs between {:?}: {:?}",
                topic.name,
                id.index,
                state.replicas,
                offsets()
            );
        }
    }
}

fn whole_batches(log: &[u8], start: i64) -> BTreeMap<i64, Vec<u8>> {
    assert_eq!(batches(log).map(|it| it.bytes().len()).sum::<usize>(), log.len(), "stray bytes");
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
