"""A Blob container as a store: the REST calls, with a credential that is kept fresh."""

from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any, TypeVar

from stager.errors import CredentialError
from stager.store.base import Cause, Page, Properties, Read, RequestError, Sink
from stager.store.blob_rest import BlobRest
from stager.store.credentials import Credential
from stager.store.refusals import NotAuthenticatedError
from stager.store.urls import Location

T = TypeVar("T")


class BlobStore:
    def __init__(self, location: Location, credential: Credential) -> None:
        self.location = location
        self.url = location.url
        self.credential = credential
        self.rest = BlobRest(location)

    async def signed(self, attempt: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Run `attempt(signer, *args)` once."""
        credential = self.credential
        if credential.renew_at <= monotonic():
            await credential.renew()
        signer = credential.signer
        try:
            return await attempt(signer, *args)
        except NotAuthenticatedError as error:
            if await credential.recover(signer, error.server_time):
                raise RequestError(Cause.CREDENTIALS, error.detail) from None
            detail = error.detail
            if self.location.container == self.location.endpoint.account:
                detail += " In an az:// URL the container comes first, without the account."
            raise CredentialError(detail) from None

    def get(self, read: Read, sink: Sink) -> Coroutine[Any, Any, Properties | None]:
        return self.signed(self.rest.get, read, sink)

    async def properties(self, name: str) -> Properties:
        return await self.signed(self.rest.properties, name)

    async def list_page(self, prefix: str, marker: str, shallow: bool, most: int) -> Page:
        return await self.signed(self.rest.list_page, prefix, marker, shallow, most)

    async def close(self) -> None:
        await self.rest.close()
