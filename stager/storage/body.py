"""A range of a blob as it arrives. Every source of bytes gives one, and the pipeline reads it."""

from collections.abc import Callable
from typing import NamedTuple

Bytes = bytes | bytearray | memoryview


class Properties(NamedTuple):
    """A whole blob's, whichever range was read."""

    size: int
    etag: str
    md5: str | None = None
    version_id: str | None = None
    modified: float | None = None  # as a Unix time
    archived: bool = False
    may_grow: bool = False  # an append blob, whose ETag changes with each append
    is_of_checkpoint: bool = False


class Body:
    """Read it in order, then close it. This class holds all of it, and a subclass gets the rest."""

    __slots__ = ("held", "length", "properties")

    def __init__(self, properties: Properties, length: int, held: Bytes) -> None:
        self.properties = properties
        self.length = length
        self.held = held  # what has arrived, and has not been read

    async def read(self, size: int) -> Bytes:
        """Exactly the next `size` bytes."""
        if size == len(self.held):
            data, self.held = self.held, b""
        elif size < len(self.held):
            held = memoryview(self.held)
            data, self.held = held[:size], held[size:]
        else:
            data = bytearray(size)
            await self.readinto(memoryview(data))
        return data

    async def readinto(self, space: memoryview) -> None:
        """Fill all of `space`."""
        while space:
            if not self.held:
                self.held = await self._receive(space)
                if not self.held:
                    return
            count = min(len(self.held), len(space))
            space[:count] = await self.read(count)
            space = space[count:]

    async def feed(self, size: int, take: Callable[[Bytes], None]) -> None:
        """Hand the next `size` bytes to `take` as they come. A piece lasts only for that call."""
        take(await self.read(size))

    async def _receive(self, space: memoryview) -> Bytes:
        """Return the next bytes, or else fill `space` and return none."""
        raise EOFError("A read went past the end of its range.")

    def close(self) -> None:
        """What has not been read is dropped."""
