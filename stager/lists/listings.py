"""What storage tools write: their lines, their folder rows, and Blob Inventory reports."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from stager.errors import UsageError
from stager.lists import limits
from stager.lists.columns import key
from stager.lists.content import FAILED_LISTING
from stager.lists.names import ListBase, shown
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
        raise UsageError(FAILED_LISTING)
    version = record.get("version")
    if isinstance(version, int) and version > _FAILURES_VERSION and record.keys() >= _FAILURE_KEYS:
        raise UsageError(
            f"it is a failures file of version {version}, and this stager reads version "
            f"{_FAILURES_VERSION}. Upgrade stager."
        )


_FOLDER_FLAGS = ("isdir", "isdirectory", "is_dir", "is_directory", "hdi_isfolder", "psiscontainer")


def folder_flags(columns: Sequence[Column]) -> list[Path]:
    return [column.path for column in columns if key(column).lower() in _FOLDER_FLAGS]


_STATE_FIELDS = ("hdi_isfolder", "deleted", "snapshot", "versionid", "iscurrentversion")
# As only a report spells them. PowerShell's listings have `LastModified` and `Length`.
_REPORT_FIELDS = {"creation-time", "last-modified", "content-length", "content-md5"}
_REPORT_FIELDS |= {"hdi_isfolder", "iscurrentversion"}


class StoredNames(NamedTuple):
    """Names that a program took from storage: those of an inventory report or a failures file."""

    column: Column
    root: str  # a report's names begin with the container
    states: dict[str, Path]  # the columns that tell whether a report's blob is live

    def checked(self, row: object) -> object:
        """A report's row, or what stands for it if it is no live file under SOURCE."""
        name = cell_text(cell_at(row, self.column.path))
        if name and (name == self.root or not name.startswith(self.root)):
            return Skipped("outside SOURCE in an inventory report")
        state = {field: cell_text(cell_at(row, p)).lower() for field, p in self.states.items()}
        # An old version's IsCurrentVersion may be empty, as is that of a blob without versions.
        version, current = state.get("versionid"), state.get("iscurrentversion", "true")
        is_old = current == "false" if version is None else version and current != "true"
        if is_old or state.get("deleted") == "true" or state.get("snapshot"):
            return Skipped("deleted or old in an inventory report")
        return row


def stored_names(columns: Sequence[Column], query: Query, base: ListBase) -> StoredNames | None:
    fields = {column.heading.strip().lower(): column for column in columns}
    if fields.keys() >= _FAILURE_KEYS:  # any --column or --name is that of the first run's list
        return StoredNames(fields["path"], "", {})
    root = f"{base.container}/{base.prefix}" if base.container else base.prefix
    signs = len(_REPORT_FIELDS & fields.keys())
    if not (root and signs and "name" in fields) or query.names or query.strip_prefix:
        return None
    names = [name for name in fields["name"].cells if name and name != base.container]
    states = {field: fields[field].path for field in _STATE_FIELDS if field in fields}
    is_sure = len(states) > 1
    # A report leaves rows out, so only a sure one overrules `--column Name`.
    is_meant = is_sure and [column.lower() for column in query.columns] == ["name"]
    if (query.columns and not is_meant) or not all("/" in name for name in names):
        return None
    ours = [name for name in names if name.startswith(root)]
    if 0 < len(ours) < len(names) and signs == 1 and not (base.prefix or is_sure):
        raise UsageError(
            f"{shown(ours[0])} could be {shown(ours[0][len(root) :])} in a Blob Inventory report, "
            f"or a name under SOURCE. Keep only {root}'s rows and add --strip-prefix {root} for "
            "the first; for the second, use --name '{Name}'."
        )
    return StoredNames(fields["name"], root, states)
