"""Fixtures for every test. Plain helpers, such as `tree` and `wait_until`, are in harness/."""

import gc
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import hypothesis
import pytest

from tests.harness import ROOT, wait_until
from tests.harness.command import Command
from tests.harness.environment import ambient, move_home
from tests.harness.tls import issue_certificate

NEEDS_ROOT = "it needs root"
MOUNTING_FIXTURES = {"mnt", "mounted", "slow_disk"}  # a test with one needs no `root` mark

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


def pytest_configure(config):
    config.addinivalue_line("markers", "root: it mounts, or acts as another user")
    if subprocess.run([ROOT / "scripts/isolated", "--check"]).returncode:
        raise pytest.UsageError(
            "the tests run only where loopback is the only network: "
            "use `make test`, or `scripts/isolated .venv/bin/pytest`"
        )
    for name in ambient(os.environ):
        del os.environ[name]
    gc.set_threshold(50_000, 20, 20)  # as in the command; torch and Ray make collections slow


def pytest_collection_finish():
    gc.freeze()


def _is_root():
    """In the user namespace of scripts/isolated, anyone has id 0, and no other id is mapped."""
    mapped_ids = Path("/proc/self/uid_map").read_text().split()[2::3]
    return os.geteuid() == 0 and sum(map(int, mapped_ids)) > 1


def pytest_collection_modifyitems(items):
    if _is_root():
        return
    for item in items:
        if item.get_closest_marker("root") or MOUNTING_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.skip(NEEDS_ROOT))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    files = Counter(report.fspath for report in skipped if NEEDS_ROOT in report.longrepr[-1])
    if files:
        terminalreporter.section(f"left out, since they need root: {files.total()}")
        for file, count in sorted(files.items()):
            terminalreporter.line(f"{count:4} in {file}")
        terminalreporter.line("To run them too: sudo make test")


def _without_skips_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped in CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _without_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _without_skips_in_ci((yield))


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    """Fixtures that outlive a test stay out of the real home too."""
    with pytest.MonkeyPatch.context() as patch:
        move_home(patch, tmp_path_factory.mktemp("home"))
        yield


@pytest.fixture(autouse=True)
def _same_chances():
    """What stager leaves to chance, such as which cached file goes, falls alike in each run."""
    random.seed(0)


@pytest.fixture(scope="session")
def _scratch(tmp_path_factory):
    """Makes folders outside tmp_path. `mktemp` would list all the earlier ones each time."""
    parent = tmp_path_factory.mktemp("scratch")
    return lambda: Path(tempfile.mkdtemp(dir=parent))


@pytest.fixture(autouse=True)
def home(_scratch):
    """This test's empty HOME, which holds the XDG folders. It is not inside tmp_path."""
    folder = _scratch()
    with pytest.MonkeyPatch.context() as patch:
        move_home(patch, folder)
        yield folder


@pytest.fixture
def stager(_scratch):
    """The installed command: `stager("download", url, dest, code=0)` or `stager.start(...)`."""
    with closing(Command(_scratch())) as command:
        yield command


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    # Imported here because the SDK is slow to load, and most tests do without it.
    from tests.harness.azurite import running_azurite

    with running_azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture
def container(azurite):
    """A new, empty container on Azurite."""
    from tests.harness.azurite import Container

    with closing(Container(azurite)) as fresh:
        yield fresh


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """A local authority (`.ca`) and its certificate for loopback (`.cert`, `.key`)."""
    return issue_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def simulate():
    """Takes the arguments of Simulator, and starts one that runs until the test ends."""
    from stager.simulator import Simulator

    with ExitStack() as running:
        yield lambda *blobs, **settings: running.enter_context(Simulator(*blobs, **settings))


@pytest.fixture
def sim(simulate):
    """A running Simulator, empty and with default settings."""
    return simulate()


@pytest.fixture
def slow_disk(tmp_path):
    """A mount whose writes are slow, and the file that holds the most that overlapped."""
    backing, disk, peak = tmp_path / "backing", tmp_path / "slow", tmp_path / "peak"
    backing.mkdir()
    disk.mkdir()
    script = ROOT / "tests/harness/slow_disk.py"
    with subprocess.Popen([sys.executable, script, backing, disk, peak]) as server:
        try:
            wait_until(lambda: disk.is_mount() or server.poll() is not None)
            assert disk.is_mount()
            yield disk, peak
        finally:
            subprocess.run(["umount", "--lazy", disk])
            server.kill()


@pytest.fixture
def registry(sim, monkeypatch):
    """STAGER_REGISTRY names a prefix on the simulator, with a SAS that may write."""
    url = sim.url("reg", permissions="rlw")
    monkeypatch.setenv("STAGER_REGISTRY", url)
    return url


@pytest.fixture(params=["blob", "folder"])
def any_registry(request, tmp_path, monkeypatch):
    if request.param == "blob":
        return request.getfixturevalue("registry")
    monkeypatch.setenv("STAGER_REGISTRY", str(tmp_path / "registry"))
    return str(tmp_path / "registry")


@pytest.fixture
def write(tmp_path):
    """Writes {name: bytes} into a folder, and returns the folder."""

    def write_files(files, folder="photos"):
        for name, data in files.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return tmp_path / folder

    return write_files


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"
