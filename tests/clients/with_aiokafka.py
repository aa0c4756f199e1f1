"""The commands of README.md, with aiokafka."""

import asyncio

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRebalanceListener
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment

import program
from program import keywords, pairs, say, say_member, say_offsets, say_record, stopping


class Listener(program.Listener, ConsumerRebalanceListener):
    pass


async def consume(topic, settings):
    consumer = AIOKafkaConsumer(**keywords(settings))
    subscription = {"pattern": topic} if topic.startswith("^") else {"topics": [topic]}
    consumer.subscribe(**subscription, listener=Listener())
    async with consumer:
        while not stopping.is_set():
            for records in (await consumer.getmany(timeout_ms=100)).values():
                for it in records:
                    say_record(it.topic, it.partition, it.offset, it.key, it.value)


async def produce(topic, settings):
    async with AIOKafkaProducer(**keywords(settings)) as producer:
        await asyncio.gather(*[await producer.send(topic, value, key) for key, value in pairs()])


async def inspect(group, settings):
    admin = AIOKafkaAdminClient(**keywords(settings))
    await admin.start()
    for name, *_ in await admin.list_consumer_groups():
        say("group", name)
    [reply] = await admin.describe_consumer_groups([group])
    [described] = reply.to_object()["groups"]
    say("state", described["state"])
    for member in described["members"]:
        owned = ConsumerProtocolMemberAssignment.decode(member["member_assignment"])
        say_member(member["client_id"], owned.assignment)
    say_offsets(await admin.list_consumer_group_offsets(group))
    await admin.close()


asyncio.run(program.main(consume, produce, inspect))
