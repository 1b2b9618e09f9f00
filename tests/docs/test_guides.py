"""Runs each guide's shell and Python blocks in order, in one folder, against the simulator."""

import re
from contextlib import ExitStack

import pytest

from tests.harness import ROOT, free_port
from tests.harness.command import EXECUTABLE, Background

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
PHOTOS = [f"cam{number % 2}/{number}.jpg" for number in range(40)]


def blocks(guide):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", guide.read_text())


def case(guide):
    mounts = any("stager mount" in code for _, code in blocks(guide))
    return pytest.param(guide, id=guide.stem, marks=[pytest.mark.root] if mounts else [])


@pytest.fixture
def reader(simulate, tmp_path, monkeypatch):
    """What the guides take their reader to have: an account, some local files, and a job."""
    sim = simulate(container="photos")
    sim.put_all({f"v1/{name}": name.encode() * 100 for name in PHOTOS})
    sim.put("llama/model.safetensors", bytes(100_000), container="models")
    sim.put("README", b"", container="runs")
    rows = [f"{name},{'fox' if number % 3 else 'deer'}\n" for number, name in enumerate(PHOTOS)]
    (tmp_path / "labels.csv").write_text("".join(["path,species\n", *rows]))
    (tmp_path / "train.py").write_text("print('trained')")
    (tmp_path / "outputs").mkdir()
    (tmp_path / "outputs/last.pt").write_bytes(b"weights")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(EXECUTABLE.parent), prepend=":")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)
    job = {"NNODES": 1, "NODE_RANK": 0, "GPUS": 2, "MASTER_ADDR": "127.0.0.1"}
    for name, value in (job | {"PET_MASTER_PORT": free_port()}).items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def shell(tmp_path_factory, monkeypatch):
    """Runs a block. Its variables and background jobs last until the guide's end."""
    with ExitStack() as jobs:

        def run(code):
            folder = tmp_path_factory.mktemp("block")
            script = f'{code}\nenv -0 > "$0"'
            block = Background(["bash", "-aeo", "pipefail", "-c", script, folder / "env"], folder)
            jobs.callback(block.kill_group)
            block.finish()
            for variable in (folder / "env").read_text().split("\0")[:-1]:
                monkeypatch.setenv(*variable.split("=", 1))

        yield run


@pytest.mark.usefixtures("reader")
@pytest.mark.parametrize("guide", [case(guide) for guide in GUIDES])
def test_a_guide_works_as_written(guide, shell, tmp_path):
    (tmp_path / "minilm").symlink_to(ROOT / ".tools/minilm")
    assert "sh" in dict(blocks(guide)), "a guide needs a command"
    variables = {}
    for language, written in blocks(guide):
        code = written.replace("/mnt/nvme", str(tmp_path / "nvme"))
        if language == "sh":
            shell(code)
        elif language == "python":
            exec(compile(code, guide.name, "exec"), variables)
        elif language == "toml":  # its first line is a comment with the file's name
            (tmp_path / code.split()[1]).write_text(code)
        else:
            assert language == "text", "a block that is not run must be marked as text"
