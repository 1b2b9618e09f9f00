"""Rules that say which requests go wrong, and how."""

import random
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from fnmatch import fnmatchcase

from stager.simulator.messages import Kind, Reply, Request, error_reply


@dataclass(eq=False)
class Fault:
    """docs/simulator.md explains each field."""

    name: str = "*"
    _: KW_ONLY
    on: Kind | tuple[Kind, ...] = "get"
    offset: int | None = None
    skip: int = 0
    times: int | None = None
    per_name: bool = False
    seconds: float | None = None
    probability: float = 1.0
    seed: int = 0

    status: int | None = None
    code: str | None = None
    redirect: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | None = None
    delay: float = 0.0
    reset: bool = False
    cut: bool = False
    stall: bool = False
    corrupt: bool = False
    at: int | None = None
    trickle: float | None = None
    chunked: bool = False
    close: bool = False
    callback: Callable[[Request], object] | None = None

    def __post_init__(self) -> None:
        self.hits = 0
        self._kinds = (self.on,) if isinstance(self.on, str) else self.on
        self._seen: Counter[str] = Counter()
        self._struck: Counter[str] = Counter()
        self._first_hit: float | None = None
        self._random = random.Random(self.seed)

    def strikes(self, request: Request) -> bool:
        """Whether this request is one to go wrong. Asking counts it."""
        if not self._covers(request) or self._expired(request.time):
            return False
        key = request.name if self.per_name else ""
        self._seen[key] += 1
        if self._seen[key] <= self.skip or self._struck[key] == self.times:
            return False
        if self._random.random() >= self.probability:
            return False
        self._struck[key] += 1
        self.hits += 1
        if self._first_hit is None:
            self._first_hit = request.time
        return True

    def reply(self, usual: Callable[[], Reply]) -> Reply:
        """The reply to send. With a status or a redirect, the operation is not carried out."""
        if self.redirect:
            reply = Reply(self.status or 307, {"Location": self.redirect})
        elif self.status:
            reply = error_reply(self.status, self.code)
        else:
            reply = usual()
        if self.body is not None:
            reply = Reply.of(reply.status, reply.headers, self.body)
        reply.headers.update(self.headers)
        return reply

    def _covers(self, request: Request) -> bool:
        return (
            request.kind in self._kinds
            and self.offset in (None, request.range[0] if request.range else 0)
            and (request.name == self.name or fnmatchcase(request.name, self.name))
        )

    def _expired(self, now: float) -> bool:
        if self.seconds is None or self._first_hit is None:
            return False
        return now - self._first_hit >= self.seconds


NO_FAULT = Fault()
