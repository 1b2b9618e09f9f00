"""One version of one blob, held in memory or generated."""

import base64
import hashlib
import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from stager.simulator.generated import GeneratedBlobs

# Azure derives ETags and version ids from a clock of 100 ns ticks. Counting keeps them distinct.
_TICKS_A_SECOND = 10**7
_ticks = itertools.count(time.time_ns() // 100)
_GENERATED_AT = 1_704_067_200


def md5_of(data: bytes) -> str:
    """An MD5 in base64, as Azure's headers carry it."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


@dataclass(kw_only=True)
class StoredBlob:
    data: bytes = field(repr=False)
    md5: str | None
    modified: int
    metadata: Mapping[str, str] = field(default_factory=dict)
    tier: str = "Hot"
    content_type: str = "application/octet-stream"
    content_encoding: str | None = None
    blocks: list[tuple[str, int]] = field(default_factory=list)
    tick: int = field(default_factory=lambda: next(_ticks), repr=False)

    @property
    def size(self) -> int:
        return len(self.data)

    @property
    def etag(self) -> str:
        return f"0x{self.tick:015X}"

    @property
    def version_id(self) -> str:
        seconds, ticks = divmod(self.tick, _TICKS_A_SECOND)
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{ticks:07}Z"

    def read(self, start: int, stop: int) -> bytes:
        return self.data[start:stop]


class GeneratedBlob:
    modified = _GENERATED_AT
    version_id = "2024-01-01T00:00:00.0000000Z"
    metadata: Mapping[str, str] = {}
    tier = "Hot"
    content_type = "application/octet-stream"
    content_encoding = None

    def __init__(self, blobs: GeneratedBlobs, index: int) -> None:
        self._blobs = blobs
        self._index = index
        self.size = blobs.size_of(index)
        self.etag = f"0x{blobs.fingerprint(index):016X}"

    @property
    def md5(self) -> str | None:
        if not self._blobs.md5:
            return None
        return base64.b64encode(self._blobs.digest(self._index)).decode()

    def read(self, start: int, stop: int) -> bytes:
        return self._blobs.content(self._index, start, stop)


Blob = StoredBlob | GeneratedBlob
