"""Which attempt a node's files belong to, though nodes do not talk and saves get killed.

Nodes train in step. So files are of the same step if they were written together: before any node's
save ended, and soon after the first was called for. Under a step's name they may come later, though
not so late that the job could have restarted and got there again. In doubt there is no match.
"""

import math
import re

from stager.publishing.checkpoints import Attempt, Records, without_numbers
from stager.publishing.runs import Times

# Seconds by which a node's files may come after the first save.
_SKEW = 10  # under a name such as `last`
_LEAST_LAG, _MOST_LAG = 60, 600  # under a step's name
_STEP = re.compile(r"(step|epoch|iter|iteration)[-_= ]?\d", re.IGNORECASE)
_COUNTER = re.compile(r"(checkpoint|ckpt)?[-_]?\d+", re.IGNORECASE)


class Matcher:
    def __init__(self, records: Records, job: str, began: float, times: Times) -> None:
        """This node's run of the job `began` at that time."""
        self._records = records
        self._run_began = began
        self._times = times
        run = (e for e in records.attempts if e.header.job == job and e.header.began >= began)
        self._run = sorted(run, key=lambda each: each.header.began)

    def named_like(self, name: str) -> list[Attempt]:
        """This run's attempts at names that differ at most by a number. The latest is the last."""
        return [each for each in self._run if without_numbers(each.name) == without_numbers(name)]

    async def written_with(self, attempts: list[Attempt]) -> Attempt | None:
        """The nearest in time, since this save may have waited while other nodes went on."""
        for attempt in sorted(attempts, key=lambda e: abs(e.header.began - self._times.written)):
            if await self._fits(attempt, lag=0):
                return attempt
        return None

    async def may_be_late_for(self, attempt: Attempt) -> bool:
        return await self._fits(attempt, self._lag_allowed(attempt))

    async def _fits(self, attempt: Attempt, lag: float) -> bool:
        records, times, began = self._records, self._times, attempt.header.began
        apart = max(times.written - began, began - times.asked)
        if not attempt.claims:  # its first node has yet to claim its place
            return apart <= max(_SKEW, lag)
        for node in attempt.claims:
            ended = attempt.manifests[node].stored if node in attempt.manifests else math.inf
            if apart <= _SKEW and times.written <= ended:
                continue
            claim = await records.claim(attempt, node)
            if claim and not claim.files:  # it has none to mix with
                continue
            if not (claim and lag) or apart > lag:
                return False
            if self._restarted_apart(attempt, claim.restarted):
                return False
        return True

    def _restarted_apart(self, attempt: Attempt, theirs: float) -> bool:
        """Whether only one of two nodes has just restarted, so the other may be of the old run."""
        first, second = sorted([theirs, self._times.restarted])
        others = (each for each in self._records.attempts if each.name != attempt.name)
        earlier = [each for each in others if each.header.began < attempt.header.began]
        has_saved_since = any(each.header.began > second for each in earlier)
        return not has_saved_since and any(
            each.is_complete and each.header.began > first for each in earlier
        )

    def _lag_allowed(self, attempt: Attempt) -> float:
        """A restart may leave no sign, but the job then needs as long again to reach the step."""
        name, began, alike = attempt.name, attempt.header.began, self.named_like(attempt.name)
        is_reused = self._times.tried > self._run_began
        if is_reused or any(each.is_complete for each in alike if each.name == name):
            return 0
        if not _STEP.search(name):
            # A number alone shows no step: a trainer may save as `resnet50` again and again.
            counts_saves = _COUNTER.fullmatch(name) or any(each.name != name for each in alike)
            # A counter may come round again, but only after another name.
            if not counts_saves or self._run[-1].name != name:
                return 0
        saves = [each.header.began for each in alike if each.header.began < began]
        trained = began - max([self._run_began, self._times.program, *saves])
        return min(max(trained / 2, _LEAST_LAG), _MOST_LAG)
