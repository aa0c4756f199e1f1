//! What DeleteRecords has answered for stays deleted, whoever leads next.

use std::time::Duration;

use corelog::ids::BrokerId;
use kafka_protocol::ResponseError::RequestTimedOut;

use super::fixture::{Fixture, with_three};
use crate::client::Failure;
use crate::cluster::Caller;

/// Returns the new start.
async fn delete_some(fixture: &mut Fixture) -> i64 {
    let start = fixture.ledger.end() - 1;
    fixture.ledger.delete_records(&mut fixture.caller, start).await.unwrap();
    start
}

/// Cuts the power of all, and returns the start that `heir` tells once it leads.
async fn start_after_a_power_cut(fixture: &mut Fixture, heir: BrokerId) -> i64 {
    let others = fixture.roles().into_iter().filter(|&id| id != heir);
    fixture.cluster.brokers.iter().for_each(|broker| broker.cut_power());
    for id in others {
        fixture.broker(id).wipe();
        fixture.start(id).await;
    }
    fixture.start(heir).await;
    let ledger = fixture.ledger.clone();
    fixture.caller.insist("a lookup", async |it| ledger.check_ends(it).await).await.unwrap()
}

#[test]
fn deleted_records_stay_deleted_on_a_follower_that_was_in_sync() {
    with_three(&[], async |fixture| {
        let ([_, follower, _], start) = (fixture.roles(), delete_some(fixture).await);
        assert_eq!(start_after_a_power_cut(fixture, follower).await, start);
    });
}

#[test]
fn deleted_records_stay_deleted_on_a_follower_that_joins_under_a_later_leader() {
    with_three(&[], async |fixture| {
        let [leader, _, away] = fixture.roles();
        fixture.lose(away).await;
        let start = delete_some(fixture).await;
        fixture.lose(leader).await;
        fixture.start(away).await;
        fixture.cluster.until("it has joined", || fixture.state().in_sync.contains(&away)).await;
        assert_eq!(start_after_a_power_cut(fixture, away).await, start);
    });
}

#[test]
fn a_deletion_is_not_confirmed_while_an_eligible_replica_is_away() {
    with_three(&[], async |fixture| {
        let [_, first, second] = fixture.roles();
        fixture.lose(first).await;
        fixture.lose(second).await;
        fixture.idle(1).await;
        fixture.caller.patience = Duration::from_secs(60);
        let ledger = fixture.ledger.clone();
        let delete = async |it: &mut Caller| match ledger.delete_records(it, 1).await {
            Err(Failure::Refused(RequestTimedOut)) => Ok(false),
            outcome => outcome.map(|()| true),
        };
        assert_eq!(fixture.caller.insist("a deletion", delete).await, Ok(false));
    });
}
