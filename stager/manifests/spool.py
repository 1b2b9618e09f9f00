"""Entries held back until the input ends, on disk once they outgrow memory."""

from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from stager.errors import DiskError
from stager.manifests.entry import Entry

_MEMORY_BYTES = 8 << 20
_BLOCK_ENTRIES = 2000


def scratch_error(cause: Exception) -> DiskError:
    """The error for a temporary file that cannot be written."""
    return DiskError(
        f"cannot use a temporary file for this many names ({cause}); "
        "free some space, or set TMPDIR to a folder that has some"
    )


class Spool:
    """Entries in the order they came, each with a number. Add them all, then replay."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._blocks = 0
        self._keys: list[int] = []
        self._entries: list[Entry] = []

    def add(self, key: int, entry: Entry) -> None:
        self._keys.append(key)
        self._entries.append(entry)
        if len(self._entries) == _BLOCK_ENTRIES:
            self._write_block()

    def replay(self) -> Iterator[Iterator[tuple[int, Entry]]]:
        """Yield blocks of (key, entry). The entries of a block are built only as it is read."""
        stored = (
            zip(keys, map(Entry, *columns), strict=True) for keys, columns in self._read_blocks()
        )
        return chain(stored, [zip(self._keys, self._entries, strict=True)])

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _write_block(self) -> None:
        import pickle
        import tempfile

        if self._file is None:
            self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        try:
            # Columns pickle several times faster than named tuples.
            pickle.dump((self._keys, list(zip(*self._entries, strict=True))), self._file)
            self._file.flush()
        except OSError as error:
            raise scratch_error(error) from error
        self._blocks += 1
        self._keys, self._entries = [], []

    def _read_blocks(self) -> Iterator[tuple[list[int], list[tuple[Any, ...]]]]:
        import pickle

        if self._file is not None:
            self._file.seek(0)
            for _ in range(self._blocks):
                yield pickle.load(self._file)
