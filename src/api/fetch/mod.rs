//! Fetch. Every shard that is concerned reads its share; if the sum is too little, the fetch sleeps
//! until they have committed enough, or its time is up.

mod encode;
mod session;

use std::time::Duration;

use futures_lite::FutureExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use smallvec::SmallVec;
use tokio::sync::oneshot;

pub use session::FetchSession;

use super::call::{Call, Hangup, Reply};
use super::topic_ref::route;
use crate::ids::ShardId;
use crate::runtime::Runtime;
use crate::shard::{ByShard, FetchLimits, FetchTarget, Fetched, answered};
use crate::transport::Frame;
use encode::Response;
use session::{Key, Wish};

const READ_COMMITTED: i8 = 1;
const LEAST_ALLOWANCE_BYTES: usize = 256 << 10;

pub async fn handle<R: Runtime>(call: Call<R>, request: FetchRequest) -> Result<Reply, Hangup> {
    Ok(Reply::later(async move { Ok(respond(&call, request).await) }))
}

async fn respond<R: Runtime>(call: &Call<R>, request: FetchRequest) -> Frame {
    let shard = call.shard();
    let response = Response {
        version: call.version,
        correlation_id: call.correlation_id,
        read_committed: request.isolation_level == READ_COMMITTED,
    };
    let kept = &call.client.state.fetch_session;
    let room_bytes = shard.sessions.available();
    let opened = FetchSession::open(kept, &request, call.version, room_bytes, &shard.runtime);
    call.client.charge_for_session();
    let mut session = match opened {
        Ok(session) => session,
        Err(error) => return response.encode(error.code(), 0, &[]),
    };
    let _in_use = shard.sessions.charge(if session.may_wait() { session.bytes() } else { 0 });
    let max_bytes = (request.max_bytes.max(0) as usize).min(shard.config.fetch_max_bytes);
    let min_bytes = (request.min_bytes.max(0) as usize).min(max_bytes.max(1));
    let max_wait = Duration::from_millis(request.max_wait_ms.max(0) as u64);
    drop(request);

    let may_wait = !max_wait.is_zero() && session.may_wait();
    let min_bytes = if may_wait { min_bytes } else { 0 };
    let mut limits = FetchLimits { max_bytes, min_bytes, is_session: session.is_kept() };
    let mut timeout = None;
    let results = loop {
        session.take_changes(limits.min_bytes);
        let results = read(call, &session, limits).await;
        session.note_watched(&results);
        let available_bytes = results.iter().map(|result| result.available_bytes).sum();
        if available_bytes >= limits.min_bytes || results.iter().any(|it| it.error.is_some()) {
            break results;
        }
        drop(results);
        let timeout = timeout.get_or_insert_with(|| shard.runtime.sleep(max_wait));
        let time_is_up = async {
            timeout.await;
            limits.min_bytes = 0;
        };
        call.parked(time_is_up.or(session.bell().rung(available_bytes))).await;
    };

    let frame = response.encode(0, session.id(), &session.to_report(&results));
    session.close(kept, &results);
    call.client.charge_for_session();
    frame
}

/// Returns one result for each partition that is due, within the limits.
async fn read<R: Runtime>(
    call: &Call<R>,
    session: &FetchSession,
    mut limits: FetchLimits,
) -> Vec<Fetched> {
    let shard = call.shard();
    call.client.room_for_reply().await;
    // Half of what is free, so that neither many fetches nor a few stalled ones use it all up.
    let allowance = (shard.replies.available() / 2).max(LEAST_ALLOWANCE_BYTES);
    let wished = session.due().map(|(_, _, wish)| wish.max_bytes).sum();
    limits.max_bytes = limits.max_bytes.min(wished).min(allowance);
    // The first batch comes whole, however little is asked for.
    let _reading = shard.replies.charge(limits.max_bytes.max(LEAST_ALLOWANCE_BYTES));
    let image = shard.image();
    let mut targets = ByShard::default();
    let sort = |(place, (topic, index), wish): (_, &Key, &Wish)| {
        let routed = topic.find(&image).and_then(|topic| route(shard, topic, *index));
        let (owner, partition) = routed.map_err(|refusal| refusal.error)?;
        let Wish { leader_epoch, offset, max_bytes, is_watched, .. } = *wish;
        let target = FetchTarget { partition, leader_epoch, offset, max_bytes, place, is_watched };
        targets.push(owner, target);
        Ok(owner)
    };
    let owners: Vec<Result<ShardId, ResponseError>> = session.due().map(sort).collect();
    if !owners.is_empty() {
        call.client.state.affinity.note(targets.only_shard());
    }

    let mut answers = SmallVec::<[_; 2]>::new();
    for (owner, targets) in targets.into_groups() {
        let ((reply, answer), bell) = (oneshot::channel(), session.bell().clone());
        shard.post(owner, move |shard| shard.fetch(targets, limits, bell, reply)).await;
        answers.push((owner, answer));
    }
    let mut shares = SmallVec::<[_; 2]>::new();
    for (owner, answer) in answers {
        shares.push((owner, answered(answer).await.into_iter()));
    }
    let mut next_of = |owner| {
        let share = shares.iter_mut().find(|share| share.0 == owner);
        share.and_then(|share| share.1.next()).expect("each target has a result")
    };
    let results = owners.into_iter().map(|it| it.map_or_else(Fetched::failed, &mut next_of));
    let mut results: Vec<_> = results.collect();

    // Only the first partition with data may exceed a limit, and only by its first batch.
    let mut total = 0;
    for (result, (_, _, wish)) in results.iter_mut().zip(session.due()) {
        let room = limits.max_bytes.saturating_sub(total);
        result.records.truncate(room.min(wish.max_bytes), total == 0);
        total += result.records.bytes();
    }
    results
}
