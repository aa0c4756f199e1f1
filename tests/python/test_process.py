"""The broker as a process: how it starts, runs and stops, and when it refuses to."""

import ctypes
import errno
import os
import re
import signal
import struct
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from harness import CPUS, KAFKA_FILES, corelog, free_port, wait_until
from wire import FOR_EVER_MS, Connection, batch, fetch_request


def refusal(broker, *args, **options):
    """What a broker that must not start says."""
    command = ["serve", *args, *broker.overrides]
    result = corelog(*command, check=False, cwd=broker.directory, **options)
    assert result.returncode == 1 and "panicked" not in result.stderr, result
    return result.stderr


@pytest.mark.parametrize("cpus", [CPUS[-1:], CPUS[:4]], ids=["one", "several"])
def test_each_shard_is_pinned_to_a_cpu_of_its_own(new_broker, cpus):
    broker = new_broker({"cpu.set": ",".join(map(str, cpus))}).start()
    threads = Path(f"/proc/{broker.process.pid}/task").iterdir()
    named = [((thread / "comm").read_text().strip(), int(thread.name)) for thread in threads]
    shards = {
        (name, *os.sched_getaffinity(thread))
        for name, thread in named
        if re.fullmatch(r"shard-\d+", name)
    }
    assert shards == {(f"shard-{index}", cpu) for index, cpu in enumerate(cpus)}


def test_segments_are_open_for_direct_io(new_broker, topic):
    broker = new_broker().start()
    process = Path(f"/proc/{broker.process.pid}")

    def flags_of_open_segments():
        client.append(topic, batch(bytes(500_000)))
        found = []
        for descriptor in (process / "fd").iterdir():
            with suppress(FileNotFoundError):
                if descriptor.readlink() in broker.segments(topic):
                    info = (process / "fdinfo" / descriptor.name).read_text()
                    found.append(int(re.search(r"flags:\s*(\d+)", info)[1], 8))
        return found

    with Connection(broker) as client:
        client.create(topic)
        assert all(flags & os.O_DIRECT for flags in wait_until(flags_of_open_segments, "a segment"))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_broker_cleanly_despite_its_clients(new_broker, topic, how):
    broker = new_broker().start()
    with Connection(broker) as client, Connection(broker) as waiting:
        client.create(topic)
        waiting.send(fetch_request(topic, {0: 0}, min_bytes=10**6, max_wait_ms=FOR_EVER_MS))
        client.append(topic, batch(b"last words"))
        client.socket.sendall(b"\0\0\1\0half a request")
        broker.stop(how)
    assert broker.segments(topic)[0].read_bytes().endswith(b"last words\0")


def test_a_port_is_all_that_a_broker_needs(new_broker, topic):
    broker = new_broker({"listeners": "PLAINTEXT://127.0.0.1:0", "log.dirs": None, "cpu.set": None})
    broker.start().kcat("-P", "-t", topic, input="hello\n")
    assert broker.kcat("-C", "-t", topic, "-c1").stdout == "hello\n"
    broker.stop()
    assert (broker.directory / "corelog-data" / f"{topic}-0").is_dir()


def test_each_listener_advertises_its_own_address(new_broker):
    inside, outside = free_port(), free_port()
    settings = {
        "listeners": f"IN://127.0.0.1:{inside},OUT://127.0.0.1:{outside}",
        "advertised.listeners": "OUT://kafka.invalid:1234",
        "listener.security.protocol.map": "IN:PLAINTEXT,OUT:PLAINTEXT",
    }
    broker = new_broker(settings).start()
    for port, advertised in {
        inside: ("127.0.0.1", inside),
        outside: ("kafka.invalid", 1234),
    }.items():
        broker.port = port
        with Connection(broker) as client:
            [node] = client.ask("Metadata", 12, topics=[]).brokers
            assert (node.host, node.port) == advertised


def test_a_second_broker_is_refused_the_same_directory_or_port(new_broker, topic):
    first = new_broker().start()
    assert str(first.data) in refusal(new_broker({"log.dirs": first.data}))
    assert str(first.port) in refusal(new_broker({"listeners": first.settings["listeners"]}))
    with Connection(first) as client:
        client.create(topic)
        assert client.append(topic, batch(b"a")) == 0


