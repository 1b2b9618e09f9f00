"""The files in the cache, whole or in part.

A whole file has a record: a body, and then a trailer that says which version of the blob it is. A
small file's body is its bytes, so that one read gives everything. For a large or hard-linked file
the body is a CRC-32 of each block, and the bytes lie in a second file.

Until a large file is complete, its blocks lie in a sparse data file. Its record has a slot for each
block, with the block's CRC-32 and the run that fetched it. Nothing can check a single block, so it
counts only while that run lasts: one that was damaged on its way is not served for ever.

All that is read is compared with a CRC-32. So nothing needs a lock or a flush, and a file that is
torn, half written or edited through a link is only a miss.
"""

import contextlib
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import NamedTuple

from zlib_ng import zlib_ng

from stager.cache import copying
from stager.cache.copying import NEW_FILE, Opened, write_all
from stager.cache.keys import BLOCK_SIZE, DATA, SMALL_FILE, Key, hashed_name
from stager.cache.space import Space, disk_use
from stager.errors import DiskError
from stager.files import Place, local_path
from stager.progress import log
from stager.selection.entry import name_bytes
from stager.storage.body import Bytes

_TRAILER = struct.Struct("<qI??24s48s")  # the fields of `Trailer`
TRAILER_SIZE = _TRAILER.size
_SLOT = struct.Struct("<Iq")  # the CRC-32, and the run. An empty slot has run 0.
_WRITING = os.O_RDWR | os.O_CREAT


class Trailer(NamedTuple):
    size: int
    crc32: int  # of the body
    is_inline: bool  # the body is the file's bytes
    is_checked: bool  # they were stored by a run that compares checksums
    md5: bytes
    etag: bytes


def cache_dir_at(place: Place | None) -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stager")
    return os.path.realpath(local_path(place or default, "--cache-dir must be a local folder."))


def own_folder(cache_dir: str) -> str:
    """Closed to other users, who may have no right to the blobs."""
    return os.path.join(cache_dir, f"files-2-{os.geteuid()}")


