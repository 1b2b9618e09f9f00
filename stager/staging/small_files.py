"""Making the attempts that have no task: small files are asked for, and landed many at a time."""

import hashlib
from functools import partial
from typing import Any

from stager.engine.watchdog import Direct
from stager.engine.workers import in_task
from stager.staging.landing import FileRange, FileSink, RangeWriter, WholeFile
from stager.store.base import Gathered, Get, OpenSmallGets
from stager.store.content import encode_md5


class SmallFiles:
    """`start` is a `Handler`'s shortcut. It runs in the main process or in a worker."""

    def __init__(self, writer: RangeWriter, open_gets: OpenSmallGets) -> None:
        self._writer = writer
        self._start_get = open_gets(self._land)

    def start(self, attempts: list[Direct]) -> list[Direct]:
        if self._start_get is None:
            return attempts
        others = []
        for attempt in attempts:
            signer, delivery = attempt.args
            may_be_small = type(delivery) is FileRange and delivery.opening
            if may_be_small and (abort := self._start_get(signer, delivery.read, attempt)):
                attempt.cancel = abort
            else:
                others.append(attempt)
        return others

    def _land(self, gets: list[Gathered]) -> None:
        plain: list[Gathered] = []
        files: list[WholeFile] = []
        for get in gets:
            if get.rest is not None:
                self._finish_in_task(get.traffic, get.rest)
            elif get.properties is None:
                get.traffic.done(get.traffic, None)
            elif file := self._checked(get):
                plain.append(get)
                files.append(file)
            else:
                self._land_alone(get)
        batch_size = self._writer.batch_size
        for first in range(0, len(files), batch_size):
            some = slice(first, first + batch_size)
            self._land_together(plain[some], files[some])

    def _checked(self, get: Gathered) -> WholeFile | None:
        """None if it is unsound, or is to land alone, where it is checked as it is written."""
        assert get.properties is not None
        writer, (size, etag, stored_md5, *_) = self._writer, get.properties
        path, origin, _, _, pinned_size, pinned_md5 = get.traffic.args[1]
        writer.received += size
        if not writer.lands_batches or writer.disk.wants_thread(size):
            return None
        if pinned_size not in (None, size):
            return None
        if (md5 := pinned_md5 or stored_md5) and writer.checksum:
            found = hashlib.md5(usedforsecurity=False)
            for chunk in get.chunks:
                found.update(chunk)
            if encode_md5(found.digest()) != md5:
                return None
        return path, get.chunks, size, origin, etag, md5 or ""

    def _land_together(self, gets: list[Gathered], files: list[WholeFile]) -> None:
        writer, landed = self._writer, 0
        if not writer.disk.wants_thread(0):  # the batch before may have found the disk slow
            size = sum([file[2] for file in files])
            try:
                landed = writer.disk.run_here(size, len(files), writer.land_all, files)
            except Exception:  # each will meet it again, and be heard
                landed = 0
        for get in gets[:landed]:
            get.traffic.done(get.traffic, get.properties)
        for get in gets[landed:]:
            self._land_alone(get)

    def _land_alone(self, get: Gathered) -> None:
        attempt, properties = get.traffic, get.properties
        assert properties is not None
        write = FileSink(self._writer, attempt.args[1]).write_whole
        outcome: Any = properties
        try:
            writing = self._writer.disk.run(properties.size, write, properties, get.chunks)
        except Exception as error:
            outcome, writing = error, None
        if writing is None:
            attempt.done(attempt, outcome)
        else:
            writing.add_done_callback(
                lambda _: attempt.done(attempt, writing.exception() or properties)
            )

    def _finish_in_task(self, attempt: Direct, rest: Get) -> None:
        abort = attempt.cancel
        task = in_task(attempt, partial(attempt.args[1].land, self._writer, rest))
        task.add_done_callback(lambda _: abort())  # it may have been cancelled before it began
        attempt.cancel = task.cancel
