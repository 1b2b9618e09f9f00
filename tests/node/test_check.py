"""`hook --check`."""

import pytest

import stager as library


def config(tmp_path, *tables):
    text = "".join(
        f'[[dataset]]\nsource = "{source}"\ndest = "dest{number}"\n{more}\n'
        for number, (source, more) in enumerate(tables)
    )
    (tmp_path / "hook.toml").write_text(f'status_file = "status.json"\n{text}')
    return tmp_path / "hook.toml"


@pytest.mark.root
def test_a_sound_config_passes_and_nothing_is_written(stager, sim, tmp_path):
    sim.put_all({"a": b"123", "b": b"456"})
    path = config(tmp_path, (sim.url(), 'shard = "auto"'), (sim.url(), 'mode = "mount"'))
    result = stager("hook", path, "--check", "--json").json
    assert [dataset["state"] for dataset in result["datasets"]] == ["checked", "checked"]
    assert (result["exit_code"], result["ready"], sim.stats.get) == (0, False, 2)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("permissions", "more", "code", "words"),
    [
        ("l", "", 3, "read permission"),
        ("r", "", 3, "list permission"),
        ("rl", 'files = "absent.csv"', 2, "absent.csv"),
        ("rl", 'mode = "mount"\norder = "absent.txt"', 2, "absent.txt"),
        ("rl", 'files = "names.txt"', 2, "None of the first names"),
        ("rl", 'include = "*.none"', 2, "is selected"),
        ("rl", 'require_mount = "."', 4, "No volume"),
    ],
)
def test_each_dataset_is_judged(sim, tmp_path, permissions, more, code, words):
    sim.put("a", b"1")
    (tmp_path / "names.txt").write_text("absent.jpg\n")
    path = config(tmp_path, (sim.url(permissions=permissions), more), (sim.url(), ""))
    with pytest.raises(library.StagerError, match=words) as caught:
        library.hook(path, check=True)
    assert [dataset.exit_code for dataset in caught.value.report.datasets] == [code, 0]


@pytest.mark.root
def test_a_dataset_whose_mode_was_edited_is_judged(sim, tmp_path):
    sim.put("a", b"1")
    library.download(sim.url(), tmp_path / "dest0")
    path = config(tmp_path, (sim.url(), 'mode = "mount"'), (sim.url(), ""))
    with library.mount(sim.url(), tmp_path / "dest1"), pytest.raises(library.StagerError) as caught:
        library.hook(path, check=True)
    first, second = (dataset.error for dataset in caught.value.report.datasets)
    assert "is not empty" in first and "stager unmount" in second
