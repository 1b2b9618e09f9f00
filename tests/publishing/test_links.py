"""`upload` and `publish` of folders with links in them."""

import pytest

import stager as library
from tests.publishing.uploading import causes


@pytest.fixture
def snapshot(write):
    """Like Hugging Face's, whose files are links to blobs beside it."""
    blobs = write({"abc": b"weights", "keys/id": b"secret"}, "blobs")
    folder = write({"sub/own": b"own"}, "snapshot")
    links = {"model.bin": "../blobs/abc", "ssh": blobs / "keys", "last": "sub", "a": "sub/own"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    (folder.parent / "linked").symlink_to(folder)
    return folder.parent / "linked"


def test_upload_reports_links_that_lead_out(stager, sim, upload, snapshot):
    report = upload(snapshot)
    assert (set(causes(report)), sim.names()) == (
        {"model.bin", "ssh"},
        ["a", "last/own", "sub/own"],
    )
    assert "--follow-links" in report.failures[0].detail
    assert upload(snapshot, exclude=["*.bin", "ss*"]).failed == 0
    assert upload(snapshot, include="sub/").failed == 0
    stager("upload", snapshot, sim.url(permissions="rwl"), "--follow-links", "--exclude", "{ssh,x}")
    assert (sim.content("model.bin"), sim.names("ssh")) == (b"weights", [])


def test_publish_refuses_links_that_lead_out(registry, sim, snapshot):
    for options in {}, {"exclude": "*.bin"}, {"files": ["ssh/id"]}:
        with pytest.raises(library.UsageError, match="--follow-links"):
            library.publish(snapshot, "model", **options)
    library.manifest(snapshot, pinned := snapshot.parent / "pinned.stager")
    with pytest.raises(library.UsageError, match="--follow-links"):
        library.publish(pinned, "model")
    assert sim.names() == []
    assert library.publish(snapshot, "model", exclude=["*.bin", "ssh"]).files == 3
    assert library.publish(snapshot, "model", follow_links=True).files == 5
