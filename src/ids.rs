//! Offsets, epochs and ids, as types that cannot be mixed up.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// A record's place in its partition.
    Offset(i64)
}
number! {
    /// A byte's place in its segment file. Kafka's index format keeps it below 2^31.
    Position(u32)
}
number! {
    /// Counts a partition's leaders.
    LeaderEpoch(i32)
}
number! {
    /// A broker's `broker.id`.
    BrokerId(i32)
}
number! {
    /// Names one run of a broker. A later run has a larger one.
    Incarnation(u64)
}
number! {
    /// Counts a cluster's controllers.
    ControllerEpoch(i32)
}
number! {
    /// Counts the commits to the metadata.
    MetadataVersion(u64)
}
number! {
    /// Names an idempotent producer. Never handed out twice.
    ProducerId(i64)
}
number! {
    /// A core's place among those that the broker runs on.
    ShardId(usize)
}

/// No counter of 64 bits gets beyond this, so one that is within it can be counted on from.
pub const LARGEST_COUNT: u64 = 1 << 62;

impl Offset {
    /// For one that comes from a file or from another broker.
    pub fn is_plausible(self) -> bool {
        self.0 as u64 <= LARGEST_COUNT
    }
}

impl BrokerId {
    /// Kafka's protocol has this where there is no leader or controller.
    pub const NOBODY: Self = Self(-1);
}

impl ShardId {
    /// The one of a broker's `shards` that owns the partitions in `slot`.
    pub fn of_slot(slot: u32, shards: usize) -> Self {
        Self(slot as usize % shards)
    }
}

/// One run of one broker. What an earlier run says counts for nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BrokerRun {
    pub id: BrokerId,
    pub incarnation: Incarnation,
}

impl Add<i64> for Offset {
    type Output = Offset;

    fn add(self, records: i64) -> Offset {
        Offset(self.0 + records)
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, earlier: Offset) -> i64 {
        self.0 - earlier.0
    }
}

impl Add<usize> for Position {
    type Output = Position;

    fn add(self, bytes: usize) -> Position {
        let sum = u32::try_from(self.0 as usize + bytes);
        Position(sum.expect("a segment rolls long before 4 GiB"))
    }
}

impl Sub for Position {
    type Output = usize;

    fn sub(self, earlier: Position) -> usize {
        (self.0 - earlier.0) as usize
    }
}

/// Text that is not 16 bytes in URL-safe base64.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an id; expected 22 characters of URL-safe base64")]
pub struct InvalidId(String);

macro_rules! unique_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub Uuid);

        impl $name {
            /// Draws an id. None begins with a dash, which a command line would take for a flag.
            pub fn generate(mut random: impl FnMut() -> u64) -> Self {
                let mut bytes = Uuid::from_u64_pair(random(), random()).into_bytes();
                bytes[0] &= 0x7f;
                Self(uuid::Builder::from_random_bytes(bytes).into_uuid())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&URL_SAFE_NO_PAD.encode(self.0))
            }
        }

        impl FromStr for $name {
            type Err = InvalidId;

            fn from_str(text: &str) -> Result<Self, InvalidId> {
                let bytes = URL_SAFE_NO_PAD.decode(text).ok();
                let id = bytes.and_then(|bytes| Uuid::from_slice(&bytes).ok());
                id.map(Self).ok_or_else(|| InvalidId(text.to_owned()))
            }
        }
    };
}

unique_id! {
    /// Tells a topic from an earlier one of the same name.
    TopicId
}
unique_id! {
    /// Names a cluster, so that its data is never taken for another's.
    ClusterId
}
unique_id! {
    /// Names a data directory, so that an emptied one is not taken for the original.
    DirectoryId
}

/// One partition of one topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_print_and_parse_as_kafka_writes_them() {
        let id: TopicId = "JCM8YrSkRAKYfLcb552AbA".parse().unwrap();
        assert_eq!(id.0.as_bytes()[..3], [0x24, 0x23, 0x3c]);
        assert_eq!(id.to_string(), "JCM8YrSkRAKYfLcb552AbA");
        assert!("JCM8YrSk".parse::<TopicId>().is_err());
    }

    #[test]
    fn a_generated_id_never_looks_like_a_flag() {
        let id = TopicId::generate(|| 0xf8f8_f8f8_f8f8_f8f8);
        assert!(!id.to_string().starts_with('-'));
    }
}
