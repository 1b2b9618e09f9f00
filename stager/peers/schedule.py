"""The exchange plan: which pieces a node fetches from storage, and which it asks others for.

Every node follows these rules on its own, so no node waits for another's decision.

1. A piece that another node holds is asked of that node.
2. The pieces are dealt evenly. A node fetches those of its part that nobody holds.
3. The part of a node that is lost or overdue is dealt again among the rest.
4. If the others are slower than storage, a node fetches the rest itself. It judges that by the
   time its own part took. If it had no part to fetch, it fetches one piece to find out.

A set of pieces is an integer with one bit for each.
"""

import heapq
import math
from collections.abc import Iterable, Sequence


def as_bits(numbers: Iterable[int], count: int) -> int:
    bits = bytearray(count // 8 + 1)
    for number in numbers:
        bits[number >> 3] |= 1 << (number & 7)
    return int.from_bytes(bits, "little")


def numbers_in(bits: int) -> list[int]:
    return [number for number, bit in enumerate(reversed(f"{bits:b}")) if bit == "1"]


def deal(pieces: int, weights: Sequence[int], nodes: Iterable[int]) -> dict[int, int]:
    """Each node's part. A piece goes to the node that has the least so far."""
    loads = [(0, node) for node in sorted(nodes)]
    parts: dict[int, list[int]] = {node: [] for _, node in loads}
    for number in numbers_in(pieces):
        load, node = loads[0]
        parts[node].append(number)
        heapq.heapreplace(loads, (load + weights[number], node))
    return {node: as_bits(numbers, len(weights)) for node, numbers in parts.items()}


def _lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


class Schedule:
    """One node's view. `grace` is the least time, in seconds, that it gives a slow node."""

    def __init__(
        self,
        me: int,
        nodes: Sequence[int],
        weights: Sequence[int],
        held: int,
        now: float,
        grace: float,
    ) -> None:
        self._all = (1 << len(weights)) - 1
        self.done = held
        self.wanted = self._all & ~held  # and not under way
        self.is_impatient = False  # rule 4 has come into force
        self._me = me
        self._weights = weights
        self._grace = grace
        self._holds: dict[int, int] = {}
        self._elsewhere = 0
        self._first_parts = self._parts = deal(self._all, weights, nodes)
        self._fetchers = set(nodes)
        # Nodes that ask one holder start at different pieces, and then have some to swap.
        self._first_asked = len(weights) * sorted(nodes).index(me) // len(nodes)
        self._fetching: set[int] = set()
        self._fetched = 0
        self._lacked = self.wanted.bit_count()
        self._began = self._dealt_at = self._fetching_since = now
        self._tries_storage = False
        self._overdue_at = self._alone_at = math.inf

    @property
    def is_complete(self) -> bool:
        return self.done == self._all

    @property
    def _missing(self) -> int:
        return self.wanted & ~self._elsewhere

    def heard(self, node: int, holds: int) -> None:
        self._holds[node] = holds
        self._elsewhere |= holds

    def lost(self, node: int) -> None:
        self._fetchers.discard(node)
        if self._holds.pop(node, 0):
            self._elsewhere = 0
            for holds in self._holds.values():
                self._elsewhere |= holds

    def next_fetch(self) -> int | None:
        """A piece to fetch from storage, which is then under way."""
        if own := self._missing & self._parts[self._me]:
            number = _lowest(own)
        elif (self.is_impatient or self._tries_storage) and self.wanted:
            number = (self._missing or self.wanted).bit_length() - 1
        else:
            return None
        self._tries_storage = False
        self._fetching.add(number)
        return self._begin(number)

    def next_ask(self, node: int) -> int | None:
        """A piece to ask `node` for, which is then under way."""
        if not (offered := self.wanted & self._holds.get(node, 0)):
            return None
        later = offered >> self._first_asked << self._first_asked
        return self._begin(_lowest(later or offered))

    def _begin(self, number: int) -> int:
        self.wanted &= ~(1 << number)
        return number

    def give_back(self, number: int) -> None:
        """The node that was asked for it did not answer."""
        self.wanted |= 1 << number

    def finish(self, number: int) -> None:
        self.done |= 1 << number
        if number in self._fetching:
            self._fetching.remove(number)
            self._fetched += 1

    def review(self, now: float) -> list[int]:
        """Apply rules 3 and 4. Returns the nodes that have just become overdue."""
        missing = self._missing
        owing = [node for node, part in self._parts.items() if part & missing]
        overdue = []
        if not self._fetching and self._me not in owing:
            if self._fetched and self._alone_at == math.inf:
                alone = (now - self._fetching_since) * self._lacked / self._fetched
                self._alone_at = self._began + alone + self._grace
            elif not self._fetched and self._is_far_from_done(now):
                self._tries_storage, self._fetching_since = True, now
            # Nodes are judged by each other: when storage is slow for all, none is overdue.
            if self._overdue_at == math.inf and 2 * len(owing) <= len(self._parts):
                self._overdue_at = now + max(self._grace, now - self._dealt_at)
            if now >= self._overdue_at:
                overdue = [node for node in owing if node in self._fetchers]
                self._fetchers.difference_update(overdue)
        if not self._fetchers.issuperset(owing):
            self._deal_again(now)
        if now >= self._alone_at and self.wanted:
            self.is_impatient = True
        return overdue

    def _is_far_from_done(self, now: float) -> bool:
        """Whether the grace is over, and the rest would take as long again at this pace."""
        left, spent = (self._all & ~self.done).bit_count(), now - self._began
        return spent >= self._grace and left * spent >= (self._lacked - left) * self._grace

    def _deal_again(self, now: float) -> None:
        """It depends only on who is left, so nodes agree whenever each of them notices."""
        orphans = self._all
        for node in self._fetchers:
            orphans &= ~self._first_parts[node]
        extra = deal(orphans, self._weights, self._fetchers)
        self._parts = {node: self._first_parts[node] | part for node, part in extra.items()}
        self._dealt_at, self._overdue_at = now, math.inf
