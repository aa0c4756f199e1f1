//! Clients that come, go, stall and restart at random, around a coordinator that is reloaded now and
//! then, against a model of who owns and has committed what.

use fastrand::Rng;
use kafka_protocol::ResponseError::{
    FencedInstanceId, IllegalGeneration, MemberIdRequired, NotCoordinator, RebalanceInProgress,
    UnknownMemberId,
};
use tokio::sync::oneshot::error::TryRecvError;

use super::*;

const SEEDS: u64 = 200;
const STEPS: usize = 400;
const MAX_CONSUMERS: usize = 5;
const INSTANCES: [&str; 2] = ["a", "b"];

enum Phase {
    Outside,
    Joining(Promise<JoinGroupResponse>),
    /// The leader knows the members.
    Joined(Vec<StrBytes>),
    Syncing(Promise<SyncGroupResponse>),
    Consuming(Bytes),
    Fenced,
}

struct Consumer {
    client: Client,
    phase: Phase,
}

struct World {
    rig: Rig,
    rng: Rng,
    consumers: Vec<Consumer>,
    /// By generation and partition. A static member counts as one through its restarts.
    owners: BTreeMap<(i32, u8), StrBytes>,
    commits: BTreeMap<i32, i64>,
    /// The generation of the last commit that was accepted.
    committing_generation: i32,
}

/// `None` while the reply has not come.
fn poll<T>(promise: &mut Promise<T>) -> Outcome<Option<T>> {
    match promise.try_recv() {
        Err(TryRecvError::Closed) => Err(NotCoordinator),
        reply => Ok(reply.ok()),
    }
}

impl World {
    fn disturb(&mut self) {
        let some = self.rng.choice(0..self.consumers.len());
        match (self.rng.u8(..100), some) {
            (..8, _) if self.consumers.len() < MAX_CONSUMERS => {
                let mut client = match self.rng.bool() {
                    true => Client::fixed(self.rng.choice(INSTANCES).unwrap()),
                    false => Client::dynamic(),
                };
                client.is_recent = self.rng.bool();
                client.protocols = if self.rng.bool() { &["x", "y"] } else { &["y", "x"] };
                self.consumers.push(Consumer { client, phase: Phase::Outside });
            }
            (8..10, Some(killed)) => _ = self.consumers.remove(killed),
            (10..12, Some(leaver)) => _ = self.rig.leave(&self.consumers.remove(leaver).client),
            (12..14, Some(impatient)) => self.consumers[impatient].phase = Phase::Outside,
            (14, _) => self.rig.reload(),
            (15, _) => self.rig.pass(Duration::from_secs(self.rng.u64(..40))),
            (16..25, _) => self.rig.pass(Duration::from_millis(self.rng.u64(..2000))),
            (_, Some(index)) => self.step(index),
            (_, None) => {}
        }
    }

    fn step(&mut self, index: usize) {
        let mut consumer = self.consumers.remove(index);
        match self.advance(&mut consumer) {
            Ok(None) => {}
            Ok(Some(phase)) => consumer.phase = phase,
            Err(FencedInstanceId) => consumer.phase = Phase::Fenced,
            Err(UnknownMemberId) => {
                (consumer.client.id, consumer.phase) = ("".into(), Phase::Outside)
            }
            Err(IllegalGeneration | RebalanceInProgress | MemberIdRequired | NotCoordinator) => {
                consumer.phase = Phase::Outside;
            }
            Err(error) => panic!("unexpected {error:?}"),
        }
        if !matches!(consumer.phase, Phase::Fenced) {
            self.consumers.insert(index, consumer);
        }
    }

    fn advance(&mut self, Consumer { client, phase }: &mut Consumer) -> Outcome<Option<Phase>> {
        Ok(Some(match phase {
            Phase::Outside => Phase::Joining(self.rig.join(client)?),
            Phase::Joining(promise) => {
                let Some(reply) = poll(promise)? else { return Ok(None) };
                (client.id, client.generation) = (reply.member_id, reply.generation_id);
                outcome(reply.error_code)?;
                let mut members: Vec<_> =
                    reply.members.into_iter().map(|it| it.member_id).collect();
                self.rng.shuffle(&mut members);
                Phase::Joined(members)
            }
            Phase::Joined(members) => Phase::Syncing(self.rig.sync(client, members)?),
            Phase::Syncing(promise) => {
                let Some(reply) = poll(promise)? else { return Ok(None) };
                outcome(reply.error_code)?;
                let name = client.instance_id.as_ref().unwrap_or(&client.id);
                for &partition in &reply.assignment {
                    let owner = self.owners.entry((client.generation, partition));
                    assert_eq!(owner.or_insert(name.clone()), name, "a partition has two owners");
                }
                Phase::Consuming(reply.assignment)
            }
            Phase::Consuming(partitions) => {
                if let Some(&partition) = self.rng.choice(&partitions[..]) {
                    let offset = self.rng.i64(0..);
                    self.rig.commit(client, TOPIC, partition.into(), offset)?;
                    self.commits.insert(partition.into(), offset);
                    assert!(
                        client.generation >= self.committing_generation,
                        "a former owner commits"
                    );
                    self.committing_generation = client.generation;
                }
                return self.rig.heartbeat(client).map(|()| None);
            }
            Phase::Fenced => unreachable!("it has ended"),
        }))
    }

    fn is_settled(&self) -> bool {
        let mut owned = Vec::new();
        for consumer in &self.consumers {
            let Phase::Consuming(partitions) = &consumer.phase else { return false };
            owned.extend_from_slice(partitions);
        }
        owned.sort();
        match (&*self.rig.state().0, self.rig.state().1) {
            ("Stable", members) => {
                members == self.consumers.len() && owned.into_iter().eq(0..PARTITIONS as u8)
            }
            ("Empty" | "Dead", _) => self.consumers.is_empty(),
            _ => false,
        }
    }

    fn check_durable_state(&self) {
        let durable = |coordinator: &Coordinator| {
            let group = coordinator.groups.get(&GROUP);
            group.map_or_else(Default::default, |it| (it.offsets.clone(), it.snapshot.clone()))
        };
        assert_eq!(durable(&self.rig.replayed()), durable(&self.rig.coordinator));
        assert_eq!(self.rig.committed(TOPIC), self.commits);
    }
}

#[test]
fn a_group_never_shares_a_partition_always_settles_and_replays_to_the_same_state() {
    let mut commits = 0;
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let rig = Rig::new(|config| {
            config.initial_rebalance_delay = Duration::from_secs(seed % 2);
            // A group that expires counts its generations anew.
            config.offsets_retention_check_interval = Duration::from_hours(24);
        });
        let (consumers, owners, committed) = Default::default();
        let rng = Rng::with_seed(seed);
        let mut world =
            World { rig, rng, consumers, owners, commits: committed, committing_generation: 0 };
        for step in 0..STEPS {
            world.disturb();
            if step % 40 == 0 {
                world.check_durable_state();
            }
        }
        for _ in 0..(2 * REBALANCE_TIMEOUT + SESSION).as_secs() {
            (0..world.consumers.len()).rev().for_each(|index| world.step(index));
            world.rig.pass(Duration::from_secs(1));
        }
        assert!(world.is_settled(), "the group is {:?}", world.rig.state());
        world.check_durable_state();
        commits += world.commits.len() as u64;
    }
    assert!(commits > SEEDS, "the clients get to work");
}
