//! What others learn about a group: its description, and which topics it uses.

use std::collections::BTreeSet;

use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::protocol::StrBytes;

use super::{ClassicGroup, State};
use crate::coordinator::wire::Reader;

/// The only protocol type whose subscriptions have a known format.
const CONSUMER: &str = "consumer";

/// The topics whose commits a group's members may still need.
#[derive(Debug, PartialEq, Eq)]
pub enum Usage {
    Topics(BTreeSet<String>),
    /// A consumer's subscription is malformed.
    AnyTopic,
    /// The members are not consumers.
    Unknown,
}

impl Usage {
    pub fn includes(&self, topic: &str) -> bool {
        match self {
            Self::Topics(topics) => topics.contains(topic),
            Self::AnyTopic | Self::Unknown => true,
        }
    }
}

impl ClassicGroup {
    pub fn usage(&self) -> Usage {
        if !self.is_empty() && self.protocol_type != *CONSUMER {
            return Usage::Unknown;
        }
        self.subscribed_topics().map_or(Usage::AnyTopic, Usage::Topics)
    }

    /// The usage unless a rebalance is changing it, and the time since which there are no members.
    pub fn settled_usage(&self) -> Option<(Usage, i64)> {
        match self.state {
            State::Empty => Some((self.usage(), self.state_since_ms)),
            State::Stable => Some((self.usage(), i64::MIN)),
            _ => None,
        }
    }

    pub fn listing(&self) -> ListedGroup {
        ListedGroup::default()
            .with_protocol_type(self.protocol_type.clone())
            .with_group_state(self.state_name())
            .with_group_type("classic".into())
    }

    /// Only a stable group shows its protocol, subscriptions and assignments.
    pub fn description(&self) -> DescribedGroup {
        let stable = self.state == State::Stable;
        let members = self.members.iter().map(|member| {
            let mut entry = DescribedGroupMember::default()
                .with_member_id(member.id.clone())
                .with_group_instance_id(member.profile.instance_id.clone())
                .with_client_id(member.profile.client_id.clone())
                .with_client_host(member.profile.client_host.clone());
            if stable {
                entry.member_metadata = member.subscription(&self.protocol);
                entry.member_assignment = member.assignment.clone();
            }
            entry
        });
        DescribedGroup::default()
            .with_group_state(self.state_name())
            .with_protocol_type(self.protocol_type.clone())
            .with_protocol_data(self.protocol.clone().filter(|_| stable).unwrap_or_default())
            .with_members(members.collect())
    }

    fn state_name(&self) -> StrBytes {
        StrBytes::from_static_str(match self.state {
            State::Empty => "Empty",
            State::Preparing { .. } => "PreparingRebalance",
            State::Completing => "CompletingRebalance",
            State::Stable => "Stable",
        })
    }

    /// Every version of a subscription begins with the topics.
    fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        let mut topics = BTreeSet::new();
        for member in self.members.iter() {
            let subscription = member.subscription(&self.protocol);
            let mut reader = Reader(&subscription);
            let _version = reader.i16()?;
            for _ in 0..reader.i32()? {
                let topic = reader.string()?;
                if !topics.contains(topic) {
                    topics.insert(topic.to_owned());
                }
            }
        }
        Some(topics)
    }
}
