"""A server on loopback that answers each request with the next of the replies it was given."""

import asyncio
import contextlib

CLOSE = object()


class Scripted:
    """A reply is a list of steps: bytes to send, CLOSE, or an async function of the writer."""

    def __init__(self, *replies, tls=None):
        self.requests = []
        self.connections = 0
        self._replies = list(replies)
        self._tls = tls
        self._writers = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self._tls)
        port = self._server.sockets[0].getsockname()[1]
        self.url = f"http{'s' * bool(self._tls)}://127.0.0.1:{port}/account"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    def hang_up(self):
        for writer in self._writers:
            writer.close()

    async def _serve(self, reader, writer):
        self.connections += 1
        self._writers.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, asyncio.CancelledError, OSError):
            while True:
                self.requests.append(await reader.readuntil(b"\r\n\r\n"))
                # The last reply repeats, since aiohttp asks again when a connection just closes.
                for step in self._replies.pop(0) if self._replies[1:] else self._replies[0]:
                    if step is CLOSE:
                        return writer.close()
                    if callable(step):
                        await step(writer)
                    else:
                        writer.write(step)
                        await writer.drain()


def head(status, *headers):
    return "\r\n".join([f"HTTP/1.1 {status} X", *headers, "", ""]).encode()


def whole(status, body=b"", *headers):
    return head(status, f"Content-Length: {len(body)}", *headers) + body
