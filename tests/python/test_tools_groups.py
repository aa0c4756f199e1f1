"""The commands groups and consume --group."""

import json
import re
import signal
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

import pytest

from harness import PATIENCE_S, corelog, run, wait_until
from test_tools import (
    consume,
    create,
    next_line,
    numbered,
    produce,
    properties,
    running,
    sample,
    stored,
    tool,
)

BRISK = properties(
    "heartbeat.interval.ms=50",
    "auto.commit.interval.ms=50",
    "metadata.max.age.ms=50",
    flag="--consumer-property",
)


@pytest.fixture
def group(topic):
    return f"group-of-{topic}"


def groups(broker, *args, **options):
    return tool(broker, "groups", *args, **options)


def described(broker, group):
    found = groups(broker, "--describe", "--group", group, "--json", check=False).stdout
    return next(iter(json.loads(found)), {"state": "Dead", "members": [], "offsets": []})


def committed(broker, group):
    return [row["current_offset"] for row in described(broker, group)["offsets"]]


def await_shares(broker, group, *counts):
    """Waits until the group's members own these numbers of partitions, and describes it."""

    def settled():
        found = described(broker, group)
        shares = [sum(map(len, member["assignment"].values())) for member in found["members"]]
        return found["state"] == "Stable" and sorted(shares) == sorted(counts) and found

    return wait_until(settled, f"shares of {counts}")


def member(broker, group, *args):
    return running(broker, "consume", "--group", group, *BRISK, *args)


def interrupt(process):
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE_S) == 0, process.stderr.read()


def fill(broker, topic, *counts):
    """Creates a topic whose partitions hold these numbers of records."""
    create(broker, topic, "--partitions", len(counts))
    for partition, count in enumerate(counts):
        broker.kcat("-P", "-t", topic, "-p", partition, input="x\n" * count)


def reset(broker, group, *args, **options):
    return groups(broker, "--reset-offsets", "--group", group, *args, **options)


@contextmanager
def collecting(process):
    """Yields a list that fills with the process's lines."""
    lines = []
    reader = threading.Thread(target=lambda: lines.extend(process.stdout))
    reader.start()
    try:
        yield lines
    finally:
        process.kill()
        reader.join()


def test_the_link_prints_the_forms_of_kafkas_script(new_broker, scratch):
    broker = new_broker().start()
    corelog("install-tools", scratch / "bin")

    def script(*args):
        link = scratch / "bin/kafka-consumer-groups.sh"
        return run(link, "--bootstrap-server", broker.address, *args)

    fill(broker, "orders", 1004, 0, 0)
    consume(broker, "orders", 2, "--group", "billing")
    assert script("--list").stdout == sample("groups.sh .*--list")
    offsets = script("--describe", "--group", "billing")
    assert offsets.stdout == sample("--describe --group billing")
    assert offsets.stderr == "\nConsumer group 'billing' has no active members.\n"
    state = script("--describe", "--group", "billing", "--state").stdout
    assert re.sub(r":\d+  \(\d\)", ":40313  (2)", state) == sample("billing --state")


def test_a_group_resumes_exactly_after_the_last_printed_record(broker, topic, group):
    lines = numbered(5_000).splitlines(keepends=True)
    produce(broker, topic, b"".join(lines))
    for start, end in [(0, 2), (2, 3_000), (3_000, 5_000)]:
        printed = consume(broker, topic, end - start, "--group", group, text=False)
        assert printed == b"".join(lines[start:end])
        assert committed(broker, group) == [end]


def test_a_group_that_starts_at_the_end_keeps_its_place(broker, topic, group, scratch):
    produce(broker, topic, "old\n")
    (scratch / "consumer").write_text(f"group.id={group}\n")
    reading = ["consume", "--topic", topic, "--consumer.config", scratch / "consumer"]
    with running(broker, *reading, *BRISK) as consumer:
        wait_until(lambda: committed(broker, group) == [1], "the start to be committed")
        interrupt(consumer)
    produce(broker, topic, "new\n")
    assert tool(broker, *reading, "--max-messages", 1).stdout == "new\n"


