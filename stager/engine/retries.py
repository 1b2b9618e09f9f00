"""Whether a failed request is tried again, and when. Plain code that is handed the time."""

import random
from dataclasses import dataclass

from stager.errors import CredentialError, UnavailableError
from stager.store.base import Cause, RequestError

MAX_ATTEMPTS = 8
PATIENCE_SECONDS = 90.0
_FIRST_CONTACT_SECONDS = 12.0  # a host that has never answered is more likely a mistake
_FIRST_DELAY = 0.1
_LONGEST_DELAY = 5.0
_OUTAGE_STREAK = 8
_MAX_CHECKSUM_ATTEMPTS = 3
_NOBODYS_FAULT = (Cause.THROTTLED, Cause.UNREACHABLE, Cause.CREDENTIALS)
_PASSING = (*_NOBODYS_FAULT, Cause.SERVER_ERROR, Cause.NETWORK, Cause.STALLED, Cause.CHECKSUM)


@dataclass
class History:
    """One request's failures so far."""

    since: float
    failures: int = 0
    attempts_used: int = 0
    corruptions: int = 0


class RetryPolicy:
    """Judges each failure against how the whole run is doing.

    A request uses up attempts only on failures that seem to be its own. While storage throttles
    or is down, requests wait, until nothing at all has been answered for `patience` seconds.
    """

    def __init__(self, patience: float = PATIENCE_SECONDS) -> None:
        self.answered_at: float | None = None
        self.streak = 0  # requests that have begun to fail since the last answer
        self._patience = patience

    @property
    def in_outage(self) -> bool:
        return self.streak >= _OUTAGE_STREAK

    def delay(self, now: float, error: RequestError, history: History) -> float:
        """Seconds until the next attempt. Raises when there is to be none."""
        cause = error.cause
        if cause not in _PASSING or cause is Cause.CHECKSUM:
            self.answered_at, self.streak = now, 0
            history.corruptions += 1
            if cause is not Cause.CHECKSUM or history.corruptions >= _MAX_CHECKSUM_ATTEMPTS:
                raise error
            return 0
        self.streak += not history.failures
        history.failures += 1
        if cause in _NOBODYS_FAULT or self.in_outage:
            self._check_patience(now, error, history)
        else:
            history.attempts_used += 1
            waited_out = cause is Cause.STALLED and now - history.since > self._patience / 2
            if history.attempts_used >= MAX_ATTEMPTS or waited_out:
                raise error
        backoff = min(_LONGEST_DELAY, _FIRST_DELAY * 2 ** min(history.failures - 1, 10))
        return error.retry_after + backoff * random.uniform(0.5, 1)

    def _check_patience(self, now: float, error: RequestError, history: History) -> None:
        silent = now - max(self.answered_at or 0, history.since)
        never_reached = self.answered_at is None and error.cause is Cause.UNREACHABLE
        if silent < min(self._patience, _FIRST_CONTACT_SECONDS if never_reached else silent + 1):
            return
        if error.cause is Cause.CREDENTIALS:
            raise CredentialError(error.detail)
        others_passed = self.answered_at is not None and not self.in_outage
        if error.cause is Cause.THROTTLED and others_passed:
            raise error
        raise UnavailableError(f"Storage served nothing for {silent:.0f} s. {error.detail}")
