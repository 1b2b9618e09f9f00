"""A hook's config file. Every mistake that can be told from the text is refused here."""

import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import permutations
from typing import Annotated, Any

from stager.errors import UsageError
from stager.files import is_within
from stager.formats import refuse_newer
from stager.options import (
    COUNT,
    LIST,
    LOCAL_PATH,
    PLACE,
    SECONDS,
    ConnectionOptions,
    FuseOptions,
    IfAnyOptions,
    Kind,
    ListFiles,
    Option,
    ReplicationOptions,
    RestoreOptions,
    SelectionOptions,
    StagingOptions,
    TimeoutOptions,
    declared,
)
from stager.redaction import redact
from stager.sources.azureml.urls import is_asset
from stager.sources.registry import is_reference
from stager.storage.urls import innermost, scheme_of
from stager.units import MIB

VERSION = 1
UMASK_PATTERN = "0?0[0-7]{2}"
STATUS_FILES = ("status_file", "prometheus_file")
_MAX_BYTES = MIB
_MAX_DATASETS = 100


class _DownloadKeys(StagingOptions, ReplicationOptions, total=False):
    pass


class _RestoreKeys(ReplicationOptions, IfAnyOptions, total=False):
    pass


_MODES: dict[str, type] = {"download": _DownloadKeys, "mount": FuseOptions, "restore": _RestoreKeys}


def _matching(wanted: str, pattern: str) -> Kind:
    def parse(value: str, key: str) -> str:
        if not re.fullmatch(pattern, value):
            raise UsageError(f"{key} takes {wanted}.")
        return value

    return Kind(wanted, str, (str,), parse)


_UMASK = _matching('three octal digits in quotes, such as "022"', UMASK_PATTERN)
_MODE = _matching('"download", "mount" or "restore"', "|".join(_MODES))
_VOLUME = Kind("true, or the volume's mount point", str, (bool, str))
_TABLES = Kind("tables that each start with [[dataset]], in double brackets", None, (list,))


class _HookKeys(ConnectionOptions, TimeoutOptions, total=False):
    version: Annotated[int, Option(COUNT)]
    retry_for: Annotated[float, Option(SECONDS)]
    jitter: Annotated[float, Option(SECONDS)]
    umask: Annotated[str, Option(_UMASK)]
    status_file: Annotated[str, Option(LOCAL_PATH)]
    prometheus_file: Annotated[str, Option(LOCAL_PATH)]
    dataset: Annotated[list[Any], Option(_TABLES)]


class _DatasetKeys(SelectionOptions, _DownloadKeys, _RestoreKeys, FuseOptions, total=False):
    source: Annotated[str, Option(PLACE)]
    dest: Annotated[str, Option(LOCAL_PATH)]
    mode: Annotated[str, Option(_MODE)]
    require_mount: Annotated[bool | str, Option(_VOLUME)]


_HOOK, _DATASET = declared(_HookKeys), declared(_DatasetKeys)
_RESTORE = _DATASET | {"name": declared(RestoreOptions)["name"]}  # there it is the checkpoint's


@dataclass(frozen=True, repr=False)
class Config:
    """The keys that were given, checked, with `_` for `-` and with absolute paths."""

    path: str
    settings: dict[str, Any]
    datasets: list[dict[str, Any]]
    written_in_full: frozenset[str]

    def is_absolute(self, path: str) -> bool:
        """Whether the config's text has this path in full, and not relative to the config."""
        return os.path.normpath(path) in self.written_in_full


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
            keys = _RESTORE if table.get("mode") == "restore" else _DATASET
            datasets.append(_checked(table, keys, folder, settings.get("registry")))
            _check_dataset(datasets[-1])
    except UsageError as error:
        raise UsageError(f"{path}{where}: {error}") from None
    for one, other in permutations([os.path.realpath(table["dest"]) for table in datasets], 2):
        if is_within(one, other):
            raise UsageError(f"{path}: dest {one} overlaps {other}. Give each dataset its own.")
    return Config(path, settings, datasets, frozenset(_absolute_paths(document)))


def _absolute_paths(value: object) -> Iterator[str]:
    if isinstance(value, str) and os.path.isabs(value):
        yield os.path.normpath(value)
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _absolute_paths(each)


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
    table: dict[str, Any], options: dict[str, Option], folder: str, registry: str | None = None
) -> dict[str, Any]:
    checked = {}
    for given, value in table.items():
        key = given.replace("-", "_")
        if key not in options:
            raise UsageError(_no_such_key(key, options))
        if key in checked:
            raise UsageError(f"{key} is given twice.")
        kind = options[key].kind
        if not _fits(value, kind):  # the value is not shown, since it may hold a secret
            raise UsageError(f"{key} takes {kind.wanted}.")
        kind.parse(value, key)
        if kind in (PLACE, LIST, LOCAL_PATH, _VOLUME) and isinstance(value, str):
            value = _absolute(key, value, folder, registry, local=kind not in (PLACE, LIST))
        elif kind is LIST:
            value = ListFiles(*(_absolute(key, v, folder, registry, local=False) for v in value))
        checked[key] = value
    return checked


