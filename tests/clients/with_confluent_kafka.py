"""The commands of README.md, with confluent-kafka."""

import sys

from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from program import main, names, pairs, say, say_record, stopping


def consume(topic, settings):
    consumer = Consumer(settings)
    consumer.subscribe(
        [topic],
        on_assign=lambda _, partitions: say("assigned", *names(partitions)),
        on_revoke=lambda _, partitions: say("revoked", *names(partitions)),
    )
    while not stopping.is_set():
        if (it := consumer.poll(0.1)) is None:
            continue
        if it.error():
            print(it.error(), file=sys.stderr)
        else:
            say_record(it.topic(), it.partition(), it.offset(), it.key(), it.value())
    consumer.close()


def produce(topic, settings):
    def check(error, _):
        if error:
            raise KafkaException(error)

    producer = Producer(settings)
    for key, value in pairs():
        producer.produce(topic, value, key, on_delivery=check)
        producer.poll(0)
    producer.flush()


def inspect(group, settings):
    admin = AdminClient(settings)
    for listed in admin.list_consumer_groups().result().valid:
        say("group", listed.group_id)
    described = admin.describe_consumer_groups([group])[group].result()
    say("state", described.state.name.title())
    for member in described.members:
        say("member", member.client_id, *names(member.assignment.topic_partitions))
    commits = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])[group]
    for commit in commits.result().topic_partitions:
        say("offset", *names([commit]), commit.offset)


def delete(group, settings):
    admin = AdminClient(settings)
    admin.delete_consumer_groups([group])[group].result()


main(consume, produce, inspect, delete)
