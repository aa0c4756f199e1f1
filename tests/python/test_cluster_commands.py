"""The commands on a cluster: as the guide types them, and while brokers fail."""

import json
import os
import re
import signal
import socket
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import pytest

from cluster import Node, background, write_properties
from harness import KAFKA_FILES, PATIENCE_S, corelog, free_port, run, wait_until
from test_process import processes_with_argument
from test_tools import consume, next_line, produce, running

FOR_EVER = ["--command-property", "request.timeout.ms=1000000"]
FOR_EVER += ["--command-property", "socket.connection.setup.timeout.ms=1000000"]


def least_settings(node, file):
    names = ["broker.id", "listeners", "log.dirs", "zookeeper.connect"]
    write_properties(file, {"num.partitions": 2} | {name: node.settings[name] for name in names})


def settings_as_people_type_them(node, file):
    text = (KAFKA_FILES / "server.properties").read_bytes().decode()
    zookeeper = node.settings["zookeeper.connect"]
    text = text.replace("broker.id=1", f"broker.id={node.id}").replace(
        "127.0.0.1:9092", node.address
    )
    text = text.replace("127.0.0.1:2183", zookeeper)
    file.write_bytes(re.sub(r"127\.0\.0\.1:218[12]\b", zookeeper.split("/")[0], text).encode())


def has_ended(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        # The first thread is a zombie while the others are still ending.
        return stat[0] == "Z" and stat[17] == "1"
    return True


def kill_daemon(file):
    for pid in processes_with_argument(file):
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: has_ended(pid), "the daemon to end")


def wait_for_health(servers):
    def is_healthy():
        status = corelog("cluster", "status", "--bootstrap-server", servers, check=False)
        return status.returncode == 0 and status.stdout.count(" up") == 3

    wait_until(is_healthy, "the cluster to be healthy")


@pytest.mark.parametrize("configure", [least_settings, settings_as_people_type_them])
def test_the_guides_example_works_with_any_one_broker_killed(new_cluster, scratch, configure):
    cluster = new_cluster()
    corelog("install-tools", scratch / "bin")
    environment = os.environ | {"PATH": f"{scratch}/bin:{os.environ['PATH']}"}

    def typed(line, node=cluster[1], **options):
        return run(*line.split(), env=environment, cwd=node.directory, **options)

    def start(node):
        return typed("kafka-server-start.sh -daemon server.properties", node).stderr

    def read_from(node):
        words = f"--bootstrap-server {node.address} --topic kafkatest --from-beginning"
        return typed(f"kafka-console-consumer.sh {words} --max-messages 1").stdout

    try:
        for node in cluster.nodes:
            configure(node, node.directory / "server.properties")
            is_warned = "one copy of __consumer_offsets will not survive" in start(node)
            assert is_warned == (configure is settings_as_people_type_them)
        zookeeper = cluster.settings["zookeeper.connect"]
        words = "--replication-factor 2 --partitions 3 --topic kafkatest"
        created = typed(f"kafka-topics.sh --create --zookeeper {zookeeper} {words}")
        assert created.stdout == "Created topic kafkatest.\n"
        words = f"--broker-list {cluster[1].address} --topic kafkatest"
        typed(f"kafka-console-producer.sh {words}", input="hello world\n")
        assert read_from(cluster[2]) == "hello world\n"
        for node in cluster.nodes:
            wait_for_health(cluster.address)
            kill_daemon(node.directory / "server.properties")
            assert read_from(cluster[node.id % 3 + 1]) == "hello world\n"
            assert typed(f"kafka-topics.sh --list --zookeeper {zookeeper}").stdout == "kafkatest\n"
            start(node)
        typed("kafka-server-stop.sh server.properties")
        assert not processes_with_argument(cluster[1].directory / "server.properties")
    finally:
        for node in cluster.nodes:
            kill_daemon(node.directory / "server.properties")


def test_a_zookeeper_without_brokers_is_named(zookeeper):
    failed = corelog("topics", "--list", "--zookeeper", f"{zookeeper.address}/none", check=False)
    assert failed.returncode == 1 and "no corelog broker" in failed.stderr
    address, soon = f"127.0.0.1:{free_port()}", "--command-property=default.api.timeout.ms=0"
    failed = corelog("topics", "--list", "--zookeeper", address, soon, check=False)
    assert failed.returncode == 1 and address in failed.stderr


