"""Starting and stopping the process that supervises a mount.

A mount's supervisor forks, which is not safe among a user's threads. So the library starts a
process for each mount, which runs stager.reading.fuse.process.
"""

import asyncio
import contextlib
import hashlib
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from stager.cache.contents import Cache, own_folder
from stager.destination.mount_status import MountStatus
from stager.errors import StagerError, UsageError
from stager.files import Place, local_path
from stager.options import ListFiles, MountOptions, Options
from stager.progress import log
from stager.reading.fuse import mount_table
from stager.reading.fuse.status import read_status
from stager.threads import in_thread

_EXIT_SECONDS = 5.0


@dataclass(frozen=True, repr=False)
class MountRequest:
    """It may hold secrets, so it reaches the mount's process through a socket."""

    source: Place
    mountpoint: str
    options: Options
    lifetime: Literal["foreground", "daemon", "owner"]
    replace: bool = False
    log_level: int = field(default_factory=log.getEffectiveLevel)  # as the caller has it

    @property
    def log(self) -> str | None:
        return self.own_file(".log") if self.lifetime == "daemon" else None

    def own_file(self, suffix: str) -> str:
        """The place for one of this mount point's files: in the cache, or without one in memory."""
        name = hashlib.sha256(os.fsencode(self.mountpoint)).hexdigest()[:16] + suffix
        if self.options.cache_size == 0:
            return f"/dev/shm/stager-mounts-{os.geteuid()}/{name}"
        return os.path.join(own_folder(self.options.cache_dir), "mounts", name)


def mount_folder(mountpoint: Place) -> str:
    complaint = "MOUNTPOINT must be a local folder. SOURCE comes first, then MOUNTPOINT."
    return mount_table.real_path(local_path(mountpoint, complaint))


class OwnedMount:
    def __init__(
        self, source: Place, mountpoint: Place | None, keywords: Mapping[str, Any]
    ) -> None:
        self._source = source
        self._given = mountpoint
        self._keywords = keywords

    async def __aenter__(self) -> Path:
        self._owner = os.getpid()
        self._path = tempfile.mkdtemp(prefix="stager-") if self._given is None else self._given
        try:
            options = Options(MountOptions, self._keywords)
            request = MountRequest(self._source, mount_folder(self._path), options, "owner")
            self._process, status = await _launch(request)
        except BaseException:
            self._remove_temporary()
            raise
        self._path = status.mountpoint
        return Path(self._path)

    async def __aexit__(self, *_: object) -> None:
        if os.getpid() != self._owner:
            return
        await _stop(self._process)
        mountpoint = os.fspath(self._path)
        if mount_table.process_of(mount_table.own_layers(mountpoint)) == self._process.pid:
            await in_thread(mount_table.detach, mountpoint)  # its process was killed
        self._remove_temporary()

    def _remove_temporary(self) -> None:
        if self._given is None:
            with contextlib.suppress(OSError):
                os.rmdir(self._path)


async def start_daemon(
    source: Place, mountpoint: Place, options: Options, *, replace: bool = False
) -> MountStatus:
    """Start a mount that outlives this process, unless one of the same request is already there.

    A live mount of another request is an error or, with `replace`, is unmounted first.
    """
    folder = mount_folder(mountpoint)
    process, status = await _launch(MountRequest(source, folder, options, "daemon", replace))
    threading.Thread(target=process.wait, name="stager", daemon=True).start()  # leaves no zombie
    return status


def unmount(mountpoint: Place) -> None:
    """A filled mount's folder is deleted too, unless it is still in use. It blocks."""
    folder = mount_folder(mountpoint)
    if not (layers := mount_table.own_layers(folder)):
        raise UsageError(f"stager has mounted nothing at {folder}. Check the path.")
    status = read_status(folder) if layers[0].is_copy else None
    mount_table.detach(folder)
    if status and status.cache_dir and os.path.isdir(own_folder(status.cache_dir)):
        gives_up_at = time.monotonic() + _EXIT_SECONDS
        with contextlib.suppress(StagerError), contextlib.closing(Cache(status.cache_dir)) as cache:
            while status.pid and os.path.exists(f"/proc/{status.pid}/cwd"):  # it holds the folder
                if time.monotonic() > gives_up_at:
                    break
                time.sleep(0.02)
            cache.space.clear_views()


async def _launch(request: MountRequest) -> tuple[subprocess.Popen[bytes], MountStatus]:
    message = await in_thread(_pack, request)
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            argv = [
                "-P",
                "-m",
                "stager.reading.fuse.process",
                str(theirs.fileno()),
                str(os.getpid()),
            ]
            process = subprocess.Popen(
                [sys.executable, *argv],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=(theirs.fileno(), *inherited_files(request)),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # a signal to the owner's group leaves it to clean up
            )
        try:
            answer = await _exchange(ours, message)
            if isinstance(answer, StagerError):
                raise answer
        except BaseException:
            await _stop(process)
            raise
    return process, answer


def inherited_files(request: MountRequest) -> list[int]:
    """Open files named as in `--files <(command)`."""
    files = request.options.files
    lists = files if isinstance(files, ListFiles) else [files]
    places = request.source, *lists, request.options.order
    texts = (os.fspath(place) for place in places if isinstance(place, str | os.PathLike))
    matches = (re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", text) for text in texts)
    return [int(m[1]) for m in matches if m and int(m[1]) > 2 and os.path.exists(m[0])]


def _pack(request: MountRequest) -> bytes:
    listed: dict[str, object] = {"progress": False}  # a function could not go along
    for key in ("files", "order"):
        names = getattr(request.options, key)
        # Anything else goes as it is, to be refused with the usual words.
        is_names = isinstance(names, Iterable) and not isinstance(
            names, str | bytes | Mapping | ListFiles
        )
        if is_names and getattr(names, "ndim", 1) == 1 and not isinstance(names, set | frozenset):
            listed[key] = list(names)
    try:
        return pickle.dumps(replace(request, options=request.options.replace(**listed)))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"A mount runs in a process of its own, and an option cannot be sent there: {error}. "
            "Give a credential as a SAS, a key or an identity's id, not as an object."
        ) from None


async def _exchange(channel: socket.socket, message: bytes) -> MountStatus | StagerError:
    loop, reply = asyncio.get_running_loop(), b""
    channel.setblocking(False)
    with contextlib.suppress(ConnectionError):
        await loop.sock_sendall(channel, message)
        while chunk := await loop.sock_recv(channel, 1 << 16):
            reply += chunk
    if not reply:
        return StagerError("The mount's process ended before the mount was up. See its output.")
    answer: MountStatus | StagerError = pickle.loads(reply)
    return answer


async def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        await in_thread(process.wait, _EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        await in_thread(process.wait)
