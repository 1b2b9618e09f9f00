"""`ls` and `cat`."""

import io
import random

import pytest

import stager as library
from stager.simulator import GeneratedBlobs
from tests.harness import wait_until

FILES = {"a/b/1.jpg": b"1", "a/2.txt": b"22", "top.txt": b"333", "z/empty": b""}


@pytest.fixture(params=["blob", "folder", "manifest"])
def source(request, sim, write, tmp_path, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)
    if request.param == "folder":
        return write(FILES)
    sim.put_all({f"v1/{name}": data for name, data in FILES.items()})
    if request.param == "blob":
        return sim.url("v1")
    return library.manifest(sim.url("v1"), tmp_path / "m.stager", progress=False).path


def listed(source, **options):
    return {item.path: item.size for item in library.ls(source, **options)}


def test_ls_gives_one_level_or_all_that_is_selected(source):
    assert listed(source) == {"a/": None, "top.txt": 3, "z/": None}
    assert listed(source, recursive=True) == {name: len(data) for name, data in FILES.items()}
    assert listed(source, include="*.txt") == {"a/2.txt": 2, "top.txt": 3}
    there, absent = library.ls(source, files=["top.txt", "absent"])
    assert (there.size, there.problem, absent.size) == (3, None, None)
    assert absent.problem


def test_cat_joins_files_and_stops_at_one_that_is_missing(source):
    assert library.cat(source, "top.txt", "z/empty", "a/2.txt", "top.txt") == b"33322333"
    out = io.BytesIO()
    with pytest.raises(library.StagerError, match="'absent'"):
        library.cat(source, "a/2.txt", "absent", "top.txt", out=out)
    assert out.getvalue() == b"22"


def test_ls_and_cat_call_a_progress_function(source):
    seen = []
    listed(source, recursive=True, progress=seen.append)
    assert seen[-1].files == len(FILES)
    library.cat(source, "top.txt", "a/2.txt", progress=seen.append)
    assert (seen[-1].files, seen[-1].bytes) == (2, 5)


def test_ls_prints_before_the_listing_ends_and_its_json_closes_on_an_error(stager, simulate):
    sim = simulate(GeneratedBlobs(6000))
    sim.fail(on="list", status=400, skip=1)
    result = stager("ls", sim.url(), "-r", "--json", code=5)
    assert len(result.json["files"]) == 5000
    assert result.json["exit_code"] == 5

    sim = simulate()
    sim.put_all({f"{n:03}": b"" for n in range(300)})
    sim.fail(on="list", stall=True, skip=1)
    running = stager.start("ls", sim.url())
    wait_until(lambda: running.stdout_so_far().startswith("000\n001\n"))


def test_ls_of_nothing_is_an_error_but_an_empty_container_is_not(sim):
    assert listed(sim.url()) == {}
    with pytest.raises(library.UsageError, match="Found nothing"):
        listed(sim.url("absent"))


def test_cat_needs_only_to_read_and_never_mixes_versions(stager, sim):
    large = random.Random(0).randbytes(9 << 20)
    sim.put_all({"d/large": large, "d/a b.txt": b"text"})
    assert stager("cat", sim.url("d/a b.txt", permissions="r")).stdout == "text"
    assert library.cat(sim.url("d/large")) == large
    sim.fail("d/large", skip=1, times=1, callback=lambda _: sim.put("d/large", large[::-1]))
    with pytest.raises(library.StagerError, match="changed"):
        library.cat(sim.url("d/large"))


def test_cat_checks_the_md5(sim):
    sim.put("bad", b"3", md5="wrong")
    with pytest.raises(library.StagerError, match="MD5"):
        library.cat(sim.url("bad"))
    assert library.cat(sim.url("bad"), checksum=False) == b"3"


def test_cat_reads_a_file_of_a_version(any_registry, write):
    library.publish(write(FILES), "photos", progress=False)
    assert library.cat("photos:1/a/2.txt") == library.cat("photos:latest", "a/2.txt") == b"22"


@pytest.mark.parametrize("flags", [[], ["-l"], ["--json"]])
def test_what_ls_prints_works_as_a_list(stager, sim, tmp_path, flags):
    names = [" a.jpg", '"b".jpg', "[c].jpg", "d.jpg,cat", "e.jpg 17", "f, g.jpg", "h/\u00e9%20.jpg"]
    sim.put_all(dict.fromkeys(names, b"1"))
    (tmp_path / "list").write_text(stager("ls", sim.url(), "-r", *flags).stdout)
    assert listed(sim.url(), files=tmp_path / "list") == dict.fromkeys(names, 1)


def test_a_url_is_no_version_though_a_registry_is_set(stager, sim, registry):
    sim.put("notes/a.txt", b"hello")
    assert stager("cat", sim.url("notes/a.txt")).stdout == "hello"
