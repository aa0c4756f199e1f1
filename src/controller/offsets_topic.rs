//! The rules for the topic that holds the groups.

use kafka_protocol::ResponseError::{InvalidConfig, InvalidTopicException};

use super::{Controller, NewTopic, Placement};
use crate::config::TopicConfig;
use crate::metadata::OFFSETS_TOPIC;
use crate::refusal::Refusal;

impl Controller<'_> {
    /// Gives the offsets topic its own defaults, whoever creates it, and keeps its name free.
    pub(super) fn prepare_offsets_topic(&self, topic: &mut NewTopic) -> Result<(), Refusal> {
        if topic.name.replace('.', "_") != OFFSETS_TOPIC {
            return Ok(());
        }
        if topic.name != OFFSETS_TOPIC {
            let message = format!("Topic '{}' collides with {OFFSETS_TOPIC}.", topic.name);
            return Err(Refusal::new(InvalidTopicException, message));
        }
        let groups = &self.config.groups;
        if let Placement::Spread { partitions, .. } = &mut topic.placement {
            partitions.get_or_insert(groups.offsets_topic_partitions);
        }
        for (name, value) in [
            ("cleanup.policy", "compact".to_owned()),
            ("compression.type", "producer".to_owned()),
            ("segment.bytes", groups.offsets_topic_segment_bytes.to_string()),
        ] {
            topic.overrides.entry(name.to_owned()).or_insert(value);
        }
        Ok(())
    }
}

pub fn check_offsets_topic(name: &str, config: &TopicConfig) -> Result<(), Refusal> {
    if name == OFFSETS_TOPIC && (config.delete || !config.compact) {
        let message =
            format!("{name} needs cleanup.policy=compact, or groups would lose their commits.");
        return Err(Refusal::new(InvalidConfig, message));
    }
    Ok(())
}
