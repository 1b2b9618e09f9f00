"""Comparing large files with their checksums, in whatever order their blocks were read.

The hash follows a reader who goes from start to end. Otherwise it is finished from the cache, once
all blocks are there. Only then does the cache take them for the file's content.
"""

import asyncio
import mmap
from array import array
from collections import OrderedDict
from collections.abc import Coroutine

from zlib_ng import zlib_ng

from stager.reading.blocks import Blocks, Fetch, File, Purpose
from stager.reading.failures import Failures
from stager.storage.base import RequestError
from stager.storage.checksums import Check
from stager.threads import cancel_and_wait, in_thread

_REMEMBERED_FILES = 4096
_BLOCKS_AHEAD = 32  # of a hash that is catching up


def block_counts(files: int) -> memoryview:
    """A number for each file, which forked processes share."""
    return memoryview(mmap.mmap(-1, 4 * (files + 1))).cast("I")


class _Reading:
    def __init__(self, file: File, is_cached: bool, inherited: int) -> None:
        self.file = file
        self.inherited = inherited  # how many blocks were served by processes that were killed
        self.is_cached = is_cached  # whole, so that it was compared before
        self.served: set[int] = set()
        self.sums = array("I")  # of the blocks that have been hashed
        self.finishing: asyncio.Task[None] | None = None
        self.whole = Check(file.entry.md5, file.entry.crc32)

    @property
    def is_hashed(self) -> bool:
        return len(self.sums) == self.file.key.blocks

    def add(self, block: bytes) -> None:
        self.sums.append(zlib_ng.crc32(block))
        self.whole.update(block)


class Checks:
    def __init__(self, blocks: Blocks, failures: Failures, files: int) -> None:
        self.served = block_counts(files)  # of each file that has not yet been compared
        self.corrupt: dict[int, RequestError] = {}  # parts of these have been served
        self._blocks = blocks
        self._cache = blocks.cache
        self._failures = failures
        self._checks: OrderedDict[int, _Reading] = OrderedDict()
        self._tasks: set[asyncio.Task[None]] = set()
        blocks.on_end.append(self._stored)

    async def close(self) -> None:
        await cancel_and_wait(*self._tasks)

    def _has_checksum(self, file: File) -> bool:
        return self._blocks.checksum and bool(file.entry.md5 or file.entry.crc32 is not None)

    def _check_of(self, file: File) -> _Reading:
        if (check := self._checks.get(file.position)) is None:
            check = _Reading(file, self._cache.has(file.key), self.served[file.position])
            self._checks[file.position] = check
            if len(self._checks) > _REMEMBERED_FILES:
                self.served[self._checks.popitem(last=False)[0]] = 0
        self._checks.move_to_end(file.position)
        return check

    async def serving(self, file: File, number: int, block: bytes) -> None:
        """Call before a block goes to a reader. The last one waits for the file to be compared."""
        if not self._has_checksum(file):
            return
        check = self._check_of(file)
        if check.is_cached and not self._cache.has(file.key):  # it is being fetched again
            del self._checks[file.position]
            check = self._check_of(file)
        if check.is_cached:
            return
        check.served.add(number)
        served = check.inherited + len(check.served)
        if not check.is_hashed:
            self.served[file.position] = served
        if check.inherited and served >= file.key.blocks:
            return await self._catch_up(check)
        if not (check.finishing or check.is_hashed):
            self._follow(check, number, block)
            if check.is_hashed and self._passes(check):
                self._finish_soon(check)
                return
        if served == file.key.blocks and (check.finishing or not check.is_hashed):
            await self.finish(file)

    def _follow(self, check: _Reading, number: int, block: bytes) -> None:
        """The kernel's reads come a little mixed, so those just before may still be in memory."""
        while (needed := len(check.sums)) in check.served:
            piece = check.file.position, needed
            if (found := block if needed == number else self._blocks.memory.read(piece)) is None:
                return
            check.add(found)

    async def _catch_up(self, check: _Reading) -> None:
        """A killed process took its hash with it, and perhaps blocks that were not yet cached."""
        file, blocks = check.file, self._blocks
        while check.finishing or not check.is_hashed:
            if check.finishing:
                await asyncio.wait([check.finishing])
                continue
            number = len(check.sums)
            coming = range(number, file.key.blocks)[: 2 * _BLOCKS_AHEAD]
            if number % _BLOCKS_AHEAD == 0:
                blocks.request_blocks(file, coming, Purpose.AHEAD)
            block = blocks.held(file, number) or await blocks.wait(file, number)
            if number == len(check.sums) and not check.finishing:
                check.add(block)
                if check.is_hashed and self._passes(check):
                    self._finish_soon(check)
            await asyncio.sleep(0)

    async def finish(self, file: File) -> None:
        """Wait until the cache has the file whole, unless it lacks blocks or they are wrong."""
        await self._blocks.settled(file)
        check = self._check_of(file)
        self._finish_soon(check)
        if check.finishing:
            await asyncio.wait([check.finishing])

    def _stored(self, fetch: Fetch) -> None:
        if not (file := fetch.files[0]).is_small and fetch.blocks:
            if file.position in self.corrupt:
                self._drop(file)
            else:
                self._finish_soon(self._check_of(file))

    def _finish_soon(self, check: _Reading) -> None:
        if not check.finishing and self._cache.has_all_blocks(check.file.key):
            check.finishing = self._behind(self._finish(check))

    async def _finish(self, check: _Reading) -> None:
        file = check.file
        try:
            if not self._has_checksum(file):
                return await in_thread(self._cache.complete, file.key, None)
            await in_thread(self._hash_the_rest, check)
            if check.is_hashed and self._passes(check):
                await in_thread(self._cache.complete, file.key, check.sums)
            elif check.is_hashed:
                await in_thread(self._cache.discard_blocks, file.key)
        finally:
            check.finishing = None

    def _hash_the_rest(self, check: _Reading) -> None:
        key = check.file.key
        while not check.is_hashed and (block := self._cache.get_block(key, len(check.sums))):
            check.add(block)

    def _passes(self, check: _Reading) -> bool:
        position = check.file.position
        self.served[position] = 0
        try:
            check.whole.compare()
        except RequestError as error:
            self._checks.pop(position, None)
            if check.served or check.inherited:  # otherwise another try does no harm
                self.corrupt[position] = error
            self._failures.note(position, error)
            self._drop(check.file)
            return False
        return True

    def _drop(self, file: File) -> None:
        for number in range(file.key.blocks):
            self._blocks.memory.discard((file.position, number))
        self._behind(in_thread(self._cache.discard_blocks, file.key))

    def _behind(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
