"""The connection to the kernel, through pyfuse3. A process can have only one."""

import asyncio
import os
import select
import shutil
import tempfile
from typing import TYPE_CHECKING

from stager.errors import CredentialError, UsageError
from stager.fuse import mount_table

if TYPE_CHECKING:
    from stager.fuse.operations import Operations

_DEVICE = "/dev/fuse"
_INSTEAD = "`stager download` needs neither FUSE nor any privilege."
# pyfuse3 starts tasks as it needs them, and never frees one that it has ended: so let none end.
_TASKS = 1 << 20


def require_fuse() -> None:
    """Say what is missing before any time is spent on storage."""
    if not os.path.exists(_DEVICE):
        raise UsageError(
            f"Cannot mount: there is no {_DEVICE}. Run `modprobe fuse`, or start the container "
            f"with --device {_DEVICE} --cap-add SYS_ADMIN. {_INSTEAD}"
        )
    try:
        os.close(os.open(_DEVICE, os.O_RDWR))
    except OSError as error:
        raise CredentialError(
            f"Cannot mount: {_DEVICE} cannot be opened ({error.strerror}). Run as root, or allow "
            f"this user or container to read and write it. {_INSTEAD}"
        ) from None
    try:
        import pyfuse3  # noqa: F401
    except ImportError as error:
        raise UsageError(
            f"Cannot mount: {error}. Install the system packages fuse3, libfuse3-dev, pkg-config "
            f"and gcc, then `pip install 'stager[mount]'`. {_INSTEAD}"
        ) from None


def attach(operations: "Operations", mountpoint: str, *, allow_other: bool) -> None:
    """Mount. Whoever uses the mount point now waits until `answer_requests` runs."""
    import pyfuse3

    # With default_permissions the kernel asks for a size that it lacks before it opens the file.
    options = {"ro", "default_permissions", "noatime", *["allow_other"] * allow_other}
    options |= {f"subtype={mount_table.SUBTYPE}", f"fsname={mount_table.device_name()}"}
    with tempfile.TemporaryFile("w+", errors="replace") as complaint:  # libfuse only prints it
        stderr = os.dup(2)
        os.dup2(complaint.fileno(), 2)
        try:
            pyfuse3.init(operations, mountpoint, options)
        except RuntimeError:
            complaint.seek(0)
            raise _refused(mountpoint, " ".join(complaint.read().split())) from None
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _refused(mountpoint: str, complaint: str) -> CredentialError:
    if "allow_other" in complaint:
        fix = "--allow-other needs root, or the line user_allow_other in /etc/fuse.conf."
    elif shutil.which("fusermount3") is None:
        fix = "Run as root, or install the system package fuse3."
    else:
        fix = "It takes the privilege to mount: in a container, --cap-add SYS_ADMIN."
    return CredentialError(f"Cannot mount {mountpoint}: {complaint.rstrip('.')}. {fix} {_INSTEAD}")


async def answer_requests() -> None:
    """Returns once the filesystem is unmounted and its last file is closed."""
    import pyfuse3
    import pyfuse3.asyncio

    pyfuse3.asyncio.enable()
    pyfuse3.asyncio.wait_readable = _Doorbell().wait
    await pyfuse3.main(_TASKS, _TASKS)


class _Doorbell:
    """Stands in for pyfuse3's wait, which registers with the loop anew for every request.

    It also looks again just before the read, since a caller that is killed takes its request back.
    """

    def __init__(self) -> None:
        self._rung = asyncio.Event()
        self._poll: select.poll | None = None

    async def wait(self, fd: int) -> None:
        if self._poll is None:
            self._poll = select.poll()
            self._poll.register(fd, select.POLLIN)
            asyncio.get_running_loop().add_reader(fd, self._rung.set)
        while not self._poll.poll(0):
            self._rung.clear()
            await self._rung.wait()
