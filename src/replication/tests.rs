//! One partition with broker 1 as its leader, and brokers 2 and 3 as followers.

use std::time::Duration;

use super::*;
use crate::ids::{BrokerId, BrokerRun, Incarnation, LeaderEpoch, Offset, PartitionId, TopicId};
use crate::metadata::PartitionState;
use crate::peer::{Copied, Lead, Progress, Stance};
use crate::runtime::Budget;
use crate::storage::{Origin, Outline};

const PARTITION: PartitionId = PartitionId { topic: TopicId(uuid::Uuid::nil()), index: 0 };
const EPOCH: LeaderEpoch = LeaderEpoch(4);
const EPOCH_START: i64 = 100;
const SECOND: Duration = Duration::from_secs(1);
const MAX_LAG: Duration = Duration::from_secs(3);

fn run(id: i32) -> BrokerRun {
    BrokerRun { id: BrokerId(id), incarnation: Incarnation(7) }
}

fn state(version: u32, in_sync: &[i32]) -> PartitionState {
    PartitionState {
        leader: BrokerId(1),
        leader_epoch: EPOCH,
        version,
        replicas: [1, 2, 3].into_iter().map(BrokerId).collect(),
        in_sync: in_sync.iter().copied().map(BrokerId).collect(),
        min_in_sync: 2,
        ..PartitionState::default()
    }
}

fn marks(watermark: i64) -> Marks {
    Marks { watermark: Offset(watermark), ..Marks::default() }
}

/// Both followers have been asked to align, in round 1.
fn leader(in_sync: &[i32]) -> Leader {
    leader_with(&state(0, in_sync), Trust::Whole)
}

fn leader_with(state: &PartitionState, trust: Trust) -> Leader {
    let mut leader = Leader::new(PARTITION, state, Offset(EPOCH_START), trust);
    for feed in &mut leader.feeds {
        feed.may_join = true;
        feed.connect(Some(run(feed.follower.0)));
        assert_eq!(feed.next_step(marks(0), Offset(EPOCH_START)), Some(Step::Lead { round: 1 }));
    }
    leader
}

fn lead(end: i64) -> Lead {
    Lead {
        partition: PARTITION,
        epoch: EPOCH,
        round: 1,
        outline: outline(0, &[], end),
        is_inquiry: false,
    }
}

fn progress(flushed: i64) -> Progress {
    Progress { flushed: Offset(flushed), ..Follower::answer(&lead(0), Stance::InStep) }
}

fn hear(leader: &mut Leader, follower: usize, flushed: i64, watermark: i64) {
    leader.on_progress(follower - 2, &progress(flushed), Offset(watermark), false);
}

fn joiners(leader: &Leader) -> Vec<BrokerRun> {
    leader.proposal().map(|proposal| proposal.join.clone()).unwrap_or_default()
}

#[test]
fn watermark_is_the_least_flushed_offset_of_the_set() {
    let mut leader = leader(&[1, 2, 3]);
    hear(&mut leader, 2, 120, 0);
    assert_eq!(leader.committed(Offset(130)), None, "broker 3 has not answered in this epoch");
    hear(&mut leader, 3, 110, 0);
    assert_eq!(leader.committed(Offset(130)), Some(Offset(110)));
    assert_eq!(leader.committed(Offset(105)), Some(Offset(105)), "followers may be ahead");
}

#[test]
fn watermark_waits_for_a_replica_that_is_still_joining() {
    let mut leader = leader(&[1, 2]);
    hear(&mut leader, 2, 150, 120);
    hear(&mut leader, 3, 120, 120);
    assert_eq!(joiners(&leader), [run(3)]);
    assert_eq!(leader.committed(Offset(150)), Some(Offset(120)));

    leader.update(&state(0, &[1, 2]));
    assert_eq!(leader.committed(Offset(150)), Some(Offset(120)), "it may still be granted");
    leader.update(&state(1, &[1, 2]));
    assert_eq!(leader.committed(Offset(150)), Some(Offset(150)));
}

#[test]
fn watermark_waits_for_a_laggard_until_its_leaving_is_recorded() {
    let mut leader = leader(&[1, 2, 3]);
    hear(&mut leader, 2, 150, 100);
    hear(&mut leader, 3, 100, 100);
    for _ in 0..3 {
        assert!(leader.tick(SECOND, MAX_LAG, marks(100), Offset(150), false));
        assert!(leader.proposal().is_none());
    }
    leader.tick(SECOND, MAX_LAG, marks(100), Offset(150), false);
    assert_eq!(leader.proposal().unwrap().leave, [BrokerId(3)]);
    assert_eq!(leader.committed(Offset(150)), Some(Offset(100)));
    leader.update(&state(1, &[1, 2]));
    assert_eq!(leader.committed(Offset(150)), Some(Offset(150)));
}

