"""A request's options as a folder records them, and the local files that they name."""

import io
import json
import os
from collections.abc import Iterable
from typing import Any

from stager.options import ListFiles, Options, SelectionOptions, declared
from stager.selection import globs
from stager.selection.shards import Shard
from stager.sources.name_lists import local_parts
from stager.storage.urls import redact, scheme_of

_READ_ONCE = "-"  # stands for a list that cannot be opened again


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
            path = os.path.expanduser(os.fspath(place).rpartition("::")[2].removeprefix("file://"))
            if path == "-":
                found.append("/dev/stdin")  # it leads to the file that the shell opened
            elif path and not scheme_of(path):
                found += [path] if os.path.exists(path) else globs.local_matches(path)
    return found
