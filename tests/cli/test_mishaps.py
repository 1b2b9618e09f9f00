"""Slips in the command line, and streams that fail, end in a message and the right exit code."""

import json
import subprocess
from urllib.parse import quote

import pytest
from typer import Exit

from stager.cli.output import reported_errors
from tests.harness import tree
from tests.harness.command import EXECUTABLE
from tests.harness.folders import write_list


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/é.é").write_bytes(b"a")

    def run(line):
        argv = ["bash", "-c", f'stager() {{ "$0" "$@"; }}; {line}', EXECUTABLE]
        return subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("stager download source dest --json >/dev/full", 4, "Cannot write to standard output"),
        ("stager download absent dest --json >/dev/full", 2, "is not a folder"),
        ("exec 3> >(:); wait $!; stager inspect source >&3", 141, ""),
        ("stager download source dest --json <&- >&- 2>&-", 0, ""),
        ("PYTHONIOENCODING=ascii stager inspect source", 0, ""),
        ("stager download source dest --files - 0>written", 2, "Cannot read the list"),
        ("stager download source dest --files a --files b", 2, "Cannot read a: No such file"),
        ("mkdir x; cd x; rmdir ../x; stager download $OLDPWD/source d", 4, "current folder"),
        ("stager inspect source --files 'host/c/l.csv?sig=SECRET'", 2, "…: No such file"),
        ("stager inspect 'http://127.0.0.1:1/a/c?sv=1'", 3, "signature (sig=), so"),
    ],
)
def test_a_mishap_is_explained(shell, line, code, words):
    result = shell(line)
    assert result.returncode == code, result.stderr
    assert words in result.stderr
    assert "Traceback" not in result.stderr
    assert "SECRET" not in result.stderr


def test_a_source_inside_dest_is_never_overwritten(stager, tmp_path):
    source = tmp_path / "photos"
    (source / "photos").mkdir(parents=True)
    (source / "a").write_bytes(b"outer")
    (source / "photos/a").write_bytes(b"inner")
    assert "inside SOURCE" in stager("download", source, tmp_path, code=1).stderr
    assert tree(tmp_path) == {"a": b"outer", "photos/a": b"outer", "photos/photos/a": b"inner"}


@pytest.mark.parametrize("secret", ["sig=SECRET", "SECRET" + "a" * 80 + "=="])
def test_a_secret_given_for_its_file_is_not_repeated(stager, sim, tmp_path, secret):
    result = stager("download", sim.url(sas=False), tmp_path, "--sas-file", secret, code=3)
    assert "in place of the file" in result.stderr and "SECRET" not in result.stderr
    assert not [path for path in tmp_path.iterdir() if b"SECRET" in path.read_bytes()]


@pytest.mark.parametrize(("kind", "code"), [(OSError, 4), (KeyError, 70)])
def test_an_unforeseen_error_never_reads_as_a_few_failed_files(capsys, kind, code):
    with pytest.raises(Exit) as ending, reported_errors(as_json=True):
        raise kind("https://host/c?sig=SECRET")
    out, err = capsys.readouterr()
    assert ending.value.exit_code == json.loads(out)["exit_code"] == code
    assert "https://host/c" in err
    assert "SECRET" not in out + err


@pytest.mark.parametrize("joint", ["", "/", "&", "%3F"])
def test_a_sas_without_its_question_mark_goes_nowhere(stager, sim, write, tmp_path, joint):
    sas, dest = "sv=2025-11-05&sig=SECRET&sp=rl", tmp_path / "dest"
    url = sim.url("v1", sas=False) + joint + (quote(sas) if joint == "%3F" else sas)
    sim.put("v1/a.jpg", b"a")
    for words in ("download", url, dest), ("upload", write({"a": b"a"}), url):
        told = stager(*words, code=2).stderr
        assert "? before the SAS" in told and "SECRET" not in told
    assert not sim.stats.requests
    names = write_list(tmp_path / "l.txt", ["a.jpg", url, quote(f"https://x/a?{sas}")])
    assert "SECRET" not in stager("download", sim.url("v1"), dest, "--files", names, code=1).stderr
    assert not [path for path in dest.iterdir() if b"SECRET" in path.read_bytes()]


def test_inspect_shows_no_sas_from_a_column(stager, sim, tmp_path):
    sim.put("a.jpg", b"a")
    (names := tmp_path / "l.csv").write_text("image,from\na.jpg,https://x/a?sv=1&sig=SECRET\n")
    page = tmp_path / "page.html"
    options = ("--files", names, "--column", "image", "--by", "from", "--html", page)
    assert "SECRET" not in stager("inspect", sim.url(), *options).stdout + page.read_text()
