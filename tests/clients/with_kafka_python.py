"""The commands of README.md, with kafka-python 2.0.2 or 3, whose admin calls differ."""

import signal
import sys
from contextlib import suppress

import six

import program
from program import keywords, pairs, say, say_member, say_offsets, say_record

# Release 2.0.2 bundles a `six` whose import hook Python 3.12 no longer calls.
sys.modules["kafka.vendor.six.moves"] = six.moves

import kafka  # noqa: E402

OLD = kafka.__version__ == "2.0.2"
HOUR_MS = 3_600_000


class Listener(program.Listener, kafka.ConsumerRebalanceListener):
    pass


def consume(topic, settings):
    consumer = kafka.KafkaConsumer(**keywords(settings))
    subscription = {"pattern": topic} if topic.startswith("^") else {"topics": [topic]}
    consumer.subscribe(**subscription, listener=Listener())
    # Release 3 can lose its assignment if a poll times out during a rebalance, so none may.
    # The iterator has no timeout, but that of 2.0.2 can deliver a fetch twice.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            for records in consumer.poll(HOUR_MS).values():
                for it in records:
                    say_record(it.topic, it.partition, it.offset, it.key, it.value)
    consumer.close()


def produce(topic, settings):
    producer = kafka.KafkaProducer(**keywords(settings))
    for acknowledgement in [producer.send(topic, value, key) for key, value in pairs()]:
        acknowledgement.get()
    producer.close()


def inspect(group, settings):
    admin = kafka.KafkaAdminClient(**keywords(settings))
    if OLD:
        for name, _ in admin.list_consumer_groups():
            say("group", name)
        [described] = admin.describe_consumer_groups([group])
        say("state", described.state)
        for member in described.members:
            say_member(member.client_id, member.member_assignment.assignment)
        say_offsets(admin.list_consumer_group_offsets(group))
    else:
        for listed in admin.list_groups():
            say("group", listed["group_id"])
        described = admin.describe_groups([group])[group]
        say("state", described["group_state"])
        for member in described["members"]:
            owned = member["member_assignment"]["assigned_partitions"]
            say_member(member["client_id"], [(it["topic"], it["partitions"]) for it in owned])
        say_offsets(admin.list_group_offsets(group)[group])
    admin.close()


def delete(group, settings):
    admin = kafka.KafkaAdminClient(**keywords(settings))
    if OLD:
        [(_, outcome)] = admin.delete_consumer_groups([group])
        assert outcome is kafka.errors.NoError, outcome
    else:
        outcome = admin.delete_groups([group])[group]
        assert outcome == "OK", outcome
    admin.close()


program.main(consume, produce, inspect, delete)
