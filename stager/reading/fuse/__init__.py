"""A selection as a read-only folder, served through the kernel's FUSE protocol.

    kernel -> servers -> fetchers -> storage

`launching` starts a `process`, in which `serving` builds the index and mounts. The `supervisor`
forks the others. A `server` answers what needs no waiting: names, and bytes that are in the cache.
It passes the rest to a `fetcher`, which answers the kernel itself. A request lies in `shared`
memory until it is answered, so whichever of them is killed, its successor carries on.
"""