def test_auto_commit_and_auto_offset_reset_can_be_turned_off(broker, topic, group):
    produce(broker, topic, "a\nb\n")
    quiet = ["--group", group, "--consumer-property", "enable.auto.commit=false"]
    assert consume(broker, topic, 1, *quiet) == consume(broker, topic, 1, *quiet) == "a\n"
    strict = ["--group", group, "--consumer-property", "auto.offset.reset=none"]
    failed = tool(broker, "consume", "--topic", topic, *strict, check=False)
    assert failed.returncode == 1 and f"no commit for {topic}-0" in failed.stderr
    assert described(broker, group)["members"] == []


def test_a_record_that_cannot_be_printed_is_not_committed(broker, topic, group):
    produce(broker, topic, b"ab\nabc\n")
    short = ["--group", group, "--value-deserializer", "ShortDeserializer"]
    assert consume(broker, topic, 2, *short, check=False) == "24930\n"
    assert committed(broker, group) == [1]


def test_each_record_is_printed_once_while_members_come_and_go(broker, topic, group):
    create(broker, topic, "--partitions", 6)
    sent, printed, members = [], [], []
    with ExitStack() as stack:
        producer = stack.enter_context(running(broker, "produce", "--topic", topic))

        def send_and_await(*shares):
            def settled():
                lines = [b"%d\n" % (len(sent) + number) for number in range(50)]
                producer.stdin.write(b"".join(lines))
                sent.extend(lines)
                return len(described(broker, group)["members"]) == len(shares)

            wait_until(settled, "the members to change")
            await_shares(broker, group, *shares)

        for shares in [[6], [3, 3], [2, 2, 2]]:
            reading = member(broker, group, "--topic", topic, "--from-beginning")
            members.append(stack.enter_context(reading))
            printed.append(stack.enter_context(collecting(members[-1])))
            send_and_await(*shares)
        for leaving, shares in zip(members, [[3, 3], [6]], strict=False):
            leaving.send_signal(signal.SIGINT)
            send_and_await(*shares)
        wait_until(
            lambda: sum(filter(None, committed(broker, group))) == len(sent), "all to be committed"
        )
        interrupt(members[-1])
    assert sorted(line for lines in printed for line in lines) == sorted(sent)


@pytest.mark.parametrize("kcat_leads", [False, True])
def test_a_group_is_shared_with_librdkafka(broker, topic, group, kcat_leads):
    create(broker, topic, "--partitions", 3)

    @contextmanager
    def kcat():
        words = ["kcat", "-b", broker.address, "-G", group, "-X", "heartbeat.interval.ms=50", topic]
        with subprocess.Popen(words) as process:
            try:
                yield
            finally:
                process.kill()

    ours = member(broker, group, "--topic", topic)
    first, second = (kcat(), ours) if kcat_leads else (ours, kcat())
    with first:
        await_shares(broker, group, 3)
        with second:
            found = await_shares(broker, group, 2, 1)
    owners = [row["client_id"] for row in found["offsets"]]
    assert owners == ["corelog", "corelog", "rdkafka"] and found["assignment_strategy"] == "range"


def test_a_member_whose_reader_is_stuck_stays_and_commits_only_what_it_wrote(new_broker, topic):
    broker = new_broker({"group.min.session.timeout.ms": 0}).start()
    produce(broker, topic, numbered(20_000))
    short = ["--topic", topic, "--from-beginning", "--consumer-property", "session.timeout.ms=1500"]
    with member(broker, "stuck", *short) as stuck:
        taken = b"".join(next_line(stuck.stdout) for _ in range(2_000))
        [before] = await_shares(broker, "stuck", 1)["members"]
        # The end of a session that began later shows that this one would have ended.
        with member(broker, "clock", *short):
            await_shares(broker, "clock", 1)
        wait_until(lambda: not described(broker, "clock")["members"], "a session to end")
        assert described(broker, "stuck")["members"] == [before]
        interrupt(stuck)
        taken += stuck.stdout.read()
    [offset] = committed(broker, "stuck")
    assert 0 < offset <= taken.count(b"\n") < 20_000
    assert described(broker, "stuck")["state"] == "Empty"


