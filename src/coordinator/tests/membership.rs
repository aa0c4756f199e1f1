//! The classic protocol, one situation at a time.

use kafka_protocol::ResponseError::{
    FencedInstanceId, GroupMaxSizeReached, IllegalGeneration, InconsistentGroupProtocol,
    InvalidGroupId, InvalidRequest, InvalidSessionTimeout, MemberIdRequired, RebalanceInProgress,
    UnknownMemberId,
};

use super::*;

fn pair(rig: &mut Rig) -> [Client; 2] {
    rig.form([Client::dynamic(), Client::dynamic()])
}

#[test]
fn a_follower_waits_for_the_leaders_assignment() {
    let rig = &mut Rig::new(|_| {});
    let [mut leader, mut follower] = pair(rig);
    let joins = (rig.join(&leader).unwrap(), rig.join(&follower).unwrap());
    let (led, followed) = (leader.learn(joins.0), follower.learn(joins.1));
    assert_eq!((led.members.len(), followed.members.len(), &followed.leader), (2, 0, &leader.id));
    let mut sync = rig.sync(&follower, &[]).unwrap();
    assert!(sync.try_recv().is_err());
    rig.sync(&leader, &[leader.id.clone(), follower.id.clone()]).unwrap();
    assert_eq!(sync.try_recv().unwrap().assignment[..], [1, 3, 5]);
}

#[test]
fn a_follower_causes_a_rebalance_only_by_changing_its_subscription() {
    let rig = &mut Rig::new(|_| {});
    let [leader, mut follower] = pair(rig);
    assert_eq!(follower.learn(rig.join(&follower).unwrap()).generation_id, leader.generation);
    rig.assert_state("Stable", 2);
    let mut request = follower.join_request();
    request.protocols[0].metadata = "other partitions are owned".into();
    rig.try_join(&follower, &request).unwrap();
    assert_eq!(rig.heartbeat(&leader), Err(RebalanceInProgress));
}

#[test]
fn the_most_favoured_of_the_common_protocols_wins() {
    let rig = &mut Rig::new(|_| {});
    let with = |protocols| Client { protocols, ..Client::dynamic() };
    rig.form([with(&["own", "a", "b"]), with(&["b", "a", "b"]), with(&["own", "b", "a"])]);
    assert_eq!(&*rig.coordinator.describe_group(&GROUP).unwrap().protocol_data, "b");
    assert_eq!(rig.join(&with(&["own"])).err(), Some(InconsistentGroupProtocol));
}

#[test]
fn a_refused_join_leaves_no_group() {
    let (rig, client) = (&mut Rig::new(|_| {}), Client::dynamic());
    let (good, long) = (|| client.join_request(), || owned(&"x".repeat(40_000)));
    for (request, error) in [
        (good().with_group_id(Default::default()), InvalidGroupId),
        (good().with_group_id(long().into()), InvalidGroupId),
        (good().with_session_timeout_ms(5999), InvalidSessionTimeout),
        (good().with_session_timeout_ms(i32::MAX), InvalidSessionTimeout),
        (good().with_protocols(Vec::new()), InconsistentGroupProtocol),
        (good().with_protocol_type("".into()), InconsistentGroupProtocol),
        (good().with_protocol_type(long()), InvalidRequest),
        (good().with_group_instance_id(Some(long())), InvalidRequest),
        (good().with_member_id("stranger".into()), UnknownMemberId),
    ] {
        assert_eq!(rig.try_join(&client, &request).err(), Some(error));
    }
    assert!(rig.coordinator.groups.is_empty() && rig.coordinator.next_deadline().is_none());
}

#[test]
fn a_silent_member_expires_exactly_at_the_end_of_its_session() {
    let rig = &mut Rig::new(|_| {});
    let [alive, silent] = pair(rig);
    rig.pass_beating(SESSION - MOMENT, &alive);
    rig.assert_state("Stable", 2);
    rig.pass(MOMENT);
    assert_eq!(rig.heartbeat(&alive), Err(RebalanceInProgress));
    assert_eq!(rig.heartbeat(&silent), Err(UnknownMemberId));
}

#[test]
fn a_member_that_beats_but_does_not_join_is_out_after_the_rebalance_timeout() {
    let rig = &mut Rig::new(|_| {});
    let [mut leader, slow] = pair(rig);
    let join = rig.join(&leader).unwrap();
    rig.pass_beating(REBALANCE_TIMEOUT - MOMENT, &slow);
    rig.assert_state("PreparingRebalance", 2);
    rig.pass(MOMENT);
    assert_eq!(leader.learn(join).members.len(), 1);
}

#[test]
fn a_leader_that_never_assigns_is_out_after_the_rebalance_timeout() {
    let rig = &mut Rig::new(|_| {});
    let [mut leader, mut follower] = pair(rig);
    let joins = (rig.join(&leader).unwrap(), rig.join(&follower).unwrap());
    let _ = (leader.learn(joins.0), follower.learn(joins.1));
    let mut sync = rig.sync(&follower, &[]).unwrap();
    rig.pass_beating(REBALANCE_TIMEOUT, &leader);
    assert_eq!(sync.try_recv().unwrap().error_code, RebalanceInProgress.code());
    assert_eq!(follower.learn(rig.join(&follower).unwrap()).leader, follower.id);
}

#[test]
fn a_join_that_is_repeated_answers_the_first() {
    let rig = &mut Rig::new(|_| {});
    let [leader, _] = pair(rig);
    let (mut first, mut second) = (rig.join(&leader).unwrap(), rig.join(&leader).unwrap());
    assert_eq!(first.try_recv().unwrap().error_code, RebalanceInProgress.code());
    assert!(second.try_recv().is_err());
}

