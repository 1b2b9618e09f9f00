"""Whether a folder can take a mount."""

import contextlib
import errno
import os
from collections.abc import AsyncIterator

from stager.errors import DiskError, UsageError
from stager.files import wait_for_lock
from stager.progress import log
from stager.reading.fuse import mount_table
from stager.reading.fuse.status import MountStatus, read_status
from stager.selection.entry import RESERVED_PREFIX


def prepare(mountpoint: str) -> MountStatus | None:
    """Return the live mount there, or see that the folder can take one. May wait for a mount.

    A dead mount stays, since its errors are safer for readers than an empty folder.
    """
    if any(layer.is_deleted for layer in mount_table.own_layers(mountpoint)):
        log.warning("Clearing the mount at %s, whose cache was deleted.", mountpoint)
        mount_table.detach(mountpoint)
    if mount_table.own_layers(mountpoint):
        if status := read_status(mountpoint):
            return status
        if not _is_dead(mountpoint):
            raise UsageError(
                f"{mountpoint} is in use by another mount. Run `stager unmount` on it."
            )
        return None
    try:
        os.makedirs(mountpoint, exist_ok=True)
        with os.scandir(mountpoint) as found:
            other = next((f.name for f in found if not f.name.startswith(RESERVED_PREFIX)), None)
    except (FileExistsError, NotADirectoryError):
        raise UsageError(f"{mountpoint} is not a folder. Choose another MOUNTPOINT.") from None
    except OSError as error:
        raise DiskError(
            f"Cannot use {mountpoint}: {error.strerror}. Choose another MOUNTPOINT."
        ) from None
    if other is not None:
        raise UsageError(
            f"{mountpoint} is not empty, and a mount would hide {other!r}. Choose an empty folder."
        )
    return None


def _is_dead(mountpoint: str) -> bool:
    try:
        os.statvfs(mountpoint)
    except OSError as error:
        return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    return False


def refuse_inside(mountpoint: str, path: str, what: str) -> None:
    """A process that reads its own mount waits for itself."""
    if f"{mount_table.real_path(path)}/".startswith(f"{mountpoint}/"):
        raise UsageError(f"{what} is inside MOUNTPOINT. Choose a place outside it.")


@contextlib.asynccontextmanager
async def turn_at(mountpoint: str) -> AsyncIterator[None]:
    """So that of processes that start together, one mounts and the others see it."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # not every folder can be read, or locked
            fd = os.open(os.path.dirname(mountpoint), os.O_RDONLY)
            held.callback(os.close, fd)
            await wait_for_lock(fd)
        yield
