"""Finding versions in a registry, and opening their manifests."""

import io
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import BinaryIO, Literal, NamedTuple, TypeVar

from stager.engine.engine import Engine
from stager.engine.reads import read_range
from stager.engine.scheduler import Scheduler
from stager.errors import CredentialError, UnavailableError, UsageError
from stager.formats import Result
from stager.selection.entry import Entry
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_format import write_manifest
from stager.sources import registry
from stager.sources.listing import Lister
from stager.sources.registry import ALIAS, ALIASES, NAME, NUMBER, VERSIONS, Record, Reference
from stager.sources.remote_files import copy_blob
from stager.storage.base import Cause, Page, RequestError, Store
from stager.storage.body import Properties
from stager.threads import iterate_in_thread

T = TypeVar("T")

_MOST_LISTED = 20


@dataclass(frozen=True, kw_only=True)
class DatasetVersion(Result):
    """One version in a registry. `dataset` serves as a SOURCE."""

    dataset: str  # "NAME:3"
    name: str
    version: int
    created: str  # ISO 8601, in UTC
    description: str
    tags: dict[str, str]
    guarantee: Literal["bytes_kept", "changes_detected"]
    digest: str
    files: int
    bytes: int
    source: str
    manifest: str
    labels: str | None  # the name of the list that is kept with it
    packed: bool  # some of its files lie in packs
    aliases: list[str] = field(default_factory=list)  # such as "prod"


class Version(NamedTuple):
    name: str
    number: int
    record: Record

    def __str__(self) -> str:
        return f"{self.name}:{self.number}"

    @property
    def manifest_path(self) -> str:
        return registry.manifest_path(self.name, self.record.manifest)


