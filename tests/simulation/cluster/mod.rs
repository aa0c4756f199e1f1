//! Several brokers and their ZooKeeper on one network, under the eye of a [`referee`].

mod caller;
mod ledger;
mod referee;
pub mod segments;
mod traffic;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use corelog::config::BrokerConfig;
use corelog::ids::{BrokerId, LeaderEpoch, PartitionId};
use corelog::metadata::{ClusterImage, PartitionState, Standing};
use futures_util::future::join_all;

pub use caller::{Caller, is_passing};
pub use ledger::Ledger;
pub use referee::Referee;
pub use traffic::{Committer, Producer};

use crate::broker::{Broker, Stage};
use crate::machine::World;
use crate::machine::zookeeper::{ADDRESS, Ensemble};

/// The referee looks at every commit of the metadata, and else at the brokers once in so many steps.
const STEPS_A_LOOK: usize = 16;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Cluster {
    pub world: Rc<World>,
    pub zookeeper: Rc<Ensemble>,
    /// Their ids count from 1.
    pub brokers: Vec<Rc<Broker>>,
    pub referee: Referee,
}

impl Cluster {
    /// None of the brokers is running. `settings` are like `key=value`.
    pub fn new(world: &Rc<World>, brokers: usize, settings: &[&str]) -> Rc<Self> {
        let (zookeeper, address) = (Ensemble::new(world), format!("zookeeper.connect={ADDRESS}"));
        let broker = |id| {
            let own = [&format!("broker.id={id}"), &address, "offsets.topic.num.partitions=2"];
            let settings = Vec::from_iter(own.iter().chain(settings).map(|it| it.to_string()));
            let config = BrokerConfig::load(None, &settings).unwrap().0;
            Broker::on(&format!("broker-{id}"), world, &zookeeper, config)
        };
        let brokers: Vec<_> = (1..=brokers).map(broker).collect();
        let referee = Referee::new(world.clone(), brokers.clone(), zookeeper.clone());
        let cluster = Rc::new(Self { world: world.clone(), zookeeper, brokers, referee });
        let (watched, steps) = (cluster.clone(), Cell::new(0));
        world.watch(move || {
            steps.update(|steps| steps + 1);
            if watched.referee.follow_metadata() || steps.get() % STEPS_A_LOOK == 0 {
                watched.referee.inspect_replicas();
            }
        });
        cluster
    }

    pub fn ids(&self) -> Vec<BrokerId> {
        (1..=self.brokers.len() as i32).map(BrokerId).collect()
    }

    pub fn broker(&self, id: BrokerId) -> &Rc<Broker> {
        &self.brokers[id.0 as usize - 1]
    }

    /// What ZooKeeper holds at this moment.
    pub fn image(&self) -> Rc<ClusterImage> {
        self.referee.image()
    }

    pub fn state(&self, partition: PartitionId) -> PartitionState {
        self.image().partition(partition).expect("the partition exists").clone()
    }

    /// The epoch in which `broker` leads, if it does by ZooKeeper's word and knows the topic. One
    /// that has been deposed without hearing of it cannot help giving old answers.
    pub fn tenure(&self, broker: BrokerId, partition: PartitionId) -> Option<LeaderEpoch> {
        let knows = |image: Rc<ClusterImage>| image.partition(partition).is_some();
        let is_known = self.broker(broker).shards()?.iter().all(|shard| knows(shard.image()));
        let image = self.image();
        let state = image.partition(partition).filter(|it| it.leader == broker && is_known);
        state.map(|state| state.leader_epoch)
    }

    /// Starts those that are down, all at once.
    pub async fn start_all(&self) {
        let down = self.brokers.iter().filter(|broker| broker.stage() == Stage::Down);
        join_all(down.map(|broker| broker.start())).await.into_iter().for_each(Result::unwrap);
    }

    pub async fn stop_all(&self) {
        let up = self.brokers.iter().filter(|broker| broker.stage() != Stage::Down);
        join_all(up.map(|broker| broker.stop())).await.into_iter().for_each(Result::unwrap);
    }

    /// Cuts both ways between one broker and all others. Clients and ZooKeeper still reach it.
    pub fn isolate(&self, id: BrokerId) {
        for other in self.ids().into_iter().filter(|&other| other != id) {
            self.cut(id, other);
            self.cut(other, id);
        }
    }

    pub fn cut(&self, from: BrokerId, to: BrokerId) {
        self.world.note(format_args!("nothing gets from broker {from} to broker {to}"));
        self.world.network.cut(&self.broker(from).host, &self.broker(to).host);
    }

    pub fn heal(&self) {
        self.world.note("the network heals");
        self.world.network.heal();
    }

    /// Fails if `condition` does not come true.
    pub async fn until(&self, what: &str, condition: impl Fn() -> bool) {
        let wait = async {
            while !condition() {
                self.world.sleep(POLL_INTERVAL).await;
            }
        };
        self.world.expect(&format!("the wait until {what}"), wait).await;
    }

    /// Whether the controller counts the broker's present run as live.
    pub fn is_live(&self, id: BrokerId) -> bool {
        let run = self.broker(id).shards().map(|shards| shards[0].run());
        let image = self.image();
        image.broker(id).is_some_and(|it| Some(it.run()) == run && it.standing == Standing::Live)
    }

    /// Waits until every broker is live and up to date, and every replica is in sync.
    pub async fn until_whole(&self) {
        let is_whole = || {
            let image = self.image();
            let is_full = |it: &PartitionState| it.in_sync.len() == it.replicas.len();
            let is_current = |id| {
                let shards = self.broker(id).shards().filter(|_| self.is_live(id));
                shards.is_some_and(|all| all.iter().all(|it| it.image().version == image.version))
            };
            let mut partitions = image.topics().flat_map(|topic| &topic.partitions);
            partitions.all(|it| is_full(it) && it.leader != BrokerId::NOBODY)
                && self.ids().into_iter().all(is_current)
        };
        self.until("the cluster is whole", is_whole).await;
    }
}
