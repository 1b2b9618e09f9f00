"""Readers of the Blob service's replies. Nothing in a reply is believed until it is checked."""

import asyncio
import functools
from datetime import UTC, datetime
from urllib.parse import unquote

from stager.manifests.entry import Entry
from stager.store.base import Cause, LendingSink, Page, Properties, Read, RequestError, Sink
from stager.store.http import Headers, Lender

_MAX_ERROR_BYTES = 1 << 20
MAX_LISTING_BYTES = 128 << 20
_TOO_LARGE = 1 << 63
_WORTH_LENDING = 1 << 20  # bytes
_MONTHS = b"Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()


def unexpected(what: str) -> RequestError:
    return RequestError(Cause.SERVER_ERROR, f"Storage sent an unexpected reply: {what}.")


class Reply:
    """A reply kept in memory."""

    __slots__ = ("_room", "content", "headers", "status")

    def __init__(self, most: int = _MAX_ERROR_BYTES) -> None:
        self._room = most
        self.content = bytearray()

    def head(self, status: int, headers: Headers) -> Lender | None:
        self.status = status
        self.headers = headers
        return None

    def body(self, chunk: bytes) -> asyncio.Future[None] | None:
        self.content += chunk
        if len(self.content) > self._room:
            raise unexpected("a body that does not end")
        return None


class BlobReply(Reply):
    """Passes the range that was asked for to a sink, and keeps any other reply."""

    __slots__ = ("_lending", "_read", "_sink", "missing", "properties")

    def __init__(self, read: Read, sink: Sink) -> None:
        self._read = read
        self._sink = sink
        self.properties: Properties | None = None

    def head(self, status: int, headers: Headers) -> Lender | None:
        read = self._read
        if status == 206:
            properties = range_properties(headers, read)
        elif status == 200:
            properties = _whole_properties(headers, read)
        else:
            super().__init__()
            return super().head(status, headers)
        self.properties, size = properties, properties.size
        self.missing = read.length if size < 0 else min(read.length, size - read.offset)
        self._sink.begin(properties)
        if self.missing >= _WORTH_LENDING and isinstance(self._sink, LendingSink):
            self._lending = self._sink
            is_plain = headers.get(b"content-length") == b"%d" % self.missing
            return self if is_plain else None
        return None

    def space(self) -> memoryview:
        return self._lending.space()[: self.missing]

    def filled(self, count: int) -> asyncio.Future[None] | None:
        self.missing -= count
        return self._lending.filled(count)

    def body(self, chunk: bytes) -> asyncio.Future[None] | None:
        if self.properties is None:
            return super().body(chunk)
        self.missing -= len(chunk)
        if self.missing < 0:
            raise unexpected("more bytes than the range holds")
        return self._sink.write(chunk)

    def checked(self, properties: Properties) -> Properties:
        """The blob's properties, once the reply has ended and proved to be whole."""
        if properties.size < 0:
            return properties._replace(size=self._read.length - self.missing)
        if self.missing:
            raise unexpected("fewer bytes than the range holds")
        return properties


def range_properties(headers: Headers, read: Read) -> Properties:
    """Of a reply with status 206."""
    try:
        span, _, total = headers[b"content-range"].partition(b"/")
        size = int(total)
    except (KeyError, ValueError):
        raise unexpected("a body of unknown length") from None
    if not span.startswith(b"bytes %d-" % read.offset) or not read.offset <= size < _TOO_LARGE:
        raise unexpected("another range than the one asked for")
    return read_properties(headers, size, headers.get(b"x-ms-blob-content-md5"), read.if_match)


def _whole_properties(headers: Headers, read: Read) -> Properties:
    """Of a reply with status 200."""
    try:
        if b"content-length" in headers:
            size = int(headers[b"content-length"])
        elif b"chunked" in headers[b"transfer-encoding"].lower():
            size = -1  # the last chunk will tell
        else:
            raise KeyError
    except (KeyError, ValueError):
        raise unexpected("a body of unknown length") from None
    if size > read.length == 0:
        raise RequestError(Cause.CHANGED, "The blob is no longer empty.")
    if read.offset or size > read.length:
        raise unexpected("the whole blob instead of a range")
    md5 = headers.get(b"content-md5") or headers.get(b"x-ms-blob-content-md5")
    return read_properties(headers, size, md5, read.if_match)


def read_properties(
    headers: Headers, size: int, md5: bytes | None, if_match: str | None = None
) -> Properties:
    if size <= 0 and (
        headers.get(b"x-ms-meta-hdi_isfolder", b"").lower() == b"true"
        or headers.get(b"x-ms-resource-type") == b"directory"
    ):
        raise RequestError(Cause.FOLDER, "This is a folder. Name its files, or use --include.")
    etag = headers.get(b"etag", b"").decode("latin-1").strip('" ')
    if not etag or not etag.isprintable():
        raise unexpected("a blob without an ETag")  # also what a captive portal's page looks like
    if if_match is not None and etag != if_match:
        raise RequestError(Cause.CHANGED, "The blob changed.")
    version = headers.get(b"x-ms-version-id")
    return Properties(
        size,
        etag,
        md5.decode("latin-1").strip() if md5 else None,
        version.decode("latin-1") if version else None,
        _unix_time(headers.get(b"last-modified", b"")),
        archived=headers.get(b"x-ms-access-tier") == b"Archive",
    )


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


def parse_listing(xml: bytes | bytearray, root: str) -> Page:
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
        entries, modified, archived = [], {}, []
        for blob in blobs.findall("Blob"):
            name, properties = name_of(blob), blob.find("Properties")
            if properties is None:
                raise ValueError
            size = int(properties.findtext("Content-Length", ""))
            if size == 0 and (
                name[-1:] in ("", "/")
                or properties.findtext("ResourceType") == "directory"
                or any(
                    (item.tag.lower(), (item.text or "").lower()) == ("hdi_isfolder", "true")
                    for item in blob.iterfind("Metadata/*")
                )
            ):
                continue
            etag = properties.findtext("Etag", "").strip('"') or None
            md5 = properties.findtext("Content-MD5") or None
            version = blob.findtext("VersionId") or None
            if not (0 <= size < _TOO_LARGE and f"{etag}{md5}{version}".isprintable()):
                raise ValueError
            entries.append(Entry(name, size, etag, md5, version))
            if properties.findtext("AccessTier") == "Archive":
                archived.append(name)
            if (time := _unix_time(properties.findtext("Last-Modified", "").encode())) is not None:
                modified[name] = time
        folders = [name_of(folder) for folder in blobs.findall("BlobPrefix")]
    except (ElementTree.ParseError, ValueError, LookupError):
        raise unexpected("a listing that cannot be read") from None
    return Page(
        entries, folders, results.findtext("NextMarker") or "", modified, frozenset(archived)
    )
