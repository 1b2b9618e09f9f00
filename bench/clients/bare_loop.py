"""Bytes from socket to file and nothing else: no retries, checks, renames or state.

Nobody should download this way. It shows what Python can do on the machine at all.
"""

import asyncio
import os
import ssl
from collections.abc import Iterator
from urllib.parse import SplitResult

import aiofastnet
import httptools

from bench.clients import run

TLS = ssl.create_default_context()


class Saver(asyncio.Protocol):
    """Writes the body of the next reply to `file`, then gives its status to `status`."""

    file: int
    status: asyncio.Future[int]

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, piece: bytes) -> None:
        os.write(self.file, piece)

    def on_message_complete(self) -> None:
        self.status.set_result(self._parser.get_status_code())


async def download(url: SplitResult, names: Iterator[str], dest: str) -> None:
    loop = asyncio.get_running_loop()
    transport, saver = await aiofastnet.create_connection(
        loop, Saver, url.hostname, url.port, ssl=TLS, server_hostname=url.hostname
    )
    before, after = f"GET {url.path}/", f"?{url.query} HTTP/1.1\r\nHost: {url.netloc}\r\n\r\n"
    for name in names:
        saver.file = os.open(f"{dest}/{name}", os.O_CREAT | os.O_WRONLY, 0o644)
        saver.status = loop.create_future()
        transport.write(f"{before}{name}{after}".encode())
        if (status := await saver.status) != 200:
            raise OSError(f"{name}: HTTP {status}")
        os.close(saver.file)
    transport.close()


if __name__ == "__main__":
    run(download)
