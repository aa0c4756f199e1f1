"""Producer ids and sequences: a retry is stored once, and nothing overtakes."""

import pytest

from harness import Broker, wait_until
from wire import LATEST, Connection, Error, batch, produce_request, produced

LAST_SEQUENCE = 2**31 - 1


def pairs(writer, count):
    """Consecutive batches of two records."""
    return [batch(b"a", b"b", writer=writer, sequence=2 * number) for number in range(count)]


def test_a_retry_of_the_last_five_batches_gets_the_original_offset(client, topic):
    client.create(topic)
    sent = pairs(client.new_writer(), 6)
    offsets = [client.append(topic, data) for data in sent]
    assert [client.append(topic, data) for data in sent[1:]] == offsets[1:]
    assert client.produce(topic, sent[0]).error_code == Error.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert client.offset(topic, LATEST).offset == 12


def test_a_retry_of_a_batch_in_flight_gets_the_same_offset(client, topic):
    client.create(topic)
    first, second = pairs(client.new_writer(), 2)
    for data in (first, second, first, second):
        client.send(produce_request(topic, {0: data}))
    assert [produced(client.receive())[0].base_offset for _ in range(4)] == [0, 2, 0, 2]


@pytest.mark.parametrize("end", [Broker.stop, Broker.kill])
def test_a_retry_is_recognised_after_restarts(new_broker, topic, end):
    broker = new_broker().start()
    with Connection(broker) as client:
        # The five batches spread over several segments.
        client.create(topic, settings={"segment.bytes": 200})
        *sent, following = pairs(client.new_writer(), 8)
        offsets = [client.append(topic, data) for data in sent]
    for _ in range(2):
        end(broker)
        with Connection(broker.start()) as client:
            assert [client.append(topic, data) for data in sent[-5:]] == offsets[-5:]
    with Connection(broker) as client:
        assert client.append(topic, following) == 14


def test_a_producer_id_is_never_given_twice(new_broker):
    broker, ids = new_broker(), []
    for end in (Broker.kill, Broker.stop, Broker.kill):
        broker.start()
        for _ in range(4):
            with Connection(broker) as client:
                ids += [client.new_writer()[0] for _ in range(5)]
        end(broker)
    assert len(set(ids)) == 60 and min(ids) >= 0


def test_a_gap_in_the_sequence_is_refused(client, topic):
    client.create(topic)
    first, second, third = pairs(client.new_writer(), 3)
    client.append(topic, first)
    reply = client.produce(topic, third)
    assert (reply.error_code, reply.base_offset) == (Error.OUT_OF_ORDER_SEQUENCE_NUMBER, -1)
    assert [client.append(topic, second), client.append(topic, third)] == [2, 4]


def test_the_second_batch_cannot_overtake_the_first_on_a_new_partition(client, topic):
    client.create(topic)
    first, second = pairs(client.new_writer(), 2)
    assert client.produce(topic, second).error_code == Error.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert [client.append(topic, first), client.append(topic, second)] == [0, 2]


def test_the_second_batch_cannot_overtake_the_first_after_other_producers(client, topic):
    client.create(topic)
    first, second = pairs(client.new_writer(), 2)
    client.append(topic, batch(b"another's", writer=client.new_writer(), sequence=0))
    assert client.produce(topic, second).error_code == Error.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert [client.append(topic, first), client.append(topic, second)] == [1, 3]


@pytest.mark.parametrize(("start", "following"), [(LAST_SEQUENCE - 1, 0), (LAST_SEQUENCE, 1)])
def test_sequences_wrap_to_zero(client, topic, start, following):
    # A producer that may come from an earlier topic of this name can start anywhere.
    writer = client.new_writer()
    client.create(topic)
    client.delete(name=topic)
    client.create(topic)
    client.append(topic, batch(b"another's"))
    sent = [batch(b"a", b"b", writer=writer, sequence=number) for number in (start, following)]
    assert [client.append(topic, data) for data in sent * 2] == [1, 3, 1, 3]


def test_a_new_epoch_starts_at_zero_and_fences_the_old_one(client, topic):
    client.create(topic)
    producer_id, epoch = client.new_writer()
    old, new = pairs((producer_id, epoch), 2), pairs((producer_id, epoch + 1), 2)
    client.append(topic, old[0])
    assert client.produce(topic, new[1]).error_code == Error.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert client.append(topic, new[0]) == 2
    assert client.produce(topic, old[1]).error_code == Error.INVALID_PRODUCER_EPOCH


def test_a_producer_whose_state_has_expired_goes_on_at_any_sequence(new_broker, topic):
    with Connection(new_broker({"producer.id.expiration.ms": 100}).start()) as client:
        client.create(topic)
        first, *_, later = pairs(client.new_writer(), 9)
        client.append(topic, first)
        wait_until(lambda: client.produce(topic, later).base_offset == 2, "the state to expire")


def test_a_log_without_its_checkpoint_may_have_forgotten_any_earlier_producer(new_broker, topic):
    broker = new_broker().start()
    with Connection(broker) as client:
        client.create(topic)
        client.append(topic, batch(b"another's"))
        earlier = client.new_writer()
    broker.stop()
    for checkpoint in broker.data.rglob("*.checkpoint"):
        checkpoint.unlink()
    with Connection(broker.start()) as client:
        assert client.append(topic, pairs(earlier, 2)[1]) == 1
        reply = client.produce(topic, pairs(client.new_writer(), 2)[1])
        assert reply.error_code == Error.OUT_OF_ORDER_SEQUENCE_NUMBER
