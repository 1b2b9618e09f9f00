"""Network namespaces that stand for nodes. They are linked to each other, and to nothing else."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tests.harness import wait_until


class Host(NamedTuple):
    address: str
    pid: int  # of a process that holds the namespace open

    def command(self, *argv):
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, argv)]


def _ip(host, *commands):
    path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    batch = "\n".join(commands).encode()
    subprocess.run(host.command("ip", "-batch", "-"), input=batch, env=path, check=True)


@contextmanager
def linked_hosts(count):
    """The first of them also holds the bridge."""
    with ExitStack() as stack:
        hosts = []
        for number in range(count):
            holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
            stack.enter_context(holder)
            own, other = "/proc/self/ns/net", f"/proc/{holder.pid}/ns/net"
            wait_until(lambda own=own, other=other: os.readlink(own) != os.readlink(other))
            hosts.append(Host(f"10.77.0.{number + 1}", holder.pid))
        _ip(hosts[0], "link add name eth0 type bridge")
        for number, host in enumerate(hosts[1:]):
            _ip(
                hosts[0],
                f"link add name port{number} type veth peer name eth0 netns {host.pid}",
                f"link set port{number} master eth0 up",
            )
        for host in hosts:
            _ip(host, "link set lo up", f"addr add {host.address}/24 dev eth0", "link set eth0 up")
        yield hosts
