"""Telling a running mount in which order its files will be read."""

import asyncio
import json
import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO

from stager.destination.mount_status import MountStatus
from stager.errors import StagerError, UsageError
from stager.files import atomic_write
from stager.formats import refuse_newer
from stager.lists import ListBase, Pattern, Query
from stager.options import Options, query_of
from stager.progress import log
from stager.reading.index import Index
from stager.sources.name_lists import GivenNames, ListedNames, NameList, open_part
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.threads import in_thread

VERSION = 1
_POLL_SECONDS = 0.2


def send_order(status: MountStatus, paths: Iterable[str]) -> None:
    """Replace a mount's order, as its own user on its own machine. Otherwise raises OSError."""
    with atomic_write(status.order_file, mode=0o600, flush=False) as file:
        file.write(json.dumps({"version": VERSION, "paths": list(paths)}).encode())


def _state(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_ino, status.st_size


class Orders:
    """The order that a mount was given, and the files that may replace it."""

    def __init__(self, index: Index, sent_file: str) -> None:
        self._index = index
        self._first: Sequence[int] | None = None
        self._readers: dict[str, Callable[[str], Sequence[int]]] = {sent_file: self._read_sent}
        self._seen = {sent_file: _state(sent_file)}

    async def take(self, session: Session, subset: Subset, options: Options) -> None:
        """Read `--order`."""
        order, query = options.order, query_of(options)
        if not isinstance(order, str | os.PathLike):
            names = GivenNames(order, Query(strip_prefix=query.strip_prefix))
            self._first = await in_thread(self._locate, names, subset.base)
            return
        if str(options.files) != str(order):
            query = Query(strip_prefix=query.strip_prefix, encoding=query.encoding)

        def read(stream: BinaryIO) -> Sequence[int]:
            with stream:
                return self._locate(ListedNames([open_part("--order", stream)], query), subset.base)

        if os.path.isfile(place := os.path.expanduser(order)):
            path = os.path.abspath(place)
            self._readers[path] = lambda path: read(open(path, "rb"))  # noqa: SIM115
            self._seen[path] = _state(path)
        self._first = await in_thread(read, await session.open_file(place, subset.engine))

    async def follow(self, set_order: Callable[[Sequence[int]], None]) -> None:
        """A process that starts late catches up with the file that changed last."""
        if self._first is not None:
            set_order(self._first)
        while True:
            states = [(_state(path), path) for path in self._readers]
            for state, path in sorted((state, path) for state, path in states if state):
                if state != self._seen[path]:
                    self._seen[path] = state
                    try:
                        set_order(await in_thread(self._readers[path], path))
                    except (StagerError, OSError, ValueError) as error:
                        log.warning("The order stays as it was. %s is unusable: %s", path, error)
            await asyncio.sleep(_POLL_SECONDS)

    def _read_sent(self, path: str) -> Sequence[int]:
        with open(path, "rb") as file:
            order = json.load(file)
        refuse_newer("It", order["version"], VERSION)
        return self._positions(order["paths"])

    def _locate(self, names: NameList, base: ListBase) -> Sequence[int]:
        batches = (item for item in names.read(base) if not isinstance(item, Pattern))
        positions = self._positions(entry.path for batch in batches for entry in batch)
        if len(self._index) and not positions:
            raise UsageError("--order names no selected file. Write its names as for --files.")
        return positions

    def _positions(self, paths: Iterable[str]) -> Sequence[int]:
        """Names outside the selection are passed over, so all nodes can share one order."""
        return array("I", (at for at in map(self._index.find, paths) if at is not None))
