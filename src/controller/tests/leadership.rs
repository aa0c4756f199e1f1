//! In-sync sets, claims and elections.

use kafka_protocol::ResponseError::{
    ElectionNotNeeded, EligibleLeadersNotAvailable, PreferredLeaderNotAvailable,
};

use super::*;

#[test]
fn only_a_replica_that_leaves_while_the_watermark_freezes_stays_eligible() {
    let mut it = Cluster::with_partition(3);
    it.propose(&[], &[3]);
    it.assert(1, &[1, 2], &[]);
    it.propose(&[], &[2]);
    it.assert(1, &[1], &[2]);
    assert_eq!((it.state().leader_epoch.0, it.state().version), (0, 2));
    it.fence(&[1]);
    it.assert(2, &[2], &[1]);
    it.fence(&[2]);
    it.assert(NOBODY, &[], &[1, 2]);
    it.register(it.restarted(1));
    it.assert(1, &[1], &[2]);
    assert_eq!(it.state().leader_epoch.0, 3);
}

#[test]
fn the_write_that_lets_the_watermark_move_ends_eligibility() {
    let thaws: [fn(&mut Cluster); 2] =
        [|it| it.propose(&[3], &[]), |it| it.set("min.insync.replicas", "1")];
    for thaw in thaws {
        let mut it = Cluster::with_partition(3);
        it.propose(&[], &[2, 3]);
        it.assert(1, &[1], &[2, 3]);
        thaw(&mut it);
        assert!(it.state().eligible.is_empty());
    }
}

#[test]
fn the_least_in_sync_follows_the_settings_but_never_exceeds_the_replicas() {
    for (replicas, half) in [(1, 1), (2, 1), (3, 2), (4, 2), (5, 3)] {
        let mut it = Cluster::with_partition(replicas);
        assert_eq!(it.state().min_in_sync, half);
        it.set("min.insync.replicas", "4");
        assert_eq!(it.state().min_in_sync, replicas.min(4) as u16);
    }
    let mut it = Cluster::with_partition(3);
    let edits = vec![("min.insync.replicas".into(), Edit::Set("3".into()))];
    let resource = Resource::AllBrokers;
    it.execute(Command::AlterSettings(Alteration { resource, replaces_all: false, edits }));
    assert_eq!(it.state().min_in_sync, 3);
}

#[test]
fn a_new_controller_applies_its_own_settings() {
    let mut it = Cluster::with_partition(3);
    let settings = config(&["min.insync.replicas=1"]).settings;
    let empty = ClusterImage::new(it.image.cluster_id, BrokerId(2), settings);
    it.image = empty.restored(it.image.version, &it.image.as_changes()).unwrap();
    assert_eq!(it.state().min_in_sync, 2);
    it.decide(|it| it.take_over(BrokerId(2)));
    assert_eq!((it.image.controller.0, it.state().min_in_sync), (2, 1));
}

#[test]
fn a_proposal_for_an_earlier_version_changes_nothing() {
    let mut it = Cluster::with_partition(3);
    let proposals = vec![it.proposal(&[], &[3]), it.proposal(&[], &[2])];
    it.execute(Command::ChangeInSync(it.run(1), proposals.clone()));
    it.assert(1, &[1, 2], &[]);
    it.execute(Command::ChangeInSync(it.run(1), proposals));
    assert!(it.last_commit.is_empty());
}

#[test]
fn a_proposal_that_is_not_granted_still_raises_the_version() {
    let mut it = Cluster::new(6);
    it.create(TOPIC, Placement::Assigned(vec![ids(&[1, 2, 3, 4, 5])]));
    let (old_leader, old_joiner) = (it.run(1), it.run(2));
    it.propose(&[], &[2, 3, 4, 5]);
    it.register(it.restarted(1));
    it.register(it.restarted(2));
    it.fence(&[3]);
    it.fail(4);
    it.execute(Command::Drain(it.run(5)));
    let leader = it.run(1);
    let mut cases = vec![(old_leader, it.run(2)), (it.run(2), it.run(2)), (leader, old_joiner)];
    cases.extend((3..=6).map(|id| (leader, it.run(id))));
    for (sender, joiner) in cases {
        let before = it.state().clone();
        let proposal = Proposal { join: vec![joiner], ..it.proposal(&[], &[1]) };
        it.execute(Command::ChangeInSync(sender, vec![proposal]));
        assert_eq!(*it.state(), PartitionState { version: before.version + 1, ..before });
    }
}

