"""The cache's room: how much there is, and which files go to make way.

A run is a command, a mount or a Python reader, with all its processes. It is known by the time at
which it opened the cache, and gives that time to each record that it uses. A file is idle if its
run has ended and no folder has a hard link to it. Idle files go first, the oldest before others.

When none is idle, the cache mostly keeps what it has. Otherwise a dataset that is larger than the
cache would push out each file just before the next epoch wants it.

The ledger counts the bytes in use. A process takes some credit from it at a time, and so need not
lock it for each file.
"""

import contextlib
import errno
import fcntl
import os
import random
import stat
import struct
import threading
import time
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stager.cache import views
from stager.cache.copying import Opened
from stager.cache.keys import BUCKETS, DATA
from stager.files import try_lock
from stager.units import GIB, MIB

DEFAULT_SIZE = 50 * GIB
_LEDGER = struct.Struct("<qd")
_LEDGER_PATIENCE_SECONDS = 2.0  # a process that holds its lock for longer has been stopped
_LARGEST_CREDIT = 32 * MIB
_SAMPLE, _LARGEST_SAMPLE = 256, 20_000  # files that are looked at to find some that can go
_ADMITTED_BY_CHANCE = 1 / 32
_SPARE_INODES = 16
_RECOUNT_SECONDS = 60.0
_FULL_SECONDS = 0.1  # for which a full cache is taken to stay full
_REST = 50  # times as long as a look through the files took, before the next
_TOUCHED_SLOTS = 1 << 19
_UNLIMITED = 1 << 62


class Item(NamedTuple):
    """A record, with its data file if it has one."""

    name: str
    run: int  # that used it last
    size: int  # on the disk, without `linked`
    linked: int  # bytes that a folder holds too
    changed: int

    def is_idle(self, running: set[int]) -> bool:
        return not self.linked and self.run not in running


class Ledger:
    """Its lock is held only to change the numbers, never while files are written or removed."""

    used: int  # bytes. A kill leaves it too high, until the files are counted again.
    recount_at: float

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._threads = threading.Lock()

    def close(self) -> None:
        with self._threads:
            fd, self._fd = self._fd, -1  # a late write must not find another file there
            os.close(fd)

    def read(self) -> tuple[int, float]:
        return _LEDGER.unpack(os.pread(self._fd, _LEDGER.size, 0).ljust(_LEDGER.size, b"\0"))

    @contextlib.contextmanager
    def editing(self, *, wait: bool = True) -> Iterator["Ledger"]:
        """Raises `BlockingIOError` if it is locked: at once or, with `wait`, after a while."""
        deadline = time.monotonic() + (_LEDGER_PATIENCE_SECONDS if wait else 0)
        while True:
            with self._threads:
                if self._fd < 0:  # work in the background may outlast the cache
                    raise OSError(errno.EBADF, "It is closed")
                if try_lock(self._fd):
                    try:
                        self.used, self.recount_at = self.read()
                        yield self
                        os.pwrite(self._fd, _LEDGER.pack(max(0, self.used), self.recount_at), 0)
                    finally:
                        fcntl.flock(self._fd, fcntl.LOCK_UN)
                    return
            if time.monotonic() >= deadline:
                raise BlockingIOError(0, "Another process holds its ledger")
            time.sleep(0.001)


def disk_use(status: os.stat_result) -> int:
    return status.st_blocks * 512


