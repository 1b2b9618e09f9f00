"""Joining a store to where its bytes go, in this process and in workers."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol

from stager.destination.folder import Folder
from stager.engine.workers import Handler, WorkerPool
from stager.staging.landing import Delivery, RangeWriter
from stager.staging.reuse import CacheAccess, FolderCache
from stager.staging.small_files import SmallFiles
from stager.store.base import Get, OpenSmallGets, SignedGet, Store
from stager.store.signers import Signer


class Target(Protocol):
    """Where deliveries go. A `RangeWriter` is one."""

    def land(self, get: Get, delivery: Any) -> Awaitable[Any]: ...


def open_pool(
    store: Store,
    target: Target,
    target_in_worker: Callable[[], Target],
    processes: int | None,
    shared_fds: Sequence[int] = (),
) -> WorkerPool:
    """Makes attempts here and in worker processes: `store.signed(pool.call, delivery)` is one."""
    return WorkerPool(
        _handler(target, store.signed_get, store.open_small_gets),
        partial(_worker_handler, target_in_worker, store.get_in_worker),
        processes if store.get_in_worker else 1,
        shared_fds,
    )


def open_writing_pool(store: Store, writer: RangeWriter, processes: int | None) -> WorkerPool:
    folder = writer.folder
    access = writer.cache.access if writer.cache else None
    in_worker = partial(
        _writer_in_worker, folder.path, folder.fd, writer.checksum, access, writer.preserve_times
    )
    # Workers share the lock, so that the next run cannot start while one still writes.
    shared = [fd for fd in (folder.fd, folder.lock_fd) if fd is not None]
    return open_pool(store, writer, in_worker, processes, shared)


def _handler(target: Target, get: SignedGet, open_small_gets: OpenSmallGets) -> Handler:
    def call(signer: Signer, delivery: Delivery) -> Awaitable[Any]:
        return target.land(partial(get, signer), delivery)

    if isinstance(target, RangeWriter):
        return Handler(call, SmallFiles(target, open_small_gets).start)
    return Handler(call)


def _worker_handler(
    open_target: Callable[[], Target],
    open_gets: Callable[[], tuple[SignedGet, OpenSmallGets]] | None,
) -> Handler:
    assert open_gets is not None
    return _handler(open_target(), *open_gets())


def _writer_in_worker(
    path: str, fd: int, checksum: bool, access: CacheAccess | None, preserve_times: bool
) -> RangeWriter:
    folder = Folder(path, fd=fd)
    return RangeWriter(folder, checksum, access and FolderCache(access, folder), preserve_times)
