"""Comparing large files with their checksums, in whatever order their blocks were read.

The hash follows a reader who goes from start to end. Otherwise it is finished from the cache, once
all blocks are there. Only then does the cache take them for the file's content.
"""

import asyncio
import mmap
from array import array
from collections import OrderedDict

from zlib_ng import zlib_ng

from stager.reading.blocks import Blocks, Failures, File
from stager.storage.base import RequestError
from stager.storage.body import Bytes
from stager.storage.checksums import Check
from stager.threads import cancel_and_wait, in_thread

_REMEMBERED_FILES = 4096


def shared_numbers(count: int) -> memoryview:
    """Zeros, which forked processes share."""
    return memoryview(mmap.mmap(-1, 4 * (count + 1))).cast("I")


class _Hashing:
    def __init__(self, file: File, inherited: int) -> None:
        self.file = file
        self.inherited = inherited  # how many blocks were served by processes that were killed
        self.served: set[int] = set()
        self.sums = array("I")  # of the blocks that have been hashed
        self.whole = Check(file.entry.md5, file.entry.crc32)
        self.finishing: asyncio.Task[None] | None = None

    @property
    def is_hashed(self) -> bool:
        return len(self.sums) == self.file.key.blocks

    @property
    def is_served(self) -> bool:
        return self.inherited + len(self.served) >= self.file.key.blocks

    def add(self, block: Bytes) -> None:
        self.sums.append(zlib_ng.crc32(block))
        self.whole.update(block)


def _has_checksum(file: File) -> bool:
    return file.key.checksum and bool(file.entry.md5 or file.entry.crc32 is not None)


class Checks:
    def __init__(self, blocks: Blocks, failures: Failures, files: int) -> None:
        self.served = shared_numbers(files)  # blocks of each file that has not yet been compared
        self._blocks = blocks
        self._cache = blocks.cache
        self._failures = failures
        self._files: OrderedDict[int, _Hashing] = OrderedDict()
        self._tasks: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await cancel_and_wait(*self._tasks)

    def _hashing(self, file: File) -> _Hashing:
        files, position = self._files, file.position
        if position not in files:
            files[position] = _Hashing(file, self.served[position])
        files.move_to_end(position)
        if len(files) > _REMEMBERED_FILES:
            self.served[files.popitem(last=False)[0]] = 0
        return files[position]

    async def serving(self, file: File, number: int, block: Bytes) -> None:
        """Call before a block goes to a reader. The last one waits for the file to be compared."""
        if not _has_checksum(file) or self._cache.has(file.key):
            return
        hashing = self._hashing(file)
        hashing.served.add(number)
        if not hashing.is_hashed:
            self.served[file.position] = hashing.inherited + len(hashing.served)
        # The kernel's reads come a little mixed, so those just before may still be in memory.
        while not hashing.finishing and (at := len(hashing.sums)) in hashing.served:
            if not (
                found := block if at == number else self._blocks.in_memory((file.position, at))
            ):
                break
            hashing.add(found)
            if hashing.is_hashed:
                self._compare(hashing)
                return self.stored(file)
        if hashing.is_served and (hashing.finishing or not hashing.is_hashed):
            await self.finish(file)

    def stored(self, file: File) -> None:
        """More of it is in the cache. If that is all, it is compared in the background."""
        hashing = self._hashing(file)
        must_refetch = hashing.inherited and hashing.is_served and not hashing.is_hashed
        is_due = must_refetch or file.position in self._failures.corrupt
        if not hashing.finishing and (is_due or self._cache.has_all_blocks(file.key)):
            hashing.finishing = task = asyncio.create_task(self._finish(hashing))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def finish(self, file: File) -> None:
        """Wait until the cache has the file whole, unless it lacks blocks or they are wrong."""
        await self._blocks.settled(file)
        self.stored(file)
        if task := self._hashing(file).finishing:
            await asyncio.shield(task)

    async def _finish(self, hashing: _Hashing) -> None:
        file, cache = hashing.file, self._cache
        try:
            if not _has_checksum(file):
                return await in_thread(cache.complete, file.key, None)
            if file.position not in self._failures.corrupt:
                await self._hash_the_rest(hashing)
                if not hashing.is_hashed:
                    return
                if self._compare(hashing):
                    return await in_thread(cache.complete, file.key, hashing.sums)
            self._blocks.forget(file)
            await in_thread(cache.discard_blocks, file.key)
        finally:
            hashing.finishing = None
            if hashing.is_hashed:  # if it leaves the cache, it is fetched and compared anew
                self._files.pop(file.position, None)

    async def _hash_the_rest(self, hashing: _Hashing) -> None:
        file, blocks, sums = hashing.file, self._blocks, hashing.sums

        def from_cache() -> None:
            while not hashing.is_hashed and (block := self._cache.get_block(file.key, len(sums))):
                hashing.add(block)

        await in_thread(from_cache)
        # A killed process took its hash with it, and perhaps blocks that were not yet cached.
        while hashing.inherited and not hashing.is_hashed:
            number = len(sums)
            blocks.request(file, range(number, number // 8 * 8 + 64))
            hashing.add(blocks.held(file, number) or await blocks.wait(file, number))
            await in_thread(from_cache)

    def _compare(self, hashing: _Hashing) -> bool:
        position = hashing.file.position
        self.served[position] = 0
        try:
            hashing.whole.compare()
        except RequestError as error:
            if hashing.served or hashing.inherited:  # otherwise another try does no harm
                self._failures.corrupt[position] = error
            self._failures.note(position, error)
            return False
        return True
