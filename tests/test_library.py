import asyncio
import inspect
import multiprocessing
import pickle
import sqlite3
import subprocess
import sys
from contextlib import closing

import fsspec
import pandas
import pytest

import stager
from stager.simulator import GeneratedBlobs
from tests.harness import ROOT, tree

PHOTOS = GeneratedBlobs(96, size=4096, prefix="cam/")
NAMES = list(PHOTOS.names())
FIRST = {name: PHOTOS.content(name) for name in NAMES[:3]}


@pytest.fixture
def photos(simulate):
    return simulate(PHOTOS)


def commands():
    from typer.main import get_command

    from stager.cli.app import build_app

    for name, command in get_command(build_app([])).commands.items():
        if name == "datasets":
            for verb in command.commands:
                yield f"{verb}_dataset" + ("" if verb in ("alias", "delete", "show") else "s")
        elif name == "checkpoint":
            yield from (f"{verb}_checkpoint" + "s" * (verb == "list") for verb in command.commands)
        elif name == "cache":
            yield from (f"{verb}_cache" for verb in command.commands)
        elif not command.hidden:
            yield name


def test_every_command_has_both_functions():
    assert sorted(commands()) == sorted(stager.aio.__all__)
    for name in commands():
        blocking, awaitable = getattr(stager, name), getattr(stager.aio, name)
        assert name in stager.__all__
        assert inspect.iscoroutinefunction(awaitable) != (name in ("mount", "ls"))
        assert not inspect.iscoroutinefunction(blocking)
        assert inspect.signature(blocking) == inspect.signature(awaitable)
        assert blocking.__doc__


def test_errors_have_one_base_class(photos, tmp_path):
    kinds = [getattr(stager, name) for name in stager.__all__ if name.endswith("Error")]
    assert len(kinds) == 5 and all(issubclass(kind, stager.StagerError) for kind in kinds)
    with pytest.raises(stager.UsageError, match="Did you mean 'files'"):
        stager.download(photos.url(), tmp_path / "a", file=NAMES)
    with pytest.raises(stager.CredentialError) as caught:
        stager.download(photos.url(lifetime=-60), tmp_path / "b", files=NAMES[:1])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    photos.fail(stall=True)
    with pytest.raises(stager.UnavailableError):
        stager.download(photos.url(), tmp_path / "c", timeout=0.2)


def test_results_can_come_back_from_another_process(photos, tmp_path):
    run, dest, registry = photos.url("run", permissions="rwld"), tmp_path / "d", tmp_path / "r"
    results = [
        stager.restore_checkpoint(run, tmp_path / "none", if_any=True),
        stager.download(photos.url(), dest, files=NAMES),
        stager.download(dest, tmp_path / "copy"),
        stager.download(photos.url(), dest, dry_run=True),
        stager.wait(dest),
        stager.verify(dest),
        stager.manifest(dest, tmp_path / "m.stager"),
        stager.publish(dest, "photos", registry=registry),
        stager.save_checkpoint(dest, run),
        stager.restore_checkpoint(run, tmp_path / "restored"),
        stager.upload(dest, photos.url("up", permissions="rwl")),
    ]
    assert pickle.loads(pickle.dumps(results)) == results


def test_both_forms_work_inside_a_running_loop(photos, tmp_path):
    async def cell():
        stager.download(photos.url(), tmp_path / "blocking", take=3)
        await stager.aio.download(photos.url(), tmp_path / "awaited", take=3)

    asyncio.run(cell())
    assert tree(tmp_path / "blocking") == tree(tmp_path / "awaited") == FIRST


def test_it_works_after_a_fork(photos, tmp_path):
    def download(name):
        stager.download(photos.url(), tmp_path / name, take=3)

    download("before")
    child = multiprocessing.get_context("fork").Process(target=download, args=["child"])
    child.start()
    child.join()
    download("after")
    assert child.exitcode == 0
    assert tree(tmp_path / "child") == tree(tmp_path / "after") == FIRST


@pytest.mark.parametrize("dtype", [object, "string", "str", "category"])
def test_a_labels_frame_is_cut_to_the_staged_rows(photos, tmp_path, dtype):
    paths = [NAMES[2].replace("/", "\\"), None, "cam/absent.jpg", f"./{NAMES[0]}", NAMES[2]]
    labels = pandas.DataFrame({"path": paths, "label": list("abcde")}, index=[9, 7, 7, 0, 3])
    labels["path"] = labels["path"].astype(dtype)

    report = stager.download(photos.url(), tmp_path, files=labels["path"])

    assert list(labels[report.staged(labels["path"])]["label"]) == list("ade")
    third, first = tmp_path / NAMES[2], tmp_path / NAMES[0]
    assert report.paths(labels["path"]) == [third, None, None, first, third]
    assert [(failure.path, failure.row) for failure in report.failures] == [("cam/absent.jpg", 3)]


