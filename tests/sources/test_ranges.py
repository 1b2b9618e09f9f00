"""What `--include` spells out and SOURCE lacks is reported."""

import pytest

import stager as library
from tests.harness import tree

SHARDS = {f"a/shard-{number:02}.tar": b"%d" % number for number in (0, 1, 3)}
RANGE = "shard-{00..03}.tar"


@pytest.fixture(params=["listed", "pinned"])
def source(request, sim, tmp_path, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)
    sim.put_all(SHARDS)
    if request.param == "listed":
        return sim.url()
    library.manifest(sim.url(), tmp_path / "m.stager")
    return tmp_path / "m.stager"


@pytest.mark.parametrize("glob", [RANGE, f"a/{RANGE}", f"/a/{RANGE}"])
def test_a_missing_member_fails(stager, source, tmp_path, glob):
    told = stager("download", source, tmp_path / "out", "--include", glob, code=1).stderr
    assert "shard-02.tar" in told
    assert '"not_found"' in (tmp_path / "out/.stager-failures.jsonl").read_text()
    assert tree(tmp_path / "out") == SHARDS


@pytest.mark.parametrize("excuse", [{"allow_missing": 1}, {"exclude": "*-02.tar"}, {"take": 2}])
def test_a_missing_member_can_be_excused(source, tmp_path, excuse):
    assert not library.download(source, tmp_path / "out", include=RANGE, **excuse).failed


def test_one_of_the_nodes_reports_it(source, tmp_path):
    shares = [
        library.download(source, tmp_path / str(node), include=RANGE, shard=f"{node}/3")
        for node in range(3)
    ]
    assert sum(share.failed for share in shares) == 1
    assert sum(share.downloaded for share in shares) == 3


def test_a_range_only_filters_a_list_or_a_share(source, tmp_path):
    assert not library.download(source, tmp_path / "a", include=RANGE, files=list(SHARDS)).failed
    shares = [library.download(source, tmp_path / str(n), shard=f"{n}/2") for n in range(2)]
    share = max(shares, key=lambda report: report.files)
    assert library.download(share.dest, tmp_path / "b", include=RANGE).files == share.files


def test_a_mistyped_folder_is_named_once(stager, source, tmp_path):
    flags = "--include", "{a,vall}/", "--include", "*.png"
    told = stager("download", source, tmp_path / "out", *flags).stderr
    assert told.count("nothing for --include 'vall/'.") == 1


def test_a_sample_or_several_braces_do_not_ask_for_each_member(source, tmp_path):
    assert (
        library.download(source, tmp_path / "a", include="shard-{00..99}.tar", sample=3).files == 3
    )
    assert not library.download(source, tmp_path / "b", include="shard-{00..01}.{tar,zip}").failed
