"""Which entries need a request, given what the folder's records say."""

import pytest

from stager.destination.journal import TRUSTED, UNCHECKED, UNTRUSTED, FileRecord
from stager.selection.entry import Entry
from stager.staging.plan import Need, decide

ORIGIN = "here"
RECORD = FileRecord("a", size=10, mtime_ns=1, origin=ORIGIN, etag="e1", md5="m1", trust=TRUSTED)

NAMED = Entry("a")  # in a list, which says nothing about the blob
LISTED = Entry("a", size=10, etag="e1", md5="m1")  # in a listing or a manifest
PUBLISHED = Entry("a", size=10, md5="m1", blob="ab/abcd")  # pinned by content, with no ETag
KINDS = {"named": NAMED, "listed": LISTED, "published": PUBLISHED}

# The entry, how the record differs from RECORD, and what the entry needs.
CASES = {
    "a name alone must be asked about": (NAMED, {}, Need.CHECK),
    "the same ETag and size": (LISTED, {}, Need.NOTHING),
    "no stored MD5": (LISTED._replace(md5=None), {"md5": ""}, Need.NOTHING),
    "an empty file has a size": (LISTED._replace(size=0), {"size": 0}, Need.NOTHING),
    "another ETag, though the MD5 is the same": (LISTED, {"etag": "e2"}, Need.FETCH),
    "another size under the same ETag": (LISTED, {"size": 11}, Need.FETCH),
    "the same content, whatever ETag it came with": (PUBLISHED, {"etag": "e2"}, Need.NOTHING),
    "other content of the same size": (PUBLISHED, {"md5": "m2"}, Need.FETCH),
    "another size under the same MD5": (PUBLISHED, {"size": 11}, Need.FETCH),
    "content that was recorded without an MD5": (PUBLISHED, {"md5": ""}, Need.FETCH),
    "a size alone proves nothing": (Entry("a", size=10), {"etag": "", "md5": ""}, Need.FETCH),
}


@pytest.mark.parametrize(("entry", "changes", "need"), CASES.values(), ids=CASES)
def test_what_an_entry_with_a_record_needs(entry, changes, need):
    assert decide(entry, RECORD._replace(**changes), ORIGIN, TRUSTED) is need


@pytest.mark.parametrize("entry", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("record", [None, RECORD._replace(origin="elsewhere")])
def test_a_file_with_no_record_from_this_origin_is_fetched(entry, record):
    assert decide(entry, record, ORIGIN, UNCHECKED) is Need.FETCH


@pytest.mark.parametrize("entry", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(
    ("trust", "least_trust", "fetched"),
    [
        pytest.param(TRUSTED, TRUSTED, False, id="compared, and checksums are on"),
        pytest.param(TRUSTED, UNCHECKED, False, id="compared, and checksums are off"),
        pytest.param(UNCHECKED, TRUSTED, True, id="not compared, and checksums are on"),
        pytest.param(UNCHECKED, UNCHECKED, False, id="not compared, and checksums are off"),
        pytest.param(UNTRUSTED, TRUSTED, True, id="found wrong, and checksums are on"),
        pytest.param(UNTRUSTED, UNCHECKED, True, id="found wrong, and checksums are off"),
    ],
)
def test_a_file_that_is_trusted_too_little_is_fetched(entry, trust, least_trust, fetched):
    need = decide(entry, RECORD._replace(trust=trust), ORIGIN, least_trust)
    assert (need is Need.FETCH) == fetched
