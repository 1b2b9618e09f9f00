"""Comparing bytes with the MD5 that is stored beside them."""

import functools
import hashlib
import zlib
from collections.abc import Iterable

from stager.store.base import Cause, RequestError
from stager.store.content import encode_md5

_CRC32_POLYNOMIAL = 0xEDB88320  # reflected: the top bit stands for x^0


def check_md5(digest: bytes, stored: str | None) -> None:
    if encode_md5(digest) != stored:
        raise RequestError(
            Cause.CHECKSUM,
            "The bytes do not match the stored MD5. If that is what is wrong, pass --no-checksum.",
        )


class OrderedMd5:
    """MD5 takes bytes only in order, so it trails the ranges of a file as they arrive."""

    def __init__(self) -> None:
        self.position = 0  # the next byte that it needs
        self._hash = hashlib.md5(usedforsecurity=False)

    def update(self, chunk: bytes) -> None:
        self._hash.update(chunk)
        self.position += len(chunk)

    def check(self, stored: str) -> None:
        check_md5(self._hash.digest(), stored)


def crc32_of(chunks: Iterable[bytes], crc32: int = 0) -> int:
    for chunk in chunks:
        crc32 = zlib.crc32(chunk, crc32)
    return crc32


def combine_crc32(first: int, second: int, second_length: int) -> int:
    """The CRC-32 of two ranges, one after the other, from that of each."""
    return _multiply(first, _power_of_x(8 * second_length)) ^ second


@functools.lru_cache
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return 1 << (31 - exponent)
    return _multiply(_power_of_x(exponent // 2), _power_of_x(exponent - exponent // 2))


def _multiply(one: int, other: int) -> int:
    """Two polynomials over GF(2), modulo that of CRC-32."""
    product = 0
    for bit in reversed(range(32)):
        if one >> bit & 1:
            product ^= other
        other = other >> 1 ^ (_CRC32_POLYNOMIAL if other & 1 else 0)
    return product


def check_crc32(found: int, stored: int | None) -> None:
    if found != stored:
        raise RequestError(Cause.CHECKSUM, "The bytes in the pack do not match their checksum.")
