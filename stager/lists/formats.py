"""Tells a list's format from its content and name, and hands it to that format's reader."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import groupby, islice
from typing import IO

from stager.errors import StagerError, UsageError
from stager.lists import limits, text
from stager.lists.names import Pattern, shown
from stager.lists.naming import Namer, Reading
from stager.lists.query import Query
from stager.lists.rows import Table
from stager.lists.text import ListBytes
from stager.manifests.entry import Entry

Found = Iterator[list[Entry] | Pattern]

_PARQUET, _ZIP = b"PAR1\x15", b"PK\x03\x04"
_UNREAD = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as xlsx or CSV.",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip.",
    b"\xfd7zXZ\0": "compressed with xz. Unpack it, or use gzip.",
    b"BZh91AY&SY": "compressed with bzip2. Unpack it, or use gzip.",
    b"%PDF-": f"a PDF file. {text.FORMATS}",
}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = r'\{"|\[+((null|\d+),)*\{?"'
_MLTABLE_PATHS = r"(?m)^paths:[ \t]*(#|\[|$)"
_MARKUP = r"(?i)\s*<(\?xml|!doctype|html)"
# What lies beside the parts of a list: hidden files, `__MACOSX/`, Spark's `_SUCCESS`, a README.
_NO_PART = (
    r"(^|/)(\.|_[^/]*/|_[^/.]*$|(?i:readme|licen[cs]e)([-_][A-Z0-9]+)?(\.[^/]*)?$)|\.(md|rst)$"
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
    suffix = os.path.splitext(name.lower().removesuffix(".gz"))[1]
    return "" if suffix[1:].isdigit() else suffix


def read_file(
    stream: IO[bytes], label: str, query: Query, reading: Reading, *, zipped: bool = False
) -> Found:
    with closing(ListBytes(stream)) as content:
        for magic, what in _UNREAD.items():
            if content.head.startswith(magic):
                raise UsageError(f"it is {what}")
        if content.head.startswith(_PARQUET):
            yield from _read_parquet(content, label, query, reading)
        elif content.head.startswith(_ZIP):
            yield from _read_zip(content, label, query, reading, zipped)
        else:
            yield from _read_text(content, label, query, reading)


def _read_table(table: Table | None, label: str, query: Query, reading: Reading) -> Found:
    if table is not None and not table.is_empty:
        yield from Namer(table, query, reading, label).batches()


def _read_text(content: ListBytes, label: str, query: Query, reading: Reading) -> Found:
    head = "".join(islice(content.texts(), 2))  # the first may lack the end of its last line
    name, suffix = posixpath.basename(label).lower(), _suffix(label)
    if re.match(_MARKUP, head):
        raise UsageError(f"it is HTML or XML, perhaps a saved error page. {text.FORMATS}")
    if suffix in _JSON_SUFFIXES or _starts_as_json(head):
        from stager.lists.documents import json_tables

        for table, part in json_tables(content, head, suffix, query, reading.base):
            yield from _read_table(table, label, part, reading)
    elif name == "mltable" or suffix in (".yaml", ".yml") or re.search(_MLTABLE_PATHS, head):
        yield from _read_mltable(content, query, reading)
    else:
        from stager.lists.delimited import text_table

        lines = text.line_blocks(content.texts(last=True))
        yield from _read_table(
            text_table(lines, suffix, query, reading.base), label, query, reading
        )


def _starts_as_json(head: str) -> bool:
    """`[2024] a.jpg` and `{guid}.jpg` are names, so a bracket alone does not make JSON."""
    start = "".join(head.lstrip()[:1000].split())
    return start in ("[]", "{}") or re.match(_JSON_START, start) is not None


def _read_mltable(content: ListBytes, query: Query, reading: Reading) -> Found:
    from stager.lists.mltable import read_mltable

    if query.used_columns() or (reading.labels and reading.labels.column):
        raise UsageError("an MLTable file has no columns. Leave out --column, --name and --where.")
    for _, run in groupby(read_mltable(content, reading.base), type):
        while items := list(islice(run, limits.BATCH_ROWS)):
            entries = [item for item in items if isinstance(item, Entry)]
            failed = sum(entry.problem is not None for entry in entries)
            reading.account.failed += failed
            reading.account.given += len(items) - failed
            yield entries
            yield from (item for item in items if isinstance(item, Pattern))


def _read_parquet(content: ListBytes, label: str, query: Query, reading: Reading) -> Found:
    try:
        from stager.lists.parquet import ParquetTable
    except ImportError:
        raise UsageError("reading parquet needs an extra: pip install 'stager[parquet]'") from None
    with _damage_refused("parquet"):
        yield from _read_table(ParquetTable(content.file()), label, query, reading)


def _read_zip(
    content: ListBytes, label: str, query: Query, reading: Reading, zipped: bool
) -> Found:
    import zipfile

    with _damage_refused("zip or xlsx"), zipfile.ZipFile(content.file()) as archive:
        members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
        if min(member.header_offset for member in archive.infolist()):
            raise UsageError(text.JOINED)
        if "xl/workbook.xml" in members:
            from stager.lists.xlsx import xlsx_table

            yield from _read_table(xlsx_table(archive, query, reading.base), label, query, reading)
            return
        if zipped or any(member.flag_bits & 1 for member in members.values()):
            raise UsageError("it is a zip file with a password, or inside another. Unpack it.")
        names = list_parts(members, "Unpack it, and give the list itself to --files.")
        reading.several = reading.several or len(names) > 1
        for name in names:
            try:
                with archive.open(name) as member:
                    yield from read_file(member, f"{label}/{name}", query, reading, zipped=True)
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