class Catalog:
    def __init__(self, engine: Engine, store: Store) -> None:
        self.engine = engine
        self.store = store

    @contextmanager
    def ending(self, verb: str, path: str, *, unless: Cause | None = None) -> Iterator[None]:
        """A request that fails in the block ends the command, or with `unless` only the block."""
        try:
            yield
        except RequestError as error:
            if error.cause is not unless:
                raise error.ending(f"{verb} {self.store.url}{path}") from None

    async def for_each(self, handle: Callable[[T], Awaitable[None]], items: list[T]) -> None:
        await Scheduler(self.engine, handle).run(iterate_in_thread(iter([items])))

    async def pages(self, prefix: str) -> AsyncIterator[Page]:
        """A listing, with the times and tiers of its blobs."""
        with self.ending("list", prefix):
            async for page in Lister(self.engine, self.store).pages(prefix):
                yield page

    async def _find_all(self, folder: str, name: str | None, stem: str) -> list[tuple[str, str]]:
        """The dataset and the stem of each file in `folder`, of one dataset or of all."""
        pattern, found = re.compile(rf"{folder}({NAME})/({stem})\.json"), []
        async for page in self.pages(folder + (f"{name}/" if name else "")):
            matches = (pattern.fullmatch(entry.path) for entry in page.entries)
            found += [(match[1], match[2]) for match in matches if match]
        return found

    async def numbers(self, name: str | None = None) -> dict[str, list[int]]:
        """The version numbers, rising, of one dataset or of all."""
        found: dict[str, list[int]] = {}
        for dataset, number in await self._find_all(VERSIONS, name, NUMBER):
            found.setdefault(dataset, []).append(int(number))
        return {name: sorted(found[name]) for name in sorted(found)}

    async def properties(self, path: str) -> Properties | None:
        with self.ending("read", path, unless=Cause.NOT_FOUND):
            return await self.engine.call(self.store.properties, path)
        return None

    async def _read_small(self, path: str) -> bytes | None:
        with self.ending("read", path, unless=Cause.NOT_FOUND):
            most = registry.MAX_RECORD_BYTES
            return (await read_range(self.engine, self.store, Entry(path), 0, most, urgent=True))[0]
        return None

    async def read(self, name: str, number: int) -> Version | None:
        """Its record may be that of a deleted version."""
        path = registry.record_path(name, number)
        if (data := await self._read_small(path)) is None:
            return None
        return Version(name, number, registry.decode(data, self.store.url + path))

    async def read_many(self, keys: list[tuple[str, int]]) -> list[Version]:
        """Of versions that were listed, those that are not deleted."""
        versions: dict[tuple[str, int], Version] = {}

        async def read(key: tuple[str, int]) -> None:
            if (version := await self.read(*key)) is None:  # a deleted one keeps its record
                url = self.store.url + registry.record_path(*key)
                raise UnavailableError(f"{url} is listed, but cannot be read. Try again.")
            versions[key] = version

        await self.for_each(read, keys)
        return [versions[key] for key in keys if not versions[key].record.deleted]

    async def latest(self, name: str) -> Version | None:
        """The newest version that is not deleted."""
        return await self.newest_of(name, (await self.numbers(name)).get(name, []))

    async def newest_of(self, name: str, numbers: list[int]) -> Version | None:
        for number in reversed(numbers):
            version = await self.read(name, number)
            if version is not None and not version.record.deleted:
                return version
        return None

    async def aliased(self, name: str, alias: str) -> int | None:
        data = await self._read_small(path := registry.alias_path(name, alias))
        return None if data is None else registry.decode_alias(data, self.store.url + path)

    async def aliases(self, name: str | None) -> dict[tuple[str, int], list[str]]:
        """Those of one dataset or of all, by the name and number that they stand for."""
        found: dict[tuple[str, int], list[str]] = {}
        for dataset, alias in await self._find_all(ALIASES, name, ALIAS):
            if number := await self.aliased(dataset, alias):
                found.setdefault((dataset, number), []).append(alias)
        return found

    async def find(self, reference: Reference) -> Version:
        """A number or an alias is found without listing, so a read-only SAS is enough for it."""
        name, wanted, _ = reference
        await self.check_name(name)
        version = None
        if wanted == "latest":
            version = await self.latest(name)
        elif re.fullmatch(NUMBER, wanted):
            version = await self.read(name, int(wanted))
        elif registry.is_alias(wanted) and (number := await self.aliased(name, wanted)):
            version = await self.read(name, number)
        if version is None:
            raise await self._missing(name, wanted)
        if version.record.deleted:
            raise UsageError(
                f"{version} was deleted at {version.record.created}. "
                f"`stager datasets list {name}` shows the versions that remain."
            )
        return version

    async def all(self, name: str | None) -> list[Version]:
        if name is not None:
            await self.check_name(name)
        numbers = await self.numbers(name)
        if name is not None and not numbers:
            raise await self._missing(name, "latest")
        return await self.read_many(
            [(name, number) for name in numbers for number in numbers[name]]
        )

    async def check_name(self, name: str) -> None:
        if not (isinstance(name, str) and re.fullmatch(NAME, name)):
            raise UsageError(
                f"{str(name).partition('?')[0][:110]!r} cannot name a dataset. Use up to 100 "
                "letters, digits, dots, - and _, with a letter or digit first and no dot last; "
                "stager numbers the versions itself. "
                + self._what_exists(str(name), await self._numbers_if_allowed())
            )

    async def _missing(self, name: str, wanted: str) -> UsageError:
        numbers = await self._numbers_if_allowed()
        if numbers and name in numbers:
            if not (left := await self.read_many([(name, n) for n in numbers[name]])):
                return UsageError(f"Every version of {name} has been deleted.")
            return UsageError(
                f"{name} has no version {wanted.partition('?')[0][:40]!r}. It has "
                f"{_some(str(each.number) for each in reversed(left))}; "
                f"the newest is also {name}:latest."
            )
        what = f"dataset {name}" if numbers is not None else f"{name}:{wanted[:40]}"
        return UsageError(f"There is no {what}. {self._what_exists(name, numbers)}")

    async def _numbers_if_allowed(self) -> dict[str, list[int]] | None:
        try:
            return await self.numbers()
        except CredentialError:
            return None

    def _what_exists(self, name: str, numbers: dict[str, list[int]] | None) -> str:
        registry = f"The registry {self.store.url}"
        if numbers is None:
            return f"{registry} may not be listed with this credential."
        if not numbers:
            return f"{registry} holds no datasets yet."
        names = dict.fromkeys([*get_close_matches(name[:100], numbers), *numbers])
        return f"{registry} has {_some(f'{name}:{numbers[name][-1]}' for name in names)}."

    def describe(self, version: Version, aliases: Iterable[str] = ()) -> DatasetVersion:
        record = version.record
        return DatasetVersion(
            dataset=str(version),
            name=version.name,
            version=version.number,
            created=record.created,
            description=record.description,
            tags=record.tags,
            guarantee="bytes_kept" if record.keeps_bytes else "changes_detected",
            digest=record.digest,
            files=record.files,
            bytes=record.bytes,
            source=self.store.url + record.source if record.keeps_bytes else record.source,
            manifest=self.store.url + version.manifest_path,
            labels=record.labels.name if record.labels else None,
            packed=record.packed,
            aliases=sorted(aliases),
        )


def _some(items: Iterable[str]) -> str:
    texts = list(items)
    rest = len(texts) - _MOST_LISTED
    return ", ".join(texts[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


async def fetch_manifest(catalog: Catalog, version: Version, scratch: BinaryIO) -> Manifest:
    await copy_blob(catalog.engine, catalog.store, version.manifest_path, scratch)
    label = catalog.store.url + version.manifest_path
    manifest = Manifest(scratch, label)
    if manifest.info.digest != version.record.digest:
        raise UsageError(f"{label} is not the manifest that {version} was made with. Restore it.")
    return manifest


def labels_manifest(catalog: Catalog, version: Version) -> Manifest:
    """Of the one file, which is among the dataset's objects."""
    labels = version.record.labels
    if labels is None:
        raise UsageError(
            f"{version} has no labels file. One is kept by `stager register --files LIST`."
        )
    entry = Entry(
        labels.name, labels.size, md5=labels.md5, blob=registry.object_name(labels.sha256)
    )
    stream = io.BytesIO()
    write_manifest(stream, catalog.store.url + registry.objects_folder(version.name), [[entry]])
    return Manifest(stream, f"{version}/labels")
