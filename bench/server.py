"""nginx as a Blob service: one workload, over TLS on loopback, on cores of its own.

The blobs share ten files of random bytes, chosen by the last digit of the name, so a workload
takes little memory and a file that lands under its neighbour's name is still caught.
"""

import base64
import contextlib
import filecmp
import hashlib
import http.client
import os
import random
import socket
import string
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path

from bench.timing import SERVER_CORES, pinned
from bench.tools import find
from bench.workloads import MIB, Workload
from tests.harness import free_port, wait_until
from tests.harness.tls import Tls, issue_certificate

TMPFS = Path("/dev/shm")
ACCOUNT = "devstoreaccount1"
CONTAINER = "data"
_HERE = Path(__file__).parent
_MODIFIED = 1_736_121_600
_SAMPLE = 200


@dataclass(frozen=True)
class Server:
    workload: Workload
    folder: Path
    """A folder in memory that lasts as long as the server. Benchmarks may put files there."""
    port: int
    tls: Tls
    md5: bool
    listing: bool

    @property
    def endpoint(self) -> str:
        return f"https://127.0.0.1:{self.port}/{ACCOUNT}"

    @property
    def url(self) -> str:
        """The container, with a SAS whose signature is not checked."""
        permission = "rl" if self.listing else "r"
        return f"{self.endpoint}/{CONTAINER}?sv=2025-01-05&sr=c&sp={permission}&sig=YmVuY2g%3D"

    def content(self, name: str) -> Path:
        """The file that holds a blob's bytes."""
        return self.folder / f"content{name.removesuffix('.bin')[-1]}"

    def take_request_count(self) -> int:
        """Requests since the last call."""
        context = self.tls.client_context()
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=context)
        with contextlib.closing(connection):
            connection.request("GET", "/requests")
            return int(connection.getresponse().read())

    def verify(self, dest: Path, names: Sequence[str]) -> None:
        """Exit unless a folder holds just these blobs: every size, and the bytes of a sample."""
        sizes = {
            str(path.relative_to(dest)): path.stat().st_size
            for path in dest.rglob("*")
            if path.is_file() and not path.name.startswith(".stager")
        }
        wrong = sizes.keys() ^ set(names) or {n for n in names if sizes[n] != self.workload.size}
        if not wrong:
            sample = random.Random(0).sample(names, min(_SAMPLE, len(names)))
            filecmp.clear_cache()
            wrong = {n for n in sample if not filecmp.cmp(dest / n, self.content(n), shallow=False)}
        if wrong:
            sys.exit(f"{len(wrong)} files in {dest} are missing, extra or wrong: {min(wrong)}, ...")


@contextlib.contextmanager
def serving(workload: Workload, *, md5: bool = False, listing: bool = False) -> Iterator[Server]:
    """With `md5`, blobs have a stored MD5. Without `listing`, List Blobs is refused."""
    with tempfile.TemporaryDirectory(dir=TMPFS, prefix="stager-bench-") as temporary:
        folder = Path(temporary)
        server = Server(workload, folder, free_port(), issue_certificate(folder), md5, listing)
        digits = range(min(10, workload.files))
        digests = [_write_content(server, digit) for digit in digits]
        _write_settings(server, digests)
        argv = [find("nginx"), "-e", "stderr", "-p", folder, "-c", _write_config(server, digests)]
        nginx = subprocess.Popen(pinned(SERVER_CORES, argv))
        try:
            wait_until(lambda: _is_listening(nginx, server.port))
            yield server
        finally:
            nginx.terminate()
            nginx.wait()


def _is_listening(nginx: subprocess.Popen[bytes], port: int) -> bool:
    if nginx.poll() is not None:
        sys.exit("nginx did not start; `make bench-tools` installs it with its Lua module")
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _write_content(server: Server, digit: int) -> str:
    """Returns the stored MD5, which is empty where the blobs have none."""
    path, size = server.content(str(digit)), server.workload.size
    with path.open("wb") as out:
        out.writelines(os.urandom(min(MIB, size - offset)) for offset in range(0, size, MIB))
    # nginx makes an ETag of the time and the size, so each content gets a time of its own.
    os.utime(path, (_MODIFIED + digit, _MODIFIED + digit))
    if not server.md5:
        return ""
    with path.open("rb") as content:
        return base64.b64encode(hashlib.file_digest(content, "md5").digest()).decode()


def _listed_properties(size: int, modified: int, md5: str) -> str:
    properties = {
        "Creation-Time": formatdate(_MODIFIED, usegmt=True),
        "Last-Modified": formatdate(modified, usegmt=True),
        "Etag": f"{modified:x}-{size:x}",
        "Content-Length": size,
        "Content-Type": "application/octet-stream",
        "Content-MD5": md5,
        "BlobType": "BlockBlob",
        "AccessTier": "Hot",
        "LeaseStatus": "unlocked",
        "LeaseState": "available",
        "ServerEncrypted": "true",
    }
    elements = "".join(f"<{tag}>{value}</{tag}>" for tag, value in properties.items())
    return f"<Properties>{elements}</Properties>"


def _write_settings(server: Server, digests: Sequence[str]) -> None:
    names = server.folder / "listing.txt"
    if server.listing:
        names.write_text("\n".join(sorted(server.workload.names())))
    properties = ", ".join(
        f"['{digit}'] = '{_listed_properties(server.workload.size, _MODIFIED + digit, md5)}'"
        for digit, md5 in enumerate(digests)
    )
    (server.folder / "settings.lua").write_text(
        f"""return {{
            endpoint = '{server.endpoint}',
            container = '{CONTAINER}',
            latency = {server.workload.latency},
            tail = {0.01 if server.workload.network else 0},
            listing = {repr(str(names)) if server.listing else "nil"},
            properties = {{ {properties} }},
        }}"""
    )


class _Template(string.Template):
    delimiter = "@"  # nginx has its own use for the dollar sign


def _write_config(server: Server, digests: Sequence[str]) -> Path:
    path = server.folder / "nginx.conf"
    config = _Template((_HERE / "nginx.conf").read_text()).substitute(
        bench=_HERE,
        folder=server.folder,
        workers=len(SERVER_CORES),
        port=server.port,
        rate="60m" if server.workload.network else "0",
        cert=server.tls.cert,
        key=server.tls.key,
        container=f"/{ACCOUNT}/{CONTAINER}",
        md5s=" ".join(f'{digit} "{md5}";' for digit, md5 in enumerate(digests)),
    )
    path.write_text(config)
    return path
