"""Carrying out the schedule: fetching this node's part while the other parts arrive."""

import asyncio
import hmac
import struct
from collections import Counter, deque
from collections.abc import AsyncIterator, Coroutine
from time import monotonic
from typing import Any

from stager.engine.engine import Engine
from stager.peers.agreement import ReadProof
from stager.peers.group import Group, LinkError, Peer, Topic
from stager.peers.pieces import Pieces, PieceStore
from stager.peers.schedule import Schedule
from stager.progress import log
from stager.staging.fetching import Fetcher
from stager.staging.plan import Task
from stager.storage.body import Bytes
from stager.threads import cancel_and_wait, in_thread
from stager.units import MIB

GRACE_SECONDS = 10.0

_REVIEW_SECONDS = 0.2
_MOST_ASKED = 8  # pieces at once, which bounds the memory
_MOST_ASKED_OF_ONE = 2
_FEWEST_FETCHED = 2  # pieces at once, so that storage is not idle between two
_WORTH_STAYING = MIB  # bytes a second that other nodes take from a finished one
_REQUEST = struct.Struct("<32sQ")  # a signature, and the number of a piece


class Exchange:
    """The supplier of one run. `unpinned` are the names that are in no piece."""

    _store: PieceStore  # these two exist once `supply` has found what the folder holds
    _schedule: Schedule

    def __init__(
        self, group: Group, pieces: Pieces, proof: ReadProof, unpinned: set[str], engine: Engine
    ) -> None:
        self._group = group
        self._pieces = pieces
        self._proof = proof
        self._unpinned = unpinned
        self._engine = engine
        self._peers = deque(group.peers)  # those that it exchanges with
        self._tasks: set[asyncio.Task[None]] = set()
        self._asked: Counter[int] = Counter()  # of each node
        self._fetching: dict[int, int] = {}  # about how many requests each piece takes
        self._given = 0  # by weight
        group.answers[Topic.PIECE] = self._answer

    async def supply(self, tasks: AsyncIterator[list[Task]], fetcher: Fetcher) -> None:
        group, pieces = self._group, self._pieces
        self._store = PieceStore(pieces, fetcher)
        held = await self._store.find_lacking(tasks, self._unpinned)
        group.publish(holds=held)
        proving = self._start(self._prove())

        def all_have_announced() -> bool:
            has_failed = proving.done() and self._proof.key is None
            states = group.state, *(peer.state for peer in group.live)
            return has_failed or all(state.has_pieces for state in states)

        try:
            # Or it would fetch pieces that another node is about to offer.
            await group.until(all_have_announced, group.wait)
            self._schedule = await in_thread(
                Schedule, group.me, group.nodes, pieces.weights, held, monotonic(), GRACE_SECONDS
            )
            await self._follow()
        finally:
            await cancel_and_wait(*self._tasks)
        await fetcher.fetch(self._store.rest())

    async def _prove(self) -> None:
        await self._proof.read()
        self._group.publish(digest=self._proof.sign(self._pieces.digest, self._group.me))

    def failed(self, path: str) -> None:
        self._store.failed.add(path)

    async def _follow(self) -> None:
        group, schedule, review_at = self._group, self._schedule, 0.0
        while True:
            for task in [task for task in self._tasks if task.done()]:
                self._tasks.remove(task)
                task.result()
            for peer in filter(self._agrees, self._peers):
                schedule.heard(peer.index, peer.state.holds)
            if (now := monotonic()) >= review_at:
                self._review(now)
                review_at = now + _REVIEW_SECONDS
            self._start_asks()
            self._start_fetches()
            finished = not (schedule.wanted or self._asked.total())
            group.publish(holds=schedule.done, finished=finished)
            if schedule.is_complete:
                return
            await group.next_change(_REVIEW_SECONDS)

    def _review(self, now: float) -> None:
        schedule, has_key = self._schedule, self._proof.key is not None
        for peer in list(self._peers):
            differs = has_key and peer.state.has_pieces and not self._agrees(peer)
            if differs:
                log.warning("Node %d reads other files, or none, so nothing is shared.", peer.index)
            elif peer.is_lost and not peer.state.finished and schedule.wanted:
                log.warning("Node %d is lost. The rest of its part comes from storage.", peer.index)
            if differs or peer.is_lost:
                self._peers.remove(peer)
                schedule.lost(peer.index)
        was_impatient = schedule.is_impatient
        for node in schedule.review(now):
            log.warning("Node %d is slow. The rest of its part comes from storage.", node)
        if schedule.is_impatient and not was_impatient and self._peers:
            log.warning("The other nodes are slower than storage, so the rest comes from there.")

    def _agrees(self, peer: Peer) -> bool:
        proof, digest = self._proof, self._pieces.digest
        return proof.key is not None and peer.state.digest == proof.sign(digest, peer.index)

    def _start_asks(self) -> None:
        self._peers.rotate()
        for _ in range(_MOST_ASKED_OF_ONE):
            for peer in self._peers:
                if self._asked.total() >= _MOST_ASKED:
                    return
                if peer.is_lost or self._asked[peer.index] >= _MOST_ASKED_OF_ONE:
                    continue
                if (number := self._schedule.next_ask(peer.index)) is not None:
                    self._asked[peer.index] += 1
                    self._start(self._ask(peer, number))

    def _start_fetches(self) -> None:
        """No more than the pacer can use, so that another node may still take over the rest."""
        fetching, window = self._fetching, self._engine.limiter.pacer.window
        while len(fetching) < _FEWEST_FETCHED or sum(fetching.values()) < window:
            if (number := self._schedule.next_fetch()) is None:
                return
            fetching[number] = self._store.requests_for(number)
            self._start(self._fetch(number))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(lambda _: self._group.changed.set())
        return task

    async def _fetch(self, number: int) -> None:
        await self._store.fetch(number)
        del self._fetching[number]
        self._schedule.finish(number)

    async def _ask(self, peer: Peer, number: int) -> None:
        files = self._store.lacking[number]
        request = _REQUEST.pack(self._proof.sign(number), number)
        request += files.to_bytes(files.bit_length() // 8 + 1, "little")
        if (answer := await peer.ask(Topic.PIECE, request)) is None:
            self._schedule.give_back(number)
        else:
            await self._store.receive(number, answer)
            await self._store.fetch(number)
            self._schedule.finish(number)
        self._asked[peer.index] -= 1

    async def _answer(self, request: memoryview) -> list[Bytes]:
        signature, number = _REQUEST.unpack_from(request)
        if not hmac.compare_digest(signature, self._proof.sign(number)):
            raise LinkError
        self._given += self._pieces.weights[number]
        return await self._store.answer(number, int.from_bytes(request[_REQUEST.size :], "little"))

    async def stay(self) -> None:
        """Go on answering until the others are done, or take too little to be worth the wait."""
        group = self._group

        def all_done() -> bool:
            return all(peer.state.finished or not self._agrees(peer) for peer in group.live)

        while True:
            given = self._given
            if await group.until(all_done, GRACE_SECONDS):
                return
            if self._given - given < _WORTH_STAYING * GRACE_SECONDS:
                log.warning("Some nodes are slow, and are left to finish from storage.")
                return
