"""A hook's config file. Every mistake that can be told from the text is refused here."""

import math
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import permutations
from typing import Any, NamedTuple

from stager.errors import UsageError
from stager.manifests.selection import Selection, Shard
from stager.registry.references import is_reference
from stager.staging.journal import refuse_newer
from stager.store.urls import redact, scheme_of
from stager.units import MIB, parse_size

VERSION = 1
_MAX_BYTES = MIB
_MAX_DATASETS = 100


class _Kind(NamedTuple):
    wanted: str
    accepts: Callable[[Any], object]


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != "" and not re.search(r"[\x00-\x1f\x7f]", value)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


_TEXT = _Kind("one line of text in quotes", _is_text)
_SWITCH = _Kind("true or false", lambda value: isinstance(value, bool))
_WHOLE = _Kind("a whole number", lambda value: type(value) is int)
_COUNT = _Kind("a whole number above zero", lambda value: type(value) is int and value > 0)
_POSITIVE = _Kind("a number above zero", lambda value: _is_number(value) and value > 0)
_SECONDS = _Kind("a number of seconds", _is_number)
_SIZE = _Kind('a size such as "50G"', lambda value: _is_text(value) or _is_number(value))
_GLOBS = _Kind(
    "a glob or a list of globs",
    lambda value: all(map(_is_text, value if isinstance(value, list) else [value])),
)

CONNECTION = {
    "storage_options": _Kind("a table", lambda value: isinstance(value, dict)),
    "sas_file": _TEXT,
    "registry": _TEXT,
    "concurrency": _COUNT,
    "max_requests": _POSITIVE,
    "max_bandwidth": _SIZE,
}
_HOOK = CONNECTION | {
    "version": _COUNT,
    "timeout": _POSITIVE,
    "retry_for": _SECONDS,
    "jitter": _SECONDS,
    "umask": _Kind(
        'three octal digits in quotes, such as "022"',
        lambda value: isinstance(value, str) and re.fullmatch(r"0?0[0-7]{2}", value),
    ),
    "status_file": _TEXT,
    "prometheus_file": _TEXT,
    "dataset": _Kind(
        "tables that each start with [[dataset]], in double brackets",
        lambda value: isinstance(value, list) and all(isinstance(item, dict) for item in value),
    ),
}
SELECTION = {
    "files": _TEXT,
    "column": _TEXT,
    "include": _GLOBS,
    "exclude": _GLOBS,
    "take": _COUNT,
    "sample": _COUNT,
    "seed": _WHOLE,
    "shard": _Kind('"auto" or "K/N" in quotes', _is_text),
    "group_by_stem": _SWITCH,
}
MODES = {
    "download": {
        "prune": _SWITCH,
        "processes": _Kind(
            '"auto" or a number above zero', lambda value: value == "auto" or _COUNT.accepts(value)
        ),
    },
    "mount": {
        "fill": _SWITCH,
        "cache_dir": _TEXT,
        "cache_size": _SIZE,
        "order": _TEXT,
        "allow_other": _SWITCH,
        "read_timeout": _POSITIVE,
    },
}
_DATASET = {
    "source": _TEXT,
    "dest": _TEXT,
    "mode": _Kind('"download" or "mount"', lambda value: value in tuple(MODES)),
    "checksum": _SWITCH,
    "require_mount": _Kind(
        "true, or the volume's mount point", lambda value: _SWITCH.accepts(value) or _is_text(value)
    ),
    **SELECTION,
    **MODES["download"],
    **MODES["mount"],
}
_PLACES = (
    "source",
    "dest",
    "files",
    "order",
    "cache_dir",
    "require_mount",
    "sas_file",
    "registry",
    "status_file",
    "prometheus_file",
)
_LOCAL_PLACES = ("dest", "cache_dir", "require_mount", "sas_file", "status_file", "prometheus_file")


@dataclass(frozen=True, repr=False)
class Config:
    """The keys that were given, checked, with `_` for `-` and with absolute paths."""

    path: str
    settings: dict[str, Any]
    datasets: list[dict[str, Any]]


def pick(table: Mapping[str, Any], keys: Mapping[str, object]) -> Any:
    return {key: value for key, value in table.items() if key in keys}


