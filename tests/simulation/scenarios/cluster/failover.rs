//! Leaders die, freeze and stop, and replicas run short.

use std::time::Duration;

use corelog::ids::BrokerId;
use kafka_protocol::ResponseError::{
    NotEnoughReplicas, NotEnoughReplicasAfterAppend, NotLeaderOrFollower, OffsetNotAvailable,
};

use super::fixture::{Fixture, new_producer, with_three};
use crate::client::{Failure, LATEST};
use crate::cluster::{Caller, Ledger};

/// Strikes each broker in turn, the controller too. Every partition must get a leader that serves.
async fn fails_over_within(fixture: &mut Fixture, limit: Duration, freezes: bool) {
    let (cluster, world) = (fixture.cluster.clone(), fixture.world.clone());
    let create = async |it: &mut Caller| it.create_topic("wide", (3, 3), &[]).await;
    let wide = fixture.caller.insist("a creation", create).await.unwrap();
    let mut victims = cluster.ids();
    victims.sort_by_key(|&id| id == cluster.image().controller);
    for victim in victims {
        let broker = cluster.broker(victim);
        let has_leaders = || {
            cluster
                .image()
                .topics()
                .flat_map(|it| it.partitions.clone())
                .all(|it| it.leader == it.replicas[0])
        };
        cluster.until("the preferred leaders lead", has_leaders).await;
        fixture.write(1).await;
        let began = world.now();
        if freezes {
            broker.freeze()
        } else {
            broker.kill()
        }
        for ledger in Ledger::all(&cluster, &wide).iter().chain([&fixture.ledger]) {
            let has_moved =
                || ![victim, BrokerId::NOBODY].contains(&cluster.state(ledger.id).leader);
            cluster.until("there is another leader", has_moved).await;
            let leader = cluster.state(ledger.id).leader;
            let end = async |it: &mut Caller| {
                it.ask(leader, async |it| it.find(&ledger.topic, ledger.index(), LATEST).await)
                    .await
            };
            fixture.caller.insist("a lookup", end).await.unwrap();
        }
        let took = world.now() - began;
        assert!(took <= limit, "the failover from broker {victim} took {took:?}");
        if freezes {
            broker.thaw()
        } else {
            fixture.start(victim).await
        }
        cluster.until_whole().await;
    }
}

#[test]
fn a_killed_brokers_partitions_have_leaders_within_a_second() {
    with_three(&[], async |it| fails_over_within(it, Duration::from_secs(1), false).await);
}

#[test]
fn a_frozen_brokers_partitions_have_leaders_within_four_seconds() {
    with_three(&[], async |it| fails_over_within(it, Duration::from_secs(4), true).await);
}

/// The followers hear of a watermark after the producer does.
async fn kill_right_after_a_write(fixture: &mut Fixture, leader: BrokerId) {
    fixture.write(1).await;
    fixture.broker(leader).kill();
    let has_moved = || ![leader, BrokerId::NOBODY].contains(&fixture.state().leader);
    fixture.cluster.until("there is another leader", has_moved).await;
}

#[test]
fn a_new_leader_tells_no_end_until_it_knows_what_was_committed() {
    with_three(&[], async |fixture| {
        let [leader, first, second] = fixture.roles();
        fixture.lose(second).await;
        kill_right_after_a_write(fixture, leader).await;
        fixture.idle(1).await;
        let topic = &fixture.ledger.topic;
        let end = fixture.caller.ask(first, async |it| it.find(topic, 0, LATEST).await).await;
        assert_eq!(end, Err(Failure::Refused(OffsetNotAvailable)));
        let fetched = fixture.caller.ask(first, async |it| it.fetch(topic, 0, 0, 1).await).await;
        assert_eq!(fetched, Err(Failure::Refused(NotLeaderOrFollower)));
    });
}

#[test]
fn a_follower_that_has_only_reached_a_new_leaders_watermark_does_not_join() {
    with_three(&[], async |fixture| {
        let [leader, _, slow] = fixture.roles();
        fixture.lose(slow).await;
        kill_right_after_a_write(fixture, leader).await;
        fixture.cluster.isolate(slow);
        drop(fixture.broker(slow).launch());
        fixture.cluster.until("it has recovered", || fixture.broker(slow).shards().is_some()).await;
        fixture.broker(slow).disk.delay.set(Duration::from_secs(2));
        fixture.cluster.heal();
        fixture.cluster.until("it is live", || fixture.cluster.is_live(slow)).await;
        fixture.idle(1).await;
        assert!(!fixture.state().in_sync.contains(&slow));
        fixture.broker(slow).disk.delay.take();
    });
}

