"""What a download did: the running count, and the report that it ends with."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field, fields
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from stager.destination.folder import Folder
from stager.destination.journal import FileRecord
from stager.destination.state import OF_OTHER_NODE, read_only_records
from stager.errors import UsageError
from stager.formats import Result
from stager.lists import ListBase, Template, given_blocks, read_names
from stager.selection.entry import Entry, path_problem, weak_etag
from stager.sources.failures import Failure
from stager.sources.request import Requested
from stager.storage.base import Cause

_FOLD_EVERY = 500  # lines, which cost half as much to hash in a tight loop


@dataclass(frozen=True, kw_only=True)
class Report(Result):
    """`files` is `downloaded + skipped + failed + missing` once a download has run to its end."""

    source: str
    dest: str
    dataset: str | None = None  # "NAME:3", for a registered one
    digest: str | None = None  # the manifest's; without one, of what was staged, once all is
    shard: str | None = None
    files: int = 0
    downloaded: int = 0
    skipped: int = 0  # files that needed no transfer, among them those of the next two counts
    cached: int = 0  # taken from the cache
    adopted: int = 0  # that lay in the folder already, with the stored MD5
    failed: int = 0
    missing: int = 0  # names that do not exist, where `allow_missing` covers them all
    pruned: int = 0
    kept: int = 0  # files of the user's that were replaced, and are now `.stager-kept-*`
    leftovers: int = 0  # files of earlier selections that are still in the folder
    bytes: int = 0  # transferred by this run
    bytes_from_storage: int = 0
    bytes_from_nodes: int = 0  # with `replicate`
    seconds: float = 0
    requests: int = 0
    throttled: int = 0
    processes: int = 1
    failures_file: str | None = None
    rows: dict[str, Any] | None = None  # what became of a list's rows
    failures: list[Failure] = field(default_factory=list, repr=False)
    missing_names: list[Failure] = field(default_factory=list, repr=False)
    _base: ListBase = field(default_factory=ListBase, repr=False, compare=False)

    def paths(self, names: Iterable[object]) -> list[Path | None]:
        """Where each name, written as in `files=`, has landed; None for one that has not."""
        if isinstance(names, str):
            raise UsageError("Pass an iterable of names, such as [name], not one string.")
        given = [text for _, texts in given_blocks(list(names)) for text in texts]
        failed = {failure.path for failure in (*self.failures, *self.missing_names)}
        if self.leftovers:  # they may be of another version
            with closing(Folder(self.dest, create=False)) as folder:
                records = read_only_records(folder)
                failed.update(r.path for r in records if r.leftover not in (0, OF_OTHER_NODE))

        def look_for(texts: list[str]) -> dict[str, Path | None]:
            """Those that have landed or failed."""
            found: dict[str, Path | None] = {}
            batches = read_names(texts, self._base) if texts else ()
            for entry in chain.from_iterable(batches):
                text, path = texts[(entry.row or 0) - 1], Path(self.dest, entry.path)
                if entry.problem or entry.path in failed:
                    found[text] = None
                elif not path_problem(entry.path) and os.path.isfile(path):
                    found[text] = path
            return found

        found = look_for(given)
        # The others may be cells of a list, which is read without its spaces and through `name`.
        templates, cells = self._templates(), {text for text in given if text not in found}
        meant = {
            text: [t.fill([text.strip()] * len(t.fields)) for t in templates] for text in cells
        }
        built = look_for([name for names in meant.values() for name in names if name])
        found |= {text: built[own[0]] for text, own in meant.items() if all(map(built.get, own))}
        return list(map(found.get, given))

    def _templates(self) -> list[Template]:
        """Those that made the names from one column, or else the one that changes nothing."""
        with suppress(UsageError):  # a plain heading is no template
            used = list(map(Template.parse, (self.rows or {}).get("columns", ())))
            if len({each.column for template in used for each in template.fields}) == 1:
                return used
        return [Template.parse("{1}")]

    def staged(self, names: Iterable[object]) -> list[bool]:
        """Whether each name has landed, as in `labels[report.staged(labels["path"])]`."""
        return [path is not None for path in self.paths(names)]

    def as_dict(self) -> dict[str, Any]:
        """The object that `--json` prints. The failures are in `failures_file`."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.repr}


