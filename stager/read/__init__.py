"""Random access to a selection, without downloading it first. It knows nothing of FUSE.

    async with Session(options) as session:
        engine = Engine(session.gate, patience=60)  # then a read raises OSError(EIO)
        dataset = await session.open_dataset(source, options, engine)
        index = await build_index(dataset)
        with closing(BlockCache(default_cache_dir())) as cache:
            async with aclosing(Reader(index, engine, dataset.store, cache)) as reader:
                reader.set_order(positions)  # optional; replace it at any time
                data = await reader.read(index.find("a/b.jpg"))

An `Index` needs no event loop. Forked processes share it, and others map the file that
`Index.save` writes. A `Reader` and its `BlockCache` belong to one process and one loop: make new
ones after a fork. Any number of processes may use one cache folder at once.
"""
