"""What a path or URL given as SOURCE means: a folder, or else one file, or else a glob."""

import os
import re
import shlex
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote

from stager.engine.engine import Engine
from stager.errors import CredentialError, UsageError
from stager.redaction import redact
from stager.selection.entry import Entry
from stager.selection.globs import BRACES
from stager.selection.selection import Selection, checked_globs
from stager.sources.listing import Lister, first_page_for
from stager.storage.base import RequestError, Store
from stager.storage.urls import scheme_of

_WILD = re.compile(rf"[*?]|\[[^/]+\]|{BRACES.pattern}")


class ResolvedSource(NamedTuple):
    folder: str  # written as SOURCE was
    store: Store
    selection: Selection
    file: Entry | None = None
    lister: Lister | None = None  # it holds the first page, so that no request is made twice


class Split(NamedTuple):
    folder: str  # written as SOURCE was, with its SAS
    rest: str  # decoded


async def resolve_source(
    source: str,
    selection: Selection,
    has_list: bool,
    engine: Engine,
    open_store: Callable[[str], Awaitable[Store]],
) -> ResolvedSource:
    file, glob = None if has_list else split_name(source), _split_glob(source)
    as_folder = None
    if scheme_of(source):
        lister = Lister(engine, store := await open_store(source))
        as_folder = ResolvedSource(source, store, selection, lister=lister)
        # Globs that start with a folder's name list only that, and show that SOURCE is a folder.
        if selection.prefixes() != [""] or not store.may_be_file:
            file = None
        first_page = 1 if has_list else first_page_for(selection)
        if not (file or glob) or await lister.may_be_folder(first_page):
            return as_folder
    elif not os.path.isfile(source):
        file = None
        if os.path.exists(source) or "sig=" in source:
            glob = None
    if file:
        store = await open_store(file.folder)
        with suppress(RequestError, CredentialError):  # the listing says what is wrong
            blob = await engine.call(store.properties, file.rest, urgent=True)
            entry = Entry(file.rest, blob.size, blob.etag, blob.md5, blob.version_id)
            return ResolvedSource(file.folder, store, selection, entry)
    if glob:
        store = await open_store(glob.folder)
        return ResolvedSource(glob.folder, store, _narrowed(selection, glob))
    return as_folder or ResolvedSource(source, await open_store(source), selection)


def _narrowed(selection: Selection, glob: Split) -> Selection:
    if glob.rest in ("*", "**"):  # all that the folder holds, as with `cp -r folder/*`
        return selection
    include = f"/{glob.rest}"
    if selection.include:
        raise UsageError(
            f"SOURCE holds a glob, and --include gives another. Use {redact(glob.folder)} as "
            f"SOURCE, with --include {shlex.quote(include)} for what it should select too."
        )
    return replace(selection, include=checked_globs("SOURCE", include))


def split_name(source: str) -> Split | None:
    """The folder, and the last part as a file's name."""
    head, path, tail = _parts(source)
    folder, slash, name = path.rpartition("/")
    return _split(head, folder + slash, tail, name) if name else None


def _split_glob(source: str) -> Split | None:
    """The folder above the first wildcard, and the glob below it."""
    head, path, tail = _parts(source)
    names = path.split("/")
    for depth, name in enumerate(names):
        wild = _WILD.search(_decoded(head, "/".join(names[depth:])))  # braces may hold a slash
        if wild and wild.start() < len(_decoded(head, name)):
            folder = "".join(f"{above}/" for above in names[:depth])
            return _split(head, folder, tail, "/".join(names[depth:]))
    return None


def _split(head: str, folder: str, tail: str, rest: str) -> Split:
    return Split(head + folder + tail or ".", _decoded(head, rest))


def _decoded(head: str, text: str) -> str:
    return unquote(text) if scheme_of(head) in ("http", "https") else text


def _parts(source: str) -> tuple[str, str, str]:
    """What stands before the path, the path, and the query or the chained URL after it."""
    scheme = scheme_of(source)
    if not scheme:
        return "", source, ""
    head, rest = source[: len(scheme) + 3], source[len(scheme) + 3 :]
    if "::" in rest and scheme not in ("http", "https"):
        path, mark, tail = rest.partition("::")
        return head, path, mark + tail
    mark = tail = ""
    if scheme in ("http", "https") or "sig=" in rest:
        rest, mark, tail = rest.partition("?")
    host, slash, path = rest.partition("/")
    return head + host + slash, path, mark + tail
