"""Links between the nodes of a Ray cluster: an actor on each, and messages in the object store."""

import contextlib
import queue
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import ray

from stager.peers.group import Link, LinkError, Links
from stager.storage.body import Bytes
from stager.threads import in_thread

THREADS = 4  # of an actor: one stages, and the rest take messages


class RayNode:
    """The actor. Messages are plain `bytes`, which Ray stores as they are, without pickling."""

    def __init__(self, me: int, nodes: list[int]) -> None:
        self._me = me
        self._inboxes = {node: queue.SimpleQueue[bytes | None]() for node in nodes}
        self._has_left = False

    def run(self, actors: Mapping[int, Any], stage: Callable[..., Any], *args: Any) -> Any:
        """Call `stage(*args, connect)`."""

        @contextlib.asynccontextmanager
        async def connect(key: str, wait: float) -> AsyncIterator[Links]:
            others: dict[int, Link] = {
                node: _RayLink(self._me, actor, self._inboxes[node])
                for node, actor in actors.items()
                if node != self._me
            }
            yield Links(self._me, others)

        try:
            return stage(*args, connect)
        finally:
            self._has_left = True
            for inbox in self._inboxes.values():
                inbox.put(None)

    def deliver(self, sender: int, message: bytes) -> bool:
        if not self._has_left:
            self._inboxes[sender].put(message)
        return not self._has_left


class _RayLink:
    def __init__(self, me: int, actor: Any, inbox: queue.SimpleQueue[bytes | None]) -> None:
        self._me = me
        self._actor = actor
        self._inbox = inbox

    async def send(self, parts: list[Bytes]) -> None:
        # Ray passes a large argument through its object store, and frees it after the call.
        try:
            is_taken = await in_thread(
                lambda: ray.get(self._actor.deliver.remote(self._me, b"".join(parts)))
            )
        except ray.exceptions.RayError:
            is_taken = False
        if not is_taken:
            raise LinkError

    async def receive(self) -> Bytes:
        if (message := await in_thread(self._inbox.get)) is None:
            raise LinkError
        return message
