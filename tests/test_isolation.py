"""The tests' own guards: no network but loopback, no ambient credentials, no skips in CI."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import ROOT

ISOLATED = ROOT / "scripts/isolated"
NAMESPACE = ["readlink", "/proc/self/ns/net"]
# A bridge with no ports and no address: an interface that is up, and leads nowhere.
WITH_ANOTHER_INTERFACE = [
    *("unshare", "--user", "--map-root-user", "--net", "sh", "-ec"),
    'PATH="$PATH:/usr/sbin"; ip link set lo up; ip link add other up type bridge; exec "$@"',
    "-",
]


def run(*argv, **env):
    return subprocess.run(argv, env=os.environ | env, capture_output=True, text=True)


@pytest.fixture
def suite(tmp_path):
    """Gives the command that runs some test code under this suite's conftest.py."""

    def command(code):
        (tmp_path / "test_inner.py").write_text(code)
        options = ["-p", "tests.conftest", "-p", "no:cacheprovider", "-c", ROOT / "pyproject.toml"]
        # In the usual place, it would spend a minute on deleting earlier runs' files.
        options += ["--basetemp", tmp_path / ".inner", "--assert=plain"]
        return [sys.executable, "-m", "pytest", *options, tmp_path]

    return command


def test_an_isolated_command_stays_where_it_is():
    assert run(ISOLATED, *NAMESPACE).stdout.strip() == os.readlink("/proc/self/ns/net")


def test_a_command_leaves_other_interfaces_behind():
    assert run(*WITH_ANOTHER_INTERFACE, ISOLATED, "--check").returncode == 1
    assert run(*WITH_ANOTHER_INTERFACE, ISOLATED, ISOLATED, "--check").returncode == 0


def test_arguments_and_exit_code_pass_through():
    done = run(*WITH_ANOTHER_INTERFACE, ISOLATED, "sh", "-c", 'echo "$0"; exit 7', "a  $b *")
    assert (done.returncode, done.stdout) == (7, "a  $b *\n")


def test_nothing_runs_where_no_namespace_can_be_made(tmp_path):
    (tmp_path / "unshare").symlink_to(shutil.which("false"))
    path = f"PATH={tmp_path}:{os.environ['PATH']}"
    done = run(*WITH_ANOTHER_INTERFACE, "env", path, ISOLATED, "echo", "ran")
    assert (done.returncode, done.stdout) == (2, "")
    assert "cannot create a network namespace" in done.stderr


def test_the_suite_refuses_to_run_beside_another_interface(suite):
    done = run(*WITH_ANOTHER_INTERFACE, *suite("def test_it(): pass"))
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "make test" in done.stderr


def test_ambient_settings_do_not_reach_a_test(suite):
    names = ["AZURE_STORAGE_KEY", "https_proxy", "MSI_SECRET", "SLURM_NODEID", "RANK", "STAGER_X"]
    code = f"import os\ndef test_it(): assert os.environ.keys() & {[*names, 'KEPT']} == {{'KEPT'}}"
    done = run(*suite(code), KEPT="1", **dict.fromkeys(names, "1"))
    assert done.returncode == 0, done.stdout


def test_home_is_temporary(tmp_path_factory):
    assert Path.home().is_relative_to(tmp_path_factory.getbasetemp())
    assert Path(os.environ["XDG_CACHE_HOME"]).is_relative_to(Path.home())


@pytest.mark.parametrize(
    "code",
    ["def test_it(): pytest.skip('no tool')", "pytest.skip('no tool', allow_module_level=True)"],
    ids=["test", "module"],
)
def test_a_skip_fails_in_ci(suite, code):
    done = run(*suite(f"import pytest\n{code}"), CI="true")
    assert done.returncode != 0
    assert "nothing may be skipped in CI. Skipped: no tool" in done.stdout


def test_without_root_the_rest_runs_and_says_what_was_left_out(suite):
    code = "import pytest\n@pytest.mark.root\ndef test_mount(): assert 0\ndef test_rest(): pass"
    without_root = ["unshare", "--user", "--map-root-user", *suite(code)]
    done = run(*without_root, CI="")
    assert done.returncode == 0
    assert "1 passed" in done.stdout and "left out, since they need root: 1" in done.stdout
    assert "nothing may be skipped in CI" in run(*without_root, CI="true").stdout
