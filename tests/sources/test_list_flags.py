"""The list flags, from the command or the library down to the files in DEST."""

import json
import pickle
import re
import shlex

import pytest

import stager as library
from stager.errors import CredentialError, UsageError
from tests.harness import tree

BLOBS = {f"img/{name}.tif": name.encode() for name in ("a", "b", "c d")}


@pytest.fixture
def source(sim):
    sim.put_all(BLOBS)
    return sim.url()


def test_the_summary_accounts_for_every_row(stager, source, write, tmp_path):
    lists = write({"1.csv": b"id,set\na,x\n\na,x\nz,y", "2.tsv": b"set\tid\nx\tb\nx\t\n"})
    flags = ["--name", "/mnt/img/{id}.tif", "--strip-prefix", "/mnt", "--where", "set=x"]
    flags += ["--files", lists / "1.csv", "--files", lists / "2.tsv"]
    result = stager("download", source, tmp_path / "dest", *flags, "--json", code=1)
    assert sorted(tree(tmp_path / "dest")) == ["img/a.tif", "img/b.tif"]
    rows = json.loads(result.stdout)["rows"]
    assert [rows[key] for key in ("read", "names", "repeats", "filtered", "blank", "failed")] == [
        *(6, 2, 1, 1, 1, 1)
    ]
    said = stager("download", source, tmp_path / "dest", *flags, code=1).stderr
    assert "Read 6 rows, with names from column '/mnt/img/{id}.tif': 2 names, 1 repeat," in said
    assert f"(row 3 of {lists / '2.tsv'})" in said


@pytest.mark.parametrize("where", ["local", "storage"])
@pytest.mark.parametrize("parts", ["parts", "parts/", "parts/**/*.csv"])
def test_a_folder_or_a_glob_of_parts(sim, source, write, tmp_path, where, parts):
    files = {"parts/0.csv": b"path\nimg/a.tif", "parts/x/1.csv": b"path\nimg/b.tif"}
    files |= {"parts/_SUCCESS": b"", "parts/.0.csv.crc": b"\0"}
    sim.put_all(files)
    url, _, sas = source.partition("?")
    place = f"{write(files)}/{parts}" if where == "local" else f"{url.rstrip('/')}/{parts}?{sas}"
    library.download(source, tmp_path / "dest", files=place)
    assert sorted(tree(tmp_path / "dest")) == ["img/a.tif", "img/b.tif"]


def test_a_folder_of_data_is_no_list(source, write, tmp_path):
    with pytest.raises(UsageError, match=r"several kinds.*glob"):
        library.download(source, tmp_path / "dest", files=write({"a.csv": b"", "b.jpg": b""}))


def test_a_python_list_holds_names_and_list_files_holds_lists(source, write, tmp_path):
    lists = write({"1.txt": b"img/a.tif", "2.txt": b"img/b.tif"})
    files = pickle.loads(pickle.dumps(library.ListFiles(lists / "1.txt", lists / "2.txt")))
    assert library.download(source, tmp_path / "two", files=files).downloaded == 2
    report = library.download(source, tmp_path / "one", files=["/d/img/a.tif"], strip_prefix="/d")
    assert report.paths(["/d/img/a.tif"]) == [tmp_path / "one/img/a.tif"]
    with pytest.raises(UsageError, match="Give one with --files"):
        library.download(source, tmp_path / "none", where="a=b")


@pytest.mark.parametrize(
    "text",
    [
        "path\n/mnt/set/img/a.tif\n/mnt/set/img/b.tif",
        "path\nimg/a\nimg/b",
        "image,n\na,1\nb,2",
        "path\nimg/c%20d.tif",
        "path\nIMG/A.TIF",
        "path\nimg/a.TIF",
        "u1 img/a.tif\nu2 img/b.tif",
    ],
)
def test_a_hint_prints_the_flag_that_mends_the_mistake(source, write, tmp_path, text):
    files = write({"list.csv": text.encode()}) / "list.csv"
    with pytest.raises(UsageError) as caught:
        library.download(source, tmp_path / "dest", files=files)
    flag, value = shlex.split(re.search(r"Add (--.*)\.$", str(caught.value))[1])
    keywords = {flag[2:].replace("-", "_"): value}
    report = library.download(source, tmp_path / "dest", files=files, **keywords)
    assert report.downloaded and not report.failed


