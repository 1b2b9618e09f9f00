"""The simulator in a child process, where it does not compete for the interpreter."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Self

from stager.simulator.blobs import GeneratedBlobs
from stager.simulator.simulator import Simulator

_CHILD = "from stager.simulator.process import serve_parent; serve_parent({}, {})"
_PARENT_CHECK_INTERVAL = 0.2


class SimulatorProcess:
    """Has the arguments, methods and properties of `Simulator`. The log is off unless asked for."""

    __slots__ = ("_arguments", "_child", "_lock", "_pipe")

    def __init__(self, *generated: GeneratedBlobs, log: bool = False, **settings: Any) -> None:
        self._arguments = generated, {"log": log, **settings}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # In a session of its own it misses Ctrl-C, and serves until the parent has wound down.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD.format(theirs.fileno(), os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._pipe = Connection(ours.detach())
        try:
            self._exchange(self._arguments)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._pipe.send(None)
        self._pipe.close()
        try:
            self._child.wait(timeout=2)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()

    @property
    def pid(self) -> int:
        return self._child.pid

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if isinstance(getattr(Simulator, name), property):
            return self._call(name)
        return partial(self._call, name)

    def _call(self, member: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._exchange((member, args, kwargs))

    def _exchange(self, message: object) -> Any:
        with self._lock:
            self._pipe.send(message)
            result = self._pipe.recv()
        if isinstance(result, Exception):
            raise result
        return result


def serve_parent(descriptor: int, parent: int) -> None:
    """The child's side: start a simulator, and carry out the parent's calls on it."""
    with Connection(descriptor) as pipe, suppress(EOFError, ConnectionError):
        generated, settings = pipe.recv()
        try:
            with Simulator(*generated, **settings) as simulator:
                pipe.send(None)
                # The parent's forks hold the pipe open too, so its end is not sign enough.
                while os.getppid() == parent:
                    if pipe.poll(_PARENT_CHECK_INTERVAL):
                        if (call := pipe.recv()) is None:
                            return
                        pipe.send(_carry_out(simulator, *call))
        except Exception as error:
            pipe.send(error)


def _carry_out(simulator: Simulator, name: str, args: Any, kwargs: Any) -> object:
    try:
        member = getattr(simulator, name)
        return member(*args, **kwargs) if callable(member) else member
    except Exception as error:
        return error
