//! The limits that depend on time.

use std::time::Duration;

use bytes::Bytes;
use corelog::ids::ProducerId;
use corelog::record::{BatchBuilder, Codec};
use kafka_protocol::ResponseError::{KafkaStorageError, RequestTimedOut};
use kafka_protocol::messages::ProduceRequest;

use super::fixture::{FIRST_TIMESTAMP, with_broker, with_segments_of};
use crate::client::{Failure, accepted, produce_request};

const VERSION: i16 = 13;

fn of_zeros(mut builder: BatchBuilder, bytes: usize) -> Bytes {
    builder.push(FIRST_TIMESTAMP, None, Some(&vec![0; bytes]), &[]);
    builder.finish()
}

#[test]
fn compressed_batches_are_postponed_once_their_request_has_had_five_seconds() {
    with_segments_of(1 << 30, async |it| {
        it.stop().await;
        it.broker.set_shards(1);
        it.start().await;
        let shard = it.broker.shards().unwrap()[0].clone();
        let [usual, dense, plain] = [(Codec::Lz4, 100), (Codec::Lz4, 2 << 20), (Codec::None, 100)]
            .map(|(codec, bytes)| of_zeros(BatchBuilder::new(codec), bytes));
        let batches = [&usual, &dense, &usual, &plain];
        let request = produce_request(batches.map(|batch| (&it.topic, 0, batch)));
        let late = Err(Failure::Refused(RequestTimedOut));
        let mut client = it.client().await;
        for (others_take_ms, expected) in
            [(5500, [Ok(0), late, late, Ok(1)]), (4500, [Ok(2), Ok(3), Ok(4), Ok(5)])]
        {
            let turn = shard.inflation_turn.lock().await;
            client.send(VERSION, &request).await;
            it.world.sleep(Duration::from_millis(others_take_ms)).await;
            drop(turn);
            let response = client.receive::<ProduceRequest>(VERSION).await.unwrap();
            let entries = response.responses.iter().flat_map(|topic| &topic.partition_responses);
            let outcomes = entries.map(|it| accepted(it.error_code).map(|()| it.base_offset));
            assert_eq!(outcomes.collect::<Vec<_>>(), expected);
        }
    });
}

#[test]
fn idle_producers_are_forgotten_early_only_when_the_shard_is_crowded() {
    with_broker(async |it| {
        it.stop().await;
        it.broker.limits.borrow_mut().store.producers = 3;
        it.start().await;
        // A repeat gets its first offset for as long as its producer is remembered.
        let write = async |producer, sequence| {
            let builder =
                BatchBuilder::new(Codec::None).with_producer(ProducerId(producer), 0, sequence);
            it.client().await.produce(&it.topic, 0, &of_zeros(builder, 1)).await
        };
        let minutes = async |count| it.world.sleep(Duration::from_mins(count)).await;
        let crowded = Err(Failure::Refused(KafkaStorageError));

        assert_eq!([write(0, 0).await, write(1, 0).await], [Ok(0), Ok(1)]);
        minutes(6).await;
        assert_eq!(write(1, 1).await, Ok(2));
        minutes(1).await;
        assert_eq!([write(0, 0).await, write(0, 1).await], [Ok(0), Ok(3)]);

        assert_eq!([write(2, 0).await, write(3, 0).await], [Ok(4), crowded]);
        minutes(3).await;
        assert_eq!(write(3, 0).await, crowded);
        minutes(2).await;
        // Producer 1 has now been idle for six minutes. The next checkpoint forgets it.
        assert_eq!([write(0, 2).await, write(2, 1).await], [Ok(5), Ok(6)]);
        assert_eq!(write(3, 0).await, crowded);
        minutes(1).await;
        assert_eq!([write(3, 0).await, write(4, 0).await], [Ok(7), crowded]);
        assert_eq!([write(0, 2).await, write(2, 1).await], [Ok(5), Ok(6)]);
    });
}
