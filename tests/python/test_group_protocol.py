"""The group APIs by single requests: the details that clients and lag monitors rely on."""

import io
import struct
import uuid

import pytest

from harness import wait_until
from wire import Connection, Error, batch, records, request

OFFSETS = "__consumer_offsets"
LONG_MS = 600_000
# Version 0, one topic, no user data.
SUBSCRIPTION = struct.pack(">hih6si", 0, 1, 6, b"events", -1)


@pytest.fixture
def group():
    return f"group-{uuid.uuid4().hex[:12]}"


def join_request(group, member_id="", version=5, subscription=SUBSCRIPTION, **fields):
    return request(
        "JoinGroup",
        version,
        group_id=group,
        member_id=member_id,
        protocol_type="consumer",
        protocols=[dict(name="range", metadata=subscription)],
        **dict(session_timeout_ms=LONG_MS, rebalance_timeout_ms=LONG_MS) | fields,
    )


def identity(group, joined):
    return dict(group_id=group, member_id=joined.member_id, generation_id=joined.generation_id)


def sync(client, group, joined, assignment=b"assignment"):
    assignments = [dict(member_id=joined.member_id, assignment=assignment)]
    return client.ask("SyncGroup", 3, assignments=assignments, **identity(group, joined))


def heartbeat(client, group, joined, **fields):
    return client.ask("Heartbeat", 3, **identity(group, joined), **fields).error_code


def form(client, group, **fields):
    """Makes a stable group of one member."""
    joined = client.call(join_request(group, **dict(version=3) | fields))
    assert sync(client, group, joined).error_code == Error.NONE
    return joined


def commit_request(group, topic, offset, joined=None, metadata=""):
    entry = dict(committed_offset=offset, committed_leader_epoch=4, committed_metadata=metadata)
    return request(
        "OffsetCommit",
        7,
        group_id=group,
        member_id=joined.member_id if joined else "",
        generation_id_or_member_epoch=joined.generation_id if joined else -1,
        topics=[dict(name=topic, partitions=[dict(entry, partition_index=0)])],
    )


def commit(client, *args, **options):
    return client.call(commit_request(*args, **options)).topics[0].partitions[0].error_code


def fetch(client, group, topic, partitions=(0,)):
    """Each partition's error, offset and metadata, in the oldest version."""
    topics = [dict(name=topic, partition_indexes=list(partitions))]
    entries = client.ask("OffsetFetch", 1, group_id=group, topics=topics).topics[0].partitions
    return {it.partition_index: (it.error_code, it.committed_offset, it.metadata) for it in entries}


def committed(client, group, topic):
    """Waits out a load, which must show as an error on each partition."""

    def loaded():
        found = fetch(client, group, topic, [0, 1])
        errors = {error for error, _, _ in found.values()}
        assert errors in ({Error.NONE}, {Error.COORDINATOR_LOAD_IN_PROGRESS})
        return errors == {Error.NONE} and found[0]

    return wait_until(loaded, "the coordinator to load")[1]


def delete(client, group):
    return client.ask("DeleteGroups", 1, groups_names=[group]).results[0].error_code


def describe(client, group):
    return client.ask("DescribeGroups", 4, groups=[group]).groups[0]


def stored(client, group):
    """The group's records, from the partition that Java's hash of its name gives."""
    code = 0
    for character in group:
        code = (31 * code + ord(character) + 2**31) % 2**32 - 2**31
    found, offset = [], 0
    while (reply := client.fetch(OFFSETS, offset, abs(code) % 50)).high_watermark > offset:
        found += records(reply.records)
        offset = found[-1].offset + 1
    return [record for record in found if unpack(record.key, "hs", whole=False)[1] == group]


def unpack(data, layout, whole=True):
    """Like `struct.unpack`, where `s` is one of Kafka's strings and `y` its bytes."""
    reader = io.BytesIO(data)

    def field(kind):
        if kind == "s":
            return None if (size := field("h")) < 0 else reader.read(size).decode()
        if kind == "y":
            return reader.read(field("i"))
        return struct.unpack(f">{kind}", reader.read(struct.calcsize(f">{kind}")))[0]

    fields = [field(kind) for kind in layout]
    assert not (whole and reader.read())
    return fields


@pytest.mark.parametrize(
    ("version", "fields", "error"),
    [
        (3, {}, Error.NONE),
        (4, {}, Error.MEMBER_ID_REQUIRED),
        (5, {}, Error.MEMBER_ID_REQUIRED),
        (5, {"group_instance_id": "instance"}, Error.NONE),
    ],
)
def test_only_a_recent_dynamic_member_must_return_with_an_id(client, group, version, fields, error):
    joined = client.call(join_request(group, version=version, **fields))
    assert joined.error_code == error
    assert joined.member_id.startswith(fields.get("group_instance_id", "test") + "-")