#[test]
fn an_id_that_is_never_used_holds_up_a_rebalance_only_briefly() {
    let rig = &mut Rig::new(|_| {});
    let [mut lost, mut found] = [(); 2].map(|()| Client { is_recent: true, ..Client::dynamic() });
    for client in [&mut lost, &mut found] {
        assert_eq!(client.learn(rig.join(client).unwrap()).error_code, MemberIdRequired.code());
    }
    let join = rig.join(&found).unwrap();
    rig.assert_state("PreparingRebalance", 1);
    rig.pass(Duration::from_millis(250));
    assert_eq!(found.learn(join).generation_id, 1);
    rig.pass_beating(SESSION, &found);
    assert_eq!(rig.join(&lost).err(), Some(UnknownMemberId));
}

#[test]
fn a_new_group_gathers_members_for_as_long_as_they_keep_coming() {
    let delay = Duration::from_secs(3);
    let rig = &mut Rig::new(|config| config.initial_rebalance_delay = delay);
    for members in 1..=3 {
        rig.join(&Client::dynamic()).unwrap();
        rig.pass(delay - MOMENT);
        rig.assert_state("PreparingRebalance", members);
    }
    rig.pass(MOMENT);
    rig.assert_state("CompletingRebalance", 3);
}

#[test]
fn a_restarted_static_member_keeps_its_partitions_and_fences_its_former_self() {
    let rig = &mut Rig::new(|config| config.max_size = 2);
    let [old, other] = rig.form([Client::fixed("a"), Client::fixed("b")]);
    let mut new = Client::fixed("a");
    let reply = new.learn(rig.join(&new).unwrap());
    assert!(reply.skip_assignment && reply.leader == new.id && new.generation == old.generation);
    assert!(new.id.starts_with("a-") && new.id != old.id);
    rig.reload();
    assert_eq!(rig.sync(&new, &[]).unwrap().try_recv().unwrap().assignment[..], [0, 2, 4]);
    assert_eq!(rig.heartbeat(&other), Ok(()));
    assert_eq!(rig.heartbeat(&old), Err(FencedInstanceId));
    assert_eq!(rig.commit(&old, TOPIC, 0, 1), Err(FencedInstanceId));
    assert_eq!(rig.join(&old).err(), Some(FencedInstanceId));
}

#[test]
fn an_older_static_leader_is_not_told_that_it_leads_after_a_restart() {
    let rig = &mut Rig::new(|_| {});
    let [old] = rig.form([Client::fixed("a")]);
    let mut new = Client { is_recent: false, ..Client::fixed("a") };
    let reply = new.learn(rig.join(&new).unwrap());
    assert_eq!((reply.leader, reply.members.len(), reply.skip_assignment), (old.id, 0, false));
}

#[test]
fn a_static_member_outlasts_a_rebalance_until_it_is_removed_by_its_instance_id() {
    let rig = &mut Rig::new(|_| {});
    let [absent, mut other] = rig.form([Client::fixed("a"), Client::dynamic()]);
    other.protocols = &["range", "sticky"];
    let join = rig.join(&other).unwrap();
    rig.pass_beating(REBALANCE_TIMEOUT, &absent);
    let reply = other.learn(join);
    assert_eq!((reply.members.len(), reply.leader), (2, other.id));
    assert_eq!(rig.heartbeat(&absent), Err(IllegalGeneration));
    rig.leave(&Client::fixed("a")).unwrap();
    rig.assert_state("PreparingRebalance", 1);
}

#[test]
fn a_full_group_refuses_newcomers_and_shrinks_to_a_lower_limit() {
    let rig = &mut Rig::new(|config| config.max_size = 2);
    let [first, mut second] = pair(rig);
    assert_eq!(rig.join(&Client::dynamic()).err(), Some(GroupMaxSizeReached));
    rig.assert_state("Stable", 2);
    rig.coordinator.config.max_size = 1;
    rig.reload();
    let join = rig.join(&second).unwrap();
    assert_eq!(rig.join(&first).err(), Some(GroupMaxSizeReached));
    assert_eq!(second.learn(join).members.len(), 1);
}

#[test]
fn subscriptions_that_would_not_fit_one_record_are_refused() {
    let (rig, client) = (&mut Rig::new(|_| {}), Client::dynamic());
    let mut request = client.join_request();
    request.protocols[0].metadata = vec![0; 40 << 20].into();
    rig.try_join(&client, &request).unwrap();
    assert_eq!(rig.try_join(&client, &request).err(), Some(GroupMaxSizeReached));
}

#[test]
fn five_hundred_members_that_come_together_need_one_rebalance_and_one_record() {
    let rig = &mut Rig::new(|_| {});
    let mut clients = vec![Client { is_recent: true, ..Client::dynamic() }; 500];
    clients.iter_mut().for_each(|client| _ = client.learn(rig.join(client).unwrap()));
    let joins: Vec<_> = clients.iter().map(|client| rig.join(client).unwrap()).collect();
    let replies = clients.iter_mut().zip(joins).map(|(client, join)| client.learn(join));
    assert_eq!(replies.map(|reply| reply.members.len()).sum::<usize>(), 500);
    clients.iter().rev().for_each(|client| _ = rig.sync(client, &[]).unwrap());
    rig.assert_state("Stable", 500);
    assert_eq!((clients[499].generation, rig.log.len()), (1, 1));
}
