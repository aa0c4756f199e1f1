//! The client that creates and deletes topics, and asks for producer ids.

use std::rc::{Rc, Weak};

use kafka_protocol::ResponseError::{TopicAlreadyExists, UnknownTopicOrPartition};

use super::{Stage, audit, excused};
use crate::client::Failure::Refused;
use crate::model::Topic;

/// Few, so that they are used again soon.
const NAMES: [&str; 3] = ["ash", "birch", "cedar"];

/// The topic that last had each name. A request by name that is still on its way to it must not
/// reach its successor, since the model could not tell which of the two has answered.
#[derive(Default)]
pub struct Names([Weak<Topic>; NAMES.len()]);

pub async fn round(stage: &Stage, names: &mut Names) {
    let place = stage.world.between(0..=NAMES.len() - 1);
    if let Some(topic) = names.0[place].upgrade() {
        if topic.doomed.get() || !stage.world.one_in(8) {
            let mut client = stage.broker.connect().await;
            if let Some(id) = excused(client.new_producer_id().await, &client, None) {
                stage.model.producer_id_given(id);
            }
            return;
        }
        delete(stage, &topic).await;
    }
    if names.0[place].strong_count() == 0 {
        names.0[place] = Rc::downgrade(&create(stage, NAMES[place]).await);
    }
}

/// More than a batch adds to its values. A segment must hold the largest batch.
const FRAMING_BYTES: usize = 500;

async fn create(stage: &Stage, name: &str) -> Rc<Topic> {
    let world = &stage.world;
    let partitions = world.scale(1..=5);
    let settings = [
        ("segment.bytes", world.scale(stage.largest_batch_bytes + FRAMING_BYTES..=4 << 20)),
        ("segment.ms", world.pick(&[100, 5000, 1 << 30, 1 << 30])),
        ("index.interval.bytes", world.scale(1..=16 << 10) - 1),
    ];
    let mut is_retry = false;
    let key = loop {
        let mut client = stage.broker.connect().await;
        let outcome = match client.create_topic(name, partitions, &settings).await {
            Err(Refused(TopicAlreadyExists)) if is_retry => client.topics().await.map(|topics| {
                topics.into_iter().find(|topic| &*topic.name.0 == name).expect("the topic exists")
            }),
            outcome => outcome,
        };
        match excused(outcome, &client, None) {
            Some(key) => break key,
            None => is_retry = true,
        }
        world.pause(stage.think_time).await;
    };
    world.note(format_args!("created {name} with {partitions} partitions and {settings:?}"));
    assert!(!stage.model.deleted_topics.borrow().contains(&key.id), "{name} has come back");
    let topic = Topic::new(key, partitions);
    stage.model.topics.borrow_mut().push(topic.clone());
    topic
}

pub async fn delete(stage: &Stage, topic: &Rc<Topic>) {
    loop {
        let is_retry = topic.doomed.replace(true);
        let mut client = stage.broker.connect().await;
        let outcome = match client.delete_topic(&topic.key).await {
            Err(Refused(UnknownTopicOrPartition)) if is_retry => Ok(()),
            outcome => outcome,
        };
        if excused(outcome, &client, None).is_some() {
            if !client.troubles.writes_fail.get() {
                audit::has_no_directories(stage, topic);
            }
            break;
        }
        stage.world.pause(stage.think_time).await;
    }
    stage.world.note(format_args!("deleted {}", topic.key.name.0));
    stage.model.topics.borrow_mut().retain(|other| !Rc::ptr_eq(other, topic));
    stage.model.deleted_topics.borrow_mut().insert(topic.key.id);
}