def test_a_client_that_never_returns_with_its_id_does_not_block_the_rebalance(client, group):
    lost, found = (client.call(join_request(group)) for _ in range(2))
    assert lost.error_code == Error.MEMBER_ID_REQUIRED
    joined = client.call(join_request(group, found.member_id))
    assert [member.member_id for member in joined.members] == [found.member_id]


def test_an_id_that_is_not_used_expires(new_broker, group):
    with Connection(new_broker({"group.min.session.timeout.ms": 1}).start()) as client:
        lost = client.call(join_request(group, session_timeout_ms=50))
        wait_until(lambda: describe(client, group).group_state == "Dead", "the id to expire")
        late = client.call(join_request(group, lost.member_id))
        assert late.error_code == Error.UNKNOWN_MEMBER_ID


def test_commits_pass_while_a_rebalance_prepares_but_not_while_it_completes(
    broker, client, group, topic
):
    client.create(topic)
    first = form(client, group)
    with Connection(broker) as newcomer:
        newcomer.send(join_request(group, version=3))
        wait_until(lambda: heartbeat(client, group, first), "the rebalance")
        assert commit(client, group, topic, 1, first) == Error.NONE
        second = client.call(join_request(group, first.member_id))
        assert commit(client, group, topic, 2, second) == Error.REBALANCE_IN_PROGRESS
        sync(client, group, second)
        assert commit(client, group, topic, 3, first) == Error.ILLEGAL_GENERATION
        assert committed(client, group, topic) == 1


def test_a_static_member_that_returns_fences_its_former_self(client, group):
    static = dict(group_instance_id="instance")
    old = form(client, group, version=5, **static)
    new = client.call(join_request(group, **static))
    assert new.member_id.startswith("instance-") and new.generation_id == old.generation_id
    assert sync(client, group, new, b"ignored").assignment == b"assignment"
    assert heartbeat(client, group, old, **static) == Error.FENCED_INSTANCE_ID


def test_a_fetch_lists_every_partition_asked_for_with_its_metadata(client, group, topic):
    client.create(topic, 2)
    assert commit(client, group, topic, 7, metadata="é" * 2048) == Error.NONE
    assert commit(client, group, topic, 8, metadata="x" * 4097) == Error.OFFSET_METADATA_TOO_LARGE
    none = (Error.NONE, -1, "")
    expected = {0: (Error.NONE, 7, "é" * 2048), 1: none, 9: none}
    assert fetch(client, group, topic, [0, 1, 9]) == expected
    assert fetch(client, group, "missing") == fetch(client, f"{group}-not", topic) == {0: none}


def test_commits_in_flight_keep_their_order_while_the_connection_moves(client, group, topic):
    client.create(topic)
    # Their names differ by one, and so do their partitions and shards.
    groups = [f"{group}-0", f"{group}-1"]
    for name in groups:
        for offset in range(100):
            client.send(commit_request(name, topic, offset))
    assert not any(client.receive().topics[0].partitions[0].error_code for _ in range(200))
    for name in groups:
        offsets = [unpack(record.value, "hqisq")[1] for record in stored(client, name)]
        assert offsets == list(range(100))


def test_deleting_a_topic_deletes_its_commits(client, group, topic):
    client.create(topic)
    assert commit(client, group, topic, 7) == Error.NONE
    assert client.delete(name=topic).error_code == Error.NONE
    assert stored(client, group)[-1].value is None
    assert commit(client, group, topic, 8) == Error.UNKNOWN_TOPIC_OR_PARTITION
    client.create(topic)
    assert committed(client, group, topic) == -1


def test_commits_and_a_groups_deletion_survive_a_kill(new_broker, topic):
    broker = new_broker().start()
    with Connection(broker) as client:
        client.create(topic)
        assert commit(client, "kept", topic, 7) == Error.NONE
        joined = form(client, "deleted")
        assert commit(client, "deleted", topic, 8, joined) == Error.NONE
        assert delete(client, "deleted") == Error.NON_EMPTY_GROUP
        client.ask("LeaveGroup", 1, group_id="deleted", member_id=joined.member_id)
        assert delete(client, "deleted") == Error.NONE
    broker.kill()
    with Connection(broker.start()) as client:
        assert [committed(client, group, topic) for group in ("kept", "deleted")] == [7, -1]
        assert delete(client, "deleted") == Error.GROUP_ID_NOT_FOUND


