//! One partition's rules: who is in sync, who holds every committed record, and who leads.
//!
//! A replica has a *claim* to lead while it is in sync or eligible.

use std::collections::BTreeMap;

use crate::config::TopicConfig;
use crate::ids::BrokerId;
use crate::metadata::{BrokerIds, ClusterImage, PartitionState, Standing};

/// A partition's state on its way to the next version.
pub struct Revision<'a> {
    pub state: PartitionState,
    image: &'a ClusterImage,
    config: &'a TopicConfig,
    /// The leader's log may now end before its followers' do, so its epoch must end.
    pub leader_restarted: bool,
    /// Whether a replica without a claim may be elected, if none with one can.
    pub allows_unclean: bool,
    pub elected_uncleanly: bool,
}

/// The leaderships that one decision has handed out, so that they spread over brokers and shards.
#[derive(Default)]
pub struct Gains {
    by_broker: BTreeMap<BrokerId, usize>,
    by_shard: BTreeMap<(BrokerId, usize), usize>,
}

impl<'a> Revision<'a> {
    pub fn new(state: PartitionState, image: &'a ClusterImage, config: &'a TopicConfig) -> Self {
        let allows_unclean = config.unclean_election;
        Self {
            state,
            image,
            config,
            leader_restarted: false,
            allows_unclean,
            elected_uncleanly: false,
        }
    }

