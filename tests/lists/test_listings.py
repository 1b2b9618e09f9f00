import json

import pytest

from stager.lists import ListBase, Pattern
from tests.lists.reading import counts, paths, read, refusal

MD5 = "0123456789abcdef" * 2
NAMES = ["d/a b.jpg", "LICENSE"]


def azcopy(kind, content):
    return json.dumps({"MessageType": kind, "MessageContent": content}) + "\n"


@pytest.mark.parametrize(
    ("text", "filtered"),
    [
        (f"{MD5}  ./d/a b.jpg\n{MD5} *LICENSE\n", 0),
        (f"# made in May\n{MD5 * 2}  d/a b.jpg\n{MD5 * 2}  LICENSE\n", 1),
        (f"md5sum: d: Is a directory\n{MD5}  d/a b.jpg\n{MD5}  LICENSE\n", 1),
        (f"MD5 (d/a b.jpg) = {MD5}\nSHA2-256(LICENSE)= {MD5 * 2}\n", 0),
        (
            "INFO: Using a SAS\nd/; Content Length: 0.00 B\n"
            "INFO: d/a b.jpg; Content-MD5: AA==;  Content Length: 1.00 KiB\n"
            "LICENSE; Content Length: 9.00 B\n\nFile count: 3\nTotal file size: 1.01 KiB\n",
            4,
        ),
        (
            azcopy("Info", "Using a SAS")
            + "".join(azcopy("ListObject", json.dumps({"Path": name})) for name in NAMES)
            + azcopy("EndOfJob", ""),
            2,
        ),
        ("     1024 d/a b.jpg\n12345678901 LICENSE\n", 0),
        ("        9 2024-05-01 10:00:00.000000000 d/a b.jpg\n 9 2024-05-01 10:00:00.0 LICENSE", 0),
        ("2024-05-01 10:00:00       1024 d/a b.jpg\n2024-05-01 10:00:00          9 LICENSE\n", 0),
        ("d/\nd/a b.jpg\nLICENSE\n", 1),
        (
            json.dumps(
                [
                    {"Path": path, "Name": path.split("/")[-1], "IsDir": path == "d"}
                    for path in ["d", *NAMES]
                ]
            ),
            1,
        ),
        ('"Name","BlobType","Length"\n"d/a b.jpg","BlockBlob","9"\n"LICENSE","BlockBlob","9"', 0),
    ],
    ids=range(12),
)
def test_what_tools_print(text, filtered):
    assert paths(text) == NAMES
    assert counts(text).get("filtered", 0) == filtered


def test_a_line_unlike_the_rest_of_a_listing_is_a_failure():
    *_, last = read(f"{MD5}  a.jpg\n" * 300 + "md5sum: b.jpg: Permission denied\n")
    assert (last.path, bool(last.problem)) == ("(row 301)", True)


def test_a_list_of_folders_alone_is_refused():
    assert "--include" in refusal("cam1/\ncam2/\n")


def test_folders_are_matched_with_their_files_however_many_lie_between():
    files, folders = (f"{n}/a.jpg\n" for n in range(25_000)), (f"{n}/\n" for n in range(25_001))
    *entries, lone = read("".join([*files, *folders]))
    assert (len(entries), lone) == (25_000, Pattern("25000/**", 50_001, must_be_empty=True))


@pytest.mark.parametrize(
    ("text", "flags", "names"),
    [
        ("u1 w/a.wav\nu2 w/b c.wav\n", {"column": "2"}, ["w/a.wav", "w/b c.wav"]),
        ("u1 a.wav 3\nu2 b.wav 4\n", {"column": "2", "where": "3=4"}, ["b.wav"]),
        ("a.jpg 0 1 0\nb c.jpg 1 1 0\n", {}, ["a.jpg", "b c.jpg"]),
        ("a.jpg 0 1 0\nb c.jpg 1 1 0\n", {"column": "1"}, ["a.jpg", "b c.jpg"]),
        ("a.jpg 1,2,3,4,0 5,6,7,8,1\nb.jpg 1,2,3,4,0\n", {}, ["a.jpg", "b.jpg"]),
        ("a.jpg m/a.png\n", {"column": ["1", "2"]}, ["a.jpg", "m/a.png"]),
        ("2008_1 -1\n2008_2  1\n", {"name": "{1}.jpg", "where": "2=1"}, ["2008_2.jpg"]),
        ("2\nimage_id x\n1.jpg 5\n2.jpg 6\n", {"column": "image_id"}, ["1.jpg", "2.jpg"]),
        ("84-1 GO ON\n84-2 STOP NOW\n", {"name": "{1}.flac"}, ["84-1.flac", "84-2.flac"]),
        ("v/a 120 3\nv/b 88 4\n", {"column": "1"}, ["v/a", "v/b"]),
        ("2\nBald Hat\n1.jpg -1 1\n2.jpg 1 -1\n", {"column": "1", "where": "Hat=1"}, ["1.jpg"]),
        ("a.jpg (1).xmp\n", {}, ["a.jpg (1).xmp"]),
        ('"a.jpg copy.jpg"\n', {}, ["a.jpg copy.jpg"]),
        ("a.jpg 1,2\nb.jpg 3,4\nc.jpg\nd.jpg 5,6\ne.jpg 7,8\n", {}, [f"{x}.jpg" for x in "abcde"]),
        ("01 intro.mp3\n02 outro.mp3\n", {}, ["01 intro.mp3", "02 outro.mp3"]),
        ("my cat\nmy dog\n", {"name": "{1}.jpg"}, ["my cat.jpg", "my dog.jpg"]),
    ],
)
def test_lists_separated_by_spaces(text, flags, names):
    assert paths(text, "a.txt", **flags) == names


def test_two_files_on_a_line_are_asked_about():
    assert "--column" in refusal("a.jpg m/a.png\nb.jpg m/b.png\n")


@pytest.mark.parametrize("header", ["Name,BlobType,Length", "Name,Content-Length,Etag"])
def test_a_guess_at_an_inventory_gives_way_to_the_user(monkeypatch, header):
    monkeypatch.setattr("tests.lists.reading.BASE", ListBase("images"))
    text = f"{header}\nimages/a.jpg,9,9\nlabels/a.txt,9,9\n"
    assert paths(text, column="Name") == ["images/a.jpg", "labels/a.txt"]
    if "Content-Length" in header:
        assert "--name '{Name}'" in refusal(text)
    else:
        assert paths(text) == ["images/a.jpg", "labels/a.txt"]


def test_with_a_column_given_a_guess_at_an_inventory_leaves_no_row_out():
    header, ours, other = "Name,Content-Length\n", "photos/v1/a.jpg,9\n", "labels/a.txt,9\n"
    assert paths(header + ours + other, column="Name") == ["photos/v1/a.jpg", "labels/a.txt"]


def test_a_name_without_a_container_shows_that_a_table_is_no_inventory():
    assert paths("Name,Content-Length\nphotos/v1/a.jpg,9\nb.jpg,9\n") == [
        "photos/v1/a.jpg",
        "b.jpg",
    ]


def test_a_row_of_azcopy_that_is_cut_short_is_no_message():
    text = "INFO: a.jpg;  Content Length: 1.00 B\n" * 300 + "INFO: b.jpg;  Cont"
    assert counts(text)["failed"] == 1
