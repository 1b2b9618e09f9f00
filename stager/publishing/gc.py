"""`datasets gc`: deleting what no version needs. `notices` makes that safe for publishers."""

import os
import re
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from dataclasses import dataclass, field

from stager.errors import UsageError
from stager.formats import Result
from stager.progress import Progress
from stager.publishing import notices
from stager.selection.entry import Entry
from stager.selection.scratch import Deduper
from stager.sources import registry
from stager.sources.catalog import Catalog, Version, fetch_manifest
from stager.sources.failures import Failure
from stager.storage.base import Cause, Page, RequestError, Writer
from stager.threads import in_thread, iterate_in_thread

_PER_NOTICE = 10_000
_INCOMING = "incoming/"  # where a folder's files lie while they are written
_PACK_INDEX = rf"objects/{registry.NAME}/packs/[0-9a-f]{{64}}\.json"
_MANIFEST = rf"manifests/{registry.NAME}/[0-9a-f]{{64}}\.stager"
# Nothing else is ever deleted, whatever else people keep under the registry's prefix.
_is_ours = re.compile(
    rf"{registry.OBJECT_PATH}|{_PACK_INDEX}|{_MANIFEST}|{_INCOMING}[0-9a-f]{{24}}"
).fullmatch


@dataclass(frozen=True, kw_only=True)
class GcReport(Result):
    """In a dry run, `deleted`, `bytes` and `names` say what would go."""

    registry: str
    dry_run: bool
    versions: int  # that remain
    deleted: int  # objects, packs and manifests
    bytes: int
    recent: int  # that no version needs, but that are younger than `older_than`
    recent_bytes: int
    unfinished: int = 0  # files in a folder registry that a publisher may still be writing
    kept_by: str | None = None  # "versioning" or "soft_delete", if storage keeps what is deleted
    failed: int
    seconds: float
    requests: int
    names: list[str] = field(repr=False)
    failures: list[Failure] = field(repr=False)


