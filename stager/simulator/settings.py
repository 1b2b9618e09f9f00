"""How the account behaves, and which requests go wrong. docs/simulator.md explains each field."""

import base64
import hashlib
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from stager.simulator.messages import Kind, Reply, Request, error_reply

Role = Literal["reader", "contributor"] | None

TENANT_ID = "11111111-1111-1111-1111-111111111111"
_KEY = base64.b64encode(hashlib.sha512(b"stager simulator").digest()).decode()


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Times are in seconds and speeds in bytes a second; None means no limit."""

    account: str = "simulated"
    container: str = "data"
    key: str = _KEY
    anonymous: bool | Literal["blob"] = False  # "blob" lets anyone read, and not list
    key_access: bool = True
    firewall: bool = False
    versioning: bool = False
    clock_offset: float = 0.0

    latency: float = 0.0
    tail_share: float = 0.0
    tail_latency: float = 1.0
    seed: int = 0
    connection_speed: float | None = None
    link_speed: float | None = None

    request_limit: float | None = None
    egress_limit: float | None = None
    partition_limits: Mapping[str, float] = field(default_factory=dict, hash=False)
    burst: float = 0.25
    retry_after: int | None = None

    page_size: int = 5000
    empty_pages: bool = False

    token_lifetime: float = 3600.0
    token_role: Role = "contributor"
    token_tenant: str = TENANT_ID  # the identity's home. The account is in TENANT_ID

    log: bool = True

    def __post_init__(self) -> None:
        rates = ("connection_speed", "link_speed", "request_limit", "egress_limit")
        for name in (*rates, "burst", "page_size"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be above zero, not {value}")
        if not all(limit > 0 for limit in self.partition_limits.values()):
            raise ValueError(f"partition_limits must be above zero, not {self.partition_limits}")
        if not 0 <= self.tail_share <= 1:
            raise ValueError(f"tail_share must be from 0 to 1, not {self.tail_share}")

    def now(self) -> float:
        """The time on the service's own clock."""
        return time.time() + self.clock_offset


@dataclass(eq=False)
class Fault:
    """Which requests go wrong, and how."""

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
        self._ends_at = math.inf
        self._random = random.Random(self.seed)

    def strikes(self, request: Request) -> bool:
        """Whether this request is one to go wrong. Asking counts it."""
        covers = (
            request.kind in self._kinds
            and self.offset in (None, request.range[0] if request.range else 0)
            and (request.name == self.name or fnmatchcase(request.name, self.name))
        )
        if not covers or request.time >= self._ends_at:
            return False
        key = request.name if self.per_name else ""
        self._seen[key] += 1
        if self._seen[key] <= self.skip or self._struck[key] == self.times:
            return False
        if self._random.random() >= self.probability:
            return False
        self._struck[key] += 1
        self.hits += 1
        if self.seconds is not None:
            self._ends_at = min(self._ends_at, request.time + self.seconds)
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


NO_FAULT = Fault()