def test_a_directory_of_another_broker_id_is_refused(new_broker):
    broker = new_broker({"broker.id": 41})
    broker.start().stop()
    broker.settings["broker.id"] = 42
    assert re.search(r"\b41\b", refusal(broker))


def test_a_data_directory_that_cannot_be_made_is_named(new_broker, scratch):
    (scratch / "file").touch()
    assert str(scratch / "file") in refusal(new_broker({"log.dirs": scratch / "file/data"}))


def test_only_a_tmpfs_draws_the_warning_that_nothing_is_durable(broker, new_broker):
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
        new_broker({"log.dirs": memory}) as volatile,
    ):
        assert re.search("WARN.*tmpfs", volatile.start().log)
    assert "tmpfs" not in broker.log


def block_io_uring():
    """Makes io_uring_setup fail as under Docker's default seccomp profile."""
    load, jump_if_equal, finish, io_uring_setup = 0x20, 0x15, 0x06, 425
    fail, allow = 0x0005_0000 | errno.EPERM, 0x7FFF_0000
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    steps = [
        (load, 0, 0, 0),
        (jump_if_equal, 0, 1, io_uring_setup),
        (finish, 0, 0, fail),
        (finish, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(filter_mode), program) == 0


def test_a_blocked_io_uring_is_explained(new_broker):
    message = refusal(new_broker(), preexec_fn=block_io_uring)
    assert "io_uring" in message and "seccomp" in message


@pytest.mark.parametrize("mode", [[], ["-daemon"]])
def test_a_bad_value_stops_the_start_naming_file_key_and_value(new_broker, scratch, mode):
    file, broker = scratch / "server.properties", new_broker()
    file.write_text("num.partitions=two\n")
    assert f'{file}: num.partitions is "two"; expected' in refusal(broker, *mode, file)
    assert not broker.data.exists()


def test_a_missing_file_or_missing_security_stops_the_start(new_broker):
    assert "absent.properties" in refusal(new_broker(), "absent.properties")
    assert "SASL_SSL is not supported" in refusal(
        new_broker({"listeners": "SASL_SSL://127.0.0.1:0"})
    )


def test_a_clusters_file_runs_as_a_single_node_when_told_to(new_broker, topic):
    file, broker = KAFKA_FILES / "server.properties", new_broker({"log.dirs": None})
    broker.settings |= {"zookeeper.connect": "", "num.partitons": 5, "ssl.key.password": "hunter2"}
    with Connection(broker.start(file)) as client:
        assert client.create(topic, -1).num_partitions == 2
        assert client.metadata(topic).partitions[0].leader_id == 1
    assert (broker.directory / "kafka-logs").is_dir()
    assert broker.log.count("num.io.threads") == 1 and "hunter2" not in broker.log
    assert re.search("WARN.*num.partitons.*num.partitions", broker.log)


def processes_with_argument(argument):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if bytes(argument) in (process / "cmdline").read_bytes().split(b"\0"):
                found.append(int(process.name))
    return found


def test_a_daemon_is_ready_on_return_and_stop_ends_only_it(broker, new_broker, scratch, topic):
    daemon, file = new_broker(), scratch / "server.properties"
    file.write_text("".join(f"{key}={value}\n" for key, value in daemon.settings.items()))
    try:
        corelog("serve", "-daemon", file)
        with Connection(daemon) as client:
            client.create(topic)
            client.append(topic, batch(b"last words"))
        assert f"ready on {daemon.address}" in (daemon.data / "corelog.log").read_text()
        assert str(daemon.data) in refusal(daemon, "-daemon")
        corelog("stop", file)
        wait_until(lambda: not processes_with_argument(file), "the daemon to end")
    finally:
        for pid in processes_with_argument(file):
            os.kill(pid, signal.SIGKILL)
    assert daemon.segments(topic)[0].read_bytes().endswith(b"last words\0")
    assert corelog("stop", file, check=False).returncode == 1
    assert broker.process.poll() is None
