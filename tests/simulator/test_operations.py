import gzip
import hashlib
import random

import pytest
from azure.core.exceptions import HttpResponseError, ResourceExistsError
from azure.storage.blob import BlobServiceClient, ContentSettings

from stager.simulator import GeneratedBlobs

AWKWARD = ["50%.jpg", "a#b", "a%20b", "a b", "é+.jpg", "k=v,w", "b//c", "<&>", "odd\uffff"]


def outcome(reply):
    return reply.status, reply.getheader("x-ms-error-code")


def test_awkward_names_survive_upload_listing_and_download(sim, sdk, fetch):
    for name in AWKWARD:
        sdk.upload_blob(name, name.encode())
    assert [blob.name for blob in sdk.list_blobs()] == sim.names() == sorted(AWKWARD)
    for name in AWKWARD:
        assert sdk.download_blob(name).readall() == name.encode()
        assert fetch(sim.url(name)).read() == name.encode()
    for name in ["/a", "../d", "é" * 1024]:
        sim.put(name, b"taken literally")
        assert fetch(sim.url(name)).read() == b"taken literally"


def test_blocks_make_a_blob_whose_md5_is_not_checked(sim, sdk):
    data, claimed = random.Random(0).randbytes(2500), hashlib.md5(b"other").digest()
    settings = ContentSettings(content_md5=claimed)
    metadata = {"a_b": "1", "a1": "2"}
    blob = sdk.upload_blob(
        "a", data, validate_content=True, content_settings=settings, metadata=metadata
    )
    assert blob.download_blob(validate_content=True).readall() == sim.content("a") == data
    properties = blob.get_blob_properties()
    assert (properties.content_settings.content_md5, properties.metadata) == (claimed, metadata)
    blob.stage_block("next", b"123")
    committed, uncommitted = blob.get_block_list("all")
    assert [block.size for block in committed + uncommitted] == [1024, 1024, 452, 3]
    with pytest.raises(HttpResponseError, match="InvalidBlockList"):
        blob.commit_block_list(["none"])


@pytest.mark.parametrize("size", [10, 2500])
def test_create_only_leaves_an_existing_blob_until_it_is_deleted(sim, sdk, size):
    sim.put("a", b"first")
    with pytest.raises(ResourceExistsError):
        sdk.upload_blob("a", bytes(size))
    assert sim.content("a") == b"first"
    sdk.delete_blob("a")
    sdk.upload_blob("a", bytes(size))
    assert sim.content("a") == bytes(size)


def test_put_with_a_wrong_md5_stores_nothing(sim, fetch):
    headers = {"x-ms-blob-type": "BlockBlob", "Content-MD5": sim.put("other", b"x").md5}
    reply = fetch(sim.url("a", permissions="w"), headers, "PUT", b"y")
    assert outcome(reply) == (400, "Md5Mismatch")
    assert sim.names() == ["other"]


def test_ranges_and_where_the_md5_goes(sim, fetch):
    md5, url = sim.put("a", b"0123456789").md5, sim.url("a")
    assert fetch(url).getheader("Content-MD5") == md5
    part = fetch(url, {"Range": "bytes=0-1", "x-ms-range": "bytes=7-99"})
    assert (part.status, part.read()) == (206, b"789")
    assert part.getheader("Content-Range") == "bytes 7-9/10"
    assert (part.getheader("Content-MD5"), part.getheader("x-ms-blob-content-md5")) == (None, md5)
    sim.put("a", b"", md5=False)
    assert outcome(fetch(url, {"Range": "bytes=0-"})) == (416, "InvalidRange")
    assert fetch(url).getheader("Content-MD5") is None


def test_conditions_and_versions(sim, fetch):
    sim.configure(versioning=True)
    old, new, url = sim.put("a", b"old"), sim.put("a", b"new"), sim.url("a")
    assert outcome(fetch(url, {"If-Match": f'"{old.etag}"'})) == (412, "ConditionNotMet")
    assert fetch(url, {"If-Match": f'"{new.etag}"'}).getheader("x-ms-version-id") == new.version_id
    assert fetch(url, {"If-None-Match": f'"{new.etag}"'}).status == 304
    assert fetch(url, {"If-None-Match": f'"{old.etag}"'}).read() == b"new"
    sim.delete("a")
    assert outcome(fetch(url, {"If-Match": f'"{new.etag}"'})) == (404, "BlobNotFound")
    assert fetch(f"{url}&versionid={old.version_id}").read() == b"old"


def test_archived_blobs_have_properties_but_no_bytes(sim, sdk, fetch):
    sim.put("a", b"cold", tier="Archive")
    assert outcome(fetch(sim.url("a"))) == (409, "BlobArchived")
    properties = sdk.get_blob_client("a").get_blob_properties()
    assert (properties.size, properties.blob_tier) == (4, "Archive")


def test_content_encoding_is_only_a_label(sim, fetch):
    packed = gzip.compress(b"text")
    sim.put("a", packed, content_encoding="gzip")
    reply = fetch(sim.url("a"))
    assert (reply.getheader("Content-Encoding"), reply.read()) == ("gzip", packed)


def test_containers(sim, fetch):
    assert outcome(fetch(sim.url("a", container="more"))) == (404, "ContainerNotFound")
    with BlobServiceClient.from_connection_string(sim.connection_string) as account:
        more = account.create_container("more")
        more.upload_blob("a", b"1")
        assert more.exists()
    assert (sim.content("a", container="more"), sim.names()) == (b"1", [])


def test_listing_has_what_a_read_has(sim, sdk, fetch):
    sim.configure(versioning=True)
    put = sim.put("d", metadata={"hdi_isfolder": "true"})
    [blob] = sdk.list_blobs(include="metadata")
    assert (blob.etag, blob.version_id, blob.size) == (put.etag, put.version_id, 0)
    assert blob.metadata == {"hdi_isfolder": "true"}
    assert blob.content_settings.content_md5 == hashlib.md5().digest()
    assert fetch(f"{sim.url()}&restype=container&comp=list").read().startswith(b"\xef\xbb\xbf")


def test_short_and_empty_pages_lose_nothing(sim, sdk):
    sim.configure(page_size=2, empty_pages=True)
    sim.put_all(dict.fromkeys(["a", "b/1", "b/2", "b0", "c/1"], b""))
    pages = [[blob.name for blob in page] for page in sdk.list_blobs().by_page()]
    assert pages == [[], ["a", "b/1"], [], ["b/2", "b0"], [], ["c/1"]]
    assert sorted(entry.name for entry in sdk.walk_blobs()) == ["a", "b/", "b0", "c/"]


def test_stored_blobs_lie_over_a_hundred_million_generated_ones(sim, sdk, fetch):
    blobs = sim.generate(GeneratedBlobs(10**8, 1 << 33, prefix="p/", per_folder=10**7))
    assert [entry.name for entry in sdk.walk_blobs("p/")] == [f"p/000{n}/" for n in range(10)]
    sim.put(blobs.name(11), b"replaced")
    sim.delete(blobs.name(12))
    listed = {blob.name: blob.size for blob in sdk.list_blobs(blobs.name(10)[:-5])}
    assert listed == {blobs.name(n): 8 if n == 11 else 1 << 33 for n in range(10, 20) if n != 12}
    start, stop = 5 << 30, (5 << 30) + 1_500_000
    reply = fetch(sim.url(blobs.name(99)), {"Range": f"bytes={start}-{stop - 1}"})
    assert reply.read() == blobs.content(99, start, stop)
