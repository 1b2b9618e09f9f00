"""From what `--files` says to a list of names."""

import fcntl
import os
import sys
import tempfile
from collections.abc import Awaitable, Callable, Sized
from functools import partial

from stager.engine.engine import Engine
from stager.errors import UsageError
from stager.lists import ListBase, Part, Query, refuse_order_of_set
from stager.options import ListFiles, Options, query_of, selection_of
from stager.redaction import redact
from stager.sources.azureml.urls import CellLocator, Workspace
from stager.sources.name_lists import (
    ExactNames,
    GivenNames,
    ListedNames,
    ManifestNames,
    NameList,
    SpooledNames,
    closed_part,
    local_parts,
    open_part,
    rereadable,
    until_written,
)
from stager.sources.registry import Reference
from stager.sources.remote_files import copy_parts
from stager.sources.session import Session, is_path
from stager.sources.staged import current_parts
from stager.storage.filesystem import relative_to
from stager.storage.urls import BLOB_SCHEMES, Location, parse_location, scheme_of
from stager.threads import in_thread

KeepLists = Callable[[list[Part], Query], Awaitable[list[Part]]]


async def open_names(
    session: Session, options: Options, engine: Engine, keep: KeepLists | None = None
) -> NameList | None:
    files, query = options.files, query_of(options)
    if files is None or isinstance(files, ExactNames):
        return files
    if isinstance(files, str | os.PathLike):
        files = ListFiles(files)
    is_split = selection_of(options).nodes > 1  # so the nodes must be able to compare lists
    if not isinstance(files, ListFiles):
        if is_split and not options.stable_shards:
            refuse_order_of_set(files)
        if is_split and not isinstance(files, Sized) and options.take is None:  # it may not end
            files = await in_thread(SpooledNames, files)
        return GivenNames(files, query)
    places = [os.fspath(place) for place in files]
    is_as_stored = not (query.names or query.strip_prefix or query.where or files.labels)
    if len(places) == 1 and session.is_version(places[0]) and is_as_stored:
        return await _names_of_version(session, places[0], engine)
    found = [await _list_parts(session, place, engine, is_split) for place in places]
    parts = [part for some, _ in found for part in some]
    if is_split:
        parts = [await in_thread(rereadable, part, session.scratch_file) for part in parts]
    names = ListedNames(await keep(parts, query) if keep else parts, query, files.labels)
    names.has_listed_parts = any(is_listed for _, is_listed in found)
    return names


async def _list_parts(
    session: Session, place: str, engine: Engine, is_split: bool
) -> tuple[list[Part], bool]:
    """The list files that `place` stands for, and whether it is a folder or a glob."""
    place = await session.resolve_asset(place, as_list=True)
    if place == "-":
        is_readable = fcntl.fcntl(sys.stdin, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
        await until_written(["/dev/stdin"] if is_readable else [])
        # Unbuffered: a thread left waiting in it must hold no lock when the process ends.
        stdin = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
        return [open_part(place, stdin)], False
    if session.is_version(place):
        names, file = await _names_of_version(session, place, engine), session.scratch_file()
        await in_thread(names.write, file)
        return [open_part(f"{place}.jsonl", file)], False
    if is_path(place) and (paths := await in_thread(local_parts, place)):
        paths = await in_thread(partial(current_parts, paths, session.dests, is_split=is_split))
        await until_written(paths)
        return [closed_part(path, path) for path in paths], True
    await until_written([place])
    try:
        return [open_part(redact(place), await session.open_file(place, engine))], False
    except UsageError:
        if session.is_in_storage(place):
            folder = session.enter_context(tempfile.TemporaryDirectory(prefix="stager-"))
            if parts := await copy_parts(engine, *await session.open_container(place), folder):
                return parts, True
        raise


async def _names_of_version(session: Session, text: str, engine: Engine) -> ManifestNames:
    reference, catalog = Reference.parse(text), await session.open_catalog(engine)
    if reference.labels:
        raise UsageError(
            "For the names of a version, give --files NAME:VERSION, without /labels. For its "
            "labels too, download NAME:VERSION/labels, and give that file."
        )
    return ManifestNames(await session.open_manifest_of(catalog, await catalog.find(reference)))


def list_base(session: Session, store_url: str, source: str) -> ListBase:
    if scheme_of(store_url) not in BLOB_SCHEMES:
        return ListBase(locate=partial(relative_to, store_url))
    location = parse_location(store_url, None)

    async def container_of(workspace: Workspace | None, datastore: str) -> Location:
        return await session.workspaces().container(workspace, datastore)

    locate = CellLocator(location, source, container_of)
    session.callback(locate.close)
    return ListBase(location.container, location.prefix, locate)