def three_ports_in_a_row():
    while True:
        first = free_port()
        with suppress(OSError):
            for port in (first + 1, first + 2):
                socket.create_server(("127.0.0.1", port)).close()
            return first


def local_cluster(directory, port):
    ports = ["--port", port, "--zookeeper-port", free_port()]
    return ["cluster", "local", "--brokers", 3, "--directory", directory, *ports]


def introduction(process):
    """The servers that `cluster local` names, and its children's ids with ZooKeeper's first."""
    text = ""
    while "--bootstrap-server" not in text:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        text += line
    rows = re.findall(r"process (\d+) +log (.+)", text)
    assert len(rows) == 4 and all(Path(log).exists() for _, log in rows)
    return SimpleNamespace(address=text.split()[-1]), [int(pid) for pid, _ in rows]


def test_a_local_cluster_survives_a_kill_keeps_its_data_and_leaves_no_process(scratch):
    words = local_cluster(scratch / "données", three_ports_in_a_row())
    by_hand = scratch / "données/broker-2/server.properties"
    try:
        with background(*words, stdout=PIPE, stderr=PIPE) as local:
            cluster, pids = introduction(local)
            assert "already running" in corelog(*words, check=False).stderr
            produce(cluster, "kept", "before\n")
            wait_for_health(cluster.address)
            os.kill(pids[2], signal.SIGKILL)
            complaint, advice = next_line(local.stderr).split("run: corelog ")
            assert "broker 2 has ended" in complaint
            produce(cluster, "kept", "during\n")
            corelog(*advice.split())
            wait_for_health(cluster.address)
            local.send_signal(signal.SIGINT)
            assert local.wait(2 * PATIENCE_S) == 0
        assert all(map(has_ended, pids)) and not processes_with_argument(by_hand)
    finally:
        kill_daemon(by_hand)

    with background(*words, stdout=PIPE, stderr=PIPE) as local:
        cluster, pids = introduction(local)
        assert consume(cluster, "kept", 2) == "before\nduring\n"
    wait_until(lambda: all(map(has_ended, pids)), "the children of a killed command to end")


def test_a_local_cluster_that_cannot_start_says_why(scratch):
    words = local_cluster(scratch, port := three_ports_in_a_row())
    failed = corelog(*words, env=os.environ | {"ZOOKEEPER_HOME": scratch}, check=False)
    assert failed.returncode == 1 and "ZOOKEEPER_HOME" in failed.stderr
    with socket.create_server(("127.0.0.1", port + 1)):
        failed = corelog(*words, check=False)
    assert failed.returncode == 1
    assert "broker 2 did not start" in failed.stderr and str(port + 1) in failed.stderr
    for file in [scratch / "zookeeper/zoo.cfg", *scratch.glob("*/server.properties")]:
        assert not processes_with_argument(file)


def test_status_names_what_a_dead_broker_has_left_unhealthy(cluster):
    cluster.create("lone", "3")
    cluster.create("strict", "1:3", {"min.insync.replicas": 2})
    cluster.create("wide", 30)
    wait_for_health(cluster.address)
    assert [it["replicas"] for it in cluster.status()["brokers"]] == [31, 30, 32]

    cluster[3].kill()
    wanted = ["no_leader", "under_min_in_sync", *["under_replicated"] * 30]

    def as_wanted():
        status = cluster.status()
        return [it["problem"] for it in status["unhealthy_partitions"]] == wanted and status

    status = wait_until(as_wanted, "each problem to be named")
    assert not status["healthy"] and status["controller"] in (1, 2)
    assert status["brokers"][2] == dict(id=3, address=None, state="gone", replicas=32, leaders=0)
    shown = cluster.tool("cluster", "status", check=False)
    assert shown.returncode == 1 and re.search(r"^3 +- +32 +0 +gone$", shown.stdout, re.MULTILINE)
    assert "  lone-0  leader none  replicas 3" in shown.stdout
    assert shown.stdout.count("  in sync ") == 20 and "and 12 that --json lists" in shown.stdout


