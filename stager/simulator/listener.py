"""A port on loopback that can stop answering and start again."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

_HOST = "127.0.0.1"
# A name of 1,024 characters can take twelve times that once it is percent-encoded.
_MAX_LINE = 32 * 1024


class Listener:
    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        port: int = 0,
        tls: tuple[Path, Path] | None = None,
        on_connection: Callable[[], None] = lambda: None,
    ) -> None:
        self._handler = handler
        self._on_connection = on_connection
        self._running: tuple[asyncio.Server, web.Server] | None = None
        self._tls = None
        if tls:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.load_cert_chain(*tls)
        # Bound but never listening, this keeps others from being given the port during an outage.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self._reservation.bind((_HOST, port))
        except (OSError, OverflowError):
            self._reservation.close()
            raise
        self.port: int = self._reservation.getsockname()[1]
        self.origin = f"{'https' if tls else 'http'}://{_HOST}:{self.port}"

    async def start(self) -> None:
        if self._running:
            return
        http = web.Server(
            self._handler,
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,
            max_line_size=_MAX_LINE,
        )

        def connect() -> asyncio.Protocol:
            self._on_connection()
            return http()

        server = await asyncio.get_running_loop().create_server(
            connect, _HOST, self.port, ssl=self._tls, backlog=4096, reuse_address=True
        )
        self._running = server, http

    async def stop(self) -> None:
        """Refuse new connections and drop the open ones."""
        if not self._running:
            return
        (server, http), self._running = self._running, None
        server.close()
        # A connection that was only just accepted is known after one more turn of the loop.
        await asyncio.sleep(0)
        for connection in http.connections:
            if connection.transport:
                connection.transport.abort()

    async def close(self) -> None:
        await self.stop()
        self._reservation.close()