class Collector:
    def __init__(self, catalog: Catalog, writer: Writer | None, older_than: float) -> None:
        """Without a writer it is a dry run."""
        self._catalog = catalog
        self._writer = writer
        self._older_than = older_than
        self._started = time.time()
        self._read: set[tuple[str, int]] = set()  # the records, by name and number
        self._versions = 0
        self._spent: list[Entry] = []  # publishers' notices that no longer count
        self._garbage: list[Entry] | None = None
        self._recent: list[Entry] = []
        self._unfinished = 0
        self._deleted: list[Entry] = []
        self._failures: list[Failure] = []

    def progress(self) -> Progress:
        if self._garbage is None:
            return Progress(files=self._versions, state="marking")
        return Progress(len(self._deleted), len(self._garbage), failed=len(self._failures))

    async def run(self) -> GcReport:
        await self._refuse_hidden_records()
        await self._refuse_lost_records()
        sweeps = await notices.read_notices(self._catalog, notices.SWEEPS)
        url = self._catalog.store.url
        named = {entry: notices.decode_sweep(data, url + entry.path) for entry, data, _ in sweeps}
        self._garbage, still_there = await self._find(set().union(*named.values()))
        if self._writer is None:
            self._deleted = self._garbage
            return self._report()
        spared: set[str] = set()
        for start in range(0, len(self._garbage), _PER_NOTICE):
            await self._sweep(self._writer, self._garbage[start : start + _PER_NOTICE], spared)
        # Another gc may still be at work, so its notice stays while any blob in it does.
        still_there -= {(blob.path, blob.etag) for blob in self._deleted}
        for entry in (*self._spent, *(e for e in named if named[e].isdisjoint(still_there))):
            await notices.withdraw(self._writer, entry.path)
        return self._report()

    async def _refuse_hidden_records(self) -> None:
        """In a folder, records may lie behind a link whose disk is away. They are not gone."""
        store = self._catalog.store
        if store.local_path is None:
            return
        records = store.local_path + registry.VERSIONS.rstrip("/")
        hidden = [records] if os.path.islink(records) and not os.path.isdir(records) else []
        async for page in self._catalog.pages(registry.VERSIONS):
            hidden += [store.local_path + entry.path for entry in page.entries if entry.problem]
        if hidden:
            raise UsageError(
                f"gc has stopped, since versions may lie behind {hidden[0]}, a link that it "
                "cannot follow. Bring back what it leads to, or remove it."
            )

    async def _refuse_lost_records(self) -> None:
        """Even a deleted version has a record, so none is missing unless a copy is unfinished."""
        aliased = await self._catalog.aliases(None)
        numbers = await self._catalog.numbers()
        for name, number in aliased:
            if number not in numbers.get(name, ()):
                raise UsageError(
                    f"gc has stopped, since {name}:{number} has an alias but no record. If the "
                    "registry is being copied, finish that. Otherwise remove the alias."
                )

    async def _find(self, condemned: notices.Condemned) -> tuple[list[Entry], notices.Condemned]:
        """The garbage that is old enough, and those of `condemned` that exist."""
        garbage: list[Entry] = []
        still_there: notices.Condemned = set()
        with closing(Deduper()) as needed:
            async for names in self._new_needs():
                await in_thread(needed.feed, list(map(Entry, _with_indexes(names))))
            for folder in ("manifests/", "objects/", _INCOMING):
                async for page in self._catalog.pages(folder):
                    batch = page.entries
                    still_there |= condemned & {(blob.path, blob.etag) for blob in batch}
                    ours = [blob for blob in batch if _is_ours(blob.path) and blob.etag]
                    for blob in await in_thread(needed.feed, ours):
                        age = self._age_of(blob, page)
                        if folder == _INCOMING and age < notices.INTENT_SECONDS:
                            self._unfinished += 1  # a publisher may be writing it
                        elif self._older_than and age < self._older_than:
                            self._recent.append(blob)
                        else:
                            garbage.append(blob)
        return garbage, still_there

    def _age_of(self, blob: Entry, page: Page) -> float:
        """A file that was moved here keeps its time, and its record may be yet to come."""
        age = notices.age_of(blob, page)
        if folder := self._catalog.store.local_path:
            with suppress(OSError):
                return min(age, time.time() - os.stat(folder + blob.path).st_ctime)
        return age

    async def _new_needs(self) -> AsyncIterator[list[str]]:
        """What running publishers need, and the versions that have not been read yet.

        In that order: a publisher withdraws its notice only once its record is there.
        """
        catalog, self._spent = self._catalog, []
        for entry, data, age in await notices.read_notices(catalog, notices.INTENTS):
            if not data or age > notices.INTENT_SECONDS:
                self._spent.append(entry)
                continue
            record = registry.decode(data, catalog.store.url + entry.path)
            coming = Version(entry.path.split("/")[-2], 0, record)
            if await catalog.properties(coming.manifest_path):  # if not, its publisher starts again
                async for names in self._needs_of(coming):
                    yield names
        numbers = await catalog.numbers()
        unread = [(n, k) for n in numbers for k in numbers[n] if (n, k) not in self._read]
        self._read.update(unread)
        for version in await catalog.read_many(unread):
            self._versions += 1
            try:
                async for names in self._needs_of(version):
                    yield names
            except UsageError as error:
                raise UsageError(
                    f"gc has stopped, since it cannot tell what {version} needs. {error} "
                    f"To give that version up: stager datasets delete {version}"
                ) from None

    async def _needs_of(self, version: Version) -> AsyncIterator[list[str]]:
        with tempfile.TemporaryFile() as scratch:
            manifest = await fetch_manifest(self._catalog, version, scratch)
            needs = notices.needs_of(version.name, version.record, manifest)
            async for names in iterate_in_thread(needs):
                yield names

    async def _sweep(self, writer: Writer, blobs: list[Entry], spared: set[str]) -> None:
        catalog, failed_before = self._catalog, len(self._failures)
        notice = await notices.post(catalog, writer, notices.SWEEPS, notices.encode_sweep(blobs))
        async for names in self._new_needs():
            spared.update(_with_indexes(names))

        async def delete(blob: Entry) -> None:
            try:
                if await writer.delete(blob.path, blob.etag):
                    self._deleted.append(blob)
            except RequestError as error:
                if error.cause is Cause.FORBIDDEN:
                    raise error.ending(f"delete {catalog.store.url}{blob.path}") from None
                self._failures.append(Failure(blob.path, None, error.cause.value, error.detail))

        doomed = [blob for blob in blobs if blob.path not in spared]
        await catalog.for_each(delete, doomed)
        # A delete that got no answer may yet happen. One that storage refused will not.
        if all(failure.cause == Cause.REJECTED for failure in self._failures[failed_before:]):
            await notices.withdraw(writer, notice)

    def _report(self) -> GcReport:
        kept_by = "soft_delete" if self._writer and self._writer.soft_deleted else None
        if any(blob.version_id for blob in self._deleted):
            kept_by = "versioning"
        return GcReport(
            registry=self._catalog.store.url,
            dry_run=self._writer is None,
            versions=self._versions,
            deleted=len(self._deleted),
            bytes=sum(blob.size or 0 for blob in self._deleted),
            recent=len(self._recent),
            recent_bytes=sum(blob.size or 0 for blob in self._recent),
            unfinished=self._unfinished,
            kept_by=kept_by if self._deleted else None,
            failed=len(self._failures),
            seconds=round(time.time() - self._started, 3),
            requests=self._catalog.engine.requests,
            names=sorted(blob.path for blob in self._deleted),
            failures=self._failures,
        )


def _with_indexes(names: list[str]) -> list[str]:
    return names + [registry.pack_index_name(name) for name in names if name.endswith(".tar")]
