//! Topics whose replication factor nobody chose gain replicas as brokers join.

use std::collections::BTreeMap;

use super::Controller;
use super::placement::{candidates, scatter};
use crate::ids::{BrokerId, PartitionId};
use crate::metadata::{BrokerIds, Loads, OFFSETS_TOPIC, PartitionState, Topic};

pub const DEFAULT_FACTOR: usize = 3;

impl Controller<'_> {
    /// The factor that the broker's settings choose for a topic, if they do.
    pub(super) fn configured_factor(&self, topic: &str) -> Option<i16> {
        match topic {
            OFFSETS_TOPIC => self.config.groups.offsets_topic_replication_factor,
            _ => self.config.default_replication_factor,
        }
    }

    /// Also gives the newcomer its share of those partitions' preferred leaderships.
    pub(super) fn add_replicas_on(&mut self, newcomer: BrokerId) {
        let image = self.image.clone();
        let topics = image.topics().filter(|it| it.takes_default_factor).filter_map(|topic| {
            let factor =
                self.configured_factor(&topic.name).map_or(DEFAULT_FACTOR, |it| it as usize);
            GrowingTopic::new(topic, factor, newcomer)
        });
        let mut topics: Vec<_> = topics.collect();
        let mut cluster = image.loads().clone();
        // First what evens out each topic, and then, of the odd ones, what evens out the cluster.
        for keep in [usize::MAX, image.partition_count() / candidates(&image).count()] {
            topics.iter_mut().for_each(|topic| topic.hand_over(&mut cluster, keep));
        }
        self.revise(|revisions| {
            for (id, replicas) in topics.into_iter().flat_map(GrowingTopic::into_replicas) {
                revisions.revise(id, |partition| {
                    partition.state.replicas = replicas;
                    partition.state.joining.push(newcomer);
                    partition.state.behind.push(newcomer);
                });
            }
        });
    }
}

/// The partitions of one topic that gain a replica.
struct GrowingTopic<'a> {
    newcomer: BrokerId,
    loads: Loads,
    /// By the preferred leader that they have so far.
    kept: BTreeMap<BrokerId, Vec<(PartitionId, &'a PartitionState)>>,
    handed_over: Vec<(PartitionId, BrokerIds)>,
}

impl<'a> GrowingTopic<'a> {
    fn new(topic: &'a Topic, factor: usize, newcomer: BrokerId) -> Option<Self> {
        let mut kept = BTreeMap::<_, Vec<_>>::new();
        for (id, state) in topic.partition_ids().zip(&topic.partitions) {
            if state.replicas.len() < factor && !state.replicas.contains(&newcomer) {
                kept.entry(state.replicas[0]).or_default().push((id, state));
            }
        }
        kept.values_mut().for_each(|it| it.sort_by_key(|(_, state)| scatter(state.slot)));
        (!kept.is_empty()).then(|| {
            let loads = Loads::from_iter(&topic.partitions);
            Self { newcomer, loads, kept, handed_over: Vec::new() }
        })
    }

    /// Makes the newcomer preferred for as long as that evens out the topic, or leaves it as even
    /// and evens out the cluster. For the cluster's sake no broker is left with fewer than `keep`.
    fn hand_over(&mut self, cluster: &mut Loads, keep: usize) {
        loop {
            let share = |id| (self.loads.of(id).preferred, cluster.of(id).preferred);
            let (in_topic, in_cluster) = share(self.newcomer);
            let donors = self.kept.iter_mut().filter(|(_, partitions)| !partitions.is_empty());
            let donor = donors
                .max_by_key(|(id, _)| share(**id))
                .filter(|(id, _)| share(**id) > (in_topic + 1, keep.max(in_cluster + 1)));
            let Some((id, state)) = donor.and_then(|(_, partitions)| partitions.pop()) else {
                return;
            };
            let replicas: BrokerIds =
                [self.newcomer].iter().chain(&state.replicas).copied().collect();
            self.loads.replace(&state.replicas, &replicas);
            cluster.replace(&state.replicas, &replicas);
            self.handed_over.push((id, replicas));
        }
    }

    fn into_replicas(self) -> impl Iterator<Item = (PartitionId, BrokerIds)> {
        let kept = self.kept.into_values().flatten().map(move |(id, state)| {
            (id, state.replicas.iter().copied().chain([self.newcomer]).collect())
        });
        kept.chain(self.handed_over)
    }
}
