//! The topics: how they are made, and the client that keeps changing them.

use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::ResponseError::{
    self, InvalidPartitions, InvalidReplicationFactor, OffsetOutOfRange, PolicyViolation,
};

use super::Stage;
use super::clients::excused;
use crate::client::{Failure, Outcome, TopicKey};
use crate::cluster::{Caller, Ledger};

const MOST_PARTITIONS: usize = 3;

type Setting = (&'static str, String);

/// What a topic is created with.
pub struct Design {
    pub shape: (usize, i16),
    pub settings: Vec<Setting>,
}

impl Stage {
    pub(super) fn draw_design(&self) -> Design {
        let world = &self.world;
        let (least, most) = (self.plan.least_factor, self.cluster.brokers.len().min(3));
        let factor = if world.one_in(2) { most } else { world.between(least..=most) };
        let segment_bytes = world.scale(1 << 10..=100 << 10).max(2 * self.largest_batch_bytes);
        let mut settings = vec![
            ("segment.bytes", segment_bytes.to_string()),
            ("index.interval.bytes", world.scale(1..=4 << 10).to_string()),
            ("min.cleanable.dirty.ratio", "0".into()),
            ("segment.ms", self.draw_ms()),
            ("delete.retention.ms", self.draw_ms()),
        ];
        settings.extend(self.changeable_settings(factor).into_iter().filter(|_| world.one_in(2)));
        world.note(format_args!("a topic of factor {factor}: {settings:?}"));
        Design { shape: (world.between(1..=2), factor as i16), settings }
    }

    fn changeable_settings(&self, factor: usize) -> [Setting; 3] {
        let world = &self.world;
        let retention = match world.between(1..=4) {
            1 => ("retention.ms", "-1".into()),
            2 => ("retention.bytes", world.scale(1 << 10..=100 << 10).to_string()),
            _ => ("retention.ms", self.draw_ms()),
        };
        let min_in_sync = world.between(self.plan.least_in_sync()..=factor);
        [
            (
                "cleanup.policy",
                world.pick(&["delete", "compact", "compact", "compact,delete"]).into(),
            ),
            ("min.insync.replicas", min_in_sync.to_string()),
            retention,
        ]
    }

    fn draw_ms(&self) -> String {
        self.world.scale(100..=10_000).to_string()
    }

    /// Opens a ledger for each partition of a lasting topic that has none yet.
    pub(super) fn adopt(&self, topic: &TopicKey) {
        let mut lasting = self.lasting.borrow_mut();
        let known = lasting.iter().filter(|it| it.topic == *topic).count();
        lasting.extend(Ledger::all(&self.cluster, topic).into_iter().skip(known));
    }
}

pub async fn administer(stage: Rc<Stage>) {
    let (world, mut caller) = (&stage.world, stage.caller());
    let fleeting = world.one_in(2).then(|| stage.draw_design());
    while stage.goes_on().await {
        let ledger = world.pick(&stage.lasting.borrow());
        match (world.between(1..=6), &fleeting) {
            (1..=3, Some(design)) => delete_or_create(&stage, &mut caller, design).await,
            (4, _) => delete_records(&stage, &mut caller, &ledger).await,
            (5, _) if stage.plan.changes_topics => grow(&stage, &mut caller, &ledger).await,
            (_, _) if stage.plan.changes_topics => alter(&stage, &mut caller, &ledger).await,
            _ => {}
        }
        world.sleep(Duration::from_millis(world.between(0..=1000) as u64)).await;
    }
}

async fn delete_or_create(stage: &Stage, caller: &mut Caller, design: &Design) {
    let fleeting = stage.fleeting.borrow().first().cloned();
    if let Some(fleeting) = fleeting.filter(|it| it.exists()) {
        if excused(caller.delete_topic(&fleeting.topic).await).is_some() {
            assert!(!fleeting.exists(), "a deleted topic is still there");
            stage.world.tally("topics deleted", 1);
        }
        return;
    }
    let created = caller.create_topic("fleeting", design.shape, &design.settings).await;
    if let Some(topic) = excused_or(&[InvalidReplicationFactor], created) {
        stage.fleeting.replace(Ledger::all(&stage.cluster, &topic));
    }
}

async fn delete_records(stage: &Stage, caller: &mut Caller, ledger: &Ledger) {
    let start = stage.world.between(0..=ledger.end() as usize) as i64;
    let outcome = ledger.delete_records(caller, start).await;
    // A deposed leader's watermark is old.
    let refusals = [OffsetOutOfRange, PolicyViolation];
    if excused_or(&refusals[..1 + usize::from(ledger.was_compacted())], outcome).is_some() {
        stage.world.tally("record deletions", 1);
    }
}

async fn grow(stage: &Stage, caller: &mut Caller, ledger: &Ledger) {
    let outcome = caller.grow_topic(&ledger.topic, stage.world.between(2..=MOST_PARTITIONS)).await;
    if excused_or(&[InvalidPartitions, InvalidReplicationFactor], outcome).is_some() {
        stage.world.tally("topics grown", 1);
    }
    stage.adopt(&ledger.topic);
}

async fn alter(stage: &Stage, caller: &mut Caller, ledger: &Ledger) {
    let factor = stage.cluster.state(ledger.id).replicas.len();
    let setting = stage.world.pick(&stage.changeable_settings(factor));
    stage.world.note(format_args!("{} is to have {setting:?}", ledger.topic.name.0));
    if excused(caller.alter_topic(&ledger.topic, setting).await).is_some() {
        stage.world.tally("settings changed", 1);
    }
}

#[track_caller]
fn excused_or<T>(refusals: &[ResponseError], outcome: Outcome<T>) -> Option<T> {
    match outcome {
        Err(Failure::Refused(error)) if refusals.contains(&error) => None,
        outcome => excused(outcome),
    }
}
