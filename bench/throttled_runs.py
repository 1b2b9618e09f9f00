"""One run of stager or rclone against a simulator that misbehaves, and what it delivered."""

import asyncio
import contextlib
import fcntl
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from bench.timing import environment
from bench.tools import find
from stager.simulator import GeneratedBlobs, SimulatorProcess
from tests.harness import ROOT

_OUTAGE_STARTS = 1.5
_SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Storage:
    blobs: Sequence[GeneratedBlobs]
    seconds: float  # after which the clients are stopped
    settings: Mapping[str, Any] = field(default_factory=dict)
    fault: Mapping[str, Any] | None = None
    processes: int = 1
    workers: int = 1  # --processes of each
    rival_connections: int = 0
    outage_seconds: float = 0
    queue_speed: int = 0  # bytes a second of a real queue on the loopback

    @property
    def bytes(self) -> int:
        return sum(blobs.count * blobs.size for blobs in self.blobs)


@dataclass
class Run:
    seconds: float  # from the first request for a file
    files: list[int]  # that each process landed
    codes: list[int | None]  # None for a process that was stopped
    requests: int
    refused: int
    bytes_sent: int
    served: list[tuple[float, int]]  # seconds since the outage ended, and bytes sent by then

    @property
    def rate(self) -> float:
        return sum(self.files) / self.seconds


def run(storage: Storage, tool: str, seed: int) -> Run:
    if not storage.queue_speed:
        return _run_here(storage, tool, seed)
    # The queue gets a network of its own, so that it slows nothing else.
    script = (
        "ip link set lo mtu 1500 up && tc qdisc add dev lo root tbf "
        f'rate {storage.queue_speed}bps burst 32k latency 200ms && exec "$0" -m {__name__}'
    )
    command = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", script, sys.executable]
    done = subprocess.run(
        command,
        input=pickle.dumps((storage, tool, seed)),
        stdout=subprocess.PIPE,
        env=environment({"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}),
        cwd=ROOT,
        check=True,
    )
    return Run(**pickle.loads(done.stdout))


def _run_here(storage: Storage, tool: str, seed: int) -> Run:
    with contextlib.ExitStack() as stack:
        settings = {"latency": 0.02, "seed": seed, **storage.settings}
        service = stack.enter_context(SimulatorProcess(*storage.blobs, **settings))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        if storage.fault:
            service.fail(**storage.fault, seed=seed)
        url = service.url()
        if storage.rival_connections:
            stack.enter_context(_rival(service.url(storage.blobs[0].name(0)), storage))
        dests = [folder / str(number) for number in range(storage.processes)]
        flags = ["--processes", str(storage.workers)] if storage.workers > 1 else []
        if storage.processes > 1:  # so many listings would keep the simulator busy for seconds
            (folder / "names.txt").write_text("\n".join(storage.blobs[0].names()))
            flags = ["--files", str(folder / "names.txt")]
        clients = [stack.enter_context(_client(tool, url, dest, flags)) for dest in dests]
        while not service.stats.get:
            time.sleep(0.005)
        first, served = time.monotonic(), []
        if storage.outage_seconds:
            time.sleep(_OUTAGE_STARTS)
            service.fail(status=503)
            time.sleep(storage.outage_seconds)
            service.clear_faults()
        resumed = time.monotonic()
        codes = [None]
        while None in codes and time.monotonic() < first + storage.seconds:
            served.append((time.monotonic() - resumed, service.stats.bytes_sent))
            with contextlib.suppress(subprocess.TimeoutExpired):
                clients[codes.index(None)].wait(_SAMPLE_SECONDS)
            codes = [client.poll() for client in clients]
        seconds, stats = time.monotonic() - first, service.stats
        for client in clients:
            client.kill()
        files = [_landed(dest) for dest in dests]
        for path in folder.glob("*/.stager-lock"):  # workers hold it until they too have ended
            with path.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
    refused = stats.throttled + stats.faults
    return Run(seconds, files, codes, stats.requests, refused, stats.bytes_sent, served)


def _landed(dest: Path) -> int:
    return sum(name.endswith(".jpg") for _, _, names in os.walk(dest) for name in names)


@contextlib.contextmanager
def _client(tool: str, url: str, dest: Path, flags: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Both list the container. Given names, rclone would ask about each before it fetched any."""
    command = [find("stager"), "download", url, str(dest), *flags]
    if tool == "rclone":
        command = [
            *(find("rclone"), "copy", ":azureblob:data", str(dest), "--azureblob-sas-url", url),
            *("--config", "/dev/null", "--no-check-dest", "--fast-list", "--transfers", "64"),
        ]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=environment({}), stdout=quiet, stderr=quiet) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def _rival(url: str, storage: Storage) -> Iterator[None]:
    """A client that sends its next request as soon as it has any reply."""
    parts, stop = urlsplit(url), threading.Event()
    request = f"HEAD {parts.path}?{parts.query} HTTP/1.1\r\nhost: {parts.netloc}\r\n\r\n".encode()

    async def hammer() -> None:
        reader, writer = await asyncio.open_connection(parts.hostname, parts.port)
        while not stop.is_set():
            writer.write(request)
            await reader.readuntil(b"\r\n\r\n")
        writer.close()

    async def hammer_all() -> None:
        await asyncio.gather(*(hammer() for _ in range(storage.rival_connections)))

    thread = threading.Thread(target=asyncio.run, args=[hammer_all()])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


if __name__ == "__main__":
    pickle.dump(vars(_run_here(*pickle.load(sys.stdin.buffer))), sys.stdout.buffer)
