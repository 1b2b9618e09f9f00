"""`status`, `list_cache` and `clean_cache`."""

from typing import Unpack

from stager.cache.contents import cache_dir_at
from stager.cache.usage import CacheReport, clean, describe
from stager.node.status import NodeStatus, node_status
from stager.options import CacheDirOptions, CacheOptions, Options
from stager.threads import in_thread


async def status(**keywords: Unpack[CacheDirOptions]) -> NodeStatus:
    """This node's downloads, uploads, mounts and caches. It makes no request to storage.

    The result's `as_prometheus()` gives what `stager status --prometheus` prints.
    """
    return await node_status(cache_dir_at(Options(CacheDirOptions, keywords).cache_dir))


async def list_cache(**keywords: Unpack[CacheDirOptions]) -> CacheReport:
    """How much the cache holds, and how much of that could be freed."""
    return await in_thread(describe, cache_dir_at(Options(CacheDirOptions, keywords).cache_dir))


async def clean_cache(**keywords: Unpack[CacheOptions]) -> CacheReport:
    """Remove the cache's files that nothing is using.

    With `cache_size`, only what is over that size is removed.
    """
    options = Options(CacheOptions, keywords)
    return await in_thread(clean, cache_dir_at(options.cache_dir), options.cache_size)
