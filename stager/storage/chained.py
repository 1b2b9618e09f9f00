"""fsspec chains that end in Blob storage, such as zip://folder::az://container/a.zip.

adlfs reads the blob. Its requests carry the credential that stager chose, and are tied to one
version of the blob.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
import fsspec
from adlfs import AzureBlobFileSystem
from azure.core.pipeline.transport import AioHttpTransport
from azure.storage.blob.aio import BlobServiceClient
from yarl import URL

from stager.errors import UsageError
from stager.redaction import redact
from stager.storage.base import Call, Cause, RequestError, Store
from stager.storage.http import proxy_for, tls_context
from stager.storage.signers import Signer
from stager.storage.urls import Location

_PROTOCOL = "stager-blob"
_API_VERSION = "2023-11-03"
_READ_AHEAD = 4 << 20  # adlfs's own 50 MiB would be fetched for each small member of an archive


class Chain:
    """`url` and `options` open the chain in fsspec, on any thread but the event loop's."""

    def __init__(
        self, outer: str, location: Location, store: Store, options: Mapping[str, Any]
    ) -> None:
        """`outer` is all before the last `::`, and `store` is that of `location`."""
        self._store = store
        self._transport = _SigningTransport(location, store)
        self.label = f"{redact(outer)}::{location.url}".removesuffix("/")
        self.url = f"{outer}::{_PROTOCOL}://{location.container}/{location.path}"
        protocols = [link.partition("://")[0] for link in outer.split("::")]
        self.options = {name: options[name] for name in protocols if name in options}
        self.options[_PROTOCOL] = {"transport": self._transport}

    async def pin(self, call: Call) -> None:
        """Tie all reads to the blob's version. A wrong credential or name is reported here."""
        try:
            if self._store.may_be_file:
                self._transport.etag = (await call(self._store.properties, "")).etag
                return
        except RequestError as error:
            if error.cause not in (Cause.NOT_FOUND, Cause.FOLDER):
                raise error.ending(f"read {self.label}") from None
        try:  # a cache may be chained to a folder
            page = await call(self._store.list_page, "", "", True, 1)
        except RequestError:
            page = None
        if not (page and (page.entries or page.folders)):
            raise UsageError(f"There is no file {self._store.url[:-1]}. Check the URL.")

    async def close(self) -> None:
        closing = asyncio.run_coroutine_threadsafe(self._transport.close(), fsspec.asyn.get_loop())
        await asyncio.wrap_future(closing)


class _BlobFileSystem(AzureBlobFileSystem):  # type: ignore[misc]
    protocol = _PROTOCOL
    cachable = False

    def __init__(self, transport: "_SigningTransport", **_: Any) -> None:
        self._transport = transport
        # With a SAS, adlfs looks for no credential of its own. This one is never sent.
        super().__init__(sas_token="unused", blocksize=_READ_AHEAD)

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.removeprefix(f"{_PROTOCOL}://").lstrip("/")  # "?" and "#" are part of a name

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, Any]:
        return {}

    def do_connect(self) -> None:
        self.service_client = BlobServiceClient(
            self._transport.location.endpoint.url,
            transport=self._transport,
            api_version=_API_VERSION,
            permit_redirects=False,
            # The engine retries reads, but an archive's index is read before it takes over.
            retry_total=3,
            initial_backoff=0,
            increment_base=2,
            random_jitter_range=1,
        )


fsspec.register_implementation(_PROTOCOL, _BlobFileSystem, clobber=True)


class _SigningTransport(AioHttpTransport):  # type: ignore[misc]
    """It runs on fsspec's event loop, and asks stager's for the current credential."""

    def __init__(self, location: Location, store: Store) -> None:
        super().__init__()
        self.session: aiohttp.ClientSession | None = None
        self.location = location
        self.etag: str | None = None
        self._signed: Callable[..., Awaitable[Signer]] = store.signed
        self._home = asyncio.get_running_loop()

    async def open(self) -> None:
        if self.session is None:
            self.session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=tls_context()),
                proxy=proxy_for(self.location.endpoint),
                auto_decompress=False,
                cookie_jar=aiohttp.DummyCookieJar(),
            )

    async def _signer(self) -> Signer:
        return await self._signed(lambda signer: asyncio.sleep(0, signer))

    async def send(self, request: Any, **options: Any) -> Any:
        asking = asyncio.run_coroutine_threadsafe(self._signer(), self._home)
        signer, url = await asyncio.wrap_future(asking), urlsplit(request.url)
        fields = {name.lower(): value for name, value in request.headers.items()}
        fields.pop("x-ms-date", None)
        if self.etag and "restype=container" not in url.query:
            fields["if-match"] = f'"{self.etag}"'
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        target, lines = signer.sign(request.method, quote(url.path, "/%$"), url.query, lines)
        signed = copy.copy(request)  # a retry starts from the unsigned one
        signed.url = URL(self.location.endpoint.origin + target, encoded=True)
        signed.headers = dict(line.split(": ", 1) for line in lines.splitlines())
        reply = await super().send(signed, **options)
        reply.request = request
        if reply.status_code == 412:
            await reply.load_body()
            raise RequestError(Cause.CHANGED, "The blob changed.")
        return reply