def test_a_rebalance_waits_for_a_stuck_reader_and_repeats_nothing(broker, topic, group):
    create(broker, topic, "--partitions", 2)
    produce(broker, topic, numbered(20_000), "--batch-size", 10_000)
    reading = ["--topic", topic, "--from-beginning"]
    with member(broker, group, *reading) as slow:
        first = next_line(slow.stdout)
        with member(broker, group, *reading) as other, collecting(other) as theirs:
            wait_until(lambda: described(broker, group)["state"] != "Stable", "a rebalance")
            with collecting(slow) as ours:
                await_shares(broker, group, 1, 1)
                wait_until(lambda: sum(filter(None, committed(broker, group))) == 20_000, "the end")
    assert b"".join(sorted([first, *ours, *theirs])) == numbered(20_000)


def test_a_closed_pipe_leaves_the_group_quietly(broker, topic, group):
    produce(broker, topic, numbered(20_000))
    with member(broker, group, "--topic", topic, "--from-beginning") as consumer:
        consumer.stdout.close()
        assert consumer.wait(PATIENCE_S) == 0 and consumer.stderr.read() == b""
    assert (described(broker, group)["state"], committed(broker, group)) == ("Empty", [0])


@pytest.mark.parametrize("in_group", [False, True])
def test_later_topics_and_partitions_are_read_from_their_start(broker, topic, group, in_group):
    create(broker, f"{topic}-1")
    how = ["--group", group, *BRISK] if in_group else BRISK[-2:]
    with (
        running(broker, "consume", "--include", f"{topic}-.", *how) as consumer,
        collecting(consumer) as lines,
    ):
        wait_until(lambda: produce(broker, f"{topic}-1", "probe\n") and lines, "a first record")
        consumer.send_signal(signal.SIGSTOP)
        tool(broker, "topics", "--alter", "--topic", f"{topic}-1", "--partitions", 2)
        broker.kcat("-P", "-t", f"{topic}-1", "-p", 1, input="partition\n")
        consumer.send_signal(signal.SIGCONT)
        wait_until(lambda: b"partition\n" in lines, "the new partition")
        produce(broker, f"{topic}-2", "topic\n")
        wait_until(lambda: b"topic\n" in lines, "the new topic")


def test_a_member_carries_on_after_the_broker_is_killed(new_broker, topic):
    broker = new_broker().start()
    produce(broker, topic, "before\n")
    with member(broker, "billing", "--topic", topic, "--from-beginning") as consumer:
        assert next_line(consumer.stdout) == b"before\n"
        broker.kill()
        broker.start()
        produce(broker, topic, "after\n")
        assert next_line(consumer.stdout) == b"after\n"
        interrupt(consumer)
    assert committed(broker, "billing") == [2]


def test_a_static_member_keeps_its_place_and_fences_its_double(broker, topic, group):
    create(broker, topic, "--partitions", 2)
    static = ["--topic", topic, "--consumer-property", "group.instance.id=till-1"]
    with member(broker, group, *static) as first:
        await_shares(broker, group, 2)
        with member(broker, group, *static) as second:
            assert first.wait(PATIENCE_S) == 1 and b"FencedInstanceId" in first.stderr.read()
            await_shares(broker, group, 2)
            interrupt(second)
    listed = groups(broker, "--describe", "--group", group, "--members", "--verbose").stdout
    titles, row = (line.split() for line in listed.strip().splitlines())
    assert dict(zip(titles, row, strict=True)) == {
        "GROUP": group,
        "CONSUMER-ID": described(broker, group)["members"][0]["consumer_id"],
        "GROUP-INSTANCE-ID": "till-1",
        "HOST": "/127.0.0.1",
        "CLIENT-ID": "corelog",
        "#PARTITIONS": "2",
        "ASSIGNMENT": "(0,1)",
    }


