"""Links between the nodes of a launcher's job: a gloo group of its own, with one process a node.

The group is never registered with `torch.distributed`, so the job's default group may be made
before or after it.
"""

import asyncio
import contextlib
import errno
import importlib
import ipaddress
import os
import socket
import threading
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from itertools import count
from typing import Any, NamedTuple

from stager.launchers import Rendezvous
from stager.peers.group import LARGEST_MESSAGE, Link, LinkError, Links
from stager.progress import log
from stager.storage.body import Bytes
from stager.threads import in_thread

_POLL_SECONDS = 0.1
_CONNECT_SECONDS = 15.0
_CLOSE_SECONDS = 1.0
# A timeout in gloo closes all of a group's links, so a silent node is noticed by `Group` instead.
_NEVER = timedelta(days=365)
_MESSAGES, _UNUSED_TAG = range(2)

# The downloads of one process share a store, which ends with the last of them.
_servers: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
_serving = threading.Lock()


@contextlib.asynccontextmanager
async def connect(place: Rendezvous, key: str, wait: float) -> AsyncIterator[Links]:
    gloo = _Gloo(place)
    try:
        try:
            await in_thread(importlib.import_module, "torch.distributed")
            # A store whose host has frozen keeps its clients waiting for ever.
            async with asyncio.timeout(wait + 2 * _CONNECT_SECONDS):
                members = await in_thread(gloo.join, key, wait)
        except (RuntimeError, OSError, ValueError, ImportError) as error:
            reason = str(error).partition("\n")[0] or f"{place.host} stopped answering."
            log.warning("The nodes could not form a group, so all comes from storage. %s", reason)
            members = []
        else:
            if absent := sorted(set(range(place.nodes)) - set(members)):
                log.warning(
                    "%d of %d nodes did not join within %g s (%s%s), so %s from storage.",
                    len(absent),
                    place.nodes,
                    wait,
                    ", ".join(f"node {node}" for node in absent[:5]),
                    ", ..." if absent[5:] else "",
                    "the rest share their part" if members[1:] else "all comes",
                )
        others: dict[int, Link] = {
            node: _GlooLink(gloo, rank) for rank, node in enumerate(members) if node != place.node
        }
        yield Links(place.node, others)
    finally:
        await asyncio.shield(in_thread(gloo.close))


