"""Listing a prefix: in parallel where its folders allow, and in the same order on every node.

Nothing here depends on timing or on where the service ends its pages.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from stager.engine.engine import Engine
from stager.errors import CredentialError, StagerError
from stager.selection.entry import Entry
from stager.selection.selection import Selection
from stager.storage.base import Cause, Page, RequestError, Store
from stager.threads import cancel_and_wait

PAGE = 5000
_PARALLEL = 6
_SMALLEST_USEFUL_FOLDER = 500  # below this, a request per folder costs more than it gains

Batches = AsyncGenerator[list[Entry], None]


def first_page_for(selection: Selection) -> int:
    """With --take, a little more than it needs, which shows whether it splits pairs."""
    return min(PAGE, (selection.take or PAGE) + 500)


class Lister:
    def __init__(self, engine: Engine, store: Store) -> None:
        self._engine = engine
        self._store = store
        self._dates: deque[Mapping[str, float]] = deque(maxlen=2 * _PARALLEL)  # by page
        self._begun: Batches | None = None

    async def pages(
        self, prefix: str, *, shallow: bool = False, most: int = PAGE
    ) -> AsyncGenerator[Page, None]:
        """Raises `RequestError`. Each page is asked for only when it is wanted."""
        marker = ""
        while True:
            page = await self._engine.call(
                self._store.list_page, prefix, marker, shallow, most, urgent=True
            )
            self._dates.append(page.modified)
            yield page
            if not (marker := page.marker):
                return
            most = PAGE

    def modified(self, name: str) -> float | None:
        """The time of a name that was listed a moment ago."""
        return next((dates[name] for dates in reversed(self._dates) if name in dates), None)

    async def may_be_folder(self, most: int) -> bool:
        """List the first batch now. `in_order` then starts with it, or with its error."""
        batches = self._batches("", most)
        try:
            first: list[Entry] = await anext(batches, [])
        except (RequestError, StagerError) as error:
            self._begun = _failing(error)
            # A credential for one blob may not list, and some accounts refuse to list a file.
            if isinstance(error, RequestError):
                return error.cause not in (Cause.FORBIDDEN, Cause.REJECTED)
            return not isinstance(error, CredentialError)
        self._begun = _resumed(first, batches)
        return bool(first)

    async def in_order(self, prefix: str, first_page: int = PAGE) -> Batches:
        """In the service's order, in batches of exactly `first_page`, then `PAGE`."""
        begun, self._begun = None if prefix else self._begun, None
        try:
            async with aclosing(begun or self._batches(prefix, first_page)) as batches:
                async for batch in batches:
                    yield batch
        except RequestError as error:
            raise error.ending(f"list {self._store.url}{prefix}") from None

    async def _batches(self, prefix: str, size: int) -> Batches:
        held: list[Entry] = []
        async for page in self.pages(prefix, most=size):
            held += page.entries
            while len(held) >= size:
                yield held[:size]
                held, size = held[size:], PAGE
        if held:
            yield held

    async def in_parallel(self, prefix: str) -> Batches:
        """The first batch shows how large the folders are; large ones are listed side by side."""
        async with aclosing(self.in_order(prefix)) as flat:
            first: list[Entry] = await anext(flat, [])
            yield first
            split = await self._split(prefix, first) if len(first) == PAGE else None
            if split is None:
                async for batch in flat:
                    yield batch
                return
        seen = {entry.path for entry in first}
        yield [entry for entry in split.entries if entry.path not in seen]
        streams = [self.in_order(folder) for folder in split.folders]
        async with aclosing(interleave(streams)) as batches:
            async for batch in batches:
                yield [entry for entry in batch if entry.path not in seen]

    async def _split(self, prefix: str, sample: list[Entry]) -> Page | None:
        """The files and folders at the first level that has several, if listing apart pays."""
        while True:
            parts = {entry.path[len(prefix) :].partition("/")[0] for entry in sample}
            if len(parts) * _SMALLEST_USEFUL_FOLDER > len(sample):
                return None
            level = await self._level(prefix)
            if level is None or level.entries or len(level.folders) != 1:
                return level
            prefix = level.folders[0]

    async def _level(self, prefix: str) -> Page | None:
        entries: list[Entry] = []
        folders: set[str] = set()  # the service may repeat one on the next page
        try:
            async with aclosing(self.pages(prefix, shallow=True)) as pages:
                async for page in pages:
                    entries += page.entries
                    folders.update(page.folders)
                    if len(entries) + len(folders) > PAGE:
                        return None
        except RequestError as error:
            raise error.ending(f"list {self._store.url}{prefix}") from None
        return Page(entries, sorted(folders), "")


async def _resumed(first: list[Entry], rest: Batches) -> Batches:
    async with aclosing(rest):
        if first:
            yield first
        async for batch in rest:
            yield batch


async def _failing(error: Exception) -> Batches:
    raise error
    yield  # which makes this a generator


async def interleave(streams: list[Batches]) -> Batches:
    """A batch from each stream in turn, with the next few already on their way."""
    waiting = deque(streams)
    active: deque[tuple[Batches, asyncio.Future[list[Entry] | None]]] = deque()

    def advance(stream: Batches) -> None:
        active.append((stream, asyncio.ensure_future(anext(stream, None))))

    try:
        while waiting or active:
            while waiting and len(active) < _PARALLEL:
                advance(waiting.popleft())
            batch = await active[0][1]
            stream, _ = active.popleft()
            if batch is not None:
                advance(stream)
                yield batch
    finally:
        await cancel_and_wait(*(fetch for _, fetch in active))
        for stream in streams:
            await stream.aclose()
