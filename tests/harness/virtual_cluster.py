"""Nodes that share one account, on a virtual clock.

The pacer, its window and the retry policy are the real ones. Storage, the link and the scheduler
are models, and the nodes' processors are infinitely fast.
"""

import heapq
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from stager.engine.pacer import Pacer
from stager.engine.retries import History, RetryPolicy
from stager.storage.base import Cause, Limit, RequestError

_TICK = 0.25


@dataclass(frozen=True)
class World:
    """Storage and the way to it, from the time `start` until the next world starts."""

    start: float = 0
    limit: float = math.inf  # a second: bytes if `kind` is BANDWIDTH, else requests
    kind: Limit = Limit.REQUESTS
    burst: float = 0.25  # seconds of the limit
    noise: float = 0  # the share of requests that is refused for no reason
    rival: float = 0  # requests a second from a client that never backs off
    latency: float = 0.02
    tail_share: float = 0  # of requests, which take `tail_latency` longer
    tail_latency: float = 1.0
    sizes: Sequence[int] = (16384,)  # each file has one of these
    sizes_known: bool = False  # beforehand, as from a listing
    link: float = math.inf  # bytes a second, for each node
    connection: float = math.inf  # bytes a second
    date_lag: float = 0  # seconds by which a reply's date may be behind, besides being rounded down


@dataclass
class Outcome:
    """Counts by whole second, and of accepted requests by node."""

    accepted: Counter[int] = field(default_factory=Counter)
    refused: Counter[int] = field(default_factory=Counter)
    bytes: Counter[int] = field(default_factory=Counter)
    by_node: Counter[int] = field(default_factory=Counter)

    def rate(self, start: int, stop: int) -> float:
        return sum(self.accepted[second] for second in range(start, stop)) / (stop - start)

    def byte_rate(self, start: int, stop: int) -> float:
        return sum(self.bytes[second] for second in range(start, stop)) / (stop - start)

    @property
    def refused_share(self) -> float:
        return self.refused.total() / (self.accepted.total() + self.refused.total())

    @property
    def shares(self) -> list[float]:
        """Each node's, in order. An even share is 1."""
        even = self.by_node.total() / len(self.by_node)
        return sorted(accepted / even for accepted in self.by_node.values())


class _Cluster:
    def __init__(self, worlds: Sequence[World], seed: int) -> None:
        self.world = worlds[0]
        self.chance = random.Random(seed)
        self.outcome = Outcome()
        self.now = 0.0
        self.epoch = self.chance.uniform(0, 1000)  # storage's time at the start
        self._events: list[tuple[float, int, Callable[..., None], tuple]] = []
        self._order = count()
        self._tokens, self._filled_at = math.inf, 0.0
        for world in worlds:
            self.after(world.start, self._enter, world)

    def after(self, delay: float, action: Callable[..., None], *args: object) -> None:
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, args))

    def run(self, seconds: float) -> None:
        while self._events and self._events[0][0] < seconds:
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)

    def admits(self, size: int) -> bool:
        world = self.world
        if world.noise and self.chance.random() < world.noise:
            return False
        if world.limit == math.inf:
            return True
        refill = world.limit * (self.now - self._filled_at)
        self._tokens = min(max(1, world.limit * world.burst), self._tokens + refill)
        self._filled_at = self.now
        if self._tokens < 1:
            return False
        self._tokens -= size if world.kind is Limit.BANDWIDTH else 1
        return True

    def _enter(self, world: World) -> None:
        if world.kind is not self.world.kind:  # tokens of another unit
            self._tokens = math.inf
        self.world = world
        if world.rival:
            self._send_rivals(world)

    def _send_rivals(self, world: World) -> None:
        if world is self.world:
            self.admits(self.chance.choice(world.sizes))
            self.after(self.chance.expovariate(world.rival), self._send_rivals, world)


@dataclass
class _Request:
    size: int
    history: History | None = None
    sent_at: float = 0
    guess: float = 0

    @property
    def is_fresh(self) -> bool:
        return self.history is None or self.history.is_fresh


