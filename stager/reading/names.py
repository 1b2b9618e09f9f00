"""Confirming the names that came from a list: whether each exists, and its size and version."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing

from stager.engine.engine import Engine
from stager.engine.scheduler import Scheduler
from stager.errors import StagerError
from stager.reading.failures import Failures
from stager.reading.index import Index
from stager.sources.first_failures import FolderCheck
from stager.sources.listing import PAGE, NameLookup, Wanted
from stager.storage.base import Cause, RequestError, Store
from stager.storage.body import Properties
from stager.threads import iterate_in_thread

_RETRY_SECONDS = 5.0


class Names:
    def __init__(self, index: Index, engine: Engine, store: Store, failures: Failures) -> None:
        self.lacking: dict[int, RequestError] = {}  # by position, until the name is found
        self.finds_folders = False  # among the missing names, at the cost of a listing each
        self._index = index
        self._engine = engine
        self._store = store
        self._failures = failures
        self._folders = FolderCheck(engine, store)

    async def confirm(self, position: int, *, urgent: bool = False) -> None:
        """Ask about one name, without fetching its bytes. Raises as the engine does."""
        name = self._index[position].blob_name
        try:
            found = await self._engine.call(self._store.properties, name, urgent=urgent)
        except (RequestError, StagerError) as error:
            if self._index.size(position) is not None:
                return  # a listing has shown it meanwhile
            if isinstance(error, RequestError):
                may_be_folder = self.finds_folders and error.cause is Cause.NOT_FOUND
                if may_be_folder and await self._folders.is_folder(name):
                    error.cause = Cause.FOLDER
                self.lacking[position] = error.with_traceback(None)
            self._failures.note(position, error)
            raise
        self.found(position, found)

    def found(self, position: int, properties: Properties) -> None:
        self._index.learn(position, properties)
        if self.lacking.pop(position, None):
            self._failures.note(position, None)

    async def confirm_all(self) -> None:
        """Return once every name is found or `lacking`. It outlasts an outage."""
        while True:
            try:
                await self._list_neighbours()
                return await self._ask_for_the_rest()
            except StagerError:
                await asyncio.sleep(_RETRY_SECONDS)

    def _is_open(self, position: int) -> bool:
        return self._index.size(position) is None and position not in self.lacking

    async def _list_neighbours(self) -> None:
        index = self._index

        def by_name() -> Iterator[list[Wanted]]:
            for start in range(0, len(index), PAGE):
                positions = filter(self._is_open, index.positions[start : start + PAGE])
                if batch := [(index.path(position), position, None) for position in positions]:
                    yield list(batch)

        lookup = NameLookup(self._engine, self._store, lambda name, blob: self.found(name[1], blob))
        async with aclosing(lookup.sift(by_name())) as sparse:
            async for _ in sparse:
                pass

    async def _ask_for_the_rest(self) -> None:
        """In the list's order, which is the likeliest order of reading."""

        async def ask(position: int) -> None:
            if self._is_open(position):
                try:
                    await self.confirm(position)
                except RequestError:
                    return  # it is among the lacking

        positions = range(len(self._index))
        batches = (
            list(filter(self._is_open, positions[start : start + PAGE]))
            for start in positions[::PAGE]
        )
        await Scheduler(self._engine, ask).run(iterate_in_thread(batches))
