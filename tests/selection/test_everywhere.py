import pytest

import stager as library
from stager.selection.selection import Selection
from tests.harness import tree

COMMON = {"config.json": b"{}", "meta/index.bin": b"i" * 5000}
PHOTOS = {f"photos/{n:02}.jpg": bytes([n]) * (100 + n) for n in range(12)}
GLOBS = ["config.json", "meta/*"]


@pytest.mark.parametrize("group_by_stem", [False, True])
@pytest.mark.parametrize("kind", ["listing", "list", "manifest", "packs"])
def test_every_node_gets_them_beside_an_even_share(write, tmp_path, kind, group_by_stem):
    source = write(COMMON | PHOTOS)
    options = {"everywhere": GLOBS, "group_by_stem": group_by_stem, "progress": False}
    if kind == "list":
        options["files"] = [*PHOTOS, *COMMON]
    elif kind == "manifest":
        source = library.manifest(source, tmp_path / "all.stager", progress=False).path
    elif kind == "packs":
        options["registry"] = tmp_path / "registry"
        library.publish(source, "all", pack=True, registry=options["registry"], progress=False)
        source = "all:1"
    for node in range(3):
        library.download(source, tmp_path / f"node{node}", shard=f"{node}/3", **options)
    nodes = [tree(tmp_path / f"node{node}") for node in range(3)]
    assert all(COMMON.items() <= files.items() for files in nodes)
    assert sum(map(len, nodes)) == 18
    assert kind == "listing" or set(map(len, nodes)) == {6}
    assert nodes[0] | nodes[1] | nodes[2] == COMMON | PHOTOS
    told = library.inspect(source, nodes=3, **options).nodes
    assert told == [(len(files), sum(map(len, files.values()))) for files in nodes]


def test_a_glob_that_matches_nothing_selected_is_named(write, tmp_path, stager):
    flags = ["--shard", "0/2", "--include", "*.jpg", "--everywhere", "config.json"]
    result = stager("download", write(COMMON | PHOTOS), tmp_path / "data", *flags)
    assert "--everywhere 'config.json' matches no selected file" in result.stderr


def test_it_is_part_of_a_fingerprint_only_if_given():
    assert repr(Selection(take=3)) == (
        "Selection(include=(), exclude=(), take=3, sample=None, seed=0, shard=None, "
        "group_by_stem=False)"
    )
    assert repr(Selection(everywhere=("a",))) != repr(Selection(everywhere=("b",)))
