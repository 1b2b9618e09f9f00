"""The HTTP client, against a server that answers as it is told."""

import asyncio
import contextlib
import gzip

import pytest

from stager.errors import UnavailableError
from stager.storage import http
from stager.storage.base import Cause, Read, RequestError
from stager.storage.client import Client
from stager.storage.replies import blob_body
from stager.storage.urls import parse_endpoint
from tests.harness import free_port
from tests.storage.scripted import CLOSE, Scripted, head, whole

HELLO = whole(200, b"hello")
CHUNKED = head(200, "Transfer-Encoding: chunked")
ETAG = 'ETag: "0x1"'
RANGE = (ETAG, "Content-Range: bytes 2-5/10")


@pytest.fixture
def converse():
    """Runs `scenario(get, server)` against a server that has these replies."""

    async def run(scenario, *replies, tls=None):
        def get(target="/a?sig=SECRET"):
            return transport.request("GET", target, "x-ms-version: 1\r\n", streams=True)

        async with Scripted(*replies, tls=tls) as server, asyncio.timeout(60):
            transport = Client(parse_endpoint(server.url))
            try:
                return await scenario(get, server)
            finally:
                await transport.close()

    return lambda *args, **options: asyncio.run(run(*args, **options))


async def failure(request):
    with pytest.raises(RequestError) as caught:
        await request
    assert "SECRET" not in str(caught.value)
    return caught.value.cause


async def pause(_):
    await asyncio.sleep(0.002)


@pytest.mark.parametrize(
    "steps",
    [
        [HELLO],
        [step for byte in HELLO for step in (bytes([byte]), pause)],
        [CHUNKED, b"2;note=1\r\nhe\r\n", pause, b"3\r\nllo\r\n0\r\n\r\n"],
        [CHUNKED, b"5\r\nhello\r\n0\r\nX-Trailer: 1\r\n\r\n"],
        [head(100), head(103, "X-Early: 1"), pause, HELLO],
    ],
    ids=["plain", "byte by byte", "chunked", "trailer", "interim replies"],
)
def test_replies_arrive_whole_on_one_connection(converse, steps):
    async def scenario(get, server):
        for _ in range(2):
            reply = await get()
            assert (reply.status, reply.content) == (200, b"hello")
            assert b"x-early" not in reply.headers
        assert server.connections == 1

    converse(scenario, steps)


def test_the_request_goes_as_given_and_the_reply_comes_as_sent(converse):
    packed = gzip.compress(b"hello")

    async def scenario(get, server):
        reply = await get(target="/a/../k%3Dv%2C%2541?sig=a%2Bb")
        assert (reply.status, reply.content) == (307, packed)
        assert reply.headers[b"content-encoding"] == b"gzip"
        await get()
        first, second = server.requests
        assert first.startswith(b"GET /a/../k%3Dv%2C%2541?sig=a%2Bb HTTP/1.1\r\n")
        assert b"\r\nx-ms-version: 1\r\n" in first
        assert b"accept-encoding" not in first.lower()
        assert b"cookie" not in second.lower()

    extras = "Content-Encoding: gzip", "Location: /b", "Set-Cookie: a=b"
    converse(scenario, [whole(307, packed, *extras)])


def test_a_304_has_no_body_whatever_length_it_states(converse):
    async def scenario(get, _):
        assert (await get()).status == 304
        assert (await get()).content == b"hello"

    converse(scenario, [head(304, "Content-Length: 5")], [HELLO])


@pytest.mark.parametrize(
    "steps",
    [
        [CLOSE],
        [HELLO[:20], CLOSE],
        [HELLO[:-1], CLOSE],
        [CHUNKED, b"5\r\nhello\r\n", CLOSE],
        [CHUNKED, b"zz\r\nhello\r\n", pause, CLOSE],
        [b"SSH-2.0-OpenSSH\r\n\r\n"],
        [head(200, "Content-Length: 5", "Content-Length: 6"), b"hello!"],
        [head(200, "Content-Length: -5")],
        [b"HTTP/1.1 200 OK\r\nX-Long: ", b"a" * (2 << 20)],
        [b"HTTP/1.1 200 OK\r\n", *(b"X-%d: %s\r\n" % (n, b"a" * 4000) for n in range(600))],
    ],
    ids=[
        *("nothing", "cut head", "cut body", "no last chunk", "bad chunk", "not HTTP"),
        *("two lengths", "negative length", "endless header", "endless headers"),
    ],
)
def test_a_broken_reply_is_a_network_failure(converse, steps):
    async def scenario(get, _):
        assert await failure(get()) is Cause.NETWORK

    converse(scenario, steps)


