"""What a cache holds, and freeing its space."""

import contextlib
import os
from dataclasses import dataclass, replace

from stager.cache.contents import Cache, own_folder
from stager.errors import UsageError
from stager.formats import Result


@dataclass(frozen=True, kw_only=True)
class CacheReport(Result):
    """This user's part of a cache. Bytes are those taken on the disk."""

    cache_dir: str
    files: int = 0
    bytes: int = 0
    limit: int | None = None  # of a run that gives no size. None where there is no cache yet.
    idle_bytes: int = 0  # that can be freed
    linked_bytes: int = 0  # shared with folders by hard links
    processes: int = 0  # the downloads, mounts and readers that have it open
    freed_bytes: int = 0


def describe(cache_dir: str) -> CacheReport:
    if os.path.exists(cache_dir) and not os.path.isdir(cache_dir):
        raise UsageError(f"{cache_dir} is not a folder. Give the cache's folder as --cache-dir.")
    if not os.path.isdir(own_folder(cache_dir)):
        return CacheReport(cache_dir=cache_dir)
    with contextlib.closing(Cache(cache_dir)) as cache:
        space, runs = cache.space, cache.space.runs()
        space.clear_views()
        files = size = linked = idle = 0
        for item in space.items():
            files, size, linked = files + 1, size + item.size, linked + item.linked
            idle += item.size if item.is_idle(runs) else 0
        return CacheReport(
            cache_dir=cache_dir,
            files=files,
            bytes=size + linked + space.bytes_in_views(),
            limit=space.limit,
            idle_bytes=idle,
            linked_bytes=linked,
            processes=len(runs) - 1,
        )


def clean(cache_dir: str, size: int | None) -> CacheReport:
    """Remove all that is idle or, with a `size`, enough to come within that."""
    before = describe(cache_dir)
    if before.limit is not None:
        with contextlib.closing(Cache(cache_dir)) as cache:
            space, runs = cache.space, cache.space.runs()
            if size:
                space.free(before.bytes - size)
            else:
                for item in space.items():
                    if item.is_idle(runs):
                        space.remove_if_untouched(item)
            with contextlib.suppress(OSError):
                space.recount()
    after = describe(cache_dir)
    return replace(after, freed_bytes=max(0, before.bytes - after.bytes))