def test_groups_are_listed_by_state_and_type_and_acted_on_together(new_broker, topic):
    broker = new_broker().start()
    fill(broker, topic, 3)
    consume(broker, topic, 1, "--group", "idle")

    def rows(*args, **options):
        return [line.split() for line in groups(broker, *args, **options).stdout.splitlines()]

    with member(broker, "busy", "--topic", topic):
        wait_until(lambda: committed(broker, "busy") == [3], "the member's commit")
        assert rows("--list") == [["busy"], ["idle"]]
        assert rows("--list", "--state")[1:] == [["busy", "Stable"], ["idle", "Empty"]]
        assert rows("--list", "--state", "empty,dead", "--type") == [
            ["GROUP", "TYPE", "STATE"],
            ["idle", "Classic", "Empty"],
        ]
        assert rows("--list", "--type", "consumer") == [["GROUP", "TYPE"]]
        listed = json.loads(groups(broker, "--list", "--state", "stable", "--json").stdout)
        assert listed == [{"group": "busy", "type": "Classic", "state": "Stable"}]
        lags = [row[0:6:5] for row in rows("--describe", "--all-groups") if topic in row]
        assert lags == [["busy", "0"], ["idle", "2"]]

        rewinding = ["--reset-offsets", "--all-groups", "--all-topics", "--to-earliest"]
        rewound = groups(broker, *rewinding, "--execute", check=False)
        assert rewound.returncode == 1 and "group 'busy' is inactive" in rewound.stdout
        assert (committed(broker, "busy"), committed(broker, "idle")) == ([3], [0])
        deleted = groups(broker, "--delete", "--all-groups", check=False)
        assert deleted.returncode == 1 and "'busy' could not be deleted" in deleted.stdout
        assert rows("--list") == [["busy"]]


@pytest.mark.parametrize(
    ("scenario", "offsets"),
    [
        ("--to-earliest", [0, 0]),
        ("--to-latest", [10, 5]),
        ("--to-current", [4, 4]),
        ("--to-offset 7", [7, 5]),
        ("--shift-by -3", [1, 1]),
        ("--shift-by -9", [0, 0]),
        ("--shift-by 9223372036854775807", [10, 5]),
        ("--to-datetime 2000-01-01T00:00:00.000", [0, 0]),
        ("--to-datetime 2999-01-01T00:00:00.000+01:00", [10, 5]),
        ("--by-duration P1D", [0, 0]),
    ],
)
def test_a_reset_is_shown_and_made_only_with_execute(broker, topic, group, scenario, offsets):
    fill(broker, topic, 10, 5)
    reset(broker, group, "--topic", topic, "--to-offset", 4, "--execute")
    shown = reset(broker, group, "--all-topics", *scenario.split())
    assert [line.split() for line in shown.stdout.strip().splitlines()] == [
        ["GROUP", "TOPIC", "PARTITION", "NEW-OFFSET"],
        *([group, topic, str(partition), str(it)] for partition, it in enumerate(offsets)),
    ]
    assert "--execute" in shown.stderr and committed(broker, group) == [4, 4]
    reset(broker, group, "--topic", topic, *scenario.split(), "--execute")
    assert committed(broker, group) == offsets


def test_a_reset_to_a_time_finds_the_first_record_since(broker, topic, group):
    for line in "abc":
        produce(broker, topic, line)
    times_ms = [int(it) for it in stored(broker, topic, "-f", "%T\n").split()]
    time = datetime.fromtimestamp((times_ms[1] + 0.5) / 1000, UTC).isoformat("T", "milliseconds")
    shown = reset(broker, group, "--topic", topic, "--to-datetime", time, "--json").stdout
    first = times_ms.index(times_ms[1])
    assert json.loads(shown) == [
        {"group": group, "topic": topic, "partition": 0, "new_offset": first}
    ]


