"""A mount from the moment it is attached: serving, the work behind it, and its end."""

import asyncio
import contextlib
import hashlib
import os
from collections import Counter
from collections.abc import Awaitable
from dataclasses import replace

from stager.cache.views import View
from stager.errors import StagerError
from stager.fuse import kernel, mount_table, orders
from stager.fuse.fill import fill_view, try_binding
from stager.fuse.launching import MountRequest
from stager.fuse.status import ATTRIBUTE, MountStatus, as_label
from stager.option_parsing import Options
from stager.progress import log
from stager.read.fill import Fill
from stager.read.reader import Reader
from stager.sources.request import Requested
from stager.sources.subset import Subset
from stager.store.base import Cause
from stager.threads import cancel_and_wait, in_thread
from stager.units import Allowance, plural


def mount_identity(request: Requested, options: Options) -> str:
    """Equal for mounts that were asked for the same files, in the same way."""
    asked = request.fingerprint, options.fill, options.allow_other, options.checksum
    allowed = str(options.allow_missing or "")
    return hashlib.sha256((repr(asked) + allowed).encode()).hexdigest()


class RunningMount:
    def __init__(
        self,
        mount: MountRequest,
        request: Requested,
        subset: Subset,
        reader: Reader,
        left_out: Counter[str],
    ) -> None:
        """`left_out` counts, by cause, the names that the index does not have."""
        self._mount = mount
        self._request = request
        self._subset = subset
        self._reader = reader
        self._left_out = left_out
        self._bytes = reader.index.total_bytes()
        self._fill_state = "running" if mount.options.fill else "off"
        reader.cache.space.has_default_limit = not mount.options.fill
        self._fill_error: str | None = None
        self._fill: Fill | None = None
        names = len(reader.index) + left_out.total()
        self._allowed_missing = (mount.options.allow_missing or Allowance()).limit(names)
        self._held = contextlib.ExitStack()
        self._tasks: list[asyncio.Future[None]] = []
        self._answering: asyncio.Task[None] | None = None

    def status(self) -> MountStatus:
        mount, source = self._mount, self._request.source
        lacking = self._reader.names.lacking
        causes = self._left_out + Counter(error.cause.value for error in lacking.values())
        return MountStatus(
            mountpoint=mount.mountpoint,
            source=source.url,
            dataset=source.dataset,
            digest=source.digest,
            shard=self._request.shard,
            files=len(self._reader.index),
            bytes=self._bytes,
            failed=self._left_out.total() + len(self._reader.failures.by_position),
            confirmed=self._bytes is not None,
            present=len(self._reader.index) - len(lacking),
            absent=causes[Cause.NOT_FOUND],
            unusable=causes.total() - causes[Cause.NOT_FOUND],
            allowed_missing=self._allowed_missing,
            fingerprint=self._request.fingerprint,
            fill=self._fill_state,
            fill_error=self._fill_error,
            filled=self._fill.files if self._fill else 0,
            cache_dir=mount.options.cache_dir,
            hits=self._reader.hits,
            misses=self._reader.misses,
            fetched_bytes=self._reader.blocks.fetched_bytes,
            request=mount_identity(self._request, mount.options),
            pid=os.getpid(),
            log=mount.own_file(".log") if mount.lifetime == "daemon" else None,
            order_file=mount.own_file(".order"),
        )

    def attach(self) -> None:
        from stager.fuse.operations import Operations  # pyfuse3 is known to be there only now

        mount = self._mount
        operations = Operations(
            self._reader, lambda: as_label(self.status()), lambda: self._bytes or 0
        )
        kernel.attach(operations, mount.mountpoint, allow_other=mount.options.allow_other)
        self._answering = asyncio.create_task(kernel.answer_requests())
        self.run_behind(self._complete())
        self.run_behind(orders.follow(mount.own_file(".order"), self._receive_order))

    def run_behind(self, work: Awaitable[None]) -> None:
        self._tasks.append(task := asyncio.ensure_future(work))
        task.add_done_callback(_log_failure)

    async def wait(self) -> None:
        """Until someone unmounts it."""
        assert self._answering is not None
        await asyncio.wait([self._answering])

    async def aclose(self) -> None:
        """pyfuse3's tasks are left as they are: the process is about to end."""
        with self._held:
            await cancel_and_wait(*self._tasks)
            if self._answering is not None:
                await in_thread(self._detach)

    def _detach(self) -> None:
        if self._is_attached():
            mount_table.detach(self._mount.mountpoint)
            with contextlib.suppress(OSError):
                os.unlink(self._mount.own_file(".order"))

    def _is_attached(self) -> bool:
        layers = mount_table.own_layers(self._mount.mountpoint)
        return mount_table.process_of(layers) == os.getpid()

    async def _receive_order(self) -> None:
        paths = await in_thread(orders.receive_order, self._mount.own_file(".order"))
        self._reader.set_order(await in_thread(orders.positions_of, paths, self._reader.index))

    async def _complete(self) -> None:
        if self._bytes is None:
            await self._confirm_names()
        is_asked_for = self._mount.options.fill
        self._fill = fill = Fill(self._reader, self._bytes or 0, on_demand=not is_asked_for)
        try:
            if is_asked_for:
                await self._fill_and_bind(fill)
            else:
                await fill.run(self._reader.index.stored_positions)
        except (StagerError, OSError) as error:
            if is_asked_for:
                self._fill_error = str(error)
                log.warning("Not filling, so files are fetched as they are read. %s", error)
        finally:
            if self._fill_state == "running":
                self._fill_state = "failed"

    async def _confirm_names(self) -> None:
        index, names = self._reader.index, self._reader.names
        await names.confirm_all()
        self._bytes = await in_thread(sum, filter(None, map(index.size, range(len(index)))))
        if lacking := len(names.lacking):
            log.warning("Every name is checked, and %s cannot be read.", plural(lacking, "file"))

    async def _fill_and_bind(self, fill: Fill) -> None:
        fill.check_room()  # before the first wait, so that the command can still tell
        view = await in_thread(View, self._reader.cache.folder)
        self._held.callback(view.close)
        refusal = None
        try:
            await in_thread(try_binding, view)
        except OSError as error:
            refusal = error
        shown, hard_links = None if refusal else view, self._mount.options.hard_links
        if lacking := await fill_view(fill, self._reader, shown, hard_links=hard_links):
            self._fill_error = f"The fill lacks {plural(lacking, 'file')}. Mount again to retry."
            log.warning("%s", self._fill_error)
            return
        binding = asyncio.ensure_future(in_thread(self._bind, view.path, refusal))
        try:
            await asyncio.shield(binding)
        except OSError as error:
            self._fill_state = "complete"
            log.info("Filled, but reads still pass through FUSE: cannot bind (%s).", error.strerror)
        else:
            self._fill_state = "bound"
            log.info("Filled. Reads now go straight to the disk.")
        finally:
            await asyncio.wait([binding])  # an unmount must not overtake it

    def _bind(self, folder: str, refusal: OSError | None) -> None:
        if refusal is not None:
            raise refusal
        mountpoint = self._mount.mountpoint
        os.chmod(folder, 0o755 if self._mount.options.allow_other else 0o700)
        os.setxattr(folder, ATTRIBUTE, as_label(replace(self.status(), fill="bound")))
        if self._is_attached():
            mount_table.bind_read_only(folder, mountpoint)
            if mount_table.process_of(mount_table.own_layers(mountpoint)) is None:
                mount_table.detach(mountpoint)  # it was unmounted in between


def _log_failure(task: asyncio.Future[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("Work behind the mount failed unexpectedly.", exc_info=error)
