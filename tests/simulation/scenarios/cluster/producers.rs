//! Which producers a new leader lets go on at any sequence.

use corelog::ids::ProducerId;
use corelog::record::{BatchBuilder, Codec};
use kafka_protocol::ResponseError::OutOfOrderSequenceNumber;

use super::fixture::{Fixture, with_three};
use crate::client::{Client, Failure, Outcome};
use crate::cluster::Caller;

async fn new_id(it: &mut Fixture) -> i64 {
    let ask = async |caller: &mut Caller| caller.ask_any(Client::new_producer_id).await;
    it.caller.insist("a producer id", ask).await.unwrap()
}

async fn send(it: &mut Fixture, producer: i64, sequence: i32) -> Outcome<()> {
    let ledger = it.ledger.clone();
    let builder = BatchBuilder::new(Codec::None).with_producer(ProducerId(producer), 0, sequence);
    let (batch, _) = ledger.compose(builder, Some(producer as u64), 100);
    let send = async |caller: &mut Caller| {
        let leader = caller.leader(ledger.id).await?;
        caller.ask(leader, async |it| it.produce(&ledger.topic, 0, &batch).await).await
    };
    it.caller.insist("a write", send).await.map(drop)
}

#[test]
fn a_new_producers_second_batch_cannot_overtake_its_first_on_a_new_leader() {
    with_three(&[], async |it| {
        let producer = new_id(it).await;
        it.lose(it.roles()[0]).await;
        assert_eq!(send(it, producer, 9).await, Err(Failure::Refused(OutOfOrderSequenceNumber)));
        send(it, producer, 0).await.unwrap();
    });
}

#[test]
fn a_producer_whose_batches_an_unclean_election_has_lost_goes_on() {
    with_three(&[("unclean.leader.election.enable", "true")], async |it| {
        let ([leader, follower, heir], producer) = (it.roles(), new_id(it).await);
        it.cluster.referee.allows_loss.set(true);
        it.lose(heir).await;
        send(it, producer, 0).await.unwrap();
        [leader, follower].into_iter().for_each(|id| it.broker(id).kill());
        it.start(heir).await;
        it.cluster.until("it leads", || it.state().leader == heir).await;
        it.start(follower).await;
        send(it, producer, 9).await.unwrap();
    });
}
