import gzip
import io
import os
import random
import subprocess
import tarfile

import pytest

import stager as library
from stager.units import MIB
from tests.harness import folders, tree

QUIET = {"progress": False}


def tar(members, form=tarfile.GNU_FORMAT):
    """Of (name, bytes) for a file, or (name, type) for anything else."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=form) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, list):
                member.type, member.linkname, content = content[0], "a.jpg", b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return out.getvalue()


@pytest.fixture
def index(sim, tmp_path, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", sim.connection_string)

    def make(blobs, **options):
        sim.put_all(blobs)
        return library.manifest(
            sim.url(), tmp_path / "m.stager", inside_tars=True, **QUIET, **options
        )

    return make


def test_members_are_staged_by_name_with_no_copy(stager, sim, tmp_path):
    first = {"a.jpg": b"a" * 700, "d/" + "é" * 90: b"long", "empty": b""}
    second = {"b.jpg": b"b", "large": random.Random(0).randbytes(9 * MIB), "c.jpg": b"c"}
    dotted = [("./", [tarfile.DIRTYPE]), *((f"./{name}", data) for name, data in first.items())]
    sim.put_all({"0.tar": tar(dotted), "1.tar": tar(second.items(), tarfile.PAX_FORMAT)})
    sim.put("README", b"plain")
    manifest, env = tmp_path / "m.stager", folders.key_of(sim)
    assert stager("manifest", sim.url(), manifest, "--inside-tars", "--json").json["files"] == 7
    assert not sim.stats.put
    stager("download", manifest, tmp_path / "all", env=env)
    folders.assert_staged(tmp_path / "all", first | second | {"README": b"plain"})
    sim.reset_stats()
    stager("download", manifest, tmp_path / "some", "--include", "*.jpg", env=env)
    assert tree(tmp_path / "some").keys() == {"a.jpg", "b.jpg", "c.jpg"}
    assert sim.stats.bytes_sent < 1000


def test_what_cannot_be_a_file_fails_by_name(index, tmp_path):
    odd = [("../up", b"x"), ("hard", [tarfile.LNKTYPE]), ("soft", [tarfile.SYMTYPE])]
    odd += [("pipe", [tarfile.FIFOTYPE]), (".stager-ready", b"x")]
    report = index({"0.tar": tar([*odd, ("a.jpg", b"first")])})
    assert [failure.path for failure in report.failures] == [name for name, _ in odd]
    library.download(report.path, tmp_path / "dest", **QUIET)
    assert tree(tmp_path / "dest") == {"a.jpg": b"first"}


def test_shards_with_the_same_keys_are_kept_in_folders(index, tmp_path):
    shards = {"s/0.tar": tar([("a.jpg", b"first")]), "s/1.tar": tar([("a.jpg", b"second")])}
    (failure,) = index(shards).failures
    assert "In s/1.tar" in failure.detail and "--tar-folders" in failure.detail
    library.download(index(shards, tar_folders=True).path, tmp_path / "dest", **QUIET)
    assert tree(tmp_path / "dest") == {"s/0/a.jpg": b"first", "s/1/a.jpg": b"second"}


@pytest.mark.parametrize("seed", range(24))
def test_the_files_are_those_that_gnu_tar_extracts(write, tmp_path, seed):
    rng, archive = random.Random(seed), tmp_path / "tars/0.tar"
    names = [f"{folder}{name}" for folder in ("", "d/", "d/é" * 30 + "/") for name in "abc"]
    form, incremental = ["gnu", "posix", "oldgnu"][seed % 3], seed % 2
    archive.parent.mkdir()
    for turn in range(3):
        chosen = rng.sample(names, 5)
        folder = write(
            {name: rng.randbytes(rng.choice([0, 9, 700])) for name in chosen[1:]}, f"{turn}"
        )
        (folder / chosen[0]).parent.mkdir(parents=True, exist_ok=True)
        os.link(folder / chosen[1], folder / chosen[0])
        flags = ["-P", f"--transform=s,^,{rng.choice(['', '/', './', './/', '//./'])},"]
        given = [name.replace("/", rng.choice(["/", "//", "/./"]), 1) for name in chosen]
        if incremental and not turn:
            flags, given = [f"--listed-incremental={tmp_path}/snapshot"], ["."]
        command = ["tar", "-rf" if turn else "-cf", archive, f"--format={form}", *flags, *given]
        subprocess.run(command, cwd=folder, check=True)
    (expected := tmp_path / "expected").mkdir()
    subprocess.run(["tar", "-xf", archive], cwd=expected, check=True)
    report = library.manifest(archive.parent, tmp_path / "m.stager", inside_tars=True, **QUIET)
    assert not report.failures
    library.download(report.path, tmp_path / "dest", **QUIET)
    assert tree(tmp_path / "dest") == tree(expected)


@pytest.mark.parametrize("form", ["gnu", "posix"])
def test_a_sparse_member_fails_by_its_real_name(index, write, form):
    folder = write({"holes": b"start", "plain": b"p"})
    os.truncate(folder / "holes", MIB)
    flags = ["--sparse", "--hole-detection=raw", f"--format={form}"]
    data = subprocess.check_output(["tar", "-c", *flags, "holes", "plain"], cwd=folder)
    report = index({"0.tar": data})
    assert (report.files, [failure.path for failure in report.failures]) == (1, ["holes"])


@pytest.mark.parametrize("name", ["0.tar.gz", "0.tgz", "0.tar"])
def test_a_compressed_tar_is_refused(index, tmp_path, name):
    with pytest.raises(library.UsageError, match="is a compressed tar"):
        index({name: gzip.compress(tar([("a", b"a")]))})
    assert not (tmp_path / "m.stager").exists()


WHOLE = tar([("a", b"a"), ("b", b"b" * 2000), ("c", b"c")])


@pytest.mark.parametrize(
    ("data", "files"),
    [
        (WHOLE[:2000], 1),
        (WHOLE[:1024], 1),
        (WHOLE[:1030], 1),
        (WHOLE[:1024] + b"X" + WHOLE[1025:], 1),
        (WHOLE + b"trailing", 3),
        (WHOLE[:1024] + bytes(2560) + WHOLE[3584:], 1),
        (bytes(1024) + WHOLE[1024:], 0),
        (b"", 0),
        (b"not a tar" * 100, 0),
    ],
    ids=range(9),
)
def test_damage_is_never_taken_for_the_end(index, data, files):
    report = index({"0.tar": data})
    assert (report.files, [failure.path for failure in report.failures]) == (files, ["0.tar"])


def test_tars_that_were_joined_are_read_once_tar_has_joined_them(index, write):
    folder = write({"0.tar": WHOLE, "1.tar": tar([("d", b"d")])})
    (failure,) = index({"0.tar": WHOLE + tar([("d", b"d")])}).failures
    assert "tar --concatenate" in failure.detail
    subprocess.run(["tar", "--concatenate", "-f", "0.tar", "1.tar"], cwd=folder, check=True)
    report = index({"0.tar": (folder / "0.tar").read_bytes()})
    assert (report.files, report.failed) == (4, 0)


def test_a_replaced_tar_fails_its_members(index, sim, tmp_path):
    manifest = index({"0.tar": WHOLE}).path
    sim.put("0.tar", tar([("a", b"A"), ("b", b"B" * 2000), ("c", b"C")]))
    report = library.download(manifest, tmp_path / "dest", checksum=False, **QUIET)
    assert {failure.cause for failure in report.failures} == {"changed"}
    assert not tree(tmp_path / "dest")


def test_a_source_without_tars_is_refused(index):
    with pytest.raises(library.UsageError, match=r"no file named \*.tar"):
        index({"a.jpg": b"a"})


@pytest.mark.parametrize("size", [10, 20 * MIB])
def test_a_tar_that_fails_its_md5_gives_no_member(sim, index, size):
    sim.put("bad.tar", tar([("a", b"a"), ("b", bytes(size))]), md5="wrong")
    report = index({"good.tar": tar([("c", b"c")])})
    assert (report.files, [failure.cause for failure in report.failures]) == (1, ["checksum"])
