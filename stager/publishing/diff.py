"""What changed between two versions or manifests."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Set
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, product
from typing import Any, BinaryIO, NamedTuple

from stager.engine.engine import Engine
from stager.errors import UsageError
from stager.files import Place
from stager.formats import Result
from stager.lists import Labels, ListBase, Part, Query, cell_text, read_lists
from stager.options import place_text
from stager.progress import log
from stager.selection.entry import Entry
from stager.selection.manifest_file import Manifest
from stager.selection.selection import Selection
from stager.sources import registry
from stager.sources.catalog import Version
from stager.sources.registry import LabelsFile, Reference
from stager.sources.remote_files import copy_blob
from stager.sources.session import MANIFEST_SUFFIX, Session
from stager.storage.urls import redact
from stager.threads import in_thread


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


class Side(NamedTuple):
    title: str
    manifest: Manifest
    version: Version | None  # None for a manifest by itself

    @property
    def labels(self) -> LabelsFile | None:
        return self.version.record.labels if self.version else None


def compare(old: Side, new: Side, lists: "tuple[KeptList, KeptList] | None") -> Difference:
    """`lists` are the two labels files, if both sides have one and they differ."""
    remaining = {entry.path: entry for entry in _entries(old.manifest)}
    same_source = old.manifest.info.source == new.manifest.info.source
    both_kept = False
    if old.version and new.version:
        same_source = old.version.record.source == new.version.record.source
        both_kept = old.version.record.keeps_bytes and new.version.record.keeps_bytes
    in_both = set(remaining) if lists else set()
    added, changed, unchanged = [], [], 0
    for entry in _entries(new.manifest):
        earlier = remaining.pop(entry.path, None)
        if earlier is None:
            added.append(entry.path)
        elif _is_same(earlier, entry, same_source, both_kept):
            unchanged += 1
        else:
            changed.append(entry.path)
    changes = relabelled(*lists, in_both - remaining.keys()) if lists else {}
    return Difference(
        old=old.title,
        new=new.title,
        added=sorted(added),
        removed=sorted(remaining),
        changed=sorted(changed),
        unchanged=unchanged,
        labels_changed=bool(old.version and new.version) and old.labels != new.labels,
        relabelled=list(changes),
        label_changes=changes,
    )


def _entries(manifest: Manifest) -> Iterator[Entry]:
    return chain.from_iterable(manifest.select(Selection()))


def _is_same(old: Entry, new: Entry, same_source: bool, both_kept: bool) -> bool:
    if both_kept and old.offset is None and new.offset is None:
        return old.blob == new.blob  # which is named by its SHA-256
    if old.size != new.size:
        return False
    if old.md5 and new.md5:
        return old.md5 == new.md5
    return same_source and (old.etag, old.blob) == (new.etag, new.blob)


_COLUMNS_TRIED = 12


class KeptList(NamedTuple):
    record: LabelsFile
    file: BinaryIO
    base: ListBase


class _Table(NamedTuple):
    headings: list[str]
    rows: dict[str, list[str]]  # by name; as JSON, which takes far less memory than a dict


def relabelled(old: KeptList, new: KeptList, names: Set[str]) -> dict[str, dict[str, Any]]:
    """For each of `names` whose labels differ, the old and new value of each column that does."""
    before, after = _read(old, names), _read(new, names)
    if before is None or after is None:
        log.warning("The labels cannot be compared: no column of one list names the files.")
        return {}
    shared = [heading for heading in after.headings if heading in before.headings]
    changes = {}
    for name in sorted(names):
        if before.rows[name] == after.rows[name]:
            continue
        was, now = _cells(before.rows[name], shared), _cells(after.rows[name], shared)
        if was != now:
            # Rows can also swap cells among themselves, and then every column is shown.
            columns = [i for i in range(len(shared)) if _column(was, i) != _column(now, i)]
            changes[name] = {
                shared[i]: {"old": _column(was, i), "new": _column(now, i)}
                for i in columns or range(len(shared))
            }
    return changes


def _cells(rows: list[str], headings: list[str]) -> list[list[str]]:
    return sorted([row.get(heading, "") for heading in headings] for row in map(json.loads, rows))


def _column(rows: list[list[str]], index: int) -> str | list[str]:
    return rows[0][index] if len(rows) == 1 else sorted(row[index] for row in rows)


def _read(kept: KeptList, names: Set[str]) -> _Table | None:
    # An older stager read text that was not UTF-8 as Windows-1252, and recorded no encoding.
    for query, encoding in product(_queries(kept.record), ("", "windows-1252")):
        with suppress(UsageError):
            table = _read_with(kept, replace(query, encoding=query.encoding or encoding), names)
            if len(table.rows) == len(names):
                return table
    return None


def _queries(record: LabelsFile) -> Iterator[Query]:
    with suppress(UsageError, TypeError):
        yield Query.of(**record.flags)
    # An older stager did not record its `--column`.
    yield from (Query.of(str(number)) for number in range(1, _COLUMNS_TRIED + 1))


def _read_with(kept: KeptList, query: Query, names: Set[str]) -> _Table:
    headings: dict[str, None] = {}
    rows: dict[str, list[str]] = defaultdict(list)

    def take(entry: Entry, cells: dict[str, object]) -> None:
        if entry.path in names:
            headings.update(dict.fromkeys(cells))
            rows[entry.path].append(json.dumps({key: _text(cell) for key, cell in cells.items()}))

    kept.file.seek(0)
    part = Part(kept.record.name, lambda: nullcontext(kept.file))
    for _ in read_lists([part], kept.base, query, labels=Labels(None, take)):
        pass
    return _Table(list(headings), rows)


def _text(cell: object) -> str:
    return ", ".join(map(cell_text, cell)) if isinstance(cell, list) else cell_text(cell)


async def compare_datasets(session: Session, old: Place, new: Place) -> Difference:
    engine = Engine(session.gate)
    before = await _open_side(session, engine, place_text(old, "OLD"))
    after = await _open_side(session, engine, place_text(new, "NEW"))
    lists = None
    if before.labels and after.labels and before.labels != after.labels:
        lists = await _open_list(session, engine, before), await _open_list(session, engine, after)
    return await in_thread(compare, before, after, lists)


async def _open_side(session: Session, engine: Engine, text: str) -> Side:
    # A dataset's name has no slash.
    if ("/" in text or text.endswith(MANIFEST_SUFFIX)) and not text.endswith("/labels"):
        if manifest := await session.open_manifest(text, engine):
            return Side(redact(text), manifest, None)
        await session.open_file(text, engine)  # which says what is wrong with the path
    reference = Reference.parse(text)
    catalog = await session.open_catalog(engine)
    version = await catalog.find(reference)
    return Side(str(version), await session.open_manifest_of(catalog, version), version)


async def _open_list(session: Session, engine: Engine, side: Side) -> KeptList:
    assert side.version is not None and side.labels is not None
    catalog, copy = await session.open_catalog(engine), tempfile.TemporaryFile()  # noqa: SIM115
    name = registry.objects_folder(side.version.name) + registry.object_name(side.labels.sha256)
    await copy_blob(engine, catalog.store, name, session.enter_context(copy))
    base = session.list_base(side.manifest.info.source, side.version.record.source)
    return KeptList(side.labels, copy, base)
