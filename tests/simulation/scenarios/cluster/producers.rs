//! What a new leader knows of producers, and which it lets go on at any sequence.

use corelog::ids::ProducerId;
use corelog::record::{BatchBuilder, Codec, batches};
use kafka_protocol::ResponseError::OutOfOrderSequenceNumber;

use super::fixture::{Fixture, with_three};
use crate::client::{Client, Failure, Outcome};
use crate::cluster::{Caller, Ledger, segments};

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

#[test]
fn a_leader_that_has_copied_a_compacted_log_recognises_every_retry() {
    with_three(&[], async |it| {
        let settings = [
            ("cleanup.policy", "compact"),
            ("segment.ms", "500"),
            ("min.cleanable.dirty.ratio", "0"),
        ];
        let settings = settings.map(|(name, value)| (name, value.to_owned()));
        let create = async |it: &mut Caller| it.create_topic("keyed", (1, 3), &settings).await;
        let topic = it.caller.insist("a creation", create).await.unwrap();
        let (cluster, producer) = (it.cluster.clone(), ProducerId(new_id(it).await));
        let id = Ledger::all(&cluster, &topic)[0].id;
        let [preferred, other, _] = cluster.state(id).replicas[..] else {
            panic!("three replicas")
        };
        let send_five = async |caller: &mut Caller| {
            for sequence in 0..5 {
                let mut batch = BatchBuilder::new(Codec::None).with_producer(producer, 0, sequence);
                batch.push(0, Some(b"key"), Some(b"value"), &[]);
                let (batch, leader) = (batch.finish(), cluster.state(id).leader);
                let offset = caller.ask(leader, async |it| it.produce(&topic, 0, &batch).await);
                assert_eq!(offset.await?, i64::from(sequence));
            }
            Ok(())
        };

        it.lose(preferred).await;
        it.caller.insist("the writes", &send_five).await.unwrap();
        it.idle(10).await;
        cluster.start_all().await;
        cluster.until("it leads again", || cluster.state(id).leader == preferred).await;
        let log = segments::log(&cluster, other, id);
        assert_eq!(batches(&log).map(|it| it.header().record_count()).sum::<i32>(), 1);
        it.caller.insist("the retries", &send_five).await.unwrap();
    });
}
