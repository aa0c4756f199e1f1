//! Random events, against a model of which disks hold every committed record.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;
use crate::metadata::Standing;

const BROKERS: i32 = 4;

struct Model {
    cluster: Cluster,
    rng: Rng,
    complete: BTreeSet<DirectoryId>,
    /// Each broker's last disk but one.
    unmounted: BTreeMap<i32, (DirectoryId, u64)>,
    /// Proposals on their way. Until the version changes, their joiners hold back the watermark.
    pending: Vec<(BrokerRun, Proposal)>,
    commits: usize,
}

#[test]
fn whoever_may_lead_holds_every_committed_record() {
    let (mut commits, mut elections) = (0, 0);
    for seed in 0..60 {
        let mut model = Model::new(seed);
        for step in 0..200 {
            let before = model.cluster.state().clone();
            model.step();
            model.check(&before, &format!("seed {seed}, step {step}"));
        }
        model.check_snapshot();
        commits += model.commits;
        elections += model.cluster.state().leader_epoch.0;
    }
    assert!(commits > 500 && elections > 500, "{commits} commits and {elections} elections");
}

impl Model {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let first = rng.i32(2..=BROKERS);
        let mut cluster = Cluster::new(first);
        // So that its settings have been through an override, as those of a restored image have.
        cluster.image.apply(&Change::ConfigureBrokers(Default::default())).unwrap();
        cluster.spread(TOPIC, 1, rng.bool().then_some(first as i16));
        let complete = (1..=first).map(|id| cluster.broker(id).directories[0].0).collect();
        (first + 1..=BROKERS).for_each(|id| cluster.register(Broker::example(id)));
        Self { cluster, rng, complete, unmounted: BTreeMap::new(), pending: Vec::new(), commits: 0 }
    }

    fn disk(&self, id: BrokerId) -> DirectoryId {
        self.cluster.broker(id.0).directories[0].0
    }

    fn step(&mut self) {
        let (id, other) = (self.rng.i32(1..=BROKERS), self.rng.i32(1..=BROKERS));
        let it = &mut self.cluster;
        match self.rng.u32(..40) {
            0..8 => self.commit(),
            8..16 => self.propose(id),
            16..23 if !self.pending.is_empty() => {
                let (sender, proposal) =
                    self.pending.swap_remove(self.rng.usize(..self.pending.len()));
                it.execute(Command::ChangeInSync(sender, vec![proposal]));
            }
            23..25 => it.fence(&[id, other]),
            25..30 => it.register(it.restarted(id)),
            30 => it.register(it.broker(id)),
            31 => _ = it.execute(Command::Drain(it.run(id))),
            32 => it.fail(id),
            33 => it.set("min.insync.replicas", &other.to_string()),
            34 => _ = it.elect(Election::Preferred),
            35 => {
                let broker = it.restarted(id);
                self.complete.remove(&broker.directories[0].0);
                it.register_damaged(broker);
            }
            36..38 => {
                let mut broker = it.wiped(id);
                let earlier = self.unmounted.insert(id, it.broker(id).directories[0]);
                if let Some((disk, run)) = earlier.filter(|_| self.rng.bool()) {
                    broker.directories = vec![(disk, run + 1)];
                }
                it.register(broker);
            }
            38 if it.state().leader == BrokerId::NOBODY && it.elect(Election::Unclean).is_ok() => {
                self.complete = [self.disk(self.cluster.state().leader)].into();
            }
            _ => {}
        }
    }

    /// A record reaches the fewest replicas that let the watermark pass it.
    fn commit(&mut self) {
        let state = self.cluster.state();
        if state.leader == BrokerId::NOBODY || state.in_sync.len() < state.min_in_sync.into() {
            return;
        }
        let pending = self.pending.iter().filter(|(_, it)| it.version == state.version);
        let joiners =
            pending.flat_map(|(_, it)| &it.join).filter(|run| self.cluster.run(run.id.0) == **run);
        let holders = state.in_sync.iter().copied().chain(joiners.map(|run| run.id));
        self.complete = holders.map(|id| self.disk(id)).collect();
        self.commits += 1;
    }

    fn propose(&mut self, id: i32) {
        let state = self.cluster.state();
        if state.leader == BrokerId::NOBODY {
            return;
        }
        let proposal = if state.in_sync.contains(&BrokerId(id)) {
            self.cluster.proposal(&[], &[id])
        } else {
            self.complete.insert(self.disk(BrokerId(id)));
            self.cluster.proposal(&[id], &[])
        };
        self.pending.push((self.cluster.run(state.leader.0), proposal));
    }

    fn check(&self, before: &PartitionState, when: &str) {
        let (state, image) = (self.cluster.state(), &self.cluster.image);
        let context = format!("{when}: from {before:?} to {state:?}");
        let claims = || state.in_sync.iter().chain(&state.eligible);
        assert!(claims().all(|&id| self.complete.contains(&self.disk(id))), "{context}");
        assert_eq!(claims().count(), BTreeSet::from_iter(claims()).len(), "{context}");
        assert!(state.in_sync.iter().all(|&id| image.standing(id) != Standing::Gone), "{context}");
        let is_fit =
            |&id: &BrokerId| image.standing(id) == Standing::Live && !state.offline.contains(&id);
        if state.leader == BrokerId::NOBODY || state.offline.contains(&state.leader) {
            assert!(!claims().any(is_fit), "{context}");
        }
        assert!(state.in_sync.is_empty() || state.in_sync.contains(&state.leader), "{context}");
        assert_eq!(state.in_sync.is_empty(), state.leader == BrokerId::NOBODY, "{context}");
        assert!(
            state.leader == before.leader || state.leader_epoch > before.leader_epoch,
            "{context}"
        );
        assert!(state == before || state.version > before.version, "{context}");
    }

    fn check_snapshot(&mut self) {
        self.cluster.decide(|it| it.take_over(BrokerId(2)));
        self.cluster.execute(Command::ReserveProducerIds);
        let image = &self.cluster.image;
        let snapshot = decode_changes(&encode_changes(&image.as_changes())).unwrap();
        let restored = image.restored(image.version, &snapshot).unwrap();
        assert_eq!(format!("{restored:?}"), format!("{image:?}"));
    }
}