#[test]
fn a_leader_is_stranded_while_neither_a_laggard_nor_the_controller_answers() {
    let mut leader = leader(&[1, 2]);
    let mut stranded_after = |ticks| {
        (0..ticks).for_each(|_| _ = leader.tick(SECOND, MAX_LAG, marks(100), Offset(150), false));
        leader.is_stranded()
    };
    assert_eq!((stranded_after(4), stranded_after(1)), (false, true));
    hear(&mut leader, 2, 150, 100);
    leader.tick(SECOND, MAX_LAG, marks(150), Offset(150), false);
    assert!(leader.proposal().is_some() && !leader.is_stranded());
}

#[test]
fn a_follower_that_keeps_pace_without_ever_reaching_the_end_stays() {
    let mut leader = leader(&[1, 2, 3]);
    for end in (110..300).step_by(10) {
        (2..=3).for_each(|follower| hear(&mut leader, follower, end - 10, 100));
        leader.tick(SECOND, MAX_LAG, marks(100), Offset(end), false);
    }
    assert!(leader.proposal().is_none());
}

#[test]
fn a_pending_joiner_does_not_thaw_the_watermark() {
    let mut leader = leader(&[1]);
    hear(&mut leader, 2, 150, 100);
    assert_eq!((joiners(&leader), leader.committed(Offset(150))), (vec![run(2)], None));
    leader.update(&state(1, &[1, 2]));
    assert_eq!(leader.committed(Offset(150)), Some(Offset(150)));
}

#[test]
fn a_follower_joins_only_at_both_the_watermark_and_the_start_of_the_epoch() {
    for (flushed, watermark, joins) in [(99, 90, false), (110, 111, false), (100, 90, true)] {
        let mut leader = leader(&[1, 2]);
        hear(&mut leader, 3, flushed, watermark);
        assert_eq!(!joiners(&leader).is_empty(), joins, "flushed {flushed}, watermark {watermark}");
    }
}

#[test]
fn answers_of_another_epoch_round_or_connection_count_for_nothing() {
    let mut leader = leader(&[1, 2]);
    leader.on_progress(0, &Progress { epoch: LeaderEpoch(3), ..progress(120) }, Offset(0), false);
    leader.on_progress(0, &Progress { round: 0, ..progress(120) }, Offset(0), false);
    assert_eq!(leader.committed(Offset(130)), None);
    leader.feeds[0].connect(Some(run(2)));
    hear(&mut leader, 2, 120, 0);
    assert_eq!(leader.committed(Offset(130)), None);
}

#[test]
fn a_copy_holds_its_share_of_the_window_until_it_is_flushed() {
    let (mut leader, window) = (leader(&[1, 2]), Budget::new(1000));
    hear(&mut leader, 2, 100, 100);
    for until in [110, 120] {
        let feed = &mut leader.feeds[0];
        let Some(Step::Copy(ticket)) = feed.next_step(marks(100), Offset(120)) else { panic!() };
        assert_eq!(ticket.from, Offset(until - 10));
        assert_eq!(feed.next_step(marks(100), Offset(120)), None, "the copy is being read");
        feed.sent(ticket, Offset(until), marks(100), window.charge(300)).unwrap();
    }
    hear(&mut leader, 2, 115, 100);
    assert_eq!(window.available(), 700);
    leader.feeds[0].connect(None);
    assert_eq!(window.available(), 1000);
}

#[test]
fn an_idle_partition_needs_no_ticks_once_its_followers_have_the_watermark() {
    let (mut leader, window, end) = (leader(&[1, 2, 3]), Budget::new(1000), Offset(100));
    (2..=3).for_each(|follower| hear(&mut leader, follower, 100, 0));
    assert!(leader.tick(SECOND, MAX_LAG, marks(100), end, false));
    for feed in &mut leader.feeds {
        assert!(!feed.is_urgent(end));
        let Some(Step::Copy(ticket)) = feed.next_step(marks(100), end) else { panic!() };
        feed.sent(ticket, end, marks(100), window.charge(0));
        assert_eq!(feed.next_step(marks(100), end), None);
    }
    assert!(!leader.tick(SECOND, MAX_LAG, marks(100), end, false));
}

#[test]
fn a_follower_that_the_start_has_passed_is_aligned_anew() {
    let mut leader = leader(&[1, 2]);
    hear(&mut leader, 3, 40, 100);
    let marks = Marks { log_start: Offset(41), ..marks(100) };
    assert_eq!(leader.feeds[1].next_step(marks, Offset(100)), Some(Step::Lead { round: 2 }));
}

