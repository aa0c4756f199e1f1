//! Works out whose a broker's directories are, which id it has and which metadata it starts from.
//!
//! A start that is refused for its directories or its id has changed nothing on disk.

mod charter;
mod holdings;
mod seat;

use std::io;
use std::rc::Rc;
use std::time::Duration;

use holdings::Holdings;

use crate::config::{BrokerConfig, ClusterConfig};
use crate::ids::{BrokerId, ClusterId, DirectoryId, Incarnation};
use crate::metadata::zookeeper::{Charter, EnrolError, Registry, ZooKeeper, is_transient};
use crate::metadata::{Broker, ClusterImage, Endpoint, LocalStore, Standing};
use crate::peer::Credentials;
use crate::runtime::Runtime;

const RETRY_DELAY: Duration = Duration::from_millis(100);

/// A broker that holds its id in ZooKeeper, and has yet to register with the controller.
pub struct Admitted {
    pub image: ClusterImage,
    /// The run numbers of its directories are 0.
    pub me: Broker,
    pub credentials: Credentials,
}

/// Prepares the run of a single node. The run numbers of its directories are 0.
pub async fn alone<R: Runtime>(
    runtime: &R,
    config: &BrokerConfig,
    endpoints: Vec<Endpoint>,
) -> io::Result<(ClusterImage, Broker, LocalStore<R>)> {
    let holdings = Holdings::read(runtime, config).await?;
    let id = holdings.single_node_id();
    let (home, image) = match &holdings.local {
        Some(local) => (local.home, local.image(id, config)?),
        None if holdings.known().is_some() => return Err(holdings.lack_of_metadata().await?),
        None => {
            let cluster = ClusterId::generate(|| runtime.random());
            (&*config.log_dirs[0], ClusterImage::new(cluster, id, config.settings.clone()))
        }
    };
    holdings.upgrade().await?;
    // The metadata comes first, since a directory with only an identity would seem to have lost it.
    let store = LocalStore::create(runtime.clone(), home, &image).await?;
    let directories = holdings.stamp(image.cluster_id, id).await?;
    let incarnation = Incarnation(recorded_incarnation(&image, id).0 + 1);
    Ok((image, Broker { id, incarnation, ..newcomer(config, endpoints, directories) }, store))
}

/// Prepares the run of a cluster's broker, and founds the cluster if ZooKeeper has none.
pub async fn admit<R: Runtime>(
    runtime: &R,
    config: &BrokerConfig,
    registry: &Registry,
    endpoints: Vec<Endpoint>,
) -> io::Result<Admitted> {
    let cluster = config.cluster.as_ref().expect("the broker is one of a cluster");
    let holdings = Holdings::read(runtime, config).await?;
    let admission = Admission { runtime, config, cluster, registry, holdings };
    let charter = admission.settle_charter().await?;
    let newcomer = newcomer(config, endpoints, admission.holdings.directory_ids());
    let mut me = admission.take_seat(&charter, newcomer).await?;
    match admission.move_in(&charter, &mut me).await {
        Ok(image) => {
            let credentials =
                Credentials { cluster: charter.id, secret: charter.secret, run: me.run() };
            Ok(Admitted { image, me, credentials })
        }
        Err(error) => {
            _ = registry.withdraw(&me).await;
            Err(error)
        }
    }
}