@pytest.mark.parametrize("form", [[], ["-l"], ["--json"]], ids=str)
def test_what_ls_prints_is_a_list(stager, write, tmp_path, form):
    names = [" a.jpg", "LICENSE", "[1] b, c.jpg", 'd "e".txt']
    folder, dest = write(dict.fromkeys([*names, "sub/x.jpg"], b"x")), tmp_path / "dest"
    (tmp_path / "listed").write_text(stager("ls", "-r", folder, *form).stdout)
    assert not library.download(folder, dest, files=tmp_path / "listed").failed
    assert sorted(tree(dest)) == [*names, "sub/x.jpg"]
    (tmp_path / "listed").write_text(stager("ls", folder, *form).stdout)
    with pytest.raises(UsageError, match=r"is a folder.*'sub/x.jpg'.*ls -r"):
        library.download(folder, dest, files=tmp_path / "listed", prune=True)
    assert sorted(tree(dest)) == [*names, "sub/x.jpg"]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("form", ["names", "flags"])
def test_a_folder_row_is_harmless_unless_it_hides_files(simulate, tmp_path, pinned, form):
    sim = simulate(anonymous=True)
    sim.put_all(dict.fromkeys(["a/1", "a/b [1]/2", "ab/3"], b"x"))
    source = library.manifest(sim.url(), tmp_path / "m.stager").path if pinned else sim.url()

    def download(*files):
        if form == "flags":
            rows = [{"Path": name.rstrip("/"), "IsDir": name[-1] == "/"} for name in files]
            (files := tmp_path / "listed.json").write_text(json.dumps(rows))
        return library.download(source, tmp_path / "dest", files=files)

    assert not download("a/", "a/b [1]/2", "a/b [1]/", "empty/", "a/1").failed
    assert sorted(tree(tmp_path / "dest")) == ["a/1", "a/b [1]/2"]
    for files in (["a/", "a/1", "a/b [1]/"], ["ab/3", "a/"]):
        with pytest.raises(UsageError, match=f"Row {len(files)} of the list is a folder"):
            download(*files)


def test_a_sas_on_each_url_is_said_to_be_ignored(sim, source, write, tmp_path):
    files = write({"urls.txt": sim.url("img/a.tif").encode()}) / "urls.txt"
    with pytest.raises(CredentialError, match="each of the list's URLs is ignored"):
        library.download(source.partition("?")[0], tmp_path / "dest", files=files)


def test_a_hook_takes_the_flags_as_keys_and_a_recipe_keeps_them(source, write, tmp_path):
    folder = write({"1.csv": b"id,set\na,x\nz,y", "2.csv": b"id,set\nb,x"})
    write({"img/a.tif": b"a", "img/b.tif": b"b"}, "local")
    keys = 'files = ["1.csv", "2.csv"]\nname = "img/{id}.tif"\nwhere = ["set=x"]\n'
    (folder / "node.toml").write_text(f'[[dataset]]\nsource = "../local"\ndest = "../dest"\n{keys}')
    library.hook(folder / "node.toml")
    assert sorted(tree(tmp_path / "dest")) == ["img/a.tif", "img/b.tif"]
    (folder / "node.toml").write_text(f'[[dataset]]\nsource = "az://c@a"\ndest = "/data"\n{keys}')
    text = library.recipe("cloud-init", folder / "node.toml").text
    assert re.search(r'files = \["/etc/[^"]*1\.csv", "/etc/[^"]*2\.csv"\]', text), text
    assert 'name = "img/{id}.tif"' in text
    assert 'where = ["set=x"]' in text


@pytest.mark.root
def test_a_mount_takes_several_lists(source, write, tmp_path):
    lists = write({"1.txt": b"a", "2.txt": b"b"})
    files = library.ListFiles(lists / "1.txt", lists / "2.txt")
    with library.mount(source, tmp_path / "mounted", files=files, name="img/{1}.tif"):
        assert tree(tmp_path / "mounted") == {"img/a.tif": b"a", "img/b.tif": b"b"}
