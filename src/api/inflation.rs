//! Bounds the time for which one request's compressed batches keep a shard from other clients.
//!
//! A batch is decompressed in one go. One that grows by no more than is usual costs time in
//! proportion to what was sent. The others take turns, and together get half of the core at most.

use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError::{MessageTooLarge, RequestTimedOut};

use crate::record::{Rejection, Rules, validate_within};
use crate::runtime::Runtime;
use crate::shard::Shard;

/// Usually a batch decompresses to no more than this, plus [`USUAL_RATIO`] times its size.
const USUAL_BYTES: usize = 1 << 20;
const USUAL_RATIO: usize = 32;
const TIME_FOR_A_REQUEST: Duration = Duration::from_secs(5);

/// Validates the compressed batches of one request.
pub struct Inflation<'a, R: Runtime> {
    shard: &'a Shard<R>,
    request_bytes: usize,
    deadline: Option<Instant>,
    has_met_bomb: bool,
}

impl<'a, R: Runtime> Inflation<'a, R> {
    pub fn new(shard: &'a Shard<R>, request_bytes: usize) -> Self {
        Self { shard, request_bytes, deadline: None, has_met_bomb: false }
    }

    pub async fn validate(
        &mut self,
        records: Bytes,
        rules: &Rules,
        now_ms: i64,
    ) -> Result<Bytes, Rejection> {
        self.check_time()?;
        let limit = self.shard.limits.decompressed_bytes;
        let usual = limit.min(USUAL_BYTES + USUAL_RATIO * records.len());
        let is_sendable = records.len() <= rules.max_batch_bytes;
        let is_bomb = |outcome: &Result<_, Rejection>| {
            is_sendable && outcome.as_ref().is_err_and(|it| it.error == MessageTooLarge)
        };
        let mut outcome = validate_within(records.clone(), rules, now_ms, usual);
        if is_bomb(&outcome) && usual < limit {
            outcome = self.in_turn(|| validate_within(records, rules, now_ms, limit)).await;
        }
        self.has_met_bomb = is_bomb(&outcome);
        outcome
    }

    async fn in_turn(
        &mut self,
        validate: impl FnOnce() -> Result<Bytes, Rejection>,
    ) -> Result<Bytes, Rejection> {
        let Shard { runtime, inflating, inflation_turn, .. } = self.shard;
        // Those who wait here hold memory for requests, and must leave some to others.
        if self.request_bytes.min(inflating.limit()) > inflating.available() {
            return Err(postponed("too many highly compressed batches are waiting"));
        }
        let _waiting = inflating.charge(self.request_bytes);
        let _turn = inflation_turn.lock().await;
        self.check_time()?;
        let began = runtime.now();
        let outcome = validate();
        runtime.sleep(runtime.now() - began).await;
        outcome
    }

    fn check_time(&mut self) -> Result<(), Rejection> {
        let now = self.shard.runtime.now();
        if self.has_met_bomb {
            Err(postponed("an earlier batch of the request was too large"))
        } else if now > *self.deadline.get_or_insert(now + TIME_FOR_A_REQUEST) {
            Err(postponed("the request's batches take too long to decompress"))
        } else {
            Ok(())
        }
    }
}

/// Every client retries after this error.
fn postponed(reason: &str) -> Rejection {
    let message = format!("{reason}; this batch was not stored, and can be sent again");
    Rejection { error: RequestTimedOut, message, record: None }
}
