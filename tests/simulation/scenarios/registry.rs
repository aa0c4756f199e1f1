//! The metadata in ZooKeeper: fencing, unknown outcomes, snapshots, and readers that race with them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use corelog::config::{BrokerConfig, Settings};
use corelog::ids::{BrokerId, ClusterId, ControllerEpoch, Incarnation, MetadataVersion, TopicId};
use corelog::metadata::zookeeper::{Charter, EnrolError, Mandate, Registry, Write, is_transient};
use corelog::metadata::{Broker, Change, ClusterImage, StoreError, Tombstone};
use corelog::peer::Secret;
use futures_util::future::{join, join_all};

use crate::common::broker;
use crate::machine::zookeeper::{Ensemble, Fate};
use crate::machine::{World, simulate};

pub const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
const LOG: &str = "/apps/kafka/corelog/log";
/// It compresses to more than one multi may hold.
const LARGE: usize = 800 << 10;

pub static SETTINGS: LazyLock<Arc<Settings>> =
    LazyLock::new(|| BrokerConfig::load(None, &[]).unwrap().0.settings);

struct Scene {
    world: Rc<World>,
    ensemble: Rc<Ensemble>,
    empty: ClusterImage,
}

fn scene(seeds: u64, test: impl AsyncFn(&Scene) + Copy + 'static) {
    for seed in 0..seeds {
        simulate(seed, async move |world| {
            let (ensemble, id) = (Ensemble::new(&world), ClusterId::generate(|| 1));
            let empty = ClusterImage::new(id, BrokerId::NOBODY, SETTINGS.clone());
            let scene = Scene { world, ensemble, empty };
            scene.found(&scene.empty).await;
            test(&scene).await;
        });
    }
}

impl Scene {
    fn registry(&self, host: &str) -> Registry {
        Registry::new(self.ensemble.client(host, self.world.new_process(), SESSION_TIMEOUT))
    }

    async fn found(&self, image: &ClusterImage) {
        let charter =
            Charter { id: image.cluster_id, secret: Secret::generate(|| 2), imported: None };
        self.registry("founder").found(&charter, image, Incarnation(0), 0).await.unwrap();
    }

    async fn take_over(&self, id: i32) -> Mandate {
        let registry = self.registry(&format!("broker-{id}"));
        registry.charter().await.unwrap();
        let epoch = registry.reign().await.unwrap().epoch;
        registry.claim(epoch, &broker(id)).await.unwrap().unwrap()
    }

    fn stored(&self) -> ClusterImage {
        self.ensemble.image(&SETTINGS).unwrap()
    }

    /// A commit that leaves a lasting mark, and has about `bytes` that the next one replaces.
    fn draft(&self, before: &ClusterImage, bytes: usize) -> (Vec<Change>, ClusterImage) {
        let mut rng = fastrand::Rng::with_seed(self.world.random());
        let rack = Some((0..bytes).map(|_| rng.alphanumeric()).collect());
        let topic = TopicId::generate(|| self.world.random());
        let mark = Tombstone {
            topic,
            name: "t".into(),
            holders: [BrokerId(1)][..].into(),
            cleaned_at_ms: 0,
        };
        let changes = vec![
            Change::SetTombstone(mark),
            Change::SetBroker(Broker { rack, ..broker(9) }.into()),
        ];
        let mut after = before.clone();
        after.commit(&changes).unwrap();
        (changes, after)
    }

    async fn commit(
        &self,
        mandate: &Mandate,
        image: &mut ClusterImage,
        bytes: usize,
    ) -> Result<(), StoreError> {
        let (changes, after) = self.draft(image, bytes);
        mandate.store().commit(&changes, &after).await.map(|()| *image = after)
    }
}

fn is_same(one: &ClusterImage, other: &ClusterImage) -> bool {
    one.version == other.version && one.as_changes() == other.as_changes()
}

#[test]
fn of_several_claims_one_wins_and_deposes_the_last_holder() {
    scene(20, async |scene| {
        let (old, mut image) = (scene.take_over(1).await, scene.empty.clone());
        scene.commit(&old, &mut image, 0).await.unwrap();
        let claim =
            async |id| scene.registry("rival").claim(old.epoch(), &broker(id)).await.unwrap();
        let claims = join_all([2, 3, 4].map(claim)).await;
        assert_eq!(claims.iter().flatten().count(), 1);
        assert!(matches!(old.pulse().await, Err(StoreError::Deposed)));
        assert!(matches!(scene.commit(&old, &mut image, 0).await, Err(StoreError::Deposed)));
        assert!(is_same(&scene.stored(), &image));
    });
}

