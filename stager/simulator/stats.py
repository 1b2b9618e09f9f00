"""What the simulator has been asked, and what it answered."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["get", "head", "list", "put", "delete", "other", "token"]


@dataclass(slots=True)
class Stats:
    """Counts of requests as they arrive, refused ones included."""

    get: int = 0
    head: int = 0
    list: int = 0
    put: int = 0
    delete: int = 0
    other: int = 0
    token: int = 0
    throttled: int = 0
    faults: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    in_flight: int = 0
    peak_in_flight: int = 0
    connections: int = 0

    @property
    def requests(self) -> int:
        """All requests to storage. Those for tokens go to another service."""
        return self.get + self.head + self.list + self.put + self.delete + self.other

    def count(self, kind: Kind) -> None:
        setattr(self, kind, getattr(self, kind) + 1)


@dataclass(slots=True, kw_only=True)
class Request:
    """One request. `name` is the blob's name, or a listing's prefix."""

    time: float
    method: str
    kind: Kind
    name: str
    container: str = ""
    range: tuple[int, int | None] | None = None
    status: int | None = None
    path: str = field(repr=False)
    query: Mapping[str, str] = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
