"""Reading a file as it was at one moment, and deciding whether it may replace its blob.

A file that is open for writing, or that grows meanwhile, is unfinished. It may be half of a
checkpoint, so it replaces its blob only if it starts with all of that blob's bytes. The same goes
for a checkpoint whose bytes show that it is cut short.
"""

import asyncio
import hashlib
import os
import re
import time
from collections.abc import Iterator

from stager.publishing.known_hashes import Hashes, KnownHashes
from stager.publishing.local_files import LocalFile
from stager.publishing.truncation import begins_stream_at, ends_early, holds_weights, is_cut_short
from stager.storage.base import Cause, RequestError
from stager.storage.body import Properties
from stager.storage.checksums import Check, matches
from stager.storage.content import BLOCK_SIZE, block_span, encode_md5, md5_of, md5_of_chunks
from stager.storage.open_files import (
    FileState,
    Stamp,
    changing,
    is_log,
    is_seen_open,
    opened,
    read_exactly,
)
from stager.threads import in_thread
from stager.units import KIB

_CHUNK = 512 * KIB
# Where the kernel cannot tell whether a file is open, it must stay unchanged for this long.
_QUIET_SECONDS = 5
_QUIET_SECONDS_IF_SHRUNK = 600
_WRITTEN_AT_ONCE = re.compile(  # any other file may be written in batches, and be whole after each
    r"(?i)((model|optimizer)\.bin|\.(pt|pth|pth\.tar|ckpt|distcp|safetensors|onnx|gguf|msgpack"
    r"|pdparams|keras|ubj|pkl|pickle|joblib|npy|npz|parquet|zip|json|ipynb"
    r"|png|jpe?g|svg|gif|webp|mp4|wav|pdf|html))$"
)
_DELETE_BLOB = "delete the blob, which may be the only whole copy"
_ONE_WRITE = 4096  # bytes that a program's buffer writes together


class AbandonedError(RequestError):
    """For weights whose writer died."""


