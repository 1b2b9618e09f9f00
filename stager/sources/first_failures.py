"""Ends a run early when everything fails in a way that points at the command, not at a file."""

from collections.abc import Callable

from stager.errors import CredentialError, UsageError
from stager.sources.dataset import Dataset
from stager.sources.failures import Failure
from stager.store.base import Cause

MISSES_TO_STOP = 200
_MISSES_TO_EXPLAIN = 32
_REFUSALS = 16


class FirstFailures:
    """Watches a run's growing list of `failures`, and its count of `successes`."""

    def __init__(
        self, dataset: Dataset, failures: list[Failure], successes: Callable[[], int]
    ) -> None:
        self._dataset = dataset
        self._failures = failures
        self._successes = successes
        self._refusals = 0
        self._successes_at_refusal = 0
        self._explained = False

    async def check(self, cause: Cause) -> None:
        """Call after each failure."""
        successes = self._successes()
        if cause is Cause.FORBIDDEN:  # a role can also be taken away in mid-run
            self._refusals = 1 + (self._refusals if successes == self._successes_at_refusal else 0)
            self._successes_at_refusal = successes
            if self._refusals >= (MISSES_TO_STOP if successes else _REFUSALS):
                raise CredentialError(self._failures[-1].detail)
        if not successes and len(self._failures) >= _MISSES_TO_EXPLAIN:
            await self._check_misses()

    async def check_at_end(self) -> None:
        if not self._successes():
            for failure in self._failures:
                if failure.cause == Cause.FORBIDDEN:
                    raise CredentialError(failure.detail)
            await self._check_misses()

    async def _check_misses(self) -> None:
        dataset = self._dataset
        if dataset.names is None or dataset.manifest is not None:
            return
        first = self._failures[: 2 * MISSES_TO_STOP]
        missing = [failure.path for failure in first if failure.cause == Cause.NOT_FOUND]
        lead = f"None of the first {len(missing)} names tried is under {dataset.store.url}."
        if missing and not self._explained:
            from stager.sources.misses import likely_mistake

            self._explained = True
            if (mistake := await likely_mistake(dataset, missing)) and not self._successes():
                raise UsageError(f"{lead} {mistake}")
        if len(missing) >= MISSES_TO_STOP and not self._successes():
            raise UsageError(
                f"{lead} One is {missing[0]!r}. Names are relative to SOURCE and case-sensitive: "
                "check the prefix and --column. If the list is right, put a name that exists first."
            )
