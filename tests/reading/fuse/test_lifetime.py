"""How mounts start, are refused, and end."""

import asyncio
import base64
import errno
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import pytest

import stager as library
from stager.options import MountOptions, Options
from stager.reading.fuse import mount_table
from stager.reading.fuse.launching import start_daemon
from stager.reading.fuse.orders import send_order
from stager.reading.fuse.status import read_status
from tests.harness import tree, wait_until
from tests.harness.command import EXECUTABLE
from tests.reading.fuse.support import error_of, is_running

FILES = {f"d/{number}.jpg": b"%d" % number * 1000 for number in range(8)}


@pytest.fixture(autouse=True)
def _blobs(sim):
    sim.put_all(FILES)


def is_mounted(path):
    return any(layer.mountpoint == str(path) for layer in mount_table.table())


def fetched(sim):
    return {request.name for request in sim.log if request.range and request.range[1]}


def test_a_daemon_lets_go_and_unmount_ends_it(sim, stager, mount, mnt):
    status = mount(sim.url()).json  # which waits until both pipes are closed
    assert read_status(mnt).as_dict() == status | {"versions": ANY}  # summed in the background
    assert os.readlink(f"/proc/{status['pid']}/cwd") == "/"
    assert b"sig=" not in Path(f"/proc/{status['pid']}/cmdline").read_bytes()
    assert asyncio.run(start_daemon(sim.url(), mnt, Options(MountOptions, {}))).pid == status["pid"]
    assert "already holds a mount" in mount(sim.url(), "--take", 1, code=2).stderr
    with open(mnt / "d/1.jpg", "rb") as held:
        stager("unmount", mnt)
        assert not is_mounted(mnt)
        assert held.read() == FILES["d/1.jpg"]
    wait_until(lambda: not is_running(status["pid"]))
    assert read_status(mnt) is None
    with pytest.raises(library.UsageError, match="mounted nothing"):
        library.unmount(mnt)


def test_a_daemon_tells_of_its_requests_on_stderr_and_then_in_its_log(sim, mount, mnt):
    result = mount(sim.url(), "-vv")
    log = Path(result.json["log"])
    assert "list page" in result.stderr
    assert (mnt / "d/7.jpg").read_bytes() == FILES["d/7.jpg"]
    wait_until(lambda: "d/7.jpg" in log.read_text())
    assert "sig=" not in result.stderr + log.read_text()


def test_a_daemon_takes_its_lists_from_the_shell_s_pipes(sim, mnt):
    script = '"$@" --files <(printf "d/1.jpg\\nd/2.jpg") --order <(echo d/2.jpg)'
    argv = ["bash", "-c", script, "-", EXECUTABLE, "mount", sim.url(), mnt, "--daemon"]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    wait_until(lambda: fetched(sim) == {"d/2.jpg"})
    assert tree(mnt) == {name: FILES[name] for name in ("d/1.jpg", "d/2.jpg")}


def test_another_request_can_replace_a_mount(sim, mnt):
    first = asyncio.run(start_daemon(sim.url(), mnt, Options(MountOptions, {})))
    asyncio.run(start_daemon(sim.url(), mnt, Options(MountOptions, {"take": 1}), replace=True))
    wait_until(lambda: not is_running(first.pid))
    assert list(tree(mnt)) == ["d/0.jpg"]


def test_sigterm_unmounts_a_mount_in_the_foreground(sim, stager, mnt):
    process = stager.start("mount", sim.url(), mnt)
    wait_until(lambda: "Mounted 8 files" in process.stderr_so_far())
    assert tree(mnt) == FILES
    with open(mnt / "d/1.jpg", "rb"):  # so that it is busy
        process.terminate()
        process.finish(code=128 + signal.SIGTERM)
    assert not is_mounted(mnt)


def test_a_mount_whose_blob_changed_is_not_ready_until_it_is_mounted_again(stager, sim, mount, mnt):
    pid = mount(sim.url()).json["pid"]
    sim.put("d/3.jpg", b"newer")
    assert error_of((mnt / "d/3.jpg").read_bytes) == errno.ESTALE
    assert "no longer has 1 file" in stager("wait", mnt, "--timeout", 0, code=1).stderr
    assert mount(sim.url()).json["pid"] != pid
    stager("wait", mnt, "--timeout", 0)
    assert tree(mnt) == FILES | {"d/3.jpg": b"newer"}


