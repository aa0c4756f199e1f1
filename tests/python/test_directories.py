"""Several data directories: what they hold, and what happens when the list changes."""

import re
import shutil

import pytest

from harness import CPUS
from test_admin import grow
from test_process import refusal
from wire import Connection, Error, batch

TOPIC = "events"
PARTITIONS = 8


def use(broker, *directories):
    broker.settings["log.dirs"] = ",".join(map(str, directories))
    return broker


def describe(client, topics=None):
    results = client.ask("DescribeLogDirs", 4, topics=topics).results
    assert all(each.error_code == Error.NONE for each in results)
    return results


def sizes(result):
    return {it.partition_index: it.partition_size for t in result.topics for it in t.partitions}


def places(client):
    """Each partition's directory, by its last component."""
    return {i: it.log_dir.split("/")[-1] for it in describe(client) for i in sizes(it)}


def write(client):
    for index in range(PARTITIONS):
        client.append(TOPIC, batch(b"%d" % index), index)


def held(client):
    return [[it.value for it in client.read(TOPIC, index)] for index in range(PARTITIONS)]


def written(times):
    return [[b"%d" % index] * times for index in range(PARTITIONS)]


@pytest.fixture
def spread(new_broker):
    """A running broker with a record in each partition, in its directories `a` and `b`."""
    broker = use(new_broker(), "a", "./b").start()
    with Connection(broker) as client:
        client.create(TOPIC, PARTITIONS)
        write(client)
    return broker


def test_directories_are_described_with_their_space_and_their_partitions_sizes(spread):
    with Connection(spread) as client:
        client.append(TOPIC, batch(bytes(300_000)), 3)
        results = describe(client)
        chosen = [dict(topic=TOPIC, partitions=[3, 99]), dict(topic="absent", partitions=[0])]
        assert [index for it in describe(client, chosen) for index in sizes(it)] == [3]
        assert [it.topics for it in describe(client, [])] == [[], []]
    spread.stop()
    for name, result in zip("ab", results, strict=True):
        root = spread.directory / name
        assert result.log_dir == str(root)
        assert 0 < result.usable_bytes < result.total_bytes == shutil.disk_usage(root).total
        files = root.glob(f"{TOPIC}-*/*.log")
        on_disk = {int(it.parent.name.split("-")[1]): it.stat().st_size for it in files}
        assert sizes(result) == on_disk and len(on_disk) == PARTITIONS // 2


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_partitions_stay_where_they_are_in_any_order_and_on_any_cores(spread, end):
    with Connection(spread) as client:
        before = places(client)
    for times, (order, cpus) in enumerate(
        [("ba", CPUS[:1]), ("ab", CPUS[:3]), ("ba", CPUS[:3])], 1
    ):
        getattr(spread, end)()
        spread.settings["cpu.set"] = ",".join(map(str, cpus))
        with Connection(use(spread, *order).start()) as client:
            assert (held(client), places(client)) == (written(times), before)
            write(client)


def test_an_added_directory_gets_the_new_partitions(spread):
    spread.kill()
    with Connection(use(spread, "c", "a", "b").start()) as client:
        assert grow(client, TOPIC, PARTITIONS + 4).error_code == Error.NONE
        assert [index for index, it in places(client).items() if it == "c"] == [8, 9, 10, 11]
        client.append(TOPIC, batch(b"new"), 11)
    spread.kill()
    with Connection(spread.start()) as client:
        assert held(client) == written(1) and client.read(TOPIC, 11)[0].value == b"new"


def test_a_missing_directory_stops_the_start_until_it_is_back_under_any_name(spread):
    spread.kill()
    assert "Put it back" in refusal(use(spread, "a"))
    assert "cluster.metadata" in refusal(use(spread, "b"))
    (spread.directory / "b").rename(spread.directory / "renamed")
    assert "Put it back" in refusal(use(spread, "a", "b"))
    with Connection(use(spread, "a", "renamed").start()) as client:
        assert held(client) == written(1)


def test_a_lost_directory_can_be_given_up_as_the_refusal_says(spread):
    with Connection(spread) as client:
        before = places(client)
    spread.kill()
    lost = re.search(r"with id (\S+),", refusal(use(spread, "a")))[1]
    identity = spread.directory / "a/meta.properties"
    identity.write_text(identity.read_text().replace(f",{lost}", ""))
    with Connection(spread.start()) as client:
        write(client)
        assert [len(it) for it in held(client)] == [1 + (before[i] == "a") for i in sorted(before)]


@pytest.mark.parametrize("other", ["./a", "link", "a/disk-1"])
def test_directories_that_overlap_are_refused(new_broker, other):
    broker = use(new_broker(), "a", other)
    (broker.directory / "link").symlink_to("a")
    assert "give log.dirs separate directories" in refusal(broker)


def test_a_partition_that_was_moved_by_hand_stops_the_start_until_it_is_back(spread):
    spread.stop()
    home = next(spread.directory.glob(f"a/{TOPIC}-*"))
    moved = home.rename(spread.directory / "b" / home.name)
    assert f"both a and ./b have a record of partition {home.name}" in refusal(spread)
    moved.rename(home)
    with Connection(spread.start()) as client:
        assert held(client) == written(1)