class Cache:
    """Every method blocks, and may be called on any thread. A failing disk costs only speed."""

    def __init__(self, cache_dir: str, size: int | None = None, run: int | None = None) -> None:
        """`size` is the limit while this is open. With 0, the disk is never touched.

        Processes that work together pass the first one's `space.run` as `run`.
        """
        self.folder = own_folder(cache_dir)
        self._has_warned = False
        try:
            self.space = Space(self.folder, size, run)
        except OSError as error:
            raise DiskError(
                f"Cannot keep a cache in {cache_dir}: {error.strerror}. Choose another with "
                "--cache-dir or `cache_dir`, or keep none with a size of 0."
            ) from None

    def close(self) -> None:
        self.space.close()

    def has(self, key: Key) -> bool:
        """Whether the file seems to be there. If so, it is kept for this run."""
        fd = self.space.fd
        try:
            with Opened(key.name, fd) as record:
                if (trailer := self._fitting_trailer(record, key)) is None:
                    return False
        except OSError:
            return False
        return trailer.is_inline or os.access(key.name + DATA, os.F_OK, dir_fd=fd)

    def get(self, key: Key) -> bytes | None:
        """A small file's bytes. A hit costs three system calls, and a miss one."""
        try:
            with Opened(key.name, self.space.fd) as record:
                held = os.read(record, key.size + TRAILER_SIZE + 4)  # even a tiny file's CRC fits
                data = body = held[:-TRAILER_SIZE]
                if (trailer := _trailer_of(key, held[-TRAILER_SIZE:], len(body))) is None:
                    return None
                self.space.touch_once(key.name, record)
            if trailer.is_inline:
                is_sound = zlib_ng.crc32(body) == trailer.crc32
            else:
                with self._open_data(key) as source:
                    data = os.read(source, key.size)
                starts = range(0, key.size, BLOCK_SIZE)
                sums = array("I", (zlib_ng.crc32(data[at : at + BLOCK_SIZE]) for at in starts))
                is_sound = sums.tobytes() == body
        except OSError:
            return None
        if is_sound:
            return data
        self.discard(key)
        return None

    def put(self, key: Key, data: Bytes, *, wait: bool = True) -> bool:
        """Keep a small file, and say whether that worked. It costs four system calls.

        Without `wait`, it gives up where it would wait for a lock or remove other files.
        """
        try:
            if not self.space.reserve(key.name, self.space.cost(key.size + TRAILER_SIZE), wait):
                return False
            self._write_record(key, data, is_inline=True)
        except OSError as error:
            if wait:
                self._warn(error)
            return False
        return True

    def discard(self, key: Key) -> None:
        with self._forgiving():
            self.space.remove(key.name)

    def copy_in(self, key: Key, source: int, *, hard_link: bool = False) -> None:
        """Keep an open, checked file of any size. A hard link makes that file read-only."""
        space = self.space
        with self._forgiving():
            if hard_link:
                with self._new_data() as name:
                    if copying.link(source, name + DATA, space.fd):
                        return self._publish(key, name, copying.block_sums(source, key.size))
            if not space.reserve(key.name, space.cost(key.size + TRAILER_SIZE)):
                return None
            if key.size <= SMALL_FILE:
                data = os.pread(source, key.size, 0)
                return self._write_record(key, data, is_inline=True, clone_of=source)
            with self._new_data() as name, Opened(name + DATA, space.fd, NEW_FILE) as target:
                self._publish(key, name, copying.copy(source, target, key.size))

    def copy_out(self, key: Key, name: str, dir_fd: int, *, hard_link: bool = False) -> bool:
        """Make the new file `name`, if the cache has it. Raises if that cannot be written."""
        with contextlib.ExitStack() as held:
            try:
                record = held.enter_context(Opened(key.name, self.space.fd))
                if (trailer := self._fitting_trailer(record, key)) is None:
                    return False
                body = os.pread(record, key.size if trailer.is_inline else 4 * key.blocks, 0)
                source = record if trailer.is_inline else held.enter_context(self._open_data(key))
            except OSError:
                return False
            if hard_link and not trailer.is_inline and copying.link(source, name, dir_fd):
                is_sound = copying.block_sums(source, key.size) == body
            else:
                target = held.enter_context(Opened(name, dir_fd, NEW_FILE, 0o666))
                if not trailer.is_inline:
                    is_sound = copying.copy(source, target, key.size) == body
                elif is_sound := zlib_ng.crc32(body) == trailer.crc32:
                    if copying.clone(source, target):
                        os.ftruncate(target, key.size)
                    else:
                        write_all(target, body, 0)
                    if hard_link:  # a record cannot be linked to, so the copy takes its place
                        self.copy_in(key, target, hard_link=True)
        if not is_sound:
            os.unlink(name, dir_fd=dir_fd)
            self.discard(key)
        return is_sound

    def move_out(self, key: Key, name: str, dir_fd: int) -> bool:
        """Like `copy_out`, for a folder on the cache's disk. It needs no room for a second copy."""
        is_movable = False
        with contextlib.suppress(OSError):
            is_movable = os.stat(key.name + DATA, dir_fd=self.space.fd).st_nlink == 1
        if is_moved := self.copy_out(key, name, dir_fd, hard_link=is_movable):
            self.space.remove(key.name, linked_too=True)
        return is_moved

    # Large files, block by block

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

    def put_blocks(self, key: Key, first: int, blocks: Sequence[Bytes]) -> bool:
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

    def _write_blocks(self, name: str, first: int, blocks: Sequence[Bytes]) -> int:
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

    # Records

    def _fitting_trailer(self, record: int, key: Key) -> Trailer | None:
        body_size = max(0, os.lseek(record, 0, os.SEEK_END) - TRAILER_SIZE)
        if trailer := _trailer_of(key, os.pread(record, TRAILER_SIZE, body_size), body_size):
            self.space.touch_once(key.name, record)
        return trailer

    @contextlib.contextmanager
    def _open_data(self, key: Key) -> Iterator[int]:
        with Opened(key.name + DATA, self.space.fd) as fd:
            status = os.fstat(fd)
            # Whoever was given a linked file by `chown` could forge bytes with the same CRC.
            if status.st_size != key.size or status.st_uid != os.geteuid():
                self.discard(key)
                raise FileNotFoundError(key.name + DATA)
            yield fd

    def _write_record(
        self, key: Key, body: Bytes, *, is_inline: bool, clone_of: int | None = None
    ) -> None:
        facts = is_inline, key.checksum, name_bytes(key.md5), _short_etag(key.etag)
        trailer = _TRAILER.pack(key.size, zlib_ng.crc32(body), *facts)
        try:
            opened = Opened(key.name, self.space.fd, NEW_FILE)
        except FileExistsError:  # another version, or a damaged copy
            self.space.remove(key.name)
            opened = Opened(key.name, self.space.fd, NEW_FILE)
        with opened as record:
            if clone_of is not None and copying.clone(clone_of, record):
                os.pwrite(record, trailer, len(body))
            elif os.writev(record, (body, trailer)) < len(body) + TRAILER_SIZE:
                raise OSError(0, "The disk is full")
            self.space.touch(record)

    @contextlib.contextmanager
    def _new_data(self) -> Iterator[str]:
        """A name under which to write a data file. Its empty record keeps it from eviction."""
        name = hashed_name(os.urandom(16).hex())
        with Opened(name, self.space.fd, NEW_FILE) as record:
            self.space.touch(record)
        try:
            yield name
        finally:
            self.space.remove(name)

    def _publish(self, key: Key, name: str, sums: bytes) -> None:
        """Make the data file of the record `name` the whole file of `key`."""
        fd = self.space.fd
        self._write_record(key, sums, is_inline=False)
        os.rename(name + DATA, key.name + DATA, src_dir_fd=fd, dst_dir_fd=fd)

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._warn(error)

    def _warn(self, error: OSError) -> None:
        is_race = isinstance(error, FileExistsError | FileNotFoundError)  # with another process
        if not (self._has_warned or is_race or self.space.is_closed):
            self._has_warned = True
            log.warning("Cannot write to the cache in %s: %s.", self.folder, error.strerror)


def _part_name(key: Key) -> str:
    """Each version has its own, so that the blocks of two are never mixed."""
    return hashed_name(repr(key))


def _short_etag(etag: str) -> bytes:
    """Azure's always fit the trailer. Those of other filesystems may be of any length."""
    text = name_bytes(etag)
    return text if len(text) <= 48 else blake2b(text, digest_size=24).hexdigest().encode()


def _trailer_of(key: Key, packed: bytes, body_size: int) -> Trailer | None:
    """None unless the record is whole, and of the key's version.

    The ETag decides. Without one, the MD5 is what a manifest has pinned for this blob.
    """
    if len(packed) != TRAILER_SIZE or not (key.etag or key.md5):
        return None
    size, crc32, is_inline, is_checked, md5, etag = fields = _TRAILER.unpack(packed)
    if size != key.size or body_size != (size if is_inline else 4 * key.blocks):
        return None
    if key.etag and etag.rstrip(b"\0") != _short_etag(key.etag):
        return None
    if key.md5 and md5.rstrip(b"\0") != name_bytes(key.md5)[:24]:  # it may be malformed
        return None
    if key.checksum and not (is_checked and (not is_inline or key.crc32 in (None, crc32))):
        return None
    return tuple.__new__(Trailer, fields)
