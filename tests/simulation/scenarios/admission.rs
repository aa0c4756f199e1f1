//! Which brokers a cluster takes in, under which id, and what becomes of their directories.

use std::cell::Cell;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use corelog::config::{BrokerConfig, Overrides};
use corelog::controller::{Command, Controller, NewTopic};
use corelog::ids::BrokerId;
use corelog::metadata::zookeeper::{Registry, Write};
use corelog::metadata::{Change, ClusterImage, Endpoint, MetadataStore};
use corelog::node::admission::{self, Admitted};
use corelog::peer;
use corelog::runtime::{Budget, Runtime};
use corelog::transport::FrameReader;
use futures_lite::FutureExt;
use futures_util::future::join_all;

use super::registry::{SESSION_TIMEOUT, SETTINGS};
use crate::machine::zookeeper::{ADDRESS, Ensemble};
use crate::machine::{Disk, Machine, Process, Step, World, simulate};

const ROOTS: [&str; 2] = ["/data", "/more"];
const PORT: u16 = 9092;

/// A machine on which only a broker's admission runs.
struct Host {
    world: Rc<World>,
    disk: Rc<Disk>,
    name: &'static str,
    advertised: &'static str,
    config: BrokerConfig,
    process: Cell<Process>,
}

impl Host {
    fn new(world: &Rc<World>, name: &'static str, id: Option<i32>) -> Self {
        let mut config =
            BrokerConfig::load(None, &[format!("zookeeper.connect={ADDRESS}")]).unwrap().0;
        (config.broker_id, config.log_dirs) = (id.map(BrokerId), ROOTS.map(PathBuf::from).into());
        let disk = Rc::<Disk>::default();
        ROOTS.iter().for_each(|root| disk.make_directories(root));
        let process = Cell::new(world.new_process());
        Self { world: world.clone(), disk, name, advertised: name, config, process }
    }

    fn kill(&self) {
        self.world.kill(self.process.get());
        self.world.network.close_all(self.name);
    }

    fn boot(&self) -> (Machine, Vec<Endpoint>) {
        self.kill();
        self.process.set(self.world.new_process());
        self.world.boot(self.name, self.process.get());
        let (world, disk, process) = (self.world.clone(), self.disk.clone(), self.process.get());
        let endpoint =
            Endpoint { listener: "PLAINTEXT".into(), host: self.advertised.into(), port: PORT };
        (Machine { world, disk, process }, vec![endpoint])
    }

    async fn admit(&self, ensemble: &Rc<Ensemble>) -> io::Result<Admitted> {
        let (machine, endpoints) = self.boot();
        let registry = Registry::new(ensemble.client(self.name, machine.process, SESSION_TIMEOUT));
        let admission = admission::admit(&machine, &self.config, &registry, endpoints);
        self.world.expect("an admission", admission).await
    }

    /// Checks that nothing changes, on disk or in ZooKeeper.
    async fn refusal(&self, ensemble: &Rc<Ensemble>) -> String {
        let before = (self.files(), ensemble.znodes());
        let error = self.admit(ensemble).await.err().expect("it is refused");
        assert!((self.files(), ensemble.znodes()) == before, "{error}");
        error.to_string()
    }

    fn files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let paths = ROOTS.iter().flat_map(|root| self.disk.walk(root));
        paths.map(|path| (path.clone(), self.disk.read(path))).collect()
    }

    /// Answers other brokers' greetings, as a running broker does.
    fn listen(&self, admitted: &Admitted) {
        let (world, disk, process) = (self.world.clone(), self.disk.clone(), self.process.get());
        let (machine, credentials) =
            (Machine { world, disk, process }, admitted.credentials.clone());
        self.world.network.listen(self.name, PORT, move |socket| {
            let (runtime, credentials) = (machine.clone(), credentials.clone());
            machine.spawn(async move {
                let (mut reader, budget) = (FrameReader::default(), Budget::new(1 << 20));
                let length = reader.length(&socket, 1 << 20).await.unwrap();
                let body = reader.body(&socket, length, &budget, |time| runtime.sleep(time)).await;
                _ = peer::answer(&runtime, &credentials, socket, reader, body.unwrap().0).await;
            });
        });
    }

    /// Runs as a single node that makes a topic with a setting, and reserves producer ids.
    async fn run_alone(&self, topic: &str) -> io::Result<ClusterImage> {
        let ((machine, endpoints), mut config) = (self.boot(), self.config.clone());
        config.cluster = None;
        let (image, broker, mut store) = admission::alone(&machine, &config, endpoints).await?;
        let random = || self.world.random();
        let mut controller = Controller::new(image, &config, &random, 0);
        let overrides = Overrides::from([("retention.ms".into(), "7".into())]);
        for command in [
            Command::Register { broker, damaged: Vec::new(), cleaned: Vec::new() },
            Command::CreateTopic(NewTopic { overrides, ..NewTopic::with_defaults(topic.into()) }),
            Command::ReserveProducerIds,
        ] {
            controller.execute(command).unwrap();
        }
        let (changes, after) = controller.finish().unwrap();
        store.commit(&changes, &after).await.unwrap();
        Ok(after)
    }
}

