"""Keys and SAS tokens, and how they stay fresh."""

import time
from dataclasses import replace
from pathlib import Path

from stager.errors import CredentialError
from stager.storage.base import Credential, NotAuthenticatedError
from stager.storage.signers import Sas, SharedKey, Signer
from stager.storage.urls import clean_sas

_SAS_FILE_POLL = 1.0
_SAS_ROTATION_GRACE = 30.0
_START_SECONDS = 10.0
_NOTABLE_SKEW = 120.0


class KeyCredential(Credential):
    async def recover(self, refused: Signer, refusal: NotAuthenticatedError) -> bool:
        assert isinstance(refused, SharedKey)
        server_time = refusal.server_time
        offset = refused.clock_offset if server_time is None else server_time - time.time()
        if abs(offset - refused.clock_offset) < _NOTABLE_SKEW:
            return False
        self.signer = replace(refused, clock_offset=offset)
        return True


class SasFileCredential(Credential):
    """A SAS in a file that something else replaces from time to time."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).absolute()
        self._started = time.time()
        self._first_refused: dict[Signer, float] = {}
        try:
            super().__init__(self._read())
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it holds no SAS"
            if "sig=" in path:
                raise CredentialError(
                    "A SAS was given in place of the file that holds it. "
                    "Give the file's path, or set AZURE_STORAGE_SAS_TOKEN."
                ) from None
            raise CredentialError(f"Cannot use the SAS file {path}: {reason}.") from None

    def _read(self) -> Sas:
        self.renew_at = time.monotonic() + _SAS_FILE_POLL
        with self._path.open(encoding="utf-8-sig") as file:
            token = clean_sas(file.read(16_384).rpartition("?")[2])
        if "sig=" not in token:
            raise ValueError
        return Sas(token, origin=f"the SAS file {self._path}")

    async def renew(self) -> None:
        try:
            self.signer = self._read()
        except (OSError, ValueError):
            return  # caught half written: the old token serves until the next look

    async def recover(self, refused: Signer, refusal: NotAuthenticatedError) -> bool:
        await self.renew()
        now = time.time()
        since = self._first_refused.setdefault(refused, now)
        # A token that was bad from the start is a mistake; one that lapsed may be replaced soon.
        assert isinstance(refused, Sas)
        ran_out = self._started < refused.expiry() <= (refusal.server_time or now) + 1
        lapsed = ran_out or since - self._started > _START_SECONDS
        return self.signer != refused or (lapsed and now - since < _SAS_ROTATION_GRACE)
