"""A Blob container as a store: the REST calls, with a credential that is kept fresh."""

import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from stager.errors import CredentialError
from stager.store import attempt_log
from stager.store.base import (
    Call,
    Cause,
    OpenSmallGets,
    Page,
    Properties,
    Read,
    RequestError,
    SignedGet,
    Sink,
    Writer,
)
from stager.store.blob_rest import BlobRest
from stager.store.credentials import Credential
from stager.store.members import with_members
from stager.store.refusals import NotAuthenticatedError
from stager.store.signers import Signer
from stager.store.urls import Location

T = TypeVar("T")


def _get_in_worker(location: Location) -> tuple[SignedGet, OpenSmallGets]:
    rest = BlobRest(location)
    return with_members(rest.get), rest.open_small_gets


class BlobStore:
    local_path: str | None = None
    lists_by_prefix = True

    def __init__(self, location: Location, credential: Credential) -> None:
        self.url = location.url
        self._location = location
        self._credential = credential
        self._rest = BlobRest(location)
        self.signed_get: SignedGet = with_members(self._rest.get)
        self.open_small_gets: OpenSmallGets = self._rest.open_small_gets
        self.get_in_worker: Callable[[], tuple[SignedGet, OpenSmallGets]] | None = partial(
            _get_in_worker, location
        )
        self.may_be_file = bool(location.split()[1])

    def subfolder(self, prefix: str) -> "BlobStore":
        location = replace(self._location, path=self._location.prefix + prefix)
        return BlobStore(location, self._credential)

    def open_writer(self, call: Call) -> Writer:
        from stager.store.blob_writer import BlobWriter  # it loads Microsoft's SDK

        return BlobWriter(call, self, self._location)

    def ready_signer(self) -> Signer | None:
        credential = self._credential
        if credential.renew_at <= monotonic() or attempt_log.log.isEnabledFor(logging.INFO):
            return None
        return credential.signer

    def signed(self, attempt: Callable[..., Awaitable[T]], *args: Any) -> Coroutine[Any, Any, T]:
        return self._signed_by(self._credential, attempt, args)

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
            if error.cause is Cause.FORBIDDEN and credential.do_without(signer):
                raise RequestError(Cause.CREDENTIALS, error.detail) from None
            raise

    def get(self, read: Read, sink: Sink) -> Coroutine[Any, Any, Properties | None]:
        return self.signed(self.signed_get, read, sink)

    async def properties(self, name: str) -> Properties:
        return await self.signed(self._rest.properties, name)

    async def list_page(self, prefix: str, marker: str, shallow: bool, most: int) -> Page:
        credential = self._credential.for_listing()
        return await self._signed_by(
            credential, self._rest.list_page, (prefix, marker, shallow, most)
        )

    async def close(self) -> None:
        await self._rest.close()
