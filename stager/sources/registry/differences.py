"""What changed between two versions or manifests."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from stager.formats import Result
from stager.selection.entry import Entry
from stager.selection.manifest_file import Manifest
from stager.selection.selection import Selection
from stager.sources.registry.catalog import Version
from stager.sources.registry.layout import LabelsFile
from stager.sources.registry.relabelling import KeptList, relabelled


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


def compare(old: Side, new: Side, lists: tuple[KeptList, KeptList] | None) -> Difference:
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
