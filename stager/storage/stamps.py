"""Telling whether a local file has changed, without reading it.

A write sets a file's times from a clock that moves in ticks, so two writes within one tick leave
the same stamp. A stamp proves something only if it was already older than a tick when the reading
began: any later write then gets a later time. The change time is part of it because no program
can set that back, as `cp -p` and `rsync` do with the modification time.
"""

import os
import time
from typing import NamedTuple

_SECOND = 10**9
_FINE_TICK = 0.25  # far above the kernel's, so that a writer's short pauses are waited out too
_COARSE_TICK = 2.25  # for filesystems that keep whole seconds, or even ones


class Stamp(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int
    inode: int
    device: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(
            status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_dev
        )

    def grew_from(self, earlier: "Stamp") -> bool:
        return self.inode == earlier.inode and self.size > earlier.size

    def seconds_to_settle(self, now: float | None = None) -> float:
        """How long from now until a write must show in the stamp. Zero if it already would."""
        tick = _FINE_TICK if self.changed_ns % _SECOND else _COARSE_TICK
        age = (now or time.time()) - self.changed_ns / _SECOND
        # A file server's clock may run ahead of ours. A tick from now is then soon enough.
        return max(0, min(tick, tick - age))
