"""Reads lists one after another, or the names that a program holds, as batches of entries."""

import os
import posixpath
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from itertools import groupby, islice
from typing import IO, NamedTuple

from stager.errors import StagerError, UsageError
from stager.lists import limits
from stager.lists.content import FORMATS, JOINED, Content
from stager.lists.names import ListBase, Pattern, shown, without_secrets
from stager.lists.naming import FOLDERS, Account, Labels, Namer, Reading
from stager.lists.query import Query
from stager.lists.rows import Block, Column, Table
from stager.selection.entry import Entry

Found = Iterator[list[Entry] | Pattern]

_PLACES = 40
_PARQUET, _ZIP = b"PAR1\x15", b"PK\x03\x04"
_UNREAD = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as xlsx or CSV.",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip.",
    b"\xfd7zXZ\0": "compressed with xz. Unpack it, or use gzip.",
    b"BZh91AY&SY": "compressed with bzip2. Unpack it, or use gzip.",
    b"%PDF-": f"a PDF file. {FORMATS}",
}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# `[2024] a.jpg` and `{guid}.jpg` are names, so a bracket alone does not make JSON.
_JSON_START = r'\{"|\[+((null|\d+),)*\{?"|(\[\]|\{\})$'
_MLTABLE_PATHS = r"(?m)^paths:[ \t]*(#|\[|$)"
_MARKUP = r"(?i)\s*<(\?xml|!doctype|html)"
# What lies beside the parts of a list: hidden files, `__MACOSX/`, Spark's `_SUCCESS`, a README.
_NO_PART = (
    r"(^|/)(\.|_[^/]*/|_[^/.]*$|(?i:readme|licen[cs]e)([-_][A-Z0-9]+)?"
    r"(?!\.(csv|tsv|jsonl?|parquet|xlsx))(\.[^/]*)?$)|\.(md|rst)$"
)


class Part(NamedTuple):
    label: str  # names the file in messages and hints at its format; "-" is standard input
    open: Callable[[], AbstractContextManager[IO[bytes]]]


def read_lists(
    parts: Sequence[Part],
    base: ListBase,
    query: Query,
    account: Account | None = None,
    labels: Labels | None = None,
) -> Found:
    """Batches of the entries that list files name, in their order. `account` is kept up to date."""
    reading = Reading(base, query, account or Account(), labels, several=len(parts) > 1)
    name = ""
    try:
        for part in parts:
            label = without_secrets(part.label) if "://" in part.label else part.label
            name = "the list on standard input" if label == "-" else f"the list {label}"
            with part.open() as stream:
                yield from filter(None, _read_file(stream, label, reading))
        name = "the lists" if len(parts) > 1 else name
        _check_end(reading, "it holds no names. Leave out --files to take all of SOURCE.")
        yield from reading.folders.without_files()
    except UsageError as error:
        raise UsageError(f"Cannot use {name}: {error}") from None
    except RecursionError:
        raise UsageError(f"Cannot use {name}: it is nested too deeply.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror or error}.") from None
    finally:
        reading.folders.close()


def read_given(names: Iterable[object], base: ListBase, query: Query, account: Account) -> Found:
    """`read_lists` for names that a program holds. To a query they are column 1."""
    reading = Reading(base, query, account)
    with closing(reading.folders):
        table = Table([Column("", (), [])], given_blocks(names))
        yield from Namer(table, reading, "files").batches()
        _check_end(reading, "files holds no names. Leave it out to take all of SOURCE.")
        yield from reading.folders.without_files()


def read_names(names: Iterable[object], base: ListBase) -> Iterator[list[Entry]]:
    """Only the entries of `read_given`."""
    found = read_given(names, base, Query(), Account())
    return (batch for batch in found if isinstance(batch, list))


def _check_end(reading: Reading, empty: str) -> None:
    account = reading.account
    if missing := sorted(reading.missing - reading.found):
        raise UsageError(f"no row has the column {shown(missing[0])}. Check its spelling.")
    if account.given or account.failed:
        return
    reasons = +account.filtered
    if list(reasons) == [FOLDERS]:
        raise UsageError("it names only folders. Replace --files with --include 'FOLDER/**'.")
    if reasons:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
        raise UsageError(f"every row is filtered out ({counts}).{reading.hint}")
    raise UsageError(empty)


