"""Readers of the Blob service's replies. Nothing in a reply is believed until it is checked."""

import functools
from collections.abc import Callable
from datetime import UTC, datetime
from urllib.parse import unquote

from stager.selection.entry import Entry
from stager.storage.base import CHECKPOINT_FLAG, Cause, Page, Read, RequestError
from stager.storage.body import Body, Bytes, Properties
from stager.storage.connection import Reply
from stager.storage.http import Headers

MAX_LISTING_BYTES = 128 << 20
_TOO_LARGE = 1 << 63
_CHECKPOINT_HEADER = f"x-ms-meta-{CHECKPOINT_FLAG}".encode()
_LINK = "it is a symbolic link that another tool stored, and holds only its target's name"
_MONTHS = b"Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()


def unexpected(what: str) -> RequestError:
    return RequestError(Cause.SERVER_ERROR, f"Storage sent an unexpected reply: {what}.")


class _LongBody(Body):
    __slots__ = ("_reply",)

    def __init__(self, properties: Properties, length: int, reply: Reply) -> None:
        super().__init__(properties, length, reply.content)
        self._reply, reply.content = reply, b""

    async def feed(self, size: int, take: Callable[[Bytes], None]) -> None:
        connection, held = self._reply.connection, len(self.held)
        if connection is None or not held < size <= held + self._reply.missing:
            return await super().feed(size, take)
        if held:
            await super().feed(held, take)
        await connection.feed(size - held, take)

    async def _receive(self, space: memoryview) -> Bytes:
        if end := self._reply.content:
            self._reply.content = b""
            return end
        if self._reply.connection is None or len(space) > self._reply.missing:
            return await super()._receive(space)
        await self._reply.connection.readinto(space)
        return b""

    def close(self) -> None:
        if self._reply.connection is not None:
            self._reply.connection.abort()


def blob_body(reply: Reply, read: Read) -> Body:
    """Of a reply with status 200 or 206, if that holds exactly the range that was asked for."""
    length = len(reply.content) + reply.missing
    try:
        if reply.status == 206:
            properties = _range_properties(reply.headers, read)
        else:
            properties = _whole_properties(reply.headers, read, length)
        if length != min(read.length, properties.size - read.offset):
            raise unexpected("more or fewer bytes than the range holds")
    except RequestError:
        if reply.connection is not None:
            reply.connection.abort()
        raise
    if reply.connection is None:
        return Body(properties, length, reply.content)
    return _LongBody(properties, length, reply)


def _range_properties(headers: Headers, read: Read) -> Properties:
    try:
        span, _, total = headers[b"content-range"].partition(b"/")
        size = int(total)
    except (KeyError, ValueError):
        raise unexpected("a body of unknown length") from None
    if not span.startswith(b"bytes %d-" % read.offset) or not read.offset <= size < _TOO_LARGE:
        raise unexpected("another range than the one asked for")
    return read_properties(headers, size, headers.get(b"x-ms-blob-content-md5"), read.if_match)


def _whole_properties(headers: Headers, read: Read, size: int) -> Properties:
    if size > read.length == 0:
        raise RequestError(Cause.CHANGED, "The blob is no longer empty.")
    if read.offset or size > read.length:
        raise unexpected("the whole blob instead of a range")
    md5 = headers.get(b"content-md5") or headers.get(b"x-ms-blob-content-md5")
    return read_properties(headers, size, md5, read.if_match)


def read_properties(
    headers: Headers, size: int, md5: bytes | None, if_match: str | None = None
) -> Properties:
    if size == 0 and (
        headers.get(b"x-ms-meta-hdi_isfolder", b"").lower() == b"true"
        or headers.get(b"x-ms-meta-is_directory", b"").lower() == b"true"
        or headers.get(b"x-ms-resource-type") == b"directory"
    ):
        raise RequestError(Cause.FOLDER, "This is a folder. Name its files, or use --include.")
    if b"x-ms-meta-is_symlink" in headers and headers[b"x-ms-meta-is_symlink"].lower() == b"true":
        raise RequestError(Cause.BAD_NAME, f"{_LINK.capitalize()}.")
    etag = headers.get(b"etag", b"").decode("latin-1").strip('" ')
    if not etag or not etag.isprintable():
        raise unexpected("a blob without an ETag")  # also what a captive portal's page looks like
    if if_match is not None and etag != if_match:
        raise RequestError(Cause.CHANGED, "The blob changed.")
    version = headers.get(b"x-ms-version-id")
    fields = (
        size,
        etag,
        md5.decode("latin-1").strip() if md5 else None,
        version.decode("latin-1") if version else None,
        _unix_time(headers.get(b"last-modified", b"")),
        headers.get(b"x-ms-access-tier") == b"Archive",
        headers.get(b"x-ms-blob-type") == b"AppendBlob",
        _CHECKPOINT_HEADER in headers,
    )
    return tuple.__new__(Properties, fields)  # Properties() itself is Python code


@functools.lru_cache(1024)
def _unix_time(date: bytes) -> float | None:
    """Of `Fri, 25 Dec 2026 13:44:59 GMT`. The general parser is too slow to run for each file."""
    try:
        _, day, month, year, clock, _ = date.split()
        hour, minute, second = map(int, clock.split(b":"))
        number = _MONTHS.index(month) + 1
        return datetime(int(year), number, int(day), hour, minute, second, tzinfo=UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def parse_listing(xml: Bytes, root: str) -> Page:
    """One List Blobs reply, with `root` cut from the names and folder markers left out."""
    from xml.etree import ElementTree

    def name_of(element: ElementTree.Element) -> str:
        node = element.find("Name")
        if node is None or not node.text:
            raise ValueError
        name = unquote(node.text, errors="strict") if node.get("Encoded") == "true" else node.text
        if not name.startswith(root):
            raise ValueError
        return name[len(root) :]

    try:
        results = ElementTree.fromstring(xml)
        blobs = results.find("Blobs")
        if results.tag != "EnumerationResults" or blobs is None:
            raise ValueError
        entries, modified, archived, flagged = [], {}, [], []
        for blob in blobs.findall("Blob"):
            name, properties = name_of(blob), blob.find("Properties")
            if properties is None:
                raise ValueError
            size = int(properties.findtext("Content-Length", ""))
            metadata = blob.find("Metadata")
            items = () if metadata is None else metadata
            flags = [item.tag.lower() for item in items if (item.text or "").lower() == "true"]
            if size == 0 and (
                name[-1:] in ("", "/")
                or properties.findtext("ResourceType") == "directory"
                or "hdi_isfolder" in flags
                or "is_directory" in flags
            ):
                continue
            etag = properties.findtext("Etag", "").strip('"') or None
            md5 = properties.findtext("Content-MD5") or None
            version = blob.findtext("VersionId") or None
            if not (0 <= size < _TOO_LARGE and f"{etag}{md5}{version}".isprintable()):
                raise ValueError
            problem = _LINK if "is_symlink" in flags else None
            entries.append(Entry(name, size, etag, md5, version, None, None, problem))
            if properties.findtext("AccessTier") == "Archive":
                archived.append(name)
            if CHECKPOINT_FLAG in flags:
                flagged.append(name)
            if (time := _unix_time(properties.findtext("Last-Modified", "").encode())) is not None:
                modified[name] = time
        folders = [name_of(folder) for folder in blobs.findall("BlobPrefix")]
    except (ElementTree.ParseError, ValueError, LookupError):
        raise unexpected("a listing that cannot be read") from None
    marker = results.findtext("NextMarker") or ""
    return Page(entries, folders, marker, modified, frozenset(archived), None, frozenset(flagged))
