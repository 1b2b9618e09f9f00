"""`mount` and `unmount`."""

import contextlib
from pathlib import Path
from typing import Unpack

from stager.errors import UsageError
from stager.files import Place
from stager.options import MountOptions
from stager.reading.fuse import mount_table
from stager.reading.fuse.launching import OwnedMount, mount_folder
from stager.threads import in_thread


class _Mount(OwnedMount):
    async def __aenter__(self) -> Path:
        from stager.node.refusals import recording_refusal

        async with recording_refusal(lambda: [self._given]):
            return await super().__aenter__()


def mount(
    source: Place, mountpoint: Place | None = None, **keywords: Unpack[MountOptions]
) -> contextlib.AbstractAsyncContextManager[Path]:
    """Show the selected files of `source` as a read-only folder, until the block ends.

    Without a `mountpoint`, a temporary folder is used. `files` and `order` are list files or any
    iterables of names; the other options are named after the command's flags. Processes forked
    inside the block can read the folder, and only this one's leaving or death unmounts it.
    """
    return _Mount(source, mountpoint, keywords)


async def unmount(mountpoint: Place) -> None:
    """Take away a mount, live or stale. Files that are open stay readable until they are closed."""
    folder = mount_folder(mountpoint)
    if not mount_table.own_layers(folder):
        raise UsageError(f"stager has mounted nothing at {folder}. Check the path.")
    await in_thread(mount_table.detach, folder)
