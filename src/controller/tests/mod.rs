//! A cluster that is nothing but its metadata, for the tests of the rules.

mod admin;
mod brokers;
mod leadership;
mod model;
mod placement;

use std::cell::Cell;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::*;
use crate::config::Edit;
use crate::ids::{BrokerRun, ClusterId, DirectoryId, PartitionId};
use crate::metadata::{
    Broker, BrokerIds, PartitionState, Proposal, decode_changes, encode_changes,
};

const TOPIC: &str = "events";
const NOBODY: i32 = BrokerId::NOBODY.0;
const NOW_MS: i64 = 1_800_000_000_000;

fn config(overrides: &[&str]) -> BrokerConfig {
    BrokerConfig::load(None, &Vec::from_iter(overrides.iter().map(|it| it.to_string()))).unwrap().0
}

fn ids(ids: &[i32]) -> BrokerIds {
    ids.iter().copied().map(BrokerId).collect()
}

fn over_the_wire<T: Serialize + DeserializeOwned>(value: &T) -> T {
    serde_json::from_slice(&serde_json::to_vec(value).unwrap()).unwrap()
}

struct Cluster {
    config: BrokerConfig,
    image: ClusterImage,
    last_commit: Vec<Change>,
    draws: Cell<u64>,
}

impl Cluster {
    /// Of brokers 1 to `brokers`.
    fn new(brokers: i32) -> Self {
        let config = config(&[]);
        let image =
            ClusterImage::new(ClusterId::generate(|| 7), BrokerId(1), config.settings.clone());
        let mut cluster = Self { config, image, last_commit: Vec::new(), draws: Cell::new(1000) };
        (1..=brokers).for_each(|id| cluster.register(Broker::example(id)));
        cluster
    }

    /// Where `TOPIC` has one partition, on all brokers in their order.
    fn with_partition(brokers: i32) -> Self {
        let mut cluster = Self::new(brokers);
        cluster.create(TOPIC, Placement::Assigned(vec![(1..=brokers).map(BrokerId).collect()]));
        cluster
    }

    /// Checks that a broker which gets the commit ends up with the controller's image.
    fn decide<T>(&mut self, decision: impl FnOnce(&mut Controller) -> T) -> T {
        let random = || self.draws.replace(self.draws.get() + 1);
        let mut controller = Controller::new(self.image.clone(), &self.config, &random, NOW_MS);
        let outcome = decision(&mut controller);
        self.last_commit.clear();
        if let Some((changes, image)) = controller.finish() {
            self.image.commit(&decode_changes(&encode_changes(&changes)).unwrap()).unwrap();
            assert_eq!(self.image.version, image.version);
            assert_eq!(self.image.as_changes(), image.as_changes());
            self.last_commit = changes;
        }
        outcome
    }

    fn try_execute(&mut self, command: Command) -> Result<Outcome, Refusal> {
        over_the_wire(&self.decide(|it| it.execute(over_the_wire(&command))))
    }

    fn execute(&mut self, command: Command) -> Outcome {
        self.try_execute(command).unwrap()
    }

    fn create(&mut self, name: &str, placement: Placement) {
        let topic = NewTopic { placement, ..NewTopic::with_defaults(name.into()) };
        self.execute(Command::CreateTopic(topic));
    }

    fn spread(&mut self, name: &str, partitions: i32, replication_factor: Option<i16>) {
        self.create(name, Placement::Spread { partitions: Some(partitions), replication_factor });
    }

    fn set(&mut self, name: &str, value: &str) {
        let (resource, edits) =
            (Resource::Topic(TOPIC.into()), vec![(name.into(), Edit::Set(value.into()))]);
        self.execute(Command::AlterSettings(Alteration { resource, replaces_all: false, edits }));
    }

    fn broker(&self, id: i32) -> Broker {
        self.image.broker(BrokerId(id)).unwrap().clone()
    }

    fn run(&self, id: i32) -> BrokerRun {
        self.broker(id).run()
    }

    /// The broker's next run, on the same directory.
    fn restarted(&self, id: i32) -> Broker {
        let mut broker = self.broker(id);
        broker.incarnation.0 += 1;
        broker.directories[0].1 += 1;
        broker
    }

    /// The broker's next run, on an empty directory.
    fn wiped(&self, id: i32) -> Broker {
        let directory = DirectoryId::generate(|| self.draws.replace(self.draws.get() + 1));
        Broker { directories: vec![(directory, 1)], ..self.restarted(id) }
    }

    fn register(&mut self, broker: Broker) {
        self.execute(Command::Register { broker, damaged: Vec::new(), cleaned: Vec::new() });
    }

    fn register_damaged(&mut self, broker: Broker) {
        self.execute(Command::Register { broker, damaged: vec![self.id()], cleaned: Vec::new() });
    }

    fn fence(&mut self, brokers: &[i32]) {
        let runs: Vec<_> = brokers.iter().map(|&id| self.run(id)).collect();
        self.decide(|it| it.fence(&runs));
    }

    fn fail(&mut self, id: i32) {
        self.execute(Command::ReplicasFailed(self.run(id), vec![self.id()]));
    }

    fn proposal(&self, join: &[i32], leave: &[i32]) -> Proposal {
        let join = join.iter().map(|&id| self.run(id)).collect();
        Proposal {
            successor: None,
            partition: self.id(),
            version: self.state().version,
            join,
            leave: ids(leave).to_vec(),
        }
    }

    fn propose(&mut self, join: &[i32], leave: &[i32]) {
        let leader = self.run(self.state().leader.0);
        self.execute(Command::ChangeInSync(leader, vec![self.proposal(join, leave)]));
    }

    fn elect(&mut self, election: Election) -> Result<(), kafka_protocol::ResponseError> {
        match self.execute(Command::ElectLeaders(election, vec![self.id()])) {
            Outcome::Elections(mut outcomes) => outcomes.remove(0).map_err(|it| it.error),
            other => panic!("{other:?}"),
        }
    }

    fn partitions(&self) -> &[PartitionState] {
        &self.image.topic(TOPIC).unwrap().partitions
    }

    /// Of `TOPIC`'s first partition, as are the next two.
    fn id(&self) -> PartitionId {
        PartitionId { topic: self.image.topic(TOPIC).unwrap().id, index: 0 }
    }

    fn state(&self) -> &PartitionState {
        &self.partitions()[0]
    }

    #[track_caller]
    fn assert(&self, leader: i32, in_sync: &[i32], eligible: &[i32]) {
        let mut state = self.state().clone();
        state.eligible.sort();
        assert_eq!(
            (state.leader.0, state.in_sync, state.eligible),
            (leader, ids(in_sync), ids(eligible))
        );
    }
}