/// The metadata that a start would find, and the broker's id. Changes nothing.
pub async fn recall<R: Runtime>(
    runtime: &R,
    config: &BrokerConfig,
    zookeeper: Option<Rc<dyn ZooKeeper>>,
) -> io::Result<(ClusterImage, BrokerId)> {
    let holdings = Holdings::read(runtime, config).await?;
    let unused = || io::Error::other("no broker has used these directories; check log.dirs");
    let (cluster_id, id) =
        (holdings.known().ok_or_else(unused)?.1.cluster, holdings.single_node_id());
    holdings.check(cluster_id, id)?;
    if let Some(local) = &holdings.local {
        return Ok((local.image(id, config)?, id));
    }
    let Some((cluster, zookeeper)) = config.cluster.as_ref().zip(zookeeper) else {
        return Err(holdings.lack_of_metadata().await?);
    };
    let registry = &Registry::new(zookeeper);
    let admission = Admission { runtime, config, cluster, registry, holdings };
    let charter = admission.patiently(async || registry.charter().await).await?;
    let charter = charter.filter(|charter| charter.id == cluster_id).ok_or_else(|| {
        let address = registry.address();
        io::Error::other(format!("{address} has no cluster {cluster_id}; check zookeeper.connect"))
    })?;
    Ok((admission.load(&charter, id).await?, id))
}

struct Admission<'a, R> {
    runtime: &'a R,
    config: &'a BrokerConfig,
    cluster: &'a ClusterConfig,
    registry: &'a Registry,
    holdings: Holdings<'a, R>,
}

impl<R: Runtime> Admission<'_, R> {
    /// Makes the directories those of `me`, who holds its seat.
    async fn move_in(&self, charter: &Charter, me: &mut Broker) -> io::Result<ClusterImage> {
        let image = self.load(charter, me.id).await?;
        image.check_settings().map_err(holdings::conflict)?;
        self.holdings.mark_as_member(self.cluster).await?;
        me.directories = before_first_run(self.holdings.stamp(charter.id, me.id).await?);
        self.patiently(async || match self.registry.stay_enrolled(me).await {
            Ok(()) => Ok(()),
            Err(EnrolError::Failed(error)) => Err(error),
            Err(EnrolError::Displaced(message)) => Err(io::Error::other(message)),
        })
        .await?;
        Ok(image)
    }

    async fn load(&self, charter: &Charter, holder: BrokerId) -> io::Result<ClusterImage> {
        let empty = ClusterImage::new(charter.id, holder, self.config.settings.clone());
        Ok(self.patiently(async || self.registry.catch_up(&empty).await).await?.unwrap_or(empty))
    }

    /// Repeats `step` while ZooKeeper is out of reach, up to the connection timeout.
    async fn patiently<T>(&self, step: impl AsyncFn() -> io::Result<T>) -> io::Result<T> {
        let timeout = self.cluster.zookeeper_connection_timeout;
        let deadline = self.runtime.now() + timeout;
        loop {
            match step().await {
                Err(error) if is_transient(&error) && self.runtime.now() >= deadline => {
                    let message = format!(
                        "{error}, after {} ms (zookeeper.connection.timeout.ms); check that it \
                         runs, and that zookeeper.connect is right",
                        timeout.as_millis()
                    );
                    return Err(io::Error::new(error.kind(), message));
                }
                Err(error) if is_transient(&error) => self.runtime.sleep(RETRY_DELAY).await,
                outcome => return outcome,
            }
        }
    }
}

/// This broker, still without its id and incarnation.
fn newcomer(
    config: &BrokerConfig,
    endpoints: Vec<Endpoint>,
    directories: Vec<DirectoryId>,
) -> Broker {
    let peer_listener = config.cluster.as_ref().map(|cluster| &cluster.peer_listener);
    let peer_endpoint = endpoints.iter().find(|it| Some(&it.listener) == peer_listener);
    Broker {
        id: BrokerId::NOBODY,
        incarnation: Incarnation(0),
        rack: config.rack.clone(),
        peer_endpoint: peer_endpoint.unwrap_or(&endpoints[0]).clone(),
        endpoints,
        shards: config.cpus.len(),
        directories: before_first_run(directories),
        standing: Standing::Live,
    }
}

fn before_first_run(directories: Vec<DirectoryId>) -> Vec<(DirectoryId, u64)> {
    directories.into_iter().map(|directory| (directory, 0)).collect()
}

fn recorded_incarnation(image: &ClusterImage, id: BrokerId) -> Incarnation {
    image.broker(id).map(|broker| broker.incarnation).unwrap_or_default()
}
