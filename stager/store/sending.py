"""Requests that have a body: uploads, and calls to the management API."""

import asyncio
from collections.abc import AsyncIterator

import aiohttp
from yarl import URL

from stager.store import http
from stager.store.base import Cause, RequestError
from stager.store.replies import MAX_LISTING_BYTES, Reply
from stager.store.urls import Endpoint
from stager.units import KIB

_PIECE = 256 * KIB
# Longer than for reads: on a slow uplink, the kernel holds many seconds' worth of what was sent.
_STALL_SECONDS = 60


class Sender:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,
                ssl=http.tls_context() if endpoint.secure else True,
                keepalive_timeout=http.IDLE_SECONDS,
            ),
            proxy=http.proxy_for(endpoint),
            headers={"user-agent": "stager"},
            skip_auto_headers=("accept-encoding", "content-type"),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=http.CONNECT_SECONDS),
        )

    async def send(self, method: str, target: str, headers: str, body: bytes | None) -> Reply:
        """One attempt. `headers` has the body's length. Redirects are not followed."""
        reply = Reply(MAX_LISTING_BYTES)
        try:
            async with (
                asyncio.timeout(_STALL_SECONDS) as deadline,
                self._session.request(
                    method,
                    URL(self._endpoint.origin + target, encoded=True),
                    headers=dict(line.split(": ", 1) for line in headers.splitlines()),
                    data=_pieces(body, deadline) if body and len(body) > _PIECE else body,
                    allow_redirects=False,
                ) as response,
            ):
                reply.head(response.status, {k.lower(): v for k, v in response.raw_headers})
                async for chunk in response.content.iter_any():
                    reply.body(chunk)
        except aiohttp.ClientConnectorCertificateError as error:
            raise http.connect_failure(self._endpoint, error.certificate_error) from None
        except (aiohttp.ClientHttpProxyError, aiohttp.ClientProxyConnectionError):
            detail = "Cannot get through the proxy. Check HTTPS_PROXY and NO_PROXY."
            raise RequestError(Cause.UNREACHABLE, detail) from None
        except aiohttp.ClientConnectorError as error:
            raise http.connect_failure(self._endpoint, error.os_error) from None
        except aiohttp.ConnectionTimeoutError:
            raise http.connect_failure(self._endpoint, TimeoutError()) from None
        except TimeoutError:
            raise RequestError(Cause.STALLED, f"Nothing moved for {_STALL_SECONDS} s.") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise http.broken(type(error).__name__) from None  # its text would quote the SAS
        return reply

    async def close(self) -> None:
        await self._session.close()


async def _pieces(body: bytes, deadline: asyncio.Timeout) -> AsyncIterator[bytes]:
    for start in range(0, len(body), _PIECE):
        yield body[start : start + _PIECE]
        if not deadline.expired():
            deadline.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
