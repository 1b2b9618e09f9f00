"""Reading a staged folder or a mount, which needs no cache and no connection."""

import contextlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from stager.destination.folder import READY
from stager.fuse import orders
from stager.fuse.status import MountStatus, read_status
from stager.progress import log

_THREADS = 16


class LocalFolder:
    """`path` may lie below the top of the mount or the staged folder."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).resolve()
        self.mount: MountStatus | None = None
        self.shard: str | None = None  # set if it holds only a part of a dataset
        for top in (self.path, *self.path.parents):
            self.mount = read_status(top)
            marker = {} if self.mount else _marker(top)
            shard = self.mount.shard if self.mount else marker.get("shard")
            if self.mount or shard:
                self.shard = None if shard == "0/1" else shard
                break

    def read(self, names: list[str]) -> list[bytes]:
        if self.mount is None or self.mount.fill == "bound" or len(names) == 1:
            return list(map(self._read_one, names))
        with ThreadPoolExecutor(_THREADS) as threads:  # each read may wait for storage
            return list(threads.map(self._read_one, names))

    def _read_one(self, name: str) -> bytes:
        with open(f"{self.path}/{name}", "rb", buffering=0) as file:
            return file.readall()

    @cached_property
    def prefix(self) -> str:
        """What the mount puts before this folder's names."""
        assert self.mount is not None
        return "".join(f"{part}/" for part in self.path.relative_to(self.mount.mountpoint).parts)


def announce_order(files: Iterable[tuple[LocalFolder, str]]) -> None:
    """Tell each mount in which order its files will be read."""
    mounts: dict[str, tuple[MountStatus, list[str]]] = {}
    for folder, name in files:
        assert folder.mount is not None
        _, names = mounts.setdefault(folder.mount.mountpoint, (folder.mount, []))
        names.append(folder.prefix + name)
    for mount, names in mounts.values():
        try:
            orders.send_order(mount, names)
        except OSError as error:
            log.warning(
                "Cannot tell the mount at %s this epoch's order (%s), so it will not fetch ahead. "
                "Mount as the user who trains, or with --fill.",
                *(mount.mountpoint, error.strerror),
            )


def _marker(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / READY).read_bytes()))
    return {}
