"""What every store must do, whatever lies behind it.

A subclass supplies the fixtures `put`, which stores {name: bytes} by other means than stager, and
`url`, the SOURCE under which they lie.
"""

import hashlib

import pytest

from stager.blocking import run
from stager.engine.engine import Engine
from stager.options import Options, SourceOptions
from stager.sources.listing import Lister
from stager.sources.request import Address
from stager.sources.session import Session
from stager.storage.base import Cause, Read, RequestError
from stager.storage.content import encode_md5

AWKWARD = ["50%.jpg", "a#b?.jpg", "a%20b.jpg", "a b+é.jpg", "k=v,w&<x>.jpg"]


class Opened:
    """A store, with each call retried by the engine."""

    def __init__(self, store, engine):
        self.store, self.engine = store, engine

    async def get(self, *read, **conditions):
        body = await self.engine.call(self.store.open, Read(*read, **conditions))
        if body is None:
            return b"", None
        return bytes(await body.read(body.length)), body.properties

    async def properties(self, name):
        return await self.engine.call(self.store.properties, name)

    async def list(self, prefix, **how):
        pages = [page async for page in Lister(self.engine, self.store).pages(prefix, **how)]
        entries = {entry.path: entry for page in pages for entry in page.entries}
        return entries, {folder for page in pages for folder in page.folders}


def with_store(url, scenario):
    async def opened():
        async with Session(Options(SourceOptions, {})) as session:
            await scenario(Opened(await session.open_store(Address(url)), Engine(session.limiter)))

    run(opened())


async def cause_of(request):
    with pytest.raises(RequestError) as failure:
        await request
    return failure.value.cause


class StoreContract:
    def test_ranges(self, put, url):
        async def scenario(store):
            for offset, length, data in [(0, 10, b"0123456789"), (2, 3, b"234"), (8, 99, b"89")]:
                got, properties = await store.get("digits", offset, length)
                assert (got, properties.size) == (data, 10)
                assert properties.md5 in (None, encode_md5(hashlib.md5(b"0123456789").digest()))
            got, properties = await store.get("empty", 0, 100)
            assert (got, properties.size) == (b"", 0)

        put({"digits": b"0123456789", "empty": b""})
        with_store(url, scenario)

    def test_conditions(self, put, url):
        async def scenario(store):
            etag = (await store.properties("a")).etag
            assert (await store.get("a", 0, 9, if_match=etag))[0] == b"old"
            assert await store.get("a", 0, 9, if_none_match=etag) == (b"", None)
            put({"a": b"newer"})
            assert await cause_of(store.get("a", 0, 9, if_match=etag)) is Cause.CHANGED
            assert (await store.get("a", 0, 9, if_none_match=etag))[0] == b"newer"

        put({"a": b"old"})
        with_store(url, scenario)

    def test_an_absent_name(self, put, url):
        async def scenario(store):
            assert await cause_of(store.get("A", 0, 1)) is Cause.NOT_FOUND
            assert await cause_of(store.properties("A")) is Cause.NOT_FOUND
            assert await store.list("absent/") == ({}, set())

        put({"a": b"a"})
        with_store(url, scenario)

    def test_listings_agree_with_reads(self, put, url):
        async def scenario(store):
            entries, _ = await store.list("", most=2)
            assert entries.keys() == files.keys()
            for name, entry in entries.items():
                got, properties = await store.get(name, 0, 99, if_match=entry.etag)
                assert (got, properties.size) == (files[name], entry.size)
            entries, folders = await store.list("", shallow=True)
            assert (set(entries), folders) == (set(AWKWARD), {"d/"})
            assert (await store.list("d/e"))[0].keys() == {"d/e/1", "d/echo"}

        files = {name: name.encode() for name in [*AWKWARD, "d/1", "d/e/1", "d/echo"]}
        put(files)
        with_store(url, scenario)

    def test_a_name_is_created_once(self, put, url):
        async def scenario(store):
            writer = store.store.open_writer(store.engine.call)
            try:
                assert await writer.create("new/é 1%", b"first")
                assert not await writer.create("new/é 1%", b"second")
            finally:
                await writer.close()
            assert (await store.get("new/é 1%", 0, 99))[0] == b"first"

        put({"a": b"a"})
        with_store(url, scenario)
