"""Comparing a file's bytes with the checksum that is stored for them."""

import base64
import hashlib
from collections.abc import Iterable

from zlib_ng import zlib_ng  # the same CRC-32 as zlib's, several times as fast

from stager.storage.base import Cause, RequestError
from stager.storage.body import Bytes


class Check:
    """Takes a file's bytes in order. It always computes their CRC-32, which costs next to nothing.

    A packed file has both checksums, and is compared with the cheaper one.
    """

    def __init__(self, md5: str | None = None, crc32: int | None = None) -> None:
        self.crc32 = 0
        self.position = 0  # the next byte that it needs
        self._stored_md5 = md5
        self._stored_crc32 = crc32
        self._md5 = hashlib.md5(usedforsecurity=False) if md5 and crc32 is None else None

    @property
    def has_md5(self) -> bool:
        return self._md5 is not None

    def update(self, data: Bytes) -> None:
        self.crc32 = zlib_ng.crc32(data, self.crc32)
        self.position += len(data)
        if self._md5 is not None:
            self._md5.update(data)

    def passes(self) -> bool:
        if self._md5 is not None:
            return base64.b64encode(self._md5.digest()).decode() == self._stored_md5
        return self._stored_crc32 in (None, self.crc32)

    def compare(self) -> None:
        if self.passes():
            return
        if self._md5 is None:
            raise RequestError(Cause.CHECKSUM, "The bytes in the pack do not match their checksum.")
        raise RequestError(
            Cause.CHECKSUM,
            "The bytes do not match the stored MD5. If that is what is wrong, download or mount "
            "with --no-checksum.",
        )


def checked_crc32(data: Bytes, md5: str | None = None, crc32: int | None = None) -> int:
    """The CRC-32 of a file in memory, once it has passed its `Check`."""
    if md5 is None or crc32 is not None:
        found: int = zlib_ng.crc32(data)
        if crc32 is None or found == crc32:
            return found
    check = Check(md5, crc32)
    check.update(data)
    check.compare()
    return check.crc32


def matches(chunks: Iterable[Bytes], md5: str | None = None, crc32: int | None = None) -> bool:
    """Whether a file has each of the checksums that are given."""
    check = Check(md5)
    for chunk in chunks:
        check.update(chunk)
    return check.passes() and crc32 in (None, check.crc32)