    pub fn image(&self) -> &'a ClusterImage {
        self.image
    }

    /// Whether the replica can take on work.
    pub fn is_fit(&self, id: BrokerId) -> bool {
        self.stands(id, Standing::Live)
    }

    pub fn has_claim(&self, id: BrokerId) -> bool {
        self.state.in_sync.contains(&id) || self.state.eligible.contains(&id)
    }

    pub fn join(&mut self, id: BrokerId) {
        let PartitionState { replicas, in_sync, eligible, joining, behind, .. } = &mut self.state;
        *in_sync =
            replicas.iter().copied().filter(|it| *it == id || in_sync.contains(it)).collect();
        [eligible, joining, behind].into_iter().for_each(|list| remove(list, id));
    }

    /// The replica is eligible until [`Self::settle`] finds that the watermark can move.
    pub fn leave(&mut self, id: BrokerId) {
        if self.state.in_sync.contains(&id) {
            remove(&mut self.state.in_sync, id);
            self.state.eligible.push(id);
            self.state.behind.insert(0, id);
        }
    }

    /// The replica may have lost any of its records.
    pub fn distrust(&mut self, id: BrokerId) {
        let PartitionState { in_sync, eligible, behind, .. } = &mut self.state;
        [in_sync, eligible, behind].into_iter().for_each(|list| remove(list, id));
    }

    pub fn take_offline(&mut self, id: BrokerId) {
        if self.state.replicas.contains(&id) && !self.state.offline.contains(&id) {
            self.state.offline.push(id);
        }
    }

    /// Returns whether the preferred replica was able to take the lead.
    pub fn prefer(&mut self) -> bool {
        let preferred = self.state.replicas[0];
        let is_able = self.state.in_sync.contains(&preferred) && self.is_fit(preferred);
        if is_able {
            self.install(preferred);
        }
        is_able
    }

    /// Has the leader's choice lead instead, if it has a claim and is running.
    pub fn hand_over(&mut self, id: BrokerId) {
        if self.has_claim(id) && self.is_fit(id) {
            if !self.state.in_sync.contains(&id) {
                self.restart_set_with(id);
            }
            self.install(id);
        }
    }

    /// Draws the consequences of the edits, and of the brokers' standing. Every revision ends so.
    pub fn settle(&mut self, gains: &mut Gains) {
        self.drop_the_absent();
        let leader = self.choose_leader(gains);
        if leader != BrokerId::NOBODY && !self.state.in_sync.contains(&leader) {
            self.restart_set_with(leader);
        }
        self.install(leader);
        self.drop_the_absent();

        let state = &mut self.state;
        let counted = state.replicas.len() - state.joining.len();
        let wanted = self.config.min_insync_replicas.map_or(counted.div_ceil(2), |it| it as usize);
        state.min_in_sync = wanted.min(counted).max(1) as u16;
        if state.in_sync.len() >= state.min_in_sync.into() {
            state.eligible.clear();
        }
        if leader != BrokerId::NOBODY {
            state.mislaid.clear();
        }
    }

    fn stands(&self, id: BrokerId, standing: Standing) -> bool {
        self.image.standing(id) == standing && !self.state.offline.contains(&id)
    }

    fn drop_the_absent(&mut self) {
        // Backwards, so that of those that leave together the first stays the first choice.
        for id in self.state.in_sync.clone().into_iter().rev() {
            let is_offline = self.state.offline.contains(&id) && id != self.state.leader;
            if is_offline || self.image.standing(id) == Standing::Gone {
                self.leave(id);
            }
        }
    }

    fn choose_leader(&self, gains: &mut Gains) -> BrokerId {
        let PartitionState { leader, replicas, in_sync, eligible, offline, behind, .. } =
            &self.state;
        let incumbent = Some(*leader).filter(|it| in_sync.contains(it));
        if incumbent.is_some_and(|it| self.is_fit(it)) && !self.leader_restarted {
            return *leader;
        }
        let mut successor = |among: &[BrokerId], standing| {
            let able = |id: &BrokerId| among.contains(id) && self.stands(*id, standing);
            let others = replicas.iter().copied().filter(|&id| Some(id) != incumbent);
            gains.pick(others.filter(able), &self.state, self.image)
        };
        let unclean = || {
            let mut best_first = behind.iter().chain(replicas).copied();
            best_first.find(|&id| self.allows_unclean && self.is_fit(id))
        };
        // Nobody could hold more than a sole replica does, whatever has happened to it.
        let sole = || match replicas[..] {
            [sole] if self.image.standing(sole) != Standing::Gone => Some(sole),
            _ => None,
        };
        successor(in_sync, Standing::Live)
            .or(incumbent.filter(|it| !offline.contains(it)))
            .or_else(|| successor(in_sync, Standing::Draining))
            .or_else(|| successor(eligible, Standing::Live))
            .or_else(sole)
            .or_else(unclean)
            .or(incumbent)
            .unwrap_or(BrokerId::NOBODY)
    }

    fn restart_set_with(&mut self, leader: BrokerId) {
        self.state.in_sync.clone().into_iter().for_each(|id| self.leave(id));
        if !self.has_claim(leader) {
            // The log goes on from what this replica has, and no other is known to match that.
            self.state.eligible.clear();
            self.state.lost_producers_below = self.image.next_producer_id();
            self.elected_uncleanly = self.state.replicas.len() > 1;
        }
        self.join(leader);
    }

    fn install(&mut self, leader: BrokerId) {
        if std::mem::take(&mut self.leader_restarted) || leader != self.state.leader {
            self.state.leader = leader;
            self.state.leader_epoch.0 += 1;
        }
    }
}

impl Gains {
    /// The preferred leader if it is a candidate, or else the first that has gained least.
    fn pick(
        &mut self,
        candidates: impl Iterator<Item = BrokerId>,
        state: &PartitionState,
        image: &ClusterImage,
    ) -> Option<BrokerId> {
        let shard = |id| state.slot as usize % image.broker(id).map_or(1, |it| it.shards.max(1));
        let (id, shard) = candidates.map(|id| (id, shard(id))).min_by_key(|place| {
            (place.0 != state.replicas[0], self.by_broker.get(&place.0), self.by_shard.get(place))
        })?;
        *self.by_broker.entry(id).or_default() += 1;
        *self.by_shard.entry((id, shard)).or_default() += 1;
        Some(id)
    }
}

pub fn remove(list: &mut BrokerIds, id: BrokerId) {
    list.retain(|it| *it != id);
}