class _Node:
    """Has endless files to fetch."""

    def __init__(self, cluster: _Cluster, number: int, pacer: Pacer) -> None:
        self._cluster = cluster
        self._number = number
        self._pacer = pacer
        self._policy = RetryPolicy(math.inf)
        self._retries: deque[_Request] = deque()
        self._open = 0  # requests, sleeping ones included
        self._probes = 0.0
        self._waking = False
        self._observed_at = 0.0
        # Bodies share the link evenly, so one count of bytes for each tells when each one ends.
        self._bodies: list[tuple[float, int, _Request]] = []
        self._each_got = self._flowed_at = self._speed = 0.0
        self._flows = 0

    def tick(self) -> None:
        if self._policy.in_outage:  # the scheduler lets in two new requests a second
            self._probes = max(self._probes, self._open - self._pacer.window) + 2 * _TICK
        self._flow()
        self._observe(streaming=4 * len(self._bodies) > self._pacer.window)
        self._send()
        self._cluster.after(_TICK, self.tick)

    def _observe(self, streaming: bool) -> None:
        self._observed_at = now = self._cluster.now
        arriving = sum(request.size - end + self._each_got for end, _, request in self._bodies)
        self._pacer.observe(now, 0, int(arriving), streaming)

    def _wake(self) -> None:
        self._waking = False
        self._send()

    def _send(self) -> None:
        cluster, pacer = self._cluster, self._pacer
        world, chance, now = cluster.world, cluster.chance, cluster.now
        while pacer.in_flight < pacer.window and pacer.free_at <= now:
            retries = self._retries
            if not retries and self._policy.in_outage and self._open >= pacer.window + self._probes:
                return
            self._open += 0 if retries else 1
            request = retries.popleft() if retries else _Request(chance.choice(world.sizes))
            request.sent_at, request.guess = (
                now,
                request.size if world.sizes_known else pacer.typical_size,
            )
            pacer.start(now, request.guess)
            latency = world.latency * (0.8 + 0.4 * chance.random())
            if world.tail_share and chance.random() < world.tail_share:
                latency += world.tail_latency
            if cluster.admits(request.size):
                cluster.after(latency, self._flow, request)
            else:
                cluster.after(latency, self._refused, request)
        if pacer.in_flight < pacer.window and not self._waking:
            self._waking = True
            cluster.after(min(max(pacer.free_at - now, 0.002), 0.1), self._wake)

    def _flow(self, begun: _Request | None = None) -> None:
        cluster, bodies = self._cluster, self._bodies
        if begun and cluster.world.link == cluster.world.connection == math.inf:
            cluster.outcome.bytes[int(cluster.now)] += begun.size
            self._succeeded(begun)
            return
        got = self._speed * (cluster.now - self._flowed_at)
        cluster.outcome.bytes[int(cluster.now)] += round(got * len(bodies))
        self._each_got += got
        self._flowed_at, self._speed = cluster.now, 0
        self._flows += 1
        if begun:
            heapq.heappush(bodies, (self._each_got + begun.size, self._flows, begun))
        while bodies and bodies[0][0] <= self._each_got + 1:
            self._succeeded(heapq.heappop(bodies)[2])
        if bodies:
            self._speed = min(cluster.world.connection, cluster.world.link / len(bodies), 1e10)
            wait = (bodies[0][0] - self._each_got) / self._speed
            cluster.after(wait, self._body_ends, self._flows)

    def _body_ends(self, flows: int) -> None:
        if flows == self._flows:
            self._flow()

    def _succeeded(self, request: _Request) -> None:
        now, outcome = self._cluster.now, self._cluster.outcome
        outcome.accepted[int(now)] += 1
        outcome.by_node[self._number] += 1
        self._open -= 1
        self._policy.streak = self._probes = 0
        self._pacer.succeeded(now, request.sent_at, request.guess, request.size, "")
        if now - self._observed_at > 0.04:
            self._observe(streaming=False)
        self._send()

    def _refused(self, request: _Request) -> None:
        cluster, now = self._cluster, self._cluster.now
        cluster.outcome.refused[int(now)] += 1
        self._pacer.failed()
        error = RequestError(Cause.THROTTLED, "", limit=cluster.world.kind)
        late = cluster.world.date_lag * cluster.chance.random() if cluster.world.date_lag else 0
        error.server_time = math.floor(cluster.epoch + (request.sent_at + now) / 2 - late)
        self._pacer.throttled(now, request.sent_at, request.guess, error, "", request.is_fresh)
        request.history = request.history or History(now)
        delay = self._policy.delay(now, error, request.history, self._open - self._pacer.in_flight)
        cluster.after(delay, self._retry, request)
        self._send()

    def _retry(self, request: _Request) -> None:
        self._retries.append(request)
        self._send()


def simulate(
    worlds: World | Sequence[World],
    nodes: int | Sequence[Pacer],
    seconds: int,
    *,
    stagger: float = 0.01,
    skew: float = 0.01,
    seed: int = 0,
) -> Outcome:
    """Nodes start within `stagger` seconds of each other. Their clocks differ by up to `skew`."""
    random.seed(seed)  # for the retry policy
    cluster = _Cluster([worlds] if isinstance(worlds, World) else worlds, seed)
    if isinstance(nodes, int):
        errors = [cluster.chance.uniform(-skew, skew) / 2 for _ in range(nodes)]
        nodes = [Pacer(clock_offset=cluster.epoch + error) for error in errors]
    for number, pacer in enumerate(nodes):
        cluster.outcome.by_node[number] = 0
        cluster.after(stagger * number / len(nodes), _Node(cluster, number, pacer).tick)
    cluster.run(seconds)
    return cluster.outcome