def given_blocks(names: Iterable[object]) -> Iterator[Block]:
    """The names that a program holds, as text."""
    first, items = 1, _iterate(names)
    while batch := _next_items(items):
        texts = [
            item.rstrip("\r\n") if type(item) is str else _as_name(item, row)
            for row, item in enumerate(batch, first)
        ]
        yield range(first, first + len(batch)), texts
        first += len(batch)


def _next_items(items: Iterator[object]) -> list[object]:
    import sqlite3

    try:
        return list(islice(items, limits.BATCH_ROWS))
    except sqlite3.ProgrammingError as error:
        raise UsageError(
            f"files is read on a thread of stager's, which SQLite refused ({error}) "
            "Pass a list, as in [row[0] for row in cursor]."
        ) from None


def in_fixed_order(names: Iterable[object]) -> Iterable[object]:
    """A set's order differs between processes, and with it each node's idea of the shards."""
    return sorted(names, key=str) if isinstance(names, set | frozenset) else names


def refuse_order_of_set(names: object) -> None:
    """`list(set(names))` differs between processes too. Its names lie by their hashes' low bits."""
    is_salted = sys.flags.hash_randomization and not os.environ.get("PYTHONHASHSEED", "").isdigit()
    if not (is_salted and isinstance(names, list | tuple) and len(names) >= _PLACES):
        return
    places = [len(names) * step // _PLACES for step in range(_PLACES)]
    hashes = {hash(names[at]): at for at in places if isinstance(names[at], str | os.PathLike)}
    for slots in (1 << len(names).bit_length() + more for more in range(8)):
        gaps = (abs(value % slots / slots - at / len(names)) for value, at in hashes.items())
        if sum(gap < 1 / 8 for gap in gaps) >= 0.7 * _PLACES:  # by chance, once in a billion
            raise UsageError(
                "files is in the order of a set, which differs on each node, so their shards "
                "would miss files. Pass sorted(names), or the set itself."
            )


def _iterate(names: Iterable[object]) -> Iterator[object]:
    if hasattr(type(names), "columns"):  # iterating a data frame gives its headings
        raise UsageError('files is a whole table. Pass its column of names, such as table["path"].')
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise UsageError(f"files is one {type(names).__name__}. Pass an iterable of names.")
    return iter(in_fixed_order(names))


def _as_name(item: object, row: int) -> str:
    if isinstance(item, str):
        return str.__str__(item).rstrip("\r\n")
    if isinstance(item, os.PathLike):
        return os.fsdecode(item)
    kind = type(item).__name__
    if item is None or kind in ("NAType", "NaTType") or ("float" in kind and item != item):
        return ""
    raise UsageError(
        f"Item {row} of files is of type {kind}, not a name. Pass strings or paths; "
        "with pandas, read the column with dtype=str."
    )


def list_parts(names: Iterable[str], advice: str) -> list[str]:
    """Of the files in a folder or a zip file, those that make up the list, in order."""
    parts = sorted(name for name in names if not re.search(_NO_PART, name))
    # Roboflow's `_annotations.csv` is a part, but `_manifest.json` beside Parquet files is not.
    if usual := {_suffix(name) for name in parts if not posixpath.basename(name).startswith("_")}:
        parts = [name for name in parts if _suffix(name) in usual]
    kinds = {_suffix(name): name for name in parts}
    if len(kinds) > 1:
        examples = ", ".join(map(shown, islice(kinds.values(), 5)))
        raise UsageError(f"it holds files of several kinds, such as {examples}. {advice}")
    if not parts:
        raise UsageError("it holds no files.")
    return parts


def _suffix(name: str) -> str:
    """Of an fsspec chain, the first that any of its links has."""
    links = (link.removesuffix(".gz") for link in name.lower().split("::"))
    suffix = next(filter(None, (os.path.splitext(link)[1] for link in links)), "")
    return "" if suffix[1:].isdigit() else suffix


def _read_file(stream: IO[bytes], label: str, reading: Reading, *, zipped: bool = False) -> Found:
    with closing(Content(stream, reading.query.encoding)) as content:
        for magic, what in _UNREAD.items():
            if content.head.startswith(magic):
                raise UsageError(f"it is {what}")
        if content.head.startswith(_PARQUET):
            with _damage_refused("parquet"):
                yield from _named(_parquet_table(content, label), label, reading)
        elif content.head.startswith(_ZIP):
            with _damage_refused("zip or xlsx"):
                yield from _read_zip(content.file(), label, reading, zipped)
        else:
            yield from _read_text(content, label, reading)


def _named(table: Table, label: str, reading: Reading) -> Iterable[list[Entry]]:
    return Namer(table, reading, label).batches() if table.columns else ()  # else it has no rows


def _read_text(content: Content, label: str, reading: Reading) -> Found:
    head = "".join(islice(content.texts(), 2))  # the first may lack the end of its last line
    name, suffix = posixpath.basename(label).lower(), _suffix(label)
    if re.match(_MARKUP, head):
        raise UsageError(f"it is HTML or XML, perhaps a saved error page. {FORMATS}")
    if (suffix in _JSON_SUFFIXES and head.strip()) or re.match(_JSON_START, "".join(head.split())):
        from stager.lists.json_lists import JsonTable, invalid_json_refused

        with invalid_json_refused():
            yield from _named(JsonTable(content, head, suffix), label, reading)
    elif name == "mltable" or suffix in (".yaml", ".yml") or re.search(_MLTABLE_PATHS, head):
        yield from _read_mltable(content, reading)
    else:
        from stager.lists.text import text_table

        table = text_table(content.whole_lines(last=True), suffix, reading.query, reading.base)
        yield from _named(table, label, reading)


def _read_mltable(content: Content, reading: Reading) -> Found:
    from stager.lists.mltable import read_mltable

    if reading.query.used_columns() or (reading.labels and reading.labels.column):
        raise UsageError("an MLTable file has no columns. Leave out --column, --name and --where.")
    for _, run in groupby(read_mltable(content, reading.base), type):
        while items := list(islice(run, limits.BATCH_ROWS)):
            entries = [item for item in items if isinstance(item, Entry)]
            failed = sum(entry.problem is not None for entry in entries)
            reading.account.failed += failed
            reading.account.given += len(items) - failed
            yield entries
            yield from (item for item in items if isinstance(item, Pattern))


def _parquet_table(content: Content, label: str) -> Table:
    try:
        from stager.lists.parquet import ParquetTable
    except ImportError:
        raise UsageError("reading parquet needs an extra: pip install 'stager[parquet]'") from None
    return ParquetTable(content.file(), label)


def _read_zip(file: IO[bytes], label: str, reading: Reading, zipped: bool) -> Found:
    import zipfile

    with zipfile.ZipFile(file) as archive:
        members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
        if min(member.header_offset for member in archive.infolist()):
            raise UsageError(JOINED)
        if "xl/workbook.xml" in members:
            from stager.lists.xlsx import xlsx_table

            table = xlsx_table(file, archive, reading.query, reading.base)
            yield from _named(table, label, reading)
            return
        if zipped or any(member.flag_bits & 1 for member in members.values()):
            raise UsageError("it is a zip file with a password, or inside another. Unpack it.")
        names = list_parts(members, "Unpack it, and give the list itself to --files.")
        reading.several = reading.several or len(names) > 1
        for name in names:
            try:
                with archive.open(name) as member:
                    yield from _read_file(member, f"{label}/{name}", reading, zipped=True)
            except UsageError as error:
                raise UsageError(f"in {shown(name)}, {error}") from None


@contextmanager
def _damage_refused(kind: str) -> Iterator[None]:
    try:
        yield
    except (StagerError, RecursionError):
        raise
    except MemoryError:
        raise UsageError("reading it needs more memory than there is. Save it as CSV.") from None
    except Exception as error:  # on a damaged file these libraries raise nearly anything
        raise UsageError(
            f"it is damaged, or not {kind} ({type(error).__name__}). Copy or export it again."
        ) from None
