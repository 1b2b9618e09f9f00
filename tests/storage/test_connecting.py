"""Reaching storage from other Pythons and through other networks."""

import os
import random
import socket
import sys

import pytest

from stager.units import KIB, MIB
from tests.harness import tree
from tests.harness.command import EXECUTABLE, Background
from tests.harness.folders import write_list

# In a Python that has OpenSSL built in, as uv's has, the module `_ssl` is no file.
BUILT_IN_OPENSSL = """
import _ssl
del _ssl.__file__
import aiofastnet
assert aiofastnet.OPENSSL_DYN_LIBS is None
from stager.cli.main import main
main()
"""


def test_a_python_with_openssl_built_in_downloads_and_uploads(simulate, tls, tmp_path, monkeypatch):
    def run(*arguments):
        argv = [sys.executable, "-c", BUILT_IN_OPENSSL, *arguments]
        return Background(argv, tmp_path).finish(timeout=60)

    monkeypatch.setenv("SSL_CERT_FILE", str(tls.ca))
    sim = simulate(tls=(tls.cert, tls.key))
    blobs = {f"in/{size}": random.Random(0).randbytes(size) for size in (9, 300 * KIB, 20 * MIB)}
    sim.put_all(blobs)
    run("download", sim.url(), tmp_path / "out")
    assert tree(tmp_path / "out") == blobs
    assert sim.stats.get == 5
    run("upload", tmp_path / "out/in", sim.url("back", permissions="rlw"))
    run("download", sim.url("back"), tmp_path / "again")
    assert tree(tmp_path / "again") == tree(tmp_path / "out/in")


def test_tls_needs_no_temporary_folder(simulate, tls, tmp_path):
    """As in a container where only DEST can be written to."""
    sim = simulate(tls=(tls.cert, tls.key))
    sim.put_all(blobs := {"small": b"a", "large": random.Random(0).randbytes(3 * MIB)})
    script = """
        mount --bind "$0" "$0"
        for tmp in /tmp /var/tmp; do mount --rbind $tmp $tmp; mount -o remount,bind,ro $tmp; done
        cd /proc; exec env -u TMPDIR "$@"
    """
    command = "unshare", "--mount", "sh", "-ec", script, tmp_path, f"SSL_CERT_FILE={tls.ca}"
    download = EXECUTABLE, "download", sim.url(), tmp_path / "out", "--timeout", "20"
    Background([*command, *download], tmp_path).finish()
    assert tree(tmp_path / "out") == blobs


@pytest.mark.parametrize("cores", [1, 2], ids=["on the loop", "on threads"])
def test_a_reply_that_ends_just_after_a_pause_is_not_asked_for_again(
    stager, simulate, tls, tmp_path, cores
):
    sim = simulate(tls=(tls.cert, tls.key))
    sizes = [whole * MIB + rest for whole in (1, 2) for rest in (1, 999, 70_000, 300_000)]
    sim.put_all(blobs := {str(size): random.Random(size).randbytes(size) for size in sizes})
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        stager("download", sim.url(), tmp_path / "out", env=tls.env)
    finally:
        os.sched_setaffinity(0, allowed)
    assert tree(tmp_path / "out") == blobs
    assert sim.stats.get == len(blobs)


def test_a_host_with_one_silent_address_is_reached_at_the_other(sim, tmp_path):
    """In a mount namespace whose only name service is a hosts file of the test's own."""
    sim.put("a", b"a")
    hosts, services = tmp_path / "hosts", tmp_path / "nsswitch.conf"
    hosts.write_text("::1 storage.localhost\n127.0.0.1 storage.localhost\n")
    services.write_text("hosts: files\n")
    script = 'mount --bind "$0" /etc/hosts && mount --bind "$1" /etc/nsswitch.conf && shift'
    command = ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', hosts, services]
    url = sim.url().replace("127.0.0.1", "storage.localhost")
    # A listener whose queue is full drops new connections without a word.
    with (
        socket.create_server(("::1", sim.port), family=socket.AF_INET6, backlog=0),
        socket.create_connection(("::1", sim.port)),
    ):
        argv = [*command, EXECUTABLE, "download", url, tmp_path / "out", "--timeout", "9"]
        Background(argv, tmp_path).finish()
    assert tree(tmp_path / "out") == {"a": b"a"}


@pytest.mark.parametrize(("typed", "advice"), [("https", "http://"), ("http", "https://")])
def test_the_wrong_scheme_for_a_port_fails_at_once(stager, simulate, tls, tmp_path, typed, advice):
    sim = simulate(tls=(tls.cert, tls.key)) if typed == "http" else simulate()
    url = typed + sim.url()[sim.url().index(":") :]
    names = write_list(tmp_path / "list", ["a"])
    command = "download", url, tmp_path / "out", "--files", names, "--timeout", 10
    assert advice in stager(*command, env=tls.env, code=2).stderr
