"""Copies of the lists and manifests that users name by URL."""

from contextlib import aclosing
from typing import BinaryIO

from stager.engine.engine import Engine
from stager.engine.jobs import RANGE_SIZE
from stager.engine.reads import read_chunks
from stager.errors import CredentialError, DiskError, UsageError
from stager.lists import Part
from stager.selection import globs
from stager.selection.entry import Entry
from stager.sources.listing import Lister
from stager.sources.name_lists import closed_part, parts_in
from stager.storage.base import Cause, RequestError, Store


async def copy_blob(engine: Engine, store: Store, name: str, out: BinaryIO) -> None:
    try:
        async with aclosing(read_chunks(engine, store, Entry(name), first=RANGE_SIZE)) as chunks:
            async for chunk in chunks:
                out.write(chunk)
    except RequestError as error:
        if error.cause in (Cause.NOT_FOUND, Cause.FOLDER):
            raise UsageError(f"There is no file {store.url}{name}. Check the URL.") from None
        raise error.ending(f"read {store.url}{name}") from None
    except OSError as error:
        raise DiskError(f"Cannot copy {name}: {error.strerror}. Set TMPDIR elsewhere.") from None


async def copy_parts(engine: Engine, store: Store, name: str, folder: str) -> list[Part]:
    """Copies, in a local folder, of the list files that a glob or a folder in storage holds."""
    parts = []
    for number, blob in enumerate(await _find_parts(engine, store, name.rstrip("/"))):
        with open(f"{folder}/{number}", "wb") as copy:
            await copy_blob(engine, store, blob, copy)
        parts.append(closed_part(store.url + blob, copy.name))
    return parts


async def _find_parts(engine: Engine, store: Store, name: str) -> list[str]:
    is_glob = "*" in name or globs.BRACES.search(name)
    folder = name if is_glob or not name else name + "/"
    prefix = globs.literal_prefix(f"/{name}") if is_glob else folder
    try:
        pages = Lister(engine, store).pages(prefix)
        found = [entry.path async for page in pages for entry in page.entries]
    except (RequestError, CredentialError):
        if is_glob:
            raise UsageError(f"Cannot list {store.url}{prefix}, as a glob needs.") from None
        return []  # it was more likely meant as one file
    if is_glob:
        return sorted({*filter(globs.matcher([f"/{name}"]), found), *globs.spelled_out(name)})
    names = [path[len(folder) :] for path in found]
    return [folder + part for part in parts_in(store.url + name, names)] if names else []
