"""What bench/fuzz.py feeds. Each target takes any bytes and a scratch folder, and must not raise.

An input's first byte chooses among a target's variants. Every target also has valid seeds.
"""

import asyncio
import gzip
import hashlib
import io
import json
import os
import sqlite3
import tarfile
import zlib
from contextlib import closing, suppress

from stager.destination.folder import JOURNAL, READY, Folder
from stager.destination.ready import read_ready
from stager.destination.state import STATE, State, is_unchanged
from stager.errors import StagerError, UsageError
from stager.linux import boot_id
from stager.lists import ListBase, Part, Pattern, Query, read_lists
from stager.selection import manifest_format, tar_format
from stager.selection.entry import Entry, mark_problems
from stager.selection.manifest_file import Manifest
from stager.selection.selection import Selection
from stager.selection.shards import Shard
from stager.staging.assembly import RANGES, Partial
from stager.staging.landing import partial_name
from stager.storage.base import Credential, Read, RequestError
from stager.storage.blob import BlobStore
from stager.storage.replies import parse_listing
from stager.storage.signers import Sas
from stager.storage.urls import parse_location

SOURCE = "https://account.blob.core.windows.net/photos/v1/"
MD5 = "XUFAKrxLKna5cZ2REBfFkg=="


def variant(data, choices):
    return choices[data[0] % len(choices) if data else 0], data[1:]


def numbered(seeds):
    return [bytes([number]) + seed for number, seed in seeds]


def check_safe(entries):
    """Whatever is not marked as a problem names a place inside DEST."""
    for entry in mark_problems(entries):
        if entry.problem is None:
            assert os.path.normpath(f"/dest/{entry.path}") == f"/dest/{entry.path}"
            assert b"\0" not in entry.path.encode()


def lists(data, _):
    labels = [("-", None), ("a.csv", None), ("a.csv", "path"), ("a.jsonl", None), ("MLTable", None)]
    queries = [
        Query.of(["a.*.b", "c"], where="a.*.k!=1"),
        Query.of(name="{1}/{2:unquote:04}.jpg", strip_prefix="d", where="2!="),
        Query.of(name="{rows.dir}/{rows.f}", where="top=1"),
    ]
    (label, column), data = variant(data, [*labels, *(("-", query) for query in queries)])
    base = ListBase("photos", "v1/", parse_location(SOURCE, None).relative)
    with suppress(UsageError):
        query = column if isinstance(column, Query) else Query.of(column)
        for batch in read_lists([Part(label, lambda: io.BytesIO(data))], base, query):
            if not isinstance(batch, Pattern):
                check_safe(batch)


def list_seeds():
    table = b'\xef\xbb\xbfpath,label\r\n"a,b.jpg",fox\r\n./c\\d.jpg,deer\r\n'
    return numbered(
        [
            (0, f"a.jpg\n/b/c.jpg\n{SOURCE}d%20e.jpg?sig=x\naz://photos/v1/f.jpg\n".encode()),
            (0, "name\tsize\né.jpg\t1\n".encode("utf-16")),
            (0, gzip.compress(table, mtime=0)),
            (0, b'{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": []}'),
            (0, b'["a.jpg", "b\\u00e9.jpg"]'),
            (1, b"Name,Content-Length,ETag,hdi_isfolder,Deleted\nphotos/v1/a.jpg,5,0x1,,false\n"),
            (1, b"sep=;\nfile;label\na.jpg;1\n"),
            (2, table),
            (0, b'1.wav|"Stop, he\n2.wav|said."\n'),
            (0, b"0123456789abcdef0123456789abcdef  a.jpg\n"),
            (0, b"INFO: x\nd/; Content Length: 0 B\na.jpg; Content Length: 1 B\n"),
            (0, b'{"MessageType": "ListObject", "MessageContent": "{\\"Path\\": \\"a\\"}"}'),
            (0, b'{"a.jpg": {"y": [1]}, "b.jpg": {"y": []}}'),
            (5, b'{"a": {"x": {"b": "a.jpg", "k": 1}, "y": {"b": ["b.jpg"]}}, "c": [null, "c"]}'),
            (5, b'{"a": {"x": {"b": "a.jpg", "k": 2}}}\n{"c": "[\'d\']"}\n"e"'),
            (6, b"d 1 x\nd a%20b y\n"),
            (6, b'[["d", 1], ["e", [2, 3]]]'),
            (7, b'{"top": 1, "rows": [{"dir": "d", "f": ["a", "b"]}, {"f": 7}]}'),
            (3, b'{"image_url": "AmlDatastore://d/v1/a.jpg"}\n{"image_url": "b.jpg"}\n'),
            (4, b"paths:\n  - file: ./a.jpg\n  - folder: b\n  - pattern: c/*.jpg\n"),
        ]
    )


