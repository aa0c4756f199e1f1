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
    InvalidReplicationFactor, OffsetOutOfRange, OutOfOrderSequenceNumber, UnknownProducerId,
};

use super::{Design, Stage};
use crate::client::{Client, Failure, Outcome, produce_request};
use crate::cluster::{Caller, Committer, Ledger, Producer, is_passing};

/// Starts them all. Each future ends when its client has.
pub fn cast(stage: &Rc<Stage>) -> Vec<LocalBoxFuture<'static, ()>> {
    let ids = Rc::new(RefCell::new(BTreeSet::new()));
    let mut clients =
        vec![administer(stage.clone()).boxed_local(), scribble(stage.clone()).boxed_local()];
    clients.extend((0..3).map(|_| produce(stage.clone(), ids.clone()).boxed_local()));
    clients.extend((0..2).map(|_| consume(stage.clone()).boxed_local()));
    clients.extend(["a", "b"].map(|group| commit(stage.clone(), group).boxed_local()));
    let spawn = |client| stage.world.spawn(stage.world.new_process(), client).boxed_local();
    clients.into_iter().map(spawn).collect()
}

impl Stage {
    /// Waits for a client's next round, and says whether there is one.
    async fn goes_on(&self) -> bool {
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
fn excused<T>(outcome: Outcome<T>) -> Option<T> {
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
            producers.remove(&ledger.id);
        }
    }
    for mut producer in producers.into_values().filter(|it| !it.is_done()) {
        let finish = async |caller: &mut Caller| {
            let outcome = producer.send(caller).await;
            if is_lost(&producer, outcome) { Ok(()) } else { outcome }
        };
        caller.insist("a producer's last batches", finish).await.unwrap();
    }
}

/// Writes with `acks=1` and never retries, so that logs diverge with records that nobody repeats.
async fn scribble(stage: Rc<Stage>) {
    let mut caller = stage.caller();
    while stage.goes_on().await {
        let ledger = stage.world.pick(&stage.ledgers());
        // The ledger must know of every record that makes compaction remove another.
        if !ledger.is_compacted
            && let Some(leader) = excused(caller.leader(ledger.id).await)
        {
            let (batch, writer) = (BatchBuilder::new(Codec::None), stage.world.random());
            let (batch, _) = ledger.compose(batch, writer, stage.draw_bytes());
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
    let (mut caller, mut committer) =
        (stage.caller(), Committer::new(group, &stage.lasting[0].topic));
    while stage.goes_on().await {
        match stage.world.one_in(2) {
            true => excused(committer.commit(&mut caller).await),
            false => excused(committer.check(&mut caller).await),
        };
    }
    caller.insist("reading a commit", async |it| committer.check(it).await).await.unwrap();
    caller.insist("a last commit", async |it| committer.commit(it).await).await.unwrap();
}

/// Deletes records, and deletes and creates the fleeting topic.
async fn administer(stage: Rc<Stage>) {
    let (world, mut caller) = (&stage.world, stage.caller());
    let Design { shape, settings } = stage.draw_design();
    while stage.goes_on().await {
        world.sleep(Duration::from_millis(world.between(0..=3000) as u64)).await;
        let (fleeting, ledger) =
            (stage.fleeting.borrow().first().cloned(), world.pick(&stage.lasting));
        match fleeting.filter(|it| it.exists()) {
            None => match caller.create_topic("fleeting", shape, &settings).await {
                Err(Failure::Refused(InvalidReplicationFactor)) => {}
                outcome => {
                    if let Some(topic) = excused(outcome) {
                        stage.fleeting.replace(Ledger::all(&stage.cluster, &topic));
                    }
                }
            },
            Some(fleeting) if world.one_in(3) => {
                let deleted = excused(caller.delete_topic(&fleeting.topic).await);
                assert!(deleted.is_none() || !fleeting.exists(), "a deleted topic is still there");
            }
            Some(_) if world.one_in(3) && !ledger.is_compacted => {
                let start = world.between(0..=ledger.end() as usize) as i64;
                match ledger.delete_records(&mut caller, start).await {
                    // From a deposed leader, whose watermark is old.
                    Err(Failure::Refused(OffsetOutOfRange)) => {}
                    outcome => _ = excused(outcome),
                }
            }
            Some(_) => {}
        }
    }
}
