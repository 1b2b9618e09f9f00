import itertools

import pytest

from stager.selection.entry import Entry, mark_problems, path_problem

GOOD = [
    *["50%.jpg", "a#b.jpg", "a%20b.jpg", "a b.jpg", "é+.jpg", "k=v,w.jpg", "a\\b", "a\nb"],
    *[".hidden", "a/.stager-ready", "...", "a../..b", "x" * 255, "é" * 127, "a/" * 511 + "bc"],
]
BAD = {
    "": "empty",
    "/a.jpg": "starts with /",
    "a/": "ends with /",
    "b//c.jpg": "//",
    "../d.jpg": "..",
    "a/..": "..",
    "a\\..\\..\\b": "..",
    "a/./b": ". or",
    ".": ". or",
    "a\0b": "NUL",
    "a\udc80": "Unicode",
    "d/" + "x" * 256: "255 bytes",
    "é" * 128: "255 bytes",
    "a/" * 512 + "b": "1,024",
    ".stager-ready": "own state",
    ".stagerx/a": "own state",
}


@pytest.mark.parametrize("name", GOOD, ids=range(len(GOOD)))
def test_awkward_names_pass(name):
    assert mark_problems([Entry(name)]) == [Entry(name)]
    assert path_problem(name) is None


@pytest.mark.parametrize(("name", "cause"), BAD.items(), ids=range(len(BAD)))
@pytest.mark.parametrize("position", range(3))
def test_only_the_bad_name_is_marked(name, cause, position):
    batch = [Entry("a"), Entry("b")]
    batch.insert(position, Entry(name, row=7))
    marked = mark_problems(batch)
    bad = marked.pop(position)
    assert cause in bad.problem
    assert (bad.path, bad.row) == (name, 7)
    assert marked == [Entry("a"), Entry("b")]


def test_the_batch_check_misses_nothing():
    parts = ["a", ".", "/", "\\", "\0", ".stager", "\udc80", "é" * 64]
    for word in itertools.product(parts, repeat=4):
        name = "".join(word)
        assert mark_problems([Entry("x"), Entry(name)])[1].problem == path_problem(name)


@pytest.mark.parametrize("blob", ["../x", "/x", "a/../../x", "..\\x", "", "a\0", "\udc80"])
def test_a_blob_cannot_leave_the_source(blob):
    assert "in storage" in mark_problems([Entry("a", blob=blob)])[0].problem


@pytest.mark.parametrize("blob", ["x" * 300, ".stager/x"])
def test_a_blob_need_not_fit_a_disk(blob):
    assert mark_problems([Entry("a", blob=blob)])[0].problem is None


def test_an_earlier_problem_is_kept():
    entry = Entry("https://other/x", problem="it is in another container")
    assert mark_problems([entry]) == [entry]
