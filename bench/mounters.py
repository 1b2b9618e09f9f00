"""The ways in which the mount benchmark makes a server's blobs appear in a folder."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.server import CONTAINER, Server
from bench.timing import environment
from bench.tools import find
from stager.reading.fuse.status import read_status
from tests.harness import wait_until


def run_stager(server: Server, *arguments: object, command: Path | None = None) -> None:
    env = environment(server.tls.env | {"AZURE_STORAGE_SERVICE_ENDPOINT": server.endpoint})
    env["AZURE_STORAGE_SAS_TOKEN"] = server.url.partition("?")[2]
    argv = [command or find("stager"), *map(str, arguments)]
    result = subprocess.run(argv, env=env, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[tuple[Path, Path]]:
    """An empty mount point and an empty cache."""
    with tempfile.TemporaryDirectory(dir=parent, prefix="stager-bench-") as folder:
        Path(folder, "mount").mkdir()
        yield Path(folder, "mount"), Path(folder, "cache")


@contextlib.contextmanager
def with_stager(
    server: Server, parent: Path, source: object, *flags: object, command: Path | None = None
) -> Iterator[Path]:
    with _scratch(parent) as (path, cache):
        run_stager(
            server, "mount", source, path, "--daemon", "--cache-dir", cache, *flags, command=command
        )
        pid = read_status(path).pid
        try:
            if "--fill" in flags:
                wait_until(lambda: read_status(path).fill != "running", timeout=600)
            yield path
        finally:
            run_stager(server, "unmount", path)
            wait_until(lambda: not os.path.exists(f"/proc/{pid}/cwd"))


@contextlib.contextmanager
def with_rclone(server: Server, parent: Path, *flags: object) -> Iterator[Path]:
    with _scratch(parent) as (path, cache):
        argv = [find("rclone"), "mount", f":azureblob:{CONTAINER}", path, "--read-only", *flags]
        argv += ["--azureblob-sas-url", server.url, "--config", "/dev/null"]
        argv += ["--vfs-cache-mode", "full", "--cache-dir", cache, "--dir-cache-time", "1h"]
        argv += ["--attr-timeout", "1h", "--no-modtime"]
        with subprocess.Popen(list(map(str, argv)), env=environment(server.tls.env)) as process:
            try:
                wait_until(lambda: process.poll() is not None or path.is_mount())
                if process.returncode is not None:
                    raise SystemExit("rclone could not mount")
                yield path
            finally:
                process.terminate()


@contextlib.contextmanager
def downloaded(server: Server, parent: Path) -> Iterator[Path]:
    with _scratch(parent) as (path, _):
        run_stager(server, "download", server.url, path)
        yield path