def _fits(value: object, kind: Kind) -> bool:
    if type(value) not in kind.config_types:
        return False
    if kind is _TABLES and isinstance(value, list):
        return all(isinstance(item, dict) for item in value)
    if isinstance(value, list):
        return all(map(_is_line, value))
    return _is_line(value) or not isinstance(value, str)


def _is_line(value: object) -> bool:
    return isinstance(value, str) and value != "" and not re.search(r"[\x00-\x1f\x7f]", value)


def _no_such_key(key: str, options: dict[str, Option]) -> str:
    if key in _HOOK:
        return f"{key} is for the whole hook: put it above the first [[dataset]]."
    if key in _DATASET:
        return f"{key} belongs in a [[dataset]] table."
    shown = redact(key)[:80]
    near = get_close_matches(shown.lower(), options, 1, 0.5)
    hint = f"Did you mean {near[0]!r}?" if near else f"The keys are {', '.join(options)}."
    return f"there is no key {shown!r}. {hint}"


def _absolute(key: str, place: str, folder: str, registry: str | None, *, local: bool) -> str:
    """Relative to the config, because the working folder at boot is arbitrary."""
    if scheme_of(place.rpartition("::")[2]):
        if local:
            raise UsageError(f"{key} takes a local path, not a URL.")
        return place
    if key in ("files", "order") and place == "-":
        raise UsageError(f"{key} takes a path or a URL, since a hook has no input.")
    if key in ("source", "files", "order") and (is_asset(place) or is_reference(place, registry)):
        return place
    path = os.path.normpath(os.path.join(folder, os.path.expanduser(place)))
    if re.search(r"(^|/)\$(\{\w+\}|[A-Z_]{2}\w*)", place) and not os.path.lexists(path):
        raise UsageError(f"{key} holds a $VARIABLE, which is not expanded. Write the path out.")
    return path


def _check_dataset(table: dict[str, Any]) -> None:
    for key in ("source", "dest"):
        if key not in table:
            raise UsageError(f"{key} is missing.")
    mode = table.setdefault("mode", "download")
    for other, group in _MODES.items():
        if misplaced := table.keys() & (declared(group).keys() - declared(_MODES[mode]).keys()):
            raise UsageError(f'{min(misplaced)} needs mode = "{other}".')
    for key in ("column", "name", "strip_prefix", "where", "encoding"):
        if key in table and "files" not in table and (mode, key) != ("restore", "name"):
            raise UsageError(f"{key} works on the columns of a list. Give the list with files.")
    if volume := table.get("require_mount"):
        if (key := disk_key(table)) not in table:
            raise UsageError(
                "require_mount guards a mount's cache. Say where it is with cache_dir."
            )
        if volume is not True and not is_within(table[key], volume):
            raise UsageError(f"{key} is not inside require_mount, {volume}.")


def disk_key(table: dict[str, Any]) -> str:
    """The key of the folder that a dataset's bytes go to."""
    return "cache_dir" if table["mode"] == "mount" else "dest"


def written_folder(table: dict[str, Any]) -> str:
    """The folder that a dataset's hook must be able to write. With `switch`, the one above."""
    dest: str = table["dest"]
    return os.path.dirname(dest) if table.get("switch") else dest


def refuse_moving_shards(config: Config, table: dict[str, Any]) -> None:
    """Refuse now what a job of several nodes would: to shard a name such as NAME:latest."""
    from stager.sources.open_subset import moving_name
    from stager.sources.subset import moving_name_error

    name = moving_name(table["source"], table.get("files"), config.settings.get("registry"))
    is_dealt = table.get("shard", "0/1") != "0/1" and not table.get("stable_shards")
    if name and is_dealt and not is_asset(name):  # an asset may turn out to be a listing
        raise moving_name_error(name)


def reads_from(table: dict[str, Any], dest: str) -> bool:
    """Whether another dataset's `dest` holds this one's source or list."""
    places = table["source"], table.get("files"), table.get("order")
    paths = (path for each in places for path in (each if isinstance(each, ListFiles) else [each]))
    local = filter(os.path.isabs, (innermost(str(path)) for path in paths))
    return dest != table["dest"] and any(is_within(path, dest) for path in local)
