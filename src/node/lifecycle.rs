//! Starts and stops a broker whose shards are running but empty. Runs on the first shard.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use super::admission::{self, Admitted};
use crate::controller::Command;
use crate::ids::{BrokerId, TopicId};
use crate::metadata::zookeeper::{Registry, ZooKeeper};
use crate::metadata::{Broker, ClusterImage, Endpoint};
use crate::peer::Credentials;
use crate::runtime::Runtime;
use crate::shard::{Joining, Shard};
use crate::storage::directory::{Catalog, DataDirectory};
use crate::storage::is_out_of_space;

/// Loads the metadata and recovers every partition. On return connections can be served.
/// `zookeeper` is for a configuration with a cluster.
pub async fn start<R: Runtime>(
    first: &Rc<Shard<R>>,
    endpoints: Vec<Endpoint>,
    zookeeper: Option<Rc<dyn ZooKeeper>>,
) -> io::Result<()> {
    load_and_recover(first, endpoints, zookeeper).await.map_err(with_advice)
}

/// A disk that the broker has filled itself still has its reserve. This is for one that has not.
pub(super) fn with_advice(error: io::Error) -> io::Error {
    if !is_out_of_space(&error) {
        return error;
    }
    let message = format!(
        "{error}. Nothing acknowledged is lost. Free some space on that disk or enlarge it, and \
         start again; a running broker can then delete records. Remove none of its files by hand, \
         except from set-aside/"
    );
    io::Error::new(error.kind(), message)
}

async fn load_and_recover<R: Runtime>(
    first: &Rc<Shard<R>>,
    endpoints: Vec<Endpoint>,
    zookeeper: Option<Rc<dyn ZooKeeper>>,
) -> io::Result<()> {
    let (runtime, config) = (&first.runtime, &first.config);
    let Some((cluster, zookeeper)) = config.cluster.clone().zip(zookeeper) else {
        let (image, mut me, store) = admission::alone(runtime, config, endpoints).await?;
        let registration = recover(first, image, &mut me, None).await?;
        let registered = first.control_alone(Box::new(store), registration).await;
        return registered.map_err(|refusal| io::Error::other(refusal.message));
    };
    let registry = Registry::new(zookeeper);
    let Admitted { image, mut me, credentials } =
        admission::admit(runtime, config, &registry, endpoints).await?;
    let registration = recover(first, image, &mut me, Some(credentials)).await?;
    first.join(Joining { config: cluster, registry, me, registration });
    Ok(())
}

/// Waits until the controller has taken this broker in, for which it must serve connections.
pub async fn ready<R: Runtime>(first: &Shard<R>) {
    first.registered().await;
}

/// Hands the partitions over, and leaves the data directories as a clean stop does. No request is
/// served afterwards.
pub async fn stop<R: Runtime>(first: &Rc<Shard<R>>) -> io::Result<()> {
    first.stop_control().await;
    let stopped = first.call_all(async |shard| shard.stop().await).await;
    stopped.into_iter().collect::<io::Result<()>>()?;
    if !first.call_all(async |shard| shard.awaits_a_witness()).await.contains(&true) {
        for root in &first.config.log_dirs {
            DataDirectory::forget_crash(&first.runtime, root).await?;
        }
    }
    Ok(())
}

/// Returns what the controller is to be told.
async fn recover<R: Runtime>(
    first: &Rc<Shard<R>>,
    image: ClusterImage,
    me: &mut Broker,
    credentials: Option<Credentials>,
) -> io::Result<Command> {
    let (runtime, run) = (&first.runtime, me.run());
    let mut directories = Vec::new();
    for (root, (_, run_number)) in first.config.log_dirs.iter().zip(&mut me.directories) {
        let holdings = Holdings { image: &image, broker: run.id };
        let directory = DataDirectory::open(runtime, root, first.shard_count(), &holdings).await?;
        *run_number = directory.run_number();
        directories.push(directory);
    }

    let directories: Arc<[DataDirectory]> = directories.into();
    let (shared, cleaned) = (directories.clone(), image.deleted_topics().collect());
    let recoveries = first.call_all(async move |shard| shard.recover(run, image, &shared).await);
    let recoveries = recoveries.await.into_iter().collect::<io::Result<Vec<_>>>()?;
    for (index, directory) in directories.iter().enumerate() {
        let found_unknown = recoveries.iter().any(|shard| shard.found_unknown[index]);
        directory.finish_recovery(runtime, found_unknown).await?;
    }
    first.call_all(async |shard| shard.start(credentials)).await;
    let damaged = recoveries.into_iter().flat_map(|shard| shard.damaged).collect();
    Ok(Command::Register { broker: me.clone(), damaged, cleaned })
}

/// What the metadata says that one broker holds.
struct Holdings<'a> {
    image: &'a ClusterImage,
    broker: BrokerId,
}

impl Catalog for Holdings<'_> {
    fn topic_id(&self, name: &str, partition: i32) -> Option<TopicId> {
        let topic = self.image.topic(name)?;
        topic.partition(partition)?.replicas.contains(&self.broker).then_some(topic.id)
    }

    fn was_deleted(&self, topic: TopicId) -> bool {
        self.image.was_deleted(topic)
    }
}
