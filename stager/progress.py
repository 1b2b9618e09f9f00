"""How far a transfer has come, and its display on stderr."""

import contextlib
import logging
import os
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from stager.units import format_duration, format_size

log = logging.getLogger("stager")
summary_log = logging.getLogger("stager.summary")  # apart, as the command prints its own

_REFRESH_SECONDS = 0.2
_LINE_SECONDS = 3.0
_RATE_SECONDS = 10.0
_SETTLING_SECONDS = 2.0  # the pace of the first moments says little of the rest
_BAR_COLUMNS = 17


@dataclass(frozen=True)
class Progress:
    """A moment of a transfer. Totals are None while unknown, and may be estimates."""

    files: int = 0  # staged, skipped or failed
    total_files: int | None = None
    bytes: int = 0  # transferred
    total_bytes: int | None = None
    failed: int = 0
    state: str = "running"  # or a word such as "waiting", "throttled" or "stalled"
    detail: str = ""
    arriving: int = 0  # bytes of unfinished replies, which `bytes` does not count yet


WAITING = Progress(state="waiting", detail="another run is using the folder")

ProgressOption = bool | Callable[[Progress], None]


@contextlib.asynccontextmanager
async def reporting(option: ProgressOption, read: Callable[[], Progress]) -> AsyncIterator[None]:
    """Pass `read()` to the user's callback or to the display, until the block ends."""
    import asyncio  # `--help` imports this module, and does without it

    from stager.threads import cancel_and_wait

    if not option:
        yield
        return
    display = Display()
    show = option if callable(option) else display.show

    async def refresh() -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            show(read())

    show(read())
    task = asyncio.create_task(refresh())
    try:
        yield
    finally:
        await cancel_and_wait(task)
        display.close()
    if callable(option):
        option(read())


def without_bar(option: ProgressOption) -> ProgressOption:
    """For work whose own output shows how far it is, and which a bar would only garble."""
    return option if callable(option) else False


class Pace:
    """The last few seconds of a transfer, from which its rate and time left are worked out."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, Progress]] = deque()

    def add(self, now: float, progress: Progress) -> None:
        samples = self._samples
        if samples:
            last = samples[-1][1]
            # Time spent listing or connecting is not part of the pace, nor is an earlier stage.
            had_bytes, has_bytes = (each.bytes + each.arriving > 0 for each in (last, progress))
            not_begun = not had_bytes and (has_bytes or not last.files)
            if not_begun or progress.bytes < last.bytes or progress.files < last.files:
                samples.clear()
        samples.append((now, progress))
        while now - samples[0][0] > _RATE_SECONDS:
            samples.popleft()

    @property
    def rate(self) -> float:
        """In bytes a second."""
        (then, earlier), (now, latest) = self._samples[0], self._samples[-1]
        moved = latest.bytes + latest.arriving - earlier.bytes - earlier.arriving
        return max(0, moved) / max(now - then, 1e-9)

    def describe(self, columns: int = sys.maxsize) -> str:
        """One line. Its least important parts are dropped until it fits in `columns`."""
        (then, earlier), (now, latest) = self._samples[0], self._samples[-1]
        elapsed = max(now - then, 1e-9)
        files = f"{latest.files:,}"
        if latest.total_files is not None:
            files += f"/{latest.total_files:,}"
        size = format_size(latest.bytes)
        if latest.total_bytes:
            size += f"/{format_size(max(latest.bytes, latest.total_bytes))}"
        left = seconds_left(earlier, latest, elapsed) if elapsed >= _SETTLING_SECONDS else None
        parts = {
            "state": "" if latest.state == "running" else latest.state,
            "files": f"{files} files",
            "size": size,
            "rate": f"{format_size(self.rate)}/s",
            "left": "" if left is None else f"{format_duration(left)} left",
            "failed": f"{latest.failed:,} failed" if latest.failed else "",
        }
        for least in ("rate", "size", "files", "left", "failed"):
            if len(line := ", ".join(filter(None, parts.values()))) <= columns:
                return line
            del parts[least]
        return parts["state"]


class Display:
    """A bar on a terminal or in a notebook; elsewhere a plain line every few seconds."""

    def __init__(self) -> None:
        self._pace = Pace()
        self._bar: Any = None
        self._line_at = monotonic()

    def show(self, progress: Progress) -> None:
        now = monotonic()
        self._pace.add(now, progress)
        with contextlib.suppress(OSError):  # a closed terminal must not end the transfer
            if sys.stderr.isatty() or "ipykernel" in sys.modules:
                self._draw(progress)
            elif now - self._line_at >= _LINE_SECONDS:
                self._line_at = now
                detail = f" ({progress.detail})" if progress.detail else ""
                print(f"stager: {self._pace.describe()}{detail}", file=sys.stderr, flush=True)

    def _draw(self, progress: Progress) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True)
        bar, columns = self._bar, _terminal_columns() - 1
        bar.bar_format = "{desc}"
        if share := _share_done(progress):
            bar.total, bar.n = 1, share
            if columns >= _BAR_COLUMNS + len(self._pace.describe()):
                bar.bar_format = "{percentage:3.0f}%|{bar:10}| {desc}"
            else:
                bar.bar_format = "{percentage:3.0f}% {desc}"
                columns -= len("100% ")
        bar.desc = self._pace.describe(columns)
        bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.close()


def _terminal_columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except (OSError, ValueError):  # a notebook
        return 120


def _share_done(progress: Progress) -> float:
    shares = [progress.files / progress.total_files] if progress.total_files else []
    if progress.total_bytes:
        shares.append(progress.bytes / progress.total_bytes)
    return min(1, sum(shares) / max(1, len(shares)))


def seconds_left(earlier: Progress, later: Progress, elapsed: float) -> float | None:
    """At the pace between the two moments: by bytes where their total is known, else by files."""
    if later.total_bytes and later.bytes > earlier.bytes:
        return max(0, later.total_bytes - later.bytes) * elapsed / (later.bytes - earlier.bytes)
    if later.total_files and later.files > earlier.files:
        return max(0, later.total_files - later.files) * elapsed / (later.files - earlier.files)
    return None
