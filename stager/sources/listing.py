"""Listing a prefix: in parallel where its folders allow, and in the same order on every node.

Nothing here depends on timing or on where the service ends its pages.
"""

import asyncio
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing
from itertools import groupby

from stager.engine.engine import Engine
from stager.engine.scheduler import Scheduler
from stager.errors import CredentialError, StagerError
from stager.selection.entry import Entry, shared_start
from stager.selection.selection import Selection
from stager.storage.base import Cause, Page, RequestError, Store
from stager.storage.body import Properties
from stager.threads import cancel_and_wait, iterate_in_thread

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


Wanted = tuple[str, int, int | None]  # a name, its place in the selection, and its row

_FEWEST_TO_LIST = 64  # Azure bills a page like 12 single requests, and a page may find nothing
_LISTED_PER_FIND = 16  # this many listed blobs take about as long as one single request
_SHORT_PAGE = 50  # what even an empty page counts as
_TRIES = 3  # ever narrower prefixes, before the rest are taken to be sparse


def by_prefix(batches: Iterator[list[Wanted]], most: int = PAGE) -> Iterator[list[list[Wanted]]]:
    """Cut sorted names into the largest groups, up to `most`, with a prefix of their own."""
    names: list[Wanted] = []
    previous = ""
    while (batch := next(batches, None)) or names:
        names += batch or []
        groups, start = [], 0
        while len(names) - start > (most if batch else 0):
            first = names[start][0]
            beyond = names[start + most][0] if start + most < len(names) else None
            outside = [name for name in (previous, beyond) if name]
            length = max((len(shared_start(first, name)) + 1 for name in outside), default=0)
            end = bisect_right(names, first[:length], start, key=lambda name: name[0][:length])
            groups.append(names[start:end])
            previous, start = names[end - 1][0], end
        del names[:start]
        yield groups


class NameLookup:
    """Passes each name that storage has to `on_found`, and each other one to `on_error`."""

    def __init__(
        self,
        engine: Engine,
        store: Store,
        on_found: Callable[[Wanted, Entry | Properties], None],
        on_error: Callable[[Wanted, RequestError], Awaitable[None]] | None = None,
    ) -> None:
        self.lister = Lister(engine, store)
        self._engine = engine
        self._store = store
        self._on_found = on_found
        self._on_error = on_error
        self._may_list = store.lists_by_prefix

    async def run(self, batches: Iterator[list[Wanted]]) -> None:
        """The names must be sorted."""
        async with aclosing(self.sift(batches)) as sparse:
            await Scheduler(self._engine, self._ask).run(sparse)

    async def ask_each(self, names: list[Wanted]) -> None:
        await Scheduler(self._engine, self._ask).run(iterate_in_thread(iter([names])))

    async def _ask(self, name: Wanted) -> None:
        try:
            properties = await self._engine.call(self._store.properties, name[0])
        except RequestError as error:
            if self._on_error:
                await self._on_error(name, error)
        else:
            self._on_found(name, properties)

    async def sift(self, batches: Iterator[list[Wanted]]) -> AsyncGenerator[list[Wanted], None]:
        """Take sorted names, and yield those that must still be asked for one by one."""
        searches: deque[asyncio.Task[list[Wanted]]] = deque()
        try:
            async for groups in iterate_in_thread(by_prefix(batches)):
                yield [name for group in groups if len(group) < _FEWEST_TO_LIST for name in group]
                for group in groups:
                    if len(group) >= _FEWEST_TO_LIST:
                        searches.append(asyncio.create_task(self._search(group, _TRIES)))
                    if len(searches) == _PARALLEL:
                        yield await searches.popleft()
            while searches:
                yield await searches.popleft()
        finally:
            await cancel_and_wait(*searches)

    async def _search(self, group: list[Wanted], tries: int) -> list[Wanted]:
        if len(group) < _FEWEST_TO_LIST or not tries or not self._may_list:
            return group
        prefix = shared_start(group[0][0], group[-1][0])
        left = {name[0]: name for name in group}
        try:
            ended = await self._list(prefix, left)
        except (RequestError, CredentialError):  # the right to read does not include listing
            self._may_list, ended = False, True
        if ended:
            return list(left.values())
        rest: list[Wanted] = []
        for _, part in groupby(left.values(), lambda name: name[0][: len(prefix) + 1]):
            rest += await self._search(list(part), tries - 1)
        return rest

    async def _list(self, prefix: str, left: dict[str, Wanted]) -> bool:
        """Move what is found out of `left`. False if the listing was given up as too sparse."""
        allowance = min(PAGE, 2 * len(left))
        async with aclosing(self.lister.pages(prefix, most=allowance)) as pages:
            async for page in pages:
                allowance -= max(len(page.entries), _SHORT_PAGE)
                for entry in page.entries:
                    if (name := left.pop(entry.path, None)) is not None:
                        self._on_found(name, entry)
                        allowance += _LISTED_PER_FIND
                if not page.marker or len(left) < _LISTED_PER_FIND:
                    break
                if allowance < len(page.entries) or allowance <= 0:
                    return False
        return True


async def with_properties(engine: Engine, store: Store, bare: list[Entry]) -> dict[str, Entry]:
    """By path, those of a list's entries that storage describes, with size, version and MD5."""
    found: dict[str, Entry] = {}

    def note(name: Wanted, blob: Entry | Properties) -> None:
        entry = bare[name[1]]
        found[entry.path] = entry._replace(size=blob.size, etag=blob.etag, md5=blob.md5)

    names: list[Wanted] = sorted((entry.blob_name, at, None) for at, entry in enumerate(bare))
    await NameLookup(engine, store, note).run(iter([names]))
    return found
