//! What makes a path in ZooKeeper a cluster's, and how it comes to be there.

use std::io;

use serde::{Deserialize, Serialize};

use super::log::{Head, Record};
use super::{
    BROKERS, CLUSTER, CONTROLLER, HEAD, INCARNATION, LOG, PULSE, Registry, SNAPSHOT, Write, anchor,
    json,
};
use crate::ids::{ClusterId, Incarnation};
use crate::metadata::ClusterImage;
use crate::peer::Secret;

const LAYOUT: u32 = 1;

/// What never changes about a cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Charter {
    pub id: ClusterId,
    pub secret: Secret,
    /// The digest of the single node's file that the cluster has started from.
    pub imported: Option<String>,
}

/// The contents of [`CLUSTER`], in every layout.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    layout: u32,
    charter: T,
}

impl Registry {
    /// `None` if there is no cluster yet. From now on, writes go to this cluster or fail.
    pub async fn charter(&self) -> io::Result<Option<Charter>> {
        self.zookeeper.sync().await?;
        let Some(node) = self.get(CLUSTER).await? else { return Ok(None) };
        let Versioned::<Option<serde_json::Value>> { layout, .. } =
            self.parse(CLUSTER, &node.data)?;
        if layout != LAYOUT {
            let problem = format!(
                "the cluster has layout {layout}, but this corelog reads layout {LAYOUT}; run a \
                 newer release"
            );
            return Err(self.invalid(CLUSTER, problem));
        }
        let Versioned::<Charter> { charter, .. } = self.parse(CLUSTER, &node.data)?;
        self.cluster.set(Some(charter.id));
        Ok(Some(charter))
    }

    /// Starts a cluster from `image` in one step, unless there is one, and returns the charter
    /// that counts. Incarnations will be above `last`. No two attempts may share `nonce`.
    pub async fn found(
        &self,
        charter: &Charter,
        image: &ClusterImage,
        last: Incarnation,
        nonce: u64,
    ) -> io::Result<Charter> {
        let log = format!("{}/", self.path(LOG));
        for (end, _) in log.match_indices('/').skip(1) {
            let path = log[..end].to_owned();
            // Creating a node that is there would need the right to, which a chroot's user may lack.
            if self.zookeeper.get(path.clone()).await?.is_none() {
                let create = Write::Create { path, data: Vec::new(), is_ephemeral: false };
                _ = self.write(vec![create]).await?;
            }
        }
        let head = Head { cluster: charter.id, version: image.version, bytes: 0 };
        let snapshot = Record::new(head, format!("{nonce:x}"), &image.as_changes())?;
        for (name, data) in snapshot.parts() {
            let written = self.write(vec![self.create(&name, data)]).await?;
            written.map_err(|_| self.invalid(&name, "the node cannot be created"))?;
        }
        let nodes = [
            (CLUSTER, json(&Versioned { layout: LAYOUT, charter })),
            (&anchor(charter.id), Vec::new()),
            (BROKERS, Vec::new()),
            (INCARNATION, json(&last)),
            (CONTROLLER, json(&())),
            (PULSE, Vec::new()),
            (HEAD, json(&head)),
            (SNAPSHOT, snapshot.node()),
        ];
        _ = self.write(nodes.map(|(name, data)| self.create(name, data)).into()).await?;
        self.charter().await?.ok_or_else(|| {
            self.invalid(CLUSTER, "the node is missing, but others are there; use another chroot")
        })
    }
}
