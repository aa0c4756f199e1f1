//! What all code that reads the metadata relies on. A checksum shows only that a change is as
//! its writer made it, so what comes from a file or from another broker is checked here.

use kafka_protocol::ResponseError::InvalidTopicException;

use super::{Broker, Change, ClusterImage, PartitionState};
use crate::ids::{BrokerId, LARGEST_COUNT};
use crate::refusal::Refusal;

/// With a partition's number, the longest name is the longest that a directory can have.
const MAX_NAME_BYTES: usize = 249;
/// No partition changes so often, and counting on from here does not overflow.
const LARGEST_EPOCH: i32 = 1 << 30;

pub fn check_topic_name(name: &str) -> Result<(), Refusal> {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let problem = if name.is_empty() || name.len() > MAX_NAME_BYTES {
        format!("it must have 1 to {MAX_NAME_BYTES} characters, not {}", name.len())
    } else if !name.bytes().all(legal) {
        format!("{name:?} has a character other than ASCII letters, digits, '.', '_' and '-'")
    } else if matches!(name, "." | ".." | "__cluster_metadata") {
        format!("it cannot be {name:?}")
    } else {
        return Ok(());
    };
    Err(Refusal::new(InvalidTopicException, format!("Topic name is invalid: {problem}.")))
}

impl Change {
    /// Says what is absurd about applying this to `image`.
    pub(super) fn check(&self, image: &ClusterImage) -> Result<(), String> {
        match self {
            Self::CreateTopic(topic) => {
                check_topic_name(&topic.name).map_err(|refusal| refusal.message.to_string())?;
                let is_new = image.topic(&topic.name).or(image.topic_by_id(topic.id)).is_none();
                let states = &topic.partitions;
                let holds = is_new && !states.is_empty() && states.iter().all(is_plausible);
                require(holds, || format!("topic {}", topic.name))
            }
            Self::AddPartitions { topic, partitions } => {
                require(partitions.iter().all(is_plausible), || format!("topic {topic}"))
            }
            Self::UpdatePartitions { topic, partitions } => {
                let holds = partitions.iter().all(|(index, after)| {
                    let before = image.topic_by_id(*topic).and_then(|it| it.partition(*index));
                    is_plausible(after) && before.is_none_or(|it| it.slot == after.slot)
                });
                require(holds, || format!("topic {topic}"))
            }
            Self::SetBroker(broker) => broker.check(),
            Self::ReserveProducerIds(end) => {
                require(end.0 as u64 <= LARGEST_COUNT, || "the producer ids".into())
            }
            _ => Ok(()),
        }
    }
}

impl Broker {
    pub fn check(&self) -> Result<(), String> {
        let mut runs = self.directories.iter().map(|it| it.1).chain([self.incarnation.0]);
        let holds = self.id.0 >= 0 && self.shards > 0 && runs.all(|run| run <= LARGEST_COUNT);
        require(holds, || format!("broker {}", self.id))
    }
}

fn is_plausible(state: &PartitionState) -> bool {
    let PartitionState { leader, replicas, in_sync, .. } = state;
    let is_distinct = |(at, id)| !replicas[..at].contains(id);
    !replicas.is_empty()
        && replicas.iter().enumerate().all(is_distinct)
        && (*leader == BrokerId::NOBODY || replicas.contains(leader))
        && in_sync.iter().all(|id| replicas.contains(id))
        && (0..=LARGEST_EPOCH).contains(&state.leader_epoch.0)
        && state.version <= 2 * LARGEST_EPOCH as u32
}

fn require(holds: bool, subject: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("the record of {} has impossible values", subject())) }
}
