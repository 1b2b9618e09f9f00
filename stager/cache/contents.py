"""Whole files in the cache.

Each has a record: a body, and then a trailer that says which version of the blob it is. A small
file's body is its bytes, so that one read gives everything. For a large or hard-linked file the
body is a CRC-32 of each block, and the bytes lie in a second file.

All that is read is compared with a CRC-32. So nothing needs a lock or a flush, and a file that is
torn, half written or edited through a link is only a miss.
"""

import contextlib
import os
import struct
from array import array
from collections.abc import Iterator
from hashlib import blake2b
from typing import NamedTuple

from zlib_ng import zlib_ng

from stager.cache import copying
from stager.cache.copying import NEW_FILE, Opened
from stager.cache.keys import BLOCK_SIZE, DATA, SMALL_FILE, Key, hashed_name
from stager.cache.space import Space
from stager.errors import DiskError
from stager.files import Place
from stager.progress import log
from stager.selection.entry import name_bytes
from stager.storage.body import Bytes

_TRAILER = struct.Struct("<qI??24s48s")  # the fields of `Trailer`
TRAILER_SIZE = _TRAILER.size


class Trailer(NamedTuple):
    size: int
    crc32: int  # of the body
    is_inline: bool  # the body is the file's bytes
    is_checked: bool  # they were stored by a run that compares checksums
    md5: bytes
    etag: bytes


def cache_dir_at(place: Place | None) -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stager")
    return os.path.realpath(os.path.expanduser(place or default))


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
                f"Cannot keep a cache in {cache_dir}: {error.strerror}. Choose another --cache-dir."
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
                        copying.write_all(target, body, 0)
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