@pytest.mark.parametrize("is_listed", [True, False])
def test_repeating_a_mount_keeps_it_only_while_storage_is_the_same(
    sim, mount, mnt, list_of, is_listed
):
    flags = [] if is_listed else ["--files", list_of([*FILES, "late.jpg"]), "--allow-missing", 1]

    def pid():
        found = mount(sim.url(), *flags).json["pid"]
        wait_until(lambda: read_status(mnt).versions is not None)
        return found

    first = pid()
    assert pid() == first
    sim.put("d/3.jpg", b"newer")
    if is_listed:
        sim.fail(on="list", status=403)
        assert pid() == first
        sim.clear_faults()
    assert (second := pid()) != first
    sim.put("late.jpg", b"late")
    assert pid() != second
    assert tree(mnt) == FILES | {"d/3.jpg": b"newer", "late.jpg": b"late"}


def test_after_a_kill_the_stale_mount_is_replaced_and_the_cache_reused(sim, mount, mnt, list_of):
    pid = mount(sim.url(), "--files", list_of(FILES)).json["pid"]
    assert tree(mnt) == FILES
    read_status(mnt)  # answered after the last block was written
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: read_status(mnt) is None)
    assert error_of(lambda: os.listdir(mnt)) == errno.ENOTCONN
    sim.put("d/3.jpg", b"newer")
    sim.reset_stats()
    assert "Replacing the mount" in mount(sim.url(), "--files", list_of(FILES)).stderr
    assert tree(mnt) == FILES | {"d/3.jpg": b"newer"}
    assert sim.stats.bytes_sent < 100


def test_start_up_errors_have_the_usual_exit_codes(sim, mount, mnt, list_of):
    mount(sim.url(lifetime=-60), "--files", list_of(FILES), code=3)
    repeated = mount(sim.url("d"), "--files", list_of(FILES), code=2)
    assert "repeat the prefix" in repeated.json["error"]
    sim.stop_listening()
    mount(sim.url(), "--files", list_of(FILES), "--read-timeout", 0.2, code=5)
    assert not is_mounted(mnt)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cache_dir": "mount point/cache"}, "inside MOUNTPOINT"),
        ({"cach_size": "1G"}, "Did you mean 'cache_size'"),
        ({"order": ["absent.jpg"]}, "names no selected file"),
        ({"storage_options": {"credential": lambda: None}}, "cannot be sent"),
    ],
)
def test_bad_options_are_refused(sim, mnt, monkeypatch, options, words):
    monkeypatch.chdir(mnt.parent)
    with pytest.raises(library.UsageError, match=words), library.mount(sim.url(), mnt, **options):
        pass
    assert not is_mounted(mnt)


def test_a_mount_hides_nobodys_files(sim, mount, mnt):
    mnt.mkdir()
    (mnt / "thesis.tex").touch()
    assert "would hide 'thesis.tex'" in mount(sim.url(), code=2).stderr


@pytest.mark.parametrize(
    ("restriction", "code", "words"),
    [
        ('mount -t tmpfs none /dev && mknod /dev/null c 1 3 && exec "$@"', 2, "no /dev/fuse"),
        ('exec setpriv --bounding-set -sys_admin "$@"', 3, "SYS_ADMIN"),
    ],
)
def test_a_machine_that_cannot_mount_is_told_what_it_lacks(sim, mnt, restriction, code, words):
    argv = ["unshare", "--mount", "sh", "-c", restriction, "-", EXECUTABLE, "mount", sim.url(), mnt]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert result.returncode == code, result.stderr
    assert words in result.stderr
    assert "`stager download` needs neither" in result.stderr


OWNER = """
import os, sys, time, stager

with stager.mount(sys.argv[1], files=(f"d/{n}.jpg" for n in range(8))) as path:
    for n in range(8):
        if not os.fork():  # leaves through the `with`, as a worker that raises would
            sys.exit((path / f"d/{n}.jpg").read_bytes() != b"%d" % n * 1000)
    assert [os.wait()[1] for _ in range(8)] == [0] * 8
    if not os.fork():  # outlives its parent
        sys.stdin.read()
        os._exit(0)
    print(path, flush=True)
    time.sleep(600)
"""


