//! What a topic's deletion holds up, and how long it is remembered.

use std::time::Duration;

use super::fixture::{Fixture, new_producer, with_three};
use crate::client::{Client, TopicKey};
use crate::cluster::{Caller, Ledger};

async fn create(it: &mut Fixture, name: &str) -> TopicKey {
    let create = async |caller: &mut Caller| caller.create_topic(name, (1, 3), &[]).await;
    it.caller.insist("a creation", create).await.unwrap()
}

#[test]
fn brokers_report_a_deletion_without_a_restart_and_its_name_still_counts_as_reused() {
    with_three(&[], async |it| {
        let (cluster, old) = (it.cluster.clone(), it.ledger.topic.clone());
        it.caller.insist("a deletion", async |it| it.delete_topic(&old).await).await.unwrap();
        cluster.until("all have reported", || cluster.image().deleted_topics().count() == 0).await;
        *it = Fixture::new(&cluster, 3, &[]).await;
        assert!(cluster.image().topic_by_id(it.ledger.id.topic).unwrap().reuses_name);

        cluster.brokers.iter().for_each(|broker| broker.cut_power());
        cluster.start_all().await;
        assert!(cluster.brokers.iter().all(|it| it.disk.walk("/data/set-aside").is_empty()));
    });
}

#[test]
fn later_metadata_does_not_wait_for_a_deletions_renames() {
    with_three(&[], async |it| {
        let (cluster, doomed) = (it.cluster.clone(), create(it, "doomed").await);
        let ledger = Ledger::all(&cluster, &doomed).remove(0);
        let mut producer = new_producer(&mut it.caller, &ledger).await;
        producer.add(100);
        it.caller.insist("a write", async |it| producer.send(it).await).await.unwrap();
        it.idle(10).await;

        let controller = cluster.image().controller;
        let slow = it.broker(cluster.ids().into_iter().find(|&id| id != controller).unwrap());
        slow.disk.delay.set(Duration::from_secs(30));
        it.caller.ask(controller, async |client| client.delete_topic(&doomed).await).await.unwrap();
        let create = async |client: &mut Client| client.create_topic("next", 1, &[]).await;
        it.caller.ask(controller, create).await.unwrap();
        let knows = || slow.shards().unwrap()[0].image().topic("next").is_some();
        cluster.until("the slow broker knows of it", knows).await;
        assert!(!slow.disk.walk("/data/doomed-0").is_empty());
        slow.disk.delay.set(Duration::ZERO);
    });
}
