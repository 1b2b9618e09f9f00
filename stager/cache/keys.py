"""What identifies cached bytes: a blob and its version. A claimed MD5 never stands for content."""

from hashlib import blake2b
from typing import NamedTuple

from stager.selection.entry import Entry
from stager.units import KIB, MIB

SMALL_FILE = 2 * MIB  # fetched and kept whole: a second request would cost more than the bytes
BLOCK_SIZE = 512 * KIB  # of a larger file
BUCKETS = 64
DATA = ".data"  # ends the name of a file that holds only a blob's bytes, beside its record


class Key(NamedTuple):
    """The name leaves out the version, so that a list's bare names can be looked up too."""

    name: str  # of the record, within the cache's folder
    size: int
    etag: str
    md5: str
    crc32: int | None  # of a packed file
    checksum: bool  # whether the caller compares bytes with the MD5 or CRC that they claim

    @property
    def blocks(self) -> int:
        return -(-self.size // BLOCK_SIZE)


def key_of(url: str, entry: Entry, checksum: bool) -> Key:
    """Of an entry with a size, in the store at `url`."""
    facts = entry.size or 0, entry.etag or "", entry.md5 or "", entry.crc32, checksum
    return tuple.__new__(Key, (record_name(url, entry), *facts))  # Key() itself is Python code


def record_name(url: str, entry: Entry) -> str:
    return hashed_name(f"{entry.offset} {url}{entry.blob or entry.path}")


def hashed_name(text: str) -> str:
    digest = blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).digest()
    return f"{digest[0] % BUCKETS}/{digest.hex()}"
