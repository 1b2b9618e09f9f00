"""Whether a failed request is tried again, and when. Plain code that is handed the time."""

import math
import random
from dataclasses import dataclass

from stager.errors import CredentialError, UnavailableError
from stager.storage.base import Cause, RequestError

PATIENCE_SECONDS = 90.0
_FIRST_CONTACT_SECONDS = 12.0  # a host that has never answered is more likely a mistake
_FIRST_DELAY = 0.05
_LONGEST_DELAY = 5.0
_LONGEST_LONE_DELAY = 0.3  # a few requests burden nobody, and a run may be waiting for just them
_OUTAGE_STREAK = 8
_MAX_CHECKSUM_ATTEMPTS = 3
_NOBODYS_FAULT = (Cause.THROTTLED, Cause.UNREACHABLE, Cause.CREDENTIALS)
_PASSING = (*_NOBODYS_FAULT, Cause.SERVER_ERROR, Cause.NETWORK, Cause.STALLED)


@dataclass(eq=False)
class History:
    """One request's failures so far."""

    since: float
    failures: int = 0
    corruptions: int = 0
    reissues: int = 0  # attempts that were given up because they hung

    @property
    def is_fresh(self) -> bool:
        """A blob that is refused again and again says little about the others."""
        return self.failures < 3


class RetryPolicy:
    """A request is tried for `patience` seconds, however many attempts that takes.

    One that is only throttled, or cannot connect, waits for as long as others are answered.
    """

    def __init__(self, patience: float | None = None) -> None:
        self.answered_at: float | None = None
        self.streak = 0  # requests that have begun to fail since the last answer
        self.patience = PATIENCE_SECONDS if patience is None else patience

    @property
    def in_outage(self) -> bool:
        return self.streak >= _OUTAGE_STREAK

    def others_answered(self, at: float | None) -> None:
        """Another process of this operation had its latest answer then."""
        if at is not None and at > (self.answered_at or 0):
            self.answered_at, self.streak = at, 0

    def delay(
        self, now: float, error: RequestError, history: History, others: float = math.inf
    ) -> float:
        """Seconds until the next attempt, for which `others` wait too. Raises if there is none."""
        if error.cause not in _PASSING:
            self.answered_at, self.streak = now, 0
            history.corruptions += 1
            if error.cause is Cause.CHECKSUM and history.corruptions < _MAX_CHECKSUM_ATTEMPTS:
                return 0
            raise error
        if not history.failures:
            self.streak += 1
        history.failures += 1
        left = self._time_left(now, error, history)
        longest = _LONGEST_DELAY
        if others < _OUTAGE_STREAK and self.answered_at is not None:
            # Once storage answers nobody, even a few requests back off exponentially.
            longest = min(longest, max(_LONGEST_LONE_DELAY, (now - self.answered_at) / 2))
        backoff = min(longest, _FIRST_DELAY * 1.5 ** min(history.failures - 1, 20))
        return error.retry_after + min(left, backoff * random.uniform(0.5, 1))

    def _time_left(self, now: float, error: RequestError, history: History) -> float:
        """Raises if there is none: `error` if only this request is lost, else a `StagerError`."""
        since, patience = history.since, self.patience
        if error.cause in _NOBODYS_FAULT or self.in_outage:
            since = max(since, self.answered_at or 0)
        if error.cause in _NOBODYS_FAULT:  # nor does that time count against a later failure
            history.since = since
        if error.cause is Cause.UNREACHABLE and self.answered_at is None:
            patience = min(patience, _FIRST_CONTACT_SECONDS)
        if now < since + patience:
            return since + patience - now
        if error.cause is Cause.CREDENTIALS:
            raise CredentialError(error.detail)
        never_served = error.cause is Cause.THROTTLED and self.answered_at is None
        if self.in_outage or never_served or error.cause is Cause.UNREACHABLE:
            raise UnavailableError(
                f"Storage served nothing for {now - since:.0f} s. {error.detail}"
            )
        raise error