class Snapshot:
    """The first `size` bytes of a file, as a `Payload`. Its plain methods block."""

    def __init__(self, file: LocalFile, blob: Properties | None, *, is_growing: bool) -> None:
        self.file = file
        self.blob = blob  # the one that it would replace
        self.md5 = ""  # of a large file, once it has been compared or sent
        self.is_stored = False
        with opened(file.path) as fd:
            self.size = os.fstat(fd).st_size
            self.data = read_exactly(fd, 0, self.size) if self.size <= BLOCK_SIZE else None
            self.stamp, self._has_writer, self.is_tracked = FileState.of(fd)
            self.is_unfinished = bool(is_growing or self._has_writer)
            self._note_change(file.stamp, self.stamp)
            # In any format, a writer that fails before its first flush leaves an empty file.
            is_emptied = not self.size and blob and blob.size > _ONE_WRITE and not is_log(file.name)
            self._is_cut_short = bool(is_emptied) or is_cut_short(file, fd, self.size)
            self._is_useless = self._is_cut_short and holds_weights(file, fd)
            self._adds_stream = bool(blob and begins_stream_at(file, fd, blob.size))
            if self.data is None:
                self._in_order = asyncio.Lock()
            # Equal bytes before and after the look for a writer are those of that moment.
            elif self.data == read_exactly(fd, 0, self.size):
                self.md5 = md5_of(self.data)
            else:
                raise changing()

    def compare(self, known: KnownHashes) -> None:
        """Set `is_stored` if the blob has the same bytes."""
        blob = self.blob
        if blob is None or not blob.md5 or blob.size != self.size:
            return
        if self.data is None and (hashes := known.recall(self.file.name, self.stamp)):
            self.md5 = hashes.md5
        elif self.data is None:
            self.md5 = md5_of_chunks(self._chunks(self.size))
            self.remember(known)
        self.is_stored = self.md5 == blob.md5
        if self.is_stored and self.size > _ONE_WRITE:
            self._look_among_processes()

    def look_for_end(self) -> None:
        """It may read the whole file, so call it only for one that differs from its blob."""
        if self.blob is not None and (self._adds_stream or not self._may_be_torn):
            with opened(self.file.path) as fd:
                self._is_cut_short = ends_early(self.file, fd)

    def remember(self, known: KnownHashes) -> None:
        if self.is_tracked:
            known.remember(self.file.name, self.stamp, Hashes(self.md5))

    def has_crc32(self, crc32: int) -> bool:
        return matches(self._chunks(self.size), crc32=crc32)

    def extends_blob(self) -> bool:
        if self.blob is None or self.blob.size >= self.size:
            return False
        if self.data is not None:
            return md5_of(self.data[: self.blob.size]) == self.blob.md5
        return md5_of_chunks(self._chunks(self.blob.size)) == self.blob.md5

    @property
    def _may_be_torn(self) -> bool:
        return self._is_cut_short or self.is_unfinished

    def check_may_replace(self) -> None:
        if self._is_cut_short and self.is_unfinished:
            raise changing()
        if self._is_useless and self.blob is None:
            detail = (
                "It is cut short, as when its writer is killed. Write it again, or --exclude it."
            )
            raise AbandonedError(Cause.REJECTED, detail)
        if self._is_cut_short and self._adds_stream:
            raise self.refusal()
        if self.blob is not None and self._may_be_torn and not self.extends_blob():
            raise self.refusal()

    @property
    def may_replace(self) -> bool:
        """Once it has been checked. A blob that is unseen may be whole, but a log only grows."""
        return self.blob is not None or not self._may_be_torn or bool(is_log(self.file.name))

    def refusal(self) -> RequestError:
        if self._is_cut_short:
            why = "It is cut short, so its writer has not finished or was killed. Write it again"
        elif self.blob is None:
            why = (
                "It is still being written, and the credential may not see its blob. Upload again "
                "once it is closed, or allow reading"
            )
        else:
            why = (
                "It is still being written, and does not start with its blob's bytes. Upload again "
                "once its writer has closed it"
            )
        other_way = "" if self._is_useless else f", or {_DELETE_BLOB}"  # such a file is never sent
        return RequestError(Cause.CHANGED, f"{why}{other_way}.")

    @property
    def _has_shrunk(self) -> bool:
        before = self.blob.size if self.blob else 0
        return before - self.size > (max(_ONE_WRITE, before // 10) if self.size else 0)

    @property
    def may_lack_batches(self) -> bool:
        """It is much shorter than its blob, and of a kind that looks whole after any write."""
        if self.blob is None or self.blob.size <= _ONE_WRITE or is_log(self.file.name):
            return False
        return self._has_shrunk and not _WRITTEN_AT_ONCE.search(self.file.name)

    def wait_for_unseen_writer(self, *, can_wait: bool) -> None:
        """If the kernel cannot tell whether the file is open, go by its age and by /proc.

        One that has shrunk waits too, since a writer may close it between two chunks.
        """
        before, is_seen = self.blob.size if self.blob else 0, self._has_writer is not None
        has_shrunk = self._has_shrunk
        if self.is_unfinished or (is_seen and not (has_shrunk and before > _ONE_WRITE)):
            return
        if is_log(self.file.name) and (self.blob is None or self.extends_blob()):
            return
        age = time.time() - self.stamp.modified_ns / 1e9
        can_wait = can_wait and not _WRITTEN_AT_ONCE.search(self.file.name)
        if has_shrunk and (can_wait or not is_seen) and abs(age) < _QUIET_SECONDS_IF_SHRUNK:
            raise RequestError(
                Cause.CHANGED,
                "It is much shorter than its blob, so its writer may not have finished. It can go "
                f"after {_QUIET_SECONDS_IF_SHRUNK // 60} minutes without a change, or once you "
                f"{_DELETE_BLOB}.",
            )
        if abs(age) < _QUIET_SECONDS:
            time.sleep(_QUIET_SECONDS - max(age, 0))
            if self.data is not None:  # a large file is confirmed once its blocks are sent
                self._look_again()
        if self.blob is not None or self.size > _ONE_WRITE:
            self._look_among_processes()
        self.check_may_replace()

    def _look_among_processes(self) -> None:
        if self._has_writer is None and is_seen_open(self.file.path):
            self.is_unfinished, self.is_tracked = True, False

    async def block(self, index: int) -> tuple[str, bytes]:
        async with self._in_order:
            return await in_thread(self._next_block, index)

    def _next_block(self, index: int) -> tuple[str, bytes]:
        if index == 0:
            self._digest, self._sent = hashlib.md5(usedforsecurity=False), Check()
        with opened(self.file.path) as fd:
            data = self._read(fd, *block_span(self.size, index))
        self._digest.update(data)
        self._sent.update(data)
        return self._digest.hexdigest(), data

    async def confirm(self) -> None:
        self.md5 = encode_md5(self._digest.digest())
        await in_thread(self._look_again)
        await in_thread(self.check_may_replace)

    def _look_again(self) -> None:
        """Fail as `CHANGED` unless the file still starts with the bytes that were read."""
        with opened(self.file.path) as fd:
            now = FileState.of(fd)
        self.is_unfinished |= bool(now.has_writer)
        self._note_change(self.stamp, now.stamp)
        if self.is_tracked and not self.is_unfinished:
            return
        # For a large file, a CRC costs a tenth of an MD5.
        sums = (None, self._sent.crc32) if self.data is None else (self.md5, None)
        if not matches(self._chunks(self.size), *sums):
            raise changing()

    def _chunks(self, length: int) -> Iterator[bytes]:
        with opened(self.file.path) as fd:
            for offset in range(0, length, _CHUNK):
                yield self._read(fd, offset, min(_CHUNK, length - offset))

    def _read(self, fd: int, offset: int, length: int) -> bytes:
        data = read_exactly(fd, offset, length)
        self._note_change(self.stamp, Stamp.of(os.fstat(fd)))
        return data

    def _note_change(self, earlier: Stamp, now: Stamp) -> None:
        """Growth makes the file unfinished. Any other change fails it."""
        if now == earlier:
            return
        # An append sets the time before the size, so a log may not have grown yet.
        if not (now.grew_from(earlier) or (self.is_unfinished and now.size == earlier.size)):
            raise changing()
        self.is_unfinished, self.is_tracked = True, False
