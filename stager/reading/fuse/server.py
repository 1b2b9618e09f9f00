"""A process that takes requests from the kernel, and answers those that need no waiting.

OPEN gets ENOSYS. The kernel then opens and closes files by itself and keeps their pages, so a
small file costs one LOOKUP and one READ, and a server has nothing to remember.
"""

import errno
import mmap
import os
from time import monotonic

from stager.formats import MOUNT_ATTRIBUTE
from stager.progress import log
from stager.reading.cached import CachedFiles
from stager.reading.fuse import protocol
from stager.reading.fuse.protocol import ARGUMENTS, HEADER, LOOKUP, RANGE, READ, reply
from stager.reading.fuse.shared import OPENED, RECORD, Shared, claim_pages
from stager.reading.fuse.supervisor import Unmounted

_FETCHING_SECONDS = 10.0  # after a fetch, for which the fetchers are told of hits too


class Server:
    def __init__(self, shared: Shared, number: int, cached: CachedFiles) -> None:
        """The supervisor makes it, so that the request in hand outlives the process."""
        self._shared = shared
        self._device = shared.device
        self._inodes = shared.inodes
        self._counters = shared.servers[number]
        self._cached = cached
        self._request = mmap.mmap(-1, protocol.REQUEST_ROOM)

    def run(self) -> None:
        """Until the filesystem is unmounted and its last file is closed.

        It begins with its predecessor's last request. The kernel ignores a second answer.
        """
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
        owner = None
        if (data := self._cached.read(position, offset, size)) is None:
            self._pass_to(owner := shared.assign(position))
        else:
            self._counters.hits += 1
            reply(self._device, unique, data)
        # To fetch ahead, each fetcher must see the whole order of reading, except in a warm epoch.
        if not offset and monotonic() - shared.state.fetched_at < _FETCHING_SECONDS:
            notice = HEADER.pack(RECORD, OPENED, 0, inode).ljust(RECORD, b"\0")
            for number in range(shared.state.fetchers):
                if number != owner and not shared.fetchers[number].is_full:
                    os.write(shared.queues[number].input, notice)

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
                if (inode, name) == (protocol.ROOT, MOUNT_ATTRIBUTE):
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
