//! ZooKeeper and the controller are out of reach.

use std::rc::Rc;
use std::time::Duration;

use corelog::ids::{BrokerId, ControllerEpoch};
use corelog::metadata::zookeeper::Registry;

use super::fixture::{Fixture, new_producer, with_three};
use crate::client::Client;
use crate::cluster::is_passing;

fn registry(fixture: &Fixture) -> Registry {
    let timeout = Duration::from_secs(6);
    Registry::new(fixture.cluster.zookeeper.client("test", fixture.world.new_process(), timeout))
}

async fn controller_epoch(fixture: &Fixture) -> ControllerEpoch {
    registry(fixture).reign().await.unwrap().epoch
}

#[test]
fn leaders_serve_and_give_out_producer_ids_while_zookeeper_is_down() {
    with_three(&[], async |fixture| {
        let cluster = Rc::clone(&fixture.cluster);
        fixture.commit().await;
        fixture.idle(2).await;
        let before = fixture.state();
        cluster.zookeeper.set_down(true);
        for id in cluster.ids() {
            fixture.idle(8).await;
            fixture.caller.ask(id, Client::new_producer_id).await.unwrap();
            fixture.producer = new_producer(&mut fixture.caller, &fixture.ledger).await;
            fixture.write_to(before.leader).await.unwrap();
            fixture.committer.commit(&mut fixture.caller).await.unwrap();
            fixture.check_commit().await;
            fixture.audit().await;
        }
        assert!(fixture.caller.create_topic("late", (1, 3), &[]).await.is_err_and(is_passing));

        cluster.zookeeper.set_down(false);
        let created = fixture
            .caller
            .insist("a creation", async |it| it.create_topic("late", (1, 3), &[]).await);
        created.await.unwrap();
        assert_eq!(fixture.state(), before);
    });
}

#[test]
fn expired_sessions_heal_and_move_no_leader() {
    with_three(&[], async |fixture| {
        let (cluster, before) = (Rc::clone(&fixture.cluster), fixture.state());
        cluster.brokers.iter().for_each(|broker| cluster.zookeeper.expire(&broker.host));
        assert_eq!(registry(fixture).members().await.unwrap(), []);
        fixture.idle(10).await;
        assert_eq!(registry(fixture).members().await.unwrap().len(), 3);
        assert_eq!(fixture.state(), before);
        fixture.lose(before.leader).await;
        fixture.write(1).await;
    });
}

#[test]
fn a_controller_that_loses_zookeeper_is_replaced() {
    with_three(&[], async |fixture| {
        let (cluster, old) = (Rc::clone(&fixture.cluster), fixture.cluster.image().controller);
        cluster.zookeeper.set_cut_off(&cluster.broker(old).host, true);
        cluster.until("there is another controller", || cluster.image().controller != old).await;
        fixture.write(1).await;
        cluster.zookeeper.set_cut_off(&cluster.broker(old).host, false);
    });
}

/// Isolates a broker that still reaches ZooKeeper. Once that has been dealt with, nothing changes.
async fn isolation_causes_no_churn(fixture: &mut Fixture, isolated: BrokerId, elections: i32) {
    let (cluster, before) = (Rc::clone(&fixture.cluster), controller_epoch(fixture).await);
    cluster.isolate(isolated);
    fixture.idle(10).await;
    fixture.write(1).await;
    assert!(cluster.ids().into_iter().all(|id| cluster.is_live(id) == (id != isolated)));
    let settled = cluster.image().version;
    for _ in 0..4 {
        fixture.idle(10).await;
        fixture.write(1).await;
    }
    assert_eq!(cluster.image().version, settled);
    assert_eq!(controller_epoch(fixture).await.0, before.0 + elections);
    cluster.heal();
}

#[test]
fn an_isolated_broker_causes_no_election() {
    with_three(&[], async |fixture| {
        let controller = fixture.cluster.image().controller;
        let isolated = fixture.roles().into_iter().find(|&id| id != controller).unwrap();
        isolation_causes_no_churn(fixture, isolated, 0).await;
    });
}

#[test]
fn an_isolated_controller_causes_one_election() {
    with_three(&[], async |fixture| {
        let controller = fixture.cluster.image().controller;
        isolation_causes_no_churn(fixture, controller, 1).await;
    });
}
