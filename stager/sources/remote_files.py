"""Copies of the lists and manifests that users name by URL."""

import shutil
from contextlib import aclosing
from typing import BinaryIO

from stager.engine.engine import Engine
from stager.engine.jobs import RANGE_SIZE
from stager.engine.reads import read_chunks
from stager.errors import CredentialError, DiskError, UsageError
from stager.lists import Part, list_parts
from stager.selection import globs
from stager.selection.entry import Entry
from stager.sources.listing import Lister
from stager.sources.name_lists import PARTS_ADVICE, closed_part
from stager.storage.base import Cause, RequestError, Store
from stager.storage.urls import redact, scheme_of
from stager.threads import in_thread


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
    """Copies of the parts of a list, in a local folder."""
    parts = []
    for number, blob in enumerate(await _find_parts(engine, store, name)):
        with open(f"{folder}/{number}", "wb") as copy:
            await copy_blob(engine, store, blob, copy)
        parts.append(closed_part(store.url + blob, copy.name))
    return parts


async def _find_parts(engine: Engine, store: Store, name: str) -> list[str]:
    """The blobs that a glob matches, or the parts of a list in the folder `name`."""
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
        return sorted(filter(globs.matcher([f"/{name}"]), found))
    if not found:
        return []
    try:
        names = list_parts((path[len(folder) :] for path in found), PARTS_ADVICE)
    except UsageError as error:
        raise UsageError(f"Cannot use the folder {store.url}{name} as a list: {error}") from None
    return [folder + each for each in names]


async def copy_other(url: str, out: BinaryIO) -> None:
    from stager.storage.filesystem import open_filesystem

    def copy() -> None:
        web = scheme_of(url) in ("http", "https")
        with_proxy = {"client_kwargs": {"trust_env": True}}
        filesystem, path = open_filesystem(url, with_proxy if web else {})
        with filesystem.open(path, "rb", **({"block_size": 0} if web else {})) as file:
            shutil.copyfileobj(file, out)

    try:
        await in_thread(copy)
    except UsageError:
        raise
    except Exception as error:  # each filesystem raises its own kinds
        reason = redact(repr(error))[:300]
        raise UsageError(f"Cannot read {redact(url)}: {reason}. Check the URL.") from None