def is_within(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


def read_config(place: str | os.PathLike[str]) -> Config:
    path = os.path.abspath(os.path.expanduser(place))
    document = _parse(path)
    if type(document.get("version")) is int:  # first: a newer format may have other keys
        refuse_newer(path, document["version"], VERSION)
    folder = os.path.dirname(path)
    where = ""
    try:
        settings = _checked(document, _HOOK, folder)
        tables = settings.pop("dataset", [])
        if not 1 <= len(tables) <= _MAX_DATASETS:
            raise UsageError(
                f"it needs 1 to {_MAX_DATASETS} [[dataset]] tables, each with a source and a dest."
            )
        datasets = []
        for number, table in enumerate(tables, 1):
            where = f", dataset {number}"
            datasets.append(_checked(table, _DATASET, folder, settings.get("registry")))
            _check_dataset(datasets[-1])
    except UsageError as error:
        raise UsageError(f"{path}{where}: {error}") from None
    for one, other in permutations([os.path.realpath(table["dest"]) for table in datasets], 2):
        if is_within(one, other):
            raise UsageError(f"{path}: dest {one} overlaps {other}. Give each dataset its own.")
    return Config(path, settings, datasets)


def _parse(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UsageError(f"Cannot read {redact(path)}: {reason}. Check the path.") from None
    if len(content) > _MAX_BYTES:
        raise UsageError(f"{path} is over 1 MiB, so it is no config. Name a list with `files`.")
    try:
        wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        return tomllib.loads(
            re.sub(r"\r\n?", "\n", content.decode("utf-16" if wide else "utf-8-sig"))
        )
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {redact(str(error))}.") from None


def _checked(
    table: dict[str, Any], kinds: dict[str, _Kind], folder: str, registry: str | None = None
) -> dict[str, Any]:
    checked = {}
    for given, value in table.items():
        key = given.replace("-", "_")
        if key not in kinds:
            raise UsageError(_no_such_key(key, kinds))
        if key in checked:
            raise UsageError(f"{key} is given twice.")
        if not kinds[key].accepts(value):  # the value is not shown, since it may hold a secret
            raise UsageError(f"{key} takes {kinds[key].wanted}.")
        if kinds[key] is _SIZE:
            parse_size(value, key)
        is_place = key in _PLACES and isinstance(value, str)
        checked[key] = _absolute(key, value, folder, registry) if is_place else value
    return checked


def _no_such_key(key: str, kinds: dict[str, _Kind]) -> str:
    if key in _HOOK:
        return f"{key} is for the whole hook: put it above the first [[dataset]]."
    if key in _DATASET:
        return f"{key} belongs in a [[dataset]] table."
    shown = redact(key)[:80]
    near = get_close_matches(shown.lower(), kinds, 1, 0.5)
    hint = f"Did you mean {near[0]!r}?" if near else f"The keys are {', '.join(kinds)}."
    return f"there is no key {shown!r}. {hint}"


def _absolute(key: str, place: str, folder: str, registry: str | None) -> str:
    """Relative to the config, because the working folder at boot is nobody's choice."""
    if scheme_of(place.rpartition("::")[2]):
        if key in _LOCAL_PLACES:
            raise UsageError(f"{key} takes a local path, not a URL.")
        return place
    if key in ("files", "order") and place == "-":
        raise UsageError(f"{key} takes a path or a URL, since a hook has no input.")
    if key in ("source", "files", "order") and is_reference(place, registry):
        return place
    return os.path.normpath(os.path.join(folder, os.path.expanduser(place)))


def _check_dataset(table: dict[str, Any]) -> None:
    for key in ("source", "dest"):
        if key not in table:
            raise UsageError(f"{key} is missing.")
    mode = table.setdefault("mode", "download")
    for other, keys in MODES.items():
        if other != mode and (misplaced := table.keys() & keys.keys()):
            raise UsageError(f'{min(misplaced)} needs mode = "{other}".')
    if "column" in table and "files" not in table:
        raise UsageError("column names a column of a list. Give the list with files.")
    if table.get("shard", "auto") != "auto":
        Shard.parse(table["shard"])
    Selection(include=table.get("include", ()), exclude=table.get("exclude", ()))
    if volume := table.get("require_mount"):
        key = "cache_dir" if mode == "mount" else "dest"
        if key not in table:
            raise UsageError(
                "require_mount guards a mount's cache. Say where it is with cache_dir."
            )
        if volume is not True and not is_within(
            os.path.realpath(table[key]), os.path.realpath(volume)
        ):
            raise UsageError(f"{key} is not inside require_mount, {volume}.")
