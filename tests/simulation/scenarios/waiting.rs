//! Requests that wait: for records, or for memory.

use std::time::Duration;

use futures_lite::FutureExt;
use futures_util::future::join_all;
use kafka_protocol::ResponseError::UnknownTopicOrPartition;
use kafka_protocol::messages::FetchRequest;

use super::fixture::{Fixture, LARGE_BYTES, SMALL_BYTES, with_broker, with_segments_of};
use crate::client::fetch_topic;

const VERSION: i16 = 12;
const LONG_WAIT: Duration = Duration::from_secs(100);

/// Asks both partitions for what follows their ends.
fn long_poll(it: &Fixture, min_bytes: usize, max_wait: Duration) -> FetchRequest {
    let topics = [0, 1].map(|index| fetch_topic(&it.topic, index, it.end(index), 1 << 20));
    let request = FetchRequest::default().with_topics(topics.into());
    request.with_min_bytes(min_bytes as i32).with_max_wait_ms(max_wait.as_millis() as i32)
}

#[test]
fn a_fetch_wakes_when_its_shards_together_have_enough() {
    with_broker(async |it| {
        let (mut client, sent) = (it.client().await, it.world.now());
        client.send(VERSION, &long_poll(it, 2 * SMALL_BYTES, LONG_WAIT)).await;
        for index in [0, 1] {
            it.world.sleep(LONG_WAIT / 10).await;
            it.append(index, SMALL_BYTES).await.unwrap();
        }
        let response = client.receive::<FetchRequest>(VERSION).await.unwrap();
        assert!(it.world.now() - sent < LONG_WAIT);
        for (result, log) in response.responses[0].partitions.iter().zip(&it.logs) {
            assert_eq!(result.records.as_ref().unwrap(), log);
        }
    });
}

#[test]
fn a_fetch_wakes_when_its_topic_is_deleted() {
    with_broker(async |it| {
        let (mut client, sent) = (it.client().await, it.world.now());
        client.send(VERSION, &long_poll(it, 1, LONG_WAIT)).await;
        it.world.sleep(LONG_WAIT / 10).await;
        it.client().await.delete_topic(&it.topic).await.unwrap();
        let response = client.receive::<FetchRequest>(VERSION).await.unwrap();
        assert!(it.world.now() - sent < LONG_WAIT);
        let mut results = response.responses[0].partitions.iter();
        assert!(results.any(|result| result.error_code == UnknownTopicOrPartition.code()));
    });
}

#[test]
fn waiting_fetches_do_not_starve_a_request_that_exceeds_the_budget() {
    with_segments_of(1 << 30, async |it| {
        it.stop().await;
        it.broker.set_shards(1);
        it.broker.limits.borrow_mut().request_bytes = LARGE_BYTES / 2;
        it.start().await;
        let (world, broker) = (it.world.clone(), it.broker.clone());
        let request = long_poll(it, 1, Duration::from_millis(500));
        let consumers = (0..3).map(async |number| {
            world.sleep(Duration::from_millis(100) * number).await;
            let mut client = broker.connect().await;
            while client.call(VERSION, &request).await.is_ok() {}
        });
        let producer = async {
            it.world.sleep(Duration::from_secs(1)).await;
            it.append(0, LARGE_BYTES).await.is_ok()
        };
        assert!(producer.or(async { join_all(consumers).await.is_empty() }).await);
    });
}

/// Leaves one shard, with room for about sixty fetches in flight, and eight on one connection.
async fn shrink(it: &Fixture) {
    it.stop().await;
    it.broker.set_shards(1);
    it.broker.limits.borrow_mut().request_bytes = 256 << 10;
    it.start().await;
}

#[test]
fn deep_pipelines_do_not_starve_a_large_request() {
    with_segments_of(1 << 30, async |it| {
        shrink(it).await;
        let (world, broker) = (it.world.clone(), it.broker.clone());
        let request = long_poll(it, 1, Duration::from_millis(100));
        let pipelines = (0..8).map(async |number| {
            world.sleep(Duration::from_millis(10) * number).await;
            let mut client = broker.connect().await;
            for sent in 0.. {
                client.send(VERSION, &request).await;
                if sent >= 20 {
                    client.receive::<FetchRequest>(VERSION).await.unwrap();
                }
            }
        });
        let producer = async {
            it.world.sleep(Duration::from_secs(1)).await;
            it.append(0, LARGE_BYTES).await.is_ok()
        };
        assert!(producer.or(async { join_all(pipelines).await.is_empty() }).await);
    });
}

#[test]
fn the_last_memory_for_replies_is_for_clients_that_keep_up() {
    with_broker(async |it| {
        shrink(it).await;
        let replies = it.broker.shards().unwrap()[0].replies.clone();
        let taken = replies.charge(replies.limit() / 5 * 4);
        let (mut hasty, request) = (it.client().await, long_poll(it, 1, Duration::from_secs(1)));
        for _ in 0..20 {
            hasty.send(VERSION, &request).await;
        }
        let reply = hasty.receive::<FetchRequest>(VERSION);
        assert!(it.world.within(Duration::from_secs(10), reply).await.is_none());
        it.assert_works(0).await;
        drop(taken);
        for _ in 0..20 {
            hasty.receive::<FetchRequest>(VERSION).await.unwrap();
        }
    });
}
