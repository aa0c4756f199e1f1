"""Hosts on one machine: network namespaces around a bridge, with nftables to cut them apart.

The process first moves into a new namespace, which holds the bridge. So nothing here touches the
machine's own network, and the kernel removes all of it when the processes end.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

CLONE_NEWNET = 0x4000_0000
# Where this process, and any client that it starts, is seen by the hosts.
CLIENTS = "10.0.0.1"


@dataclass(frozen=True)
class Host:
    ip: str = "127.0.0.1"
    # The words that go before a command to run it there. They leave it its process id.
    enter: tuple[str, ...] = ()

    def run(self, line: str, text: str = "") -> None:
        subprocess.run([*self.enter, *line.split()], input=text, text=True, check=True)


class Network:
    def __init__(self, hosts: list[Host]) -> None:
        self.hosts = hosts

    def cut(self, host: Host, ips: Iterable[str], *, one_way: bool = False) -> None:
        """Has `host` drop what comes from `ips` and, unless `one_way`, what it sends them."""
        assert host in self.hosts
        others = ", ".join(ip for ip in ips if ip != host.ip)
        rules = [f"add rule ip cuts input ip saddr {{ {others} }} drop"]
        if not one_way:
            rules.append(f"add rule ip cuts output ip daddr {{ {others} }} drop")
        host.run("nft -f -", "\n".join(rules))

    def heal(self) -> None:
        for host in self.hosts:
            host.run("nft flush table ip cuts")


@contextmanager
def private_network(size: int) -> Iterator[Network]:
    """The calling thread stays in its new namespace, where loopback works too."""
    if not (shutil.which("ip") and shutil.which("nft")):
        sys.exit("ip or nft is not on the PATH; on Debian: sudo apt-get install iproute2 nftables")
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        problem = os.strerror(ctypes.get_errno())
        sys.exit(f"cannot make a network namespace: {problem}; run this as root")
    bridge = ["link add hub type bridge", f"address add {CLIENTS}/24 dev hub", "link set hub up"]
    Host().run("ip -batch -", "\n".join(["link set lo up", *bridge]))
    with ExitStack() as hosts:
        yield Network([hosts.enter_context(new_host(number)) for number in range(2, size + 2)])


@contextmanager
def new_host(number: int) -> Iterator[Host]:
    # It says when the namespace is there, and keeps it until its input closes.
    keeper = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(keeper, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not (process.stdout and process.stdout.readline()):
            sys.exit("unshare cannot make a network namespace")
        host = Host(f"10.0.0.{number}", ("nsenter", f"--net=/proc/{process.pid}/ns/net"))
        Host().run(f"ip link add port{number} type veth peer name cable netns {process.pid}")
        Host().run(f"ip link set port{number} master hub up")
        cable = [f"address add {host.ip}/24 dev cable", "link set cable up", "link set lo up"]
        host.run("ip -batch -", "\n".join(cable))
        chains = [
            f"add chain ip cuts {hook} {{ type filter hook {hook} priority 0; }}"
            for hook in ("input", "output")
        ]
        host.run("nft -f -", "\n".join(["add table ip cuts", *chains]))
        yield host