@pytest.mark.parametrize("tombstones_stay", [True, False])
def test_groups_load_from_a_log_that_compaction_has_rewritten(new_broker, topic, tombstones_stay):
    settings = {
        "offsets.topic.num.partitions": 1,
        "offsets.topic.segment.bytes": 500,
        "offsets.retention.check.interval.ms": 20,
        "log.roll.ms": 50,
        "log.retention.check.interval.ms": 20,
        "log.cleaner.backoff.ms": 20,
        "log.cleaner.min.cleanable.ratio": 0,
        "log.cleaner.delete.retention.ms": LONG_MS if tombstones_stay else 0,
    }
    broker, groups = new_broker(settings).start(), ["stable", "deleted", "reborn", "expired"]
    with Connection(broker) as client:
        client.create(topic)
        joined = form(client, "stable")
        for offset in range(20):
            assert commit(client, "stable", topic, offset, joined) == Error.NONE
            assert not any(commit(client, group, topic, offset) for group in groups[1:])
        assert delete(client, "deleted") == delete(client, "reborn") == Error.NONE
        assert commit(client, "reborn", topic, 3) == Error.NONE
        topics = [dict(name=topic, partitions=[dict(partition_index=0, committed_offset=20)])]
        client.ask("OffsetCommit", 2, group_id="expired", retention_time_ms=1, topics=topics)

        def left():
            found = records(client.fetch(OFFSETS).records)
            return [(unpack(it.key, "hs", whole=False)[1], it.value is None) for it in found]

        tombstones = [("deleted", True), ("expired", True)] if tombstones_stay else []
        expected = sorted([("stable", False), ("stable", False), ("reborn", False), *tombstones])
        wait_until(lambda: sorted(left()) == expected, "compaction")
        directory = broker.data / f"{OFFSETS}-0"
        wait_until(lambda: not any(directory.glob("*.cleaned")), "a checkpoint to commit that")
    broker.kill()
    with Connection(broker.start()) as client:
        assert [committed(client, group, topic) for group in groups] == [19, -1, 3, -1]
        states = [describe(client, group).group_state for group in groups]
        assert states == ["Stable", "Dead", "Empty", "Dead"]
        assert heartbeat(client, "stable", joined) == Error.NONE
        assert sync(client, "stable", joined, b"ignored").assignment == b"assignment"


def test_the_offsets_topic_has_kafkas_records(client, group, topic):
    client.create(topic)
    joined = form(client, group)
    assert commit(client, group, topic, 7, joined, "note") == Error.NONE
    membership, offset = stored(client, group)

    assert unpack(offset.key, "hssi") == [1, group, topic, 0]
    *fields, committed_at_ms = unpack(offset.value, "hqisq")
    assert fields == [3, 7, 4, "note"] and committed_at_ms == pytest.approx(offset.timestamp)
    assert unpack(membership.key, "hs") == [2, group]
    fields = unpack(membership.value, "hsissq" + "i" + "ssssiiyy")
    assert fields[:5] == [3, "consumer", 1, "range", joined.member_id]
    member = [joined.member_id, None, "test", "/127.0.0.1", LONG_MS, LONG_MS]
    assert fields[6:] == [1, *member, SUBSCRIPTION, b"assignment"]


def test_a_groups_record_may_exceed_the_limit_on_messages(new_broker, group, topic):
    broker, large = new_broker().start(), bytes(range(256)) * 12_000
    with Connection(broker) as client:
        joined = client.call(join_request(group, version=3, subscription=large))
        assert sync(client, group, joined, large).assignment == large
    broker.kill()
    with Connection(broker.start()) as client:
        committed(client, group, topic)
        [member] = describe(client, group).members
        assert member.member_metadata == member.member_assignment == large


def test_clients_cannot_change_the_offsets_topic(new_broker):
    with Connection(new_broker().start()) as client:
        assert client.try_create("__consumer.offsets").error_code == Error.INVALID_TOPIC_EXCEPTION
        deleting = client.try_create(OFFSETS, settings={"cleanup.policy": "delete"})
        assert deleting.error_code == Error.INVALID_CONFIG
        described = client.metadata(OFFSETS, create=True)
        assert described.is_internal and len(described.partitions) == 50
        produced = client.produce(OFFSETS, batch(b"value", key=b"key"))
        assert produced.error_code == Error.INVALID_TOPIC_EXCEPTION
        assert client.delete(name=OFFSETS).error_code == Error.INVALID_REQUEST
        resources = [dict(resource_type=2, resource_name=OFFSETS, configs=[])]
        altered = client.ask("AlterConfigs", 1, resources=resources).responses[0]
        assert altered.error_code == Error.INVALID_CONFIG
