"""Ends a run early when everything fails in a way that points at the command, not at a file."""

from stager.errors import CredentialError, UsageError
from stager.sources.dataset import Dataset
from stager.staging.tally import Tally
from stager.store.base import Cause

_REFUSALS = 16
_MISSES_TO_EXPLAIN = 32
_MISSES_TO_STOP = 200


class FirstFailures:
    def __init__(self, dataset: Dataset, tally: Tally) -> None:
        self._dataset = dataset
        self._tally = tally
        self._refusals = 0
        self._staged_at_refusal = 0
        self._explained = False

    async def check(self, cause: Cause) -> None:
        """Call after each failure."""
        tally = self._tally
        if cause is Cause.FORBIDDEN:  # a role can also be taken away in mid-run
            self._refusals = 1 + (self._refusals if tally.staged == self._staged_at_refusal else 0)
            self._staged_at_refusal = tally.staged
            if self._refusals >= (_MISSES_TO_STOP if tally.staged else _REFUSALS):
                raise CredentialError(tally.failures[-1].detail)
        if not tally.staged and len(tally.failures) >= _MISSES_TO_EXPLAIN:
            await self.check_misses()

    async def check_at_end(self) -> None:
        if not self._tally.staged:
            for failure in self._tally.failures:
                if failure.cause == Cause.FORBIDDEN:
                    raise CredentialError(failure.detail)
            await self.check_misses()

    async def check_misses(self) -> None:
        dataset = self._dataset
        if dataset.names is None or dataset.manifest is not None:
            return
        first = self._tally.failures[: 2 * _MISSES_TO_STOP]
        missing = [failure.path for failure in first if failure.cause == Cause.NOT_FOUND]
        lead = f"None of the first {len(missing)} names tried is under {dataset.store.url}."
        if missing and not self._explained:
            from stager.sources.misses import likely_mistake

            self._explained = True
            if (mistake := await likely_mistake(dataset, missing)) and not self._tally.staged:
                raise UsageError(f"{lead} {mistake}")
        if len(missing) >= _MISSES_TO_STOP and not self._tally.staged:
            raise UsageError(
                f"{lead} One is {missing[0]!r}. Names are relative to SOURCE and case-sensitive: "
                "check the prefix and --column. If the list is right, put a name that exists first."
            )
