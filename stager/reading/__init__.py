"""Random access to a selection, without downloading it first. It knows nothing of FUSE.

`opening` is the way in.

An `Index` needs no event loop. Forked processes share it, and others map the file that
`Index.save` writes. A `Reader` and its `Cache` belong to one process and one loop: make new
ones after a fork. Any number of processes may use one cache folder at once.
"""
