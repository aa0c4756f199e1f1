//! Topics whose replication factor nobody chose gain replicas as brokers join.

use std::collections::BTreeMap;

use super::Controller;
use super::placement::scatter;
use crate::ids::{BrokerId, PartitionId};
use crate::metadata::{BrokerIds, Loads, OFFSETS_TOPIC, Topic};

const DEFAULT_FACTOR: usize = 3;

impl Controller<'_> {
    /// How many replicas such a topic has, once there are enough brokers.
    pub(super) fn default_factor(&self, topic: &str) -> usize {
        let configured = match topic {
            OFFSETS_TOPIC => self.config.groups.offsets_topic_replication_factor,
            _ => self.config.default_replication_factor,
        };
        configured.map_or(DEFAULT_FACTOR, |factor| factor.max(1) as usize)
    }

    pub(super) fn add_replicas_on(&mut self, newcomer: BrokerId) {
        let mut cluster = self.image.loads().clone();
        let mut grown = BTreeMap::new();
        for topic in self.image.topics().filter(|it| it.takes_default_factor) {
            grown.extend(grow(topic, self.default_factor(&topic.name), newcomer, &mut cluster));
        }
        self.revise(|revisions| {
            for (id, replicas) in grown {
                revisions.revise(id, |partition| {
                    partition.state.replicas = replicas;
                    partition.state.joining.push(newcomer);
                    partition.state.behind.push(newcomer);
                });
            }
        });
    }
}

/// The new replicas of the partitions that have too few. The newcomer is preferred in its share.
fn grow(
    topic: &Topic,
    factor: usize,
    newcomer: BrokerId,
    cluster: &mut Loads,
) -> Vec<(PartitionId, BrokerIds)> {
    let mut short = BTreeMap::<BrokerId, Vec<_>>::new();
    for (id, state) in topic.partition_ids().zip(&topic.partitions) {
        if state.replicas.len() < factor && !state.replicas.contains(&newcomer) {
            short.entry(state.replicas[0]).or_default().push((id, state));
        }
    }
    if short.is_empty() {
        return Vec::new();
    }
    short.values_mut().for_each(|it| it.sort_by_key(|(_, state)| scatter(state.slot)));
    let mut own = Loads::default();
    own.add(&topic.partitions);
    let mut grown = Vec::new();
    loop {
        let wealth = |id| (own.of(id).preferred, cluster.of(id).preferred);
        let (in_topic, in_cluster) = wealth(newcomer);
        let donors = short.iter_mut().filter(|(_, partitions)| !partitions.is_empty());
        let richest = donors.max_by_key(|(id, _)| wealth(**id));
        // A gift must leave things more even than they were, in the topic or else in the cluster.
        let donor = richest.filter(|(id, _)| wealth(**id) > (in_topic + 1, in_cluster + 1));
        let Some((id, state)) = donor.and_then(|(_, partitions)| partitions.pop()) else { break };
        let replicas: BrokerIds = [newcomer].iter().chain(&state.replicas).copied().collect();
        own.replace(&state.replicas, &replicas);
        cluster.replace(&state.replicas, &replicas);
        grown.push((id, replicas));
    }
    let rest = short.into_values().flatten();
    grown
        .extend(rest.map(|(id, it)| (id, it.replicas.iter().copied().chain([newcomer]).collect())));
    grown
}
