//! What the data directories say about whose they are.

use std::io;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sha2::{Digest, Sha256};

use crate::config::{BrokerConfig, ClusterConfig, ConfigError};
use crate::ids::{BrokerId, ClusterId, DirectoryId, MetadataVersion};
use crate::metadata::{Change, ClusterImage, LocalStore};
use crate::runtime::Runtime;
use crate::storage::identity::{self, Identity};
use crate::storage::layout::invalid;

const SINGLE_NODE_ID: BrokerId = BrokerId(1);
/// Tells a cluster's directory from that of a single node which has lost its metadata. It holds
/// `zookeeper.connect`, for messages only.
const MEMBER_FILE: &str = "cluster.zookeeper";

pub(super) struct Holdings<'a, R> {
    runtime: &'a R,
    config: &'a BrokerConfig,
    /// For each of `log.dirs`.
    identities: Vec<Option<Identity>>,
    pub local: Option<LocalMetadata<'a>>,
}

/// A single node's.
pub(super) struct LocalMetadata<'a> {
    pub home: &'a Path,
    pub cluster: ClusterId,
    changes: Vec<Change>,
}

impl<'a, R: Runtime> Holdings<'a, R> {
    pub async fn read(runtime: &'a R, config: &'a BrokerConfig) -> io::Result<Self> {
        let (mut identities, mut local) = (Vec::new(), None);
        for home in &config.log_dirs {
            identities.push(Identity::read(runtime, home).await?);
            if let Some((cluster, changes)) = LocalStore::read(runtime, home).await?
                && let Some(other) = local.replace(LocalMetadata { home, cluster, changes })
            {
                let problem = format!(
                    "{} holds a broker's metadata too; check log.dirs",
                    other.home.display()
                );
                return Err(invalid(&LocalStore::<R>::path(home), problem));
            }
        }
        Ok(Self { runtime, config, identities, local })
    }

    /// The first directory that a broker has used.
    pub fn known(&self) -> Option<(&'a Path, &Identity)> {
        let mut roots = self.config.log_dirs.iter().zip(&self.identities);
        roots.find_map(|(root, identity)| Some((root.as_path(), identity.as_ref()?)))
    }

    pub fn directory_ids(&self) -> Vec<DirectoryId> {
        self.identities.iter().flatten().map(|identity| identity.directory).collect()
    }

    /// The setting, or else the directories'.
    pub fn broker_id(&self) -> Option<BrokerId> {
        self.config.broker_id.or(self.known().map(|(_, identity)| identity.broker))
    }

    pub fn single_node_id(&self) -> BrokerId {
        self.broker_id().unwrap_or(SINGLE_NODE_ID)
    }

    /// Refuses what [`Self::stamp`] would.
    pub fn check(&self, cluster: ClusterId, broker: BrokerId) -> io::Result<()> {
        identity::check(&self.config.log_dirs, &self.identities, cluster, broker)
    }

    /// Must precede any write in today's format that comes before [`Self::stamp`].
    pub async fn upgrade(&self) -> io::Result<()> {
        identity::upgrade(self.runtime, &self.config.log_dirs, &mut self.identities.clone()).await
    }

    pub async fn stamp(
        &self,
        cluster: ClusterId,
        broker: BrokerId,
    ) -> io::Result<Vec<DirectoryId>> {
        let (roots, found) = (&self.config.log_dirs, self.identities.clone());
        identity::claim(self.runtime, roots, found, cluster, broker).await
    }

    pub async fn mark_as_member(&self, cluster: &ClusterConfig) -> io::Result<()> {
        let contents = format!("{}\n", cluster.zookeeper).into_bytes();
        for root in &self.config.log_dirs {
            let path = root.join(MEMBER_FILE);
            match self.runtime.read_file(&path).await? {
                // A killed start may not have flushed it, nor the retirement of a local file.
                Some(found) if found == contents => self.runtime.flush_directory(root).await?,
                _ => self.runtime.replace_file(&path, contents.clone()).await?,
            }
        }
        Ok(())
    }

    /// Why used directories without a metadata file cannot be a single node's.
    pub async fn lack_of_metadata(&self) -> io::Result<io::Error> {
        if let Some((root, identity)) = self.known()
            && let Some(address) = self.runtime.read_file(&root.join(MEMBER_FILE)).await?
        {
            let problem = format!(
                "this directory belongs to broker {} of cluster {}, whose metadata is in ZooKeeper, \
                 but zookeeper.connect is not set. Set it; it was last {}",
                identity.broker,
                identity.cluster,
                String::from_utf8_lossy(&address).trim()
            );
            return Ok(invalid(root, problem));
        }
        let problem = "the file is missing, though the broker has run before. Restore it, or \
                       check that log.dirs names all of the broker's directories";
        Ok(invalid(&LocalStore::<R>::path(&self.config.log_dirs[0]), problem))
    }
}

impl LocalMetadata<'_> {
    pub fn image(&self, holder: BrokerId, config: &BrokerConfig) -> io::Result<ClusterImage> {
        let empty = ClusterImage::new(self.cluster, holder, config.settings.clone());
        let image = empty.restored(MetadataVersion(1), &self.changes).map_err(conflict)?;
        image.check_settings().map_err(conflict)?;
        Ok(image)
    }

    pub async fn digest<R: Runtime>(&self, runtime: &R) -> io::Result<String> {
        let contents = runtime.read_file(&LocalStore::<R>::path(self.home)).await?;
        Ok(STANDARD.encode(Sha256::digest(contents.unwrap_or_default())))
    }

    /// Keeps the file under a name that no start looks at.
    pub async fn retire<R: Runtime>(&self, runtime: &R) -> io::Result<()> {
        let path = LocalStore::<R>::path(self.home);
        runtime.rename(&path, &path.with_added_extension("imported")).await?;
        runtime.flush_directory(self.home).await
    }
}

pub(super) fn conflict(error: ConfigError) -> io::Error {
    io::Error::other(format!("a stored setting conflicts with this configuration: {error}"))
}
