"""Bringing all of a mount's files into the cache, and `--fill`'s plain folder that replaces it."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from stager.cache.copying import NEW_FILE, READ_ONLY
from stager.cache.keys import SMALL_FILE
from stager.cache.views import View
from stager.destination.mount_status import MOUNT_ATTRIBUTE, MountStatus, as_label
from stager.errors import DiskError, StagerError, UnavailableError
from stager.progress import log
from stager.reading.fuse import mount_table
from stager.reading.fuse.launching import MountRequest
from stager.reading.fuse.protocol import MODE, Inodes
from stager.reading.reader import RETRY_SECONDS, Reader
from stager.storage.base import Cause
from stager.threads import in_thread
from stager.units import format_size, plural

_ROUNDS = 3  # for files that arrive damaged


class Fill:
    def __init__(
        self, mount: MountRequest, reader: Reader, inodes: Inodes, status: Callable[[], MountStatus]
    ) -> None:
        self.state = "running" if mount.options.fill else "off"
        self.error: str | None = None
        self._mountpoint, self._options = mount.mountpoint, mount.options
        self._reader = reader
        self._inodes = inodes
        self._status = status
        self._needed = 0  # bytes of the cache
        reader.cache.space.has_default_limit = not mount.options.fill

    async def run(self, total_bytes: int) -> bool:
        """With `--fill` at once, and otherwise as an epoch calls for it. False if it gave up."""
        reader = self._reader
        layers = mount_table.own_layers(self._mountpoint)
        if self._options.fill and any(layer.is_copy for layer in layers):
            self.state = "bound"  # by this process's predecessor
            return True
        try:
            self._needed = reader.weigh(total_bytes)
            if not reader.ahead.fits:  # before the first wait, so that the command can still tell
                raise self._no_room(f"can hold {format_size(reader.cache.space.capacity)}")
            if self._options.fill:
                await self._fill_and_bind()
            else:
                await reader.fill([], on_demand=True)  # which waits for an epoch to begin
                await self._fetch(reader.index.stored_positions)
            return True
        except (StagerError, OSError) as error:
            if self._options.fill:
                self.error = str(error)
                log.warning("Not filling, so files are fetched as they are read. %s", error)
            return False
        finally:
            if self.state == "running":
                self.state = "failed"

    def _no_room(self, problem: str) -> DiskError:
        self._reader.cache.space.has_default_limit = True
        return DiskError(
            f"The files take {format_size(self._needed)}, and the cache {problem}. "
            "Unmount, and then raise --cache-size or choose a --cache-dir on a larger disk."
        )

    async def _fetch(self, positions: Sequence[int]) -> None:
        """It outlasts an outage."""
        reader = self._reader
        if self._needed > reader.cache.space.room:
            await in_thread(self._not_cached, positions)  # so that none makes way for the rest
        while True:
            try:
                await reader.fill(positions, on_demand=not self._options.fill)
                break
            except UnavailableError as error:
                log.warning("The fill waits for storage. %s", error)
                await asyncio.sleep(RETRY_SECONDS)
        if not reader.ahead.fits:
            raise self._no_room("is full of files that are in use")

    def _not_cached(self, positions: Iterable[int]) -> list[int]:
        """The cache keeps the others for this run."""
        reader = self._reader

        def is_cached(position: int) -> bool:
            if (size := reader.index.size(position)) is None or position in reader.failures.corrupt:
                return False
            return not size or reader.cache.has(reader.blocks.file(position).key)

        return [position for position in positions if not is_cached(position)]

    async def _fill_and_bind(self) -> None:
        view, refusal = await in_thread(View, self._reader.cache.folder), None
        try:
            await in_thread(self._bind, view.path, None)  # a trial, before any file is copied
        except OSError as error:
            refusal = error
        if lacking := await self._fill(None if refusal else view):
            absent, allowed = self._status().absent, self._options.allow_missing
            if lacking == absent and allowed and allowed.covers(absent, len(self._reader.index)):
                self.state = "complete"  # not bound, since a plain folder would list fewer names
                return
            self.error = (
                f"The fill lacks {plural(lacking, 'file')}. To retry, unmount and mount again."
            )
            log.warning("%s", self.error)
            return
        if refusal is None:
            binding = asyncio.ensure_future(in_thread(self._bind, view.path, self._mountpoint))
            try:
                await asyncio.shield(binding)
            except OSError as error:
                refusal = error
            finally:
                await asyncio.wait([binding])  # an unmount must not overtake it
        self.state = "complete" if refusal else "bound"
        if refusal:
            log.info(
                "Filled, but reads still pass through FUSE: cannot bind (%s).", refusal.strerror
            )
        else:
            log.info("Filled. Reads now go straight to the disk.")

    async def _fill(self, view: View | None) -> int:
        """Returns how many files are lacking. The view is made only once the cache has them all."""
        reader, failures = self._reader, self._reader.failures.latest
        unplaced = wanted = lacking = reader.index.stored_positions
        for _ in range(_ROUNDS):
            await self._fetch(wanted)
            for position in (lacking := await in_thread(self._not_cached, unplaced)):
                if (reader.index.size(position) or 0) > SMALL_FILE:  # it may be being compared
                    await reader.checks.finish(reader.blocks.file(position))
            lacking = await in_thread(self._not_cached, lacking)
            if view is not None and not lacking:
                unplaced = lacking = await in_thread(self._place, unplaced, view)
            wanted = [
                at for at in lacking if at not in failures or failures[at].cause is Cause.CHECKSUM
            ]
            if not wanted:
                break
        reader.ahead.filled = len(reader.index) - len(lacking)
        return len(lacking)

    def _place(self, positions: Sequence[int], view: View) -> list[int]:
        """Copy the files, or move them where two copies do not fit. Returns the damaged ones."""
        reader, cache, hard_links = self._reader, self._reader.cache, self._options.hard_links
        size = sum(cache.space.cost(reader.index.size(position) or 0) for position in positions)
        moves = not hard_links and size > cache.space.room
        # Equal files of a published dataset share a blob, which must stay until the last is placed.
        users = Counter(reader.blocks.file(position).key.name for position in positions if moves)
        if not hard_links:
            view.grow(size)
            cache.space.release(-size)
        damaged, made = [], {""}

        def make_folders(path: str) -> None:
            if (parent := path.rpartition("/")[0]) not in made:
                make_folders(parent)
                os.makedirs(f"{view.path}/{parent}", exist_ok=True)
                os.chmod(parent, MODE, dir_fd=top)  # whatever the umask, for --allow-other
                made.add(parent)

        top = os.open(view.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for position in positions:
                _, entry, key, *_ = reader.blocks.file(position)
                make_folders(entry.path)
                if not key.size:
                    os.close(os.open(entry.path, NEW_FILE, dir_fd=top))
                    is_placed = True
                elif moves and users[key.name] == 1:
                    is_placed = cache.move_out(key, entry.path, top)
                else:
                    is_placed = cache.copy_out(key, entry.path, top, hard_link=hard_links)
                    if moves:
                        users[key.name] -= 1
                if not is_placed:
                    damaged.append(position)
                elif hard_links:  # other folders may have the same file, so its time stays
                    os.chmod(entry.path, READ_ONLY, dir_fd=top)
                else:
                    os.chmod(entry.path, MODE, dir_fd=top)
                    os.utime(entry.path, ns=(self._inodes.time_ns(position),) * 2, dir_fd=top)
        finally:
            os.close(top)
        return damaged

    def _bind(self, folder: str, mountpoint: str | None) -> None:
        def supervisor() -> int | None:
            return mount_table.process_of(mount_table.own_layers(self._mountpoint))

        os.chmod(folder, MODE if self._options.allow_other else 0o700)
        bound = replace(self._status(), fill="bound", refused=False, expires_at=None)
        os.setxattr(folder, MOUNT_ATTRIBUTE, as_label(bound))
        if supervisor() == os.getppid():
            mount_table.bind_read_only(folder, mountpoint)
            if supervisor() is None:
                mount_table.detach(self._mountpoint)  # it was unmounted in between
