//! The clients. Each works in rounds until the run is over, and then finishes what it has begun.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use corelog::ids::PartitionId;
use corelog::record::{BatchBuilder, Codec};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::ResponseError::{
    OffsetOutOfRange, OutOfOrderSequenceNumber, UnknownProducerId,
};

use super::Stage;
use super::topics::administer;
use crate::client::{Client, Failure, Outcome, produce_request};
use crate::cluster::{Caller, Committer, Producer, is_passing};

/// Starts them all. Each future ends when its client has.
pub fn cast(stage: &Rc<Stage>) -> Vec<LocalBoxFuture<'static, ()>> {
    let ids = Rc::new(RefCell::new(BTreeSet::new()));
    let mut clients =
        vec![administer(stage.clone()).boxed_local(), scribble(stage.clone()).boxed_local()];
    clients.extend(
        (0..stage.world.between(1..=3)).map(|_| produce(stage.clone(), ids.clone()).boxed_local()),
    );
    clients.extend((0..stage.world.between(1..=2)).map(|_| consume(stage.clone()).boxed_local()));
    let groups = ["a", "b"].into_iter().take(stage.world.between(1..=2));
    clients.extend(groups.map(|group| commit(stage.clone(), group).boxed_local()));
    let spawn = |client| stage.world.spawn(stage.world.new_process(), client).boxed_local();
    clients.into_iter().map(spawn).collect()
}

impl Stage {
    /// Waits for a client's next round, and says whether there is one.
    pub(super) async fn goes_on(&self) -> bool {
        let wait = match self.world.now() < self.rush_until.get() {
            true => Duration::from_millis(1),
            false => self.think_time / 20 * self.world.scale(1..=20) as u32,
        };
        self.world.within(wait, self.rush_begins.notified()).await;
        !self.over.get()
    }

    fn draw_bytes(&self) -> usize {
        self.world.scale(1..=self.largest_batch_bytes)
    }
}

#[track_caller]
pub fn excused<T>(outcome: Outcome<T>) -> Option<T> {
    outcome.inspect_err(|&failure| assert!(is_passing(failure), "{failure:?}")).ok()
}

async fn produce(stage: Rc<Stage>, ids: Rc<RefCell<BTreeSet<i64>>>) {
    let (mut caller, mut producers) = (stage.caller(), BTreeMap::<PartitionId, Producer>::new());
    let is_lost = |producer: &Producer, outcome: Outcome<()>| match outcome {
        Err(Failure::Refused(OutOfOrderSequenceNumber | UnknownProducerId))
            if producer.may_be_forgotten() || !producer.ledger.exists() =>
        {
            true
        }
        outcome => excused(outcome).is_none() && !producer.ledger.exists(),
    };
    while stage.goes_on().await {
        let ledger = stage.world.pick(&stage.ledgers());
        let Some(producer) = producers.get_mut(&ledger.id) else {
            if let Some(id) = excused(caller.ask_any(Client::new_producer_id).await) {
                assert!(ids.borrow_mut().insert(id), "producer id {id} was given twice");
                producers.insert(ledger.id, Producer::new(&ledger, id));
            }
            continue;
        };
        (0..stage.world.between(1..=5)).for_each(|_| producer.add(stage.draw_bytes()));
        let outcome = producer.send(&mut caller).await;
        if is_lost(producer, outcome) {
            producer.give_up();
            producers.remove(&ledger.id);
        }
    }
    for mut producer in producers.into_values().filter(|it| !it.is_done()) {
        let finish = async |caller: &mut Caller| {
            let outcome = producer.send(caller).await;
            if is_lost(&producer, outcome) { Ok(()) } else { outcome }
        };
        caller.insist("a producer's last batches", finish).await.unwrap();
        producer.give_up();
    }
}

/// Writes with `acks=1` and never retries, so that logs diverge with records that nobody repeats.
async fn scribble(stage: Rc<Stage>) {
    let mut caller = stage.caller();
    while stage.goes_on().await {
        let ledger = stage.world.pick(&stage.ledgers());
        if let Some(leader) = excused(caller.leader(ledger.id).await) {
            let (batch, _) =
                ledger.compose(BatchBuilder::new(Codec::None), None, stage.draw_bytes());
            let request = produce_request([(&ledger.topic, ledger.index(), &batch)]).with_acks(1);
            excused(caller.ask(leader, async |client| client.call(13, &request).await).await);
        }
    }
}

async fn consume(stage: Rc<Stage>) {
    let (mut caller, mut positions) = (stage.caller(), BTreeMap::<PartitionId, i64>::new());
    while stage.goes_on().await {
        let ledger = stage.world.pick(&stage.ledgers());
        let Some(&position) = positions.get(&ledger.id).filter(|_| !stage.world.one_in(8)) else {
            let start = excused(ledger.check_ends(&mut caller).await);
            positions.extend(start.map(|start| (ledger.id, start)));
            continue;
        };
        match ledger.fetch(&mut caller, position).await {
            Err(Failure::Refused(OffsetOutOfRange)) => _ = positions.remove(&ledger.id),
            outcome => positions.extend(excused(outcome).map(|(next, _)| (ledger.id, next))),
        }
    }
}

async fn commit(stage: Rc<Stage>, group: &str) {
    let mut committer = Committer::new(group, &stage.lasting.borrow()[0].topic);
    let mut caller = stage.caller();
    while stage.goes_on().await {
        match stage.world.one_in(2) {
            true => excused(committer.commit(&mut caller).await),
            false => excused(committer.check(&mut caller).await),
        };
    }
    caller.insist("reading a commit", async |it| committer.check(it).await).await.unwrap();
    caller.insist("a last commit", async |it| committer.commit(it).await).await.unwrap();
}
