import fnmatch
import functools
import itertools

import pytest

import stager as library
from stager.errors import UsageError
from stager.selection.globs import literal_prefix, matcher


@pytest.mark.parametrize(
    ("glob", "matched", "missed"),
    [
        ("*.jpg", ["a.jpg", "x/y/a.jpg", ".jpg", "a\nb.jpg"], ["a.JPG", "a.jpg/b", "a.jpg\n"]),
        ("/*.jpg", ["a.jpg"], ["x/a.jpg"]),
        ("./*.jpg", ["a.jpg"], ["x/a.jpg"]),
        ("train", ["train", "train/a", "x/train/y/a", "x/train"], ["train2/a", "pretrain/a"]),
        ("train/", ["train/a", "train/x/a"], ["train", "x/train/a", "train2/a"]),
        ("/train", ["train", "train/a"], ["x/train/a"]),
        ("a/b", ["a/b", "a/b/c"], ["a/bc", "x/a/b"]),
        ("train/*", ["train/a"], ["train/x/a"]),
        ("train/**", ["train/a", "train/x/a"], ["train"]),
        ("train/**/*.jpg", ["train/a.jpg", "train/x/y/a.jpg"], ["train.jpg", "test/a.jpg"]),
        ("train/**.jpg", ["train/a.jpg", "train/x/a.jpg"], ["train/a.png"]),
        ("cam*/", ["cam1/a", "cam/x/a"], ["cam1", "x/cam1/a"]),
        ("**/cache/", ["cache/a", "x/cache/a"], ["x/cache", "nocache/a"]),
        ("x/a?c", ["x/abc"], ["x/a/c", "x/ac"]),
        ("x/a[!b]c", ["x/axc"], ["x/abc", "x/a/c"]),
        ("x/a[^b]c", ["x/axc"], ["x/abc"]),
        ("x/a[+-9]c", ["x/a0c"], ["x/a/c"]),
        ("[*][]][a-]", ["*]a", "*]-"], ["x]a"]),
        ("[[&&~]", ["[", "&"], ["a"]),
        ("a[1", ["a[1"], ["a1"]),
        ("[]", ["[]"], ["]"]),
        ("a+(b)[{]c,d}\\e$", ["a+(b){c,d}\\e$"], ["aabc", "a+(b)c\\e$"]),
        ("*.{pem,key}", ["a.pem", "x/a.key"], ["a.{pem,key}", "a.pemkey"]),
        ("{a,b/{c,d*}}/", ["a/1", "b/c/1", "b/dd/1"], ["b/1", "x/a/1"]),
        ("a{,.bak}", ["a", "a.bak"], ["a."]),
        ("{[,}],x}", [",", "}", "x"], ["[", "]"]),
        ("s-{08..10}", ["s-08", "s-10"], ["s-8", "s-11"]),
        ("s-{0..10}", ["s-0", "s-10"], ["s-00"]),
        ("*.{pem}", ["a.pem", "a.{pem}"], ["a."]),
        ("a{},}", ["a{},}"], ["a,}"]),
    ],
)
def test_meaning(glob, matched, missed):
    match = matcher([glob])
    assert [name for name in matched + missed if match(name)] == matched


def test_any_of_several_and_none_of_none():
    assert [name for name in ("a", "b", "c") if matcher(["a", "c"])(name)] == ["a", "c"]
    assert not matcher([])("a")


@pytest.mark.parametrize(
    ("glob", "prefix"),
    [
        ("*.jpg", ""),
        ("train", ""),
        ("train/", "train/"),
        ("/img_*", "img_"),
        ("./a/b.jpg", "a/b.jpg"),
        ("a/cam[12]/*", "a/cam"),
        ("a/b[/c?", "a/b[/c"),
    ],
)
def test_literal_prefix(glob, prefix):
    assert literal_prefix(glob) == prefix


@pytest.mark.parametrize(
    "glob", ["", "[z-a]", "a" * 5000, "*.{pem,key", "{,}", "{a,b}" * 20, "{0..999999999999}"]
)
def test_bad_globs_are_refused(glob):
    with pytest.raises(UsageError):
        matcher([glob])


@functools.cache
def exhaustive_match(glob, name, at_start=True):
    """Try every way of matching, for globs that start at the top and end in a wildcard."""
    if not glob:
        return not name
    cuts = range(len(name) + 1)
    if glob.startswith("**"):
        rest = glob.lstrip("*")
        if at_start and rest.startswith("/"):
            starts = [n for n in cuts if n == 0 or name[n - 1] == "/"]
            return any(exhaustive_match(rest[1:], name[n:]) for n in starts)
        return any(exhaustive_match(rest, name[n:], False) for n in cuts)
    if glob[0] == "*":
        return any(exhaustive_match(glob[1:], name[n:], False) for n in cuts if "/" not in name[:n])
    fits = name[:1] == glob[0] or (glob[0] == "?" and name[:1] not in ("", "/"))
    return fits and exhaustive_match(glob[1:], name[1:], glob[0] == "/")


def words(parts, longest):
    return {"".join(w) for n in range(1, longest + 1) for w in itertools.product(parts, repeat=n)}


def test_committing_early_loses_no_match():
    names = sorted(words("ab/", 5))
    for glob in sorted(words(["a", "/", "*", "?", "**", "*b", "**/"], 4)):
        if not {"*", "?"} & set(glob.rpartition("/")[2]):
            continue
        found = list(filter(matcher(["/" + glob]), names))
        assert found == [name for name in names if exhaustive_match(glob, name)], glob
        prefix = literal_prefix("/" + glob)
        assert all(name.startswith(prefix) for name in found)
    exhaustive_match.cache_clear()


def test_one_segment_agrees_with_fnmatch():
    names = sorted(words("ab-", 3))
    for glob in sorted(words(["a", "*", "?", "[ab]", "[!a]", "[a-]"], 3)):
        expected = [name for name in names if fnmatch.fnmatchcase(name, glob)]
        assert list(filter(matcher([glob]), names)) == expected, glob


@pytest.mark.parametrize("unit", ["*a", "**a", "**/a/", "*a**"])
def test_many_stars_do_not_hang(unit):
    match = matcher([unit * 40 + "b"])
    assert not match("a" * 1000)
    assert not match("a/" * 500)


def test_braces_work_in_a_source_a_filter_and_a_list_of_lists(sim, write):
    sim.put_all({"a/1.jpg": b"", "b/c/2.png": b"", "b/3.key": b"", "{id}/4.jpg": b""})

    def listed(source="", **options):
        return sorted(item.path for item in library.ls(sim.url(source), **options))

    assert listed("{a,b/c}/*") == listed(include="{a,b/c}/") == ["a/1.jpg", "b/c/2.png"]
    assert listed(exclude="*.{jpg,png}") == ["b/3.key"]
    assert listed("{id}/*.jpg") == ["4.jpg"]
    lists = write({"x.txt": b"a/1.jpg", "y.txt": b"b/3.key", "z.txt": b"b/c/2.png"})
    assert listed(files=f"{lists}/{{x,y}}.txt") == ["a/1.jpg", "b/3.key"]
