"""Every option, declared once, and how a caller's keywords become a checked, frozen value.

An option is one line of a TypedDict: `take: Annotated[int, Option(COUNT, "N", "Help.")]`. The type
is for users' type checkers. The `Option` gives the keyword its check and default, the command its
flag, and a hook's config its key.
"""

import copy
import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    NamedTuple,
    NoReturn,
    Self,
    TypedDict,
    get_args,
)

from stager.errors import UsageError
from stager.files import Place
from stager.redaction import SECRET
from stager.units import Allowance, parse_size

if TYPE_CHECKING:
    import asyncio
    import threading

    from stager.lists import Labels, Query
    from stager.progress import Progress
    from stager.selection.selection import Selection

_MAX_PROCESSES = 256
_MAX_NODES = 100_000


def _as_given(value: Any, flag: str) -> Any:
    return value


class Kind(NamedTuple):
    """A type of value, as a keyword, a flag and a config key take it."""

    wanted: str  # completes "KEY takes ..."
    flag_type: Any  # how the command line reads it
    config_types: tuple[type, ...]  # what a config may hold
    parse: Callable[[Any, str], Any] = _as_given  # takes the value, and its name for errors
    from_flag: Callable[[Any, str], Any] = _as_given  # turns the flag's value into the keyword's


class Option(NamedTuple):
    kind: Kind
    metavar: str | None = None
    help: str | None = None  # without one there is no flag
    default: Any = None
    flag: str | None = None  # where it is not the keyword with hyphens


def _shown(value: object) -> str:
    """A collection in the wrong place may be the storage options, with a client's secret."""
    is_collection = isinstance(value, dict | list | tuple | set)
    return f"a {type(value).__name__}" if is_collection else repr(value)


def number(wanted: str, types: tuple[type, ...], allowed: Callable[[Any], bool]) -> Kind:
    def parse(value: Any, flag: str) -> Any:
        if hasattr(value, "dtype") and not value.shape:  # NumPy's or torch's
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, types) or not allowed(value):
            raise UsageError(f"{flag} takes {wanted}, not {_shown(value)}.")
        return value

    return Kind(wanted, types[-1], types, parse)


def place_text(place: object, what: str) -> str:
    if not isinstance(place, str | os.PathLike) or not os.fspath(place):
        raise UsageError(f"{what} takes a path or a URL, not {_shown(place)}.")
    return str(os.path.expanduser(place))


def _stored(value: Any, flag: str) -> Any:
    """For an option that goes into a record, a report or a pickle as it was given."""
    if re.search(SECRET + r"[\w%+/]{30}", str(value)):  # `AccountKey=42` may be a column
        raise UsageError(
            f"{flag} holds a SAS or a key, which would be stored. Take that out. A credential "
            "belongs with the storage's own URL."
        )
    return value


TEXT = Kind("one line of text in quotes", str, (str,))
_STORED_TEXT = TEXT._replace(parse=_stored)
PLACE = TEXT._replace(wanted="a path or a URL in quotes")
LOCAL_PATH = TEXT._replace(wanted="a local path in quotes")
SWITCH = Kind("true or false", bool, (bool,))
TABLE = Kind("a table", None, (dict,))
OBJECT = Kind("a Python object", None, ())
SIZE = Kind('a size such as "50G"', str, (str, int, float), parse_size)
SIZE_OR_ZERO = SIZE._replace(parse=functools.partial(parse_size, least=0))
WHOLE = number("a whole number", (int,), lambda value: True)
COUNT = number("a whole number above zero", (int,), lambda value: value > 0)
POSITIVE = number("a number above zero", (int, float), lambda value: 0 < value < math.inf)
SECONDS = number("a number of seconds", (int, float), lambda value: 0 <= value < math.inf)


def _switch(help: str, *, on: bool = False) -> Option:
    return Option(SWITCH, None, help, on)


@functools.cache
def declared(group: type) -> dict[str, Option]:
    """The options of a TypedDict, by keyword."""
    return {name: hint.__metadata__[0] for name, hint in group.__annotations__.items()}


