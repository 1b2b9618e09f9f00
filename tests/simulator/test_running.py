import json
import select
import signal
import ssl
import subprocess
import sys
from urllib.request import urlopen

import pytest

from stager.simulator import GeneratedBlobs, Simulator, SimulatorProcess, write_certificate


def test_tls_on_a_chosen_port(tmp_path, sim):
    with pytest.raises(OSError, match="in use"), Simulator(port=sim.port):
        pass
    sim.stop_listening()
    tls = write_certificate(tmp_path)
    trust = ssl.create_default_context(cafile=tls[0])
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    with Simulator(port=sim.port, tls=tls) as secure:
        secure.put("a", b"data")
        assert secure.url().startswith(f"https://127.0.0.1:{sim.port}/")
        with urlopen(secure.url("a"), context=trust) as reply:
            assert reply.read() == b"data"


def test_a_child_process_has_the_same_controls(fetch):
    blobs = GeneratedBlobs(300_000, (100, 5000), md5=True)
    with SimulatorProcess(blobs) as sim:
        url = sim.url(blobs.name(299_999))
        assert fetch(url).read() == blobs.content(299_999)
        sim.configure(request_limit=0.001)
        assert [fetch(url).status, fetch(url).status] == [200, 503]
        assert (sim.stats.get, sim.stats.throttled) == (3, 1)
        with pytest.raises(KeyError):
            sim.content("absent")
    with pytest.raises(ConnectionRefusedError):
        fetch(url)


def test_the_child_does_not_outlive_a_killed_parent():
    script = """
import os
from stager.simulator import SimulatorProcess
with SimulatorProcess():
    os.kill(os.getpid(), 9)
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as parent:
        assert parent.wait(60) == -signal.SIGKILL
        # The child shares this pipe, so the pipe ends only when the child has.
        assert select.select([parent.stderr], [], [], 30)[0]
        assert parent.stderr.read() == b""


def test_the_command_prints_its_url_and_then_its_counts(fetch):
    command = [sys.executable, "-m", "stager.simulator", "--count=5", "--size=7"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip().replace("?", "/00000004.jpg?")
            assert fetch(url).read() == GeneratedBlobs(5, 7).content(4)
        finally:
            server.terminate()
        assert json.load(server.stdout)["get"] == 1
    assert server.returncode == 0
