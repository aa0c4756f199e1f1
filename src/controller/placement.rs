//! Where new partitions go: their brokers, and the slot that picks a shard on each.

use std::collections::BTreeMap;

use crate::ids::BrokerId;
use crate::metadata::{Broker, BrokerIds, ClusterImage, Load, Loads, PartitionState, Standing};

/// A live broker, and what it has been given so far.
struct Candidate<'a> {
    broker: &'a Broker,
    in_topic: Load,
    in_cluster: Load,
}

/// The live brokers by id. A replica is a position in it.
struct Ring<'a>(Vec<Candidate<'a>>);

pub fn candidates(image: &ClusterImage) -> impl Iterator<Item = &Broker> {
    image.brokers().filter(|broker| broker.standing == Standing::Live)
}

/// The replicas of `count` more partitions for a topic that has `present`. There must be at least
/// `factor` candidates.
pub fn spread(
    image: &ClusterImage,
    present: &[PartitionState],
    count: usize,
    factor: usize,
) -> Vec<BrokerIds> {
    let topic = Loads::from_iter(present);
    let ring = candidates(image).map(|broker| Candidate {
        broker,
        in_topic: topic.of(broker.id),
        in_cluster: image.loads().of(broker.id),
    });
    let mut ring = Ring(ring.collect());
    let (brokers, mut placed) = (ring.0.len(), Vec::with_capacity(count));
    while placed.len() < count {
        let round = (image.partition_count() + placed.len()) / brokers;
        let shift = (u64::from(scatter(round as u32)) * (brokers as u64 - 1)) >> u32::BITS;
        placed.extend(ring.deal(brokers.min(count - placed.len()), factor, shift as usize));
    }
    placed
}

/// Gives each partition the next slot of its preferred leader. Returns the counters' new values too.
pub fn assign_slots(
    image: &ClusterImage,
    partitions: Vec<BrokerIds>,
) -> (Vec<PartitionState>, BTreeMap<BrokerId, u32>) {
    let mut next_slots = BTreeMap::new();
    let states = partitions.into_iter().map(|replicas| {
        let leader = replicas[0];
        // Counters start apart, or every broker's first partition would be on the first shard.
        let rank = || image.brokers().take_while(|it| it.id != leader).count() as u32;
        let next = next_slots
            .entry(leader)
            .or_insert_with(|| image.next_slot(leader).unwrap_or_else(rank));
        PartitionState::new(replicas, std::mem::replace(next, next.wrapping_add(1)))
    });
    (states.collect(), next_slots)
}

/// Multiplies by the golden ratio, which spreads every evenly spaced series over the whole range.
/// A choice made by it therefore does not fall in step with any number of shards.
pub fn scatter(number: u32) -> u32 {
    number.wrapping_mul(0x9e37_79b9)
}

impl Ring<'_> {
    /// Places up to one partition a broker. Where loads leave a choice, followers are taken from
    /// `shift` places behind the leader on, so that each broker shares partitions with all others.
    fn deal(&mut self, count: usize, factor: usize, shift: usize) -> Vec<BrokerIds> {
        let brokers = self.0.len();
        let turn = |leader: usize, at: usize| {
            ((at + brokers - leader - 1) % brokers + brokers - 1 - shift) % (brokers - 1)
        };
        // A whole round gives all brokers the same, so that loads could only bias it. They count
        // there only once a broker has its share of the topic.
        let is_whole = count == brokers;
        let share = self.0.iter().map(|it| it.in_topic.replicas).sum::<usize>() / brokers + factor;
        let weight = |it: &Candidate| match is_whole {
            true => ((it.in_topic.replicas + 1).saturating_sub(share), 0),
            false => (it.in_topic.replicas, it.in_cluster.replicas),
        };
        let mut partitions: Vec<_> = (0..count).map(|_| vec![self.take_leader()]).collect();
        // The second pass corrects early choices that left the last partitions no good one.
        for _ in 0..2 {
            for replicas in &mut partitions {
                replicas.drain(1..).for_each(|at| self.0[at].count_replica(-1));
                let leader = replicas[0];
                while replicas.len() < factor {
                    let free = (0..brokers).filter(|at| !replicas.contains(at));
                    let best = free.min_by_key(|&at| {
                        (self.rack_mates(at, replicas), weight(&self.0[at]), turn(leader, at))
                    });
                    let best = best.expect("there are enough brokers");
                    self.0[best].count_replica(1);
                    replicas.push(best);
                }
                replicas[1..].sort_by_key(|&at| turn(leader, at));
            }
        }
        partitions.iter().map(|it| it.iter().map(|&at| self.0[at].broker.id).collect()).collect()
    }

    fn take_leader(&mut self) -> usize {
        let candidates = self.0.iter_mut().enumerate();
        let (at, leader) = candidates
            .min_by_key(|(_, it)| (it.in_topic.preferred, it.in_cluster))
            .expect("there is a broker");
        leader.in_topic.preferred += 1;
        leader.in_cluster.preferred += 1;
        leader.count_replica(1);
        at
    }

    fn rack_mates(&self, at: usize, replicas: &[usize]) -> usize {
        let rack = &self.0[at].broker.rack;
        replicas.iter().filter(|&&it| rack.is_some() && self.0[it].broker.rack == *rack).count()
    }
}

impl Candidate<'_> {
    fn count_replica(&mut self, step: isize) {
        for load in [&mut self.in_topic, &mut self.in_cluster] {
            load.replicas = load.replicas.strict_add_signed(step);
        }
    }
}