#[test]
fn a_leader_that_is_cut_off_stops_telling_its_old_end() {
    with_three(&[], async |fixture| {
        let [leader, ..] = fixture.roles();
        fixture.cluster.isolate(leader);
        fixture.cluster.zookeeper.set_cut_off(&fixture.broker(leader).host, true);
        assert!(fixture.write_to(leader).await.is_err());
        fixture.write(1).await;
        fixture.idle(5).await;
        let (topic, caller) = (&fixture.ledger.topic, &mut fixture.caller);
        let end = caller.ask(leader, async |it| it.find(topic, 0, LATEST).await).await;
        assert_eq!(end, Err(Failure::Refused(NotLeaderOrFollower)));
        let beyond = caller.ask(leader, async |it| it.fetch(topic, 0, 1 << 20, 1).await).await;
        assert_eq!(beyond, Err(Failure::Refused(NotLeaderOrFollower)));
        assert!(caller.ask(leader, async |it| it.fetch(topic, 0, 0, 1).await).await.is_ok());
        fixture.cluster.heal();
        fixture.cluster.zookeeper.set_cut_off(&fixture.broker(leader).host, false);
    });
}

#[test]
fn commits_fail_over_with_their_partition() {
    with_three(&[], async |fixture| {
        for id in fixture.cluster.ids() {
            fixture.commit().await;
            fixture.broker(id).cut_power();
            fixture.check_commit().await;
            fixture.start(id).await;
            fixture.cluster.until_whole().await;
        }
    });
}

#[test]
fn a_stopping_leader_hands_over_and_gets_its_partition_back() {
    with_three(&[], async |fixture| {
        let (preferred, epoch) = (fixture.state().replicas[0], fixture.state().leader_epoch);
        fixture.broker(preferred).stop().await.unwrap();
        let state = fixture.state();
        assert!(state.in_sync.contains(&state.leader) && !state.in_sync.contains(&preferred));
        assert_eq!(state.leader_epoch.0, epoch.0 + 1, "there was a time without a leader");
        fixture.write(3).await;
        fixture.start(preferred).await;
        fixture.cluster.until("it leads again", || fixture.state().leader == preferred).await;
    });
}

#[test]
fn too_few_replicas_refuse_writes_and_commit_nothing() {
    with_three(&[], async |fixture| {
        let [leader, first, second] = fixture.roles();
        fixture.lose(first).await;
        fixture.write(1).await;
        let end = fixture.ledger.end();

        fixture.broker(second).freeze();
        fixture.caller.patience = Duration::from_secs(20);
        assert_eq!(
            fixture.write_to(leader).await,
            Err(Failure::Refused(NotEnoughReplicasAfterAppend))
        );
        fixture.idle(1).await;
        assert_eq!(fixture.write_to(leader).await, Err(Failure::Refused(NotEnoughReplicas)));
        fixture.caller.patience = Duration::from_secs(1);
        fixture.audit().await;
        assert_eq!((fixture.ledger.end(), &fixture.state().eligible[..]), (end, &[second][..]));
        fixture.broker(second).thaw();
    });
}

#[test]
fn the_last_of_three_to_die_returns_first_and_empty() {
    with_three(&[], async |fixture| {
        let [last, first, second] = fixture.roles();
        fixture.lose(first).await;
        fixture.write(3).await;
        fixture.lose(second).await;
        fixture.broker(last).cut_power();
        fixture.broker(last).wipe();

        for id in [last, first] {
            fixture.start(id).await;
            fixture.idle(5).await;
            assert_eq!(fixture.state().leader, BrokerId::NOBODY);
        }
        fixture.start(second).await;
        fixture.audit().await;
    });
}

/// Leaves only a replica that lacks records running. Returns it, its end, and the one that has all.
async fn strand_a_laggard(fixture: &mut Fixture) -> (BrokerId, i64, BrokerId) {
    let ([leader, laggard, other], end) = (fixture.roles(), fixture.ledger.end());
    fixture.lose(laggard).await;
    fixture.write(3).await;
    fixture.lose(other).await;
    fixture.broker(leader).kill();
    fixture.start(laggard).await;
    fixture.idle(10).await;
    (laggard, end, leader)
}

#[test]
fn a_replica_that_lacks_records_does_not_lead() {
    with_three(&[], async |fixture| {
        let (.., complete) = strand_a_laggard(fixture).await;
        assert_eq!(fixture.state().leader, BrokerId::NOBODY);
        fixture.start(complete).await;
        fixture.cluster.until("it leads", || fixture.state().leader == complete).await;
    });
}

#[test]
fn after_an_unclean_election_the_others_drop_what_the_leader_lacks() {
    with_three(&[("unclean.leader.election.enable", "true")], async |fixture| {
        fixture.cluster.referee.allows_loss.set(true);
        let (laggard, end, _) = strand_a_laggard(fixture).await;
        assert_eq!(fixture.state().leader, laggard);
        fixture.cluster.start_all().await;
        fixture.cluster.until_whole().await;
        fixture.ledger.forget_from(end);
        fixture.audit().await;
        assert_eq!(fixture.ledger.end(), end);
        fixture.producer = new_producer(&mut fixture.caller, &fixture.ledger).await;
    });
}

