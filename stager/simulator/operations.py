"""The operations of the Blob API: reading, listing, writing and deleting."""

import base64
import re
from collections.abc import Iterable
from urllib.parse import quote
from xml.etree import ElementTree
from xml.sax.saxutils import quoteattr

from stager.simulator.blobs import Blob, Container, StoredBlob, md5_of
from stager.simulator.messages import Refusal, Reply, Request, element, http_date, xml_reply
from stager.simulator.settings import Settings

_MAX_HASHED_RANGE = 4 * 1024 * 1024

_NOT_IN_XML = re.compile("[\x00-\x1f\ufffe\uffff]")
_ECHOED = ("Prefix", "Marker", "MaxResults", "Delimiter")


def get_blob(container: Container, request: Request, settings: Settings) -> Reply:
    """Answer a GET or a HEAD."""
    if "versionid" in request.query:
        blob = container.find_version(request.name, request.query["versionid"])
    else:
        blob = container.find(request.name)
    if blob is None:
        raise Refusal("BlobNotFound")
    if not _matches(request.headers.get("if-match", "*"), blob):
        raise Refusal("ConditionNotMet")
    headers = _version_headers(blob, settings)
    if _matches(request.headers.get("if-none-match", ""), blob):
        return Reply(304, headers | {"x-ms-error-code": "ConditionNotMet"})
    if request.method == "HEAD":
        headers["x-ms-access-tier"] = blob.tier
    elif blob.tier == "Archive":
        raise Refusal("BlobArchived")

    headers["Content-Type"] = blob.content_type
    headers["Accept-Ranges"] = "bytes"
    headers["x-ms-blob-type"] = "BlockBlob"
    headers["x-ms-creation-time"] = headers["Last-Modified"]
    if blob.content_encoding:
        headers["Content-Encoding"] = blob.content_encoding
    for key, value in blob.metadata.items():
        headers[f"x-ms-meta-{key}"] = value

    hash_range = request.headers.get("x-ms-range-get-content-md5") == "true"
    if request.range and request.method == "GET":
        return _part(blob, *request.range, headers, hash_range)
    if hash_range:
        raise Refusal("InvalidHeaderValue", HeaderName="x-ms-range-get-content-md5")
    if md5 := blob.md5:
        headers["Content-MD5"] = md5
    return Reply(200, headers, blob.size, blob.read)


def _matches(condition: str, blob: Blob) -> bool:
    """Whether the value of If-Match or If-None-Match names this blob."""
    return condition == "*" or blob.etag in (tag.strip(' "') for tag in condition.split(","))


def _version_headers(blob: Blob, settings: Settings) -> dict[str, str]:
    headers = {"ETag": f'"{blob.etag}"', "Last-Modified": http_date(blob.modified)}
    if settings.versioning:
        headers["x-ms-version-id"] = blob.version_id
    return headers


def _part(
    blob: Blob, first: int, last: int | None, headers: dict[str, str], hash_range: bool
) -> Reply:
    end = blob.size if last is None else min(last + 1, blob.size)
    if first >= end:
        raise Refusal("InvalidRange", {"Content-Range": f"bytes */{blob.size}"})
    headers["Content-Range"] = f"bytes {first}-{end - 1}/{blob.size}"
    if md5 := blob.md5:
        headers["x-ms-blob-content-md5"] = md5
    if hash_range:
        if end - first > _MAX_HASHED_RANGE:
            raise Refusal("InvalidHeaderValue", HeaderName="x-ms-range-get-content-md5")
        headers["Content-MD5"] = md5_of(blob.read(first, end))
    return Reply(
        206, headers, end - first, lambda start, stop: blob.read(first + start, first + stop)
    )


def list_blobs(container: Container, request: Request, settings: Settings) -> Reply:
    query = request.query
    limit = query.get("maxresults", "5000")
    if not re.fullmatch(r"[1-9]\d{0,9}", limit):
        raise Refusal("InvalidQueryParameterValue", QueryParameterName="maxresults")
    start, follows_empty_page = _read_marker(query.get("marker", ""))
    start = max(start, query.get("startFrom", ""))

    if settings.empty_pages and not follows_empty_page:
        rows, marker = "", _write_marker(start, follows_empty_page=True)
    else:
        entries, next_name = container.page(
            request.name, query.get("delimiter", ""), start, min(int(limit), settings.page_size)
        )
        with_metadata = "metadata" in query.get("include", "").split(",")
        rows = "".join(_row(*entry, with_metadata, settings.versioning) for entry in entries)
        marker = _write_marker(next_name, follows_empty_page=False) if next_name else ""

    endpoint = quoteattr(f"http://{request.headers.get('host', '')}/{settings.account}/")
    echo = "".join(element(tag, query[tag.lower()]) for tag in _ECHOED if tag.lower() in query)
    return xml_reply(
        f"<EnumerationResults ServiceEndpoint={endpoint} "
        f"ContainerName={quoteattr(request.container)}>{_NOT_IN_XML.sub('', echo)}"
        f"<Blobs>{rows}</Blobs>{element('NextMarker', marker)}</EnumerationResults>"
    )


def _write_marker(name: str, *, follows_empty_page: bool) -> str:
    return f"2!{follows_empty_page:d}!{base64.b64encode(name.encode()).decode()}"


def _read_marker(marker: str) -> tuple[str, bool]:
    if not marker:
        return "", False
    try:
        _, flag, name = marker.split("!")
        return base64.b64decode(name, validate=True).decode(), flag == "1"
    except ValueError:
        raise Refusal("InvalidQueryParameterValue", QueryParameterName="marker") from None


