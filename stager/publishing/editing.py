"""Deleting a version, and moving an alias."""

import re
from dataclasses import dataclass, replace

from stager.errors import UsageError
from stager.formats import Result
from stager.sources import registry
from stager.sources.catalog import Catalog, DatasetVersion
from stager.sources.registry import Reference
from stager.storage.base import Writer


@dataclass(frozen=True, kw_only=True)
class Deletion(DatasetVersion):
    """The version that was deleted. Its bytes stay until `gc`."""

    dry_run: bool


@dataclass(frozen=True, kw_only=True)
class Alias(Result):
    alias: str  # "NAME:prod"
    dataset: str | None  # "NAME:3", or None once the alias is removed
    previous: str | None


async def delete_version(catalog: Catalog, writer: Writer | None, dataset: str) -> Deletion:
    """Without a writer it is a dry run."""
    reference = Reference.parse(dataset)
    if reference.labels or not re.fullmatch(registry.NUMBER, reference.version):
        raise UsageError(
            "Name the version to delete by its number, as in photos:3. `stager datasets list` "
            "shows the numbers."
        )
    version = await catalog.find(reference)
    if aliases := (await catalog.aliases(version.name)).get((version.name, version.number)):
        raise UsageError(
            f"{version} is in use as {version.name}:{aliases[0]}. Move that alias, or remove it: "
            f"stager datasets alias {version} {aliases[0]} --remove"
        )
    if writer is not None:
        path = registry.record_path(version.name, version.number)
        with catalog.ending("write", path):
            await writer.replace(path, registry.encode_deleted(version.name))
    return Deletion(**vars(catalog.describe(version)), dry_run=writer is None)


async def move_alias(
    catalog: Catalog, writer: Writer, dataset: str, alias: str, *, remove: bool
) -> Alias:
    reference = Reference.parse(dataset)
    name = reference.name
    await catalog.check_name(name)
    if not registry.is_alias(alias):
        raise UsageError(
            f"{str(alias).partition('?')[0][:70]!r} cannot be an alias. Use up to 64 letters, "
            "digits, - and _, starting with a letter. `latest` is always the newest version."
        )
    number = await catalog.aliased(name, alias)
    moved = Alias(
        alias=f"{name}:{alias}", dataset=None, previous=f"{name}:{number}" if number else None
    )
    with catalog.ending("write", path := registry.alias_path(name, alias)):
        if not remove:
            version = await catalog.find(reference)
            await writer.replace(path, registry.encode_alias(version.number))
            return replace(moved, dataset=str(version))
        if number is None:
            raise UsageError(f"There is no alias {moved.alias}.")
        await writer.delete(path, None)
    return moved