async fn cut_power_and_damage_last_write(fixture: &mut Fixture, leader: BrokerId) {
    fixture.idle(10).await;
    let (disk, before) = (fixture.broker(leader).disk.clone(), fixture.world.now());
    let journals =
        || Vec::from_iter(disk.find("/", "journal").into_iter().map(|it| (disk.read(&it), it)));
    let earlier = journals();
    fixture.write(1).await;
    assert!(fixture.world.now() - before < Duration::from_secs(1), "a checkpoint has come");
    fixture.cluster.brokers.iter().for_each(|broker| broker.cut_power());
    let damaged = earlier.iter().zip(journals()).filter_map(|((old, _), (new, path))| {
        Some((path, (0..old.len()).find(|&at| old[at] != new[at])?))
    });
    let [(path, position)] = &Vec::from_iter(damaged)[..] else { panic!("one write") };
    disk.flip_byte(path, position + 200);
    fixture.cluster.referee.suspect.set(Some(leader));
}

#[test]
fn a_leader_whose_last_write_was_damaged_in_a_power_cut_does_not_take_it_from_the_others() {
    // With the others late, it is alone in the set, and they are only eligible.
    for others_are_late in [false, true] {
        with_three(&[], async move |fixture| {
            let [leader, first, second] = fixture.roles();
            cut_power_and_damage_last_write(fixture, leader).await;

            if others_are_late {
                fixture.start(leader).await;
                fixture.idle(10).await;
                assert_eq!(fixture.state().eligible.len(), 2, "{first} and {second} are");
            }
        });
    }
}

#[test]
fn a_crash_is_remembered_through_clean_stops_until_another_replica_has_vouched() {
    with_three(&[], async |fixture| {
        let [leader, laggard, _] = fixture.roles();
        fixture.lose(laggard).await;
        cut_power_and_damage_last_write(fixture, leader).await;
        for _ in 0..2 {
            fixture.start(leader).await;
            fixture.idle(10).await;
            fixture.broker(leader).stop().await.unwrap();
        }
        // A leader that went on would now commit with the laggard, and end the third one's claim.
        fixture.start(leader).await;
        fixture.start(laggard).await;
        fixture.idle(10).await;
        fixture.finish().await;

        // Now that it has been vouched for, a clean restart lets it serve reads by itself.
        fixture.cluster.start_all().await;
        fixture.cluster.until_whole().await;
        for id in fixture.cluster.ids().into_iter().filter(|&id| id != leader) {
            fixture.lose(id).await;
        }
        fixture.broker(leader).stop().await.unwrap();
        fixture.start(leader).await;
        fixture.audit().await;
    });
}

#[test]
fn a_laggard_cannot_vouch_for_a_leader_whose_last_write_was_damaged() {
    with_three(&[], async |fixture| {
        let [leader, laggard, complete] = fixture.roles();
        fixture.lose(laggard).await;
        cut_power_and_damage_last_write(fixture, leader).await;
        fixture.start(leader).await;
        fixture.start(laggard).await;
        fixture.idle(10).await;
        assert_eq!(fixture.state().eligible[..], [complete]);
    });
}

#[test]
fn an_unclean_topic_does_not_wait_for_a_replica_to_vouch_for_its_crashed_leader() {
    with_three(&[], async |fixture| {
        let (.., complete) = strand_a_laggard(fixture).await;
        fixture.start(complete).await;
        let (topic, name) = (&fixture.ledger.topic, "unclean.leader.election.enable");
        let allow = async |it: &mut Caller| it.alter_topic(topic, (name, "true".into())).await;
        fixture.caller.insist("a change of settings", allow).await.unwrap();
        fixture.audit().await;
    });
}

#[test]
fn a_commit_is_refused_without_effect_while_too_few_replicas_are_in_sync() {
    with_three(&[], async |fixture| {
        fixture.commit().await;
        let logged = |fixture: &Fixture, id| {
            let shards = fixture.broker(id).shards().unwrap();
            shards.iter().flat_map(|shard| shard.replicas()).map(|it| it.end.0).sum::<i64>()
        };
        let [survivor, first, second] = fixture.roles();
        fixture.idle(1).await;
        fixture.lose(first).await;
        fixture.lose(second).await;
        fixture.idle(1).await;
        let before = logged(fixture, survivor);
        assert!(fixture.committer.commit(&mut fixture.caller).await.is_err());
        assert_eq!(logged(fixture, survivor), before);
    });
}
