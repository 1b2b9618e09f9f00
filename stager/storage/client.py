"""The HTTP client: a pool of connections to one host, made directly or through a proxy."""

import asyncio
import base64
import contextlib
import functools
import socket
import ssl
import tempfile
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import aiofastnet
import aiohappyeyeballs

from stager.errors import UsageError
from stager.storage import http
from stager.storage.base import Cause, RequestError
from stager.storage.body import Bytes
from stager.storage.connection import SOCKET_READ, TLS_RECORD, Connection, Reply
from stager.storage.http import Traffic, current_traffic
from stager.storage.urls import Endpoint
from stager.units import KIB, MIB

# Requests sent back to back cost a tenth less. After larger replies, waiting would idle the link.
_TINY_REPLY = 32 * KIB
_NEXT_ADDRESS_SECONDS = 0.25  # for which a host's address may be silent before the next is tried
_TLS_TRIAL_SECONDS = 1.0
_PROXY_ADVICE = "Check HTTPS_PROXY and NO_PROXY."


@functools.cache
def keep_large_blocks() -> None:
    """Having freed one large block, glibc reuses such blocks instead of mapping each afresh."""
    bytes(30 * MIB)


class Client:
    """Redirects are not followed, and bodies are not decoded."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._proxy = urlsplit(proxy) if (proxy := http.proxy_for(endpoint)) else None
        self._has_tried_tls = False
        self._quick_trust = True  # until a certificate is refused
        self._origin = ""
        self._common = f"HTTP/1.1\r\nhost: {endpoint.authority}\r\nuser-agent: stager\r\n"
        if self._proxy and not endpoint.secure:  # with no tunnel, the proxy is told each time
            self._origin = endpoint.origin
            self._common += _proxy_authorization(self._proxy)
        # Each read is parsed at once, so one buffer serves all and stays in the CPU's cache.
        self._buffer = memoryview(bytearray(SOCKET_READ + TLS_RECORD))
        keep_large_blocks()
        self._idle: list[Connection] = []
        self._outbox: list[tuple[Connection, bytes]] = []
        self._all: list[Connection] = []
        self._watch: asyncio.Task[None] | None = None

    async def request(
        self,
        method: str,
        target: str,
        headers: str,
        body: Bytes = b"",
        *,
        most: int = MIB,
        streams: bool = False,
        slow: bool = False,
    ) -> Reply:
        """With a `body`, `headers` has its content-length.

        The reply is whole, and refused past `most` bytes, unless it `streams` and is long. A `slow`
        call is one that the service may think about for long, so it is never hurried.
        """
        traffic = Traffic() if slow else current_traffic.get()
        traffic.name, traffic.sent = target.partition("?")[0], len(body)
        while self._idle:
            if (connection := self._idle.pop()).open:
                break
        else:
            traffic.waiting = traffic.on_new_connection = True
            connection = await self._connect()
        if not body and method in ("PUT", "POST"):
            headers += "content-length: 0\r\n"
        reply = connection.expect(method, most, streams, traffic, http.patience(len(body), slow))
        head = f"{method} {self._origin}{target} {self._common}{headers}\r\n".encode()
        if body or connection.last_reply_bytes > _TINY_REPLY:
            connection.send(head, body)
        else:
            if not self._outbox:
                self._loop.call_soon(self._send_all)
            self._outbox.append((connection, head))
        try:
            return await reply
        except RequestError as error:
            if error.cause is Cause.NETWORK and traffic.on_new_connection:
                await self._refuse_tls_port()
            raise
        except asyncio.CancelledError:
            # A reply that has just ended has passed its connection on.
            if reply.cancelled() or (not reply.exception() and reply.result().connection):
                connection.abort()
            raise

    def _send_all(self) -> None:
        outbox, self._outbox = self._outbox, []
        for connection, head in outbox:
            connection.send(head)

    async def _connect(self) -> Connection:
        self._loop = asyncio.get_running_loop()
        endpoint, connection = self._endpoint, Connection(self._buffer, self._idle)
        was_quick = self._quick_trust
        try:
            async with asyncio.timeout(http.CONNECT_SECONDS):
                if self._proxy is None:
                    tls = http.tls_context(quick=was_quick) if endpoint.secure else None
                    await _open(connection, endpoint.host, endpoint.port, tls)
                else:
                    await self._open_through(self._proxy, connection)
        except (OSError, UnicodeError) as error:
            if was_quick and isinstance(error, ssl.SSLCertVerificationError):
                self._quick_trust = False
                return await self._connect()
            raise http.connect_failure(endpoint, error) from None
        self._all.append(connection)
        if self._watch is None:
            self._watch = asyncio.create_task(self._watch_connections())
        return connection

    async def _refuse_tls_port(self) -> None:
        """A port that wants TLS hangs up on plain HTTP, and no retry would change that."""
        endpoint, trial = self._endpoint, Connection(self._buffer, [])
        if endpoint.secure or self._proxy or self._has_tried_tls:
            return
        try:
            async with asyncio.timeout(_TLS_TRIAL_SECONDS):
                await _open(trial, endpoint.host, endpoint.port, http.tls_context(quick=True))
            trial.abort()
        except ssl.SSLCertVerificationError:
            pass
        except OSError:
            self._has_tried_tls = True
            return
        raise UsageError(f"{endpoint.authority} speaks TLS. Write https://, or correct the port.")

    async def _open_through(self, proxy: SplitResult, connection: Connection) -> None:
        endpoint = self._endpoint
        tls = http.tls_context() if proxy.scheme == "https" else None
        near = Connection(self._buffer, []) if endpoint.secure else connection
        try:
            await _open(near, proxy.hostname or "", proxy.port or (443 if tls else 80), tls)
        except OSError:
            detail = f"Cannot connect to the proxy. {_PROXY_ADVICE}"
            raise RequestError(Cause.UNREACHABLE, detail) from None
        except ValueError:
            raise UsageError(
                f"The proxy's URL is not valid. {_PROXY_ADVICE} Percent-encode any password."
            ) from None
        if near is connection:
            return
        try:
            reply = near.expect("CONNECT", MIB, False, Traffic(), http.STALL_SECONDS)
            place = f"{endpoint.authority.removesuffix(f':{endpoint.port}')}:{endpoint.port}"
            lines = f"CONNECT {place} HTTP/1.1\r\nhost: {place}\r\n{_proxy_authorization(proxy)}"
            near.send(f"{lines}\r\n".encode())
            if (status := (await reply).status) != 200:
                detail = f"The proxy answered {status}. {_PROXY_ADVICE}"
                raise RequestError(Cause.UNREACHABLE, detail)
            connection.transport = await _network("start_tls")(
                near.transport, connection, http.tls_context(), server_hostname=endpoint.host
            )
        except BaseException:
            near.abort()
            raise

    async def _watch_connections(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._all = [connection for connection in self._all if connection.open]
            for connection in self._all:
                connection.second_passed()

    async def close(self) -> None:
        for connection in self._all:
            connection.abort(http.broken("stager is closing"))
        if self._watch is not None:
            self._watch.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._watch


def _network(name: str) -> Any:
    """aiofastnet's form of this method of the event loop, or else the loop's own.

    Where Python has OpenSSL built in, as uv's has, aiofastnet cannot resume a paused connection.
    And its handshake never ends if it cannot write the certificate to a temporary file.
    """
    loop = asyncio.get_running_loop()
    if aiofastnet.OPENSSL_DYN_LIBS is None or not _has_temporary_space():
        return getattr(loop, name)

    def call(*args: Any, **keywords: Any) -> Any:
        if keywords["server_hostname"]:
            keywords.update(ssl_incoming_bio_size=SOCKET_READ, ssl_outgoing_bio_size=TLS_RECORD)
        return getattr(aiofastnet, name)(loop, *args, **keywords)

    return call


def _has_temporary_space() -> bool:
    """A container's root may be read-only, and any disk may be full."""
    try:
        with tempfile.TemporaryFile(buffering=0) as file:
            return bool(file.write(b"?"))
    except OSError:
        return False


async def _open(connection: Connection, host: str, port: int, tls: ssl.SSLContext | None) -> None:
    loop = asyncio.get_running_loop()
    addresses = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    plain = await aiohappyeyeballs.start_connection(
        addresses,
        happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS,
    )
    await _network("create_connection")(
        lambda: connection,
        sock=plain,
        ssl=tls,
        server_hostname=host if tls else None,
    )


def _proxy_authorization(proxy: SplitResult) -> str:
    if proxy.username is None:
        return ""
    secret = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return f"proxy-authorization: Basic {base64.b64encode(secret.encode()).decode()}\r\n"
