"""What was asked for, as plain values that can be recorded, and the stream of its entries."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stager.lists import Account, ListBase
from stager.options import ListFiles, Options, SelectionOptions, declared
from stager.redaction import hide_signatures, redact
from stager.selection import globs
from stager.selection.manifest_format import ManifestInfo
from stager.selection.shards import Shard
from stager.sources.listing import Batches
from stager.sources.name_lists import local_parts
from stager.storage.urls import innermost, scheme_of

_READ_ONCE = "-"  # is recorded for a list that cannot be opened again


class Address(NamedTuple):
    """How any process opens a source's store. It may hold a SAS."""

    url: str
    trusted: bool = True  # false for a URL that came out of a file
    folder: str = ""  # below `url`
    named_in: str | None = None  # the manifest or registry, whose credential may serve here too


@dataclass(frozen=True, kw_only=True)
class Source:
    """What SOURCE turned out to be."""

    url: str  # of the store, without secrets
    local_path: str | None
    file: str | None = None  # its name in the store, where SOURCE is one file
    address: Address = field(repr=False)
    dataset: str | None = None  # "NAME:3", for a registered one
    manifest: ManifestInfo | None = None  # with one, every file must arrive as it is pinned
    shard: str | None = None  # of a staged folder or mount that has only a part, once it is listed
    shard_below: str | None = None  # that of a staged folder inside it, with most of its files
    shard_of: str | None = None  # a hash of the flags and any list, where a reader takes a shard

    @property
    def local_place(self) -> str | None:
        """The folder, or the one file, on this machine."""
        return self.local_path and self.local_path + (self.file or "")

    @property
    def digest(self) -> str | None:
        return self.manifest.digest if self.manifest else None

    @property
    def is_labels(self) -> bool:
        return self.dataset is not None and self.dataset.endswith("/labels")


@dataclass(frozen=True, kw_only=True)
class Requested:
    """A source and a selection, as a run records and reports them."""

    source: Source
    shard: str | None
    fingerprint: str  # equal when the same files of the same source are asked for
    narrowing: str  # equal for the same one file or includes, whatever else is selected
    base: ListBase  # how a list's cells become names
    names_unconfirmed: bool  # they come from a list, and only storage knows whether they exist
    account: Account | None = None  # of the list's rows, which grows as they are read


class EntryStream:
    """Batches of entries, counted as they pass. A manifest's can be read again; others, once."""

    def __init__(self, read: Callable[[], Batches], estimate: Callable[[int], int | None]) -> None:
        """`estimate` guesses the total from the count so far."""
        self.count = 0
        self.complete = False
        self._read = read
        self._estimate = estimate

    async def batches(self) -> Batches:
        self.count, self.complete = 0, False
        async with aclosing(self._read()) as batches:
            async for batch in batches:
                if batch:
                    self.count += len(batch)
                    yield batch
        self.complete = True

    def expected(self) -> int | None:
        """Exact once `complete`, and until then an estimate where one can be made."""
        return self.count if self.complete else self._estimate(self.count)


def request_hash(*parts: object) -> str:
    """Ready markers store it, so the text of the parts must not change between releases."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def recorded_selection(options: Options) -> dict[str, Any]:
    """The selection options that were given, as JSON values with no secret in them."""
    given = {
        name: str(value) if isinstance(value, Shard) else value
        for name, option in declared(SelectionOptions).items()
        if (value := getattr(options, name)) is not None
        and (name == "files" or value != option.default)
    }
    if isinstance(given.get("files"), ListFiles):
        places = list(map(_recorded_list, given["files"]))
        given["files"] = _READ_ONCE if _READ_ONCE in places else places
    elif "files" in given:
        given["files"] = _recorded_list(given["files"])
    for name in given.keys() & {"include", "exclude", "everywhere"}:
        given[name] = list(map(hide_signatures, given[name]))
    plain: dict[str, Any] = json.loads(json.dumps(given, default=str))
    return plain


def _recorded_list(files: object) -> str:
    if not isinstance(files, str | os.PathLike):
        return _READ_ONCE
    place = os.path.expanduser(files)
    if scheme_of(place.rpartition("::")[2]):
        return redact(place)
    if place.startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return _READ_ONCE
    if os.path.isfile(place) or os.path.isdir(place) or local_parts(place):
        return os.path.abspath(place)
    return _READ_ONCE if os.path.exists(place) else redact(place)


def selection_from(recorded: dict[str, Any] | None) -> Options | None:
    """The options that were recorded, if they can be used again."""
    if recorded is None or recorded.get("files") == _READ_ONCE:
        return None
    if isinstance(recorded.get("files"), list):
        recorded = recorded | {"files": ListFiles(*recorded["files"])}
    return Options(SelectionOptions, recorded)


def local_inputs(places: Iterable[object]) -> list[str]:
    """The files and folders on this machine that options such as SOURCE and `files` name."""
    found = []
    for place in places:
        if isinstance(place, ListFiles):
            found += local_inputs(place)
        elif isinstance(place, io.IOBase):  # a list that the caller has opened
            found += local_inputs([getattr(place, "name", None)])
        elif isinstance(place, str | os.PathLike):
            path = os.path.expanduser(innermost(os.fspath(place)))
            if path == "-":
                found.append("/dev/stdin")  # it leads to the file that the shell opened
            elif path and not scheme_of(path):
                found += [path] if os.path.exists(path) else globs.local_matches(path)
    return found
