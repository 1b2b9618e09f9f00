"""Put Blob, Put Block, Put Block List, Get Block List and Delete Blob."""

from collections.abc import Iterable
from xml.etree import ElementTree

from stager.simulator.blobs import Blob, StoredBlob, md5_of
from stager.simulator.container import Container
from stager.simulator.reading import matches, version_headers
from stager.simulator.replies import Refusal, Reply, element, xml_reply
from stager.simulator.settings import Settings
from stager.simulator.stats import Request


def put(container: Container, request: Request, settings: Settings, body: bytes) -> Reply:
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
    return Reply(201, version_headers(blob, settings) | {"Content-MD5": md5})


def delete(container: Container, request: Request, settings: Settings) -> Reply:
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
    if blob and if_none_match and matches(if_none_match, blob):
        raise Refusal("BlobAlreadyExists" if if_none_match == "*" else "ConditionNotMet")
    if if_match and not (blob and matches(if_match, blob)):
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
