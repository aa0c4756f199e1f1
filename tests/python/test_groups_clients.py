"""Consumer groups of real clients: who reads what, as members and the broker come and go."""

import pytest

from applications import APPLICATIONS, all_but, fill, partitions
from wire import Connection, Error

every_client = pytest.mark.parametrize("application", APPLICATIONS)
COOPERATIVE = {
    "confluent-kafka": "cooperative-sticky",
    "java": "org.apache.kafka.clients.consumer.CooperativeStickyAssignor",
}


def create(broker, topic, count):
    with Connection(broker) as client:
        client.create(topic, count)
    return partitions(topic, count)


@every_client
def test_each_group_gets_every_record_and_one_member_of_it_gets_each(
    broker, topic, new_group, application
):
    everything = create(broker, topic, 4)
    pair, single = new_group(broker, topic), new_group(broker, topic)
    pair.start_at_zero(everything)
    for group in (pair, pair, single):
        group.join(application)
    pair.wait_to_share(everything)

    written = fill(broker, everything, 100)
    for group in (pair, single):
        group.wait_to_commit(written)
        assert group.records == written
    for member in pair.members:
        assert {record.partition for record in member.records} == member.owned


@every_client
def test_a_killed_members_partitions_move_on(new_broker, topic, new_group, application):
    broker = new_broker({"group.min.session.timeout.ms": 2000}).start()
    everything, group = create(broker, topic, 4), new_group(broker, topic)
    group.start_at_zero(everything)
    victim = group.join(application, {"session.timeout.ms": 2000})
    survivor = group.join(application)
    group.wait_to_share(everything)
    group.wait_to_commit(fill(broker, everything))

    victim.kill()
    read_before = len(survivor.records)
    written = fill(broker, everything)
    group.wait_to_share(everything)
    group.wait_to_read(written)
    assert sorted(survivor.records[read_before:]) == written


@every_client
def test_a_group_resumes_from_its_commits_after_the_broker_is_killed(
    new_broker, topic, new_group, application
):
    broker = new_broker().start()
    everything, group = create(broker, topic, 2), new_group(broker, topic)
    first = group.join(application)
    before = fill(broker, everything)
    group.wait_to_commit(before)

    # A member that lives through the crash goes on.
    broker.kill()
    between = fill(broker.start(), everything)
    group.wait_to_commit(between)
    first.close()
    assert sorted(first.records) == sorted(before + between)

    # A new member has only the commits to go by.
    broker.kill()
    after = fill(broker.start(), everything)
    second = group.join(application)
    group.wait_to_read(after)
    assert sorted(second.records) == after


@pytest.mark.parametrize("application", COOPERATIVE)
def test_a_cooperative_member_gives_up_only_what_moves(broker, topic, new_group, application):
    everything, group = create(broker, topic, 4), new_group(broker, topic)
    settings = {"partition.assignment.strategy": COOPERATIVE[application]}
    first = group.join(application, settings)
    written = fill(broker, everything)
    group.wait_to_commit(written)

    second = group.join(application, settings)
    group.wait_to_share(everything)
    moved = second.owned
    written += fill(broker, everything)
    group.wait_to_commit(written)
    second.close()
    group.wait_to_share(everything)

    changes = [(kind, named) for kind, named in first.rebalances if named]
    assert changes == [("assigned", everything), ("revoked", moved), ("assigned", moved)]
    assert len(moved) == 2 and group.records == sorted(written)


# The others have no static membership.
@pytest.mark.parametrize("application", all_but("kafka-python-2.0.2", "kafkajs"))
def test_a_static_member_restarts_without_a_rebalance(broker, topic, new_group, application):
    everything, group = create(broker, topic, 4), new_group(broker, topic)
    group.start_at_zero(everything)
    members = {}
    for name in ("leader", "follower"):
        members[name] = group.join(application, {"group.instance.id": name})
        group.wait_to_share(everything)

    written = []
    for name, other in [("follower", "leader"), ("leader", "follower")]:
        share, rebalances = members[name].owned, members[other].rebalances
        members[name].kill()
        written += fill(broker, everything)
        members[name] = group.join(application, {"group.instance.id": name})
        group.wait_to_commit(written)
        group.wait_to_share(everything)
        assert members[name].owned == share and members[other].rebalances == rebalances
    assert group.records == sorted(written)


def test_all_clients_share_one_group_as_its_leaders_leave(broker, topic, new_group):
    everything, group = create(broker, topic, len(APPLICATIONS)), new_group(broker, topic)
    group.start_at_zero(everything)
    # Round robin is the one assignor that all have, and all but Java offer it by default.
    round_robin = "org.apache.kafka.clients.consumer.RoundRobinAssignor"
    for application in all_but("java"):
        group.join(application)
    group.join("java", {"partition.assignment.strategy": round_robin})

    written = []
    for member in group.members:
        group.wait_to_share(everything)
        written += fill(broker, everything)
        group.wait_to_read(written)
        member.close()
    assert group.records == sorted(written)


@every_client
def test_a_pattern_subscribes_to_the_topics_that_match(broker, topic, new_group, application):
    matching = create(broker, f"{topic}-in-a", 2) | create(broker, f"{topic}-in-b", 1)
    fill(broker, create(broker, f"{topic}-out", 1))
    written = fill(broker, matching)
    group = new_group(broker, f"^{topic}-in-.*")
    group.join(application)
    group.wait_to_read(written)

    # kafkajs applies its pattern only once.
    if application != "kafkajs":
        later = create(broker, f"{topic}-in-c", 1)
        matching |= later
        written += fill(broker, later)
        group.wait_to_read(written)
    group.wait_to_share(matching)
    assert group.records == written


@every_client
def test_partitions_added_to_a_subscribed_topic_are_read(
    broker, client, topic, new_group, application
):
    group = new_group(broker, topic)
    original = create(broker, topic, 1)
    group.join(application)
    written = fill(broker, original)
    group.wait_to_read(written)

    wanted = [dict(name=topic, count=3, assignments=None)]
    reply = client.ask("CreatePartitions", 3, topics=wanted, timeout_ms=30_000)
    assert reply.results[0].error_code == Error.NONE
    group.wait_to_share(partitions(topic, 3))
    written += fill(broker, partitions(topic, 3))
    group.wait_to_read(written)
    assert group.records == sorted(written)
