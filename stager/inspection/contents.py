"""`cat`: files' bytes in order, with the next ranges already on their way."""

import asyncio
import hashlib
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from stager.engine import reads
from stager.errors import CredentialError, StagerError, UsageError
from stager.files import Place
from stager.manifests.entry import Entry
from stager.option_parsing import Options, place_text
from stager.progress import Progress, reporting, without_bar
from stager.session import Session
from stager.sources.failures import unusable
from stager.sources.patterns import ExactNames, split_name
from stager.sources.subset import Subset
from stager.store.base import Cause, RequestError
from stager.store.content import encode_md5
from stager.store.urls import redact, scheme_of
from stager.threads import cancel_and_wait, in_thread
from stager.units import KIB, MIB

Chunks = AsyncGenerator[bytes, None]

_FIRST_RANGE = 256 * KIB  # `cat | head` should not wait for megabytes
_RANGE = 4 * MIB
_MOST_AHEAD = 16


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
        subset = await session.open_subset(place, options.replace(files=wanted))
        async with aclosing(subset.entries().batches()) as batches:
            entries = {entry.path: entry async for batch in batches for entry in batch}
        for name in names or entries:
            try:
                async with aclosing(_chunks(subset, entries[name], options.checksum)) as chunks:
                    async for chunk in chunks:
                        size += len(chunk)
                        yield chunk
            except RequestError as error:
                raise _failure(subset, name, error) from None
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


def _failure(subset: Subset, name: str, error: RequestError) -> StagerError:
    doing = f"read {name!r} from {subset.source.dataset or subset.store.url}"
    ending = error.ending(doing)
    return ending if isinstance(ending, CredentialError) else StagerError(str(ending))


async def _chunks(subset: Subset, entry: Entry, checksum: bool) -> Chunks:
    engine, store = subset.engine, subset.store
    if entry.problem:
        raise RequestError(Cause.BAD_NAME, unusable(entry).detail)
    first = b""
    if entry.size is None:  # the first range tells the version that the rest must come from
        read = reads.read_of(entry, 0, _FIRST_RANGE, None)
        first, found = await reads.read_bytes(engine, store, read)
        entry = Entry(entry.path, found.size, found.etag, found.md5, found.version_id)
    assert entry.size is not None
    digest = hashlib.md5(usedforsecurity=False) if checksum and entry.md5 else None
    sent = 0
    async with aclosing(_in_order(subset, entry, first, entry.size)) as chunks:
        async for chunk in chunks:
            sent += len(chunk)
            if digest:
                await in_thread(digest.update, chunk)
                # Before the last range goes out, so that a small damaged file prints nothing.
                if sent == entry.size and encode_md5(digest.digest()) != entry.md5:
                    raise RequestError(
                        Cause.CHECKSUM,
                        "It does not match its stored MD5. --no-checksum reads it anyway.",
                    )
            yield chunk
    if sent != entry.size:
        raise RequestError(Cause.CHANGED, "The blob became shorter.")


async def _in_order(subset: Subset, entry: Entry, first: bytes, size: int) -> Chunks:
    """Reads further ahead the longer the reader stays."""
    engine = subset.engine
    if first:
        yield first
    ahead: deque[asyncio.Future[bytes]] = deque()
    width = 2
    try:
        for start, end in reads.ranges([(len(first), size)], engine.gate.pacer, most=_RANGE):
            read = reads.read_entry(engine, subset.store, entry, start, end - start)
            ahead.append(asyncio.ensure_future(read))
            if len(ahead) >= width:
                yield await ahead.popleft()
                width = min(width + 1, _MOST_AHEAD)
        while ahead:
            yield await ahead.popleft()
    finally:
        await cancel_and_wait(*ahead)
