"""What the command prints, and what it must not."""

import json
import os
import pty
import re
import select
import termios
from urllib.parse import parse_qs, quote

import pytest

from stager.simulator import GeneratedBlobs
from tests.harness import ROOT, tree, wait_until


def test_failures_are_grouped_and_their_file_is_a_list(stager, sim, tmp_path):
    files = {f"{n}.jpg": b"%d" % n for n in range(8)}
    sim.put_all({name: files[name] for name in list(files)[:5]})
    sim.put("7.jpg", b"7", tier="Archive")
    labels, dest = tmp_path / "labels.csv", tmp_path / "dest"
    labels.write_text("path,label\n" + "".join(f"{name},fox\n" for name in files))

    result = stager("download", sim.url(permissions="r"), dest, "--files", labels, "--json", code=1)
    assert "Staged 5 of 8 files" in result.stderr
    assert "2 failed, not found: No blob has this name.\n  5.jpg (row 7)\n" in result.stderr
    assert "1 failed, archived" in result.stderr
    counts = ("files", "downloaded", "skipped", "failed", "bytes", "requests", "throttled")
    assert [result.json[key] for key in counts] == [8, 5, 0, 3, 5, 8, 0]
    assert sim.stats.get == sim.stats.requests == 8
    assert not (dest / ".stager-ready").exists()
    failures = dest / ".stager-failures.jsonl"
    assert result.json["failures_file"] == str(failures)
    rows = list(map(json.loads, failures.read_text().splitlines()))

    manual = (ROOT / "docs/json.md").read_text()
    assert [key for key in [*result.json, *rows[0]] if f"`{key}`" not in manual] == []

    sim.put_all(files)
    assert stager("download", sim.url(), dest, "--files", failures, "--json").json["files"] == 3
    assert tree(dest) == files
    assert not failures.exists()


def test_an_error_has_its_exit_code_and_a_json_object(stager, sim, tmp_path):
    sim.put("a", b"a")
    env = {"AZURE_STORAGE_CONNECTION_STRING": sim.connection_string}
    sim.fail(stall=True, at=0)
    for code, words, *arguments in [
        (2, "comes first, without the account", f"az://{sim.account}/data", tmp_path),
        (2, "Found no files", "az://data/nothing", tmp_path),
        (4, "Cannot write", "az://data", "/proc/self/dest"),
        (5, "timeout", "az://data", tmp_path, "--timeout", 0.5),
    ]:
        result = stager("download", *arguments, "--json", env=env, code=code)
        assert result.json["exit_code"] == code
        assert words in result.json["error"]
        assert words in result.stderr


def test_concurrency_is_capped(stager, simulate, tmp_path):
    sim = simulate(GeneratedBlobs(30), latency=0.03)
    stager("download", sim.url(), tmp_path, "--concurrency", 3, "--processes", 2)
    assert 1 < sim.stats.peak_in_flight <= 3


def test_a_terminal_gets_a_bar_and_a_pipe_gets_lines(stager, simulate, tmp_path):
    busy, stuck = simulate(GeneratedBlobs(2000), request_limit=20), simulate(GeneratedBlobs(4))
    stuck.fail(stall=True, skip=1)

    def on_terminal(sim, dest):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 120))
        stager.start("download", sim.url(), tmp_path / dest, stderr=theirs)
        os.close(theirs)
        return ours

    def shows(terminal, pattern):
        screen = bytearray()

        def look():
            while select.select([terminal], [], [], 0)[0]:
                screen.extend(os.read(terminal, 1 << 16))
            return re.search(pattern, screen.decode(errors="replace"))

        wait_until(look)
        assert b"\n" not in screen

    terminals = on_terminal(stuck, "stuck"), on_terminal(busy, "busy")
    piped = stager.start("download", busy.url(), tmp_path / "piped")
    shows(terminals[1], r"\r +\d+%\|.*\| throttled, \d+/2,000 files, .*B, .*B/s, .* left")
    shows(terminals[0], r"\r +\d+%\|.*\| stalled, 1/4 files")
    wait_until(lambda: re.search(r"(?m)^stager: .*\d/2,000 files, .*B/s", piped.stderr_so_far()))
    assert "\r" not in piped.stderr_so_far()
    assert piped.stdout_so_far() == ""
    for terminal in terminals:
        os.close(terminal)


@pytest.mark.parametrize("credential", ["sas", "key"])
def test_no_secret_is_printed_or_stored(stager, sim, tmp_path, credential):
    url = sim.url(sas=credential == "sas")
    env = {"AZURE_STORAGE_KEY": sim.key} if credential == "key" else {}
    secret = sim.key if credential == "key" else parse_qs(url.partition("?")[2])["sig"][0]
    sim.put_all({"good": b"a", "moved": b"b", "echoed": b"c", "large": bytes(9 << 20)})
    sim.fail("moved", redirect=url)
    sim.fail("echoed", status=400, body=f"<Error><Message>{url}</Message></Error>".encode())
    sim.fail("large", status=400, skip=1)
    root, _, sas = url.partition("?")
    names = ["good", "moved", "echoed", "large", f"{root}/absent?{sas}", f"http://x/y?{sas}"]
    result = stager(
        *("download", url, tmp_path, "--files", "-", "--json", "-vv"),
        input="\n".join(names),
        env=env,
        code=1,
    )
    assert result.json["failed"] == 5
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    everything = (result.stdout + result.stderr).encode() + stored
    for form in (secret, quote(secret), quote(secret, safe="")):
        assert form[:20].encode() not in everything


def test_quiet_keeps_results_and_failures(stager, sim, tmp_path):
    sim.put("a", b"a")
    result = stager("download", sim.url(), tmp_path, "-q", "--json")
    assert (result.stderr, result.json["downloaded"]) == ("", 1)
    result = stager("-q", "download", sim.url(), tmp_path, "--files", "-", input="a\nb", code=1)
    assert "1 failed, not found" in result.stderr


def test_verbose_tells_of_retries_and_then_of_every_request(stager, sim, tmp_path):
    sim.put_all({"steady": b"a", "shaky": b"b"})
    sim.fail("shaky", status=500, times=1)
    told = stager("download", sim.url(), tmp_path / "1", "-v").stderr
    assert re.search(r"get http.*/shaky, .*: server_error", told)
    assert "steady" not in told
    told = stager("-vv", "download", sim.url(), tmp_path / "2").stderr
    assert re.search(r"get http.*/steady, .*: done", told)
    assert "list page http" in told


def test_the_shell_completes_commands_and_flags(stager):
    for words, wanted in ("stager dow", "download"), ("stager download --pru", "--prune"):
        env = {"COMP_WORDS": words, "COMP_CWORD": words.count(" ")}
        assert stager(env=env | {"_STAGER_COMPLETE": "complete_bash"}).stdout.split() == [wanted]
