"""Pinning a dataset: finding the size and version of every selected file."""

from contextlib import aclosing, closing
from typing import BinaryIO

from stager.engine.scheduler import Scheduler
from stager.manifests.entry import Entry
from stager.manifests.manifest_file import ManifestInfo, ManifestWriter
from stager.manifests.scratch_table import ScratchTable
from stager.progress import Progress
from stager.sources.dataset import Dataset, NamedDataset
from stager.sources.dense_names import DenseNames, Wanted
from stager.sources.failures import Failure, in_list_order, unusable
from stager.sources.first_failures import MISSES_TO_STOP, FirstFailures
from stager.sources.listing import PAGE, Batches
from stager.store.base import Properties, RequestError
from stager.threads import in_thread, iterate_in_thread


class Pinning:
    """Use one of `write`, `batches` and `outcomes`, once. `failures` is whole when it has ended."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.pinned = 0
        self.failures: list[Failure] = []
        self._first_failures = FirstFailures(dataset, self.failures, lambda: self.pinned)
        self._settled: list[tuple[object, ...]] = []  # each entry, after its place in the selection

    def progress(self) -> Progress:
        return Progress(
            files=self.pinned + len(self.failures),
            total_files=self.dataset.expected_files(),
            failed=len(self.failures),
            state="throttled" if self.dataset.engine.is_throttled else "running",
        )

    async def write(self, out: BinaryIO, slice_size: int | None = None) -> ManifestInfo:
        """Write the files that can be pinned as a manifest. The stream is left open."""
        writer = ManifestWriter(out, self.dataset.store.url, slice_size)
        async with aclosing(self.batches()) as batches:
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
        bare = isinstance(self.dataset, NamedDataset)
        async with aclosing(self._look_up() if bare else self._selected()) as batches:
            async for batch in batches:
                yield batch
        self.failures[:] = in_list_order(self.failures)

    async def _selected(self) -> Batches:
        async with aclosing(self.dataset.batches()) as batches:
            async for batch in batches:
                self.failures += [unusable(entry) for entry in batch if entry.problem]
                self.pinned += sum(not entry.problem and entry.size is not None for entry in batch)
                yield batch

    async def _look_up(self) -> Batches:
        """Names are sorted so that neighbours share a listing, then put back in their order."""
        with closing(ScratchTable(1 + len(Entry._fields))) as self._by_place:
            with closing(ScratchTable(3)) as by_name:
                await self._gather(by_name)
                dense = DenseNames(self.dataset, self._found)
                async with aclosing(dense.sift(by_name.by_key())) as sparse:
                    await Scheduler(self.dataset.engine, self._ask).run(sparse)
            await self._first_failures.check_at_end()
            self._by_place.add(self._settled)
            async for rows in iterate_in_thread(self._by_place.by_key()):
                yield [Entry._make(row[1:]) for row in rows]

    async def _gather(self, by_name: ScratchTable) -> None:
        start = 0
        async with aclosing(self._selected()) as batches:
            async for batch in batches:
                wanted: list[Wanted] = []
                for place, entry in enumerate(batch, start):
                    if entry.problem:  # it may not even be valid Unicode
                        path, problem = _storable(entry.path), _storable(entry.problem)
                        self._settle(place, Entry(path, row=entry.row, problem=problem))
                    elif entry.size is not None:  # a pattern has listed it
                        self._settle(place, entry)
                    else:
                        wanted.append((entry.path, place, entry.row))
                start += len(batch)
                # A list that does not fit SOURCE is found out before the rest of it is read.
                for count in (1, MISSES_TO_STOP):
                    if wanted and not self.pinned:
                        await Scheduler(self.dataset.engine, self._ask).run(
                            iterate_in_thread(iter([wanted[:count]]))
                        )
                        del wanted[:count]
                await in_thread(by_name.add, wanted)

    async def _ask(self, wanted: Wanted) -> None:
        name, place, row = wanted
        try:
            properties = await self.dataset.engine.call(self.dataset.store.properties, name)
        except RequestError as error:
            self.failures.append(Failure(name, row, error.cause.value, error.detail))
            self._settle(place, Entry(name, row=row, problem=error.cause.value))
            await self._first_failures.check(error.cause)
        else:
            self._found(wanted, properties)

    def _found(self, wanted: Wanted, blob: Entry | Properties) -> None:
        name, place, row = wanted
        self.pinned += 1
        self._settle(place, Entry(name, blob.size, blob.etag, blob.md5, blob.version_id, None, row))

    def _settle(self, place: int, entry: Entry) -> None:
        self._settled.append((place, *entry))
        if len(self._settled) == PAGE:
            self._by_place.add(self._settled)
            self._settled.clear()


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
