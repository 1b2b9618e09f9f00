"""Get Blob and Get Blob Properties."""

from stager.simulator.blobs import Blob, md5_of
from stager.simulator.container import Container
from stager.simulator.replies import Refusal, Reply, http_date
from stager.simulator.settings import Settings
from stager.simulator.stats import Request

_MAX_HASHED_RANGE = 4 * 1024 * 1024


def get_blob(container: Container, request: Request, settings: Settings) -> Reply:
    """Answer a GET or a HEAD."""
    if "versionid" in request.query:
        blob = container.find_version(request.name, request.query["versionid"])
    else:
        blob = container.find(request.name)
    if blob is None:
        raise Refusal("BlobNotFound")
    if not matches(request.headers.get("if-match", "*"), blob):
        raise Refusal("ConditionNotMet")
    headers = version_headers(blob, settings)
    if matches(request.headers.get("if-none-match", ""), blob):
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


def matches(condition: str, blob: Blob) -> bool:
    """Whether the value of If-Match or If-None-Match names this blob."""
    return condition == "*" or blob.etag in (tag.strip(' "') for tag in condition.split(","))


def version_headers(blob: Blob, settings: Settings) -> dict[str, str]:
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