def seal(data):
    """A manifest with right checksums, from a header, changes to its index, and slices."""
    header, changes, *texts = data.split(b"\0") if b"\0" in data else (data, b"")
    header, *members = (gzip.compress(text, 1, mtime=0) for text in (header, *texts))
    sizes = [[5] * text.count(b"\n") for text in texts]
    index = {
        "digest": hashlib.sha256(b"".join(texts)).hexdigest(),
        "files": sum(map(len, sizes)),
        "bytes": sum(map(sum, sizes)),
        "slices": {
            "length": list(map(len, members)),
            "bytes": list(map(sum, sizes)),
            "largest": [5] * len(sizes),
            "sha256": [hashlib.sha256(member).hexdigest() for member in members],
        },
    }
    # A repeated key wins: the changes can replace a column, or close it and replace a total.
    line = json.dumps(index).encode()[:-2] + changes + b"}}\n"
    body, index = header + b"".join(members), gzip.compress(line, 1, mtime=0)
    return (
        body + index + manifest_format.trailer(len(body), hashlib.sha256(header + index).digest())
    )


def manifests(data, _):
    build, data = variant(data, [bytes, seal])
    with suppress(UsageError):
        manifest = Manifest(io.BytesIO(build(data)), "fuzz.stager")
        for selection in (Selection(), Selection(shard=Shard(1, 2))):
            for batch in manifest.select(selection, spread=True):
                check_safe(batch)


def manifest_seeds():
    header = {"format": "stager-manifest", "version": 1, "source": SOURCE, "slice_size": 2}
    lines = [
        '{"path":"a.jpg","size":5,"etag":"0x1"}\n{"path":"b/c","size":5,"etag":"0x2"}\n',
        f'{{"path":"\\u00e9","size":5,"md5":"{MD5}","version_id":"1","blob":"x/y"}}\n',
    ]
    plain, changed = (
        "\0".join([json.dumps(header) + "\n", changes, *lines]).encode()
        for changes in ("", ',"bytes":[10,5],"largest":[5,5]},"files":3,"bytes":15,"x":{')
    )
    return numbered([(0, seal(plain)), (1, plain), (1, changed)])


def state(data, scratch):
    name, data = variant(data, [JOURNAL, partial_name("a") + RANGES, STATE, READY])
    for old in scratch.iterdir():
        old.unlink()
    for file in ("a", partial_name("a")):
        (scratch / file).write_bytes(b"hello")
    (scratch / name).write_bytes(data.replace(b"BOOT", boot_id().encode()))
    with (
        closing(Folder(str(scratch))) as folder,
        closing(State(folder)) as known,
        suppress(StagerError),
    ):
        assert isinstance(read_ready(folder), dict | None)
        if partial := Partial.resume(folder, "a", "origin"):
            assert all(0 <= start < end <= 5 for start, end in partial.done.items())
        known.load()
        known.look_up(["a", "b/c"])
        for batches, records in enumerate(known.records()):
            assert batches < 100, "the records never end"
            for record in records:
                assert list(map(type, record)) == list(record.__annotations__.values())
                if is_unchanged(folder, record):
                    check_safe([Entry(record.path)])


def state_seeds():
    journal = f"5\t1\torigin\t0x1\t{MD5}\t2\ta\0flushed 70\05\t1\torigin\t0x2\t\t1\tb/c\0"
    ranges = {"version": 1, "boot": "BOOT", "origin": "origin", "blob": [9, "0x1", MD5, None]}
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript("""
            PRAGMA page_size = 512;
            CREATE TABLE files (path TEXT PRIMARY KEY, size INTEGER, mtime_ns INTEGER,
                origin TEXT, etag TEXT, md5 TEXT, trust INTEGER) WITHOUT ROWID;
            INSERT INTO files VALUES ('a', 5, 1, 'o', '0x1', '', 2), ('b/c', 5, 1, 'o', '', '', 1);
            PRAGMA user_version = 1;
        """)
        pages = database.serialize()
    return numbered(
        [
            (0, f"stager-journal 1 BOOT\0{journal}".encode()),
            (0, f"stager-journal 1 earlier\0{journal}".encode()),
            (1, f"{json.dumps(ranges)}\n[0, 2]\n[3, 5]\n".encode()),
            (2, pages),
            (3, json.dumps({"version": 1, "source": SOURCE, "files": 2, "request": "x"}).encode()),
        ]
    )


def listings(data, _):
    with suppress(RequestError):
        page = parse_listing(data, "v1/")
        check_safe(page.entries)
        for entry in page.entries:  # a manifest must be able to hold what a listing gave
            assert entry.size in range(1 << 63)
            assert f"{entry.etag}{entry.md5}{entry.version_id}".isprintable()


