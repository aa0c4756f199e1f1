//! Starts and stops a broker whose shards are running but empty. Runs on the first shard.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use crate::controller::Command;
use crate::ids::{BrokerId, ClusterId, Incarnation, TopicId};
use crate::metadata::{Broker, ClusterImage, Endpoint, LocalStore, Standing};
use crate::runtime::Runtime;
use crate::shard::Shard;
use crate::storage::directory::{Catalog, DataDirectory};
use crate::storage::identity::{self, Identity};
use crate::storage::layout::invalid;

const DEFAULT_BROKER_ID: BrokerId = BrokerId(1);

/// Loads the metadata and recovers every partition. On return clients can be served.
pub async fn start<R: Runtime>(first: &Rc<Shard<R>>, endpoints: Vec<Endpoint>) -> io::Result<()> {
    let runtime = &first.runtime;
    let image = load_metadata(first).await?;
    let earlier = image.broker(image.holder()).map_or(0, |it| it.incarnation.0);
    let broker = Broker {
        id: image.holder(),
        incarnation: Incarnation(earlier + 1),
        rack: first.config.rack.clone(),
        peer_endpoint: endpoints[0].clone(),
        endpoints,
        shards: first.shard_count(),
        directories: Vec::new(),
        standing: Standing::Live,
    };
    let cleaned = image.deleted_topics().collect();
    let mut directories = Vec::new();
    for root in &first.config.log_dirs {
        directories.push(DataDirectory::open(runtime, root, first.shard_count(), &image).await?);
    }

    let directories: Arc<[DataDirectory]> = directories.into();
    let (shared, broker_id) = (directories.clone(), image.holder());
    let recoveries =
        first.call_all(async move |shard| shard.recover(broker_id, image, &shared).await);
    let found_unknown = recoveries.await.into_iter().collect::<io::Result<Vec<_>>>()?;
    for (index, directory) in directories.iter().enumerate() {
        directory.finish_recovery(runtime, found_unknown.iter().any(|shard| shard[index])).await?;
    }
    first.call_all(async |shard| shard.start()).await;
    let restart = first.decide_here(move |controller| {
        controller.take_over(broker_id);
        controller.execute(Command::Register { broker, damaged: Vec::new(), cleaned })
    });
    restart.await.flatten().map(drop).map_err(|refusal| io::Error::other(refusal.message))
}

/// Leaves the data directories as a clean stop does. No request is served afterwards.
pub async fn stop<R: Runtime>(first: &Rc<Shard<R>>) -> io::Result<()> {
    first.stop_controller().await;
    first.call_all(async |shard| shard.stop().await).await.into_iter().collect()
}

/// Checks that the directories are this broker's, and hands their metadata to the controller.
async fn load_metadata<R: Runtime>(first: &Shard<R>) -> io::Result<ClusterImage> {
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
    let mut image = ClusterImage::new(cluster_id, id, config.settings.clone());
    let replayed = image.commit(&changes);
    replayed.and_then(|()| image.check_settings()).map_err(|error| {
        io::Error::other(format!("a stored setting conflicts with this configuration: {error}"))
    })?;
    identity::upgrade(runtime, &config.log_dirs, &mut identities).await?;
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