@pytest.mark.parametrize(
    "steps",
    [
        [whole(206, b"abc", *RANGE)],
        [whole(206, b"abcde", *RANGE)],
        [whole(206, b"abcd", ETAG, "Content-Range: bytes 0-3/10")],
        [whole(206, b"abcd", ETAG, "Content-Range: bytes 2-5/*")],
        [whole(206, b"abcd", ETAG)],
        [whole(206, b"abcd", "Content-Range: bytes 2-5/10")],
        [whole(200, b"abcd", ETAG)],
        [head(200, ETAG), b"abcd", CLOSE],
        [head(206, *RANGE), b"abc", CLOSE],
        [whole(500, b"x" * (2 << 20))],
    ],
    ids=[
        *("short", "long", "other range", "no total", "no range", "no ETag", "range ignored"),
        *("close-delimited", "close-delimited and cut", "oversized error"),
    ],
)
def test_only_the_range_asked_for_passes_as_a_blob(converse, steps):
    async def read(get):
        blob_body(await get(), Read("a", 2, 4))

    async def scenario(get, _):
        assert await failure(read(get)) in (Cause.SERVER_ERROR, Cause.NETWORK)

    converse(scenario, steps)


@pytest.mark.parametrize(
    "first",
    [[HELLO], [whole(200, b"hello", "Connection: close")], [HELLO + whole(200, b"wrong")]],
    ids=["idle", "announced", "after a reply too many"],
)
def test_a_connection_that_the_server_closed_is_replaced(converse, first):
    async def scenario(get, server):
        assert (await get()).content == b"hello"
        server.hang_up()
        await asyncio.sleep(0.1)
        assert (await get()).content == b"again"
        assert server.connections == 2

    converse(scenario, first, [whole(200, b"again")])


def long_head(size):
    return head(200, ETAG, f"Content-Length: {size}")


@pytest.mark.parametrize("ending", ["cancelled", "closed unread", "cancelled in its body"])
def test_the_rest_of_an_abandoned_reply_reaches_nobody(converse, ending):
    async def read(get):
        with contextlib.closing(blob_body(await get(), Read("a", 0, size))) as body:
            if ending != "closed unread":
                await body.read(size)

    async def scenario(get, server):
        await asyncio.wait([reading := asyncio.create_task(read(get))], timeout=0.2)
        assert reading.cancel() == (ending != "closed unread")
        await asyncio.wait([reading])
        assert (await get()).content == b"again"
        assert server.connections == 2

    size = 100 if ending == "cancelled" else 2 << 20
    converse(scenario, [long_head(size), b"x"], [whole(200, b"again")])


def test_a_reader_that_pauses_holds_back_the_sender_and_is_no_stall(converse, monkeypatch):
    monkeypatch.setattr(http, "STALL_SECONDS", 1)
    pieces, sent = [bytes([n]) * (1 << 20) for n in range(64)], asyncio.Event()

    async def note_the_end(_):
        sent.set()

    async def scenario(get, _):
        body = blob_body(await get(), Read("a", 0, 64 << 20))
        assert await body.read(1 << 20) == pieces[0]
        await asyncio.sleep(2.2)
        assert not sent.is_set()
        assert await body.read(63 << 20) == b"".join(pieces[1:])

    converse(scenario, [long_head(64 << 20), *pieces, note_the_end])


def test_a_trickle_is_a_stall(converse, monkeypatch):
    monkeypatch.setattr(http, "STALL_SECONDS", 0.5)

    async def trickle(writer):
        while not writer.is_closing():
            writer.write(b"x")
            await asyncio.sleep(0.1)

    async def scenario(get, _):
        assert await failure(get()) is Cause.STALLED

    converse(scenario, [head(200, "Content-Length: 100000"), trickle])


def test_tls_is_verified(converse, tls, monkeypatch):
    async def scenario(get, _):
        return (await get()).content

    with pytest.raises(UnavailableError, match=r"not trusted.*SSL_CERT_FILE"):
        converse(scenario, [HELLO], tls=tls.server_context())
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.ca))
    assert converse(scenario, [HELLO], tls=tls.server_context()) == b"hello"


def test_a_trusted_certificate_for_another_host_is_refused(tls, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.ca))

    async def scenario():
        server = await asyncio.start_server(print, "127.0.0.2", 0, ssl=tls.server_context())
        transport = Client(
            parse_endpoint(f"https://127.0.0.2:{server.sockets[0].getsockname()[1]}")
        )
        with contextlib.closing(server), pytest.raises(UnavailableError, match="mismatch"):
            await transport.request("GET", "/", "")
        await transport.close()

    asyncio.run(scenario())


def test_a_closed_port_is_unreachable():
    async def scenario():
        transport = Client(parse_endpoint(f"http://127.0.0.1:{free_port()}/account"))
        request = transport.request("GET", "/a?sig=SECRET", "")
        assert await failure(request) is Cause.UNREACHABLE
        await transport.close()

    asyncio.run(scenario())