def _serve(dist: Any, place: Rendezvous) -> Any:
    """The store that node 0 serves, at MASTER_ADDR alone. None if another process serves it."""
    family, *_, address = socket.getaddrinfo(place.host, place.port, type=socket.SOCK_STREAM)[0]
    own_names = {socket.gethostname(), socket.gethostname().partition(".")[0]} - {"localhost"}
    if _is_loopback(str(address[0])) and own_names & {place.host, place.host.partition(".")[0]}:
        # Debian resolves a machine's own name to loopback, so its real address is unknown here.
        family, address = socket.AF_INET, ("0.0.0.0", place.port)
    with _serving:
        if (server := _servers.get(address)) is not None:
            return server
        try:
            listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            raise
        server = _servers[address] = dist.TCPStore(
            place.host,
            place.port,
            is_master=True,
            timeout=timedelta(seconds=_CONNECT_SECONDS),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return server


class _Gloo:
    """The group, and the store through which its nodes meet. All of its methods block."""

    def __init__(self, place: Rendezvous) -> None:
        self._place = place
        self._server: Any = None
        self._group: Any = None
        self._closed = threading.Event()
        self._inside: set[threading.Thread] = set()

    def join(self, key: str, wait: float) -> list[int]:
        """The nodes of the group, in the order of their ranks."""
        import torch.distributed as dist

        if not (dist.is_available() and dist.is_gloo_available()):
            raise RuntimeError("This build of torch has no gloo.")
        end = time.monotonic() + wait
        with self._in_torch():
            while True:
                try:
                    store, members = self._meet(dist, key, end)
                    break
                except (RuntimeError, OSError) as error:
                    # An earlier call's store may just have ended, so try again.
                    if self._closed.wait(_POLL_SECONDS) or time.monotonic() > end:
                        host, port = self._place.host, self._place.port
                        raise OSError(
                            f"No answer from {host}:{port} in {wait:g} s: {error}"
                        ) from None
            nodes = sorted(members)
            if len(nodes) > 1:
                self._group = self._form_group(dist, store, members)
        return nodes

    def _form_group(self, dist: Any, store: Any, members: dict[int, str]) -> Any:
        timeout = timedelta(seconds=_CONNECT_SECONDS)
        store.set_timeout(timeout)
        seat = store, sorted(members).index(self._place.node), len(members)
        try:
            # Only private options choose a group's address without changing the job's environment.
            options = dist.ProcessGroupGloo._Options()
            options._timeout = timeout
            options._devices = [self._device(dist, members)]
            return dist.ProcessGroupGloo(*seat, options)
        except (AttributeError, TypeError):  # then gloo chooses, as for the job's own groups
            return dist.ProcessGroupGloo(*seat, timeout)

    def _meet(self, dist: Any, key: str, end: float) -> tuple[Any, dict[int, str]]:
        """Sign up for the first round that is still open, and wait for the others.

        The first node to see everybody, or to run out of time, closes the round with the list that
        all then use. Returns the round's part of the store, and each member's address.
        """
        place, timeout = self._place, timedelta(seconds=_CONNECT_SECONDS)
        if place.node == 0 and not place.is_served and self._server is None:
            self._server = _serve(dist, place)
        # torch would print a stack trace for each refused connection.
        with socket.create_connection((place.host, place.port), _CLOSE_SECONDS) as probe:
            address = probe.getsockname()[0]
        client = dist.TCPStore(place.host, place.port, timeout=timeout)
        for number in count():
            store = dist.PrefixStore(f"stager/{place.job}/{key}/{number}", client)
            if store.check(["members"]) or store.add(f"seat/{place.node}", 1) > 1:
                continue
            store.append("present", f"{place.node}={address} ")
            while not store.check(["members"]):
                present = store.get("present").decode()
                is_late = time.monotonic() > end or self._closed.is_set()
                if is_late or len(present.split()) >= place.nodes:
                    store.compare_set("members", "", present)
                else:
                    time.sleep(_POLL_SECONDS)
            seats = (seat.partition("=") for seat in store.get("members").decode().split())
            if place.node in (members := {int(node): address for node, _, address in seats}):
                break
        return store, members

    def _device(self, dist: Any, members: dict[int, str]) -> Any:
        """gloo's own choice is the host name's address, which is often one of loopback."""
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            return dist.ProcessGroupGloo.create_device(interface=interface.partition(",")[0])
        address = members[self._place.node]
        if _is_loopback(address):  # the store is on this node, so ask for the route to another
            for other in members.values():
                if not _is_loopback(other):
                    family = socket.AF_INET6 if ":" in other else socket.AF_INET
                    with socket.socket(family, socket.SOCK_DGRAM) as route:
                        route.connect((other, self._place.port))  # it sends nothing
                        address = route.getsockname()[0]
                    break
        return dist.ProcessGroupGloo.create_device(hostname=address)

    def send(self, rank: int, parts: list[Bytes]) -> None:
        message = bytearray().join(parts)
        self._move("send", rank, bytearray(len(message).to_bytes(8, "little")))
        self._move("send", rank, message)

    def receive(self, rank: int) -> bytearray:
        length = int.from_bytes(self._move("recv", rank, bytearray(8)), "little")
        if not 0 < length <= LARGEST_MESSAGE:
            raise LinkError
        return self._move("recv", rank, bytearray(length))

    def _move(self, verb: str, rank: int, buffer: bytearray) -> bytearray:
        import torch

        with self._in_torch():
            if self._closed.is_set():
                raise LinkError
            tensor = torch.frombuffer(buffer, dtype=torch.uint8)
            try:
                getattr(self._group, verb)([tensor], rank, _MESSAGES).wait(_NEVER)
            except RuntimeError:
                raise LinkError from None
            finally:
                del tensor
        return buffer

    @contextlib.contextmanager
    def _in_torch(self) -> Iterator[None]:
        """A thread that comes back from torch while Python exits would abort the process."""
        self._inside.add(threading.current_thread())
        try:
            yield
        finally:
            self._inside.discard(threading.current_thread())

    def close(self) -> None:
        self._closed.set()
        if self._group is not None:
            import torch

            # Only a timeout closes gloo's links, and so wakes the threads that wait on them.
            for rank in set(range(self._group.size())) - {self._group.rank()}:
                with contextlib.suppress(RuntimeError):
                    never_sent = self._group.recv([torch.zeros(1)], rank, _UNUSED_TAG)
                    never_sent.wait(timedelta(milliseconds=1))
        end = time.monotonic() + _CLOSE_SECONDS
        for thread in list(self._inside):
            thread.join(max(0, end - time.monotonic()))
        self._group = self._server = None


class _GlooLink(NamedTuple):
    gloo: _Gloo
    rank: int

    async def send(self, parts: list[Bytes]) -> None:
        await in_thread(self.gloo.send, self.rank, parts)

    async def receive(self) -> Bytes:
        return await in_thread(self.gloo.receive, self.rank)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
