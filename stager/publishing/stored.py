"""What storage already holds under the names that are about to be sent."""

from collections.abc import Collection
from contextlib import aclosing
from typing import NamedTuple

from stager.engine.engine import Engine
from stager.engine.scheduler import Scheduler
from stager.selection.entry import shared_start
from stager.sources.listing import Lister
from stager.storage.base import Cause, RequestError, Store
from stager.threads import iterate_in_thread

_NAMES_PER_PAGE = 12  # a page of a listing costs as much as asking for this many blobs


class StoredBlob(NamedTuple):
    size: int
    md5: str | None


Stored = dict[str, StoredBlob | None]  # None where storage has said that there is none


async def look_up(engine: Engine, store: Store, names: Collection[str]) -> Stored:
    """By listing, while that is cheaper. What the credential may not see is left out."""
    stored: Stored = {}
    if len(names) > 1 and await _list(engine, store, names, stored):
        return dict.fromkeys(names) | stored
    forbidden = False

    async def ask(name: str) -> None:
        nonlocal forbidden
        if forbidden:
            return
        try:
            blob = await engine.call(store.properties, name)
        except RequestError as error:
            forbidden = forbidden or error.cause is Cause.FORBIDDEN
            if error.cause is Cause.NOT_FOUND:
                stored[name] = None
        else:
            stored[name] = StoredBlob(blob.size, blob.md5)

    unknown = [name for name in names if name not in stored]
    await Scheduler(engine, ask).run(iterate_in_thread(iter([unknown])))
    return stored


async def _list(engine: Engine, store: Store, names: Collection[str], stored: Stored) -> bool:
    """Say whether the listing reached its end."""
    pages_left = 1 + len(names) // _NAMES_PER_PAGE
    prefix = shared_start(min(names), max(names))
    try:
        async with aclosing(Lister(engine, store).pages(prefix)) as pages:
            async for page in pages:
                wanted = (entry for entry in page.entries if entry.path in names)
                stored |= {entry.path: StoredBlob(entry.size or 0, entry.md5) for entry in wanted}
                pages_left -= 1
                if page.marker and not pages_left:
                    return False
    except RequestError:
        return False
    return True
