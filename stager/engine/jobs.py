"""Jobs: which ranges of which blobs to ask for. A job is one request."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, repeat
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from stager.engine.pacer import Pacer
from stager.selection.entry import Entry
from stager.units import KIB, MIB

RANGE_SIZE = 8 * MIB
SMALLEST_RANGE = 256 * KIB

_LONGEST_GAP = MIB  # takes about as long to arrive as the answer to another request
_MEMBER_OVERHEAD = KIB  # a tar's header and padding, which come with every wanted file
# The bytes that a run may read across for each that is wanted, and where requests are limited.
_WASTE, _WASTE_UNDER_LIMIT = 1.5, 15
_FULL_RUN = 200  # files; until it has so many, a run may be several ranges long
_MOST_RANGES = 4


class Job(NamedTuple):
    """One file, neighbours in a pack, or with a `length` a range of one file.

    Without a length, a file that is too large for one request gives only its first range.
    """

    entries: list[Entry]
    start: int = 0
    length: int | None = None
    unless: tuple[str, int] | None = None  # the ETag and size of a copy that is at hand already


def range_size(pacer: Pacer) -> int:
    """Smaller under a limit on bandwidth, so that no range is a long burst above it."""
    rate = pacer.bytes.rate
    return RANGE_SIZE if rate == math.inf else int(min(RANGE_SIZE, max(SMALLEST_RANGE, rate / 32)))


def joins_runs(entry: Entry) -> bool:
    """Whether it is fetched with its neighbours. A large member is read in ranges, like a blob."""
    return entry.offset is not None and (entry.size or 0) <= RANGE_SIZE


def join_neighbours(
    entries: Iterable[Entry], pacer: Pacer, *, most: int = _MOST_RANGES * RANGE_SIZE
) -> Iterator[list[Entry]]:
    """Group packed entries into runs of at most `most` bytes, each to be fetched by one request.

    A run reads across a gap if the gap is short and a good part of the run is still wanted. Each
    run is planned only when it is asked for, so that it follows what the pacer knows by then.
    """
    in_order = sorted(entries, key=attrgetter("blob", "offset"))
    for _, same_pack in groupby(in_order, attrgetter("blob", "etag", "version_id")):
        run: list[Entry] = []
        start = end = wanted = 0
        waste, usual = _WASTE, RANGE_SIZE
        for entry in same_pack:
            offset, size = entry.offset or 0, entry.size or 0
            wanted += size + _MEMBER_OVERHEAD
            length = offset + size - start
            longest = min(most, usual if len(run) >= _FULL_RUN else _MOST_RANGES * usual)
            if run and not (
                0 <= offset - end <= _LONGEST_GAP and length <= min(longest, wanted * (1 + waste))
            ):
                yield run
                run = []
            if not run:
                start, wanted, usual = offset, size + _MEMBER_OVERHEAD, range_size(pacer)
                waste = _WASTE_UNDER_LIMIT if _is_short_of_requests(pacer) else _WASTE
            run.append(entry)
            end = offset + size
        yield run


def estimate_runs(files: int, size: int) -> int:
    """About how many requests fetch so many neighbours, of `size` bytes in all."""
    length = size + files * _MEMBER_OVERHEAD
    full = min(max(RANGE_SIZE, _FULL_RUN * length / max(1, files)), _MOST_RANGES * RANGE_SIZE)
    return math.ceil(length / full)


def _is_short_of_requests(pacer: Pacer) -> bool:
    return pacer.requests.rate < math.inf and pacer.bytes.rate == math.inf


def ranges(
    spans: Iterable[tuple[int, int]], pacer: Pacer, *, most: int = RANGE_SIZE, unit: int = 1
) -> Iterator[tuple[int, int]]:
    """Cut (start, end) spans into one range for each request, in multiples of `unit` bytes."""
    for start, span_end in spans:
        while start < span_end:
            length = max(1, min(most, range_size(pacer)) // unit) * unit
            end = min(span_end, start + length)
            yield start, end
            start = end


def gaps(size: int, done: dict[int, int]) -> list[tuple[int, int]]:
    """The (start, end) spans of `size` bytes that the ranges in `done` leave out."""
    spans, position = [], 0
    for start, end in sorted(done.items()):
        if start > position:
            spans.append((position, start))
        position = max(position, end)
    return [*spans, (position, size)] if position < size else spans


def pack_jobs(jobs: list[Job]) -> list[list[Any]]:
    """By columns, which take a tenth of the time to pickle."""
    groups, *columns = _columns(jobs, len(Job._fields))
    entries = list(chain.from_iterable(groups))
    return [list(map(len, groups)), *columns, *_columns(entries, len(Entry._fields))]


def unpack_jobs(packed: list[list[Any]]) -> list[Job]:
    counts, starts, lengths, unless, *columns = packed
    entries = map(tuple.__new__, repeat(Entry), zip(*columns, strict=True))
    groups = (list(islice(entries, count)) for count in counts)
    return list(map(Job, groups, starts, lengths, unless))


def _columns(rows: Sequence[tuple[Any, ...]], width: int) -> list[list[Any]]:
    return [list(map(itemgetter(column), rows)) for column in range(width)]
