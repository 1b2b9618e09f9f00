"""A port on loopback that can stop answering, and replies sent as slowly or badly as asked."""

import asyncio
import socket
import ssl
import struct
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from aiohttp import web

from stager.simulator.messages import Reply, Stats
from stager.simulator.settings import NO_FAULT, Fault, Settings

_HOST = "127.0.0.1"
# A name of 1,024 characters can take twelve times that once it is percent-encoded.
_MAX_LINE = 32 * 1024

# Timers wake late. A link may catch up by this many seconds, so that it keeps its speed.
_CATCH_UP = 0.005

_CHUNK = 512 * 1024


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


def write_certificate(folder: Path) -> tuple[Path, Path]:
    """Write a self-signed certificate and its key. Clients trust it by naming the first file."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string("CN=stager simulator")
    hosts = [x509.IPAddress(ip_address(_HOST)), x509.DNSName("localhost")]
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=30))
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    certificate_file, key_file = folder / "simulator.crt", folder / "simulator.key"
    certificate_file.write_bytes(certificate.public_bytes(pem))
    key_file.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return certificate_file, key_file


class Link:
    """Carries one chunk at a time, in the order of asking."""

    def __init__(self) -> None:
        self._free_at = 0.0

    def delay(self, size: int, speed: float | None, now: float) -> float:
        """Book `size` bytes, and say how long it is until they have crossed."""
        if speed is None:
            return 0.0
        self._free_at = max(self._free_at, now - _CATCH_UP) + size / speed
        return self._free_at - now


class ReplySender:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._link = Link()

    async def send(
        self, http: web.BaseRequest, reply: Reply, fault: Fault, settings: Settings
    ) -> web.StreamResponse:
        if fault.reset:
            _reset(http)
            return web.Response()
        length = 0 if http.method == "HEAD" else reply.length
        if reply.status != 304 and not (fault.chunked and length):
            reply.headers.setdefault("Content-Length", str(reply.length))
        slowed = settings.connection_speed or settings.link_speed
        if fault is NO_FAULT and length <= _CHUNK and not slowed:
            self._count(reply, length)
            body = reply.read(0, length)
            return web.Response(status=reply.status, headers=reply.headers, body=body)

        response = web.StreamResponse(status=reply.status, headers=reply.headers)
        if fault.close:
            response.force_close()
        with suppress(ConnectionError):
            await response.prepare(http)
            await self._stream(response, reply, length, fault, settings)
            if fault.stall:
                # The handler is cancelled when the client gives up.
                await asyncio.Event().wait()
            if fault.cut and http.transport:
                http.transport.close()
        return response

    async def _stream(
        self,
        response: web.StreamResponse,
        reply: Reply,
        length: int,
        fault: Fault,
        settings: Settings,
    ) -> None:
        broken_at = length // 2 if fault.at is None else max(0, min(fault.at, length - 1))
        end = broken_at if fault.cut or fault.stall else length
        own_link, own_speed = Link(), fault.trickle or settings.connection_speed
        step = _CHUNK
        for speed in filter(None, (own_speed, settings.link_speed)):
            step = max(1, min(step, _CHUNK // 8, int(speed / 100)))  # so that it flows evenly
        for start in range(0, end, step):
            chunk = reply.read(start, min(start + step, end))
            if fault.corrupt and 0 <= (at := broken_at - start) < len(chunk):
                chunk = chunk[:at] + bytes([chunk[at] ^ 0xFF]) + chunk[at + 1 :]
            now = time.monotonic()
            own_delay = own_link.delay(len(chunk), own_speed, now)
            shared_delay = self._link.delay(len(chunk), settings.link_speed, now)
            # Sleeping even for no time lets other connections have their turn.
            await asyncio.sleep(max(own_delay, shared_delay))
            self._count(reply, len(chunk))
            await response.write(chunk)

    def _count(self, reply: Reply, size: int) -> None:
        if reply.status < 300:
            self._stats.bytes_sent += size


def _reset(http: web.BaseRequest) -> None:
    if http.transport:
        # Closing with no time to linger sends RST instead of FIN.
        connection = http.transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        http.transport.abort()
