"""`doctor`: what a run needs, tried one step at a time, with the fix for each."""

import asyncio
import contextlib
import ipaddress
import os
import resource
import shutil
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stager.engine.engine import Engine
from stager.engine.limiter import affordable_concurrency
from stager.engine.pacer import DEFAULT_CONCURRENCY
from stager.engine.reads import probe
from stager.errors import CredentialError, DiskError, StagerError, UnavailableError, UsageError
from stager.files import Place
from stager.formats import Result
from stager.options import Options, place_text
from stager.reading.fuse.launching import OwnedMount
from stager.reading.opening import cache_dir_of
from stager.redaction import redact
from stager.selection.entry import Entry
from stager.sources.listing import Lister
from stager.sources.open_subset import open_subset
from stager.sources.registry import is_reference
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.storage.base import Cause, RequestError
from stager.storage.client import Client
from stager.storage.http import Headers, connect_failure, proxy_for
from stager.storage.refusals import parse_date
from stager.storage.sign_in import NoTokenError, fetch_token, identity_is_configured
from stager.storage.signers import Withheld
from stager.storage.urls import Endpoint, is_loopback, parse_location
from stager.threads import in_thread
from stager.units import GIB, format_size

_STEP_SECONDS = 10.0
_MOUNT_SECONDS = 30.0  # it starts a process
_NOTABLE_SKEW = 120.0
_LITTLE_ROOM = GIB
_UNLIKELY_NAME = ".stager-doctor"  # "no such blob" proves the right to read as well as a blob does

State = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Check(Result):
    name: str
    state: State
    detail: str  # what was found and, unless all is well, the fix
    exit_code: int = 0


@dataclass(frozen=True)
class DoctorReport(Result):
    checks: list[Check]
    exit_code: int  # of the first check that failed

    def __str__(self) -> str:
        return "\n".join(f"{c.state:8} {c.name:11} {c.detail}" for c in self.checks)


class _Warning(Exception):
    """A download would work, but something else would not, or not as well."""


