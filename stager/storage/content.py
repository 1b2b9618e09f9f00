"""The bytes of a blob that is to be written, and their hashes."""

import asyncio
import hashlib
from binascii import b2a_base64
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

from stager.errors import UsageError
from stager.units import MIB

BLOCK_SIZE = 8 * MIB
_MAX_BLOCKS = 50_000  # Azure's limit


class Payload(Protocol):
    """What the blob writer sends: `data` in one request, or else a block at a time."""

    size: int
    data: bytes | None

    @property
    def md5(self) -> str:
        """One that goes in blocks need not know it before `confirm`."""

    async def block(self, index: int) -> tuple[str, bytes]:
        """A hash of all bytes up to the block's end, which names the block, and its bytes.

        Calls begin in order and may overlap. A new try starts again from the first.
        """

    async def confirm(self) -> None:
        """Called once all blocks are sent. It raises if they must not become a blob."""


class Content:
    """Bytes that are hashed before they are stored, since their SHA-256 is their name."""

    def __init__(
        self, label: str, read: Callable[[int, int], Awaitable[bytes]] | None = None
    ) -> None:
        """`read(offset, length)` gets the bytes again. Without it, they are held in memory."""
        self.label = label
        self.size = 0
        self.held: list[bytes] = []
        self.data: bytes | None = None
        self._read = read
        self._md5 = hashlib.md5(usedforsecurity=False)
        # The SHA-256 before each block and after the last. A block that is read again must lead
        # from one state to the next, so blocks can be checked in any order.
        self._states = [hashlib.sha256()]

    def add(self, block: bytes) -> None:
        """The blocks come in order, cut as `block_span` says."""
        self._states.append(self._state_after(len(self._states) - 1, block))
        self._md5.update(block)
        self.size += len(block)
        if self._read is None:
            self.held.append(block)
            self.data = block if len(self.held) == 1 else None

    def _state_after(self, index: int, block: bytes) -> "hashlib._Hash":
        state = self._states[index].copy()
        state.update(block)
        return state

    @property
    def md5(self) -> str:
        return encode_md5(self._md5.digest())

    @property
    def sha256(self) -> str:
        return self._states[-1].hexdigest()

    async def block(self, index: int) -> tuple[str, bytes]:
        digest = self._states[index + 1].hexdigest()
        if self._read is None:
            return digest, self.held[index]
        data = await self._read(*block_span(self.size, index))
        if (await asyncio.to_thread(self._state_after, index, data)).hexdigest() != digest:
            raise changed(self.label)
        return digest, data

    async def confirm(self) -> None:
        """Each block was checked as it was read."""


def block_span(size: int, index: int) -> tuple[int, int]:
    """The offset and length of a block of a blob that has `size` bytes."""
    step = max(BLOCK_SIZE, -(-size // _MAX_BLOCKS))
    return index * step, min(step, size - index * step)


def block_count(size: int) -> int:
    return -(-size // block_span(size, 0)[1]) if size else 1


def encode_md5(digest: bytes) -> str:
    return b2a_base64(digest, newline=False).decode()


def md5_of(data: bytes) -> str:
    return encode_md5(hashlib.md5(data, usedforsecurity=False).digest())


def md5_of_chunks(chunks: Iterable[bytes]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return encode_md5(digest.digest())


def changed(label: str) -> UsageError:
    return UsageError(
        f"{label} changed while it was being published, so no version was made. "
        "Publish again once nothing writes to the source."
    )
