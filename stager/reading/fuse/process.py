"""The process behind a daemon's or the library's mount. Its arguments: a socket, and its parent."""

import contextlib
import gc
import logging
import os
import pickle
import signal
import socket
import sys
from logging.handlers import MemoryHandler

from stager.destination.mount_status import MountStatus
from stager.errors import StagerError
from stager.linux import allow_most_open_files
from stager.progress import log
from stager.reading.fuse.launching import MountRequest, inherited_files
from stager.reading.fuse.serving import serve
from stager.redaction import hide_signatures

_PARENT_POLL_SECONDS = 0.2
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP


class _WithoutSecrets(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return hide_signatures(super().format(record))


class _Stopped(BaseException):
    pass


class _Process:
    def __init__(self, channel: socket.socket, parent: int) -> None:
        self._channel = channel
        self._parent = parent
        with channel.makefile("rb") as stream:
            self._request: MountRequest = pickle.load(stream)
        self._is_up = False
        self._early = MemoryHandler(10_000)  # so that the log also tells of the start

    def run(self) -> None:
        log.setLevel(self._request.log_level)
        log.addHandler(self._early)
        for number in _STOP_SIGNALS:
            signal.signal(number, _stop)
        # A pipe would not do: the owner's forked workers keep it open.
        signal.signal(signal.SIGALRM, self._stop_if_orphaned)
        signal.setitimer(signal.ITIMER_REAL, _PARENT_POLL_SECONDS, _PARENT_POLL_SECONDS)
        try:
            serve(self._request, self._ready, self._let_go)
        except StagerError as error:
            if self._is_up:
                log.error("%s", error)
            else:
                self._reply(error)

    def _stop_if_orphaned(self, *_: object) -> None:
        if os.getppid() != self._parent:
            _stop()

    def _reply(self, answer: MountStatus | StagerError) -> None:
        with contextlib.suppress(OSError), self._channel:
            self._channel.sendall(pickle.dumps(answer))
            self._channel.shutdown(socket.SHUT_WR)  # the mount's other processes have it open too

    def _ready(self, status: MountStatus) -> None:
        if self._request.lifetime == "daemon":
            signal.setitimer(signal.ITIMER_REAL, 0)
        if status.pid == os.getpid() and status.log:
            log.info("Mounted %s at %s.", status.dataset or status.source, status.mountpoint)
        self._is_up = True
        self._reply(status)

    def _let_go(self, request: MountRequest) -> None:
        """Of the caller's working directory and pipes, before other processes inherit them."""
        log.removeHandler(self._early)
        os.chdir("/")
        os.umask(0o022)
        with open(os.devnull) as nothing:
            for fd in (0, *inherited_files(request)):
                os.dup2(nothing.fileno(), fd)
        if request.log is not None:
            try:
                file = open(request.log, "w")  # noqa: SIM115
            except OSError as error:
                log.warning("There will be no log: %s", error)
                file = open(os.devnull, "w")  # noqa: SIM115
            with file:
                os.dup2(file.fileno(), 2)
            handler = logging.root.handlers[0]
            handler.setFormatter(_WithoutSecrets("%(asctime)s %(message)s"))
            self._early.setTarget(handler)
            self._early.flush()
            log.setLevel(min(log.level, logging.INFO))


def _stop(*_: object) -> None:
    """Only once: a second signal would cut the unmounting short."""
    for number in (*_STOP_SIGNALS, signal.SIGALRM):
        signal.signal(number, lambda *_: None)
    raise _Stopped


def main() -> None:
    gc.set_threshold(50_000, 20, 20)
    allow_most_open_files()
    logging.basicConfig()
    logging.root.handlers[0].setFormatter(_WithoutSecrets("stager: %(message)s"))
    channel, parent = map(int, sys.argv[1:])
    with contextlib.suppress(_Stopped):
        _Process(socket.socket(fileno=channel), parent).run()
    os._exit(0)  # which closes the connection to the kernel, whatever threads are doing


if __name__ == "__main__":
    main()
