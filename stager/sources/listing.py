"""Finding out what storage holds: all under a prefix, or the blobs of given names.

A listing's order is the same on every node. It depends neither on timing nor on where the service
ends its pages.
"""

import asyncio
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, suppress
from itertools import groupby

from stager.engine.engine import Engine
from stager.engine.scheduler import Scheduler
from stager.errors import CredentialError, StagerError
from stager.selection.entry import Entry, parents, shared_start
from stager.selection.selection import Selection
from stager.storage.base import Cause, Page, RequestError, Store
from stager.storage.body import Properties
from stager.threads import cancel_and_wait, iterate_in_thread

PAGE = 5000
_PARALLEL = 6
_SMALLEST_USEFUL_FOLDER = 500  # below this, a request per folder costs more than it gains
_FEWEST_TO_LIST = 64  # Azure bills a page like 12 single requests, and a page may find nothing
_LISTED_PER_FIND = 16  # this many listed blobs take about as long as one single request

Batches = AsyncGenerator[list[Entry], None]
Wanted = tuple[str, int, int | None]  # a name, its place in the selection, and its row


def first_page_for(selection: Selection) -> int:
    """With --take, a little more than it needs, which shows whether it splits pairs."""
    return min(PAGE, (selection.take or PAGE) + 500)


class Lister:
    def __init__(self, engine: Engine, store: Store) -> None:
        self._engine = engine
        self._store = store
        self._dates: deque[Mapping[str, float]] = deque(maxlen=2 * _PARALLEL)  # by page
        self.archived = set[str]()  # the first such names, since there may be millions
        self.most_archived: float = PAGE
        self._first: Page | Exception | None = None  # of the whole store, from `may_be_folder`

    async def pages(
        self, prefix: str, *, shallow: bool = False, most: int = PAGE
    ) -> AsyncGenerator[Page, None]:
        """Raises `RequestError`. Each page is asked for only when it is wanted."""
        page = None
        if not (prefix or shallow):
            page, self._first = self._first, None
        if isinstance(page, Exception):
            raise page
        page = page or await self._page(prefix, "", shallow, most)
        yield page
        while page.marker:
            yield (page := await self._page(prefix, page.marker, shallow, PAGE))

    async def _page(self, prefix: str, marker: str, shallow: bool, most: int) -> Page:
        list_page = self._store.list_page
        page = await self._engine.call(list_page, prefix, marker, shallow, most, urgent=True)
        self._dates.append(page.modified)
        self.note_archived(page.archived)
        return page

    def note_archived(self, names: Iterable[str]) -> None:
        if len(self.archived) < self.most_archived:
            self.archived.update(names)

    def modified(self, name: str) -> float | None:
        """The time of a name that was listed a moment ago."""
        return next((dates[name] for dates in reversed(self._dates) if name in dates), None)

    async def may_be_folder(self, most: int) -> bool:
        """List up to the first file. The real listing then goes on from there, or fails alike."""
        try:
            page = await self._page("", "", False, most)
            while page.marker and not page.entries:
                page = await self._page("", page.marker, False, PAGE)
        except (RequestError, StagerError) as error:
            self._first = error
            # A credential for one blob may not list, and some accounts refuse to list a file.
            if isinstance(error, RequestError):
                return error.cause not in (Cause.FORBIDDEN, Cause.REJECTED)
            return not isinstance(error, CredentialError)
        self._first = page
        return bool(page.entries)

    async def in_order(self, prefix: str, first_page: int = PAGE) -> Batches:
        """In the service's order, in batches of exactly `first_page`, then `PAGE`."""
        held: list[Entry] = []
        size = first_page
        try:
            async for page in self.pages(prefix, most=first_page):
                held = _without_markers(held + page.entries)
                while len(held) >= size and not (page.marker and _may_end_in_marker(held, size)):
                    yield held[:size]
                    held, size = held[size:], PAGE
        except RequestError as error:
            raise error.ending(f"list {self._store.url}{prefix}") from None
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
        async with aclosing(interleave(list(map(self.in_order, split.folders)))) as batches:
            async for batch in batches:
                yield [entry for entry in batch if entry.path not in seen]

    async def _split(self, prefix: str, sample: list[Entry]) -> Page | None:
        """The files and folders at the first level that has several, if listing apart pays."""
        parts = {entry.path[len(prefix) :].partition("/")[0] for entry in sample}
        if len(parts) * _SMALLEST_USEFUL_FOLDER > len(sample):
            return None
        entries: list[Entry] = []
        folders: set[str] = set()  # the service may repeat one on the next page
        try:
            async for page in self.pages(prefix, shallow=True):
                entries += page.entries
                folders.update(page.folders)
                if len(entries) + len(folders) > PAGE:
                    return None
        except RequestError as error:
            raise error.ending(f"list {self._store.url}{prefix}") from None
        entries = [entry for entry in entries if entry.size or f"{entry.path}/" not in folders]
        if len(folders) == 1 and not entries:
            return await self._split(folders.pop(), sample)
        return Page(entries, sorted(folders), "")


def _without_markers(entries: list[Entry]) -> list[Entry]:
    """An empty blob with blobs below it only marks a folder. As a file, it would keep them out."""
    if all(entry.size for entry in entries):
        return entries
    folders = {folder for entry in entries for folder in parents(entry.path)}
    return [entry for entry in entries if entry.size or entry.path not in folders]


