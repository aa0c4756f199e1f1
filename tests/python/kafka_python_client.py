"""An application of kafka-python, to run under any release of it: ADDRESS TOPIC CODEC."""

import json
import sys
import time

import six

# Release 2.0.2 bundles a `six` whose import hook Python 3.12 no longer calls.
sys.modules["kafka.vendor.six.moves"] = six.moves

import kafka  # noqa: E402
from kafka.admin import ConfigResource, NewTopic  # noqa: E402

address, topic, codec = sys.argv[1:]
now = int(time.time() * 1000)

admin = kafka.KafkaAdminClient(bootstrap_servers=address)
admin.create_topics([NewTopic(topic, 2, 1, topic_configs={"retention.ms": "5000000"})])

compression = None if codec == "none" else codec
producer = kafka.KafkaProducer(
    bootstrap_servers=address, acks="all", retries=9, compression_type=compression
)
sent = [
    producer.send(topic, b"%d" % n * 200, b"key", [("name", b"%d" % n)], 1, now + n)
    for n in range(100)
]
offsets = [future.get(30).offset for future in sent]

partition = kafka.TopicPartition(topic, 1)
consumer = kafka.KafkaConsumer(bootstrap_servers=address, auto_offset_reset="earliest")
consumer.assign([partition])
received = [next(consumer) for _ in sent]

report = {
    "version": kafka.__version__,
    "offsets": offsets,
    "records": [
        [it.key.decode(), it.value.decode(), it.headers[0][1].decode(), it.timestamp - now]
        for it in received
    ],
    "end": consumer.end_offsets([partition])[partition],
    "by_time": consumer.offsets_for_times({partition: now + 42})[partition].offset,
    "listed": topic in admin.list_topics(),
    "described": "5000000" in str(admin.describe_configs([ConfigResource("TOPIC", topic)])),
}
for client in (producer, consumer, admin):
    client.close()
print(json.dumps(report))
