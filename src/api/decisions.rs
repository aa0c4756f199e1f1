//! Requests whose entries the controller decides one by one, and commits together.

use std::hash::Hash;

use indexmap::IndexMap;
use kafka_protocol::ResponseError::InvalidRequest;

use super::call::Call;
use crate::controller::Controller;
use crate::refusal::Refusal;
use crate::runtime::Runtime;

/// Returns an outcome for each key, in the request's order. A key that comes twice is refused.
pub async fn decide_each<R: Runtime, Key: Hash + Eq, Wish: Send + 'static, T: Send + 'static>(
    call: &Call<R>,
    entries: impl IntoIterator<Item = (Key, Result<Wish, Refusal>)>,
    validate_only: bool,
    decide: fn(&mut Controller<'_>, Wish) -> Result<T, Refusal>,
) -> impl Iterator<Item = (Key, Result<T, Refusal>)> {
    let mut asked = IndexMap::new();
    for (key, wish) in entries {
        let twice = || Err(Refusal::new(InvalidRequest, "The request names this twice."));
        asked.entry(key).and_modify(|entry| *entry = twice()).or_insert(wish);
    }
    let (keys, wishes): (Vec<_>, Vec<_>) = asked.into_iter().unzip();
    let commit = call.shard().decide(move |controller| {
        let outcomes = wishes.into_iter().map(|wish| decide(controller, wish?)).collect();
        if validate_only {
            controller.discard();
        }
        outcomes
    });
    let spread = |failure: Refusal| keys.iter().map(|_| Err(failure.clone())).collect();
    let outcomes: Vec<_> = commit.await.unwrap_or_else(spread);
    keys.into_iter().zip(outcomes)
}
