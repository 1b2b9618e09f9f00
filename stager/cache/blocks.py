"""Large files block by block, for readers that do not begin by fetching everything.

Until a file is complete, its blocks lie in a sparse data file. Its record has a slot for each
block, with the block's CRC-32 and the run that fetched it. Nothing can check a single block, so it
counts only while that run lasts: one that was damaged on its way is not served for ever.
"""

import contextlib
import os
import struct
from array import array
from collections.abc import Sequence

from zlib_ng import zlib_ng

from stager.cache.contents import Cache
from stager.cache.copying import Opened, write_all
from stager.cache.keys import BLOCK_SIZE, DATA, Key, hashed_name
from stager.cache.space import disk_use

_SLOT = struct.Struct("<Iq")  # the CRC-32, and the run. An empty slot has run 0.
_WRITING = os.O_RDWR | os.O_CREAT


def _part_name(key: Key) -> str:
    """Each version has its own, so that the blocks of two are never mixed."""
    return hashed_name(repr(key))


class BlockCache(Cache):
    def missing(self, key: Key, numbers: range) -> list[int]:
        """Those of the blocks that are not there."""
        if self.has(key):
            return []
        sums = self._part_sums(key, numbers)
        return [number for number, crc in zip(numbers, sums, strict=True) if crc is None]

    def get_block(self, key: Key, number: int) -> bytes | None:
        with contextlib.suppress(OSError), Opened(key.name, self.space.fd) as record:
            if self._fitting_trailer(record, key):
                with self._open_data(key) as data:
                    block = os.pread(data, BLOCK_SIZE, number * BLOCK_SIZE)
                if array("I", [zlib_ng.crc32(block)]).tobytes() == os.pread(record, 4, 4 * number):
                    return block
                self.discard(key)
        (crc,) = self._part_sums(key, range(number, number + 1))
        if crc is not None:
            name = _part_name(key)
            with contextlib.suppress(OSError), Opened(name + DATA, self.space.fd) as data:
                if zlib_ng.crc32(block := os.pread(data, BLOCK_SIZE, number * BLOCK_SIZE)) == crc:
                    return block
            with contextlib.suppress(OSError), Opened(name, self.space.fd, os.O_WRONLY) as record:
                os.pwrite(record, bytes(_SLOT.size), number * _SLOT.size)
        return None

    def put_blocks(self, key: Key, first: int, blocks: Sequence[bytes]) -> bool:
        """Whether the cache holds them now."""
        if self.has(key):
            return True
        name, space = _part_name(key), self.space
        cost = sum(space.cost(len(block)) for block in blocks) + space.cost(1)
        with self._forgiving():
            if not space.reserve(f"{name} {first}", cost):
                return False
            try:
                cost -= self._write_blocks(name, first, blocks)
            finally:
                space.release(cost)
            return True
        return False

    def _write_blocks(self, name: str, first: int, blocks: Sequence[bytes]) -> int:
        """Returns by how much the disk's use has grown, at most."""
        space, grown = self.space, 0
        slots = self._slots(name, range(first, first + len(blocks)))
        with (
            Opened(name, space.fd, _WRITING) as record,
            Opened(name + DATA, space.fd, _WRITING) as data,
        ):
            before = disk_use(os.fstat(record))
            for number, (block, (_, run)) in enumerate(zip(blocks, slots, strict=True), first):
                if not space.is_running(run):
                    grown += 0 if run else space.cost(len(block))  # or it overwrites an ended run's
                    write_all(data, block, number * BLOCK_SIZE)
                    slot = _SLOT.pack(zlib_ng.crc32(block), space.run)
                    os.pwrite(record, slot, number * _SLOT.size)
                    space.touch(record)  # writing has changed its time
            return grown + disk_use(os.fstat(record)) - before

    def has_all_blocks(self, key: Key) -> bool:
        """Whether they are waiting for `complete`."""
        last = range(key.blocks - 1, key.blocks)  # a quick look, which mostly settles it
        return all(None not in self._part_sums(key, each) for each in (last, range(key.blocks)))

    def complete(self, key: Key, compared: "array[int] | None") -> None:
        """Make the blocks a whole file. `compared` has the CRCs of those that matched its hash."""
        name, sums = _part_name(key), self._part_sums(key, range(key.blocks))
        if None in sums:
            return
        held = array("I", (crc or 0 for crc in sums))
        with self._forgiving():
            if compared in (None, held) and not self.has(key):
                self._publish(key, name, held.tobytes())
            self.space.remove(name)

    def discard_blocks(self, key: Key) -> None:
        with self._forgiving():
            self.space.remove(_part_name(key))

    def _part_sums(self, key: Key, numbers: range) -> list[int | None]:
        """The CRC of each of these blocks, or None for one that is absent or no longer counts."""
        slots = self._slots(_part_name(key), numbers)
        running = set(filter(self.space.is_running, {run for _, run in slots}))
        return [crc if run in running else None for crc, run in slots]

    def _slots(self, name: str, numbers: range) -> list[tuple[int, int]]:
        length, held = len(numbers) * _SLOT.size, b""
        with contextlib.suppress(OSError), Opened(name, self.space.fd) as record:
            held = os.pread(record, length, numbers.start * _SLOT.size)
            self.space.touch_once(name, record)
        return list(_SLOT.iter_unpack(held.ljust(length, b"\0")))
