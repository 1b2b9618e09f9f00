import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.harness import ROOT, tree

_RUN_AND_LIST_MODULES = """
import os, sys
from stager.cli.main import main
def list_modules(code, leave=os._exit):
    for name, module in list(sys.modules.items()):
        print(name, getattr(module, "__file__", None), flush=True)
    leave(code)
os._exit = list_modules
main()
"""


def loaded_modules(*arguments, env, flags=(), cwd=None):
    """Runs the command, and gives each module that it loaded with its file."""
    argv = [sys.executable, *flags, "-c", _RUN_AND_LIST_MODULES, *map(str, arguments)]
    done = subprocess.run(argv, env=os.environ | env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(line.split(" ", 1) for line in done.stdout.splitlines())


def is_rust(file):
    # Rust's standard library leaves the paths of its sources in every binary.
    return file.endswith(".so") and bool(
        re.search(rb"/rustc/[0-9a-f]{40}", Path(file).read_bytes())
    )


def test_rust_is_recognised():
    from cryptography.hazmat.bindings import _rust

    assert is_rust(_rust.__file__)


@pytest.mark.parametrize("credential", ["sas", "key"])
def test_a_download_loads_no_rust_and_no_azure_sdk(sim, tmp_path, credential):
    sim.put("a", b"a")
    env = {"AZURE_STORAGE_KEY": sim.key} if credential == "key" else {}
    modules = loaded_modules("download", sim.url(sas=not env), tmp_path, env=env)
    assert tree(tmp_path) == {"a": b"a"}
    assert "httptools" in modules
    assert [name for name in modules if name.startswith(("azure.", "msal"))] == []
    assert list(filter(is_rust, modules.values())) == []


def test_a_plain_download_loads_only_what_it_needs(sim, tmp_path):
    sim.put("a.jpg", b"a")
    (names := tmp_path / "list.txt").write_text("a.jpg\n")
    modules = loaded_modules("download", sim.url(), tmp_path / "data", "--files", names, env={})
    unneeded = (
        r"aiohttp|certifi|fsspec|multiprocessing|rich|sqlite3|tomllib|tqdm|yaml"
        r"|stager\.(adapters|diagnostics|peers|publishing|reading|simulator|cli\.(nodes|registry))"
    )
    assert "stager.staging.run" in modules
    assert [name for name in modules if re.match(unneeded, name)] == []


def test_a_wheel_runs_outside_the_checkout(sim, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("stager/")}
        archive.extractall(tmp_path / "site")
    sources = (path for path in (ROOT / "stager").rglob("*") if "__pycache__" not in path.parts)
    assert packed == {path.relative_to(ROOT).as_posix() for path in sources if path.is_file()}

    sim.put("a", b"a")
    # Without `site`, the dependencies are found and the editable install is not.
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"}
    modules = loaded_modules("download", sim.url(), "data", env=env, flags=["-S"], cwd=tmp_path)
    assert modules["stager"] == str(tmp_path / "site/stager/__init__.py")
    assert tree(tmp_path / "data") == {"a": b"a"}
