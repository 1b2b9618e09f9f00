"""The running count of what became of each entry."""

from collections.abc import Callable
from hashlib import blake2b

from stager.manifests.entry import Entry
from stager.sources.failures import Failure
from stager.staging.journal import Record
from stager.store.base import Cause

OnStaged = Callable[[str, int, str], None]  # path, size and ETag of a file that is in its place
_FOLD_EVERY = 500  # lines, which cost half as much to hash in a tight loop


class Tally:
    def __init__(self, *, digesting: bool, on_staged: OnStaged | None = None) -> None:
        self.downloaded = self.skipped = 0
        self.bytes = 0  # transferred
        self.staged_bytes = 0
        self.failures: list[Failure] = []
        self._digesting = digesting
        self._on_staged = on_staged
        self._sum = 0
        self._lines: list[str] = []

    @property
    def staged(self) -> int:
        return self.downloaded + self.skipped

    @property
    def digest(self) -> str:
        """Of the staged files' names, sizes and ETags. A sum, so their order does not matter."""
        self._fold()
        return f"{self._sum % (1 << 256):064x}"

    def add(self, path: str, size: int, etag: str) -> None:
        self.staged_bytes += size
        if self._on_staged is not None:
            self._on_staged(path, size, etag)
        if self._digesting:
            self._lines.append(f"{size} {etag}\0{path}")
            if len(self._lines) >= _FOLD_EVERY:
                self._fold()

    def _fold(self) -> None:
        hashes = [blake2b(line.encode(), digest_size=32).digest() for line in self._lines]
        self._sum += sum(map(int.from_bytes, hashes))
        self._lines.clear()

    def skip(self, records: list[Record]) -> None:
        self.skipped += len(records)
        for record in records:
            self.add(record.path, record.size, record.etag)

    def fail(self, entry: Entry, cause: Cause, detail: str) -> None:
        self.failures.append(Failure(entry.path, entry.row, cause.value, detail))