#[test]
fn a_commit_takes_one_call_and_a_pulse_shows_in_the_reign() {
    scene(1, async |scene| {
        let (mandate, mut image) = (scene.take_over(1).await, scene.empty.clone());
        scene.commit(&mandate, &mut image, 0).await.unwrap();
        scene.ensemble.calls.set(0);
        scene.commit(&mandate, &mut image, 1000).await.unwrap();
        assert_eq!(scene.ensemble.calls.get(), 1);
        let watcher = scene.registry("watcher");
        let before = watcher.reign().await.unwrap();
        mandate.pulse().await.unwrap();
        assert_ne!(watcher.reign().await.unwrap().pulse, before.pulse);
        assert_eq!((before.epoch, before.holder), (ControllerEpoch(1), Some(broker(1))));
    });
}

#[test]
fn a_claim_of_unknown_outcome_gives_exactly_one_mandate() {
    scene(30, async |scene| {
        let registry = scene.registry("broker");
        scene.ensemble.fail_write(0, scene.world.pick(&[Fate::Lost, Fate::Made, Fate::Delayed]));
        let mut mandates = Vec::new();
        for _ in 0..3 {
            mandates.extend(registry.claim(ControllerEpoch(0), &broker(1)).await.unwrap_or(None));
            scene.world.pause(SESSION_TIMEOUT).await;
        }
        let [mandate] = &mandates[..] else { panic!("{} mandates", mandates.len()) };
        mandate.pulse().await.unwrap();
    });
}

#[test]
fn a_cut_off_commit_counts_whole_or_not_at_all_and_never_after_the_next_claim() {
    scene(18, async |scene| {
        let (first, mut image) = (scene.take_over(1).await, scene.empty.clone());
        let (changes, after) = scene.draft(&image, LARGE);
        let fate = scene.world.pick(&[Fate::Lost, Fate::Made, Fate::Delayed]);
        scene.ensemble.fail_write(scene.world.pick(&[0, 1, 2, 2]), fate);
        assert!(matches!(first.store().commit(&changes, &after).await, Err(StoreError::Failed(_))));
        assert!(scene.commit(&first, &mut image, 0).await.is_err());

        let second = scene.take_over(1).await;
        let mut image = scene.stored();
        assert!(is_same(&image, &scene.empty) || is_same(&image, &after));
        scene.world.sleep(SESSION_TIMEOUT).await;
        scene.commit(&second, &mut image, LARGE).await.unwrap();
        second.pulse().await.unwrap();
        assert!(is_same(&scene.stored(), &image));
        assert_eq!(scene.ensemble.znodes().children(LOG).len(), 2, "only the snapshot's parts");
    });
}

#[test]
fn the_log_stays_short_with_or_without_pulses() {
    scene(1, async |scene| {
        let (mandate, mut image) = (scene.take_over(1).await, scene.empty.clone());
        for (commits, pulses, longest) in [(700, true, 500), (2100, false, 2000)] {
            for _ in 0..commits {
                scene.commit(&mandate, &mut image, 0).await.unwrap();
                if pulses {
                    mandate.pulse().await.unwrap();
                }
            }
            assert!(scene.ensemble.znodes().children(LOG).len() < longest);
            assert!(is_same(&scene.stored(), &image));
        }
    });
}

#[test]
fn a_reader_reads_only_what_it_lacks_and_notices_a_hole() {
    scene(1, async |scene| {
        let (mandate, mut image) = (scene.take_over(1).await, scene.empty.clone());
        for _ in 0..20 {
            scene.commit(&mandate, &mut image, 0).await.unwrap();
        }
        let (reader, behind) = (scene.registry("reader"), image.clone());
        scene.commit(&mandate, &mut image, 0).await.unwrap();
        scene.ensemble.calls.set(0);
        assert!(is_same(&reader.catch_up(&behind).await.unwrap().unwrap(), &image));
        assert_eq!(scene.ensemble.calls.get(), 3, "a sync, the head and one commit");
        assert!(reader.catch_up(&image).await.unwrap().is_none());

        let hole = Write::Delete { path: format!("{LOG}/7") };
        scene.ensemble.replace(scene.ensemble.znodes().after(0, &[hole]).unwrap());
        let error = reader.catch_up(&scene.empty).await.unwrap_err().to_string();
        assert!(error.contains("log/7") && error.contains("missing"), "{error}");
    });
}

#[test]
fn nothing_is_written_to_a_cluster_that_has_taken_the_place_of_ours() {
    scene(1, async |scene| {
        let old = scene.take_over(1).await;
        scene.ensemble.replace(Default::default());
        let other =
            ClusterImage::new(ClusterId::generate(|| 5), BrokerId::NOBODY, SETTINGS.clone());
        scene.found(&other).await;
        assert_eq!(scene.take_over(2).await.epoch(), old.epoch());
        let before = scene.ensemble.znodes();
        assert!(old.pulse().await.is_err());
        assert!(scene.commit(&old, &mut scene.empty.clone(), 0).await.is_err());
        assert!(scene.registry("reader").catch_up(&scene.empty).await.is_err());
        assert!(scene.ensemble.znodes() == before);
    });
}

