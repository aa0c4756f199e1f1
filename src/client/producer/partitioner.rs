//! Chooses each record's partition as the Java producer does.

use super::NewRecord;
use crate::client::Partition;

pub struct Partitioner {
    sticky_bytes: usize,
    /// Where records without a key go, until it has had `sticky_bytes` of them.
    current: usize,
    left_bytes: usize,
}

impl Partitioner {
    pub fn new(sticky_bytes: usize) -> Partitioner {
        Partitioner { sticky_bytes, current: fastrand::u16(..).into(), left_bytes: 0 }
    }

    /// A place in `partitions`, which is not empty and never shrinks.
    pub fn choose(&mut self, record: &NewRecord<'_>, partitions: &[Partition]) -> usize {
        if let Some(key) = record.key {
            return for_key(key, partitions.len());
        }
        if self.left_bytes < record.size() {
            let mut next =
                (1..=partitions.len()).map(|step| (self.current + step) % partitions.len());
            let with_leader = next.find(|&place| partitions[place].leader.is_some());
            self.current = with_leader.unwrap_or(0);
            self.left_bytes = self.sticky_bytes;
        }
        self.left_bytes = self.left_bytes.saturating_sub(record.size());
        self.current
    }
}

fn for_key(key: &[u8], partition_count: usize) -> usize {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) as usize % partition_count
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::{BrokerId, LeaderEpoch};

    #[test]
    fn keys_hash_as_in_java() {
        for (key, hash) in [("21", -973_932_308), ("foobar", -790_332_482), ("abc", 479_470_107)] {
            assert_eq!(for_key(key.as_bytes(), 1_000), (hash & i32::MAX) as usize % 1_000);
        }
    }

    #[test]
    fn records_without_a_key_take_turns_on_the_partitions_that_have_a_leader() {
        let partitions = [0, 1, 2].map(|index| Partition {
            index,
            leader: (index != 1).then_some(BrokerId(0)),
            leader_epoch: LeaderEpoch(0),
            replicas: Vec::new(),
            in_sync: Vec::new(),
        });
        let record = NewRecord { timestamp_ms: 0, key: None, value: None, headers: &[] };
        let mut partitioner = Partitioner::new(2 * record.size());
        partitioner.current = 2;
        assert_eq!([(); 6].map(|()| partitioner.choose(&record, &partitions)), [0, 0, 2, 2, 0, 0]);
    }
}