def test_staged_reads_cells_as_the_download_did(sim, tmp_path):
    sim.put_all(dict.fromkeys(["img/a.jpg", "img/b.jpg", "mask/a.png"], b"x"))
    (rows := tmp_path / "rows.csv").write_text("y,path\n1, img/a.jpg\n2,img/b.jpg \n3, img/c.jpg\n")
    report = stager.download(sim.url(), tmp_path / "a", files=rows)
    assert report.staged(pandas.read_csv(rows)["path"]) == [True, True, False]
    with pytest.raises(stager.UsageError, match="not one string"):
        report.staged("absent.jpg")
    names = ["img/{1}.jpg", "mask/{1}.png"]
    report = stager.download(sim.url(), tmp_path / "b", files=["a", "b"], name=names)
    assert report.staged(["a", "b", "img/b.jpg", None]) == [True, False, True, False]


@pytest.mark.parametrize("count", [200, 3000])
def test_a_list_made_from_a_set_is_not_sharded(sim, tmp_path, count):
    names = [f"{number}.jpg" for number in range(count)]
    sim.put_all(dict.fromkeys(names, b""))
    with pytest.raises(stager.UsageError, match="order of a set"):
        stager.download(sim.url(), tmp_path, files=list(set(names)), shard="0/100")
    assert stager.download(sim.url(), tmp_path, files=names, shard="0/100").files == count // 100


def test_importing_loads_nothing_heavy():
    script = (
        "import sys, stager\n"
        "for name in stager.__all__: getattr(stager, name)\n"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "stager" in loaded
    assert not loaded & {"torch", "ray", "azure", "pandas", "pyarrow", "h5py"}


SCRIPT = """\
from pathlib import Path

import stager


async def main(names: list[str]) -> None:
    report: stager.Report = stager.download("az://photos", Path("data"), files=names, take=5)
    landed: list[Path | None] = report.paths(names)
    failed: int = (await stager.aio.download("az://photos", "data")).failed
    with stager.mount("az://photos", cache_size="1G") as folder:
        print(folder / "a.jpg", landed, failed)
    stager.download("az://photos", "data", take="5")  # wrong
    stager.download("az://photos", "data", file=names)  # wrong
    stager.download("az://photos", "data").failed.upper()  # wrong
"""


def test_a_users_script_is_type_checked(tmp_path):
    """On PYTHONPATH mypy takes stager for an installed package, which needs its py.typed."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/stager").symlink_to(ROOT / "stager")
    (tmp_path / "script.py").write_text(SCRIPT)
    # Reading stager's own dependencies would take most of a minute.
    skipped = ["azure", "ray", "torch", "numpy", "pandas", "PIL", "aiohttp", "openpyxl", "pyarrow"]
    sections = "".join(f"[mypy-{name}.*]\nfollow_imports = skip\n" for name in skipped)
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nstrict = True\n{sections}")
    argv = ["env", f"PYTHONPATH={tmp_path / 'site'}", sys.executable, "-m", "mypy", "script.py"]
    output = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True).stdout
    faulted = [int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line]
    wrong = [at for at, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# wrong")]
    assert faulted == wrong, output


def test_names_from_a_cursor_are_refused_with_the_fix(sim, tmp_path):
    with closing(sqlite3.connect(":memory:")) as database:
        names = (row[0] for row in database.execute("select 'a.jpg'"))
        with pytest.raises(stager.UsageError, match="Pass a list"):
            stager.download(sim.url(), tmp_path, files=names)


@pytest.mark.parametrize(
    "given", [{"sas_file": "sas"}, {"storage_options": {"sas_file": "sas"}}, {}]
)
def test_a_sas_file_is_found_from_another_working_folder(sim, tmp_path, monkeypatch, given):
    sim.put("a", b"bytes")
    (tmp_path / "sas").write_text(sim.sas())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STAGER_SAS_FILE", "" if given else "sas")
    filesystem = fsspec.filesystem("stager", source=sim.url(sas=False), **given)
    monkeypatch.chdir("/")
    assert filesystem.cat_file("a") == b"bytes"
