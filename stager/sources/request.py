"""What was asked for, apart from the engine: plain values, and the stream of entries."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

from stager.lists import Account, ListBase
from stager.selection.manifest_layout import ManifestInfo
from stager.sources.listing import Batches


class Address(NamedTuple):
    """How any process opens a source's store. It may hold a SAS."""

    url: str
    trusted: bool = True  # false for a URL that came out of a file
    folder: str = ""  # below `url`
    named_in: str | None = None  # the manifest or registry, whose credential may serve here too


@dataclass(frozen=True, kw_only=True)
class Source:
    """What SOURCE turned out to be."""

    url: str  # of the store, without secrets
    local_path: str | None
    file: str | None = None  # its name in the store, where SOURCE is one file
    address: Address = field(repr=False)
    dataset: str | None = None  # "NAME:3", for a registered one
    manifest: ManifestInfo | None = None  # with one, every file must arrive as it is pinned

    @property
    def local_place(self) -> str | None:
        """The folder, or the one file, on this machine."""
        return self.local_path and self.local_path + (self.file or "")

    @property
    def digest(self) -> str | None:
        return self.manifest.digest if self.manifest else None

    @property
    def is_labels(self) -> bool:
        return self.dataset is not None and self.dataset.endswith("/labels")


@dataclass(frozen=True, kw_only=True)
class Requested:
    """A source and a selection, as a run records and reports them."""

    source: Source
    shard: str | None
    fingerprint: str  # equal when the same files of the same source are asked for
    base: ListBase  # how a list's cells become names
    names_unconfirmed: bool  # they come from a list, and only storage knows whether they exist
    account: Account | None = None  # of the list's rows, which grows as they are read


class EntryStream:
    """Batches of entries, counted as they pass. A manifest's can be read again; others, once."""

    def __init__(self, read: Callable[[], Batches], estimate: Callable[[int], int | None]) -> None:
        """`estimate` guesses the total from the count so far."""
        self.count = 0
        self.complete = False
        self._read = read
        self._estimate = estimate

    async def batches(self) -> Batches:
        self.count, self.complete = 0, False
        async with aclosing(self._read()) as batches:
            async for batch in batches:
                if batch:
                    self.count += len(batch)
                    yield batch
        self.complete = True

    def expected(self) -> int | None:
        """Exact once `complete`, and until then an estimate where one can be made."""
        return self.count if self.complete else self._estimate(self.count)
