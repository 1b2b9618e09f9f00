"""`--fill`: an ordinary download into the cache, which the mount reads from as files land."""

import asyncio
import contextlib

from stager.engine.engine import Engine
from stager.errors import DiskError, UnavailableError
from stager.fuse.copies import Copy
from stager.fuse.mount_table import COPY
from stager.progress import log
from stager.read.blocks import changed
from stager.read.cache import BlockCache
from stager.read.index import Index
from stager.read.reader import Reader
from stager.sources.dataset import Dataset, Origin
from stager.sources.listing import PAGE, Batches
from stager.staging.folder import Folder
from stager.staging.report import Report
from stager.staging.run import Staging, StagingOptions
from stager.store.base import Cause, Properties, RequestError
from stager.threads import in_thread
from stager.units import format_size, plural

_RETRY_SECONDS = 5.0


class _Indexed(Dataset):
    """The files of a mount, one folder down, where stager's state does not lie among them."""

    def __init__(self, dataset: Dataset, index: Index, request: str) -> None:
        origin = Origin(Engine(dataset.engine.gate), dataset.store, dataset.base)
        super().__init__(origin, dataset.selection)
        self.manifest, self.version = dataset.manifest, dataset.version
        self._index = index
        self._request = request

    def expected_files(self) -> int:
        return len(self._index)

    async def fingerprint(self) -> str:
        return self._request

    async def _select(self, spread: bool) -> Batches:
        positions = range(len(self._index))
        for start in positions[::PAGE]:
            entries = map(self._index.__getitem__, positions[start : start + PAGE])
            yield [e._replace(path=f"{COPY}/{e.path}", blob=e.blob or e.path) for e in entries]
            await asyncio.sleep(0)


class Fill:
    def __init__(
        self, dataset: Dataset, reader: Reader, copy: Copy, request: str, checksum: bool
    ) -> None:
        self._dataset = _Indexed(dataset, reader.index, request)
        self._reader = reader
        self._copy = copy
        # One process, since more would take cores from the training that runs meanwhile.
        self._options = StagingOptions(prune=True, checksum=checksum, processes=1)
        self._usable = 0

    async def make_room(self, cache: BlockCache) -> bool:
        """Fit the copy within the cache's size, at the cost of blocks. Sizes must be resolved."""
        index = self._reader.index
        size = await in_thread(sum, filter(None, map(index.size, range(len(index)))))
        limit = cache.size
        others = await in_thread(self._copy.trim_others, limit - size if size <= limit else 0)
        fits = size + others <= limit
        await in_thread(cache.resize, max(0, limit - others - size * fits))
        if not fits:
            log.warning(
                "Not filling: that takes %s beside the %s that other mounts use, and --cache-size "
                "is %s. Files are fetched as they are read.",
                *map(format_size, (size, others, limit)),
            )
        return fits

    async def run(self) -> bool:
        """Whether the copy now holds every file, each in the version that the mount shows."""
        try:
            report = await self._stage()
        except DiskError:
            await in_thread(self._copy.trim_others, 0)
            report = await self._stage()
        index, failures = self._reader.index, self._reader.failures
        for path, _, cause, detail in report.failures:
            if (position := index.find(path.partition("/")[2])) is not None:
                failures.note(position, RequestError(Cause(cause), detail))
        if lacking := len(index) - self._usable:
            log.warning("The fill lacks %s. Mount again to retry.", plural(lacking, "file"))
        return not lacking

    async def _stage(self) -> Report:
        with contextlib.closing(Folder(self._copy.dest)) as folder:
            while not folder.try_lock():
                await asyncio.sleep(0.2)
            while True:
                self._usable = 0
                staging = Staging(self._dataset, folder, self._options, on_staged=self._landed)
                try:
                    return await staging.run()
                except UnavailableError as error:
                    log.warning("The fill waits for storage. %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    def _landed(self, path: str, size: int, etag: str) -> None:
        reader, index = self._reader, self._reader.index
        position = index.find(path.partition("/")[2])
        assert position is not None
        index.learn(position, Properties(size, etag))
        entry = index[position]
        if entry.size == size and entry.etag in (None, etag):
            self._usable += 1
            reader.use_copy(position, self._copy.files)
            reader.failures.note(position, None)
        else:
            reader.failures.note(position, changed())
