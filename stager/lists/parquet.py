"""Lists in Parquet, of which only the values that are asked for are read."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import IO, Any
from urllib.parse import unquote

import pyarrow
import pyarrow.parquet

from stager.errors import UsageError
from stager.lists import limits
from stager.lists.content import JOINED
from stager.lists.names import shown
from stager.lists.rows import (
    KEYS,
    VALUES,
    Block,
    Column,
    Path,
    Table,
    dotted,
    first_text,
    is_blank,
    parse_path,
)

# Nothing tells the size of a cell before it is read, so only a few are read at a time.
_ROWS_AT_A_TIME = 64
# A page is unpacked whole, and may hold a thousand cells.
_MAX_CELL_BYTES = 64 << 10
_SMALL_CHUNK_BYTES = 64 << 20
_TEXT = ("string", "large_string", "string_view")


class ParquetTable(Table):
    def __init__(self, stream: IO[bytes], label: str) -> None:
        # Without these settings a whole row group's column is held in memory.
        self._file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        metadata, schema = self._file.metadata, self._file.schema_arrow
        limits.check_rows(metadata.num_rows)
        limits.check_columns(metadata.num_columns)
        if len(set(schema.names)) < len(schema.names):
            raise UsageError("two of its columns have the same name. Rename one.")
        # Both schemas have their leaves in the same order.
        leaves = [leaf for field in schema for leaf in _leaves(field.type, (field.name,))]
        self._stored = {
            path: self._file.schema.column(i).path for i, (path, _) in enumerate(leaves)
        }
        self._maps = any(KEYS in path for path in self._stored)
        self._heavy = self._survey_chunks(stream, list(self._stored))
        texts = [path for path, kind in leaves if str(kind) in _TEXT and path not in self._heavy]
        sample = next(self._runs(texts, limits.SAMPLE_ROWS + _ROWS_AT_A_TIME)) if texts else []
        self._partitions = {k: v for k, v in _partitions(label) if k not in schema.names}
        self.columns = [
            Column(dotted(path), path, [first_text(row, path) for row in sample])
            for path in (self._stored if metadata.num_rows else ())
        ]

    def _survey_chunks(self, stream: IO[bytes], leaves: list[Path]) -> set[Path]:
        """The columns whose cells are too large to read. Also refuses files that were joined."""
        metadata, heavy, stored = self._file.metadata, set(), 0
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for index, path in enumerate(leaves):
                chunk = group.column(index)
                stored += chunk.total_compressed_size
                most = max(_SMALL_CHUNK_BYTES, _MAX_CELL_BYTES * group.num_rows)
                if chunk.total_uncompressed_size > most:
                    heavy.add(path)
        # Only the last file's index is found. The bytes that it does not explain come first.
        unexplained = stream.seek(0, os.SEEK_END) - stored - metadata.serialized_size
        stream.seek(0)
        tail = b""
        while stream.tell() < unexplained and (block := stream.read(limits.BLOCK_CHARACTERS)):
            if b"\0PAR1PAR1\x15" in tail + block:
                raise UsageError(JOINED)
            tail = block[-9:]
        return heavy

    def find_nested(self, column: str, beside: Path) -> Path | None:
        if column in self._partitions:  # only by name, since any folder above may hold a `=`
            return (column,)
        shape: dict[object, Any] = {}
        for leaf in self._stored:
            inner = shape
            for step in leaf:
                inner = inner.setdefault(step, {})
        path = parse_path(column, shape)
        return path if path[0] in shape and self._needed([path]) else None

    def _needed(self, wanted: Sequence[Path]) -> list[Path]:
        """The leaves that the paths lead to. A map is read with its keys."""
        return [
            leaf
            for leaf in self._stored
            if any(
                all(a == b or {a, b} & {VALUES, KEYS} for a, b in zip(leaf, path, strict=False))
                and (len(path) <= len(leaf) or leaf[-1] == KEYS)
                for path in wanted
            )
        ]

    def blocks(self, wanted: Sequence[Path]) -> Iterator[Block]:
        needed = self._needed(wanted) or [next(iter(self._stored))]
        if heavy := self._heavy.intersection(needed):
            raise UsageError(
                f"the cells of {shown(dotted(heavy.pop()))} average over 64 KiB, too much "
                "for names or labels. Choose another column with --column."
            )
        # Only a row whose wanted cells are blank has its other cells looked at.
        light = [path for path in self._stored if path not in self._heavy]
        whole_rows, first = enumerate(chain.from_iterable(self._runs(light)), 1), 1
        for rows in self._runs(needed):
            numbers = range(first, first + len(rows))
            for number, row in zip(numbers, rows, strict=True):
                name = row.get(wanted[0][0])
                if not (isinstance(name, str) and name.strip()) and is_blank(row):
                    whole = next(cells for at, cells in whole_rows if at == number)
                    row[None] = True if self._heavy or not is_blank(whole) else None
                if row.get(None, True):  # else it is blank
                    row |= self._partitions
            yield numbers, rows
            first += len(rows)

    def _runs(self, leaves: list[Path], most: int = limits.BATCH_ROWS) -> Iterator[list[Any]]:
        keys = [leaf for leaf in self._stored if leaf[-1] == KEYS]
        leaves = [*leaves, *(k for k in keys if any(p[: len(k) - 1] == k[:-1] for p in leaves))]
        stored = list(dict.fromkeys(self._stored[leaf] for leaf in leaves))
        rows: list[Any] = []
        size = 0
        for batch in self._file.iter_batches(_ROWS_AT_A_TIME, columns=stored, use_threads=False):
            rows += map(_dicts, batch.to_pylist()) if self._maps else batch.to_pylist()
            size += batch.get_total_buffer_size()
            if len(rows) + _ROWS_AT_A_TIME > most or size > limits.BLOCK_CHARACTERS:
                yield rows
                rows, size = [], 0
        yield rows


def _partitions(label: str) -> Iterator[tuple[str, str | None]]:
    """Spark and pandas keep a partition's columns only in folders such as `split=train`."""
    for folder in label.split("/")[:-1]:
        key, equals, value = map(unquote, folder.partition("="))
        if key and equals:
            yield key, None if value == "__HIVE_DEFAULT_PARTITION__" else value


def _leaves(kind: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    kind = getattr(kind, "storage_type", kind)
    if pyarrow.types.is_map(kind):
        yield (*path, KEYS), kind.key_type
        yield from _leaves(kind.item_type, (*path, VALUES))
    elif pyarrow.types.is_struct(kind):
        for field in kind:
            yield from _leaves(field.type, (*path, field.name))
    elif hasattr(kind, "value_type"):  # a list of some kind, or a dictionary
        yield from _leaves(kind.value_type, path)
    else:
        yield path, kind


def _dicts(value: object) -> object:
    """pyarrow gives a map as a list of pairs."""
    if isinstance(value, dict):
        return {key: _dicts(item) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return {str(key): _dicts(item) for key, item in value}
    return list(map(_dicts, value)) if isinstance(value, list) else value
