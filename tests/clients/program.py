"""What the Python programs share: their arguments, their output and their end."""

import signal
import sys
import threading

stopping = threading.Event()


def main(*commands):
    command, name, *settings = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    by_name = {each.__name__: each for each in commands}
    return by_name[command](name, dict(setting.split("=", 1) for setting in settings))


def keywords(settings):
    """The settings as kafka-python and aiokafka take them."""
    return {
        key.replace(".", "_"): int(value) if value.isdigit() else value
        for key, value in settings.items()
    }


def pairs():
    """The keys and values on the standard input."""
    return (line.split() for line in sys.stdin.buffer)


def say(*words):
    print(*words, flush=True)


def names(partitions):
    return [f"{each.topic}:{each.partition}" for each in partitions]


def say_record(topic, partition, offset, key, value):
    say("record", f"{topic}:{partition}", offset, key.decode(), (value or b"NULL").decode())


def say_member(client_id, indexes_by_topic):
    owned = [f"{topic}:{index}" for topic, indexes in indexes_by_topic for index in indexes]
    say("member", client_id, *owned)


def say_offsets(commits):
    for (topic, index), commit in commits.items():
        say("offset", f"{topic}:{index}", commit.offset)


class Listener:
    """Reports rebalances. It is mixed into the listener class of kafka-python or aiokafka."""

    def on_partitions_assigned(self, partitions):
        say("assigned", *names(partitions))

    def on_partitions_revoked(self, partitions):
        say("revoked", *names(partitions))