def _may_end_in_marker(listed: list[Entry], size: int) -> bool:
    """Whether the next page may show one of the first `size` to be a marker.

    Names such as `a.txt` come between `a` and `a/b`.
    """
    last = listed[-1].path
    return any(entry.size == 0 and entry.path <= last < f"{entry.path}/" for entry in listed[:size])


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


class NameLookup:
    """Passes each name that storage has to `on_found`, and each other one to `on_error`.

    It lists neighbours where that is cheaper, and asks for the rest one by one. A listing goes on
    only while it keeps finding wanted names, so the container's size never counts.
    """

    def __init__(
        self,
        engine: Engine,
        store: Store,
        on_found: Callable[[Wanted, Properties], None],
        on_error: Callable[[Wanted, RequestError], Awaitable[None]] | None = None,
        on_absent: Callable[[Wanted], None] | None = None,
    ) -> None:
        """With `on_absent`, even a few names are listed, and it gets those that a listing lacks.

        Without it they are asked for, since only that tells a folder from a missing name.
        """
        self._engine = engine
        self._store = store
        self._on_found = on_found
        self._on_error = on_error
        self._on_absent = on_absent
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
            # An uploader's credential may list, and not read.
            may_list = self._on_absent and error.cause is Cause.FORBIDDEN
            if self._on_error and (not may_list or await self._search([name], tries=1)):
                await self._on_error(name, error)
        else:
            self._on_found(name, properties)

    async def sift(self, batches: Iterator[list[Wanted]]) -> AsyncGenerator[list[Wanted], None]:
        """Take sorted names, and yield those that must still be asked for one by one."""
        searches: deque[asyncio.Task[list[Wanted]]] = deque()
        fewest = 2 if self._on_absent else _FEWEST_TO_LIST
        try:
            async for groups in iterate_in_thread(by_prefix(batches)):
                yield [name for group in groups if len(group) < fewest for name in group]
                for group in groups:
                    if len(group) >= fewest:
                        searches.append(asyncio.create_task(self._search(group, tries=3)))
                    if len(searches) == _PARALLEL:
                        yield await searches.popleft()
            while searches:
                yield await searches.popleft()
        finally:
            await cancel_and_wait(*searches)

    async def _search(self, group: list[Wanted], tries: int) -> list[Wanted]:
        """List the group's prefix, or else ever narrower ones. Returns the names that are left."""
        if not (tries and self._may_list):
            return group
        prefix = shared_start(group[0][0], group[-1][0])
        left = {name[0]: name for name in group}
        try:
            is_sparse = await self._list(prefix, left)
        except (RequestError, CredentialError):  # the right to read does not include listing
            self._may_list = is_sparse = False
        if not is_sparse:
            return list(left.values())
        rest: list[Wanted] = []
        for _, names in groupby(left.values(), lambda name: name[0][: len(prefix) + 1]):
            part = list(names)
            rest += await self._search(part, tries - 1) if len(part) >= _FEWEST_TO_LIST else part
        return rest

    async def _list(self, prefix: str, left: dict[str, Wanted]) -> bool:
        """Take the names that it settles out of `left`. Say if it gave up for finding too few."""
        allowance, unusable = min(PAGE, 2 * len(left)), set()
        async for page in Lister(self._engine, self._store).pages(prefix, most=allowance):
            allowance -= max(len(page.entries), 50)  # an empty page costs a request too
            for blob in page.entries:
                if blob.problem:  # such as a link: asking for it gives the error
                    unusable.add(blob.path)
                elif name := left.pop(blob.path, None):
                    size, etag, time = blob.size or 0, blob.etag or "", page.modified.get(blob.path)
                    facts = blob.md5, blob.version_id, time, blob.path in page.archived
                    is_saved = blob.path in page.of_checkpoints
                    self._on_found(name, Properties(size, etag, *facts, False, is_saved))
                    allowance += _LISTED_PER_FIND
            if page.marker and len(left) < _LISTED_PER_FIND:
                return False
            if page.marker and allowance < max(1, len(page.entries)):
                return True
        if self._on_absent:
            for path in left.keys() - unusable:
                self._on_absent(left.pop(path))
        return False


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


async def look_up(
    engine: Engine, store: Store, names: Iterable[str], *, list_first: bool = False
) -> dict[str, Properties | None]:
    """None for a name that storage lacks. A name that it will not describe is left out.

    `list_first` suits names that are most of their folder, or that may not exist yet.
    """
    answers: dict[str, Properties | None] = {}

    def note(name: Wanted, blob: Properties | None = None) -> None:
        answers[name[0]] = blob

    async def failed(name: Wanted, error: RequestError) -> None:
        if error.cause is Cause.NOT_FOUND:
            note(name)
        elif error.cause is Cause.FORBIDDEN and not answers:
            raise error  # the credential may not read, so there is no use in asking on

    wanted: list[Wanted] = [(name, 0, None) for name in sorted(set(names))]
    lookup = NameLookup(engine, store, note, failed, note if list_first else None)
    with suppress(RequestError):
        await lookup.run(iter([wanted]))
    return answers
