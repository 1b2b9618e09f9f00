import pytest

from stager.errors import UsageError
from stager.node.config import read_config

DATASET = '[[dataset]]\nsource = "az://photos/v1"\ndest = "/mnt/nvme/a"\n'


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            DATASET + 'exlude = "*.txt"',
            "dataset 1: there is no key 'exlude'. Did you mean 'exclude'",
        ),
        ("timout = 5\n" + DATASET, "Did you mean 'timeout'"),
        (DATASET.replace("dataset", "datasets"), "Did you mean 'dataset'"),
        (DATASET.replace("[[dataset]]", "[dataset]"), "double brackets"),
        (DATASET + "timeout = 5", "above the first"),
        ("take = 5\n" + DATASET, "belongs in a"),
        (DATASET + 'take = "5"', "take takes a whole number"),
        (DATASET + "take = true", "take takes a whole number"),
        (DATASET + 'prune = "false"', "prune takes true or false"),
        (DATASET + 'mode = "copy"', "mode takes"),
        (DATASET + "mode = []", "mode takes"),
        (DATASET + 'shard = "4/4"', "K counts from 0"),
        (DATASET + "fill = true", 'fill needs mode = "mount"'),
        (DATASET + 'column = "x"', "Give the list"),
        (DATASET + 'files = "-"', "no input"),
        (DATASET + 'require_mount = "/mnt/other"', "not inside require_mount"),
        (DATASET + 'mode = "mount"\nrequire_mount = true', "cache_dir"),
        (DATASET + "group-by-stem = true\ngroup_by_stem = false", "twice"),
        (DATASET + DATASET.replace("/a", "/a/b"), "overlaps"),
        (DATASET * 2, "overlaps"),
        (DATASET * 101, "1 to 100"),
        ('[[dataset]]\nsource = "az://photos"', "dest is missing"),
        (DATASET.replace("/mnt/nvme/a", "az://b"), "dest takes a local path"),
        ("timeout = nan\n" + DATASET, "timeout takes"),
        ('max_bandwidth = "fast"\n' + DATASET, "max_bandwidth takes"),
        ("umask = 22\n" + DATASET, "umask takes"),
        ("version = 2\nnew_key = 1\n" + DATASET, "format version 2"),
        ("", "1 to 100"),
        (DATASET + "take = ", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * (1 << 20) + "\n", "over 1 MiB"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_is_named(tmp_path, text, said):
    (tmp_path / "node.toml").write_text(text)
    with pytest.raises(UsageError, match=said):
        read_config(tmp_path / "node.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_file_may_come_from_any_editor(tmp_path, encoding, newline):
    text = "version = 1\nmax-requests = 5\n[[dataset]]\n"
    text += 'source = "photos:3"\ndest = "é"\nfiles = "l.csv"'
    (tmp_path / "node.toml").write_text(text, encoding, newline=newline)
    config = read_config(tmp_path / "node.toml")
    assert config.settings == {"version": 1, "max_requests": 5}
    assert config.datasets == [
        {
            "source": "photos:3",
            "dest": f"{tmp_path}/é",
            "files": f"{tmp_path}/l.csv",
            "mode": "download",
        }
    ]


def test_a_mistake_in_the_last_dataset_starts_nothing(stager, photos, dest, write_config):
    good = {"source": photos.url(), "dest": dest}
    config = write_config(good, good | {"dest": f"{dest}2", "sharf": "auto"})
    assert "dataset 2: there is no key 'sharf'" in stager("hook", config, code=2).stderr
    assert not photos.stats.requests
    assert not dest.parent.exists()
