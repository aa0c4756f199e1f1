//! Clients that write, and go on through failovers.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;

use bytes::Bytes;
use corelog::coordinator::partition_of;
use corelog::ids::{BrokerId, LeaderEpoch, ProducerId};
use corelog::metadata::OFFSETS_TOPIC;
use corelog::record::{BatchBuilder, Codec};
use kafka_protocol::ResponseError::OutOfOrderSequenceNumber;
use kafka_protocol::messages::ProduceRequest;

use super::ledger::Numbers;
use super::{Caller, Cluster, Ledger};
use crate::client::{Client, Failure, Outcome, TopicKey, accepted, produce_request};

/// How many batches an idempotent producer may have in flight.
const WINDOW: usize = 5;
const VERSION_WITH_IDS: i16 = 13;

/// An idempotent producer of one partition, with `acks=all`.
pub struct Producer {
    pub ledger: Rc<Ledger>,
    id: i64,
    next_sequence: i32,
    /// The offset of the last batch that was acknowledged.
    last_stored: Option<i64>,
    unacknowledged: VecDeque<(Bytes, Numbers)>,
}

impl Producer {
    pub fn new(ledger: &Rc<Ledger>, id: i64) -> Self {
        let (ledger, unacknowledged) = (ledger.clone(), VecDeque::new());
        Self { ledger, id, next_sequence: 0, last_stored: None, unacknowledged }
    }

    pub fn is_done(&self) -> bool {
        self.unacknowledged.is_empty()
    }

    /// Adds a batch if there is room.
    pub fn add(&mut self, bytes: usize) {
        if self.unacknowledged.len() < WINDOW {
            let batch = BatchBuilder::new(Codec::None);
            let batch = batch.with_producer(ProducerId(self.id), 0, self.next_sequence);
            let (batch, numbers) = self.ledger.compose(batch, Some(self.id as u64), bytes);
            self.next_sequence += numbers.len() as i32;
            self.unacknowledged.push_back((batch, numbers));
        }
    }

    /// Whether a leader may lack all of this producer's batches, and so refuse it for good.
    pub fn may_be_forgotten(&self) -> bool {
        self.ledger.may_be_unknown(self.last_stored.unwrap_or(0))
            || (self.last_stored.is_none() && self.ledger.may_take_for_forgotten(self.id))
    }

    pub fn give_up(&mut self) {
        self.unacknowledged.drain(..).for_each(|(_, numbers)| self.ledger.abandoned(numbers));
    }

    /// Sends all that is unacknowledged in one go, and returns the first failure.
    pub async fn send(&mut self, caller: &mut Caller) -> Outcome<()> {
        let leader = caller.leader(self.ledger.id).await?;
        self.send_to(caller, leader).await
    }

    pub async fn send_to(&mut self, caller: &mut Caller, broker: BrokerId) -> Outcome<()> {
        let ledger = self.ledger.clone();
        let exchange = async |client: &mut Client| {
            let batches = self.unacknowledged.clone();
            for (batch, _) in &batches {
                let request = produce_request([(&ledger.topic, ledger.index(), batch)]);
                client.send(VERSION_WITH_IDS, &request).await;
            }
            let mut outcome = Ok(());
            for (_, numbers) in batches {
                let response = client.receive::<ProduceRequest>(VERSION_WITH_IDS).await?;
                let result = &response.responses[0].partition_responses[0];
                outcome = outcome.and(accepted(result.error_code));
                if result.error_code == 0 {
                    ledger.acknowledged(numbers, result.base_offset);
                }
                if outcome.is_ok() {
                    self.unacknowledged.pop_front();
                    self.last_stored = Some(result.base_offset);
                }
            }
            outcome
        };
        match caller.ask(broker, exchange).await {
            // A deposed leader may lack the batches that its successor has acknowledged.
            Err(Failure::Refused(OutOfOrderSequenceNumber))
                if caller.cluster.tenure(broker, ledger.id).is_none() =>
            {
                Err(Failure::Closed)
            }
            outcome => outcome,
        }
    }
}

/// Commits ever higher offsets for one group, and checks what it reads back.
pub struct Committer {
    group: String,
    topic: TopicKey,
    sent: i64,
    acknowledged: i64,
    /// Those whose request may still be on its way, and so may follow a later one.
    abandoned: BTreeSet<i64>,
}

impl Committer {
    pub fn new(group: &str, topic: &TopicKey) -> Self {
        let (group, topic) = (group.into(), topic.clone());
        Self { group, topic, sent: -1, acknowledged: -1, abandoned: BTreeSet::new() }
    }

    pub async fn commit(&mut self, caller: &mut Caller) -> Outcome<()> {
        let coordinator = caller.coordinator(&self.group).await?;
        self.sent += 1;
        let commit = async |client: &mut Client| {
            self.abandoned.insert(self.sent);
            let outcome = client.commit(&self.group, &self.topic, self.sent).await;
            if outcome != Err(Failure::Closed) {
                self.abandoned.remove(&self.sent);
            }
            outcome
        };
        caller.ask(coordinator, commit).await?;
        caller.cluster.world.tally("acknowledged commits", 1);
        self.acknowledged = self.sent;
        Ok(())
    }

    pub async fn check(&mut self, caller: &mut Caller) -> Outcome<()> {
        let (coordinator, cluster) =
            (caller.coordinator(&self.group).await?, caller.cluster.clone());
        let tenure = self.tenure(&cluster, coordinator);
        let read = async |client: &mut Client| client.committed(&self.group, &self.topic).await;
        let (found, group) = (caller.ask(coordinator, read).await?, &self.group);
        assert!(found <= self.sent, "group {group} has {found}, which nobody has committed");
        if tenure.is_none() || tenure != self.tenure(&cluster, coordinator) {
            return Err(Failure::Closed);
        }
        let (promised, came_late) = (self.acknowledged, self.abandoned.remove(&found));
        assert!(found >= promised || came_late, "group {group} has {found}, but had {promised}");
        self.acknowledged = found;
        Ok(())
    }

    fn tenure(&self, cluster: &Cluster, broker: BrokerId) -> Option<LeaderEpoch> {
        let topic = cluster.image().topic(OFFSETS_TOPIC)?.clone();
        let index = partition_of(&self.group, topic.partitions.len());
        cluster.tenure(broker, topic.partition_ids().nth(index as usize)?)
    }
}
