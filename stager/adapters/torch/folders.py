"""A dataset that is already on this node, staged or mounted."""

import contextlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stager.fuse import orders
from stager.fuse.status import MountStatus, read_status
from stager.progress import log
from stager.staging.folder import READY

_THREADS = 16


class LocalFolder:
    """`path` may lie below the top of the mount or the staged folder."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).resolve()
        self.mount: MountStatus | None = None
        self.shard: str | None = None  # set if it holds only a part of a dataset
        for top in (self.path, *self.path.parents):
            self.mount = read_status(top)
            shard = self.mount.shard if self.mount else _staged_shard(top)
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

    def announce(self, names: Iterable[str]) -> None:
        """Tell the mount in which order its files will be read."""
        assert self.mount is not None
        inside = "".join(f"{part}/" for part in self.path.relative_to(self.mount.mountpoint).parts)
        try:
            orders.send_order(self.mount, (inside + name for name in names))
        except OSError as error:
            log.warning(
                "Cannot tell the mount at %s this epoch's order (%s), so it will not fetch ahead. "
                "Mount as the user who trains, or with --fill.",
                *(self.mount.mountpoint, error.strerror),
            )


def _staged_shard(folder: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        shard: str | None = json.loads((folder / READY).read_bytes())["shard"]
        return shard
    return None
