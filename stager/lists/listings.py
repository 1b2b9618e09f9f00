"""What storage tools write: their lines, their folder rows, and Blob Inventory reports."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from stager.errors import UsageError
from stager.lists import limits
from stager.lists.columns import asked_for, key
from stager.lists.names import ListBase, relative, shown
from stager.lists.query import Query
from stager.lists.rows import Column, Path, Skipped, cell_at, cell_text

LS_KEYS = ["files", "folders"]  # of `stager ls --json`
_FAILURE_KEYS = {"path", "row", "cause", "detail"}
_FAILURES_VERSION = 1
_MESSAGE = Skipped("messages")


class LineFormat(NamedTuple):
    row: str  # a pattern whose groups are the columns
    messages: str = r"(?!)"  # the lines that are no rows
    sign: str = ""  # what some line must begin with, where `row` also fits ordinary names

    def row_of(self, line: str) -> dict[str, str] | Skipped:
        if len(line) <= 2 * limits.MAX_NAME:
            if found := re.fullmatch(self.row, line):
                cells = found.groupdict()
                return {name: cells[name].strip() for name in cells} | {"path": cells["path"]}
            if folder := re.fullmatch(r"\w+sum: '?(.+?)'?: Is a directory", line):
                return {"path": folder[1] + "/"}
            if re.fullmatch(self.messages, line):
                return _MESSAGE
        odd = Skipped("the line is not in the form of those above it", is_failure=True)
        return odd if line.strip() else {}

    def columns(self, lines: Iterable[str]) -> list[Column]:
        rows = [row for row in map(self.row_of, lines) if isinstance(row, dict)]
        headings = re.compile(self.row).groupindex
        return [Column(name, (name,), [row.get(name, "") for row in rows]) for name in headings]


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


def azcopy_row(row: Any) -> object:
    """AzCopy writes each row as JSON inside a string, among its other messages."""
    kind = row.get("MessageType") if isinstance(row, dict) else None
    with suppress(ValueError, KeyError):
        if kind == "ListObject":
            return json.loads(cell_text(row["MessageContent"]))
    return _MESSAGE if kind in ("Info", "ListSummary", "EndOfJob") else row


def check_record(record: object) -> None:
    """Refuses stager's own JSON where it is no whole list."""
    if not isinstance(record, dict):
        return
    if record.get("format") == "stager-manifest":
        raise UsageError("it is a stager manifest. Pass it as SOURCE, without --files.")
    if record.keys() >= {*LS_KEYS, "error"}:
        raise UsageError("it is from a `stager ls` that failed part of the way. List again.")
    version = record.get("version")
    if isinstance(version, int) and version > _FAILURES_VERSION and record.keys() >= _FAILURE_KEYS:
        raise UsageError(
            f"it is a failures file of version {version}, and this stager reads version "
            f"{_FAILURES_VERSION}. Upgrade stager."
        )


_FOLDER_FLAGS = ("isdir", "isdirectory", "is_dir", "is_directory", "hdi_isfolder", "psiscontainer")


def folder_flags(columns: Sequence[Column]) -> list[Path]:
    return [column.path for column in columns if key(column).lower() in _FOLDER_FLAGS]


_STATE_FIELDS = {"hdi_isfolder", "deleted", "snapshot", "versionid", "iscurrentversion"}
# As a report spells them. PowerShell's listings have `LastModified` and `Length`.
_TELLING_FIELDS = {"creation-time", "last-modified", "content-length", "content-md5"}
_TELLING_FIELDS |= {"hdi_isfolder", "iscurrentversion"}
_REPORT_FIELDS = {"name", "etag", "blobtype", "accesstier", *_STATE_FIELDS}
_CONTAINER = r"[a-z0-9$][a-z0-9-]{2,62}/"


class StoredNames(NamedTuple):
    """Names that a program took from storage: those of an inventory report or a failures file."""

    column: Column
    root: str = ""  # a report's names begin with the container
    states: dict[str, Path] | None = None  # a report lists more than the live files
    has_others: bool = False  # whether rows outside SOURCE are to be expected

    def plain_name(self, name: str, row: object) -> str:
        """The name under SOURCE of a live file, if people would write it the same way, or ""."""
        rest = name[len(self.root) :] if name.startswith(self.root) else ""
        return rest if relative(rest) == rest and not self.skipped(row) else ""

    def skipped(self, row: object) -> Skipped | None:
        name = cell_text(cell_at(row, self.column.path))
        if self.has_others and name and (name == self.root or not name.startswith(self.root)):
            return Skipped("outside SOURCE in an inventory report")
        state = {
            field: cell_text(cell_at(row, path)).lower()
            for field, path in (self.states or {}).items()
        }
        return None if _is_live(state) else Skipped("deleted or old in an inventory report")


def stored_names(columns: Sequence[Column], query: Query, base: ListBase) -> StoredNames | None:
    headings = {column.heading: column for column in columns}
    if headings.keys() >= _FAILURE_KEYS and not query.templates():
        return StoredNames(headings["path"])
    return _inventory(columns, query, base)


def _inventory(columns: Sequence[Column], query: Query, base: ListBase) -> StoredNames | None:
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
    paths = {field: fields[field].path for field in states}
    return StoredNames(fields["name"], root, paths, has_others=has_states or not query.columns)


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