class Checkup:
    def __init__(self, session: Session, options: Options) -> None:
        self._session = session
        self._options = options
        self._engine = Engine(session.limiter)
        self._checks: list[Check] = []
        self._reached: dict[Endpoint, bool] = {}
        self._listed: list[str] = []

    async def run(self, source: Place | None) -> DoctorReport:
        if source is None:
            await self._check_account()
        else:
            await self._check_source(place_text(source, "SOURCE"))
        why = "Give a SOURCE to check this." if source is None else "This source needs none."
        why = "An earlier step failed." if self._exit_code() else why
        for name in ("DNS", "TLS", "clock", "credential", "list", "read"):
            if all(check.name != name for check in self._checks):
                self._checks.append(Check(name, "skipped", why))
        await self._check("FUSE", _try_mount(), seconds=None)
        await self._check("cache disk", in_thread(_cache_disk, cache_dir_of(self._options)))
        await self._check("open files", in_thread(_open_files, self._options.concurrency))
        return DoctorReport(self._checks, self._exit_code())

    def _exit_code(self) -> int:
        return next((check.exit_code for check in self._checks if check.exit_code), 0)

    async def _check(
        self, name: str, finding: Awaitable[str], seconds: float | None = _STEP_SECONDS
    ) -> bool:
        """Record a step's outcome, and say whether the steps that depend on it can go on."""
        async with self._step(name, seconds):
            self._checks.append(Check(name, "ok", await finding))
        return self._checks[-1].state != "failed"

    @contextlib.asynccontextmanager
    async def _step(self, name: str, seconds: float | None = _STEP_SECONDS) -> AsyncIterator[None]:
        """Record what the block raises as the step's warning or failure."""
        self._engine.last_error = ""
        try:
            async with asyncio.timeout(seconds):
                yield
            return
        except _Warning as warning:
            self._checks.append(Check(name, "warning", str(warning)))
            return
        except TimeoutError:
            said = self._engine.last_error or "Check this machine's network and any proxy."
            kind = CredentialError if name == "credential" else UnavailableError
            error: StagerError = kind(f"No success in {_STEP_SECONDS:g} s. {said}")
        except RequestError as refusal:
            error = type(refusal.ending(name))(refusal.detail)
        except StagerError as failure:
            error = failure
        self._checks.append(Check(name, "failed", str(error), error.exit_code))

    async def _check_account(self) -> None:
        async with self._step("settings"):
            settings = self._session.settings
        if self._exit_code():
            return
        if settings.endpoint:
            await self._reach(settings.endpoint)
        if (settings.sas_file or settings.sas or settings.key) and not settings.login:
            origin = "a SAS file" if settings.sas_file else settings.origin
            detail = f"One is in {origin}. Give a SOURCE to try it."
            self._checks.append(Check("credential", "skipped", detail))
        elif settings.login or identity_is_configured(settings):
            await self._check("credential", self._token())

    async def _token(self) -> str:
        try:
            token = await fetch_token(self._session.settings, "https://storage.azure.com/.default")
        except NoTokenError as error:
            raise CredentialError(
                f"Run `az login`, or give this machine an identity. Entra said: {error.reason}"
            ) from None
        return f"Got a token from {token.origin}."

    async def _check_source(self, source: str) -> None:
        first = source.rpartition("::")[2]  # the first place to contact, also of an fsspec chain
        with contextlib.suppress(UsageError):
            if is_reference(source, self._options.registry):
                first = self._session.registry
        if not await self._reach_url(first):
            return
        subset = None
        async with self._step("source"):  # it may need a registry, a manifest or AzureML
            subset = await open_subset(self._session, source, self._options, self._engine)
            self._checks.append(Check("source", "ok", f"The files are in {subset.store.url}."))
        if subset is None or not await self._reach_url(subset.store.url):
            return
        if await self._check("credential", self._credential(subset)):
            if not subset.source.file:  # its SAS may be for that one blob
                await self._check("list", self._list(subset))
            await self._check("read", self._read(subset))

    async def _reach_url(self, url: str) -> bool:
        try:
            endpoint = parse_location(url, self._session.settings.endpoint).endpoint
        except UsageError:  # not in Blob storage, or a mistake that the step "source" reports
            return True
        return await self._reach(endpoint)

    async def _reach(self, endpoint: Endpoint) -> bool:
        if endpoint not in self._reached:
            headers: Headers = {}
            self._reached[endpoint] = (
                await self._check("DNS", _dns(endpoint))
                and await self._check("TLS", _connect(endpoint, headers))
                and await self._check("clock", _clock(headers))
            )
        return self._reached[endpoint]

    async def _credential(self, subset: Subset) -> str:
        with contextlib.suppress(RequestError):  # a refused credential raises another error
            await probe(self._engine, subset.store, Entry(subset.source.file or _UNLIKELY_NAME))
        signer: Any = await subset.store.signed(lambda signer: asyncio.sleep(0, signer))
        if signer.origin and not isinstance(signer, Withheld):
            return f"Storage accepts the one from {signer.origin}."
        if not subset.store.lists_by_prefix:
            return "The source opens."
        return "None is sent, and none is needed."

    async def _list(self, subset: Subset) -> str:
        pages = Lister(self._engine, subset.store).pages("", most=10)
        try:
            async with contextlib.aclosing(pages):
                async for page in pages:
                    self._listed = [entry.path for entry in page.entries if entry.size]
                    if page.entries:
                        return "Allowed."
        except (RequestError, CredentialError) as error:
            if subset.is_listed:
                raise
            raise _Warning(f"Not allowed, and this selection can do without. {error}") from None
        raise UsageError(
            f"Allowed, but nothing lies under {subset.store.url}. Check the prefix, which must be "
            "a folder; names are case-sensitive."
        )

    async def _read(self, subset: Subset) -> str:
        name = subset.source.file or next(iter(self._listed), _UNLIKELY_NAME)
        try:
            await probe(self._engine, subset.store, Entry(name))
        except RequestError as error:
            if error.cause is Cause.ARCHIVED:
                raise _Warning(f"Allowed, but not for {name!r}. {error}") from None
            if error.cause is not Cause.NOT_FOUND:
                raise
        return "Allowed."


def _address_of(host: str) -> tuple[str, bool]:
    """The first address, and whether it is private."""
    address = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    return address, ipaddress.ip_address(address).is_private


