//! The controller meets what no fault of the simulated machines brings about by itself.

use std::rc::Rc;
use std::time::Duration;

use corelog::config::BrokerConfig;
use corelog::ids::{BrokerId, MetadataVersion};
use corelog::metadata::zookeeper::{Registry, Write};
use corelog::peer::{self, Channel, Credentials, Message, Purpose};

use super::fixture::{Fixture, with_seeds, with_three};
use crate::broker::{Broker, PORT};
use crate::machine::zookeeper::{ADDRESS, Ensemble};
use crate::machine::{Machine, World};

const HEAD: &str = "/apps/kafka/corelog/head";

fn registry(world: &Rc<World>, zookeeper: &Rc<Ensemble>) -> Registry {
    Registry::new(zookeeper.client("test", world.new_process(), Duration::from_secs(6)))
}

/// Without a referee, which could not read the metadata either.
#[test]
fn a_claimant_that_cannot_read_the_metadata_waits_in_its_epoch() {
    with_seeds(async |world| {
        let zookeeper = Ensemble::new(&world);
        let [first, second] = [1, 2].map(|id| {
            let settings = [format!("broker.id={id}"), format!("zookeeper.connect={ADDRESS}")];
            let config = BrokerConfig::load(None, &settings).unwrap().0;
            Broker::on(&format!("broker-{id}"), &world, &zookeeper, config)
        });
        first.start().await.unwrap();
        second.start().await.unwrap();
        world.sleep(Duration::from_secs(2)).await;
        let registry = registry(&world, &zookeeper);
        let before = registry.reign().await.unwrap().epoch;
        let set_head = |data| {
            let write = Write::Set { path: HEAD.into(), data, version: None };
            zookeeper.replace(zookeeper.znodes().after(0, &[write]).unwrap());
        };

        let head = zookeeper.znodes().get(HEAD, None).unwrap().data;
        first.kill();
        set_head(b"damaged".into());
        world.sleep(Duration::from_secs(5)).await;
        assert_eq!(registry.reign().await.unwrap().epoch.0, before.0 + 1);

        set_head(head);
        first.start().await.unwrap();
        assert_eq!(first.shards().unwrap()[0].image().controller, BrokerId(2));
    });
}

#[test]
fn a_controller_gives_a_restored_zookeeper_what_it_has_lost() {
    with_seeds(async |world| {
        let zookeeper = Ensemble::new(&world);
        let config = BrokerConfig::load(None, &[format!("zookeeper.connect={ADDRESS}")]).unwrap().0;
        let broker = Broker::on("broker", &world, &zookeeper, config);
        broker.start().await.unwrap();
        let backup = zookeeper.znodes();
        let lost = broker.connect().await.create_topic("lost", 1, &[]).await.unwrap();
        zookeeper.replace(backup);
        world.sleep(Duration::from_secs(5)).await;
        let later = broker.connect().await.create_topic("made-later", 1, &[]).await.unwrap();
        broker.stop().await.unwrap();
        broker.start().await.unwrap();
        assert_eq!(broker.connect().await.topics().await.unwrap(), [lost, later]);
    });
}

/// Opens a second session in the name of a broker, as if that lacked the last `missed` commits.
async fn subscribe_again(fixture: &Fixture, missed: u64) -> Channel<Machine> {
    let (cluster, controller) = (&fixture.cluster, fixture.cluster.image().controller);
    let other = cluster.ids().into_iter().find(|&id| id != controller).unwrap();
    let shard = cluster.broker(other).shards().unwrap()[0].clone();
    let registry = registry(&fixture.world, &cluster.zookeeper);
    let charter = registry.charter().await.unwrap().unwrap();

    let me = Credentials { cluster: charter.id, secret: charter.secret, run: shard.run() };
    let host = &cluster.broker(controller).host;
    let dial = peer::dial(&shard.runtime, &me, controller, host, PORT, Purpose::Control);
    let channel = dial.await.unwrap();
    let version = MetadataVersion(cluster.image().version.0 - missed);
    channel.send(Message::Subscribe { version });
    channel.flush().await.unwrap();
    channel
}

#[test]
fn a_late_subscription_on_an_abandoned_connection_does_not_strand_its_broker() {
    with_three(&[], async |fixture| {
        let channel = subscribe_again(fixture, 0).await;
        fixture.idle(1).await;
        drop(channel);
        fixture.idle(2).await;
        fixture.cluster.until_whole().await;
    });
}

#[test]
fn a_broker_that_has_missed_few_commits_gets_no_snapshot() {
    with_three(&[], async |fixture| {
        let channel = subscribe_again(fixture, 2).await;
        loop {
            if let Message::Metadata { is_snapshot, .. } = channel.receive().await.unwrap() {
                return assert!(!is_snapshot);
            }
        }
    });
}