def test_an_export_can_be_restored_for_one_group_or_several(broker, topic, group, scratch):
    fill(broker, topic, 10, 5, 1)
    odd, plan = f'{group},"2"', scratch / "plan.csv"
    for names, first_line in [([group], ""), ([group, odd], f"{group},")]:
        chosen = ["--reset-offsets", *properties(*names, flag="--group")]
        exported = groups(broker, *chosen, "--topic", f"{topic}:0,1", "--to-offset", 7, "--export")
        assert exported.stdout.startswith(f"{first_line}{topic},0,7\n")
        plan.write_text(exported.stdout + "\n")
        groups(broker, *chosen, "--from-file", plan, "--execute")
        assert committed(broker, names[-1]) == [7, 5]
    plan.write_text(f"{topic},0,1\n{topic},1,many\n")
    failed = reset(broker, group, "--from-file", plan, "--execute", check=False)
    assert "line 2: the offset is not a number" in failed.stderr
    assert committed(broker, group) == [7, 5]


def test_a_reset_that_cannot_be_made_changes_nothing(broker, topic, group):
    fill(broker, topic, 10, 5)
    reset(broker, group, "--topic", f"{topic}:0", "--to-offset", 4, "--execute")
    for words, message in [
        (["--topic", topic, "--shift-by", 1], f"no offset in {topic}-1 to shift"),
        (["--topic", f"{topic}:0,9", "--to-latest"], "has no partition 9"),
    ]:
        failed = reset(broker, group, *words, "--execute", check=False)
        assert failed.returncode == 1 and message in failed.stdout
    assert committed(broker, group) == [4]


def test_offsets_are_deleted_unless_the_group_reads_their_topic(broker, topic, group):
    fill(broker, topic, 1, 2, 3)
    reset(broker, group, "--topic", topic, "--to-latest", "--execute")
    deleting = ["--delete-offsets", "--group", group, "--topic"]
    with member(broker, group, "--topic", topic) as consumer:
        await_shares(broker, group, 3)
        refused = groups(broker, *deleting, topic, check=False)
        assert refused.returncode == 1 and refused.stdout.count("still reads the topic") == 3
        interrupt(consumer)
    assert groups(broker, *deleting, f"{topic}:0,2").stdout.count("Successful") == 2
    assert committed(broker, group) == [2]
    deleted = groups(broker, "--delete", "--group", group).stdout
    assert deleted == f"Deletion of requested consumer groups ('{group}') was successful.\n"
    for words in [
        [*deleting, topic],
        ["--delete", "--group", group],
        ["--describe", "--group", group],
    ]:
        missing = groups(broker, *words, check=False)
        assert missing.returncode == 1 and "does not exist" in missing.stdout


def test_dump_log_decodes_commits_groups_and_deletions(new_broker, topic):
    broker = new_broker({"offsets.topic.num.partitions": 1}).start()
    produce(broker, topic, "a\nb\n")
    consume(broker, topic, 2, "--group", "billing")
    groups(broker, "--delete", "--group", "billing")
    broker.stop()
    [log] = broker.segments("__consumer_offsets")
    dumped = corelog("dump-log", "--files", log, "--offsets-decoder").stdout
    records = re.findall(r" key: (.*) payload: (.*)", dumped)
    commit_key = f'{{"type":"1","data":{{"group":"billing","topic":"{topic}","partition":0}}}}'
    commit, deletion = (value for key, value in records if key == commit_key)
    assert commit.startswith('{"version":"3","data":{"offset":2,"leaderEpoch":-1,"metadata":"",')
    assert deletion == "<DELETE>"
    stable = next(
        value for key, value in records if key == '{"type":"2","data":{"group":"billing"}}'
    )
    [only] = json.loads(stable)["data"]["members"]
    assert only["subscription"] == {"topics": [topic], "userData": None}
    assert only["assignment"]["assignedPartitions"] == [{"topic": topic, "partitions": [0]}]
    foreign = corelog("dump-log", "--files", broker.segments(topic)[0], "--offsets-decoder")
    assert "Unknown record at offset 1, skipping." in foreign.stdout