#[test]
fn a_failed_leader_stays_until_another_may_lead() {
    let mut it = Cluster::with_partition(3);
    it.fence(&[2, 3]);
    it.fail(1);
    it.assert(1, &[1], &[2, 3]);
    it.register(it.restarted(3));
    it.assert(3, &[3], &[1, 2]);
    it.fence(&[3]);
    it.assert(NOBODY, &[], &[1, 2, 3]);
    it.register(it.restarted(1));
    it.assert(1, &[1], &[2, 3]);
    assert!(it.state().offline.is_empty());
}

#[test]
fn an_unclean_election_takes_the_intact_replica_that_was_in_sync_last() {
    let mut it = Cluster::with_partition(5);
    it.set("min.insync.replicas", "1");
    [3, 5, 4, 2].into_iter().for_each(|id| it.propose(&[], &[id]));
    it.register(it.wiped(2));
    assert_eq!(it.elect(Election::Unclean), Err(ElectionNotNeeded));
    it.fence(&[1]);
    it.assert(NOBODY, &[], &[1]);
    for next in [4, 5, 3, 2] {
        it.elect(Election::Unclean).unwrap();
        it.assert(next, &[next], &[]);
        it.fence(&[next]);
    }
    assert_eq!(it.elect(Election::Unclean), Err(EligibleLeadersNotAvailable));
}

#[test]
fn allowing_unclean_elections_holds_one_at_once_and_ends_all_claims() {
    let mut it = Cluster::with_partition(3);
    it.propose(&[], &[3]);
    it.fence(&[1, 2]);
    it.assert(NOBODY, &[], &[1, 2]);
    it.set("unclean.leader.election.enable", "true");
    it.assert(3, &[3], &[]);
}

#[test]
fn the_preferred_replica_leads_again_once_it_is_steady_and_in_sync() {
    let mut it = Cluster::with_partition(3);
    assert_eq!(it.elect(Election::Preferred), Err(ElectionNotNeeded));
    it.fence(&[1]);
    it.register(it.restarted(1));
    it.decide(|it| it.prefer_leaders(&ids(&[1])));
    assert_eq!(it.elect(Election::Preferred), Err(PreferredLeaderNotAvailable));
    it.propose(&[1], &[]);
    it.decide(|it| it.prefer_leaders(&ids(&[2, 3])));
    it.assert(2, &[1, 2, 3], &[]);
    it.decide(|it| it.prefer_leaders(&ids(&[1])));
    it.assert(1, &[1, 2, 3], &[]);
    it.register(it.restarted(1));
    it.elect(Election::Preferred).unwrap();
    assert_eq!((it.state().leader.0, it.state().leader_epoch.0), (1, 4));
}

#[test]
fn a_failover_is_one_small_change_that_spreads_over_brokers_and_shards() {
    let mut it = Cluster::new(3);
    it.create(TOPIC, Placement::Assigned(vec![ids(&[1, 2, 3]); 10_000]));
    it.fence(&[1]);
    assert!(matches!(it.last_commit[..], [Change::SetBroker(_), Change::UpdatePartitions { .. }]));
    assert!(encode_changes(&it.last_commit).len() < 80 * 10_000);
    for place in [(2, 0), (2, 1), (3, 0), (3, 1)] {
        let led = it.partitions().iter().filter(|it| (it.leader.0, it.slot % 2) == place);
        assert_eq!(led.count(), 2500);
    }
}
