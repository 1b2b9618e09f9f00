"""What the nodes say to each other, over links that a transport provides.

A node answers requests, and sends its state when that changes and once a second, as a heartbeat.
Messages are fixed fields and raw bytes.
"""

import asyncio
import contextlib
import enum
import struct
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from itertools import count
from time import monotonic
from typing import Any, NamedTuple, Protocol

from stager.storage.body import Bytes
from stager.threads import cancel_and_wait
from stager.units import MIB

LARGEST_MESSAGE = 64 * MIB
SILENT_SECONDS = 15.0  # then a node counts as lost

_ANSWER_SECONDS = 30.0
_BEAT_SECONDS = 1.0
_GOODBYE_SECONDS = 2.0
_MOST_ANSWERS = 8  # in memory at once

_HEADER = struct.Struct("<BQ")  # the kind, and the number that ties an answer to its request
_STATE, _ANSWER = range(2)
_STATE_FIELDS = struct.Struct("<q??32s")
_NO_DIGEST = bytes(32)


class Topic(enum.IntEnum):
    """The kinds of message that are requests."""

    PIN = 2
    PIECE = 3
    PROOF = 4


class LinkError(Exception):
    """The other node is gone, or cannot be reached."""


class Link(Protocol):
    """Carries whole messages to one node, in order. Both calls fail with `LinkError`."""

    async def send(self, parts: list[Bytes]) -> None:
        """Send the parts as one message. There is one call at a time."""

    async def receive(self) -> Bytes: ...


class Links(NamedTuple):
    """What a transport gives: this node's index, and a link to each other node that came."""

    me: int
    others: Mapping[int, Link]


Connect = Callable[[str, float], contextlib.AbstractAsyncContextManager[Links]]
"""Joins the nodes that give the same key within so many seconds."""


class NodeState(NamedTuple):
    progress: int = 0  # keeps changing while its pinning makes progress
    has_pin: bool = False  # it can pass on the pinned selection
    finished: bool = False  # it will ask for nothing more
    digest: bytes = _NO_DIGEST  # of its list of pieces, signed with its proof
    holds: int = 0  # the pieces that it can be asked for

    @property
    def has_pieces(self) -> bool:
        return self.digest != _NO_DIGEST

    def encode(self) -> bytes:
        holds = self.holds.to_bytes(self.holds.bit_length() // 8 + 1, "little")
        return _STATE_FIELDS.pack(*self[:4]) + holds

    @classmethod
    def decode(cls, data: memoryview) -> "NodeState":
        holds = int.from_bytes(data[_STATE_FIELDS.size :], "little")
        return cls._make((*_STATE_FIELDS.unpack_from(data), holds))


class Peer:
    def __init__(self, index: int, link: Link, changed: asyncio.Event) -> None:
        self.index = index
        self.link = link
        self.state = NodeState()
        self.is_lost = False
        self.tasks: set[asyncio.Task[None]] = set()
        self.awaited: dict[int, asyncio.Future[memoryview | None]] = {}
        self._changed = changed
        self._numbers = count()
        self._sending = asyncio.Lock()

    async def send(self, kind: int, number: int, parts: list[Bytes]) -> None:
        async with self._sending:
            if self.is_lost:
                raise LinkError
            await self.link.send([_HEADER.pack(kind, number), *parts])

    async def ask(self, topic: Topic, request: bytes) -> memoryview | None:
        """The answer, or None if the node is lost."""
        if self.is_lost:
            return None
        number = next(self._numbers)
        self.awaited[number] = asyncio.get_running_loop().create_future()
        self.start(self.send(topic, number, [request]))
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await self.awaited[number]
        except TimeoutError:
            self.lose()
            return None
        finally:
            del self.awaited[number]

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        """Whatever goes wrong on a link costs only that link."""

        def ended(task: asyncio.Task[None]) -> None:
            self.tasks.discard(task)
            if not task.cancelled() and task.exception():
                self.lose()

        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(ended)

    def lose(self) -> None:
        self.is_lost = True
        for task in self.tasks:
            task.cancel()
        for answer in self.awaited.values():
            if not answer.done():
                answer.set_result(None)
        self._changed.set()


class Group:
    """This node among the others. `wait` is how long one of them may take to speak first."""

    def __init__(self, links: Links, wait: float) -> None:
        self.me = links.me
        self.wait = wait
        self.nodes = sorted([links.me, *links.others])
        self.state = NodeState()
        self.changed = asyncio.Event()
        self.peers = [Peer(n, links.others[n], self.changed) for n in sorted(links.others)]
        self.answers: dict[int, Callable[[memoryview], Awaitable[list[Bytes]]]] = {}  # by topic
        self._answering = asyncio.Semaphore(_MOST_ANSWERS)
        for peer in self.peers:
            peer.start(self._listen(peer, max(wait, SILENT_SECONDS)))
            peer.start(self._tell(peer))

    @property
    def live(self) -> list[Peer]:
        return [peer for peer in self.peers if not peer.is_lost]

    def publish(self, **changes: Any) -> None:
        self.state = self.state._replace(**changes)

    async def next_change(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.changed.wait()
        self.changed.clear()

    async def until(self, condition: Callable[[], bool], seconds: float) -> bool:
        end = monotonic() + seconds
        while not condition():
            if (left := end - monotonic()) <= 0:
                return False
            await self.next_change(left)
        return True

    async def close(self) -> None:
        goodbyes = [peer.send(_STATE, 0, [self.state.encode()]) for peer in self.live]
        try:
            with contextlib.suppress(TimeoutError):
                sending = asyncio.gather(*goodbyes, return_exceptions=True)
                async with asyncio.timeout(_GOODBYE_SECONDS):
                    await sending
        finally:
            await cancel_and_wait(*(task for peer in self.peers for task in peer.tasks))

    async def _tell(self, peer: Peer) -> None:
        told, told_at = None, 0.0
        while True:
            if self.state != told or monotonic() - told_at > _BEAT_SECONDS:
                told, told_at = self.state, monotonic()
                await peer.send(_STATE, 0, [told.encode()])
            await asyncio.sleep(max(0.05, len(self.peers) / 500))  # at most 500 a second in all

    async def _listen(self, peer: Peer, patience: float) -> None:
        while True:
            async with asyncio.timeout(patience):
                message = memoryview(await peer.link.receive())
            patience = SILENT_SECONDS
            kind, number = _HEADER.unpack_from(message)
            body = message[_HEADER.size :]
            if kind == _STATE:
                peer.state = NodeState.decode(body)
                self.changed.set()
            elif kind != _ANSWER:
                peer.start(self._reply(peer, kind, number, body))
            elif (answer := peer.awaited.get(number)) and not answer.done():
                answer.set_result(body)
            del message, body  # or each idle link would keep its last piece in memory

    async def _reply(self, peer: Peer, topic: int, number: int, request: memoryview) -> None:
        async with self._answering:
            await peer.send(_ANSWER, number, await self.answers[topic](request))
