//! Starts and stops a broker whose shards are running but empty. Runs on the first shard.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use crate::ids::{BrokerId, ClusterId, TopicId};
use crate::metadata::{Broker, ClusterImage, Endpoint, LocalStore};
use crate::runtime::Runtime;
use crate::shard::Shard;
use crate::storage::directory::{Catalog, DataDirectory};
use crate::storage::identity::{self, Identity};
use crate::storage::layout::invalid;

const DEFAULT_BROKER_ID: BrokerId = BrokerId(1);

/// Loads the metadata and recovers every partition. On return clients can be served.
pub async fn start<R: Runtime>(first: &Rc<Shard<R>>, endpoints: Vec<Endpoint>) -> io::Result<()> {
    let runtime = &first.runtime;
    let image = load_metadata(first, endpoints).await?;
    let mut directories = Vec::new();
    for root in &first.config.log_dirs {
        directories.push(DataDirectory::open(runtime, root, first.shard_count(), &image).await?);
    }

    let directories: Arc<[DataDirectory]> = directories.into();
    let (shared, broker_id) = (directories.clone(), image.controller);
    let recoveries =
        first.call_all(async move |shard| shard.recover(broker_id, image, &shared).await);
    let found_unknown = recoveries.await.into_iter().collect::<io::Result<Vec<_>>>()?;
    for (index, directory) in directories.iter().enumerate() {
        directory.finish_recovery(runtime, found_unknown.iter().any(|shard| shard[index])).await?;
    }
    first.call_all(async |shard| shard.start()).await;
    let restart = first.decide(move |controller| {
        controller.forget_deleted_topics();
        controller.broker_restarted(broker_id);
    });
    restart.await.map_err(|refusal| io::Error::other(refusal.message))
}

/// Leaves the data directories as a clean stop does. No request is served afterwards.
pub async fn stop<R: Runtime>(first: &Rc<Shard<R>>) -> io::Result<()> {
    first.stop_controller().await;
    first.call_all(async |shard| shard.stop().await).await.into_iter().collect()
}

/// Checks that the directories are this broker's, and hands their metadata to the controller.
async fn load_metadata<R: Runtime>(
    first: &Shard<R>,
    endpoints: Vec<Endpoint>,
) -> io::Result<ClusterImage> {
    let (runtime, config) = (&first.runtime, &first.config);
    let mut identities = Vec::new();
    let mut stored = None;
    for root in &config.log_dirs {
        identities.push(Identity::read(runtime, root).await?);
        if let Some(metadata) = LocalStore::read(runtime, root).await?
            && let Some((other, _)) = stored.replace((root, metadata))
        {
            let problem =
                format!("{} holds a broker's metadata too; check log.dirs", other.display());
            return Err(invalid(&LocalStore::<R>::path(root), problem));
        }
    }
    let known = identities.iter().flatten().next();
    let (home, (cluster_id, changes)) = match stored {
        Some(stored) => stored,
        None if known.is_some() => {
            let problem = "the file is missing, though the broker has run before. Restore it, or \
                           check that log.dirs names all of the broker's directories";
            return Err(invalid(&LocalStore::<R>::path(&config.log_dirs[0]), problem));
        }
        None => (&config.log_dirs[0], (ClusterId::generate(|| runtime.random()), Vec::new())),
    };

    let id = config.broker_id.or(known.map(|known| known.broker)).unwrap_or(DEFAULT_BROKER_ID);
    let broker = Broker { id, rack: config.rack.clone(), endpoints };
    let mut image = ClusterImage::new(cluster_id, id, vec![broker], config.settings.clone());
    let replayed = changes.iter().try_for_each(|change| image.apply(change));
    replayed.and_then(|()| image.check_settings()).map_err(|error| {
        io::Error::other(format!("a stored setting conflicts with this configuration: {error}"))
    })?;
    // The metadata comes first, since a directory with only an identity would seem to have lost it.
    first.host_controller(Box::new(LocalStore::create(runtime.clone(), home, &image).await?));
    identity::claim(runtime, &config.log_dirs, identities, cluster_id, id).await?;
    Ok(image)
}

impl Catalog for ClusterImage {
    fn topic_id(&self, name: &str, partition: i32) -> Option<TopicId> {
        self.topic(name).filter(|topic| topic.partition(partition).is_some()).map(|topic| topic.id)
    }

    fn was_deleted(&self, topic: TopicId) -> bool {
        self.was_deleted(topic)
    }
}