#[test]
fn a_follower_that_compaction_has_robbed_of_a_tombstone_is_aligned_anew() {
    let (mut leader, window) = (leader(&[1, 2]), Budget::new(1000));
    hear(&mut leader, 3, 40, 100);
    let (feed, purged) = (&mut leader.feeds[1], Marks { purged_below: Offset(41), ..marks(100) });
    let Some(Step::Copy(ticket)) = feed.next_step(marks(100), Offset(100)) else { panic!() };
    assert_eq!(feed.sent(ticket, Offset(60), purged, window.charge(1)), None);
    leader.tick(SECOND, MAX_LAG, purged, Offset(100), false);
    assert_eq!(leader.feeds[1].next_step(purged, Offset(100)), Some(Step::Lead { round: 2 }));
}

/// Returns whether the inquiry has ended.
fn answer(leader: &mut Leader, follower: usize, stance: Stance) -> bool {
    leader.on_progress(follower - 2, &Follower::answer(&lead(0), stance), Offset(0), false);
    leader.conclude_inquiry(MAX_LAG)
}

#[test]
fn a_restarted_leader_begins_once_no_member_is_ahead() {
    let mut leader = leader_with(&state(0, &[1, 2, 3]), Trust::Restarted);
    assert!(!answer(&mut leader, 2, Stance::NotAhead));
    assert!(answer(&mut leader, 3, Stance::NotAhead));
    assert_eq!(leader.feeds[0].next_step(marks(0), Offset(100)), Some(Step::Lead { round: 2 }));
}

#[test]
fn a_restarted_leader_hands_over_only_to_a_longer_log_with_a_claim() {
    let mut leader = leader_with(&state(0, &[1, 2]), Trust::Crashed);
    assert!(!answer(&mut leader, 3, Stance::Ahead) && leader.proposal().is_none());
    assert!(!answer(&mut leader, 2, Stance::Ahead));
    assert_eq!(leader.proposal().unwrap().successor, Some(BrokerId(2)));
}

#[test]
fn a_leader_that_crashed_does_not_go_on_alone_while_nothing_can_be_committed() {
    for (trust, begins) in [(Trust::Restarted, true), (Trust::Crashed, false)] {
        let mut leader = leader_with(&state(0, &[1]), trust);
        assert_eq!(leader.conclude_inquiry(MAX_LAG), begins);
        assert_eq!(answer(&mut leader, 3, Stance::NotAhead), !begins);
    }
}

#[test]
fn a_later_epoch_is_ahead_of_a_longer_log() {
    let leader = outline(0, &[(0, 0), (2, 10)], 20);
    assert!(is_ahead(&outline(0, &[(0, 0), (2, 10)], 21), &leader));
    assert!(is_ahead(&outline(0, &[(0, 0), (3, 10)], 11), &leader));
    assert!(!is_ahead(&outline(0, &[(0, 0)], 30), &leader));
    assert!(!is_ahead(&leader, &leader));
}

fn outline(start: i64, epochs: &[(i32, i64)], end: i64) -> Outline {
    Outline {
        start: Offset(start),
        end: Offset(end),
        epochs: epochs.iter().map(|&(epoch, first)| (LeaderEpoch(epoch), Offset(first))).collect(),
        gaps_below: Offset(0),
        ..Outline::default()
    }
}

#[test]
fn logs_agree_up_to_where_the_first_leaves_their_last_common_epoch() {
    let leader = outline(0, &[(0, 0), (2, 10), (5, 20)], 30);
    for (own, agreed) in [
        (outline(0, &[(0, 0)], 7), 7),
        (outline(0, &[(0, 0)], 15), 10),
        (outline(0, &[(0, 0), (1, 8), (3, 25)], 40), 8),
        (outline(0, &[(0, 0), (2, 10), (4, 22)], 26), 20),
        (outline(12, &[(2, 10), (5, 20)], 28), 28),
        (outline(12, &[(1, 12)], 28), 12),
        (outline(0, &[], 0), 0),
    ] {
        assert_eq!(agreement(&own, &leader), Offset(agreed), "{:?}", own.epochs);
    }
}

#[test]
fn a_follower_reports_only_what_it_has_flushed() {
    let mut follower = Follower::new(&lead(20), Offset(10));
    assert_eq!(follower.news(Offset(8), Offset(10)), None);
    assert_eq!(follower.news(Offset(10), Offset(10)), Some(progress(10)));
    let copy = |from, until| Copied {
        partition: PARTITION,
        epoch: EPOCH,
        round: 1,
        from: Offset(from),
        until: Offset(until),
        watermark: Offset(50),
        log_start: Offset(0),
        deleted_below: Offset(0),
        origin: Origin { base: Offset(0), first_append_ms: 0, last_append_ms: 0 },
        batches: Default::default(),
    };
    assert!(!follower.accept(&copy(12, 20)));
    assert!(follower.accept(&copy(10, 20)));
    assert_eq!(follower.news(Offset(10), Offset(17)), None);
    assert_eq!(follower.committed(Offset(10)), Offset(10));
    assert!(!follower.is_whole());
    // Compaction has left nothing from 17 to 20.
    assert_eq!(follower.news(Offset(17), Offset(17)), Some(progress(20)));
    assert!(follower.is_whole());
}
