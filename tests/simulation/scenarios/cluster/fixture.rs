//! A running cluster with one partition, for the tests that bring about one situation.

use std::rc::Rc;
use std::time::Duration;

use corelog::ids::BrokerId;
use corelog::metadata::{PartitionState, Standing};
use corelog::shard::ReplicaStatus;

use crate::broker::Broker;
use crate::client::{Client, Outcome};
use crate::cluster::{Caller, Cluster, Committer, Ledger, Producer, segments};
use crate::machine::{World, simulate};
use crate::scenarios::random::for_each_seed;

const SEEDS_A_TEST: u64 = 2;
pub const TOPIC: &str = "events";
pub const BATCH_BYTES: usize = 1000;
/// Holds a few batches.
const SEGMENT_BYTES: usize = 5000;

pub struct Fixture {
    pub world: Rc<World>,
    pub cluster: Rc<Cluster>,
    pub caller: Caller,
    pub ledger: Rc<Ledger>,
    pub producer: Producer,
    pub committer: Committer,
}

pub type Settings = &'static [(&'static str, &'static str)];

/// Runs `test` with a few seeds.
pub fn with_seeds(test: impl AsyncFn(Rc<World>) + Copy + 'static) {
    for_each_seed(0..SEEDS_A_TEST, |seed| simulate(seed, test));
}

/// Three brokers, each with a replica. Ends with [`Fixture::finish`].
pub fn with_three(settings: Settings, test: impl AsyncFn(&mut Fixture) + Copy + 'static) {
    with_seeds(async move |world| {
        let cluster = Cluster::new(&world, 3, &["log.cleaner.backoff.ms=500"]);
        (1..).zip(&cluster.brokers).for_each(|(shards, broker)| broker.set_shards(shards));
        cluster.start_all().await;
        cluster.until_whole().await;
        let mut fixture = Fixture::new(&cluster, 3, settings).await;
        fixture.write(3).await;
        test(&mut fixture).await;
        fixture.finish().await;
    });
}

impl Fixture {
    pub async fn new(cluster: &Rc<Cluster>, factor: i16, settings: Settings) -> Self {
        let mut settings = Vec::from_iter(settings.iter().map(|&(name, it)| (name, it.to_owned())));
        settings.push(("segment.bytes", SEGMENT_BYTES.to_string()));
        let mut caller = Caller::new(cluster);
        let create = async |it: &mut Caller| it.create_topic(TOPIC, (1, factor), &settings).await;
        let topic = caller.insist("a creation", create).await.unwrap();
        let ledger = Ledger::all(cluster, &topic).remove(0);
        let producer = new_producer(&mut caller, &ledger).await;
        let (world, committer) = (cluster.world.clone(), Committer::new("group", &topic));
        Self { world, cluster: cluster.clone(), caller, ledger, producer, committer }
    }

    pub fn state(&self) -> PartitionState {
        self.cluster.state(self.ledger.id)
    }

    pub fn broker(&self, id: BrokerId) -> Rc<Broker> {
        self.cluster.broker(id).clone()
    }

    pub fn status(&self, id: BrokerId) -> ReplicaStatus {
        let shards = self.broker(id).shards().unwrap();
        shards.iter().flat_map(|it| it.replicas()).find(|it| it.id == self.ledger.id).unwrap()
    }

    /// The leader, and then the two followers.
    pub fn roles(&self) -> [BrokerId; 3] {
        let PartitionState { leader, mut replicas, .. } = self.state();
        replicas.sort_by_key(|&id| id != leader);
        replicas[..].try_into().unwrap()
    }

    /// Has `batches` acknowledged, through whatever failover is going on.
    pub async fn write(&mut self, batches: usize) {
        for _ in 0..batches {
            self.producer.add(BATCH_BYTES);
            let send = async |caller: &mut Caller| self.producer.send(caller).await;
            self.caller.insist("a write", send).await.unwrap();
        }
    }

    /// One try, at `broker`.
    pub async fn write_to(&mut self, broker: BrokerId) -> Outcome<()> {
        self.producer.add(BATCH_BYTES);
        self.producer.send_to(&mut self.caller, broker).await
    }

    pub async fn commit(&mut self) {
        let commit = async |caller: &mut Caller| self.committer.commit(caller).await;
        self.caller.insist("a commit", commit).await.unwrap();
    }

    pub async fn check_commit(&mut self) {
        let check = async |caller: &mut Caller| self.committer.check(caller).await;
        self.caller.insist("reading a commit", check).await.unwrap();
    }

    /// Checks that the leader serves all that was acknowledged.
    pub async fn audit(&mut self) {
        self.ledger.audit(&mut self.caller).await;
    }

    /// Kills a broker, and waits until the controller has given it up.
    pub async fn lose(&self, id: BrokerId) {
        self.broker(id).kill();
        let is_gone = || self.cluster.image().standing(id) == Standing::Gone;
        self.cluster.until("the broker is gone", is_gone).await;
    }

    pub async fn start(&self, id: BrokerId) {
        self.broker(id).start().await.unwrap();
    }

    pub async fn idle(&self, seconds: u64) {
        self.world.sleep(Duration::from_secs(seconds)).await;
    }

    /// Starts the brokers that are down, and checks that every replica ends up with every record.
    pub async fn finish(&mut self) {
        self.cluster.start_all().await;
        self.cluster.until_whole().await;
        self.write(1).await;
        self.audit().await;
        self.cluster.stop_all().await;
        segments::assert_equal(&self.cluster);
        let (cluster, id) = (&self.cluster, self.ledger.id);
        for broker in self.state().replicas {
            let log = segments::log(cluster, broker, id);
            self.ledger.audit_bytes(cluster.referee.highest_start(id), &log);
        }
    }
}

pub async fn new_producer(caller: &mut Caller, ledger: &Rc<Ledger>) -> Producer {
    let ask = async |caller: &mut Caller| caller.ask_any(Client::new_producer_id).await;
    Producer::new(ledger, caller.insist("a producer id", ask).await.unwrap())
}
