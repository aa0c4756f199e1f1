"""corelog bench verify: that it passes a sound broker, and catches each way of tampering."""

import json

import pytest

from cluster import VIOLATIONS, verdict, verifier
from harness import corelog, wait_until
from test_bench import leftovers
from test_tools import stored
from wire import LATEST, Connection, Error, batch, records


def wait_for_more(broker, topic, count=100):
    with Connection(broker) as client:
        wanted = client.offset(topic, LATEST).offset + count
        wait_until(lambda: client.offset(topic, LATEST).offset > wanted, "more records")


def violations(report):
    return {key: report[key] for key in VIOLATIONS if report[key]}


def test_a_sound_broker_passes_and_is_left_as_it_was(new_broker):
    broker = new_broker().start()
    words = ["bench", "verify", "--bootstrap-server", broker.address, "--duration", 2]
    assert "\nLost          0\n" in corelog(*words).stdout
    assert leftovers(broker) == []
    report = json.loads(corelog(*words, "--json", "--topic", "kept", "--keep-topic").stdout)
    assert report["acknowledged"] == len(stored(broker, "kept", "-f", "%S\n").split()) > 0
    assert report["failed"] == 0 and not violations(report)


@pytest.mark.parametrize(
    ("deletes", "copies", "expected"),
    [
        (True, False, dict(lost=1)),
        (False, True, dict(doubled=1)),
        (True, True, dict(reordered=1, misplaced=1)),
    ],
)
def test_tampering_with_a_record_is_caught(broker, client, topic, deletes, copies, expected):
    client.create(topic)
    client.append(topic, batch(b"from before the run"))
    with verifier(broker, topic) as process:
        # By then it has long read its first record.
        wait_for_more(broker, topic, 1000)
        if copies:
            client.append(topic, batch(records(client.fetch(topic, 1).records)[0].value))
        if deletes:
            topics = [dict(name=topic, partitions=[dict(partition_index=0, offset=2)])]
            reply = client.ask("DeleteRecords", 1, topics=topics, timeout_ms=30_000)
            assert reply.topics[0].partitions[0].error_code == Error.NONE
        report = verdict(process)
    assert process.returncode == 1 and report["violated_partitions"] == [0]
    assert violations(report) == expected | (dict(changed=1) if deletes else {})


def test_sends_that_fail_in_an_outage_are_counted_and_are_no_violation(new_broker, topic, capfd):
    broker = new_broker().start()
    with Connection(broker) as client:
        client.create(topic)
    with verifier(broker, topic, "--delivery-timeout-ms", 300) as process:
        wait_for_more(broker, topic)
        broker.kill()
        wait_until(lambda: "records have failed" in capfd.readouterr().err, "a failure")
        wait_for_more(broker.start(), topic)
        report = verdict(process)
    assert process.returncode == 0 and report["failed"] > 0 and not violations(report)
    assert report["longest_partition_silence_ms"] == report["longest_silence_ms"] >= 300
