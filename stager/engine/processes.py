"""Both ends of a worker process. It owns its connections, its pacer and its writes.

The credential stays with the parent, which passes on the current signer.
"""

import asyncio
import logging
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from itertools import count
from time import monotonic, process_time, thread_time
from typing import Any, NamedTuple

from stager.engine.engine import Engine, Load
from stager.engine.jobs import pack_jobs, unpack_jobs
from stager.engine.limiter import Limiter, Limits
from stager.engine.pacer import Pacer
from stager.engine.scheduler import Batch, Done, Handler, Lanes
from stager.storage.base import Credential, NotAuthenticatedError, Store
from stager.storage.signers import Signer
from stager.threads import cancel_and_wait, in_thread

OpenHandler = Callable[[Engine, Store], Handler]  # it is pickled

_REPORT_SECONDS = 0.02
_HEARTBEAT_SECONDS = 0.25
_LOG = logging.getLogger("stager.requests")


class Channel(asyncio.Protocol):
    """Calls the methods of an object in the other process, and waits for no answer."""

    def __init__(self, receiver: Any) -> None:
        self._receiver = receiver
        self._incoming = bytearray()

    async def open(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=connection)

    def send(self, method: str, *args: object) -> None:
        frame = pickle.dumps((method, args), pickle.HIGHEST_PROTOCOL)
        if not self._transport.is_closing():
            self._transport.write(len(frame).to_bytes(4) + frame)

    def data_received(self, data: bytes) -> None:
        buffer = self._incoming
        buffer += data
        while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
            method, args = pickle.loads(buffer[4:end])
            del buffer[:end]
            getattr(self._receiver, method)(*args)

    def connection_lost(self, exc: Exception | None) -> None:
        self._receiver.lost()


class CpuMeter:
    """How near a process is to the one core that Python gives it. Use it on the loop's thread."""

    def __init__(self) -> None:
        self._last = monotonic(), thread_time(), process_time()

    def share_lately(self) -> float:
        """Threads that write for the loop take turns with it. A program's own may do anything."""
        before, self._last = self._last, (monotonic(), thread_time(), process_time())
        wall, loop, process = (now - then for now, then in zip(self._last, before, strict=True))
        return min(1, min(process, 2 * loop) / wall)


class Status(NamedTuple):
    """How a worker's requests fare. The counts are since its last status."""

    width: int = 0
    cpu_share: float = 0
    arriving: int = 0  # bytes of unfinished replies
    requests: int = 0
    throttled: int = 0
    last_error: str = ""
    answered_at: float | None = None
    load: Load = Load()


class Process:
    """The parent's end. `on_report` is given finished jobs, or the error that ends the run."""

    def __init__(
        self, engine: Engine, store: Store, on_report: Callable[[list[Done] | Exception], None]
    ) -> None:
        self.status = Status()
        self.is_dead = False
        self.silent_ticks = 0
        self._engine = engine
        self._store = store
        self._on_report = on_report
        self._channel = Channel(self)
        self._answering: set[asyncio.Task[None]] = set()

    @property
    def width(self) -> int:
        return self.status.width

    def spawn(self, fds: Sequence[int]) -> None:
        self._socket, theirs = socket.socketpair()
        program = f"from {__name__} import work; work({theirs.fileno()})"
        with theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=(theirs.fileno(), *fds),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the parent
            )

    async def begin(self, open_handler: OpenHandler) -> None:
        await self._channel.open(self._socket)
        patience, level = self._engine.policy.patience, _LOG.getEffectiveLevel()
        self._channel.send("begin", self._store.in_worker, open_handler, patience, level)
        self.inform()

    def inform(self) -> None:
        """Of its share of the user's limits, and of whether storage answers anybody."""
        self._channel.send("inform", self._engine.limiter.share, self._engine.policy.answered_at)

    def take(self, batch: Batch) -> None:
        self._channel.send("take", batch[0], pack_jobs(batch[1]))

    async def wait(self) -> None:
        await cancel_and_wait(*self._answering)
        await in_thread(self.child.wait)

    # The worker calls the methods below.

    def report(self, done: list[Done], status: Status) -> None:
        self.status, self.silent_ticks = status, 0
        self._engine.count_in(status.requests, status.throttled, status.last_error)
        self._engine.worker_loads[self] = status.load
        self._engine.policy.others_answered(status.answered_at)
        self._on_report(done)

    def fail(self, error: Exception) -> None:
        self._on_report(error)

    def log(self, level: int, message: str) -> None:
        _LOG.log(level, "%s", message)

    def ask(self, number: int, method: str, args: tuple[Any, ...]) -> None:
        async def answer() -> None:
            credential = self._store.credential
            try:
                result = await getattr(credential, method)(*args)
            except Exception as error:  # which the worker raises in its turn
                result = error
            self._channel.send("answer", number, result, credential.signer, credential.renew_at)

        self._answering.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._answering.discard)

    def lost(self) -> None:
        self.status, self.is_dead = Status(), True
        self._engine.worker_loads.pop(self, None)
        self._on_report([])


