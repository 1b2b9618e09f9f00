"""Attempts in the log: every one at DEBUG, and a sample of the failed ones at INFO.

A line holds the blob's address and the range. Queries and headers, where secrets travel, stay out.
"""

import logging
from collections.abc import Awaitable
from time import monotonic
from typing import Any, TypeVar

from stager.storage.base import Cause, Read, RequestError

T = TypeVar("T")

log = logging.getLogger("stager.requests")

_SAMPLE_SECONDS = 1.0
_told_at: dict[Cause, float] = {}


async def logged(attempt: Awaitable[T], url: str, action: Any, args: tuple[Any, ...]) -> T:
    """Await `attempt`, which is `action` called with `args` on the store at `url`."""
    started = monotonic()
    try:
        result = await attempt
    except RequestError as error:
        now, level = monotonic(), logging.DEBUG
        if now - _told_at.get(error.cause, -_SAMPLE_SECONDS) >= _SAMPLE_SECONDS:
            _told_at[error.cause], level = now, logging.INFO
        if log.isEnabledFor(level):
            what = _describe(url, action, args)
            log.log(level, "%s: %s after %.3f s. %s", what, error.cause, now - started, error)
        raise
    if log.isEnabledFor(logging.DEBUG):
        log.debug("%s: done in %.3f s.", _describe(url, action, args), monotonic() - started)
    return result


def _describe(url: str, action: Any, args: tuple[Any, ...]) -> str:
    for read in args:
        if isinstance(read, Read):
            return f"get {url}{read.name}, up to {read.length:,} bytes from {read.offset:,}"
    name = next((arg for arg in args if isinstance(arg, str)), "")
    return f"{getattr(action, '__name__', 'request').strip('_').replace('_', ' ')} {url}{name}"
