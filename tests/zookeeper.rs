//! The real client against the installed ZooKeeper.

mod common;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corelog::cli::cluster::zookeeper::Server;
use corelog::config::BrokerConfig;
use corelog::ids::{BrokerId, ClusterId, Incarnation, LeaderEpoch, ProducerId, TopicId};
use corelog::metadata::zookeeper::{self, Charter, Mandate, Registry, is_transient};
use corelog::metadata::{Change, ClusterImage, PartitionState, StoreError, TopicDefinition};
use corelog::peer::Secret;
use tempfile::TempDir;
use tokio::net::TcpStream;

use common::broker;

/// Less than the longest session that a test asks for.
const PATIENCE: Duration = Duration::from_secs(45);

fn start() -> (Server, TempDir) {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    let directory = TempDir::new().unwrap();
    (Server::start(port, directory.path()).unwrap(), directory)
}

fn connect(address: SocketAddr, session_ms: u32) -> Registry {
    let settings = [
        format!("zookeeper.connect={address}/apps/kafka"),
        format!("zookeeper.session.timeout.ms={session_ms}"),
    ];
    let cluster = BrokerConfig::load(None, &settings).unwrap().0.cluster.unwrap();
    Registry::new(Rc::new(zookeeper::connect(&cluster).unwrap()))
}

async fn eventually<T>(attempt: impl AsyncFn() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = attempt().await {
            return value;
        }
        assert!(Instant::now() < deadline, "it never succeeds");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn found(registry: &Registry) -> ClusterImage {
    let (id, settings) =
        (ClusterId::generate(|| 1), BrokerConfig::load(None, &[]).unwrap().0.settings);
    let empty = ClusterImage::new(id, BrokerId::NOBODY, settings);
    let charter = Charter { id, secret: Secret::generate(|| 2), imported: None };
    eventually(async || registry.found(&charter, &empty, Incarnation(0), 0).await.ok()).await;
    empty
}

async fn take_over(registry: &Registry, id: i32) -> Mandate {
    eventually(async || {
        registry.claim(registry.reign().await.ok()?.epoch, &broker(id)).await.ok()?
    })
    .await
}

async fn commit(
    mandate: &Mandate,
    image: &mut ClusterImage,
    changes: &[Change],
) -> Result<(), StoreError> {
    let mut after = image.clone();
    after.commit(changes).unwrap();
    mandate.store().commit(changes, &after).await.map(|()| *image = after)
}

fn reserve(end: i64) -> [Change; 1] {
    [Change::ReserveProducerIds(ProducerId(end))]
}

async fn assert_stored(registry: &Registry, empty: &ClusterImage, expected: &ClusterImage) {
    let stored = eventually(async || registry.catch_up(empty).await.ok()).await.unwrap();
    assert!(stored.version == expected.version && stored.as_changes() == expected.as_changes());
}

#[tokio::test]
async fn a_later_claim_fences_the_controller() {
    let (server, _directory) = start();
    let [first, second] = [(); 2].map(|()| connect(server.address(), 6000));
    let empty = found(&first).await;
    let (old, mut image) = (take_over(&first, 1).await, empty.clone());
    commit(&old, &mut image, &reserve(1)).await.unwrap();
    let new = take_over(&second, 2).await;
    assert!(first.claim(old.epoch(), &broker(1)).await.unwrap().is_none());
    assert!(matches!(old.pulse().await, Err(StoreError::Deposed)));
    assert!(matches!(commit(&old, &mut image, &reserve(2)).await, Err(StoreError::Deposed)));
    commit(&new, &mut image, &reserve(3)).await.unwrap();
    assert_stored(&first, &empty, &image).await;
    assert_eq!(first.reign().await.unwrap().holder, Some(broker(2)));
}

#[tokio::test]
async fn a_commit_and_a_snapshot_hold_200_000_partitions() {
    let (server, _directory) = start();
    let registry = connect(server.address(), 30_000);
    let empty = found(&registry).await;
    // Random numbers keep it above ZooKeeper's limit once it is compressed.
    let mut rng = fastrand::Rng::with_seed(1);
    let topics = ["a", "b"].map(|name| {
        let id = TopicId::generate(|| rng.u64(..));
        let partition = |_| PartitionState {
            leader_epoch: LeaderEpoch(rng.i32(0..1 << 28)),
            ..PartitionState::new([1, 2, 3].map(BrokerId)[..].into(), rng.u32(..))
        };
        Change::CreateTopic(Arc::new(TopicDefinition {
            id,
            name: name.into(),
            overrides: Default::default(),
            reuses_name: false,
            created_at_ms: 0,
            takes_default_factor: false,
            partitions: (0..100_000).map(partition).collect(),
        }))
    });
    let (mandate, mut image) = (take_over(&registry, 1).await, empty.clone());
    commit(&mandate, &mut image, &topics).await.unwrap();
    assert_stored(&registry, &empty, &image).await;
    mandate.pulse().await.unwrap();
    assert_stored(&registry, &empty, &image).await;
}

#[tokio::test]
async fn work_goes_on_after_a_restart_but_not_after_a_loss_of_data() {
    let (server, directory) = start();
    let (address, registry) = (server.address(), connect(server.address(), 2000));
    let empty = found(&registry).await;
    let (mandate, mut image) = (take_over(&registry, 1).await, empty.clone());
    commit(&mandate, &mut image, &reserve(1)).await.unwrap();
    drop(server);
    assert!(is_transient(&registry.reign().await.unwrap_err()));

    let server = Server::start(address.port(), directory.path()).unwrap();
    eventually(async || mandate.pulse().await.ok()).await;
    commit(&mandate, &mut image, &reserve(2)).await.unwrap();
    assert_stored(&registry, &empty, &image).await;

    drop(server);
    let _server = Server::start(address.port(), &directory.path().join("empty")).unwrap();
    let error =
        eventually(async || registry.reign().await.err().filter(|it| !is_transient(it))).await;
    assert!(error.to_string().contains("lost its data"), "{error}");
}

#[tokio::test]
async fn an_expired_session_is_replaced_and_a_closed_one_ends_at_once() {
    let (server, _directory) = start();
    let direct = connect(server.address(), 60_000);
    found(&direct).await;
    let door = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let relayed = connect(door.local_addr().unwrap(), 1000);
    let relay = async || loop {
        let (mut near, _) = door.accept().await.unwrap();
        let mut far = TcpStream::connect(server.address()).await.unwrap();
        _ = tokio::io::copy_bidirectional(&mut near, &mut far).await;
    };
    let ids = async |registry: &Registry| {
        Some(Vec::from_iter(registry.members().await.ok()?.iter().map(|it| it.id.0)))
    };
    for _ in 0..2 {
        let enrol = async || {
            relayed.stay_enrolled(&broker(1)).await.ok()?;
            ids(&direct).await.filter(|ids| ids == &[1])
        };
        futures_lite::future::or(eventually(enrol), relay()).await;
        eventually(async || ids(&direct).await.filter(Vec::is_empty)).await;
    }

    eventually(async || direct.stay_enrolled(&broker(2)).await.ok()).await;
    drop(direct);
    let witness = connect(server.address(), 6000);
    eventually(async || ids(&witness).await.filter(Vec::is_empty)).await;
}
