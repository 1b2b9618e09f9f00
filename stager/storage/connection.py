"""One keep-alive HTTP connection, which carries one request at a time.

A short reply is gathered whole before its reader wakes. A long one is received straight into the
memory that its reader lends, or fed to it piece by piece, and the connection pauses meanwhile.
"""

import asyncio
from collections.abc import Callable

import httptools

from stager.storage import http
from stager.storage.body import Bytes
from stager.storage.http import Headers, Traffic
from stager.units import KIB, MIB

LONGEST_GATHERED = MIB
_MAX_HEAD_BYTES = MIB
TLS_RECORD = 17 * KIB
SOCKET_READ = 15 * TLS_RECORD
# aiofastnet resumes only when the socket has more, so a reply's end must not wait in its buffers.
_UNPAUSED_END = SOCKET_READ + TLS_RECORD
_READ_SIZE = 36 * KIB  # holds a small reply; the rest of a longer one bypasses the parser
_BODY_PIECE = 256 * KIB
_NOTHING = memoryview(b"")
_HEAD_ONLY = ("HEAD", "CONNECT")


class Reply:
    """With a `connection`, the last `missing` bytes of the body are still to be read from that.

    Their end may arrive unasked, as a new `content`.
    """

    content: Bytes = b""
    missing = 0
    connection: "Connection | None" = None

    def __init__(self, status: int, headers: Headers) -> None:
        self.status = status
        self.headers = headers


