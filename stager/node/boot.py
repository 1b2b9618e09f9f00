"""What a node that has just started needs: patience, the right disk, and a word to systemd."""

import asyncio
import contextlib
import os
import random
import socket
from collections.abc import Iterator
from time import monotonic

from stager.errors import CredentialError, DiskError, StagerError, UnavailableError
from stager.staging.report import Report
from stager.storage.base import Cause, RejectedError

_LONGEST_PAUSE = 30.0
# A new role reaches Azure's servers one by one, so some files may be refused while others pass.
_MAY_PASS = (
    Cause.FORBIDDEN,
    Cause.CREDENTIALS,
    Cause.UNREACHABLE,
    Cause.NETWORK,
    Cause.STALLED,
    Cause.THROTTLED,
    Cause.SERVER_ERROR,
)


def passing_trouble(error: StagerError | None, report: Report | None) -> str | None:
    """What went wrong in an attempt, if late DNS, a late identity or a late role could be why."""
    if isinstance(error, RejectedError):
        return None
    if error is not None:
        return str(error) if isinstance(error, CredentialError | UnavailableError) else None
    failures = report.failures if report else []
    return next((failure.detail for failure in failures if failure.cause in _MAY_PASS), None)


def pauses(until: float) -> Iterator[float]:
    """Seconds to rest before each further attempt. The last attempt starts at `until`."""
    longest = 1.0
    while (left := until - monotonic()) > 0:
        yield min(left, longest * random.uniform(0.5, 1))
        longest = min(2 * longest, _LONGEST_PAUSE)


async def sleep_until(moment: float) -> None:
    await asyncio.sleep(max(0, moment - monotonic()))


def require_mount(path: str, volume: bool | str) -> None:
    """Refuse a `path` that would fill the OS disk."""
    if isinstance(volume, str):
        if not os.path.ismount(os.path.realpath(volume)):
            raise DiskError(
                f"No volume is mounted at {volume}, so {path} would fill the OS disk. "
                "Mount the volume first, or remove require_mount."
            )
    elif volume:
        existing = os.path.realpath(path)
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        if os.stat(existing).st_dev == os.stat("/").st_dev:
            raise DiskError(
                f"{path} is on the OS disk. Mount its volume first, or remove require_mount."
            )


def current_umask() -> int:
    os.umask(mask := os.umask(0o077))  # it can be read only by setting it
    return mask


@contextlib.contextmanager
def umask(octal: str | None) -> Iterator[None]:
    """Without a config's own, the caller's holds."""
    before = os.umask(current_umask() if octal is None else int(octal, 8))
    try:
        yield
    finally:
        os.umask(before)


def notify(status: str, *, ready: bool = False) -> None:
    """Tell systemd, if it started this process. One line only, since each line is an order."""
    if not (address := os.environ.get("NOTIFY_SOCKET", "")).startswith(("/", "@")):
        return
    message = f"STATUS={' '.join(status.split())[:500]}"
    if ready:
        message += "\nREADY=1"
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.settimeout(5 if ready else 0)
        channel.sendto(
            message.encode(errors="replace"), address if address[0] == "/" else f"\0{address[1:]}"
        )
