//! How many partitions each broker has been given.

use std::collections::BTreeMap;

use super::PartitionState;
use crate::ids::BrokerId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Load {
    /// The partitions that prefer the broker as their leader.
    pub preferred: usize,
    pub replicas: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Loads(BTreeMap<BrokerId, Load>);

impl Loads {
    pub fn of(&self, broker: BrokerId) -> Load {
        self.0.get(&broker).copied().unwrap_or_default()
    }

    pub fn add<'a>(&mut self, partitions: impl IntoIterator<Item = &'a PartitionState>) {
        partitions.into_iter().for_each(|it| self.count(&it.replicas, 1));
    }

    pub fn remove<'a>(&mut self, partitions: impl IntoIterator<Item = &'a PartitionState>) {
        partitions.into_iter().for_each(|it| self.count(&it.replicas, -1));
    }

    /// Counts a partition's replicas as `after`, where they were `before`.
    pub fn replace(&mut self, before: &[BrokerId], after: &[BrokerId]) {
        self.count(before, -1);
        self.count(after, 1);
    }

    fn count(&mut self, replicas: &[BrokerId], step: isize) {
        for (position, &id) in replicas.iter().enumerate() {
            let load = self.0.entry(id).or_default();
            load.replicas = load.replicas.strict_add_signed(step);
            if position == 0 {
                load.preferred = load.preferred.strict_add_signed(step);
            }
        }
    }
}

impl<'a> FromIterator<&'a PartitionState> for Loads {
    fn from_iter<I: IntoIterator<Item = &'a PartitionState>>(partitions: I) -> Self {
        let mut loads = Self::default();
        loads.add(partitions);
        loads
    }
}
