"""What storage tools write: their lines, their folder rows, and Blob Inventory reports."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stager.errors import UsageError
from stager.lists.columns import Column, asked_for
from stager.lists.names import ListBase, shown
from stager.lists.paths import Path
from stager.lists.query import Query

FOLDERS = "folders"
FAILURE_KEYS = {"path", "row", "cause", "detail"}


class LineFormat(NamedTuple):
    row: str  # a pattern whose groups are the columns
    messages: str = r"(?!)"  # the lines that are no rows
    sign: str = ""  # what some line must begin with, where `row` also fits ordinary names


_TIME = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(?::[\d.]+)?Z?"
_LINE_FORMATS = (
    # md5sum and its relatives, and rclone md5sum, which leaves an unknown checksum blank
    LineFormat(
        r"\\?(?P<checksum>[0-9a-fA-F]{32,128}| {32})(?: [ *]| (?=.*[./]\D))(?P<path>.+)",
        r"#.*|\w+sum: .*: Is a directory",
        r"\S",
    ),
    LineFormat(r"(?:MD5|SHA[\d-]+) ?\((?P<path>.+)\) ?= (?P<checksum>[0-9a-f]{32,128})"),
    LineFormat(  # azcopy list
        r"(?:INFO: )?(?P<path>.+?)(?:; [A-Z][\w-]+: [^;]*)*; +Content Length: (?P<size>[^;]+)",
        r"(INFO|WARN|WARNING|File count|Total file size): (?!.*;  +C).*",  # not a row cut short
    ),
    LineFormat(rf" *(?P<size>-?\d+) (?P<modified>{_TIME}) (?P<path>.+)"),  # rclone lsl
    LineFormat(r"(?P<size>(?=[ \d-]{9}) *-?\d+) (?P<path>.+)", sign=" "),  # rclone ls
    LineFormat(rf"(?P<modified>{_TIME}) +(?P<size>\d+) (?P<path>.+)", sign=r".{19}  "),  # aws s3 ls
)


def find_line_format(lines: Sequence[str]) -> LineFormat | None:
    """The format that all of these lines have."""
    lines = [line[:10_000] for line in lines if line.strip()]
    for form in _LINE_FORMATS:
        rows = [line for line in lines if re.fullmatch(form.row, line)]
        others = set(lines).difference(rows)
        if any(re.match(form.sign, row) for row in rows) and all(
            re.fullmatch(form.messages, line) for line in others
        ):
            return form
    return None


class Filter(NamedTuple):
    """Keeps the rows whose cells at `paths`, as text, pass the test."""

    reason: str
    paths: tuple[Path, ...]
    keeps: Callable[..., bool]


_FOLDER_FLAGS = ("isdir", "isdirectory", "is_dir", "is_directory", "hdi_isfolder", "psiscontainer")


def folder_flags(columns: Sequence[Column]) -> list[Path]:
    return [column.path for column in columns if column.key.lower() in _FOLDER_FLAGS]


_STATE_FIELDS = {"hdi_isfolder", "deleted", "snapshot", "versionid", "iscurrentversion"}
# As a report spells them. PowerShell's listings have `LastModified` and `Length`.
_TELLING_FIELDS = {"creation-time", "last-modified", "content-length", "content-md5"}
_TELLING_FIELDS |= {"hdi_isfolder", "iscurrentversion"}
_REPORT_FIELDS = {"name", "etag", "blobtype", "accesstier", *_STATE_FIELDS}
_CONTAINER = r"[a-z0-9$][a-z0-9-]{2,62}/"


class Inventory(NamedTuple):
    """A report's names begin with the container, and it lists more than the live files."""

    column: Column
    root: str
    filters: list[Filter]


def find_inventory(columns: Sequence[Column], query: Query, base: ListBase) -> Inventory | None:
    """A report leaves rows out, so a table is taken for one only if headings and names agree."""
    fields = {column.heading.strip().lower(): column for column in columns}
    if "name" not in fields or len(fields) < 2 or query.names or query.strip_prefix:
        return None
    root = f"{base.container}/{base.prefix}" if base.container else base.prefix
    names = [name for name in fields["name"].cells if name]
    ours = [name for name in names if base.container and name.startswith(base.container + "/")]
    if not all("/" in name for name in names if name != base.container):
        return None
    telling = len(_TELLING_FIELDS & fields.keys())
    states = [field for field in fields if field in _STATE_FIELDS]
    has_states = telling > 0 and len(states) > 1  # for deletion and versions, as a report has
    under = [name for name in ours if name.startswith(root)]
    if query.columns:
        # `--column Name` says that these are the names, so no guess may leave one out.
        if [asked_for(columns, name) for name in query.columns] != [fields["name"]]:
            return None
        is_report = telling > 0 and bool(under) and (has_states or bool(base.prefix))
        if is_report and not has_states and len(under) < len(names):
            raise _two_readings(under[0], root, "Leave out --column")
    elif not telling:
        is_report = fields.keys() <= _REPORT_FIELDS and 0 < len(ours) == len(names)
    elif 0 < len(ours) < len(names) and telling == 1 and not (base.prefix or has_states):
        raise _two_readings(ours[0], root, f"Keep only {root}'s rows and add --strip-prefix {root}")
    else:
        # A report covers the account, so its first rows may all be in other containers.
        in_containers = sum(bool(re.match(_CONTAINER, name)) for name in names)
        is_report = bool(ours) or (bool(root) and 2 * in_containers > len(names))
    if not is_report:
        return None
    filters = [
        Filter(
            "outside SOURCE in an inventory report",
            (fields["name"].path,),
            lambda name: not name or (name.startswith(root) and name != root),
        ),
        Filter(
            "deleted or old in an inventory report",
            tuple(fields[field].path for field in states),
            lambda *cells: _is_live(dict(zip(states, map(str.lower, cells), strict=True))),
        ),
    ]
    if query.columns and not has_states:
        del filters[0]  # such a row, further down, is a failure
    return Inventory(fields["name"], root, [each for each in filters if each.paths])


def _two_readings(name: str, root: str, for_report: str) -> UsageError:
    return UsageError(
        f"{shown(name)} could be {shown(name[len(root) :])} in a Blob Inventory report, or a name "
        f"under SOURCE. {for_report} for the first; for the second, use --name '{{Name}}'."
    )


def _is_live(state: dict[str, str]) -> bool:
    if state.get("deleted") == "true" or state.get("snapshot"):
        return False
    if "versionid" not in state:
        return state.get("iscurrentversion") != "false"
    # An old version's IsCurrentVersion may be empty, as is that of a blob without versions.
    return not state["versionid"] or state.get("iscurrentversion", "true") == "true"