@pytest.mark.root
def test_a_mount_outlasts_forked_readers_but_not_its_owner(sim, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", OWNER, sim.url()], env=env, **pipes) as owner:
        try:
            path = owner.stdout.readline().strip()
            assert read_status(path).files == 8
            assert tree(path) == FILES
        finally:
            owner.kill()
        wait_until(lambda: not is_mounted(path))


@pytest.mark.root
def test_the_order_can_be_replaced_while_mounted(sim, list_of):
    with library.mount(sim.url(), order=list_of(["d/5.jpg", "elsewhere.jpg"])) as path:
        wait_until(lambda: fetched(sim) == {"d/5.jpg"})
        list_of(["d/2.jpg"])
        wait_until(lambda: fetched(sim) == {"d/5.jpg", "d/2.jpg"})
        send_order(read_status(path), ["d/7.jpg"])
        wait_until(lambda: fetched(sim) == {"d/5.jpg", "d/2.jpg", "d/7.jpg"})
    assert not is_mounted(path)
    assert not path.exists()


def test_a_mount_whose_sas_has_expired_is_replaced_by_one_with_a_new_sas(stager, sim, mount, mnt):
    mount(sim.url(lifetime=4))
    wait_until(lambda: read_status(mnt).refused)
    assert "has expired" in stager("wait", mnt, "--timeout", 0, code=3).stderr
    mount(sim.url())
    stager("wait", mnt, "--timeout", 0)
    assert tree(mnt) == FILES


def test_a_mount_whose_key_was_rotated_is_replaced_before_any_read(sim, mount, mnt):
    mount(sim.url())
    sim.configure(key=base64.b64encode(bytes(64)).decode())
    mount(sim.url())
    assert tree(mnt) == FILES


def test_a_mount_is_not_ready_while_its_sas_file_is_out_of_date(sim, mount, mnt, tmp_path):
    sim.configure(clock_offset=-3600)  # so that storage takes a SAS that has expired here
    (file := tmp_path / "sas").write_text(sim.sas(lifetime=600))
    mount(sim.url(sas=False), "--sas-file", file, code=None)
    wait_until(lambda: read_status(mnt).refused)
    file.write_text(sim.sas(lifetime=9000))
    wait_until(lambda: not read_status(mnt).refused)


def test_a_sas_that_lasts_much_longer_replaces_the_mount(sim, mount):
    pids = [mount(sim.url(lifetime=seconds)).json["pid"] for seconds in (1000, 1060, 9000)]
    assert pids[0] == pids[1] != pids[2]


def test_a_mount_whose_credential_is_refused_is_not_ready_until_a_read_works(sim, mount, mnt):
    mount(sim.url())
    sim.fail(status=403, code="AuthenticationFailed")
    assert error_of((mnt / "d/3.jpg").read_bytes) == errno.EACCES
    assert read_status(mnt).refused
    sim.clear_faults()
    assert (mnt / "d/4.jpg").read_bytes() == FILES["d/4.jpg"]
    assert not read_status(mnt).refused


def test_a_corrected_list_replaces_a_mount_that_is_not_ready(stager, sim, mount, mnt, list_of):
    stager.start("mount", sim.url(), mnt, "--daemon", "--files", list_of([*FILES, "typo"])).wait()
    wait_until(lambda: read_status(mnt).absent)
    mount(sim.url(), "--files", list_of(FILES))
    stager("wait", mnt, "--timeout", 30)


def test_a_folder_is_not_mounted_inside_itself(mount, mnt):
    (mnt.parent / "a.jpg").write_bytes(b"a")
    assert "inside SOURCE" in mount(mnt.parent, code=2).json["error"]
    assert mount(mnt.parent, "--exclude", mnt.name).json["files"] == 1


_JOB_IN_A_FILL = """
fill() {
    "$0" mount source "$1" --daemon --fill --cache-dir cache >&2
    until findmnt -no FSROOT "$1" | grep -q stager-copy; do sleep 0.05; done
}
fill "$1"
mkfifo go
(cd "$1/d" && exec $2 sh -c "$3"'; read _ < "$0"; cat "$1"' "$OLDPWD/go" "$4") & job=$!
touch source/late
fill "$1"
"$0" cache clean --cache-dir cache >&2
ls "$1"
echo > go; wait $job
"$0" unmount "$1" >&2
ls cache/*/views
"""


@pytest.mark.parametrize("in_container", [False, True])
def test_a_filled_folder_stays_for_its_job_and_goes_with_unmount(mnt, write, in_container):
    top = write({"d/a": b"old"}, mnt.parent / "source").parent
    job = ["unshare --mount", "cd /", mnt / "d/a"] if in_container else ["", ":", "a"]
    # In a table of mounts that no other test's container copies.
    argv = ["unshare", "--mount", "sh", "-ec", _JOB_IN_A_FILL, EXECUTABLE, mnt, *job]
    done = subprocess.run(argv, cwd=top, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "d\nlate\nold"), done.stderr


def test_mounting_again_finds_a_name_that_has_come(stager, sim, mount, mnt, list_of):
    names = list_of([*FILES, "late.jpg"])
    stager.start("mount", sim.url(), mnt, "--daemon", "--files", names).wait()
    assert "lacks" in stager("wait", mnt, "--timeout", 1, code=1).stderr
    sim.put("late.jpg", b"late")
    mount(sim.url(), "--files", names)
    stager("wait", mnt, "--timeout", 30)


@pytest.mark.parametrize("fault", ["archived", "damaged", "deleted"])
def test_a_mount_stays_unready_while_a_file_cannot_be_read(stager, sim, mount, mnt, signed, fault):
    source = sim.url()
    if fault == "archived":
        sim.put("d/3.jpg", FILES["d/3.jpg"], tier="Archive")
    elif fault == "damaged":
        sim.put("d/3.jpg", FILES["d/3.jpg"], md5="wrong")
    else:
        stager("manifest", sim.url(), source := mnt.parent / "m.stager")
        sim.delete("d/3.jpg")
    mount(source, env=signed, code=int(fault == "archived"))  # a listing shows the tier
    assert error_of((mnt / "d/3.jpg").read_bytes)
    stager("wait", mnt, "--timeout", 0, code=1)
    assert "d/3.jpg" in mount(source, env=signed, code=1).stderr
    stager("wait", mnt, "--timeout", 0, code=1)


def test_a_manifest_whose_blobs_were_all_rewritten_is_not_ready(stager, sim, mount, mnt, signed):
    stager("manifest", sim.url(), manifest := mnt.parent / "m.stager")
    sim.put_all(dict.fromkeys(FILES, b"newer"))
    assert "cannot be read" in mount(manifest, env=signed, code=1).stderr
    assert "no longer has" in stager("wait", mnt, "--timeout", 0, code=1).stderr


def test_a_program_that_fails_inside_a_generators_mount_ends(sim, mnt):
    sim.put("a", b"bytes")
    program = """if True:
        import sys, stager
        def samples():
            with stager.mount(*sys.argv[1:]) as folder:
                yield from folder.iterdir()
        def train():
            for _ in (data := samples()):
                raise ValueError("the loss is NaN")
        train()
    """
    argv = [sys.executable, "-c", program, sim.url(), mnt]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and done.stderr.endswith("ValueError: the loss is NaN\n")
    wait_until(lambda: not mnt.is_mount())


def test_a_mount_that_is_entered_by_hand_stays(sim, mnt):
    sim.put("a", b"bytes")
    library.mount(sim.url(), mnt).__enter__()
    gc.collect()
    assert (mnt / "a").read_bytes() == b"bytes"
    library.unmount(mnt)


def test_a_copy_follows_another_mount_with_the_same_sizes_and_times(sim, tmp_path):
    sim.put_all({f"fold{n}/y": b"%d" % n for n in range(3)})  # two are of one second
    for fold, fetched in (0, 1), (1, 1), (2, 1), (2, 0):
        with library.mount(sim.url(f"fold{fold}"), tmp_path / "m") as folder:
            assert library.download(folder, tmp_path / "copy").downloaded == fetched
        assert tree(tmp_path / "copy") == {"y": b"%d" % fold}
