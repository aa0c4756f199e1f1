//! Consumers: one that follows some partitions, and one that searches them by time.

use std::time::{Duration, Instant};

use corelog::record::batches;
use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::{Stage, Target, excused};
use crate::client::{Client, EARLIEST, LARGEST_TIMESTAMP, LATEST, accepted, fetch_topic};

const FIRST_VERSION_WITH_SESSIONS: i16 = 7;
/// A waiting fetch has missed its wake-up if it answers this long after records came.
const WAKE_UP: Duration = Duration::from_secs(5);

/// A consumer's place in one partition.
struct Cursor {
    target: Target,
    offset: i64,
    max_bytes: usize,
    /// The session does not know the offset yet.
    moved: bool,
    /// What a session does not repeat.
    high_watermark: Option<i64>,
    /// What was committed when the last fetch was sent.
    promised: i64,
}

/// Fetches from some partitions several times, with a session or without.
pub async fn follow(stage: &Stage) {
    let world = &stage.world;
    let mut client = stage.broker.connect().await;
    let version = world.between(4..=18) as i16;
    let has_session = version >= FIRST_VERSION_WITH_SESSIONS && world.one_in(2);
    let cursor = |target: Target| {
        let end = target.model().borrow().committed();
        let offset = if world.one_in(2) { end } else { world.between(0..=end as usize) as i64 };
        let max_bytes = world.scale(32..=2 << 20);
        Cursor { target, offset, max_bytes, moved: true, high_watermark: None, promised: 0 }
    };
    let mut cursors: Vec<_> = stage.some_targets(6).into_iter().map(cursor).collect();
    let mut session_id = 0;
    for epoch in 0..world.scale(1..=12) as i32 {
        let mut request = FetchRequest::default()
            .with_max_bytes(world.scale(32..=4 << 20) as i32)
            .with_min_bytes(world.pick(&[0, 1, 1, 1, 3000]))
            .with_max_wait_ms(world.pick(&[0, 5, 100, 500, 10_000]));
        if has_session {
            (request.session_id, request.session_epoch) = (session_id, epoch);
            if epoch > 0 && cursors.len() > 1 && world.one_in(8) {
                request.forgotten_topics_data.push(forgotten(&cursors.remove(0).target));
            }
        }
        for cursor in &mut cursors {
            let Target { topic, index } = &cursor.target;
            cursor.promised = cursor.target.model().borrow().committed();
            if std::mem::take(&mut cursor.moved) || !has_session {
                cursor.high_watermark.take_if(|_| !has_session);
                request.topics.push(fetch_topic(
                    &topic.key,
                    *index,
                    cursor.offset,
                    cursor.max_bytes,
                ));
            }
        }
        let sent = world.now();
        let Some(response) = excused(client.call(version, &request).await, &client, None) else {
            return;
        };
        assert_eq!((response.error_code, response.session_id != 0), (0, has_session));
        session_id = response.session_id;
        if check_fetch(stage, &client, &mut cursors, &request, &response, sent).is_none() {
            return;
        }
        world.pause(stage.think_time / 10).await;
    }
}

fn forgotten(Target { topic, index }: &Target) -> ForgottenTopic {
    let named = ForgottenTopic::default().with_topic(topic.key.name.clone());
    named.with_topic_id(topic.key.id).with_partitions(vec![*index as i32])
}

