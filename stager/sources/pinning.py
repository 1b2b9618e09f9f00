"""Pinning a subset: finding the size and version of every selected file."""

import os
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, BinaryIO

from stager.files import AbandonWrite, OutFile
from stager.formats import Result
from stager.progress import Progress, summary_log
from stager.selection.entry import Entry
from stager.selection.manifest_format import ManifestInfo, ManifestWriter
from stager.selection.scratch import ScratchTable, from_cell, to_cell
from stager.sources.failures import TEMPORARY, Failure, are_allowed, in_list_order, unusable
from stager.sources.first_failures import MISSES_TO_STOP, FirstFailures
from stager.sources.listing import PAGE, Batches, NameLookup, Wanted
from stager.sources.subset import Subset
from stager.storage.base import RequestError
from stager.storage.body import Properties
from stager.threads import in_thread, iterate_in_thread
from stager.units import Allowance


@dataclass(frozen=True, kw_only=True)
class ManifestReport(Result):
    """What was pinned. `files` and `bytes` are the manifest's, so they leave out the failures."""

    source: str
    dataset: str | None  # "NAME:3", where the source was a registered one
    path: str | None  # None if nothing was written
    digest: str | None
    files: int
    bytes: int
    slices: int
    slice_size: int
    failed: int
    missing: int = 0  # names that do not exist, where `allow_missing` covers them all
    seconds: float
    requests: int
    throttled: int
    failures: list[Failure] = field(repr=False)
    missing_names: list[Failure] = field(default_factory=list, repr=False)
    rows: dict[str, Any] | None = None  # what became of a list's rows
    is_of_failures: bool = field(default=False, repr=False)  # the list is a failures file

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().as_dict().items() if key != "is_of_failures"}


