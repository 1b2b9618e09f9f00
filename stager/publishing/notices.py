"""How `gc` and a publisher keep out of each other's way, with no lock and no waiting.

Each writes a notice and only then reads the other's, so at least one of them sees the other:

- `gc` names the blobs that it may delete, each with its ETag. Then it reads the publishers'
  notices and the newest records, and spares what they need. It deletes only if the ETag matches.
- A publisher writes the record that it is about to make. Then it reads the notices of `gc`, and
  lists what it needs. Whatever is gone or named it stores again, which gives it another ETag.

A notice that a killed process leaves behind does no harm, and a later `gc` removes it.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import closing

from stager.engine.reads import read_whole
from stager.errors import CredentialError, StagerError, UsageError
from stager.formats import refuse_newer
from stager.selection.entry import Entry
from stager.selection.manifest_file import Manifest
from stager.selection.scratch import Deduper
from stager.selection.selection import Selection
from stager.sources import registry
from stager.sources.catalog import Catalog
from stager.sources.registry import Record
from stager.storage.base import Cause, Page, RequestError, Writer
from stager.threads import in_thread, iterate_in_thread

SWEEPS = "notices/gc/"
INTENTS = "notices/publish/"
INTENT_SECONDS = 12 * 3600  # for so long `gc` heeds a publisher's notice

_FORMAT = "stager-gc"
_VERSION = 1
_OBJECT = re.compile(rf"(?:^|/)({registry.OBJECT_PATH})\Z")
_is_notice = re.compile(r"/[0-9a-f]{32}\.json\Z").search  # and no .DS_Store

Condemned = set[tuple[str, str | None]]  # names in the registry, each with its ETag


def needs_of(name: str, record: Record, manifest: Manifest | None) -> Iterator[list[str]]:
    """The registry's blobs without which a version of `name` is not whole. It blocks.

    A subset may point into another dataset by any address of the registry, so only the end of an
    address is looked at.
    """
    yield [registry.manifest_path(name, record.manifest)]
    if record.labels:
        yield [registry.labels_path(name, record.labels)]
    for batch in manifest.select(Selection()) if manifest else ():
        matches = map(_OBJECT.search, {record.source + entry.blob_name for entry in batch})
        yield [match[1] for match in matches if match]


def age_of(blob: Entry, page: Page) -> float:
    """In seconds, by storage's clock: this machine's may be wrong."""
    now = page.now or time.time()
    return now - page.modified.get(blob.path, now)


async def read_notices(catalog: Catalog, folder: str) -> list[tuple[Entry, bytes, float]]:
    """Each with its content, which is empty once it is withdrawn, and its age."""
    notices = []
    async for page in catalog.pages(folder):
        for entry in (entry for entry in page.entries if _is_notice(entry.path)):
            try:
                data = await read_whole(catalog.engine, catalog.store, entry) if entry.size else b""
            except RequestError as error:
                if error.cause not in (Cause.NOT_FOUND, Cause.CHANGED):
                    raise error.ending(f"read {catalog.store.url}{entry.path}") from None
            else:
                notices.append((entry, data, age_of(entry, page)))
    return notices


def encode_sweep(blobs: list[Entry]) -> bytes:
    named = [[blob.path, blob.etag] for blob in blobs]
    return json.dumps({"format": _FORMAT, "version": _VERSION, "blobs": named}).encode()


def decode_sweep(data: bytes, label: str) -> Condemned:
    try:
        values = json.loads(data or b'{"version": 1, "blobs": []}')
        refuse_newer(label, values["version"], _VERSION)
        return {(name, etag) for name, etag in values["blobs"]}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UsageError(f"{label} is damaged. Delete it once no gc is running.") from None


async def condemned(catalog: Catalog) -> Condemned:
    """What a `gc` may delete at any moment."""
    blobs: Condemned = set()
    for entry, data, _ in await read_notices(catalog, SWEEPS):
        blobs |= decode_sweep(data, catalog.store.url + entry.path)
    return blobs


async def post(catalog: Catalog, writer: Writer, folder: str, data: bytes) -> str:
    path = f"{folder}{os.urandom(16).hex()}.json"
    with catalog.ending("write", path):
        await writer.create(path, data)  # if the name is taken, it is by an attempt of our own
    return path


async def withdraw(writer: Writer, path: str) -> None:
    """A credential that may not delete leaves it empty."""
    with contextlib.suppress(RequestError, CredentialError):
        await writer.delete(path, None)
        return
    with contextlib.suppress(RequestError, CredentialError):
        await writer.replace(path, b"")


class SweptError(StagerError):
    """Blobs that a new version needs are gone, or may go."""

    def __init__(self, example: str) -> None:
        super().__init__(
            f"No version was made: {example} was deleted meanwhile, or a gc is about to delete it. "
            "Run the command again. For a subset, first publish the files that it is taken from."
        )


@contextlib.asynccontextmanager
async def shielded(
    catalog: Catalog, writer: Writer, name: str, record: Record, manifest: Manifest
) -> AsyncIterator[None]:
    """Inside the block, all that the record needs is there, and no `gc` will take it."""
    started = time.time()  # the monotonic clock stands still while a machine sleeps
    path = await post(catalog, writer, f"{INTENTS}{name}/", registry.encode(record))
    try:
        await _check(catalog, name, record, manifest)
        if time.time() - started > INTENT_SECONDS / 2:
            raise SweptError(path)
    except SweptError:
        await withdraw(writer, path)
        raise
    yield  # after an error it stays, since the record may yet arrive
    await withdraw(writer, path)


async def _check(catalog: Catalog, name: str, record: Record, manifest: Manifest) -> None:
    doomed, listed = await condemned(catalog), set[str]()
    is_here = record.keeps_bytes or record.source.startswith(catalog.store.url)
    needs = needs_of(name, record, manifest if is_here else None)
    with closing(Deduper()) as safe:
        async for names in iterate_in_thread(needs):
            for folder in {"/".join(path.split("/")[:2]) + "/" for path in names} - listed:
                listed.add(folder)
                async for page in catalog.pages(folder):
                    there = [e for e in page.entries if (e.path, e.etag) not in doomed]
                    await in_thread(safe.feed, there)
            if lacking := await in_thread(safe.feed, list(map(Entry, names))):
                raise SweptError(lacking[0].path)