class _ParentsCredential(Credential):
    renew_at = 0.0

    def __init__(self, channel: Channel) -> None:
        super().__init__(Signer())
        self.asked: dict[int, asyncio.Future[Any]] = {}
        self._channel = channel
        self._numbers = count()

    async def _ask(self, method: str, *args: object) -> Any:
        number = next(self._numbers)
        answer = self.asked[number] = asyncio.get_running_loop().create_future()
        self._channel.send("ask", number, method, args)
        if isinstance(result := await asyncio.shield(answer), Exception):
            raise result
        return result

    async def renew(self) -> None:
        await self._ask("renew")

    async def recover(self, refused: Signer, refusal: NotAuthenticatedError) -> bool:
        return bool(await self._ask("recover", refused, refusal))

    async def do_without(self, forbidden: Signer) -> bool:
        return bool(await self._ask("do_without", forbidden))


class _Worker(logging.Handler):
    """The worker's end. It exits at once when the parent's socket closes, however that happens."""

    def __init__(self) -> None:
        super().__init__()
        self._channel = Channel(self)
        self._credential = _ParentsCredential(self._channel)
        self._begun: asyncio.Future[tuple[Any, ...]] = asyncio.get_running_loop().create_future()
        self._engine = Engine(Limiter(Pacer()))
        self._cpu_share = 0.0

    async def serve(self, fd: int) -> None:
        await self._channel.open(socket.socket(fileno=fd))
        open_store, open_handler = await self._begun
        try:
            handler = open_handler(self._engine, open_store(self._credential))
            self._lanes = Lanes(self._engine, handler, self._report, _REPORT_SECONDS)
            await asyncio.gather(self._lanes.run(), self._beat())
        except Exception as error:
            self._channel.send("fail", error)
        await asyncio.Event().wait()

    async def _beat(self) -> None:
        meter = CpuMeter()
        while True:
            self._report([])
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            self._cpu_share = meter.share_lately()

    def _report(self, done: list[Done]) -> None:
        engine = self._engine
        counts = engine.requests, engine.throttled, engine.last_error
        engine.requests, engine.throttled, engine.last_error = 0, 0, ""
        load = self._lanes.width, self._cpu_share, engine.limiter.watchdog.arriving
        status = Status(*load, *counts, engine.policy.answered_at, engine.load())
        self._channel.send("report", done, status)

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send("log", record.levelno, record.getMessage())

    # The parent calls the methods below.

    def begin(self, open_store: Any, open_handler: Any, patience: float, level: int) -> None:
        self._engine.policy.patience = patience
        _LOG.setLevel(level)
        _LOG.addHandler(self)
        self._begun.set_result((open_store, open_handler))

    def inform(self, limits: Limits, answered_at: float | None) -> None:
        self._engine.limiter.limit(limits)
        self._engine.policy.others_answered(answered_at)

    def take(self, number: int, jobs: list[Any]) -> None:
        self._lanes.take((number, unpack_jobs(jobs)))

    def answer(self, number: int, result: Any, signer: Signer, renew_at: float) -> None:
        self._credential.signer, self._credential.renew_at = signer, renew_at
        self._credential.asked.pop(number).set_result(result)

    def lost(self) -> None:
        os._exit(0)


def work(fd: int) -> None:
    import gc

    import uvloop

    async def serve() -> None:
        await _Worker().serve(fd)

    gc.set_threshold(50_000, 20, 20)  # jobs hold no cycles, and there are millions
    uvloop.run(serve())
