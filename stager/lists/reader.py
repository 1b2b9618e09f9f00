"""Reads lists one after another, or the names that a program holds, as batches of entries."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from itertools import compress, islice
from typing import IO, NamedTuple

from stager.errors import UsageError
from stager.lists import limits
from stager.lists.columns import Column
from stager.lists.formats import Found, read_file
from stager.lists.listings import FOLDERS
from stager.lists.names import ListBase, shown, without_secrets
from stager.lists.naming import Labels, Namer, Reading
from stager.lists.query import Query
from stager.lists.rows import Account, Block, Table, Wanted
from stager.manifests.entry import Entry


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
    reading = _reading(base, query, account, labels, several=len(parts) > 1)
    name = ""
    try:
        for part in parts:
            label = without_secrets(part.label) if "://" in part.label else part.label
            name = "the list on standard input" if label == "-" else f"the list {label}"
            with part.open() as stream:
                yield from filter(None, read_file(stream, label, query, reading))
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


def read_list(
    stream: IO[bytes], label: str, base: ListBase, column: str | Query | None = None
) -> Found:
    """`read_lists` for one open file."""
    query = column if isinstance(column, Query) else Query.of(column)
    return read_lists([Part(label, lambda: nullcontext(stream))], base, query)


def read_given(names: Iterable[object], base: ListBase, query: Query, account: Account) -> Found:
    """`read_lists` for names that a program holds. To a query they are column 1."""
    reading = _reading(base, query, account, None, several=False)
    with closing(reading.folders):
        yield from filter(None, Namer(_GivenNames(names), query, reading, "files").batches())
        _check_end(reading, "files holds no names. Leave it out to take all of SOURCE.")
        yield from reading.folders.without_files()


def read_names(names: Iterable[object], base: ListBase) -> Iterator[list[Entry]]:
    """Only the entries of `read_given`."""
    found = read_given(names, base, Query(), Account())
    return (batch for batch in found if isinstance(batch, list))


def _reading(
    base: ListBase, query: Query, account: Account | None, labels: Labels | None, *, several: bool
) -> Reading:
    base = replace(base, strip_prefix=query.strip_prefix or base.strip_prefix)
    return Reading(base, Account() if account is None else account, labels, several)


def _check_end(reading: Reading, empty: str) -> None:
    account = reading.account
    if missing := sorted(reading.missing - reading.found):
        raise UsageError(f"no row has the column {shown(missing[0])}. Check its spelling.")
    if account.given or account.failed:
        return
    reasons = +account.filtered
    if list(reasons) == [FOLDERS]:
        raise UsageError("it names only folders. Choose folders with --include 'FOLDER/**'.")
    if reasons:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
        raise UsageError(f"every row is filtered out ({counts}).{reading.hint}")
    raise UsageError(empty)


class _GivenNames(Table):
    def __init__(self, names: Iterable[object]) -> None:
        self._items = _iterate(names)
        self.columns = [Column("", (0,), [])]

    def blocks(self, wanted: Wanted) -> Iterator[Block]:
        first = 1
        while batch := list(islice(self._items, limits.BATCH_ROWS)):
            texts = [
                item.rstrip("\r\n") if type(item) is str else _as_name(item, row)
                for row, item in enumerate(batch, first)
            ]
            filled = list(map(str.strip, texts))
            rows = list(compress(range(first, first + len(batch)), filled))
            first += len(batch)
            if first - 1 > limits.MAX_ROWS:
                raise UsageError(f"files has more than {limits.MAX_ROWS:,} items. Split it.")
            yield Block(rows, {0: list(compress(texts, filled))}, len(batch) - len(rows))


def _iterate(names: Iterable[object]) -> Iterator[object]:
    if isinstance(names, set | frozenset):
        # A set's order differs between processes, and with it each node's idea of the shards.
        return iter(sorted(names, key=str))
    if hasattr(type(names), "columns"):  # iterating a data frame gives its headings
        raise UsageError('files is a whole table. Pass its column of names, such as table["path"].')
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise UsageError(f"files is one {type(names).__name__}. Pass an iterable of names.")
    return iter(names)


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