#[test]
fn a_broker_stays_enrolled_until_a_later_run_has_its_id() {
    scene(5, async |scene| {
        let (registry, me) = (scene.registry("first"), broker(1));
        registry.stay_enrolled(&me).await.unwrap();
        scene.ensemble.set_cut_off("first", true);
        scene.world.sleep(SESSION_TIMEOUT).await;
        let rival = scene.registry("second");
        assert_eq!(rival.members().await.unwrap(), []);
        scene.ensemble.set_cut_off("first", false);
        while registry.stay_enrolled(&me).await.is_err() {}
        assert_eq!(rival.members().await.unwrap(), [broker(1)]);

        let later = Broker { incarnation: Incarnation(2), ..broker(1) };
        rival.stay_enrolled(&later).await.unwrap();
        assert!(matches!(registry.stay_enrolled(&me).await, Err(EnrolError::Displaced(_))));
        registry.withdraw(&me).await.unwrap();
        assert_eq!(rival.members().await.unwrap(), std::slice::from_ref(&later));
        rival.withdraw(&later).await.unwrap();
        assert_eq!(rival.members().await.unwrap(), []);
    });
}

/// Each version as it was first acknowledged or read.
#[derive(Default)]
struct Ledger(RefCell<BTreeMap<MetadataVersion, ClusterImage>>);

impl Ledger {
    fn newest(&self) -> MetadataVersion {
        self.0.borrow().keys().last().copied().unwrap_or_default()
    }

    fn enter(&self, image: &ClusterImage) {
        let mut images = self.0.borrow_mut();
        assert!(is_same(images.entry(image.version).or_insert_with(|| image.clone()), image));
        assert_eq!(image.deleted_topics().count() as u64, image.version.0);
    }

    async fn catch_up(&self, registry: &Registry, image: &mut ClusterImage) -> Option<()> {
        let known = self.newest();
        let newer = registry.catch_up(image).await;
        let newer = newer.inspect_err(|error| assert!(is_transient(error), "{error}"));
        *image = newer.ok()?.unwrap_or_else(|| image.clone());
        assert!(image.version >= known, "a read has missed commit {known}");
        self.enter(image);
        Some(())
    }
}

/// Claims, and commits until something fails.
async fn rule(scene: &Scene, ledger: &Ledger, registry: &Registry, id: i32) -> Option<()> {
    let mandate = registry.claim(registry.reign().await.ok()?.epoch, &broker(id)).await.ok()??;
    let mut image = scene.empty.clone();
    ledger.catch_up(registry, &mut image).await?;
    let is_over = Cell::new(false);
    let commits = async {
        for _ in 0..scene.world.scale(1..=30) {
            let bytes =
                if scene.world.one_in(60) { LARGE / 2 } else { scene.world.scale(1..=60_000) };
            let Ok(()) = scene.commit(&mandate, &mut image, bytes).await else { break };
            ledger.enter(&image);
        }
        is_over.set(true);
    };
    let pulses = async {
        while !is_over.get() {
            _ = mandate.pulse().await;
        }
    };
    join(commits, pulses).await;
    Some(())
}

#[test]
fn rivals_and_readers_agree_on_one_history_whatever_fails() {
    scene(12, async |scene| {
        let (world, ensemble, ledger) = (&scene.world, &scene.ensemble, Ledger::default());
        ensemble.write_failure_odds.set(world.scale(8..=200));
        ensemble.lag.set(Duration::from_millis(world.scale(1..=500) as u64));
        let take_part = async |id: i32| {
            let host = format!("broker-{id}");
            let (registry, mut image) = (scene.registry(&host), scene.empty.clone());
            while ledger.newest().0 < 120 {
                match (id, world.between(0..=9)) {
                    (_, 0) => ensemble.expire(&host),
                    (1, 1) => {
                        ensemble.set_down(true);
                        world.pause(Duration::from_millis(50)).await;
                        ensemble.set_down(false);
                    }
                    (1 | 2, _) => _ = rule(scene, &ledger, &registry, id).await,
                    _ => _ = ledger.catch_up(&registry, &mut image).await,
                }
                world.pause(Duration::from_millis(if id < 3 { 1000 } else { 200 })).await;
            }
        };
        world.expect("the history", join_all([1, 2, 3, 4].map(take_part))).await;
        let last = scene.stored();
        ledger.enter(&last);
        for image in ledger.0.borrow().values() {
            assert!(image.deleted_topics().all(|mark| last.was_deleted(mark)));
        }
        assert!(ensemble.znodes().children(LOG).len() < 120, "no snapshot was taken");
    });
}

#[test]
fn no_commit_lands_across_the_gap_that_a_restored_backup_leaves() {
    scene(4, async |scene| {
        let (mandate, mut image) = (scene.take_over(1).await, scene.empty.clone());
        scene.commit(&mandate, &mut image, 0).await.unwrap();
        let (backup, then) = (scene.ensemble.znodes(), image.clone());
        scene.commit(&mandate, &mut image, 0).await.unwrap();
        scene.ensemble.replace(backup);
        scene.commit(&mandate, &mut image, 0).await.unwrap_err();
        assert!(is_same(&scene.stored(), &then));
    });
}
