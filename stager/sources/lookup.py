"""Looking up many names in storage: by listing where that is cheaper, and else one by one.

A listing goes on only while it keeps finding wanted names, so the container's size never counts.
"""

import asyncio
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from itertools import groupby

from stager.engine.engine import Engine
from stager.engine.scheduler import Scheduler
from stager.errors import CredentialError
from stager.selection.entry import Entry, shared_start
from stager.sources.listing import PAGE, Lister
from stager.storage.base import RequestError, Store
from stager.storage.body import Properties
from stager.threads import cancel_and_wait, iterate_in_thread

Wanted = tuple[str, int, int | None]  # a name, its place in the selection, and its row

_FEWEST_TO_LIST = 64  # Azure bills a page like 12 single requests, and a page may find nothing
_LISTED_PER_FIND = 16  # this many listed blobs take about as long as one single request
_SHORT_PAGE = 50  # what even an empty page counts as
_TRIES = 3  # ever narrower prefixes, before the rest are taken to be sparse
_PARALLEL = 6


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
