"""Reading a dataset's entry: which version to ask for, and in which ranges."""

import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from stager.engine.engine import Engine
from stager.engine.pacer import Pacer
from stager.manifests.entry import Entry
from stager.store.base import Cause, MemorySink, Properties, Read, RequestError, Store
from stager.units import KIB, MIB

T = TypeVar("T")
RANGE_SIZE = 8 * MIB
_SMALLEST_RANGE = 256 * KIB


def range_size(pacer: Pacer) -> int:
    """Smaller under a limit on bandwidth, so that no range is a long burst above it."""
    rate = pacer.bytes.rate
    return RANGE_SIZE if rate == math.inf else int(min(RANGE_SIZE, max(_SMALLEST_RANGE, rate / 32)))


def gaps(size: int, done: dict[int, int]) -> list[tuple[int, int]]:
    """The (start, end) spans of `size` bytes that the ranges in `done` leave out."""
    spans, position = [], 0
    for start, end in sorted(done.items()):
        if start > position:
            spans.append((position, start))
        position = max(position, end)
    return [*spans, (position, size)] if position < size else spans


async def read_pinned(fetch: Callable[[Read], Awaitable[T]], read: Read, entry: Entry) -> T:
    """Fetch from the current blob or, if that is no longer the pinned one, from its version."""
    try:
        return await fetch(read)
    except RequestError as error:
        if error.cause not in (Cause.CHANGED, Cause.NOT_FOUND) or not entry.version_id:
            raise
    return await fetch(read._replace(version_id=entry.version_id))


async def read_bytes(
    engine: Engine, store: Store, read: Read, *, urgent: bool = False
) -> tuple[bytes, Properties]:
    """One range, in memory. `read` has no `if_none_match`."""

    async def attempt() -> tuple[bytes, Properties]:
        sink = MemorySink()
        properties = await store.get(read, sink)
        assert properties is not None
        return b"".join(sink.chunks), properties

    size = read.length if read.if_match else None
    return await engine.call(attempt, size=size, measure=lambda got: len(got[0]), urgent=urgent)
