"""The general path, on aiohttp: listings, properties, and everything that goes through a proxy."""

import asyncio

import aiohttp
from yarl import URL

from stager.store import http
from stager.store.base import Cause, RequestError
from stager.store.http import Receiver
from stager.store.urls import Endpoint


class GeneralTransport:
    def __init__(self, endpoint: Endpoint, proxy: str | None = None) -> None:
        self._endpoint = endpoint
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,
                ssl=http.tls_context() if endpoint.secure else True,
                keepalive_timeout=http.IDLE_SECONDS,
            ),
            proxy=proxy,
            headers={"user-agent": "stager"},
            skip_auto_headers=("accept-encoding",),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=http.CONNECT_SECONDS),
            read_bufsize=1 << 18,
        )

    async def request(self, method: str, target: str, headers: str, receiver: Receiver) -> None:
        try:
            async with (
                asyncio.timeout(http.STALL_SECONDS) as deadline,
                self._session.request(
                    method,
                    URL(self._endpoint.origin + target, encoded=True),
                    headers=dict(line.split(": ", 1) for line in headers.splitlines()),
                    allow_redirects=False,
                ) as reply,
            ):
                receiver.head(reply.status, {k.lower(): v for k, v in reply.raw_headers})
                await _stream(reply, receiver, deadline)
        except aiohttp.ClientConnectorCertificateError as error:
            raise http.connect_failure(self._endpoint, error.certificate_error) from None
        except aiohttp.ClientHttpProxyError as error:
            detail = f"The proxy answered {error.status}. Check HTTPS_PROXY and NO_PROXY."
            raise RequestError(Cause.UNREACHABLE, detail) from None
        except aiohttp.ClientProxyConnectionError:
            detail = "Cannot connect to the proxy. Check HTTPS_PROXY and NO_PROXY."
            raise RequestError(Cause.UNREACHABLE, detail) from None
        except aiohttp.ClientConnectorError as error:
            raise http.connect_failure(self._endpoint, error.os_error) from None
        except aiohttp.ConnectionTimeoutError:
            raise http.connect_failure(self._endpoint, TimeoutError()) from None
        except TimeoutError:
            raise http.stalled() from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            # Only the kind: aiohttp's messages quote the URL, and with it the SAS.
            raise http.broken(type(error).__name__) from None

    async def close(self) -> None:
        await self._session.close()


async def _stream(
    reply: aiohttp.ClientResponse, receiver: Receiver, deadline: asyncio.Timeout
) -> None:
    loop = asyncio.get_running_loop()
    recent = 0
    async for chunk in reply.content.iter_any():
        recent += len(chunk)
        if (backlog := receiver.body(chunk)) is not None:
            deadline.reschedule(None)
            await asyncio.wait([backlog])
        if recent >= http.STALL_BYTES or backlog is not None:
            recent = 0
            deadline.reschedule(loop.time() + http.STALL_SECONDS)
