//! Producers: plain ones, which never retry, and idempotent ones, which do.

use std::collections::VecDeque;
use std::sync::LazyLock;

use bytes::Bytes;
use corelog::ids::ProducerId;
use corelog::record::{BatchBuilder, Codec};
use kafka_protocol::messages::ProduceRequest;

use super::{Stage, Target, excused};
use crate::client::{Client, accepted, produce_request};
use crate::model::Writer;

const FIRST_VERSION_WITH_ZSTD: usize = 7;
const VERSION_WITH_IDS: i16 = 13;
/// How many batches of a partition an idempotent producer may retry.
const WINDOW: usize = 5;

/// One request's batches.
type Parcel = Vec<(Target, Bytes)>;

/// Pipelines some requests on a new connection.
pub async fn plain_round(stage: &Stage) {
    let world = &stage.world;
    let mut client = stage.broker.connect().await;
    let (targets, writer) = (stage.some_targets(6), Writer(world.random()));
    let version = draw_version(stage);
    let mut awaited = Vec::new();
    let mut silent = false;
    for last in (0..world.scale(1..=16)).rev().map(|left| left == 0) {
        let chosen = targets.iter().filter(|_| !world.one_in(4));
        let parcel: Parcel =
            chosen.map(|it| (it.clone(), new_batch(stage, it, writer, None))).collect();
        // The last reply shows that no request is still on its way.
        let acks = if !last && world.one_in(10) { 0 } else { world.pick(&[-1, 1]) };
        client.send(version, &request(&parcel).with_acks(acks)).await;
        if acks == 0 {
            client.expect_no_reply();
            silent = true;
        } else {
            awaited.push(parcel);
        }
        if world.one_in(3) {
            world.pause(stage.think_time / 100).await;
        }
    }
    for parcel in awaited {
        let troubles = client.troubles.clone();
        let reply = client.receive::<ProduceRequest>(version).await;
        // Closing the connection is how the broker refuses a request that gets no reply.
        let may_refuse = troubles.stopping.get()
            || troubles.writes_fail.get()
            || targets.iter().any(|target| target.topic.doomed.get());
        if reply.is_err() && silent && may_refuse {
            return;
        }
        let Some(response) = excused(reply, &client, None) else { return };
        take_acknowledgements(stage, &client, &parcel, &response);
    }
}

#[derive(Default)]
pub struct Idempotent {
    id: Option<i64>,
    streams: Vec<Stream>,
}

/// What one producer sends to one partition.
struct Stream {
    target: Target,
    next_sequence: i32,
    /// The last batches, of which the first `acknowledged` need no retry.
    window: VecDeque<Bytes>,
    acknowledged: usize,
}

impl Idempotent {
    /// Retries what is unacknowledged, repeats some of what is not, and adds new batches.
    pub async fn round(&mut self, stage: &Stage) {
        let world = &stage.world;
        let mut client = stage.broker.connect().await;
        let Some(id) = self.id else {
            self.id = excused(client.new_producer_id().await, &client, None);
            return self.id.into_iter().for_each(|id| stage.model.producer_id_given(id));
        };
        self.streams.retain(|stream| !stream.target.topic.doomed.get());
        let target = stage.some_targets(1).pop().filter(|target| !target.topic.doomed.get());
        let Some(target) = target else { return };
        let place = self.streams.iter().position(|stream| stream.target.is(&target));
        let place = place.unwrap_or_else(|| {
            let window = VecDeque::new();
            self.streams.push(Stream { target, next_sequence: 0, window, acknowledged: 0 });
            self.streams.len() - 1
        });
        let stream = &mut self.streams[place];
        (0..world.between(0..=WINDOW)).for_each(|_| stream.add_batch(stage, id));

        // Requests of an abandoned connection race with their retries. They name the topic by its
        // id, because nothing tells when they are done.
        let abandon = world.one_in(5);
        let version = if abandon { VERSION_WITH_IDS } else { draw_version(stage) };
        let places = world.between(0..=stream.acknowledged)..stream.window.len();
        let parcel = |place: usize| vec![(stream.target.clone(), stream.window[place].clone())];
        for place in places.clone() {
            client.send(version, &request(&parcel(place))).await;
        }
        if abandon {
            return world.pause(stage.think_time / 100).await;
        }
        for place in places {
            let reply = client.receive::<ProduceRequest>(version).await;
            let Some(response) = excused(reply, &client, None) else { return };
            if take_acknowledgements(stage, &client, &parcel(place), &response) {
                stream.acknowledged = stream.acknowledged.max(place + 1);
            }
        }
    }
}

impl Stream {
    fn add_batch(&mut self, stage: &Stage, id: i64) {
        if self.window.len() == WINDOW && self.acknowledged > 0 {
            self.window.pop_front();
            self.acknowledged -= 1;
        }
        if self.window.len() < WINDOW {
            let producer = Some((id, &mut self.next_sequence));
            self.window.push_back(new_batch(stage, &self.target, Writer(id as u64), producer));
        }
    }
}

fn draw_version(stage: &Stage) -> i16 {
    stage.world.between(FIRST_VERSION_WITH_ZSTD..=VERSION_WITH_IDS as usize) as i16
}

fn request(parcel: &Parcel) -> ProduceRequest {
    produce_request(parcel.iter().map(|(target, batch)| (&target.topic.key, target.index, batch)))
}

/// Returns whether every batch was stored.
fn take_acknowledgements(
    stage: &Stage,
    client: &Client,
    parcel: &Parcel,
    response: &kafka_protocol::messages::ProduceResponse,
) -> bool {
    assert_eq!(response.responses.len(), parcel.len());
    let mut all_stored = true;
    for ((target, batch), topic) in parcel.iter().zip(&response.responses) {
        let result = &topic.partition_responses[0];
        match excused(accepted(result.error_code), client, Some(&target.topic)) {
            Some(()) => {
                target.model().borrow_mut().stored(batch, result.base_offset, stage.world.now());
            }
            None => all_stored = false,
        }
    }
    all_stored
}

/// `producer` is an id and its next sequence, which this advances.
fn new_batch(
    stage: &Stage,
    target: &Target,
    writer: Writer,
    producer: Option<(i64, &mut i32)>,
) -> Bytes {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; 1 << 20];
        fastrand::Rng::with_seed(0).fill(&mut noise);
        noise
    });
    let world = &stage.world;
    let (records, bytes) = (world.scale(1..=8), world.scale(1..=stage.largest_batch_bytes));
    let codec =
        if bytes < 1000 && world.one_in(20) { world.pick(&Codec::ALL) } else { Codec::None };
    let mut builder = BatchBuilder::new(codec);
    if let Some((id, sequence)) = producer {
        builder = builder.with_producer(ProducerId(id), 0, *sequence);
        *sequence += records as i32;
    }
    for _ in 0..records {
        let timestamp = world.wall_clock_ms() - world.scale(1..=100_000) as i64;
        let value = &NOISE[world.between(0..=NOISE.len() - bytes)..][..bytes / records];
        builder.push(timestamp, Some(&world.random().to_le_bytes()), Some(value), &[]);
    }
    let batch = builder.finish();
    target.model().borrow_mut().sending(&batch, writer);
    batch
}
