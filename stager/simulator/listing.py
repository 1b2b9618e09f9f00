"""List Blobs."""

import base64
import re
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from stager.simulator.blobs import Blob
from stager.simulator.container import Container
from stager.simulator.replies import Refusal, Reply, element, http_date, xml_reply
from stager.simulator.settings import Settings
from stager.simulator.stats import Request

_NOT_IN_XML = re.compile("[\x00-\x1f\ufffe\uffff]")
_ECHOED = ("Prefix", "Marker", "MaxResults", "Delimiter")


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
