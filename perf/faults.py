"""What can be done to a server. Each fault lasts while it is entered, and is then put right."""

import shutil
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from network import Network
from testbed import Server


@contextmanager
def killed(*servers: Server) -> Iterator[None]:
    for server in servers:
        server.process.kill()
    yield
    for server in servers:
        server.process.wait()
        server.start()


@contextmanager
def stopped(server: Server) -> Iterator[None]:
    server.end(signal.SIGTERM)
    if server.process.returncode != 0:
        server.check()
    yield
    server.start()


@contextmanager
def wiped(broker: Server) -> Iterator[None]:
    with killed(broker):
        broker.process.wait()
        shutil.rmtree(broker.log.with_name("data"))
        yield


@contextmanager
def frozen(server: Server) -> Iterator[None]:
    server.process.send_signal(signal.SIGSTOP)
    yield
    server.process.send_signal(signal.SIGCONT)


@contextmanager
def cut_off(
    network: Network, ips: Iterable[str], server: Server, *, one_way: bool = False
) -> Iterator[None]:
    network.cut(server.host, ips, one_way=one_way)
    yield
    network.heal()