@pytest.mark.parametrize("fault", [Node.kill, Node.freeze])
def test_every_command_works_from_the_moment_that_the_controller_fails(cluster, scratch, fault):
    def output(*words):
        return cluster.tool(*words, *FOR_EVER).stdout

    cluster.create("t", "1:2,2:3,3:1")
    lines = "".join(f"{key}\t{key}\n" for key in range(30))
    produce(cluster, "t", lines, "--property", "parse.key=true")
    groups = [f"group-{number}" for number in range(6)]
    for group in groups:
        consume(cluster, "t", 30, "--group", group)
    cluster.wait_until_healthy()
    fault(cluster.controller())

    assert sum(int(line.split(":")[2]) for line in output("offsets", "--topic", "t").split()) == 30
    wait_until(lambda: output("groups", "--list").split() == groups, "all groups to be listed")
    output(
        "groups", "--reset-offsets", "--all-groups", "--all-topics", "--to-earliest", "--execute"
    )
    assert sorted(consume(cluster, "t", 30, "--group", groups[0]).split()) == sorted(
        map(str, range(30))
    )
    output("groups", "--delete", "--all-groups")
    output("topics", "--alter", "--topic", "t", "--partitions", 4)
    assert "PartitionCount: 4" in output("topics", "--describe", "--topic", "t")
    for node in cluster.running:
        output(
            "configs",
            "--alter",
            "--broker",
            node.id,
            "--add-config",
            f"log.retention.ms={node.id}000000",
        )
    for node in cluster.running:
        assert f"log.retention.ms={node.id}000000 " in output(
            "configs", "--describe", "--broker", node.id
        )
    plan = dict(partitions=[dict(topic="t", partition=index, offset=-1) for index in range(3)])
    (scratch / "plan.json").write_text(json.dumps(plan))
    output("delete-records", "--offset-json-file", scratch / "plan.json")
    assert cluster.read("t") == []
    output("topics", "--delete", "--topic", "t")


@pytest.mark.parametrize("group", [[], ["--group", "readers"]], ids=["alone", "group"])
def test_produce_and_consume_leave_a_frozen_broker_that_was_their_only_contact(
    cluster, topic, group
):
    cluster.create(topic, 1)
    first = cluster.leader(topic)
    reading = ["--topic", topic, "--from-beginning", *group, *FOR_EVER]
    with (
        running(first, "consume", *reading) as consumer,
        running(first, "produce", "--topic", topic, *FOR_EVER) as producer,
    ):
        for number, step in enumerate([first.freeze, first.revive, cluster.wait_until_healthy]):
            producer.stdin.write(b"%d\n" % number)
            assert next_line(consumer.stdout) == b"%d\n" % number
            step()
        producer.stdin.close()
        assert producer.wait(PATIENCE_S) == 0
    assert cluster.read(topic) == ["0", "1", "2"]


def test_a_partition_without_a_leader_holds_up_no_other_and_loses_nothing(cluster, topic):
    cluster.create(topic, "1,2")
    keyed = ["--topic", topic, "--property", "parse.key=true"]
    lines = [b"%d\t%d\n" % (key, key) for key in range(20)]
    with (
        running(cluster, "consume", "--topic", topic, "--from-beginning") as consumer,
        running(cluster, "produce", *keyed) as producer,
    ):
        cluster[2].kill()
        read = []
        for half in (lines[:10], lines[10:]):
            producer.stdin.write(b"".join(half))
            while not (read and int(read[-1]) >= int(half[0].split()[0])):
                read.append(next_line(consumer.stdout))
        cluster[2].start()
        producer.stdin.close()
        assert producer.wait(PATIENCE_S) == 0
        read += [next_line(consumer.stdout) for _ in lines[len(read) :]]
    assert sorted(map(int, read)) == list(range(20)) and sum(cluster.ends(topic)) == 20


@pytest.mark.parametrize(
    ("fault", "flags"), [(Node.kill, "--mode end-to-end --group"), (Node.freeze, "--mode produce")]
)
def test_bench_follows_the_leaders(cluster, fault, flags):
    words = (
        f"--topic t --keep-topic --partitions 3 --replication-factor 3 --batch-records 1 {flags}"
    )
    words = [
        *words.split(),
        "--records",
        2000,
        "--rate",
        500,
        "--bootstrap-server",
        cluster.address,
    ]
    with background("bench", "--json", *words, stdout=PIPE) as bench:
        cluster.wait_for_writes("t")
        fault(cluster.leader("t"))
        report = json.loads(bench.communicate(timeout=2 * PATIENCE_S)[0])
    assert report["reconnections"] > 0 and sum(cluster.ends("t")) >= report["records"] >= 2000
    assert {len(it.replica_nodes) for it in cluster.partitions("t")} == {3}