async def _dns(endpoint: Endpoint) -> str:
    host = endpoint.host
    if proxy := proxy_for(endpoint):
        # A proxy's user name may itself be a token, and its password may hold any character.
        return f"The proxy {redact(proxy.rpartition('@')[2])} looks up {host}."
    try:
        address, is_private = await in_thread(_address_of, host)
    except (OSError, UnicodeError):
        raise connect_failure(endpoint, socket.gaierror()) from None
    found = f"{host} is {address}, a {'private' if is_private else 'public'} address."
    if endpoint.is_azure and not is_private:
        with contextlib.suppress(OSError):
            if (await in_thread(_address_of, host.replace(".blob.", ".dfs.", 1)))[1]:
                raise _Warning(
                    f"{found} Only the account's dfs host has a private one. stager uses the blob "
                    "host, so add a private endpoint for blob."
                )
        found += " If the account has a private endpoint, link its DNS zone to this network."
    return found


async def _connect(endpoint: Endpoint, headers: Headers) -> str:
    """Any answer will do, so no credential is sent. It fills in the reply's `headers`."""
    client = Client(endpoint)
    try:
        headers |= (await client.request("HEAD", f"{endpoint.base}/", "")).headers
    finally:
        await client.close()
    if endpoint.secure:
        return f"The certificate of {endpoint.authority} is trusted."
    if is_loopback(endpoint.host):
        return f"Connected to {endpoint.authority}, which needs none on loopback."
    raise _Warning(f"{endpoint.authority} is reached without it. Write the URL with https://.")


async def _clock(headers: Headers) -> str:
    if (theirs := parse_date(headers.get(b"date", b""))) is None:
        raise _Warning("Storage did not tell its time. Check that the host is a Blob service.")
    if abs(skew := time.time() - theirs) < _NOTABLE_SKEW:
        return f"Within {abs(skew) + 1:.0f} s of storage's."
    raise _Warning(
        f"This machine is {abs(skew) / 60:.0f} minutes {'ahead of' if skew > 0 else 'behind'} "
        "storage. stager allows for that, but a SAS that is made here may be refused. Turn on "
        "time synchronisation, as with `timedatectl set-ntp true`."
    )


async def _try_mount() -> str:
    """Only a real mount shows what a container's or a user's privileges allow."""
    try:
        with tempfile.TemporaryDirectory(prefix="stager-") as scratch:
            folder = Path(scratch, "files")
            folder.mkdir()
            (folder / "probe").write_bytes(b"probe")
            options = {"cache_dir": Path(scratch, "cache")}
            async with asyncio.timeout(_MOUNT_SECONDS), OwnedMount(folder, None, options) as at:
                await in_thread((at / "probe").read_bytes)
    except StagerError as error:
        raise _Warning(str(error)) from None
    except OSError as error:
        reason = error.strerror or "it took too long"
        raise _Warning(f"A trial mount failed: {reason}. `stager mount -v` tells more.") from None
    return "A trial mount works."


def _cache_disk(cache_dir: str) -> str:
    existing = cache_dir
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    fix = "Give --cache-dir, on a large local disk."
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as probe:
            probe.write(bytes(4096))
        free = shutil.disk_usage(existing).free
    except OSError as error:
        raise DiskError(f"Cannot write to {cache_dir}: {error.strerror}. {fix}") from None
    found = f"{cache_dir} has {format_size(free)} free"
    if free < _LITTLE_ROOM:
        raise _Warning(f"{found}, which is little. {fix}")
    on_os_disk = os.stat(existing).st_dev == os.stat("/").st_dev
    return f"{found}, on the OS disk." if on_os_disk else f"{found}."


def _open_files(concurrency: int | None) -> str:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = concurrency or DEFAULT_CONCURRENCY
    if (allowed := affordable_concurrency()) < wanted:
        raise _Warning(
            f"The limit of {limit:,} allows {allowed} requests at once, not {wanted}. Raise it "
            "with `ulimit -n 65536`, systemd's LimitNOFILE or Docker's --ulimit nofile=65536."
        )
    return f"The limit of {limit:,} is enough."
