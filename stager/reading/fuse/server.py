"""A process that takes requests from the kernel, and answers those that need no waiting.

OPEN gets ENOSYS. The kernel then opens and closes files by itself and keeps their pages, so a
small file costs one LOOKUP and one READ, and a server has nothing to remember.
"""

import errno
import mmap
import os
from time import monotonic

from stager.cache.contents import Cache
from stager.cache.keys import BLOCK_SIZE, SMALL_FILE, Key, key_of
from stager.destination.mount_status import CHECK_ATTRIBUTE, MOUNT_ATTRIBUTE
from stager.progress import log
from stager.reading.fuse import protocol
from stager.reading.fuse.protocol import ARGUMENTS, HEADER, LOOKUP, RANGE, READ, reply
from stager.reading.fuse.shared import LOGGED_READS, RECORD, Shared, claim_pages
from stager.storage.body import Bytes

_MOST_BEGUN = 32  # small files or blocks


class Unmounted(Exception):
    """The filesystem is gone, and its last file is closed."""


class Server:
    def __init__(self, shared: Shared, number: int, cache: Cache, url: str, checksum: bool) -> None:
        """The supervisor makes it, so that the request in hand outlives the process."""
        self._shared = shared
        self._device = shared.device
        self._inodes = shared.inodes
        self._counters = shared.servers[number]
        self._cache = cache
        self._url = url
        self._checksum = checksum
        self._request = mmap.mmap(-1, protocol.REQUEST_ROOM)
        # The cache checks a small file or a block as a whole, and it may be read in several parts.
        self._begun: dict[tuple[Key, int], bytes] = {}

    def run(self) -> None:
        """It begins with its predecessor's last request. The kernel ignores a second answer."""
        device, request, counters = self._device, self._request, self._counters
        lookup, buffers = self._inodes.lookup, [request]
        claim_pages(request)
        while True:
            started = monotonic()
            length, opcode, unique, inode = HEADER.unpack_from(request)
            try:
                if opcode == LOOKUP:
                    reply(device, unique, lookup(inode, request[ARGUMENTS : length - 1]))
                elif opcode == READ:
                    self._read(unique, inode)
                elif length:
                    self._answer_other(length, opcode, unique, inode)
            except Exception:
                log.exception("A request failed unexpectedly.")
                reply(device, unique, error=errno.EIO)
            counters.busy_seconds += monotonic() - started
            try:
                os.readv(device, buffers)
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    raise Unmounted from None
                raise

    def _read(self, unique: int, inode: int) -> None:
        shared, position = self._shared, self._inodes.position(inode)
        if shared.corrupt[position]:
            return reply(self._device, unique, error=errno.EIO)
        offset, size = RANGE.unpack_from(self._request)
        if not offset:
            count = shared.state.reads
            shared.read_log[count % LOGGED_READS], shared.state.reads = position, count + 1
        if (pieces := self._cached(position, offset, size)) is None:
            self._pass_to(shared.assign(position))
        else:
            self._counters.hits += 1
            reply(self._device, unique, *pieces)

    def _cached(self, position: int, offset: int, length: int) -> list[Bytes] | None:
        """None unless the cache holds the file whole, and so has compared it with its checksum."""
        entry, cache, begun = self._shared.index[position], self._cache, self._begun
        if not (size := entry.size):
            return None
        key, end = key_of(self._url, entry, self._checksum), min(size, offset + length)
        if end - offset == size <= SMALL_FILE:
            return None if (whole := cache.get(key)) is None else [whole]
        if size > SMALL_FILE and not cache.has(key):
            return None
        pieces, unit = list[Bytes](), size if size <= SMALL_FILE else BLOCK_SIZE
        for start in range(offset - offset % unit, end, unit):
            if (data := begun.pop((key, start), None)) is None:
                data = cache.get(key) if unit == size else cache.get_block(key, start // unit)
            if data is None:
                return None
            if end < start + len(data):
                begun[key, start] = data
                if len(begun) > _MOST_BEGUN:
                    del begun[next(iter(begun))]
            pieces.append(memoryview(data)[max(0, offset - start) : end - start])
        return pieces

    def _answer_other(self, length: int, opcode: int, unique: int, inode: int) -> None:
        device, request, state = self._device, self._request, self._shared.state
        match opcode:
            case protocol.IOCTL:  # Python asks of each file that it opens whether it is a terminal
                reply(device, unique, error=errno.ENOTTY)
            case protocol.OPENDIR:  # with ENOSYS, `ls` would not show that a mount has died
                reply(device, unique, protocol.KEEP_LISTING)
            case protocol.RELEASEDIR:
                reply(device, unique)
            case protocol.READDIRPLUS:
                reply(device, unique, self._inodes.listing(inode, *RANGE.unpack_from(request)))
            case protocol.GETATTR:
                if attributes := self._inodes.attributes(inode):
                    reply(device, unique, attributes)
                else:
                    self._pass_to(0)
            case protocol.GETXATTR:
                name = request[protocol.XATTR_NAME : length - 1]
                if inode == protocol.ROOT and name in (MOUNT_ATTRIBUTE, CHECK_ATTRIBUTE):
                    self._pass_to(0)
                elif name.startswith(b"user."):
                    reply(device, unique, error=errno.ENODATA)
                else:  # `ls -l` then stops asking about every file
                    reply(device, unique, error=errno.EOPNOTSUPP)
            case protocol.STATFS:
                reply(device, unique, self._inodes.usage(state.total_bytes))
            case protocol.INTERRUPT:
                for number in range(state.fetchers):
                    self._pass_to(number)
            case protocol.FORGET | protocol.BATCH_FORGET:
                pass
            case _:
                reply(device, unique, error=errno.ENOSYS)

    def _pass_to(self, fetcher: int) -> None:
        os.write(self._shared.queues[fetcher].input, self._request[:RECORD])