def flag_of(keyword: str, option: Option) -> str:
    return option.flag or "--" + keyword.replace("_", "-")


def only(group: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the keywords that `group` declares."""
    return {name: value for name, value in keywords.items() if name in declared(group)}


def listing_keywords(function: Any) -> Any:
    """Spell out `**keywords: Unpack[Group]` in a signature, for `help` and for notebooks."""
    signature = inspect.signature(function)
    *parameters, last = signature.parameters.values()
    if last.kind is last.VAR_KEYWORD:
        (group,) = get_args(last.annotation)
        parameters += [
            inspect.Parameter(name, last.KEYWORD_ONLY, default=option.default)
            for name, option in declared(group).items()
        ]
        function.__signature__ = signature.replace(parameters=parameters)
    return function


class Options:
    """Every option of `group` as an attribute: parsed, or at its default. It may hold secrets."""

    secrets: Any = None  # not an option: where processes with these options share their tokens

    def __init__(self, group: type, keywords: Mapping[str, Any]) -> None:
        known = declared(group)
        if unknown := keywords.keys() - known.keys():  # a typo must not select everything
            from difflib import get_close_matches

            near = get_close_matches(min(unknown), known, 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise UsageError(f"There is no option {min(unknown)!r}.{hint}")
        if keywords.get("cache_dir") is False:  # another way to say that nothing is to be kept
            keywords = {**keywords, "cache_dir": None, "cache_size": 0}
        for name, option in known.items():
            value = keywords.get(name, option.default)
            if value is not None or option.default is not None:
                value = option.kind.parse(value, flag_of(name, option))
            vars(self)[name] = value

    def replace(self, **parsed: Any) -> "Options":
        changed = copy.copy(self)
        vars(changed).update(parsed)
        return changed

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("Options are frozen.")

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class ListFiles(tuple[Place, ...]):
    """Several list files, as in `files=ListFiles("a.csv", "b.csv")`. A plain list holds names."""

    labels: "Labels | None" = None  # asks for other cells of their rows

    def __new__(cls, *places: Place) -> Self:
        if not places:
            raise UsageError("--files needs at least one list.")
        return super().__new__(cls, (place_text(place, "--files") for place in places))

    def __getnewargs__(self) -> tuple[Place, ...]:
        return tuple(self)


def _list_files(places: list[str], flag: str) -> str | ListFiles:
    return places[0] if len(places) == 1 else ListFiles(*places)


def _list_flag(keyword: str) -> Kind:
    def parse(value: Any, flag: str) -> Any:
        from stager.lists import Query

        Query.of(**{keyword: _stored(value, flag)})
        return tuple(value) if isinstance(value, list) else value

    def from_flag(values: list[str], flag: str) -> str | list[str]:
        return values[0] if len(values) == 1 else values

    return Kind("text in quotes, or a list of texts", list[str], (str, list), parse, from_flag)


def _globs(value: Any, flag: str) -> tuple[str, ...]:
    from stager.selection.selection import checked_globs

    return checked_globs(flag, _stored(value, flag))


def _shard(value: Any, flag: str) -> Any:
    from stager.selection.shards import Shard

    return value if value == "auto" else Shard.parse(str(value))


def _processes(value: Any, flag: str) -> int | None:
    if value == "auto":
        return None
    count = int(value) if isinstance(value, str) and value.isdecimal() else value
    if type(count) is not int or not 1 <= count <= _MAX_PROCESSES:
        raise UsageError(f"{flag} takes auto or 1 to {_MAX_PROCESSES}, not {value!r}.")
    return count


def _pairs(tags: list[str], flag: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for tag in tags:
        key, equals, value = tag.partition("=")
        if not equals:
            raise UsageError(f"{flag} takes KEY=VALUE, such as split=train, not {tag[:80]!r}.")
        if pairs.setdefault(key, value) != value:
            raise UsageError(f"{flag} gives {key[:80]!r} two values. A key has only one.")
    return pairs


LIST = Kind(f"{PLACE.wanted}, or a list of them", list[str], (str, list), from_flag=_list_files)
_NAME = Option(
    _list_flag("name"), "TEMPLATE", "Build each name from columns, as in '{folder}/{id}.jpg'."
)
_GLOBS = Kind("a glob or a list of globs", list[str], (str, list), _globs)
SHARD = Kind('"auto" or "K/N" in quotes', str, (str,), _shard)
_PROCESSES = Kind('"auto" or a number above zero', str, (str, int), _processes)
_NODES = number(f"a whole number from 1 to {_MAX_NODES:,}", (int,), lambda n: 0 < n <= _MAX_NODES)
_ALLOWANCE = Kind('a number of names, or a share such as "1%"', str, (int, str), Allowance.parse)
_TAGS = Kind("tags", list[str], (), from_flag=_pairs)


# The groups. A function takes one, and a group's bases give the order of its flags in --help.


class TimeoutOptions(TypedDict, total=False):
    timeout: Annotated[
        float | None, Option(POSITIVE, "SECONDS", "Give up after this long, with exit code 5.")
    ]


class ProgressOptions(TypedDict, total=False):
    progress: Annotated[bool | Callable[["Progress"], None], Option(OBJECT, default=True)]


class RunOptions(TimeoutOptions, ProgressOptions):
    pass


class DryRunOptions(TypedDict, total=False):
    dry_run: Annotated[bool, _switch("Say what would be done, and change nothing.")]


class ChecksumOptions(TypedDict, total=False):
    checksum: Annotated[
        bool, _switch("Compare each file with its stored MD5, if it has one.", on=True)
    ]


class MissingOptions(TypedDict, total=False):
    allow_missing: Annotated[
        int | str | None,
        Option(_ALLOWANCE, "N|P%", "Succeed even if this many of the names do not exist."),
    ]


class ConnectionOptions(TypedDict, total=False):
    """How storage is reached, and how hard it is used."""

    storage_options: Annotated[Mapping[str, Any] | None, Option(TABLE)]
    sas_file: Annotated[
        Place | None,
        Option(LOCAL_PATH, "FILE", "Read the SAS from this file, and follow its changes."),
    ]
    registry: Annotated[
        Place | None, Option(PLACE, "URL", "Where datasets are registered. Or set STAGER_REGISTRY.")
    ]
    concurrency: Annotated[
        int | None,
        Option(COUNT, "N", "At most N requests at once. By default, 256 for each process."),
    ]
    max_requests: Annotated[float | None, Option(POSITIVE, "N", "At most N requests a second.")]
    max_bandwidth: Annotated[
        int | str | None, Option(SIZE, "SIZE", "At most this many bytes a second, such as 200M.")
    ]


class GlobOptions(TypedDict, total=False):
    include: Annotated[
        str | Sequence[str] | None,
        Option(_GLOBS, "GLOB", "Only names that match. Can be repeated."),
    ]
    exclude: Annotated[
        str | Sequence[str] | None, Option(_GLOBS, "GLOB", "No names that match. Can be repeated.")
    ]


class ListOptions(TypedDict, total=False):
    files: Annotated[
        Place | Iterable[Any] | None,
        Option(
            LIST,
            "LIST",
            "Only names in this list: a file, folder, glob, URL or -. Can be repeated.",
        ),
    ]
    column: Annotated[
        str | Sequence[str] | None,
        Option(
            _list_flag("column"),
            "NAME",
            "The list's column of names, or a path such as images.file_name. Can be repeated.",
        ),
    ]
    strip_prefix: Annotated[
        str | None,
        Option(_STORED_TEXT, "FOLDER", "Take this leading folder off each name in the list."),
    ]
    where: Annotated[
        str | Sequence[str] | None,
        Option(
            _list_flag("where"),
            "CONDITION",
            "Only the list's rows with COLUMN=A,B or COLUMN!=A. Can be repeated.",
        ),
    ]
    encoding: Annotated[
        str | None,
        Option(TEXT, "NAME", "The list's text encoding, such as windows-1252. By default, UTF-8."),
    ]


class SharedSelectionOptions(ListOptions, GlobOptions, total=False):
    take: Annotated[int | None, Option(COUNT, "N", "Only the first N files.")]
    sample: Annotated[int | None, Option(COUNT, "N", "Only N files, drawn at random.")]
    seed: Annotated[int, Option(WHOLE, "S", "The seed of --sample.", 0)]
    shard: Annotated[
        str | None, Option(SHARD, "K/N|auto", "Only node K's share among N nodes, counting from 0.")
    ]
    group_by_stem: Annotated[bool, _switch("Keep a.jpg and a.txt together in a shard or a sample.")]
    stable_shards: Annotated[bool, _switch("Choose each file's node from its name alone.")]
    everywhere: Annotated[
        str | Sequence[str] | None,
        Option(_GLOBS, "GLOB", "Every shard gets the selected names that match. Can be repeated."),
    ]


class SelectionOptions(SharedSelectionOptions, total=False):
    """Which of the source's files are meant."""

    name: Annotated[str | Sequence[str] | None, _NAME]


class VersionSelectionOptions(SharedSelectionOptions, total=False):
    """The same, for functions whose `name` is the dataset's."""

    name_template: Annotated[str | Sequence[str] | None, _NAME._replace(flag="--name")]


class SourceOptions(SelectionOptions, ConnectionOptions):
    pass


class CacheDirOptions(TypedDict, total=False):
    cache_dir: Annotated[
        Place | Literal[False] | None,
        Option(
            LOCAL_PATH,
            "DIR",
            "The cache's folder. By default, ~/.cache/stager, or no cache for a download.",
        ),
    ]


class CacheOptions(CacheDirOptions, total=False):
    cache_size: Annotated[
        int | str | None,
        Option(SIZE_OR_ZERO, "SIZE", "Keep the cache within this, such as 50G. 0 keeps nothing."),
    ]


class LinkOptions(TypedDict, total=False):
    hard_links: Annotated[
        bool, _switch("Link files to the cache, read-only, instead of copying them.")
    ]


class ProcessOptions(TypedDict, total=False):
    processes: Annotated[
        int | Literal["auto"],
        Option(_PROCESSES, "N|auto", "How many processes fetch. auto adds them as needed.", "auto"),
    ]


class WeightsOptions(ProcessOptions, SourceOptions):
    pass


class StagingOptions(
    ProcessOptions, LinkOptions, CacheOptions, ChecksumOptions, MissingOptions, total=False
):
    """How files land in a folder."""

    prune: Annotated[
        bool, _switch("Remove files that stager put in DEST and are no longer selected.")
    ]
    switch: Annotated[
        bool, _switch("Make DEST a symlink, and repoint it once all new files are there.")
    ]
    preserve_times: Annotated[
        bool, _switch("Give each file the time when its blob was last changed.")
    ]


class ReplicationOptions(TypedDict, total=False):
    replicate: Annotated[
        bool, _switch("Fetch a part, and get the rest from the job's other nodes.")
    ]
    replicate_wait: Annotated[
        float, Option(POSITIVE, "SECONDS", "How long --replicate waits for the other nodes.", 30)
    ]


class DownloadOptions(ReplicationOptions, DryRunOptions, StagingOptions, RunOptions, SourceOptions):
    pass


class ReaderOptions(CacheOptions, ChecksumOptions, total=False):
    """How files are read at random, through a mount or from Python."""

    read_timeout: Annotated[
        float | None,
        Option(POSITIVE, "SECONDS", "How long a read waits out an outage. By default, 60."),
    ]


class ReadOptions(ReaderOptions, MissingOptions, ProgressOptions, SourceOptions):
    pass


class FuseOptions(LinkOptions, ReaderOptions, MissingOptions, total=False):
    fill: Annotated[bool, _switch("Download the whole selection in the background.")]
    order: Annotated[
        Place | Iterable[Any] | None,
        Option(PLACE, "LIST", "The names in reading order, for fetching ahead."),
    ]
    allow_other: Annotated[bool, _switch("Let other users and containers read the mount.")]


class MountOptions(FuseOptions, ProgressOptions, SourceOptions):
    pass


class ManifestOptions(MissingOptions, RunOptions, SourceOptions, total=False):
    slice_size: Annotated[
        int | None, Option(COUNT, "N", "Entries in each slice. By default, 1,000.")
    ]
    inside_tars: Annotated[
        bool, _switch("Pin the members of the selected tars, in place of the tars.")
    ]
    tar_folders: Annotated[bool, _switch("Like --inside-tars, with the members of a.tar under a/.")]


class InspectOptions(RunOptions, SourceOptions, total=False):
    by: Annotated[
        str | None,
        Option(TEXT, "COLUMN", "Count files and bytes for each value of a list's column."),
    ]
    nodes: Annotated[
        int | None, Option(_NODES, "N", "Show the share that --shard gives each of N nodes.")
    ]
    html: Annotated[
        Place | None, Option(LOCAL_PATH, "FILE", "Also write a page with charts and samples.")
    ]


class BenchOptions(ChecksumOptions, ProgressOptions, SourceOptions, total=False):
    seconds: Annotated[float, Option(POSITIVE, "S", "Run for about this long.", 30)]
    max_bytes: Annotated[int | str, Option(SIZE, "SIZE", "Read at most this much.", "20G")]
    dest: Annotated[
        Place,
        Option(LOCAL_PATH, "FOLDER", "A folder on the disk to try. Nothing is left there.", "."),
    ]
    simulate: Annotated[bool, _switch("Measure the built-in simulator, with no account.")]
    html: Annotated[Place | None, Option(LOCAL_PATH, "FILE", "Also write a page of plots.")]


class VersionOptions(RunOptions, total=False):
    """What is said about a new version."""

    tags: Annotated[
        Mapping[str, str] | None,
        Option(_TAGS, "K=V", "Tag the version. Can be repeated.", flag="--tag"),
    ]
    description: Annotated[str, Option(TEXT, "TEXT", "What this version is.", "")]
    azureml: Annotated[bool, _switch("Also record the manifest as an AzureML data asset.")]


class LocalFolderOptions(TypedDict, total=False):
    rehash: Annotated[bool, _switch("Read every file, also those that seem unchanged.")]
    follow_links: Annotated[bool, _switch("Also follow links that lead out of the folder.")]


class PublishOptions(
    LocalFolderOptions, VersionOptions, VersionSelectionOptions, ConnectionOptions, total=False
):
    pack: Annotated[bool, _switch("Store small files in packs, which take far fewer requests.")]
    onto: Annotated[
        str | None,
        Option(TEXT, "NAME:3", "Keep this version's files, and add or replace the selected ones."),
    ]


class RegisterOptions(MissingOptions, VersionOptions, VersionSelectionOptions, ConnectionOptions):
    pass


class CatalogOptions(RunOptions, ConnectionOptions):
    pass


class ListDatasetsOptions(CatalogOptions, total=False):
    tags: Annotated[
        Mapping[str, str] | None,
        Option(_TAGS, "K=V", "Only versions with this tag. Can be repeated.", flag="--tag"),
    ]


class HookOptions(RunOptions, total=False):
    supervise: Annotated[bool, _switch("Keep running, and remount any mount that dies.")]
    check: Annotated[bool, _switch("Only check the config and its access. Stage nothing.")]


class WaitOptions(ProgressOptions, ConnectionOptions, total=False):
    for_source: Annotated[
        Place | None,
        Option(
            PLACE, "SOURCE", "Wait until DEST holds this dataset, manifest or URL.", flag="--for"
        ),
    ]
    timeout: Annotated[
        float | None,
        Option(SECONDS, "SECONDS", "Give up after this long, with exit code 5. 0 checks once."),
    ]


class DoctorOptions(SourceOptions, total=False):
    cache_dir: Annotated[
        Place | None, Option(LOCAL_PATH, "DIR", "The cache to check. By default, ~/.cache/stager.")
    ]


class RecipeOptions(TypedDict, total=False):
    name: Annotated[
        str | None, Option(TEXT, "NAME", "The name of the job or service. By default, stager.")
    ]
    command: Annotated[
        str | None, Option(TEXT, "TEXT", "The shell command that trains once the data is ready.")
    ]
    nodes: Annotated[int | None, Option(_NODES, "N", "How many nodes the job has.")]
    gpus: Annotated[int | None, Option(COUNT, "N", "How many GPUs each node asks for.")]
    service_account: Annotated[
        str | None, Option(TEXT, "NAME", "On Kubernetes: the account with a workload identity.")
    ]
    user: Annotated[
        str | None, Option(TEXT, "NAME", "For systemd: who runs the hook. By default, root.")
    ]
    image: Annotated[str | None, Option(TEXT, "NAME", "A container image that has stager in it.")]
    workload: Annotated[
        str | None,
        Option(TEXT, "job|pod|daemonset", "What to make on Kubernetes. By default, job."),
    ]
    package: Annotated[
        str | None,
        Option(TEXT, "URL", "For cloud-init and azureml: a wheel or repository of stager."),
    ]


class LsOptions(RunOptions, SourceOptions, total=False):
    recursive: Annotated[bool, _switch("List the files at every depth.")]


class CatOptions(ChecksumOptions, RunOptions, ConnectionOptions):
    pass


class UploadOptions(
    LocalFolderOptions, DryRunOptions, GlobOptions, RunOptions, ConnectionOptions, total=False
):
    every: Annotated[
        float | None,
        Option(POSITIVE, "SECONDS", "Keep sending what changes, with a last pass on SIGTERM."),
    ]
    stop: Annotated["threading.Event | asyncio.Event | None", Option(OBJECT)]


class SaveOptions(LocalFolderOptions, GlobOptions, RunOptions, ConnectionOptions, total=False):
    keep: Annotated[
        int | None, Option(COUNT, "N", "Once this one is whole, delete all but the newest N.")
    ]
    shard: Annotated[str | None, Option(SHARD, "K/N|auto", "Save as node K of N, counting from 0.")]
    attempt: Annotated[
        str | None,
        Option(_STORED_TEXT, "ID", "With --shard: an ID that all nodes share, new for each save."),
    ]


class IfAnyOptions(TypedDict, total=False):
    if_any: Annotated[bool, _switch("Succeed even if there is no checkpoint.")]


class RestoreOptions(
    ReplicationOptions,
    IfAnyOptions,
    SharedSelectionOptions,
    RunOptions,
    ConnectionOptions,
    total=False,
):
    name: Annotated[str | None, Option(TEXT, "NAME", "Restore this checkpoint, not the newest.")]


class ListCheckpointsOptions(TimeoutOptions, ConnectionOptions):
    pass


class DeleteOptions(DryRunOptions, CatalogOptions):
    pass


class GcOptions(DryRunOptions, CatalogOptions, total=False):
    older_than: Annotated[
        float, Option(SECONDS, "SECONDS", "Spare whatever was stored more recently.", 86_400)
    ]


class AliasOptions(CatalogOptions, total=False):
    remove: Annotated[bool, _switch("Remove the alias.")]


def query_of(options: Options) -> "Query":
    """What the list flags ask for."""
    from stager.lists import Query

    name = options.name_template if hasattr(options, "name_template") else options.name
    query = Query.of(options.column, name, options.strip_prefix, options.where, options.encoding)
    if query.columns and not isinstance(options.files, str | os.PathLike | ListFiles):
        raise UsageError("--column names a column of a list file. Give the file with --files.")
    if query != Query(encoding=query.encoding) and options.files is None:
        raise UsageError(
            "--name, --strip-prefix and --where work on a list. Give one with --files, or "
            "choose among the names in storage with --include."
        )
    return query


def selection_of(options: Options) -> "Selection":
    """What the selection options mean on this node."""
    from stager.launchers import detect_shard
    from stager.selection.selection import Selection

    query_of(options)
    return Selection(
        include=options.include or (),
        exclude=options.exclude or (),
        take=options.take,
        sample=options.sample,
        seed=options.seed,
        shard=detect_shard(os.environ) if options.shard == "auto" else options.shard,
        group_by_stem=options.group_by_stem,
        everywhere=options.everywhere or (),
        stable_shards=options.stable_shards,
    )
