"""corelog bench: that it counts truly and tidies up. How fast anything is does not matter here."""

import json
import signal

import pytest

from harness import PATIENCE_S, wait_until
from test_tools import produce, running, stored, tool


@pytest.fixture
def broker(new_broker):
    """A broker on which whatever exists is the run's doing."""
    return new_broker().start()


def bench(broker, flags):
    report = json.loads(tool(broker, "bench", "--json", *flags.split()).stdout)
    assert not report.get("errors")
    return report


def leftovers(broker):
    topics = tool(broker, "topics", "--list", "--exclude-internal").stdout
    return topics.split() + tool(broker, "groups", "--list").stdout.split()


@pytest.mark.parametrize("flags", ["--acks all", "--acks 0", "--partitions-per-request 5"])
def test_what_is_reported_as_produced_is_in_the_topic(broker, flags):
    report = bench(broker, f"--topic kept --keep-topic --records 4000 --codec lz4 {flags}")
    sizes = stored(broker, "kept", "-f", "%S\n").split()
    assert report["records"] == report["total_records"] == len(sizes) == 4000
    assert set(sizes) == {b"100"} and leftovers(broker) == ["kept"]


@pytest.mark.parametrize("mode", ["consume", "end-to-end"])
@pytest.mark.parametrize("group", ["", "--group", "--group --consumers 5 --partitions 3"])
def test_consumers_get_every_record_and_a_group_commits_them_all(broker, mode, group):
    report = bench(broker, f"--mode {mode} --records 4000 {group}")
    assert report["records"] == 4000 and report["latency_us"]["samples"] > 0
    assert report["committed"] == (4000 if group else None)
    assert leftovers(broker) == []


@pytest.mark.parametrize("flags", ["--records 3000", "--duration 0.3 --warmup 0.1 --rate 1000"])
def test_every_commit_that_is_counted_has_moved_an_offset(broker, flags):
    report = bench(broker, f"--workload commits {flags}")
    assert report["committed"] == report["total_records"] >= report["records"]
    assert report["committed"] > 0
    assert (report["settings"]["connections"], report["settings"]["in_flight"]) == (64, 5)
    assert leftovers(broker) == []


def test_a_rebalance_seats_every_member(broker):
    report = bench(broker, "--workload rebalance")
    assert (report["members"], report["partitions"]) == (500, 1000)
    assert report["generations"] >= 1 and report["stable_ms"] > 0
    assert leftovers(broker) == []


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("--workload tiny --records 100", "Measured   100 records"),
        ("--workload commits --records 100", "Measured   100 commits"),
        ("--mode end-to-end --group --records 160", "Committed  offsets have moved by 160"),
        ("--workload rebalance --consumers 3 --partitions 2", "Group      members 3"),
    ],
)
def test_the_table_says_what_was_done(broker, flags, line):
    assert line in tool(broker, "bench", *flags.split()).stdout


def test_an_existing_topic_is_read_but_neither_written_nor_deleted(broker):
    produce(broker, "mine", "a\nb\n")
    refused = tool(broker, "bench", "--topic", "mine", check=False)
    assert refused.returncode == 1 and "--write-existing" in refused.stderr
    assert bench(broker, "--topic mine --mode consume --group")["committed"] == 2
    assert bench(broker, "--topic mine --workload commits --records 10")["committed"] == 10
    assert stored(broker, "mine") == b"a\nb\n" and leftovers(broker) == ["mine"]


@pytest.mark.parametrize("flags", ["--mode end-to-end --group", "--workload commits"])
def test_ctrl_c_deletes_the_topic_and_the_groups(broker, flags):
    with running(broker, "bench", "--duration", 600, "--rate", 1000, *flags.split()) as run:
        wait_until(lambda: len(leftovers(broker)) > 1, "a group to appear")
        run.send_signal(signal.SIGINT)
        assert run.wait(PATIENCE_S) == 1 and run.stderr.read() == b"corelog: interrupted\n"
    assert leftovers(broker) == []
