"""The fixtures of the end-to-end tests."""

import itertools
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

pytest.register_assert_rewrite("applications", "cluster", "harness", "wire")

from applications import Group  # noqa: E402
from cluster import Cluster, ZooKeeper  # noqa: E402
from harness import TARGET, Broker  # noqa: E402
from wire import Connection  # noqa: E402

numbers = itertools.count()


@contextmanager
def disk_directory():
    # The system's temporary directory may be a tmpfs, which has no direct I/O.
    with tempfile.TemporaryDirectory(prefix="test-", dir=TARGET) as directory:
        yield Path(directory)


@pytest.fixture
def scratch():
    """An empty directory on a real file system."""
    with disk_directory() as directory:
        yield directory


@pytest.fixture(scope="session")
def broker():
    """A running broker with default settings that tests share. Each keeps to its own topics."""
    with disk_directory() as directory, Broker(directory) as shared:
        yield shared.start()


@pytest.fixture
def new_broker(scratch):
    """`new_broker({key: value}).start()` gives a test its own broker, which is stopped after it."""
    with ExitStack() as brokers:
        yield lambda settings=None: brokers.enter_context(
            Broker(scratch / f"broker-{next(numbers)}", settings)
        )


@pytest.fixture(scope="session")
def zookeeper():
    """A running ZooKeeper that tests share. Each cluster has a chroot of its own in it."""
    with disk_directory() as directory, ZooKeeper(directory) as shared:
        yield shared.start()


@pytest.fixture
def new_cluster(scratch, zookeeper):
    """`new_cluster({key: value}).start()` gives a test three brokers, which end with it."""
    with ExitStack() as clusters:
        yield lambda settings=None, zookeeper=zookeeper, size=3: clusters.enter_context(
            Cluster(scratch / f"cluster-{next(numbers)}", zookeeper, size, settings)
        )


@pytest.fixture
def cluster(new_cluster):
    """Three running brokers with default settings."""
    return new_cluster().start()


@pytest.fixture
def topic():
    """A name that no topic has yet."""
    return f"topic-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def client(broker):
    """A plain connection to the shared broker."""
    with Connection(broker) as connection:
        yield connection


@pytest.fixture
def new_group(scratch):
    """`new_group(broker, subscription)` gives a consumer group, whose members end with the test."""
    with ExitStack() as groups:
        yield lambda broker, subscription: groups.enter_context(
            Group(broker, subscription, scratch / f"group-{uuid.uuid4().hex[:12]}")
        )