class Space:
    def __init__(self, folder: str, size: int | None, run: int | None) -> None:
        self.given_limit = size
        self.has_default_limit = True  # a fill is bound only by a size that was given
        self.admits_all = False  # where other processes count on finding what this one fetches
        self.keeps_free = 0  # bytes of the disk, for which even this run's files go
        self.fd = -1  # of the folder. Without one, nothing is found and nothing can be written.
        self.run = self._default = 0
        self._folder = folder
        self._page = 1
        self._credit = 0  # counted as used in the ledger, and not yet written
        self._evicting = threading.RLock()
        self._idle: list[Item] = []  # the next to go is last
        self._own: list[Item] = []
        self._had_own = True
        self._rest_until = self._full_until = 0.0
        self._recently_refused: OrderedDict[str, int] = OrderedDict()
        self._refused_bytes = self._full_for = 0
        if size == 0:
            return
        _make_private(folder)
        self._touched = array("q", [0]) * _TOUCHED_SLOTS
        self._ledger = Ledger(f"{folder}/ledger")
        self._run_lock = self._join(run or time.time_ns())
        self.fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._page = os.fstatvfs(self.fd).f_frsize
        # A run that gives no size does not throw away what a run with a larger one has kept.
        used = self.used
        self._default = max(used, min(DEFAULT_SIZE, (self.free_on_disk + used) // 2))

    def _join(self, run: int) -> int | None:
        """Hold the run's lock. A full disk goes without, so that it can still be cleaned."""
        try:
            lock = os.open(f"{self._folder}/runs/{run}", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.run = run
                return None
            raise
        while not try_lock(lock, fcntl.LOCK_SH):  # another process is looking at it
            time.sleep(0.001)
        os.utime(lock, ns=(run, run))
        if (rounded := os.fstat(lock).st_mtime_ns) != run:  # to what this filesystem can store
            os.close(lock)
            return self._join(rounded)
        self.run = run
        return lock

    def close(self) -> None:
        if not self.is_closed:
            self._return_credit()
            fd, self.fd = self.fd, -1
            os.close(fd)
            self._ledger.close()
            if self._run_lock is not None:
                os.close(self._run_lock)

    @property
    def is_closed(self) -> bool:
        return self.fd < 0

    @property
    def is_empty(self) -> bool:
        """A quick look. With hard links the ledger does not tell."""
        for bucket in range(0 if self.is_closed else BUCKETS):
            with contextlib.suppress(OSError), os.scandir(f"{self._folder}/{bucket}") as found:
                if any(found):
                    return False
        return True

    def is_running(self, run: int) -> bool:
        if run in (0, self.run):
            return run != 0
        with contextlib.suppress(OSError), Opened(f"runs/{run}", self.fd, os.O_RDWR) as lock:
            return not try_lock(lock)
        return False

    def runs(self) -> set[int]:
        """Those that have the cache open, this one included."""
        found = {int(name) for name in os.listdir(f"{self._folder}/runs") if name.isdecimal()}
        running = {self.run, *filter(self.is_running, found)}
        for run in found - running:
            if time.time_ns() - run > 60 * 10**9:  # a newer one may be about to be locked
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"runs/{run}", dir_fd=self.fd)
        return running

    def touch(self, record: int) -> None:
        """Mark a record as used by this run."""
        os.utime(record, ns=(self.run, self.run))

    def touch_once(self, name: str, record: int) -> None:
        """Like `touch`. Remembering most of the touched names spares a system call."""
        code = hash(name)
        if self._touched[code % _TOUCHED_SLOTS] != code:
            self._touched[code % _TOUCHED_SLOTS] = code
            self.touch(record)

    # How much room there is

    @property
    def limit(self) -> int:
        if self.given_limit is not None:
            return self.given_limit
        return self._default if self.has_default_limit else _UNLIMITED

    @property
    def free_on_disk(self) -> int:
        disk = os.fstatvfs(self.fd)
        if disk.f_files and disk.f_favail < _SPARE_INODES:  # tiny files use these up first
            return 0
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else _UNLIMITED  # some do not count

    @property
    def used(self) -> int:
        return 0 if self.is_closed else self._ledger.read()[0] - self._credit

    @property
    def room(self) -> int:
        """The bytes that can be added before any file has to go."""
        return self._room_beside(self.used)

    def _room_beside(self, used: int) -> int:
        if self.is_closed:
            return 0
        lowered = os.pread(self._run_lock, 20, 0) if self._run_lock is not None else b""
        return min(self.free_on_disk - self.keeps_free, int(lowered or self.limit) - used)

    def lower_limit(self, size: int) -> None:
        """For all the processes of this run, which find it in the run's file."""
        if size < self.limit and self._run_lock is not None:
            os.pwrite(self._run_lock, b"%20d" % max(0, size), 0)

    @property
    def capacity(self) -> int:
        """The most that it could hold, if all that it has were to go."""
        used = self.used  # read once, since another thread may be clearing files
        return self._room_beside(used) + used

    def cost(self, size: int) -> int:
        return -(-size // self._page) * self._page

    def reserve(self, name: str, cost: int, wait: bool = True) -> bool:
        """Count `cost` as used, if there can be room. Without `wait`, no file is removed."""
        if cost > self._credit:
            return self._make_room_and_spend(name, cost, wait)
        self._credit -= cost
        return True

    def release(self, size: int) -> None:
        """Count `size` bytes as free again or, if it is negative, as used."""
        self._credit += size
        if not 0 <= self._credit <= 2 * self._usual_credit:
            self._return_credit()

    @property
    def _usual_credit(self) -> int:
        return min(_LARGEST_CREDIT, self.limit // 256, self._default // 256)

    def _return_credit(self) -> None:
        with contextlib.suppress(OSError), self._ledger.editing() as ledger:
            credit, self._credit = self._credit, 0
            ledger.used -= credit

    def _spend(self, cost: int, wait: bool) -> bool:
        """Spend `cost` under the lock, so that no other thread counts on the same room."""
        with self._ledger.editing(wait=wait) as ledger:
            if (room := self.room) < cost:
                return False
            disk = os.fstatvfs(self.fd)  # tiny files must not spend the credit on the last inodes
            inodes = disk.f_favail // 64 if disk.f_files else _LARGEST_CREDIT
            more = min(room, cost + min(self._usual_credit, inodes * self._page)) - self._credit
            ledger.used += more
            self._credit += more - cost
        return True

    def _make_room_and_spend(self, name: str, cost: int, wait: bool) -> bool:
        if self.is_closed or cost > self.limit:
            return False
        is_full = cost >= self._full_for and time.monotonic() < self._full_until
        may_have_room = self.admits_all or not is_full
        if may_have_room and self._spend(cost, wait):
            return True
        if not wait:
            return False
        with self._evicting:
            if may_have_room:
                while self.free(cost + self._usual_credit - self.room):
                    if self._spend(cost, wait):
                        return True
                if self._spend(cost, wait):  # a recount, or another thread, has made room
                    return True
                self._full_for, self._full_until = cost, time.monotonic() + _FULL_SECONDS
            if self.keeps_free:
                self.free(self.keeps_free - self.free_on_disk, own=True)
            if not self._own or not self._may_displace(name, cost):
                return False
            self.free(cost - self.room, own=True, spare=name)
            return self._spend(cost, wait)

    def _may_displace(self, name: str, cost: int) -> bool:
        """Whether this run's own files go for this one: if it was just refused, or by chance."""
        if self.admits_all or name in self._recently_refused:
            return True
        self._recently_refused[name] = cost
        self._refused_bytes += cost
        while self._refused_bytes > min(self.limit, DEFAULT_SIZE) // 4:
            self._refused_bytes -= self._recently_refused.popitem(last=False)[1]
        return random.random() < _ADMITTED_BY_CHANCE

    # Removing files

    def remove(self, name: str, *, linked_too: bool = False) -> int:
        """Remove a record and its data file. Returns the bytes by which the cache has shrunk."""
        freed = 0
        for each in (name, name + DATA):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(each, dir_fd=self.fd)
                os.unlink(each, dir_fd=self.fd)
                freed += disk_use(status) if status.st_nlink == 1 or linked_too else 0
        self.release(freed)
        return freed

    def free(self, wanted: int, *, own: bool = False, spare: str = "") -> int:
        """Remove idle files, and then this run's `own`, until `wanted` bytes are gone."""
        freed = 0
        with self._evicting:
            while freed < wanted:
                if not (self._idle or (own and self._own)):
                    self._look_for_victims(own)
                if not (victims := self._idle or (self._own if own else [])):
                    break
                if spare.startswith((item := victims.pop()).name):
                    self._had_own = bool(victims)  # a large file must not drop its own blocks
                else:
                    freed += self.remove_if_untouched(item)
        return freed

    def remove_if_untouched(self, item: Item) -> int:
        with contextlib.suppress(FileNotFoundError):  # a data file may have lost its record
            if os.lstat(item.name, dir_fd=self.fd).st_mtime_ns != item.run:
                return 0
        return self.remove(item.name)

    def _look_for_victims(self, own: bool) -> None:
        started = time.monotonic()
        wants_own = (own or self.admits_all) and self._had_own and not self._own
        if started < self._rest_until and not wants_own:
            return
        self.tidy()
        runs, seen = self.runs(), 0
        idle: list[Item] = []
        self._own = []
        for bucket in random.sample(range(BUCKETS), BUCKETS):
            for item in self.items([bucket]):
                seen += 1
                if item.is_idle(runs):
                    idle.append(item)
                elif not item.linked and item.run == self.run:
                    self._own.append(item)
            if len(idle) >= _SAMPLE or seen >= _LARGEST_SAMPLE:
                break
        random.shuffle(idle)  # not by age within one run, whose oldest file is wanted next
        idle.sort(key=lambda item: item.run)
        if self.admits_all:
            self._own.sort(key=lambda item: -item.changed)
            del self._own[: len(self._own) // 2]  # the newer ones may not have been read yet
        self._idle = idle[len(idle) // 4 :: -1]  # the oldest quarter
        self._had_own = bool(self._own)
        if not idle:
            self._rest_until = started + _REST * (time.monotonic() - started)

    def items(self, buckets: Iterable[int] = range(BUCKETS)) -> Iterator[Item]:
        for bucket in buckets:
            found = {}
            with contextlib.suppress(FileNotFoundError):
                for name in os.listdir(f"{self._folder}/{bucket}"):
                    with contextlib.suppress(FileNotFoundError):
                        found[name] = os.lstat(f"{bucket}/{name}", dir_fd=self.fd)
            for name in {name.removesuffix(DATA) for name in found}:
                files = [found[each] for each in (name, name + DATA) if each in found]
                linked = disk_use(files[-1]) if files[-1].st_nlink > 1 else 0
                size = sum(map(disk_use, files)) - linked
                run, changed = files[0].st_mtime_ns, files[0].st_ctime_ns
                yield Item(f"{bucket}/{name}", run, size, linked, changed)

    def settle(self) -> None:
        """Clear what earlier runs left, and come within a given limit, in the background."""

        def work() -> None:
            with contextlib.suppress(OSError):
                self.tidy()
                if self.given_limit:
                    self.free(-self.room)

        if not self.is_closed:
            threading.Thread(target=work, name="stager", daemon=True).start()

    def tidy(self) -> None:
        """Remove unused views. Now and then, count again what kills and links have upset."""
        self.clear_views()
        with self._ledger.editing() as ledger:
            if is_due := ledger.recount_at < time.time():
                ledger.recount_at = time.time() + _RECOUNT_SECONDS  # so that only this one counts
        if is_due:
            self.recount()

    def recount(self) -> None:
        before, started = self._ledger.read()[0], time.time()
        used = self._credit + sum(item.size for item in self.items()) + self.bytes_in_views()
        with self._ledger.editing() as ledger:
            ledger.used = used + max(0, ledger.used - before)  # others may have added some
            now = time.time()
            ledger.recount_at = now + max(_RECOUNT_SECONDS, _REST * (now - started))

    def bytes_in_views(self) -> int:
        return views.total_size(self._folder)

    def clear_views(self) -> None:
        views.clear(self._folder, self.release)


def _make_private(folder: str) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(0, f"{os.path.basename(folder)} there belongs to another user")
    if status.st_mode & 0o077:
        os.chmod(folder, 0o700)
    if not os.path.isdir(f"{folder}/{BUCKETS - 1}"):
        for name in ("runs", "views", *range(BUCKETS)):
            os.makedirs(f"{folder}/{name}", exist_ok=True)