class Connection(asyncio.BufferedProtocol):
    """The `on_*` methods are the parser's callbacks."""

    transport: asyncio.Transport

    def __init__(self, buffer: memoryview, idle: list["Connection"]) -> None:
        """It joins `idle` whenever it can take another request."""
        self.open = True
        self.last_reply_bytes = 0
        self._loop = asyncio.get_running_loop()
        self._idle = idle
        self._scratch, self._buffer = buffer, buffer[:_READ_SIZE]
        self._headers: Headers = {}
        self.on_header = self._headers.__setitem__  # no Python frame for each header
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._names: list[bytes] = []
        self._lower_names: list[bytes] = []
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[Reply] | None = None
        self._reply: Reply | None = None
        self._error: BaseException | None = None
        self._space = _NOTHING  # where the next bytes of a plain body go, past the parser
        self._take: Callable[[Bytes], None] | None = None  # is fed the next `_to_feed` bytes
        self._to_feed = 0
        self._unsent = _NOTHING  # of the request's body
        self._is_whole = self._keeps_alive = False
        self._may_write = True
        self._reply_bytes = self._recent_bytes = self._quiet_seconds = 0

    def expect(
        self, method: str, most: int, streams: bool, traffic: Traffic, patience: float
    ) -> "asyncio.Future[Reply]":
        """The next reply, of which `most` bytes may be held. Abort if the wait is given up."""
        self._method, self._most, self._streams = method, most, streams
        self._traffic, self._patience = traffic, patience
        self.last_reply_bytes, self._reply_bytes = self._reply_bytes, 0
        return self._wait()

    def _wait(self) -> "asyncio.Future[Reply]":
        self._waiter = waiter = self._loop.create_future()
        self._traffic.waiting, self._quiet_seconds = True, 0
        if not self.open:
            self.abort()
        return waiter

    async def readinto(self, space: memoryview) -> None:
        """Fill `space` with the next bytes of a long reply."""
        self._space = space
        waiter = self._wait()
        if self.open:
            self.transport.resume_reading()
        await waiter

    async def feed(self, size: int, take: Callable[[Bytes], None]) -> None:
        """Like `readinto`, but the bytes are used while they are still in the CPU's cache."""
        self._take, self._to_feed = take, size
        await self.readinto(self._scratch[:size])

    def send(self, head: bytes, body: Bytes = b"") -> None:
        if len(body) > _BODY_PIECE:
            self._unsent, body = memoryview(body), b""
        if self.open:
            self.transport.write(head + body)
            if self._unsent:
                self._send_body()

    def _send_body(self) -> None:
        """Each piece that the connection takes is progress."""
        while self._unsent and self._may_write and self.open:
            piece, self._unsent = self._unsent[:_BODY_PIECE], self._unsent[_BODY_PIECE:]
            self._quiet_seconds = 0
            self.transport.write(piece)
        if not self._unsent:
            self._unsent = _NOTHING  # an empty view would keep the whole body alive

    def pause_writing(self) -> None:
        self._may_write = False

    def resume_writing(self) -> None:
        self._may_write = True
        self._loop.call_soon(self._send_body)

    def abort(self, error: BaseException | None = None) -> None:
        self._error = self._error or error
        self._space = self._unsent = _NOTHING
        self._take = None
        if self.open:
            self.open = False
            self.transport.abort()
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            self._traffic.waiting = False
            if not waiter.done():
                waiter.set_exception(self._error or http.broken("closed"))

    def second_passed(self) -> None:
        """Counting calls instead of reading a clock keeps a blocked loop from looking stalled."""
        waits_for_reader = self._reply is not None and self._waiter is None
        if self._recent_bytes >= http.STALL_BYTES or waits_for_reader:
            self._recent_bytes = self._quiet_seconds = 0
        self._quiet_seconds += 1
        limit: float = http.IDLE_SECONDS
        if self._waiter is not None:
            limit = max(self._patience, http.JAM_SECONDS if self._traffic.in_jam else 0)
        if self._quiet_seconds > limit:
            self.abort(http.stalled(limit))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self.open = False
        self.abort(http.broken(exc or "closed before the reply was whole"))

    def eof_received(self) -> None:
        self.abort(http.broken("closed before the reply was whole"))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._space or self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._waiter is None:
            return self.abort()  # nobody asked
        self._recent_bytes += nbytes
        self._reply_bytes += nbytes
        self._traffic.received += nbytes
        if self._space:
            return self._filled(nbytes)
        try:
            self._parser.feed_data(self._buffer[:nbytes])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not self._is_whole:
                return self.abort(http.broken("the reply is not valid HTTP"))
            self._keeps_alive = False  # more followed than was asked for
        if (reply := self._reply) is None:
            if self._reply_bytes > _MAX_HEAD_BYTES:
                self.abort(http.broken("the reply's headers never end"))
        elif self._is_whole:
            reply.content = b"".join(self._chunks)
            self._finish(reply)
        elif self._method in _HEAD_ONLY:
            self._bypass_parser()
            self._finish(reply)
        elif (length := reply.headers.get(b"content-length")) is not None:
            self._begin_plain_body(reply, int(length))
        elif sum(map(len, self._chunks)) > self._most:
            self.abort(http.too_long())

    def _bypass_parser(self) -> None:
        self._parser = httptools.HttpResponseParser(self)  # the old one still expects the body

    def _begin_plain_body(self, reply: Reply, length: int) -> None:
        self._bypass_parser()
        start = b"".join(self._chunks)
        reply.missing = length - len(start)
        # A paused connection can lose its last bytes when the server closes it.
        may_stream = self._streams and self._keeps_alive and reply.status in (200, 206)
        if may_stream and length > LONGEST_GATHERED:
            reply.content, reply.connection = start, self
            self._pause(reply)
        elif length > self._most:
            self.abort(http.too_long())
        else:
            reply.content = content = bytearray(length)
            content[: len(start)] = start
            self._space = memoryview(content)[len(start) :]

    def _filled(self, count: int) -> None:
        reply = self._reply
        assert reply is not None
        reply.missing -= count
        if self._take is None:
            self._space = self._space[count:] or _NOTHING
        elif self._waiter is None or self._waiter.done():  # its reader has been cancelled
            return self.abort()
        else:
            try:
                self._take(self._space[:count])
            except Exception as error:
                return self.abort(error)
            self._to_feed -= count
            self._space = self._scratch[: self._to_feed] or _NOTHING
            if not self._to_feed:
                self._take = None
        if not reply.missing:
            self._finish(reply)
        elif not self._space and reply.missing > _UNPAUSED_END:
            self._pause(reply)
        elif not self._space:
            reply.content = end = bytearray(reply.missing)
            self._space = memoryview(end)

    def _pause(self, reply: Reply) -> None:
        self.transport.pause_reading()
        self._wake(reply)

    def _finish(self, reply: Reply) -> None:
        self._reply = reply.connection = None
        self._is_whole = False
        self._chunks.clear()
        self._headers.clear()  # of a chunked reply's trailers
        is_wanted = self._wake(reply)
        if is_wanted and self._keeps_alive and not self._unsent:  # a refusal may come early
            self._idle.append(self)
        else:
            self.abort()

    def _wake(self, reply: Reply) -> bool:
        """False if the reader has been cancelled."""
        waiter, self._waiter, self._traffic.waiting = self._waiter, None, False
        if waiter is None or waiter.done():
            return False
        waiter.set_result(reply)
        return True

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if self._reply is not None or not (status >= 200 or 100 <= status <= 103):
            raise ValueError  # a second reply to one request, or a status that does not exist
        if status >= 200:
            # Replies repeat the same names, so they are put in lower case only when they differ.
            if (names := list(self._headers)) != self._names:
                self._names, self._lower_names = names, [name.lower() for name in names]
            self._reply = Reply(status, dict(zip(self._lower_names, self._headers.values())))  # noqa: B905
            self._keeps_alive = self._parser.should_keep_alive() or self._method == "CONNECT"
        self._headers.clear()

    def on_message_complete(self) -> None:
        self._is_whole = self._reply is not None
