//! A cluster begins as one broker.

use corelog::ids::BrokerId;
use corelog::metadata::OFFSETS_TOPIC;

use super::fixture::{Fixture, TOPIC, new_producer, with_seeds};
use crate::cluster::{Caller, Cluster, Committer, Ledger};

const FOUNDER: BrokerId = BrokerId(1);

/// Starts the other brokers, and checks that they can do without the founder.
async fn grow_and_lose_the_founder(mut fixture: Fixture) {
    let cluster = fixture.cluster.clone();
    for (copies, id) in (2..).zip(&cluster.ids()[1..]) {
        fixture.start(*id).await;
        let has_grown = || {
            let image = cluster.image();
            let topics = [TOPIC, OFFSETS_TOPIC].map(|name| image.topic(name).unwrap());
            topics.iter().flat_map(|it| &it.partitions).all(|it| it.in_sync.len() == copies.min(3))
        };
        cluster.until("the topics have grown", has_grown).await;
        fixture.write(1).await;
    }
    assert_eq!((fixture.state().replicas.len(), fixture.state().min_in_sync), (3, 2));
    fixture.lose(FOUNDER).await;
    fixture.audit().await;
    fixture.check_commit().await;
    fixture.finish().await;
}

#[test]
fn topics_of_the_default_factor_grow_to_three_copies() {
    with_seeds(async |world| {
        let cluster = Cluster::new(&world, 4, &[]);
        cluster.broker(FOUNDER).start().await.unwrap();
        let mut fixture = Fixture::new(&cluster, -1, &[]).await;
        let create = async |it: &mut Caller| it.create_topic("single", (1, 1), &[]).await;
        fixture.caller.insist("a creation", create).await.unwrap();
        fixture.write(10).await;
        fixture.commit().await;
        grow_and_lose_the_founder(fixture).await;
        assert_eq!(cluster.image().topic("single").unwrap().partitions[0].replicas[..], [FOUNDER]);
    });
}

#[test]
fn a_single_node_becomes_a_cluster_with_its_topics_and_commits() {
    with_seeds(async |world| {
        let cluster = Cluster::new(&world, 3, &[]);
        let (founder, mut caller) = (cluster.broker(FOUNDER), Caller::new(&cluster));
        let membership = founder.config.borrow_mut().cluster.take();
        founder.start().await.unwrap();
        let create = async |it: &mut Caller| it.create_topic(TOPIC, (1, -1), &[]).await;
        let topic = caller.insist("a creation", create).await.unwrap();
        let ledger = Ledger::new(&cluster, &topic, 0);
        let (producer, committer) =
            (new_producer(&mut caller, &ledger).await, Committer::new("group", &topic));
        let mut fixture =
            Fixture { world, cluster: cluster.clone(), caller, ledger, producer, committer };
        fixture.write(10).await;
        fixture.commit().await;
        founder.stop().await.unwrap();

        founder.config.borrow_mut().cluster = membership;
        founder.start().await.unwrap();
        fixture.write(1).await;
        fixture.producer = new_producer(&mut fixture.caller, &fixture.ledger).await;
        grow_and_lose_the_founder(fixture).await;
    });
}
