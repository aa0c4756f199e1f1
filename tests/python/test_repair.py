"""Damaged files: a cluster mends them by itself, and `corelog repair` salvages a single node's."""

from harness import corelog, wait_until
from wire import Connection, Error, batch


def flip(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


def test_repair_names_the_lost_offsets_and_clients_read_across_the_gap(new_broker, topic):
    broker = new_broker().start()
    values = [b"value %d" % number for number in range(10)]
    with Connection(broker) as client:
        client.create(topic)
        for value in values:
            client.append(topic, batch(value))
    assert "is in use" in corelog("repair", *broker.overrides, check=False).stderr
    broker.stop()
    [segment] = broker.segments(topic)
    flip(segment, segment.read_bytes().index(values[4]))
    original = segment.read_bytes()
    with Connection(broker.start()) as client:
        assert client.fetch(topic, 4).error_code == Error.CORRUPT_MESSAGE
    assert "corelog repair" in broker.log
    broker.stop()

    lost = f"{topic}-0: offset 4 is lost\n"
    assert lost in corelog("repair", "--dry-run", *broker.overrides).stdout
    assert not (broker.data / "set-aside").exists()
    assert lost in corelog("repair", *broker.overrides).stdout
    assert [it.read_bytes() for it in broker.data.glob("set-aside/**/*.log")] == [original]
    with Connection(broker.start()) as client:
        assert client.append(topic, batch(b"value 10")) == 10
    read = broker.kcat("-C", "-e", "-q", "-t", topic, "-f", "%o %s\n").stdout.splitlines()
    assert read == [f"{number} value {number}" for number in range(11) if number != 4]
    assert " WARN " not in broker.log and " ERROR " not in broker.log


def test_a_cluster_mends_flipped_bits_and_refills_a_log_that_lacks_a_file(new_cluster, topic):
    cluster = new_cluster({"log.scrub.bytes.per.second": 100 << 20}).start()
    cluster.create(topic, "1:2:3", {"segment.bytes": 500})
    numbers = [str(number) for number in range(200)]
    for first in range(0, 200, 50):
        cluster.write(topic, numbers[first : first + 50])
    cluster.wait_until_healthy()
    for node in cluster.nodes:
        node.stop()
    whole = cluster[1].files(topic)
    flip(cluster[1].segments(topic)[0], 30)
    flip(cluster[2].segments(topic)[1], 30)
    cluster[3].segments(topic)[2].unlink()

    assert cluster.start().read(topic) == numbers
    for node in cluster.nodes[:2]:
        wait_until(lambda node=node: "repaired from another replica" in node.log, "a repair")
    cluster.wait_for_in_sync(topic, 1, 2, 3)
    wait_until(lambda: not list(cluster[3].data.glob("set-aside/damaged/*")), "the old files to go")
    cluster.stop_and_compare(topic)
    assert cluster[1].files(topic) == whole