class Totals(NamedTuple):
    """What is staged of a request."""

    files: int = 0
    bytes: int = 0
    digest: str = "0"
    leftovers: int = 0

    def plus(self, other: "Totals") -> "Totals":
        return Totals(
            self.files + other.files,
            self.bytes + other.bytes,
            _digest(int(self.digest, 16) + int(other.digest, 16)),
            self.leftovers + other.leftovers,
        )


def _digest(total: int) -> str:
    return f"{total % (1 << 256):064x}"


class Tally:
    """The running count of a download, or of a worker's part in it."""

    def __init__(self, *, digesting: bool) -> None:
        self.downloaded = self.skipped = 0
        self.reused: Counter[str] = Counter()  # "cached" and "adopted"
        self.bytes = 0  # transferred
        self.bytes_from_nodes = 0  # of those
        self.staged_bytes = 0
        self.failures: list[Failure] = []
        self.is_digesting = digesting
        self._sum = 0
        self._lines: list[str] = []

    @property
    def staged(self) -> int:
        return self.downloaded + self.skipped

    @property
    def digest(self) -> str:
        """Of the staged files' names, sizes and ETags. A sum, so their order does not matter."""
        self.fold()
        return _digest(self._sum)

    def totals(self, leftovers: int) -> Totals:
        return Totals(self.staged, self.staged_bytes, self.digest, leftovers)

    def add(self, path: str, size: int, etag: str) -> None:
        self.staged_bytes += size
        if self.is_digesting:
            self._lines.append(f"{size} {weak_etag(etag)}\0{path}")
            if len(self._lines) >= _FOLD_EVERY:
                self.fold()

    def fold(self) -> None:
        """Hash the waiting lines into the digest."""
        hashes = [blake2b(line.encode(), digest_size=32).digest() for line in self._lines]
        self._sum += sum(map(int.from_bytes, hashes))
        self._lines.clear()

    def land(self, path: str, size: int, etag: str) -> None:
        self.downloaded += 1
        self.add(path, size, etag)

    def merge(self, other: "Tally") -> None:
        """Add what a worker has counted, and folded."""
        self.downloaded += other.downloaded
        self.skipped += other.skipped
        self.reused.update(other.reused)
        self.bytes += other.bytes
        self.staged_bytes += other.staged_bytes
        self._sum += other._sum

    def reuse(self, how: str, entry: Entry) -> None:
        self.skipped += 1
        self.reused[how] += 1
        self.add(entry.path, entry.size or 0, entry.etag or "")

    def skip(self, records: list[FileRecord]) -> None:
        self.skipped += len(records)
        self.staged_bytes += sum([record.size for record in records])
        if self.is_digesting:
            self._lines += [f"{r.size} {weak_etag(r.etag)}\0{r.path}" for r in records]
            self.fold()

    def fail(self, entry: Entry, cause: Cause, detail: str) -> None:
        self.failures.append(Failure(entry.path, entry.row, cause.value, detail))


def report_fields(
    request: Requested, tally: Tally, failures: list[Failure], *, are_missing: bool
) -> dict[str, Any]:
    """What a run and a dry run report alike. `are_missing` says that the failures are allowed."""
    failures, missing = ([], failures) if are_missing else (failures, [])
    return {
        "source": request.source.url,
        "dataset": request.source.dataset,
        "digest": request.source.digest,
        "shard": request.shard,
        "skipped": tally.skipped,
        "cached": tally.reused["cached"],
        "adopted": tally.reused["adopted"],
        "failed": len(failures),
        "missing": len(missing),
        "rows": request.account.as_dict() if request.account else None,
        "failures": failures,
        "missing_names": missing,
        "_base": request.base,
    }
