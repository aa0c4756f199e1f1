//! Matches a broker's directories with the cluster in ZooKeeper, or founds one there.

use std::io;

use super::holdings::LocalMetadata;
use super::{Admission, recorded_incarnation};
use crate::ids::{BrokerId, ClusterId, Incarnation};
use crate::metadata::zookeeper::Charter;
use crate::metadata::{ClusterImage, LocalStore};
use crate::peer::Secret;
use crate::runtime::Runtime;
use crate::storage::layout::invalid;

impl<R: Runtime> Admission<'_, R> {
    /// On return the directories are fresh, or belong to that cluster.
    pub(super) async fn settle_charter(&self) -> io::Result<Charter> {
        let found = self.patiently(async || self.registry.charter().await).await?;
        if let Some(local) = &self.holdings.local {
            return self.import(local, found).await;
        }
        let Some((root, identity)) = self.holdings.known() else {
            return match found {
                Some(charter) => Ok(charter),
                None => {
                    let id = ClusterId::generate(|| self.runtime.random());
                    let empty =
                        ClusterImage::new(id, BrokerId::NOBODY, self.config.settings.clone());
                    self.found(&empty, Incarnation(0), None).await
                }
            };
        };
        let held = match found {
            Some(charter) if charter.id == identity.cluster => {
                let id = self.holdings.broker_id().unwrap_or(identity.broker);
                return self.holdings.check(charter.id, id).map(|()| charter);
            }
            Some(charter) => format!("cluster {}", charter.id),
            None => "no cluster".to_owned(),
        };
        let problem = format!(
            "this directory belongs to cluster {}, but ZooKeeper at {} holds {held}. Check \
             zookeeper.connect, its chroot included, and log.dirs. If ZooKeeper has lost its data, \
             restore that; to start afresh without these records, use empty directories",
            identity.cluster,
            self.registry.address()
        );
        Err(invalid(root, problem))
    }

    /// Makes a single node's metadata the start of the cluster, unless a start that was cut off
    /// has done so, and then retires its file.
    async fn import(
        &self,
        local: &LocalMetadata<'_>,
        found: Option<Charter>,
    ) -> io::Result<Charter> {
        let id = self.holdings.single_node_id();
        self.holdings.check(local.cluster, id)?;
        let digest = Some(local.digest(self.runtime).await?);
        let charter = match found {
            Some(charter) => charter,
            None => {
                let image = local.image(id, self.config)?;
                self.found(&image, recorded_incarnation(&image, id), digest.clone()).await?
            }
        };
        let (ours, theirs, address) = (local.cluster, charter.id, self.registry.address());
        let problem = if theirs != ours {
            format!(
                "this is a single node's metadata, of cluster {ours}, but ZooKeeper at {address} \
                 already holds cluster {theirs}. To keep its topics, start this broker first, on an \
                 empty ZooKeeper or with another chroot in zookeeper.connect; to join without them, \
                 use empty directories"
            )
        } else if charter.imported != digest {
            format!(
                "the file has changed since cluster {ours} in ZooKeeper at {address} was started \
                 from it. To go on from the file, start this broker first, on an empty ZooKeeper or \
                 with another chroot in zookeeper.connect; to join that cluster, use empty \
                 directories"
            )
        } else {
            self.holdings.mark_as_member(self.cluster).await?;
            local.retire(self.runtime).await?;
            tracing::info!("this single node's metadata is now in ZooKeeper at {address}");
            return Ok(charter);
        };
        Err(invalid(&LocalStore::<R>::path(local.home), problem))
    }

    /// Returns another broker's charter if that came first.
    async fn found(
        &self,
        image: &ClusterImage,
        last: Incarnation,
        imported: Option<String>,
    ) -> io::Result<Charter> {
        let random = || self.runtime.random();
        let charter = Charter { id: image.cluster_id, secret: Secret::generate(random), imported };
        self.patiently(async || self.registry.found(&charter, image, last, random()).await).await
    }
}