def listing_seeds():
    return [
        f"""\ufeff<?xml version="1.0" encoding="utf-8"?><EnumerationResults><Blobs>
        <Blob><Name>v1/a&amp;b</Name><VersionId>1</VersionId><Properties><Etag>0x1</Etag>
        <Content-Length>5</Content-Length><Content-MD5>{MD5}</Content-MD5></Properties></Blob>
        <Blob><Name Encoded="true">v1/%EF%BF%BF</Name><Properties><Content-Length>0</Content-Length>
        <ResourceType>file</ResourceType></Properties>
        <Metadata><hdi_isfolder>true</hdi_isfolder></Metadata></Blob>
        <BlobPrefix><Name>v1/c/</Name></BlobPrefix></Blobs><NextMarker>m</NextMarker>
        </EnumerationResults>""".encode()
    ]


async def _exchange(read, reply):
    """A `read` of None is a HEAD."""

    class Server(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, _):
            self.transport.write(reply)
            self.transport.close()

    with closing(await asyncio.get_running_loop().create_server(Server, "127.0.0.1", 0)) as server:
        port = server.sockets[0].getsockname()[1]
        location = parse_location(f"http://127.0.0.1:{port}/a/c", None)
        store = BlobStore(location, Credential(Sas("sig=SECRET")))
        try:
            if read is None:
                assert (await store.properties("a")).size in range(1 << 63)
            elif body := await store.open(read):
                found, data = body.properties, await body.read(body.length)
                assert found.size in range(1 << 63)
                assert len(data) == min(read.length, found.size - read.offset)
                assert read.if_match in (None, found.etag)
        except (RequestError, StagerError) as error:
            assert "SECRET" not in str(error) or b"SECRET" in reply
            assert 0 <= getattr(error, "retry_after", 0) <= 120
        finally:
            await store.close()


def replies(data, _):
    reads = [Read("a", 0, 8), Read("a", 2, 2, "0x1"), Read("a", 0, 8, None, "0x1"), None]
    asyncio.run(_exchange(*variant(data, reads)))


def reply_seeds():
    def reply(status, headers, body=""):
        length = "" if "chunked" in headers else f"Content-Length: {len(body)}\r\n"
        return f'HTTP/1.1 {status} X\r\nETag: "0x1"\r\n{length}{headers}\r\n\r\n{body}'.encode()

    date = "Date: Mon, 01 Jan 2024 00:00:00 GMT"
    error = "<Error><Code>AuthenticationFailed</Code><Message>no</Message></Error>"
    return numbered(
        [
            (0, reply(206, f"Content-Range: bytes 0-4/5\r\nx-ms-blob-content-md5: {MD5}", "hello")),
            (0, reply(200, "Transfer-Encoding: chunked", "2\r\nhe\r\n0\r\nA: b\r\n\r\n")),
            (0, reply(200, "x-ms-meta-hdi_isfolder: true")),
            (0, reply(403, date, error)),
            (0, reply(416, "x-ms-error-code: InvalidRange")),
            (0, reply(503, f"{date}\r\nRetry-After: Mon, 01 Jan 2024 00:00:09 +0000")),
            (0, reply(429, "retry-after-ms: 1.5e3")),
            (1, b"HTTP/1.1 100 X\r\n\r\n" + reply(206, "Content-Range: bytes 2-3/5", "ll")),
            (2, reply(304, date)),
            (3, reply(200, "x-ms-version-id: 1")),
        ]
    )


def tars(data, _):
    """With the first variant the headers' checksums are mended, so that changes get past them."""
    mend, data = variant(data, [True, False])
    data = bytearray(data)
    for start in range(0, len(data) - 511, 512) if mend else ():
        if data[start + 257 : start + 262] == b"ustar":
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 156] = b"%06o\0 " % sum(data[start : start + 512])
    with suppress(tar_format.DamagedTarError, tar_format.CompressedTarError):
        for member in tar_format.members(io.BytesIO(data), len(data)):
            check_safe([member])
            if member.problem is None:
                content = data[member.offset : member.offset + member.size]
                assert (len(content), zlib.crc32(content)) == (member.size, member.crc32)


def tar_seeds():
    def tar(form):
        out = io.BytesIO()
        with tarfile.open(fileobj=out, mode="w", format=form) as archive:
            for name, kind in (("d", b"5"), ("./a", b"0"), ("é" * 60, b"0"), ("l", b"2")):
                member = tarfile.TarInfo(name)
                member.type, member.size = kind, 5 if kind == b"0" else 0
                archive.addfile(member, io.BytesIO(b"hello"))
        return out.getvalue().rstrip(b"\0").ljust(5632, b"\0")

    return numbered([(0, tar(tarfile.PAX_FORMAT)), (0, tar(tarfile.GNU_FORMAT))])


TARGETS = {
    "tars": (tars, tar_seeds),
    "lists": (lists, list_seeds),
    "manifests": (manifests, manifest_seeds),
    "state": (state, state_seeds),
    "listings": (listings, listing_seeds),
    "replies": (replies, reply_seeds),
}
