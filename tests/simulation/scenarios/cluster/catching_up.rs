//! A replica returns to a log that has changed without it.

use std::ops::ControlFlow;
use std::rc::Rc;

use corelog::ids::BrokerId;
use corelog::record::{Batch, Record, batches};

use super::fixture::{Fixture, TOPIC, new_producer, with_three};
use crate::cluster::segments;

fn first_offset(fixture: &Fixture, broker: BrokerId) -> Option<i64> {
    let log = segments::log(&fixture.cluster, broker, fixture.ledger.id);
    batches(&log).next().map(|batch| batch.header().base_offset().0)
}

#[test]
fn a_wiped_disk_refills_with_the_same_segments() {
    with_three(&[], async |fixture| {
        fixture.write(20).await;
        fixture.commit().await;
        let [wiped, other, _] = fixture.roles();
        fixture.broker(wiped).kill();
        fixture.broker(wiped).wipe();
        fixture.start(wiped).await;
        fixture.cluster.until("it leads again", || fixture.state().leader == wiped).await;
        fixture.check_commit().await;

        fixture.cluster.until_whole().await;
        fixture.cluster.stop_all().await;
        let [ours, theirs] = [wiped, other].map(|id| {
            let files = segments::files(&fixture.cluster, id, fixture.ledger.id).into_iter();
            Vec::from_iter(files.map(|file| (fixture.broker(id).disk.read(&file), file)))
        });
        assert!(ours.len() > 2 && ours == theirs);
    });
}

#[test]
fn a_deposed_leader_drops_what_only_it_has() {
    with_three(&[], async |fixture| {
        let [deposed, ..] = fixture.roles();
        fixture.cluster.isolate(deposed);
        let mut stranded = new_producer(&mut fixture.caller, &fixture.ledger).await;
        stranded.add(100);
        assert!(stranded.send_to(&mut fixture.caller, deposed).await.is_err());
        let shards = fixture.broker(deposed).shards().unwrap();
        let end = shards.iter().flat_map(|it| it.replicas()).find(|it| it.id == fixture.ledger.id);
        assert!(end.unwrap().flushed.0 > fixture.ledger.end());
        fixture.write(3).await;
        fixture.cluster.heal();
    });
}

#[test]
fn a_follower_that_the_start_has_passed_begins_there() {
    with_three(&[], async |fixture| {
        let ([_, away, _], had) = (fixture.roles(), fixture.ledger.end());
        fixture.lose(away).await;
        fixture.write(20).await;
        let start = fixture.ledger.end() - 5;
        fixture.ledger.delete_records(&mut fixture.caller, start).await.unwrap();
        fixture.start(away).await;
        fixture.cluster.until_whole().await;
        fixture.broker(away).stop().await.unwrap();
        assert!(first_offset(fixture, away).is_some_and(|first| had < first && first <= start));
    });
}

#[test]
fn a_follower_catches_up_with_a_compacted_log_whose_tombstones_are_gone() {
    let settings = &[
        ("cleanup.policy", "compact"),
        ("segment.ms", "1000"),
        ("delete.retention.ms", "1000"),
        ("min.cleanable.dirty.ratio", "0"),
    ];
    with_three(settings, async |fixture| {
        fixture.write(20).await;
        let [leader, away, _] = fixture.roles();
        fixture.lose(away).await;
        fixture.write(40).await;
        let is_clean = || {
            let log = segments::log(&fixture.cluster, leader, fixture.ledger.id);
            let has_tombstone = |batch: Batch<'_>| {
                let stop = |record: Record<'_>| match record.value {
                    None => ControlFlow::Break(()),
                    Some(_) => ControlFlow::Continue(()),
                };
                batch.for_each_record(stop).unwrap().is_some()
            };
            batches(&log).count() <= 21 && !batches(&log).any(has_tombstone)
        };
        fixture.cluster.until("the tombstones are gone", is_clean).await;
    });
}

#[test]
fn a_replica_that_was_away_deletes_a_topic_and_copies_its_namesake() {
    with_three(&[], async |fixture| {
        let ([_, away, _], old) = (fixture.roles(), fixture.ledger.topic.clone());
        let cluster = Rc::clone(&fixture.cluster);
        fixture.lose(away).await;
        fixture.caller.insist("a deletion", async |it| it.delete_topic(&old).await).await.unwrap();
        assert_eq!(cluster.image().deleted_topics().count(), 1);
        *fixture = Fixture::new(&cluster, -1, &[]).await;
        fixture.write(2).await;

        fixture.start(away).await;
        cluster.until("it has a replica", || fixture.state().in_sync.contains(&away)).await;
        fixture.broker(away).stop().await.unwrap();
        let paths = fixture.broker(away).disk.walk("/");
        assert_eq!(paths.iter().filter(|it| it.ends_with(format!("{TOPIC}-0"))).count(), 1);
        assert!(!paths.iter().any(|path| path.ends_with("set-aside")));
    });
}