class Pinning:
    """Use one of `save`, `write`, `batches` and `outcomes`, once. `failures` is then whole."""

    def __init__(
        self, subset: Subset, allowance: Allowance | None = None, *, partial: bool = False
    ) -> None:
        """With `partial`, the source is expected to hold only some of a list's names, or none."""
        self.subset = subset
        self._allowance = allowance
        self.pinned = 0
        self.failures: list[Failure] = []
        self.entries = subset.entries()
        self._first_failures = FirstFailures(
            subset.engine,
            subset.store,
            subset.account if subset.names_unconfirmed and not partial else None,
            self.failures,
            lambda: self.pinned,
            allowance,
        )
        self._unsaved: list[tuple[int, bytes]] = []  # rows that are yet to go in `_by_place`

    def progress(self) -> Progress:
        return Progress(
            files=self.pinned + len(self.failures),
            total_files=self.entries.expected(),
            failed=len(self.failures),
            state="throttled" if self.subset.engine.is_throttled else "running",
        )

    async def save(
        self,
        target: OutFile,
        slice_size: int | None,
        *,
        inside_tars: bool = False,
        tar_folders: bool = False,
    ) -> ManifestReport:
        """Write a manifest file. An earlier one stays if all names fail, or one may pass later."""
        started, engine = monotonic(), self.subset.engine
        self.subset.leave_out(target.path)
        pinned = self.batches()
        if inside_tars or tar_folders:
            from stager.sources.tars import TarIndexer

            indexer = TarIndexer(engine, self.subset.store, self.failures, folders=tar_folders)
            pinned = indexer.expand(pinned)
        with target.writing() as file:
            info = await self.write(file, slice_size, pinned)
            may_pass = any(failure.cause in TEMPORARY for failure in self.failures)
            is_worse = not info.files or (may_pass and os.path.isfile(target.path))
            abandoned = bool(self.failures) and is_worse
            if abandoned:
                raise AbandonWrite
        failures, missing = self.failed_and_missing()
        if failures:
            names = len(failures) + info.files
            summary_log.warning("%d of %d names could not be pinned", len(failures), names)
        return ManifestReport(
            source=info.source,
            dataset=self.subset.source.dataset,
            path=None if abandoned else target.path,
            digest=None if abandoned else info.digest,
            files=info.files,
            bytes=info.bytes,
            slices=info.slices,
            slice_size=info.slice_size,
            failed=len(failures),
            missing=len(missing),
            seconds=round(monotonic() - started, 3),
            requests=engine.requests,
            throttled=engine.throttled,
            failures=failures,
            missing_names=missing,
            rows=self.subset.account.as_dict() if self.subset.account else None,
            is_of_failures=bool(self.subset.account and self.subset.account.is_of_failures),
        )

    def failed_and_missing(self) -> tuple[list[Failure], list[Failure]]:
        """The failures count as merely missing if the allowance covers them all."""
        if are_allowed(self.failures, self.entries.count, self._allowance):
            return [], self.failures
        return self.failures, []

    async def write(
        self, out: BinaryIO, slice_size: int | None = None, pinned: Batches | None = None
    ) -> ManifestInfo:
        """Write the files that can be pinned as a manifest. The stream is left open."""
        writer = ManifestWriter(out, self.subset.store.url, slice_size)
        async with aclosing(pinned or self.batches()) as batches:
            async for batch in batches:
                writer.add(batch)
        return writer.finish()

    async def batches(self) -> Batches:
        """The files that can be pinned, in the order of the selection."""
        async with aclosing(self.outcomes()) as outcomes:
            async for batch in outcomes:
                if pinned := [entry for entry in batch if entry.problem is None]:
                    yield pinned

    async def outcomes(self) -> Batches:
        """Every selected name in order: pinned, or else with a `problem`."""
        bare = self.subset.names_unconfirmed
        async with aclosing(self._look_up() if bare else self._selected()) as batches:
            async for batch in batches:
                yield batch
        self.failures[:] = in_list_order(self.failures)

    async def _selected(self) -> Batches:
        async with aclosing(self.entries.batches()) as batches:
            async for batch in batches:
                self.failures += [unusable(entry) for entry in batch if entry.problem]
                self.pinned += sum(not entry.problem and entry.size is not None for entry in batch)
                yield batch

    async def _look_up(self) -> Batches:
        """Names are sorted so that neighbours share a listing, then put back in their order."""
        lookup = NameLookup(self.subset.engine, self.subset.store, self._found, self._failed)
        with closing(ScratchTable(2)) as self._by_place:
            with closing(ScratchTable(3)) as by_name:
                await self._gather(by_name, lookup)
                await lookup.run(by_name.by_key())
            await self._first_failures.check_at_end()
            self._by_place.add(self._unsaved)
            async for rows in iterate_in_thread(self._by_place.by_key()):
                yield [from_cell(cell) for _, cell in rows]

    async def _gather(self, by_name: ScratchTable, lookup: NameLookup) -> None:
        start = 0
        async with aclosing(self._selected()) as batches:
            async for batch in batches:
                wanted: list[Wanted] = []
                for place, entry in enumerate(batch, start):
                    if entry.problem or entry.size is not None:  # a pattern may have listed it
                        self._keep(place, entry)
                    else:
                        wanted.append((entry.path, place, entry.row))
                start += len(batch)
                # A list that does not fit SOURCE is found out before the rest of it is read.
                for count in (1, MISSES_TO_STOP):
                    if wanted and not self.pinned:
                        await lookup.ask_each(wanted[:count])
                        del wanted[:count]
                await in_thread(by_name.add, wanted)

    async def _failed(self, wanted: Wanted, error: RequestError) -> None:
        name, place, row = wanted
        self.failures.append(Failure(name, row, error.cause.value, error.detail))
        self._keep(place, Entry(name, row=row, problem=error.cause.value))
        await self._first_failures.check(error.cause)

    def _found(self, wanted: Wanted, blob: Properties) -> None:
        name, place, row = wanted
        self.pinned += 1
        if blob.archived:
            self.subset.lister.note_archived([name])
        self._keep(place, Entry(name, blob.size, blob.etag, blob.md5, blob.version_id, None, row))

    def _keep(self, place: int, entry: Entry) -> None:
        self._unsaved.append((place, to_cell(entry)))
        if len(self._unsaved) == PAGE:
            self._by_place.add(self._unsaved)
            self._unsaved.clear()