fn scene(seeds: u64, test: impl AsyncFn(&Rc<World>, &Rc<Ensemble>) + Copy + 'static) {
    for seed in 0..seeds {
        simulate(seed, async move |world| test(&world, &Ensemble::new(&world)).await);
    }
}

#[track_caller]
fn assert_says(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn fresh_brokers_that_race_found_one_cluster_and_keep_distinct_ids() {
    scene(40, async |world, ensemble| {
        ensemble.write_failure_odds.set(4);
        ensemble.lag.set(Duration::from_millis(100));
        let hosts = ["a", "b", "c"].map(|name| Host::new(world, name, None));
        let admit_all =
            || join_all(hosts.iter().map(async |host| host.admit(ensemble).await.unwrap()));
        let (first, second) = (admit_all().await, admit_all().await);
        let mut ids: Vec<_> = first.iter().map(|it| it.me.id.0).collect();
        ids.sort();
        assert_eq!(ids, [1001, 1002, 1003]);
        let cluster = ensemble.image(&SETTINGS).unwrap().cluster_id;
        for (before, after) in first.iter().zip(&second) {
            assert_eq!((before.credentials.cluster, after.image.cluster_id), (cluster, cluster));
            assert_eq!(
                (before.me.id, &before.me.directories),
                (after.me.id, &after.me.directories)
            );
            assert!(before.me.incarnation < after.me.incarnation);
        }
    });
}

#[test]
fn a_stopped_brokers_id_is_not_given_to_a_new_one() {
    scene(1, async |world, ensemble| {
        let old = Host::new(world, "old", None);
        let Admitted { mut image, me, .. } = old.admit(ensemble).await.unwrap();
        let registry = Registry::new(ensemble.client("test", world.new_process(), SESSION_TIMEOUT));
        let mandate = registry.claim(Default::default(), &me).await.unwrap().unwrap();
        let changes = [Change::SetBroker(me.into())];
        image.commit(&changes).unwrap();
        mandate.store().commit(&changes, &image).await.unwrap();
        ensemble.expire("old");
        assert_eq!(Host::new(world, "new", None).admit(ensemble).await.unwrap().me.id.0, 1002);
    });
}

#[test]
fn a_start_waits_for_zookeeper_but_not_for_ever() {
    scene(1, async |world, ensemble| {
        let (host, began) = (Host::new(world, "a", None), world.now());
        ensemble.set_down(true);
        assert_says(&host.refusal(ensemble).await, &[ADDRESS, "zookeeper.connection.timeout.ms"]);
        assert_eq!((world.now() - began).as_secs(), 18);
        let recover = async {
            world.sleep(Duration::from_secs(10)).await;
            ensemble.set_down(false);
        };
        futures_lite::future::zip(host.admit(ensemble), recover).await.0.unwrap();
    });
}

#[test]
fn a_clusters_directories_need_their_own_zookeeper_and_id() {
    scene(1, async |world, ensemble| {
        let (mut host, other) = (Host::new(world, "a", Some(1)), Ensemble::new(world));
        let ours = host.admit(ensemble).await.unwrap().image.cluster_id.to_string();
        assert_says(&host.refusal(&other).await, &[&ours, "holds no cluster"]);
        let theirs = Host::new(world, "b", None).admit(&other).await.unwrap().image.cluster_id;
        assert_says(
            &host.refusal(&other).await,
            &[&ours, &theirs.to_string(), "zookeeper.connect"],
        );
        let error = host.run_alone("t").await.unwrap_err().to_string();
        assert_says(&error, &[&ours, "zookeeper.connect is not set", ADDRESS]);
        host.config.broker_id = Some(BrokerId(2));
        assert_says(&host.refusal(ensemble).await, &["set broker.id=1"]);

        let (path, data) = ("/apps/kafka/corelog/cluster".into(), br#"{"layout":2}"#.into());
        let upgrade = Write::Set { path, data, version: None };
        ensemble.replace(ensemble.znodes().after(0, &[upgrade]).unwrap());
        assert_says(&host.refusal(ensemble).await, &["layout 2", "newer release"]);
    });
}

#[test]
fn a_single_node_becomes_a_cluster_wherever_its_start_is_cut_off() {
    scene(60, async |world, ensemble| {
        let host = Host::new(world, "a", None);
        let alone = host.run_alone("t").await.unwrap();
        ensemble.write_failure_odds.set(5);
        for _ in 0..3 {
            let crash = host.disk.steps(&Step::ALL, world.between(1..=14));
            let crash = crash.or(world.pause(Duration::from_millis(500)));
            crash.or(async { _ = host.admit(ensemble).await.unwrap() }).await;
            host.kill();
            if world.one_in(2) {
                host.disk.cut_power(world);
            }
        }
        let Admitted { image, me, .. } = host.admit(ensemble).await.unwrap();
        assert_eq!((image.cluster_id, image.as_changes()), (alone.cluster_id, alone.as_changes()));
        let before = alone.broker(me.id).unwrap();
        assert!(me.incarnation > before.incarnation && me.directories == before.directories);
        host.disk.cut_power(world);
        assert_eq!(host.disk.find("/data", "imported").len(), 1);
        assert_says(&host.run_alone("u").await.unwrap_err().to_string(), &["zookeeper.connect"]);
    });
}

#[test]
fn a_single_node_is_refused_by_another_cluster_and_by_its_own_stale_import() {
    scene(1, async |world, ensemble| {
        let (host, other) = (Host::new(world, "a", None), Ensemble::new(world));
        let ours = host.run_alone("t").await.unwrap().cluster_id.to_string();
        let theirs = Host::new(world, "b", None).admit(&other).await.unwrap().image.cluster_id;
        let parts = [&ours, &theirs.to_string(), "start this broker first", "chroot"];
        assert_says(&host.refusal(&other).await, &parts);

        host.disk.fail_writes("cluster.zookeeper", 1);
        assert!(host.admit(ensemble).await.is_err());
        host.run_alone("u").await.unwrap();
        assert_says(&host.refusal(ensemble).await, &["has changed since"]);
        let image = host.admit(&Ensemble::new(world)).await.unwrap().image;
        assert_eq!(image.topics().count(), 2);
    });
}

#[test]
fn an_id_in_use_is_refused_at_once_if_its_holder_answers_and_else_after_a_session() {
    scene(5, async |world, ensemble| {
        let (holder, twin) = (Host::new(world, "a", Some(1)), Host::new(world, "b", Some(1)));
        holder.listen(&holder.admit(ensemble).await.unwrap());
        for is_reachable in [true, false] {
            let began = world.now();
            assert_says(&twin.refusal(ensemble).await, &["broker.id 1 is in use", "a:9092"]);
            assert_eq!(world.now() - began < SESSION_TIMEOUT, is_reachable);
            world.network.cut("b", "a");
        }
    });
}

#[test]
fn a_copied_file_does_not_displace_the_broker_whose_address_it_advertises() {
    scene(5, async |world, ensemble| {
        let holder = Host::new(world, "a", Some(1));
        holder.listen(&holder.admit(ensemble).await.unwrap());
        let twin = Host { advertised: "a", ..Host::new(world, "b", Some(1)) };
        assert_says(&twin.refusal(ensemble).await, &["broker.id 1 is in use", "a:9092"]);
    });
}

#[test]
fn a_dead_holder_is_replaced_at_once_only_by_its_own_address_or_directories() {
    scene(5, async |world, ensemble| {
        let first = Host::new(world, "a", Some(1));
        first.admit(ensemble).await.unwrap();
        first.kill();
        let emptied = Host::new(world, "a", Some(1));
        let moved = Host { disk: emptied.disk.clone(), ..Host::new(world, "b", Some(1)) };
        for (host, at_once) in
            [(emptied, true), (moved, true), (Host::new(world, "c", Some(1)), false)]
        {
            let began = world.now();
            host.admit(ensemble).await.unwrap();
            assert_eq!(world.now() - began < SESSION_TIMEOUT, at_once, "{}", host.name);
            host.kill();
        }
    });
}
