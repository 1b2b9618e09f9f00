import gzip
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

from stager.errors import UsageError
from stager.lists import limits, read_names
from stager.selection.entry import Entry
from tests.lists.reading import BASE, SAS, SOURCE, Pipe, first_batch, paths, read, refusal, rows

AWKWARD = ["50%.jpg", "a#b.jpg", "a%20b.jpg", "a b.jpg", "é+.jpg", "k=v,w.jpg", "007", "1e5", "NA"]
AWKWARD += ["#x", "*.jpg", "a;b.jpg", "why?.jpg", "../d.jpg", "b//c.jpg", "a\u2028b.jpg"]
MANY = [f"cam{i % 7}/image_{i:07}.jpg" for i in range(12_000)]


@pytest.mark.parametrize("label", ["-", "a.txt", "a.csv"])
def test_names_are_literal(label):
    assert paths("\n".join(AWKWARD), label) == AWKWARD


@pytest.mark.parametrize(
    "name", ["cam1\\x.jpg", "/cam1/x.jpg", "./cam1/x.jpg", ".\\cam1\\x.jpg", '"cam1/x.jpg"']
)
def test_ways_to_write_a_name(name):
    assert read(f"a.jpg\n  {name} \n") == [Entry("a.jpg", row=1), Entry("cam1/x.jpg", row=2)]


def test_urls_are_located_and_lose_their_secrets():
    inside, *others = read(
        f"{SOURCE}a%20b.jpg{SAS}\nhttps://me:SECRET@other/b.jpg{SAS}\nc.jpg{SAS}\n{SOURCE}{SAS}\n"
    )
    assert inside == Entry("a b.jpg", row=1)
    assert [entry.path for entry in others] == ["https://other/b.jpg", "c.jpg", SOURCE]
    assert all(entry.problem for entry in others)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "flag"),
    [
        *((encoding, None) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        *((encoding, encoding) for encoding in ("utf-16-le", "utf-16-be", "cp1252")),
        ("utf-8-sig", "cp1252"),
    ],
)
def test_encodings_and_line_ends(encoding, flag, end):
    data = end.join(["", "é€.jpg", " ", "b.jpg"]).encode(encoding)
    found = rows(data, encoding=flag)
    assert found == rows(gzip.compress(data), encoding=flag) == [(2, "é€.jpg"), (4, "b.jpg")]


def test_a_byte_that_does_not_decode_may_first_show_late():
    data = "\r\n".join(["ü.jpg", *MANY]).encode() + "\r\né.jpg".encode("cp1252")
    assert "row 12002 does not decode" in refusal(data)


@pytest.mark.parametrize(
    "names",
    [
        ["Smith, John.jpg", "Doe, Jane.jpg"],
        ["LICENSE", "a.jpg"],
        ["image", "a.jpg"],
        ["path", "other"],
        ["[2024] a.jpg", "b.jpg"],
        ["{1234}.jpg"],
        ['"a.jpg', 'b.jpg"'],
        ["take 1", "take 2"],
    ],
)
def test_plain_text_keeps_every_line(names):
    assert paths("\n".join(names), "a.txt") == paths("\n".join(names)) == names


def test_a_sure_heading_is_dropped_unless_column_1_is_asked_for():
    assert paths("path\na.jpg\n") == ["a.jpg"]
    assert paths("path\na.jpg\n", column="1") == ["path", "a.jpg"]


def test_class_numbers_are_dropped():
    assert paths("n01/a b.JPEG 0\nn02/c.JPEG 17\n", "train.txt") == ["n01/a b.JPEG", "n02/c.JPEG"]


def test_joined_gzip_files_are_read_whole():
    part = gzip.compress(("\ufeff" + "\n".join(MANY) + "\n").encode())
    assert paths(part + part + b"\0\0") == MANY + MANY


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no names"),
        (b"\xef\xbb\xbf\r\n \n", "no names"),
        (gzip.compress(b""), "no names"),
        (gzip.compress(b"a.jpg\nb.jpg\n", mtime=0)[:-3], "cut short"),
        (gzip.compress(b"a.jpg\n", mtime=0)[:-8] + bytes(8), "damaged"),
        (bytes(range(256)), "not text"),
        (b"long-name.jpg\0other-name.jpg\0", "NUL"),
        (b"\xff\xfea\0b", "--encoding"),
        ("a.jpg".encode("utf-16-le"), "--encoding utf-16-le"),
        (b"\xd0\xcf\x11\xe0", "Excel"),
        (b"<?xml version='1.0'?><Error/>", "XML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_list_is_refused(data, cause):
    message = refusal(data, f"{SOURCE}list{SAS}")
    assert cause in message
    assert f"{SOURCE}list" in message


@pytest.mark.parametrize(
    ("start", "filler"), [("", "x"), ('["', "x"), ('path,n\n"', "x\n"), ("paths:\n- file: ", "x")]
)
def test_an_endless_line_is_refused_early(monkeypatch, start, filler):
    monkeypatch.setattr(limits, "MAX_LINE", 50_000)
    pipe = Pipe(start + filler * 2_000_000)
    with pytest.raises(UsageError, match=r"longer than|not closed"):
        first_batch(pipe)
    assert pipe.taken < 1_000_000


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 1500)
    assert len(paths("a.jpg\n" * 1500)) == 1500
    assert "more than 1,500" in refusal("a.jpg\n" * 1501)
    assert "more than 1,500" in refusal("[" + '"a.jpg",' * 1500 + '"a.jpg"]')
    with pytest.raises(UsageError, match="more than 1,500"):
        list(read_names(iter(lambda: "a.jpg", None), BASE))


@pytest.mark.parametrize(
    ("start", "row"),
    [
        ("", "a/b.jpg\n"),
        ("path,n\n", '"a/b.jpg",1\n'),
        ("[", '"a/b.jpg",'),
        ("", '{"path":"a/b.jpg"}\n'),
    ],
)
def test_the_first_batch_needs_only_the_top(start, row):
    pipe = Pipe(start + row * 200_000)
    batch = first_batch(pipe)
    assert [entry.path for entry in batch] == ["a/b.jpg"] * 1000
    assert pipe.taken < 300_000


def test_plain_text_loads_no_other_reader():
    program = (
        "import io, sys; from stager.lists import *;"
        "list(read_lists([Part('-', lambda: io.BytesIO(b'a.jpg'))], ListBase(), Query()));"
        "print({'ijson', 'yaml', 'pyarrow', 'openpyxl'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"set()"


def named(names):
    return [(entry.row, entry.path) for batch in read_names(names, BASE) for entry in batch]


def test_names_from_a_program():
    names = ["./a.jpg\n", None, float("nan"), pandas.NA, " ", Path("b/c.jpg"), SOURCE + "d.jpg"]
    assert named(iter(names)) == [(1, "a.jpg"), (6, "b/c.jpg"), (7, "d.jpg")]
    assert named(pandas.Series(["007", None, "b"])) == [(1, "007"), (3, "b")]
    assert named(set(MANY)) == list(enumerate(sorted(MANY), 1))


def test_a_name_that_is_not_unicode_is_reported():
    [[entry]] = read_names(["a\udcff.jpg"], BASE)
    assert (entry.path, "Unicode" in entry.problem) == ("(row 1)", True)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a", 7], "Item 2 .* int"),
        ([], "no names"),
        (7, "iterable"),
        (pandas.DataFrame({"path": ["a"]}), "whole table"),
    ],
)
def test_what_is_not_names_is_refused(names, cause):
    with pytest.raises(UsageError, match=cause):
        named(names)
