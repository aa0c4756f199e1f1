//! A cluster's membership, controller and metadata, kept in ZooKeeper below `<chroot>/corelog`.
//!
//! | Node | Holds |
//! |---|---|
//! | `cluster` | The [`Charter`] |
//! | `id-<cluster>` | Nothing. Writes check it, so none lands in a cluster that has taken this one's place |
//! | `brokers/<id>` | A running broker; ephemeral |
//! | `incarnation` | The last one handed out |
//! | `controller` | The last to claim. The node's version is the epoch |
//! | `pulse` | Nothing. Its version rises while the controller lives |
//! | `head` | The number of the last commit |
//! | `log/<version>` | One commit |
//! | `snapshot` | The metadata as of some commit |
//! | `log/<version>-<writer>-<index>` | Part of a commit or snapshot that is too large for one node |
//!
//! Nothing here uses watches or a clock. Only `client` knows the real ZooKeeper.

mod charter;
mod client;
mod log;
mod mandate;
mod members;
mod reign;
mod service;

use std::cell::Cell;
use std::fmt::Display;
use std::io;
use std::rc::Rc;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use charter::Charter;
pub use client::{connect, connect_to};
pub use mandate::Mandate;
pub use members::{EnrolError, Seat};
pub use reign::Reign;
pub use service::{Node, Rejected, Write, ZooKeeper, is_transient};

use crate::ids::{ClusterId, ControllerEpoch};

const CLUSTER: &str = "cluster";
const BROKERS: &str = "brokers";
const INCARNATION: &str = "incarnation";
const CONTROLLER: &str = "controller";
const PULSE: &str = "pulse";
const HEAD: &str = "head";
const LOG: &str = "log";
const SNAPSHOT: &str = "snapshot";

/// One process's access to the cluster's nodes.
#[derive(Clone)]
pub struct Registry {
    zookeeper: Rc<dyn ZooKeeper>,
    /// The cluster whose charter has been read.
    cluster: Rc<Cell<Option<ClusterId>>>,
    /// The last one for which a mandate was handed out. None gets two.
    mandated: Rc<Cell<ControllerEpoch>>,
}

impl Registry {
    pub fn new(zookeeper: Rc<dyn ZooKeeper>) -> Self {
        Self { zookeeper, cluster: Rc::default(), mandated: Rc::default() }
    }

    /// As in `zookeeper.connect`.
    pub fn address(&self) -> &str {
        self.zookeeper.address()
    }

    fn root(&self) -> String {
        format!("{}/corelog", service::split_address(self.address()).1)
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.root())
    }

    async fn get(&self, name: &str) -> io::Result<Option<Node>> {
        self.zookeeper.get(self.path(name)).await
    }

    /// Reads a node that every cluster has.
    async fn require(&self, name: &str) -> io::Result<Node> {
        self.get(name).await?.ok_or_else(|| self.missing(name))
    }

    /// Makes all of `writes`, or none.
    async fn write(&self, mut writes: Vec<Write>) -> io::Result<Result<(), Rejected>> {
        let Some(anchor) = self.cluster.get().map(anchor) else {
            return self.zookeeper.multi(writes).await;
        };
        writes.insert(0, Write::Check { path: self.path(&anchor), version: 0 });
        match self.zookeeper.multi(writes).await? {
            Err(Rejected(0)) => Err(self.missing(&anchor)),
            outcome => Ok(outcome.map_err(|Rejected(index)| Rejected(index - 1))),
        }
    }

    fn create(&self, name: &str, data: Vec<u8>) -> Write {
        Write::Create { path: self.path(name), data, is_ephemeral: false }
    }

    fn set(&self, name: &str, data: Vec<u8>, version: Option<i32>) -> Write {
        Write::Set { path: self.path(name), data, version }
    }

    fn parse<T: DeserializeOwned>(&self, name: &str, data: &[u8]) -> io::Result<T> {
        serde_json::from_slice(data).map_err(|error| self.invalid(name, error))
    }

    fn missing(&self, name: &str) -> io::Error {
        self.invalid(name, "the node is missing; has ZooKeeper lost its data?")
    }

    fn invalid(&self, name: &str, problem: impl Display) -> io::Error {
        let message = format!("{} in ZooKeeper at {}: {problem}", self.path(name), self.address());
        io::Error::new(io::ErrorKind::InvalidData, message)
    }
}

fn anchor(cluster: ClusterId) -> String {
    format!("id-{cluster}")
}

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("metadata is plain data")
}
