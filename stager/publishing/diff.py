"""`datasets diff`: the files and labels that differ between two versions or manifests."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from stager.engine.engine import Engine
from stager.errors import UsageError
from stager.files import Place
from stager.formats import Result
from stager.lists import Labels, Part, Query, cell_text, read_lists
from stager.options import place_text
from stager.progress import log
from stager.redaction import redact
from stager.selection.entry import Entry
from stager.selection.manifest_file import Manifest
from stager.selection.selection import Selection
from stager.sources import registry
from stager.sources.catalog import Version
from stager.sources.open_lists import list_base
from stager.sources.registry import LabelsFile, Reference
from stager.sources.remote_files import copy_blob
from stager.sources.session import MANIFEST_SUFFIX, Session
from stager.threads import in_thread

_COLUMNS_TRIED = 12


@dataclass(frozen=True, kw_only=True)
class Difference(Result):
    """Paths are sorted. A file that cannot be shown to be the same counts as changed."""

    old: str
    new: str
    added: list[str]
    removed: list[str]
    changed: list[str]
    unchanged: int
    labels_changed: bool
    relabelled: list[str] = field(default_factory=list)  # files of both whose rows differ
    # For each of those, the "old" and "new" text of each column that differs.
    label_changes: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)


class _Side(NamedTuple):
    title: str
    manifest: Manifest
    version: Version | None = None  # None for a manifest by itself
    labels: LabelsFile | None = None

    def entries(self) -> Iterator[Entry]:
        return chain.from_iterable(self.manifest.select(Selection()))


class _Table(NamedTuple):
    headings: dict[str, None]
    rows: dict[str, list[str]]  # by name; as JSON, which takes far less memory than a dict


async def compare_datasets(session: Session, old: Place, new: Place) -> Difference:
    engine = Engine(session.limiter)
    before = await _open_side(session, engine, place_text(old, "OLD"))
    after = await _open_side(session, engine, place_text(new, "NEW"))
    difference, in_both = await in_thread(_compare_files, before, after)
    if not (before.labels and after.labels and difference.labels_changed):
        return difference
    was, now = [await _read_labels(session, engine, side, in_both) for side in (before, after)]
    if was is None or now is None:
        log.warning("The labels cannot be compared: no column of one list names the files.")
        return difference
    changes = await in_thread(_compare_labels, was, now)
    return replace(difference, relabelled=list(changes), label_changes=changes)


async def _open_side(session: Session, engine: Engine, text: str) -> _Side:
    # A dataset's name has no slash.
    if ("/" in text or text.endswith(MANIFEST_SUFFIX)) and not text.endswith("/labels"):
        if manifest := await session.open_manifest(text, engine):
            return _Side(redact(text), manifest)
        await session.open_file(text, engine)  # which says what is wrong with the path
    catalog = await session.open_catalog(engine)
    version = await catalog.find(Reference.parse(text))
    manifest = await session.open_manifest_of(catalog, version)
    return _Side(str(version), manifest, version, version.record.labels)


def _compare_files(old: _Side, new: _Side) -> tuple[Difference, set[str]]:
    """Also returns the names that both have."""
    same_source = old.manifest.info.source == new.manifest.info.source
    both_kept = False
    if old.version and new.version:
        same_source = old.version.record.source == new.version.record.source
        both_kept = old.version.record.keeps_bytes and new.version.record.keeps_bytes
    remaining = {entry.path: entry for entry in old.entries()}
    added, changed, in_both = [], [], set()
    for entry in new.entries():
        if (earlier := remaining.pop(entry.path, None)) is None:
            added.append(entry.path)
            continue
        in_both.add(earlier.path)
        if not _is_same(earlier, entry, same_source, both_kept):
            changed.append(entry.path)
    difference = Difference(
        old=old.title,
        new=new.title,
        added=sorted(added),
        removed=sorted(remaining),
        changed=sorted(changed),
        unchanged=len(in_both) - len(changed),
        labels_changed=bool(old.version and new.version) and old.labels != new.labels,
    )
    return difference, in_both


def _is_same(old: Entry, new: Entry, same_source: bool, both_kept: bool) -> bool:
    if both_kept and old.offset is None and new.offset is None:
        return old.blob == new.blob  # which is named by its SHA-256
    if old.size != new.size:
        return False
    if old.md5 and new.md5:
        return old.md5 == new.md5
    return same_source and (old.etag, old.blob) == (new.etag, new.blob)


async def _read_labels(
    session: Session, engine: Engine, side: _Side, names: set[str]
) -> _Table | None:
    """The rows of `names`, or None if no way of reading the list finds them all."""
    version, labels = side.version, side.labels
    assert version is not None and labels is not None
    base = list_base(session, side.manifest.info.source, version.record.source)

    def read(file: BinaryIO, query: Query) -> _Table:
        table = _Table({}, defaultdict(list))

        def take(entry: Entry, cells: dict[str, object]) -> None:
            if entry.path in names:
                table.headings.update(dict.fromkeys(cells))
                table.rows[entry.path].append(json.dumps({k: _text(v) for k, v in cells.items()}))

        file.seek(0)
        part = Part(labels.name, lambda: nullcontext(file))
        for _ in read_lists([part], base, query, labels=Labels(None, take)):
            pass
        return table

    with tempfile.TemporaryFile() as copy:
        path = registry.labels_path(version.name, labels)
        await copy_blob(engine, (await session.open_catalog(engine)).store, path, copy)
        for query in _queries(labels):
            with suppress(UsageError):
                table = await in_thread(read, copy, query)
                if len(table.rows) == len(names):
                    return table
    return None


def _queries(labels: LabelsFile) -> Iterator[Query]:
    """An older record lacks its --column, and its list may be in Windows-1252 without saying so."""
    for flags in (labels.flags, *({"column": str(n)} for n in range(1, _COLUMNS_TRIED + 1))):
        with suppress(UsageError, TypeError):
            yield (query := Query.of(**flags))
            yield replace(query, encoding=query.encoding or "windows-1252")


def _text(cell: object) -> str:
    if not isinstance(cell, list):
        return cell_text(cell)
    return ", ".join(f"[{_text(item)}]" if isinstance(item, list) else _text(item) for item in cell)


def _compare_labels(before: _Table, after: _Table) -> dict[str, dict[str, Any]]:
    """For each name whose labels differ, the old and new value of each column that does."""
    shared = [heading for heading in after.headings if heading in before.headings]

    def cells(rows: list[str]) -> list[list[str]]:
        return sorted([row.get(heading, "") for heading in shared] for row in map(json.loads, rows))

    def column(rows: list[list[str]], index: int) -> str | list[str]:
        return rows[0][index] if len(rows) == 1 else sorted(row[index] for row in rows)

    changes = {}
    for name in sorted(name for name, rows in after.rows.items() if rows != before.rows[name]):
        was, now = cells(before.rows[name]), cells(after.rows[name])
        if was != now:
            columns = {
                heading: {"old": column(was, i), "new": column(now, i)}
                for i, heading in enumerate(shared)
            }
            differing = {key: each for key, each in columns.items() if each["old"] != each["new"]}
            changes[name] = differing or columns  # rows may only have swapped cells
    return changes
