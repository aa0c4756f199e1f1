//! Requests whose entries the controller decides one by one, and commits together.

use std::hash::Hash;

use indexmap::IndexMap;
use kafka_protocol::ResponseError::{InvalidRequest, KafkaStorageError, NotController};

use super::call::Call;
use crate::controller::{Command, Outcome};
use crate::refusal::Refusal;
use crate::runtime::Runtime;

/// Returns an outcome for each key, in the request's order. A key that comes twice is refused.
pub async fn decide_each<R: Runtime, Key: Hash + Eq>(
    call: &Call<R>,
    entries: impl IntoIterator<Item = (Key, Result<Command, Refusal>)>,
    validate_only: bool,
) -> impl Iterator<Item = (Key, Result<Outcome, Refusal>)> {
    let mut asked = IndexMap::new();
    for (key, wish) in entries {
        let twice = || Err(Refusal::new(InvalidRequest, "The request names this twice."));
        asked.entry(key).and_modify(|entry| *entry = twice()).or_insert(wish);
    }
    let commands: Vec<_> = asked.values().flatten().cloned().collect();
    let mut outcomes = match commands.is_empty() {
        true => Ok(Vec::new().into_iter()),
        false => call.shard().decide(commands, validate_only).await.map(Vec::into_iter),
    };
    asked.into_iter().map(move |(key, wish)| {
        let outcome = wish.and_then(|_| match &mut outcomes {
            Ok(outcomes) => outcomes.next().expect("each command has an outcome"),
            Err(failure) => Err(undecided(failure.clone())),
        });
        (key, outcome)
    })
}

/// What an admin client is told when no decision could be had. NOT_CONTROLLER has it try again,
/// which is of no use only where a single node's disk has failed.
pub fn undecided(failure: Refusal) -> Refusal {
    match failure.error {
        KafkaStorageError => failure,
        _ => Refusal { error: NotController, ..failure },
    }
}
