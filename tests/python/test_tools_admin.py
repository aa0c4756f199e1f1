"""The commands configs and delete-records, and topics --alter."""

import json

import pytest

from harness import corelog, run
from test_tools import create, produce, sample, stored, tool


def configs(broker, *args, **options):
    return tool(broker, "configs", *args, **options)


def values(broker, *entity):
    [found] = json.loads(configs(broker, "--describe", *entity, "--json").stdout)
    return {name: setting["value"] for name, setting in found["configs"].items()}


def delete_records(broker, scratch, plan):
    (scratch / "plan.json").write_text(plan if isinstance(plan, str) else json.dumps(plan))
    return tool(broker, "delete-records", "--offset-json-file", scratch / "plan.json", check=False)


def test_the_configs_link_prints_the_forms_of_kafkas_script(new_broker, scratch):
    broker = new_broker().start()
    corelog("install-tools", scratch / "bin")
    create(broker, "orders", "--config", "segment.bytes=32768")
    script = [scratch / "bin/kafka-configs.sh", "--bootstrap-server", broker.address]
    entity = ["--entity-type", "topics", "--entity-name", "orders"]
    altered = run(*script, "--alter", *entity, "--add-config", "retention.ms=86400000")
    assert altered.stdout == sample("configs.sh .*--alter.*")
    for described in [entity, entity[:2]]:
        assert run(*script, "--describe", *described).stdout == sample("configs.sh .*--describe.*")
    assert (scratch / "bin/kafka-delete-records.sh").is_symlink()


def test_settings_are_added_from_a_list_or_a_file_and_deleted(broker, topic, scratch):
    create(broker, topic)
    altering = ["--alter", "--topic", topic]
    configs(broker, *altering, "--add-config", "cleanup.policy=[compact,delete],retention.ms=5000")
    (scratch / "more").write_text("segment.ms = 60000\n")
    configs(
        broker, *altering, "--add-config-file", scratch / "more", "--delete-config=retention.ms"
    )
    expected = {"cleanup.policy": "compact,delete", "segment.ms": "60000"}
    assert values(broker, "--topic", topic) == expected
    assert values(broker, "--topic", topic, "--all")["retention.ms"] == "604800000"

    for change, message in [
        (["--add-config", "segment.ms=1000,retention.ms=soon"], "retention.ms"),
        (["--delete-config", "segment.ms,retention.ms"], '"retention.ms", which is not set'),
    ]:
        failed = configs(broker, *altering, *change, check=False)
        assert failed.returncode == 1 and message in failed.stderr
    assert values(broker, "--topic", topic) == expected


def test_one_broker_overrides_the_defaults_of_all(new_broker):
    broker = new_broker({"node.id": 7}).start()
    everyone = ["--entity-type", "brokers", "--entity-default"]
    altered = configs(broker, "--alter", *everyone, "--add-config", "log.retention.ms=5000")
    assert altered.stdout == "Completed updating default config for brokers in the cluster.\n"
    altered = configs(broker, "--alter", "--broker", 7, "--add-config", "log.retention.ms=6000")
    assert altered.stdout == "Completed updating config for broker 7.\n"
    lines = configs(broker, "--describe", "--entity-type", "brokers").stdout.splitlines()
    assert [line.split(" synonyms")[0] for line in lines] == [
        "Dynamic configs for broker 7 are:",
        "  log.retention.ms=6000 sensitive=false",
        "Default configs for brokers in the cluster are:",
        "  log.retention.ms=5000 sensitive=false",
    ]
    configs(broker, "--alter", "--broker", 7, "--delete-config", "log.retention.ms")
    assert values(broker, "--broker", 7) == {}
    assert values(broker, "--broker", 7, "--all")["log.retention.ms"] == "5000"
    assert values(broker, "--broker-defaults") == {"log.retention.ms": "5000"}


def test_alter_adds_partitions_and_never_removes_any(broker, topic):
    produce(broker, topic, "a\n")
    altering = ["topics", "--alter", "--topic", topic, "--partitions"]
    assert tool(broker, *altering, 3).stdout == ""
    broker.kcat("-P", "-t", topic, "-p", 2, input="b\n")
    failed = tool(broker, *altering, 2, check=False)
    assert failed.returncode == 1 and failed.stdout.startswith("Error while executing topic")
    offsets = tool(broker, "offsets", "--topic", topic).stdout.split()
    assert offsets == [f"{topic}:0:1", f"{topic}:1:0", f"{topic}:2:1"]


def test_records_are_deleted_in_each_partition_that_allows_it(broker, topic, scratch):
    create(broker, topic, "--partitions", 3)
    for partition in range(3):
        broker.kcat("-P", "-t", topic, "-p", partition, input="a\nb\nc\n")

    def plan(*offsets):
        entries = [{"topic": topic, "partition": n, "offset": it} for n, it in enumerate(offsets)]
        return {"version": 1, "partitions": entries}

    assert delete_records(broker, scratch, plan(1)).returncode == 0
    mixed = delete_records(broker, scratch, plan(2, -1, 4, 0))
    assert mixed.returncode == 1
    assert mixed.stdout.replace(topic, "t").splitlines() == [
        "Executing records delete operation",
        "Records delete operation completed:",
        "partition: t-0\tlow_watermark: 2",
        "partition: t-1\tlow_watermark: 3",
        "partition: t-2\terror: offset 4 is out of range",
        'partition: t-3\terror: topic "t" has no partition 3',
    ]
    assert [stored(broker, topic, "-p", n) for n in range(3)] == [b"c\n", b"", b"a\nb\nc\n"]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("{", "line 1"),
        ({"version": 2, "partitions": []}, "version is 1"),
        ({"partitions": [{"topic": "t", "partition": 0}]}, "missing field `offset`"),
        ({"partitions": [{"topic": "t", "partition": 0, "offset": 1}] * 2}, "twice"),
    ],
)
def test_a_faulty_plan_is_refused_before_anything_is_deleted(broker, scratch, plan, message):
    failed = delete_records(broker, scratch, plan)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "plan.json" in failed.stderr and message in failed.stderr
