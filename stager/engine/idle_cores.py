"""How many of the cores that this process may use have nothing to do."""

import os


class IdleCores:
    def __init__(self, statistics: str = "/proc/stat") -> None:
        self._statistics = statistics
        self._names = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        self._idle, self._total = self._ticks()

    def lately(self) -> int:
        """Since the last call. All of them where the kernel does not tell, as in a sandbox."""
        idle_then, total_then = self._idle, self._total
        self._idle, self._total = self._ticks()
        if self._total <= total_then:
            return len(self._names)
        share = (self._idle - idle_then) / (self._total - total_then)
        return int(share * len(self._names) + 0.25)

    def _ticks(self) -> tuple[int, int]:
        try:
            with open(self._statistics) as file:
                rows = [line.split() for line in file if line.partition(" ")[0] in self._names]
            cores = [list(map(int, row[1:9])) for row in rows]
        except (OSError, ValueError):
            return 0, 0
        return sum(sum(ticks[3:5]) for ticks in cores), sum(map(sum, cores))  # idle and iowait
