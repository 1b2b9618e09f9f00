"""The simulator and its controls, on a background thread or in a child process."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Coroutine, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self
from urllib.parse import quote

import uvloop

from stager.simulator.auth import (
    IdentityKind,
    container_sas,
    managed_identity_env,
    workload_identity_env,
)
from stager.simulator.blobs import Container, GeneratedBlobs, StoredBlob, md5_of
from stager.simulator.messages import Request, Stats
from stager.simulator.network import Listener, write_certificate
from stager.simulator.service import Service
from stager.simulator.settings import TENANT_ID, Fault, Role, Settings

_CHILD = "from stager.simulator.simulator import serve_parent; serve_parent({}, {})"


class Simulator:
    """Serves while in a `with` block. Further keywords are the fields of `Settings`."""

    # With slots, `simulator.latency = 1` is an error instead of doing nothing.
    __slots__ = (
        "_cleanup",
        "_identities",
        "_loop",
        "_port",
        "_service",
        "_storage",
        "_thread",
        "_tls",
    )

    def __init__(
        self,
        *generated: GeneratedBlobs,
        port: int = 0,
        tls: tuple[Path, Path] | None = None,
        **settings: Any,
    ) -> None:
        self._port = port
        self._tls = tls
        self._service = Service(Settings(**settings))
        self._container(None).generated.extend(generated)
        self._identities: dict[IdentityKind, dict[str, str]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as self._cleanup:
            self._loop = uvloop.new_event_loop()
            self._cleanup.callback(self._loop.close)
            self._thread = threading.Thread(
                target=self._loop.run_forever, name="simulator", daemon=True
            )
            self._thread.start()
            self._cleanup.callback(self._thread.join)
            self._cleanup.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self._cleanup.callback(lambda: self._run(_cancel_other_tasks()))
            self._storage = self._start(
                Listener(self._service.handle, self._port, self._tls, self._count_connection)
            )
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    # Settings

    @property
    def settings(self) -> Settings:
        return self._service.settings

    def configure(self, **settings: Any) -> None:
        """Change settings for the requests that follow."""
        self._service.settings = replace(self.settings, **settings)

    # Addresses and credentials

    @property
    def port(self) -> int:
        return self._storage.port

    @property
    def account(self) -> str:
        return self.settings.account

    @property
    def container(self) -> str:
        return self.settings.container

    @property
    def key(self) -> str:
        return self.settings.key

    @property
    def account_url(self) -> str:
        return f"{self._storage.origin}/{self.account}"

    @property
    def connection_string(self) -> str:
        return (
            f"DefaultEndpointsProtocol={'https' if self._tls else 'http'};"
            f"AccountName={self.account};AccountKey={self.key};BlobEndpoint={self.account_url};"
        )

    def sas(
        self, permissions: str = "rl", lifetime: float = 86400, *, container: str | None = None
    ) -> str:
        return container_sas(self.settings, container or self.container, permissions, lifetime)

    def url(
        self,
        prefix: str = "",
        *,
        sas: bool = True,
        permissions: str = "rl",
        lifetime: float = 86400,
        container: str | None = None,
    ) -> str:
        """The URL of the container, or of a prefix or a blob in it."""
        path = f"/{quote(prefix)}" if prefix else ""
        query = f"?{self.sas(permissions, lifetime, container=container)}" if sas else ""
        return f"{self.account_url}/{container or self.container}{path}{query}"

    def token(
        self, lifetime: float = 3600, role: Role = "contributor", tenant: str = TENANT_ID
    ) -> str:
        return self._service.authorizer.issue(self.settings.now() + lifetime, role, tenant=tenant)

    def revoke_tokens(self) -> None:
        self._service.authorizer.revoke_all()

    def identity_env(self, kind: IdentityKind = "app-service") -> dict[str, str]:
        """Start an identity endpoint, and give the variables that lead azure-identity to it."""
        if kind not in self._identities:
            handler = self._service.handle_token
            if kind == "workload":
                folder = Path(self._cleanup.enter_context(TemporaryDirectory()))
                tls = self._tls or write_certificate(folder)
                origin = self._start(Listener(handler, tls=tls)).origin
                env = self.identity_env("imds") | workload_identity_env(origin, tls[0], folder)
            else:
                env = managed_identity_env(kind, self._start(Listener(handler)).origin)
            self._identities[kind] = env
        return dict(self._identities[kind])

    # Blobs

    def put(
        self,
        name: str,
        data: bytes = b"",
        *,
        md5: bool | Literal["wrong"] = True,
        metadata: Mapping[str, str] | None = None,
        tier: str = "Hot",
        content_encoding: str | None = None,
        container: str | None = None,
    ) -> StoredBlob:
        """Store a blob with no request. The result has its `etag`, `md5` and `version_id`."""
        blob = StoredBlob(
            data=data,
            md5=md5_of(data + b"?" if md5 == "wrong" else data) if md5 else None,
            modified=int(self.settings.now()),
            metadata=dict(metadata or {}),
            tier=tier,
            content_encoding=content_encoding,
        )
        self._container(container).replace(name, blob, keep_version=self.settings.versioning)
        return blob

    def put_all(self, blobs: Mapping[str, bytes], **options: Any) -> None:
        for name, data in blobs.items():
            self.put(name, data, **options)

    def generate(self, blobs: GeneratedBlobs, *, container: str | None = None) -> GeneratedBlobs:
        self._container(container).generated.append(blobs)
        return blobs

    def delete(self, name: str, *, container: str | None = None) -> None:
        self._container(container).replace(name, None, keep_version=self.settings.versioning)

    def content(self, name: str, *, container: str | None = None) -> bytes:
        if (blob := self._container(container).find(name)) is None:
            raise KeyError(name)
        return blob.read(0, blob.size)

    def names(self, prefix: str = "", *, container: str | None = None) -> list[str]:
        entries, _ = self._container(container).page(prefix, "", "", limit=None)
        return [name for name, _ in entries]

    # Faults

    def fail(self, name: str = "*", **rule: Any) -> Fault:
        """Add a rule. The keywords are the fields of `Fault`."""
        fault = Fault(name, **rule)
        self._service.faults.append(fault)
        return fault

    def clear_faults(self) -> None:
        self._service.faults = []

    def stop_listening(self) -> None:
        """Storage is gone: open connections drop and new ones are refused."""
        self._run(self._storage.stop())

    def listen(self) -> None:
        self._run(self._storage.start())

    # What happened

    @property
    def stats(self) -> Stats:
        """The counts as they stand now."""
        return replace(self._service.stats)

    @property
    def log(self) -> list[Request]:
        return list(self._service.log)

    def reset_stats(self) -> None:
        """Empty the log and start the counts again."""
        self._run(self._reset_stats())

    async def _reset_stats(self) -> None:
        stats = self._service.stats
        for name in asdict(stats).keys() - {"in_flight"}:
            setattr(stats, name, 0)
        self._service.log.clear()

    def _container(self, name: str | None) -> Container:
        return self._service.containers[name or self.container]

    def _count_connection(self) -> None:
        self._service.stats.connections += 1

    def _start(self, listener: Listener) -> Listener:
        self._cleanup.callback(lambda: self._run(listener.close()))
        self._run(listener.start())
        return listener

    def _run(self, step: Coroutine[Any, Any, None]) -> None:
        done = asyncio.run_coroutine_threadsafe(step, self._loop)
        # A fault's callback runs on the service's own thread, which cannot wait for itself.
        if threading.current_thread() is not self._thread:
            done.result()


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class SimulatorProcess:
    """A `Simulator` in a child process, where it does not compete for the interpreter.

    It has the same arguments, methods and properties. The log is off unless asked for.
    """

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
                    if pipe.poll(0.2):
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