def _row(name: str, blob: Blob | None, with_metadata: bool, versioning: bool) -> str:
    if _NOT_IN_XML.search(name):
        title = f'<Name Encoded="true">{quote(name)}</Name>'
    else:
        title = element("Name", name)
    if blob is None:
        return f"<BlobPrefix>{title}</BlobPrefix>"
    version = metadata = ""
    if versioning:
        version = f"{element('VersionId', blob.version_id)}{element('IsCurrentVersion', 'true')}"
    if with_metadata:
        metadata = f"<Metadata>{''.join(element(*i) for i in blob.metadata.items())}</Metadata>"
    modified = http_date(blob.modified)
    return (
        f"<Blob>{title}{version}<Properties><Creation-Time>{modified}</Creation-Time>"
        f"<Last-Modified>{modified}</Last-Modified><Etag>{blob.etag}</Etag>"
        f"<Content-Length>{blob.size}</Content-Length>{element('Content-Type', blob.content_type)}"
        f"{element('Content-Encoding', blob.content_encoding)}{element('Content-MD5', blob.md5)}"
        f"<BlobType>BlockBlob</BlobType><AccessTier>{blob.tier}</AccessTier>"
        f"</Properties>{metadata}<OrMetadata /></Blob>"
    )


def put_blob(container: Container, request: Request, settings: Settings, body: bytes) -> Reply:
    """Put Blob, Put Block or Put Block List."""
    md5 = md5_of(body)
    if request.headers.get("content-md5", md5) != md5:
        raise Refusal("Md5Mismatch")
    if request.query.get("comp") == "block":
        _put_block(container, request, body)
        return Reply(201, {"Content-MD5": md5})

    _check_conditions(container.find(request.name), request)
    headers = request.headers
    blob = StoredBlob(
        data=body,
        md5=headers.get("x-ms-blob-content-md5"),
        modified=int(settings.now()),
        metadata={
            name.removeprefix("x-ms-meta-"): value
            for name, value in headers.items()
            if name.startswith("x-ms-meta-")
        },
        tier=headers.get("x-ms-access-tier", StoredBlob.tier),
        content_type=headers.get("x-ms-blob-content-type", StoredBlob.content_type),
        content_encoding=headers.get("x-ms-blob-content-encoding"),
    )
    if request.query.get("comp") == "blocklist":
        # As in Azure, an MD5 given with a block list is stored unchecked.
        blocks = _chosen_blocks(container, request.name, body)
        blob.data = b"".join(data for _, data in blocks)
        blob.blocks = [(block_id, len(data)) for block_id, data in blocks]
    elif headers.get("x-ms-blob-type") != "BlockBlob":
        raise Refusal("MissingRequiredHeader", HeaderName="x-ms-blob-type")
    elif blob.md5 not in (None, md5):
        raise Refusal("Md5Mismatch")
    else:
        blob.md5 = md5
    container.replace(request.name, blob, keep_version=settings.versioning)
    return Reply(201, _version_headers(blob, settings) | {"Content-MD5": md5})


def delete_blob(container: Container, request: Request, settings: Settings) -> Reply:
    if (blob := container.find(request.name)) is None:
        raise Refusal("BlobNotFound")
    _check_conditions(blob, request)
    container.replace(request.name, None, keep_version=settings.versioning)
    return Reply(202)


def get_block_list(container: Container, request: Request) -> Reply:
    blob = container.find(request.name)
    uncommitted = container.uncommitted.get(request.name, {})
    if blob is None and not uncommitted:
        raise Refusal("BlobNotFound")
    wanted, lists = request.query.get("blocklisttype", "committed"), ""
    if wanted != "uncommitted":
        lists += _block_list("CommittedBlocks", blob.blocks if isinstance(blob, StoredBlob) else [])
    if wanted != "committed":
        lists += _block_list("UncommittedBlocks", ((i, len(d)) for i, d in uncommitted.items()))
    return xml_reply(f"<BlockList>{lists}</BlockList>")


def _block_list(tag: str, blocks: Iterable[tuple[str, int]]) -> str:
    rows = (f"<Block>{element('Name', name)}<Size>{size}</Size></Block>" for name, size in blocks)
    return f"<{tag}>{''.join(rows)}</{tag}>"


def _check_conditions(blob: Blob | None, request: Request) -> None:
    if_match, if_none_match = request.headers.get("if-match"), request.headers.get("if-none-match")
    if blob and if_none_match and _matches(if_none_match, blob):
        raise Refusal("BlobAlreadyExists" if if_none_match == "*" else "ConditionNotMet")
    if if_match and not (blob and _matches(if_match, blob)):
        raise Refusal("ConditionNotMet")


def _put_block(container: Container, request: Request, body: bytes) -> None:
    if not (block_id := request.query.get("blockid")):
        raise Refusal("InvalidQueryParameterValue", QueryParameterName="blockid")
    blocks = container.uncommitted.setdefault(request.name, {})
    if len(next(iter(blocks), block_id)) != len(block_id):
        raise Refusal("InvalidBlobOrBlock")
    blocks[block_id] = body


def _chosen_blocks(container: Container, name: str, document: bytes) -> list[tuple[str, bytes]]:
    committed, offset = {}, 0
    if isinstance(blob := container.find(name), StoredBlob):
        for block_id, size in blob.blocks:
            committed[block_id] = blob.read(offset, offset + size)
            offset += size
    uncommitted = container.uncommitted.get(name, {})
    sources = {
        "Committed": committed,
        "Uncommitted": uncommitted,
        "Latest": committed | uncommitted,
    }
    try:
        rows = [(row.tag, row.text or "") for row in ElementTree.fromstring(document)]
        return [(block_id, sources[tag][block_id]) for tag, block_id in rows]
    except ElementTree.ParseError:
        raise Refusal("InvalidXmlDocument") from None
    except KeyError:
        raise Refusal("InvalidBlockList") from None
