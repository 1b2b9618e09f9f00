"""`ls` and `cat`: a source's names as they are found, and its files' bytes in order."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import NamedTuple

from stager.engine.reads import read_chunks
from stager.errors import UsageError
from stager.files import Place
from stager.options import Options, place_text, selection_of
from stager.progress import Progress, reporting, without_bar
from stager.redaction import redact
from stager.selection.entry import Entry
from stager.selection.selection import Selection
from stager.sources.failures import unusable
from stager.sources.listing import Lister
from stager.sources.name_lists import ExactNames
from stager.sources.open_subset import open_subset
from stager.sources.patterns import split_name
from stager.sources.pinning import Pinning
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.storage.base import RequestError
from stager.storage.urls import scheme_of
from stager.threads import deadline

_ISO = "%Y-%m-%dT%H:%M:%SZ"
_FIRST_PAGE = 200  # a screenful arrives sooner than 5,000 names

Chunks = AsyncGenerator[bytes, None]


class Listed(NamedTuple):
    """A file, or a folder, whose path ends with "/". What the source does not tell is None."""

    path: str
    size: int | None = None
    modified: str | None = None  # ISO 8601, in UTC
    md5: str | None = None
    etag: str | None = None
    problem: str | None = None  # why a download would not stage it


Batches = AsyncGenerator[list[Listed], None]


async def list_names(source: Place, options: Options) -> Batches:
    """The timeout runs from the start, but is raised only while the caller waits for a batch."""
    started = asyncio.get_running_loop().time()
    files = 0
    async with (
        reporting(without_bar(options.progress), lambda: Progress(files)),
        aclosing(_names(source, options)) as batches,
    ):
        while True:
            async with deadline(options.timeout, started):
                batch = await anext(batches, None)
            if batch is None:
                return
            files += sum(item.size is not None for item in batch)
            yield batch


async def _names(source: Place, options: Options) -> Batches:
    all_below = options.recursive or options.files is not None
    all_below = all_below or selection_of(options) != Selection()
    async with Session(options) as session:
        # For one level, one name is enough to tell a folder from a file.
        subset = await open_subset(
            session, source, options if all_below else options.replace(take=1)
        )
        if all_below or subset.selection.include:  # a glob in SOURCE selects as well
            if not all_below:
                subset = await open_subset(session, source, options)
            batches = _all_below(subset)
        elif subset.is_listed:
            batches = _listed_level(subset)
        else:
            subset.selection = Selection()
            batches = _folded(_all_below(subset))
        async with aclosing(batches):
            async for batch in batches:
                yield batch


async def _all_below(subset: Subset) -> Batches:
    pinning = Pinning(subset)
    async with aclosing(pinning.outcomes()) as batches:
        async for batch in batches:
            yield [_listed(entry, subset.lister) for entry in batch]


async def _listed_level(subset: Subset) -> Batches:
    store, folders, found = subset.store, set[str](), False
    pages = subset.lister.pages("", shallow=True, most=_FIRST_PAGE)
    try:
        async with aclosing(pages):
            async for page in pages:
                level = [Listed(name) for name in page.folders if name not in folders]
                level += [_listed(entry, subset.lister) for entry in page.entries]
                # The service may repeat a folder on the next page.
                folders, found = set(page.folders) or folders, found or bool(level)
                yield sorted(level, key=lambda item: item.path)
    except RequestError as error:
        raise error.ending(f"list {store.url}") from None
    if not found and store.may_be_file:
        raise UsageError(f"Found nothing under {store.url}. Names are case-sensitive.")


async def _folded(batches: Batches) -> Batches:
    """The top level of all the names."""
    folders: set[str] = set()
    async with aclosing(batches):
        async for batch in batches:
            level = []
            for item in batch:
                top, slash, _ = item.path.partition("/")
                if not slash:
                    level.append(item)
                elif top not in folders:
                    folders.add(top)
                    level.append(Listed(top + slash))
            yield level


def _listed(entry: Entry, lister: Lister) -> Listed:
    problem = unusable(entry).detail.replace("_", " ") if entry.problem else None
    seconds = lister.modified(entry.path)
    modified = None if seconds is None else time.strftime(_ISO, time.gmtime(seconds))
    return Listed(entry.path, entry.size, modified, entry.md5, entry.etag, problem)


async def contents(source: Place, names: Sequence[str], options: Options) -> Chunks:
    """One file after another. The first that fails ends it, so the output has no holes."""
    place = place_text(source, "SOURCE")
    files = size = 0
    async with (
        reporting(without_bar(options.progress), lambda: Progress(files, bytes=size)),
        Session(options) as session,
    ):
        if not names:
            place, names = _folder_and_name(session, place)
        wanted = ExactNames([Entry(name) for name in names]) if names else None
        subset = await open_subset(session, place, options.replace(files=wanted))
        entries = {entry.path: entry for entry in await subset.all_entries()}
        for name in names or entries:
            with subset.ending_on_failure(entry := entries[name]):
                chunks = read_chunks(subset.engine, subset.store, entry, checksum=options.checksum)
                async with aclosing(chunks):
                    async for chunk in chunks:
                        size += len(chunk)
                        yield chunk
            files += 1


def _folder_and_name(session: Session, place: str) -> tuple[str, list[str]]:
    version, _, name = place.partition("/")
    if name and not scheme_of(place) and session.is_version(version):
        return (place, []) if name == "labels" else (version, [name])
    if session.is_version(place) or not (split := split_name(place)):
        raise UsageError(
            f"{redact(place)} names no file. Add the file's name: stager cat SOURCE NAME."
        )
    return split.folder, [split.rest]
