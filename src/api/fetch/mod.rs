//! Fetch. Every shard that is concerned reads its share; if the sum is too little, the fetch sleeps
//! until they have committed enough, or its time is up.

mod encode;
mod session;

use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use smallvec::SmallVec;
use tokio::sync::oneshot;

pub use session::FetchSession;

use super::call::{Call, Hangup, Reply};
use super::topic_ref::route;
use crate::runtime::Runtime;
use crate::shard::{Bell, ByShard, FetchLimits, FetchTarget, Fetched, answered};
use crate::transport::Frame;
use encode::Response;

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
    let session = match opened {
        Ok(session) => session,
        Err(error) => return response.encode(error.code(), 0, &[]),
    };
    let _in_use = shard.sessions.charge(if session.may_wait() { session.bytes() } else { 0 });
    let max_bytes = (request.max_bytes.max(0) as usize).min(shard.config.fetch_max_bytes);
    let min_bytes = (request.min_bytes.max(0) as usize).min(max_bytes.max(1));
    let max_wait = Duration::from_millis(request.max_wait_ms.max(0) as u64);
    drop(request);

    let limits = FetchLimits { min_bytes, max_bytes };
    let may_wait = min_bytes > 0 && !max_wait.is_zero() && session.may_wait();
    let bell = may_wait.then(|| Bell::new(min_bytes));
    let mut results = read(call, &session, limits, bell.as_ref()).await;
    if let Some(bell) = bell {
        let failed = results.iter().any(|result| result.error.is_some());
        let available_bytes = results.iter().map(|result| result.available_bytes).sum();
        if !failed && available_bytes < min_bytes {
            bell.add(available_bytes);
            drop(results);
            call.parked(bell.rung().or(shard.runtime.sleep(max_wait))).await;
            results = read(call, &session, limits, None).await;
        }
    }

    let frame = response.encode(0, session.id(), &session.to_report(&results));
    session.close(kept, &results);
    call.client.charge_for_session();
    frame
}

/// Returns one result for each partition of the session, in its order and within the limits.
async fn read<R: Runtime>(
    call: &Call<R>,
    session: &FetchSession,
    mut limits: FetchLimits,
    bell: Option<&Arc<Bell>>,
) -> Vec<Fetched> {
    let shard = call.shard();
    call.client.room_for_reply().await;
    // Half of what is free, so that neither many fetches nor a few stalled ones use it all up.
    let allowance = (shard.replies.available() / 2).max(LEAST_ALLOWANCE_BYTES);
    let wished = session.partitions().map(|(_, wish)| wish.max_bytes).sum();
    limits.max_bytes = limits.max_bytes.min(wished).min(allowance);
    // The first batch comes whole, however little is asked for.
    let _reading = shard.replies.charge(limits.max_bytes.max(LEAST_ALLOWANCE_BYTES));
    let image = shard.image();
    let mut results = vec![Fetched::failed(ResponseError::UnknownServerError); session.len()];
    let mut targets = ByShard::default();
    for (place, ((topic, index), wish)) in session.partitions().enumerate() {
        match topic.find(&image).and_then(|topic| route(shard, topic, *index)) {
            Ok((owner, partition)) => {
                let (leader_epoch, offset, max_bytes) =
                    (wish.leader_epoch, wish.offset, wish.max_bytes);
                targets
                    .push(owner, FetchTarget { partition, leader_epoch, offset, max_bytes, place });
            }
            Err(refusal) => results[place].error = Some(refusal.error),
        }
    }
    call.client.state.affinity.note(targets.only_shard());

    let mut answers = SmallVec::<[_; 2]>::new();
    for (owner, targets) in targets.into_groups() {
        let ((reply, answer), bell) = (oneshot::channel(), bell.cloned());
        shard.post(owner, move |shard| shard.fetch(targets, limits, bell, reply)).await;
        answers.push(answer);
    }
    for answer in answers {
        answered(answer).await.into_iter().for_each(|(place, result)| results[place] = result);
    }

    // Only the first partition with data may exceed a limit, and only by its first batch.
    let mut total = 0;
    for (result, (_, wish)) in results.iter_mut().zip(session.partitions()) {
        let room = limits.max_bytes.saturating_sub(total);
        result.records.truncate(room.min(wish.max_bytes), total == 0);
        total += result.records.bytes();
    }
    results
}
