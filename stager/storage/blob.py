"""A Blob container as a store: the REST calls, with a credential that is kept fresh."""

import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from stager.errors import CredentialError
from stager.storage import attempt_log
from stager.storage.base import (
    Call,
    Cause,
    Credential,
    NotAuthenticatedError,
    Page,
    Read,
    RequestError,
    Store,
    Writer,
)
from stager.storage.blob_rest import BlobRest
from stager.storage.blob_writer import BlobWriter
from stager.storage.body import Body, Properties
from stager.storage.urls import Location

T = TypeVar("T")


class BlobStore:
    local_path: str | None = None
    lists_by_prefix = True

    def __init__(self, location: Location, credential: Credential) -> None:
        self.url = location.url
        self._location = location
        self.credential = credential
        self._rest = BlobRest(location)
        self.in_worker: Callable[[Credential], Store] | None = partial(BlobStore, location)
        self.may_be_file = bool(location.split()[1])

    def subfolder(self, prefix: str) -> "BlobStore":
        location = replace(self._location, path=self._location.prefix + prefix)
        return BlobStore(location, self.credential)

    def open_writer(self, call: Call) -> Writer:
        return BlobWriter(call, self, self._location)

    def signed(self, attempt: Callable[..., Awaitable[T]], *args: Any) -> Coroutine[Any, Any, T]:
        return self._signed_by(self.credential, attempt, args)

    async def _signed_by(
        self, credential: Credential, attempt: Callable[..., Awaitable[T]], args: tuple[Any, ...]
    ) -> T:
        if credential.renew_at <= monotonic():
            await credential.renew()
        signer = credential.signer
        try:
            if attempt_log.log.isEnabledFor(logging.INFO):
                return await attempt_log.logged(attempt(signer, *args), self.url, attempt, args)
            return await attempt(signer, *args)
        except NotAuthenticatedError as error:
            if await credential.recover(signer, error):
                raise RequestError(Cause.CREDENTIALS, error.detail) from None
            detail = error.detail
            if self._location.container == self._location.endpoint.account:
                detail += " In an az:// URL the container comes first, without the account."
            raise CredentialError(detail) from None
        except RequestError as error:
            if error.cause is Cause.FORBIDDEN and await credential.do_without(signer):
                raise RequestError(Cause.CREDENTIALS, error.detail) from None
            raise

    def open(self, read: Read) -> Coroutine[Any, Any, Body | None]:
        return self._signed_by(self.credential, self._rest.get, (read,))

    async def properties(self, name: str) -> Properties:
        return await self.signed(self._rest.properties, name)

    async def list_page(self, prefix: str, marker: str, shallow: bool, most: int) -> Page:
        credential = self.credential.for_listing()
        return await self._signed_by(
            credential, self._rest.list_page, (prefix, marker, shallow, most)
        )

    async def close(self) -> None:
        await self._rest.close()
