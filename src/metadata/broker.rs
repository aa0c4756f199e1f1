//! A broker as it has registered.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::ids::{BrokerId, BrokerRun, DirectoryId, Incarnation};

pub type BrokerIds = SmallVec<[BrokerId; 4]>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Broker {
    pub id: BrokerId,
    pub incarnation: Incarnation,
    pub rack: Option<String>,
    pub endpoints: Vec<Endpoint>,
    /// Where other brokers dial it.
    pub peer_endpoint: Endpoint,
    pub shards: usize,
    /// Each data directory, and the number of this run in it.
    pub directories: Vec<(DirectoryId, u64)>,
    pub standing: Standing,
}

/// Where one of a broker's listeners is reached.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub listener: String,
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Live,
    /// It is about to stop, and takes on nothing new.
    Draining,
    /// It has stopped, or the controller has given it up.
    Gone,
}

impl Broker {
    pub fn run(&self) -> BrokerRun {
        BrokerRun { id: self.id, incarnation: self.incarnation }
    }
}

#[cfg(test)]
impl Broker {
    /// In its first run, with one directory and two shards.
    pub fn example(id: i32) -> Self {
        Self {
            id: BrokerId(id),
            incarnation: Incarnation(1),
            rack: None,
            endpoints: Vec::new(),
            peer_endpoint: Endpoint::default(),
            shards: 2,
            directories: vec![(DirectoryId::generate(|| id as u64), 1)],
            standing: Standing::Live,
        }
    }
}