/// Advances the cursors. `None` if a partition had an error.
fn check_fetch(
    stage: &Stage,
    client: &Client,
    cursors: &mut [Cursor],
    request: &FetchRequest,
    response: &FetchResponse,
    sent: Instant,
) -> Option<()> {
    let now = stage.world.now();
    let had_records = cursors.iter().any(|cursor| cursor.offset < cursor.promised);
    let arrivals =
        cursors.iter().filter_map(|it| it.target.model().borrow().known_since(it.offset));
    let first_arrival = arrivals.min();
    let mut total_bytes = 0;
    for topic in &response.responses {
        for result in &topic.partitions {
            let cursor = cursors.iter_mut().find(|Cursor { target, .. }| {
                let key = &target.topic.key;
                (key.name == topic.topic || key.id == topic.topic_id)
                    && target.index as i32 == result.partition_index
            });
            let cursor = cursor.expect("a reply has only partitions that were asked for");
            excused(accepted(result.error_code), client, Some(&cursor.target.topic))?;
            let records = result.records.as_deref().unwrap();
            let room = (request.max_bytes as usize).saturating_sub(total_bytes);
            let is_first_batch = total_bytes == 0 && batches(records).count() == 1;
            assert!(
                records.len() <= room.min(cursor.max_bytes) || is_first_batch,
                "too many bytes"
            );
            total_bytes += records.len();
            cursor.offset = cursor.target.model().borrow_mut().read(cursor.offset, records, now);
            assert!(cursor.offset <= result.high_watermark, "records above the high watermark");
            cursor.moved = !records.is_empty();
            cursor.high_watermark = Some(result.high_watermark);
        }
    }
    for cursor in cursors.iter() {
        let end = cursor.high_watermark.expect("a reply leaves out only what it has told before");
        cursor.target.model().borrow_mut().ends_at(end, cursor.promised);
    }
    assert!(total_bytes > 0 || !had_records, "a fetch returns something if there is something");
    if request.min_bytes == 1 && !cursors.is_empty() && !client.troubles.writes_fail.get() {
        let waited_out = now - sent >= Duration::from_millis(request.max_wait_ms as u64);
        assert!(total_bytes > 0 || waited_out, "an empty fetch has returned early");
        assert!(first_arrival.is_none_or(|at| now - at.max(sent) < WAKE_UP), "a fetch overslept");
    }
    Some(())
}

/// Asks one partition for its ends, and for some timestamps.
pub async fn search(stage: &Stage) {
    let mut client = stage.broker.connect().await;
    if let Some(target) = stage.some_targets(1).pop() {
        check_offsets(stage, &mut client, &target).await;
    }
}

pub async fn check_offsets(stage: &Stage, client: &mut Client, target: &Target) -> Option<()> {
    let (Target { topic, index }, world) = (target, &stage.world);
    let past = || world.wall_clock_ms() - world.scale(1..=100_000) as i64;
    let mut answers = Vec::new();
    for time in [LARGEST_TIMESTAMP, past(), past(), world.pick(&[EARLIEST, LATEST])] {
        let promised = target.model().borrow().committed();
        let answer = excused(client.find(&topic.key, *index, time).await, client, Some(topic))?;
        match time {
            EARLIEST => assert_eq!(answer.0, 0),
            LATEST => target.model().borrow_mut().ends_at(answer.0, promised),
            _ => answers.push((time, answer, promised)),
        }
    }
    let known_end = target.model().borrow().known_end();
    read_to_end(stage, client, target, known_end).await?;
    for (time, answer, promised) in answers {
        target.model().borrow().found(time, answer, promised);
    }
    Some(())
}

/// Reads from `offset` up to the end that the first reply gives.
pub async fn read_to_end(
    stage: &Stage,
    client: &mut Client,
    target: &Target,
    mut offset: i64,
) -> Option<()> {
    let Target { topic, index } = target;
    let mut goal = None;
    while goal.is_none_or(|goal| offset < goal) {
        let promised = target.model().borrow().committed();
        let max_bytes = stage.world.scale(16 << 10..=4 << 20);
        let reply = client.fetch(&topic.key, *index, offset, max_bytes).await;
        let result = excused(reply, client, Some(topic))?;
        let mut model = target.model().borrow_mut();
        model.ends_at(result.high_watermark, promised);
        let next = model.read(offset, &result.records.unwrap(), stage.world.now());
        assert!(next > offset || next == result.high_watermark, "{}: no progress", model.name);
        offset = next;
        goal.get_or_insert(result.high_watermark);
    }
    Some(())
}
