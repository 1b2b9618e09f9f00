"""Lists, awkward names and selection flags, through `stager download`."""

import functools
import gzip
import http.server
import json
import threading
import zipfile

import pytest

import stager as library
from stager.simulator import GeneratedBlobs
from tests.harness import tree

ODD_NAMES = ["50%.jpg", "a#b.jpg", "a%20b.jpg", "a b.jpg", "é+.jpg", "k=v,w.jpg", "007", "q?.jpg"]


def named(*names):
    return {name: name.encode() for name in names}


def failures(dest):
    return [json.loads(line) for line in (dest / ".stager-failures.jsonl").open()]


def test_four_names_cost_the_same_in_any_container(stager, simulate, tmp_path):
    logs = []
    for count in (4, 2_000_000):
        blobs = GeneratedBlobs(count)
        sim, text = simulate(blobs), "\n".join(blobs.name(n) for n in range(4))
        stager("download", sim.url(), tmp_path / str(count), "--files", "-", input=text)
        logs.append(sorted((request.kind, request.name) for request in sim.log))
    assert logs[0] == logs[1] and len(logs[0]) == 4


def test_absent_names_are_reported_with_rows_and_can_be_tried_again(stager, sim, tmp_path):
    names = [f"{n}.jpg" for n in range(1, 101)]
    absent, dest = ["1.jpg", "50.jpg", "100.jpg"], tmp_path / "dest"
    sim.put_all(named(*set(names) - set(absent)))
    result = stager("download", sim.url(), dest, "--files", "-", input="\n".join(names), code=1)
    assert len(tree(dest)) == 97 and not (dest / ".stager-ready").exists()
    assert [failure["row"] for failure in failures(dest)] == [1, 50, 100]
    assert "50.jpg (row 50)" in result.stderr
    sim.put_all(named(*absent))
    stager("download", sim.url(), dest, "--files", dest / ".stager-failures.jsonl")
    assert tree(dest) == named(*names)


def test_a_csv_as_excel_saves_it_and_every_spelling_of_a_name(stager, sim, tmp_path):
    sim.put_all({"set/cam1/x.jpg": b"x", "set/Smith, J.jpg": b"j", "set/other.jpg": b""})
    url = sim.url("set/cam1/x.jpg")
    rows = ["path", "cam1\\x.jpg", "/cam1/x.jpg", "./cam1/x.jpg", url, '"Smith, J.jpg"']
    (tmp_path / "l.csv").write_bytes(
        "".join(f"{row},label\r\n" for row in rows).encode("utf-8-sig")
    )
    stager("download", sim.url("set"), tmp_path / "dest", "--files", tmp_path / "l.csv")
    assert tree(tmp_path / "dest") == {"cam1/x.jpg": b"x", "Smith, J.jpg": b"j"}
    assert sim.stats.requests == 2


@pytest.mark.parametrize("lead", ["photos/", "data/photos/"])
def test_names_that_repeat_the_prefix_stop_the_run_early(stager, simulate, tmp_path, lead):
    blobs = GeneratedBlobs(20_000, prefix="photos/")
    sim = simulate(blobs)
    text = "\n".join(name.replace("photos/", lead) for name in blobs.names())
    result = stager("download", sim.url("photos"), tmp_path, "--files", "-", input=text, code=2)
    assert f"repeat the prefix or container {lead!r}" in result.stderr
    assert sim.stats.requests < 2000


@pytest.mark.parametrize(
    ("name", "said"),
    [("e\u0301.jpg", "NFC"), ("é", "extension"), ("é.JPG", "case"), ("%C3%A9.jpg", "Decode")],
)
def test_the_likely_mistake_is_named(sim, tmp_path, name, said):
    sim.put("é.jpg", b"x")
    with pytest.raises(library.UsageError, match=said):
        library.download(sim.url(), tmp_path, files=[name])


def test_names_that_cannot_be_paths_fail_by_name_and_nothing_escapes(stager, sim, tmp_path):
    unsafe = ["/a.jpg", "b//c.jpg", "../d.jpg", "x" * 300, ".stager-ready"]
    sim.put_all(named(*unsafe, "a", "a/b", "fine.jpg"))
    dest = tmp_path / "deep/dest"
    stager("download", sim.url(), dest, code=1)
    causes = {failure["path"]: failure["cause"] for failure in failures(dest)}
    assert [causes.pop(name) for name in unsafe] == ["bad_name"] * 5
    assert list(causes.values()) == ["collision"]
    assert tree(dest) == named("fine.jpg", *{"a", "a/b"} - causes.keys())
    assert [*tmp_path.iterdir(), *dest.parent.iterdir()] == [dest.parent, dest]
    assert not (dest / ".stager-ready").exists()


@pytest.mark.parametrize("credential", ["sas", "key"])
def test_odd_names_survive_listing_lists_and_manifests(stager, container, tmp_path, credential):
    blobs = container.upload(named(*ODD_NAMES))
    url = container.sas_url() if credential == "sas" else container.url
    secret = f"AccountKey={container.key}" if credential == "key" else ""
    secret = secret or f"SharedAccessSignature={container.sas()}"
    endpoint = container.url.rpartition("/")[0]
    connection = f"AccountName={container.account};BlobEndpoint={endpoint};{secret}"
    options = {"storage_options": {"connection_string": connection}}
    library.download(url, tmp_path / "listed", **options)
    library.download(url, tmp_path / "named", files=ODD_NAMES, **options)
    library.manifest(url, tmp_path / "m.stager", files=ODD_NAMES, **options)
    env = {"AZURE_STORAGE_CONNECTION_STRING": connection}
    stager("download", tmp_path / "m.stager", tmp_path / "pinned", env=env)
    assert [tree(tmp_path / way) for way in ("listed", "named", "pinned")] == [blobs] * 3


def test_a_folder_marker_is_a_folder_and_an_empty_blob_is_a_file(stager, sim, tmp_path):
    sim.put("d", b"", metadata={"hdi_isfolder": "true"})
    sim.put_all({"d/x.jpg": b"x", "e.txt": b""})
    assert stager("download", sim.url(), tmp_path, "--json").json["files"] == 2
    assert tree(tmp_path) == {"d/x.jpg": b"x", "e.txt": b""}


@pytest.fixture
def web(tmp_path):
    """The URL of a plain web server for tmp_path."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("place", ["az", "web", "zip", "stdin"])
def test_a_list_comes_from_anywhere(stager, sim, web, tmp_path, place):
    sim.put_all(named("a.jpg", "b.jpg", "c.jpg"))
    packed = gzip.compress(b"label,file\ncat,a.jpg\ndog,c.jpg\n")
    sim.put("l.csv.gz", packed, container="lists")
    (tmp_path / "l.csv.gz").write_bytes(packed)
    with zipfile.ZipFile(tmp_path / "l.zip", "w") as archive:
        archive.writestr("l.csv.gz", packed)
    files = {
        "az": "az://lists/l.csv.gz",
        "web": f"{web}/l.csv.gz",
        "zip": f"zip://l.csv.gz::file://{tmp_path}/l.zip",
        "stdin": "-",
    }[place]
    env = {"AZURE_STORAGE_CONNECTION_STRING": sim.connection_string}
    stager("download", "az://data", tmp_path / "dest", "--files", files, env=env, input=packed)
    assert tree(tmp_path / "dest") == named("a.jpg", "c.jpg")


@pytest.mark.parametrize("pinned", [False, True])
def test_an_mltable_lists_only_its_folders_and_patterns(stager, simulate, tmp_path, pinned):
    sim, dest = simulate(anonymous=True), tmp_path / "dest"
    wanted = named("one.jpg", "f/a.jpg", "f/g/b.txt", "p/a.png")
    sim.put_all(wanted | named("two.jpg", "fx/a.jpg", "p/a.jpg", "p/q/a.png"))
    source = library.manifest(sim.url(), tmp_path / "m.stager").path if pinned else sim.url()
    items = [
        "file: ./one.jpg",
        "folder: ./f",
        "pattern: ./p/*.png",
        "pattern: no/*",
        "file: f/a.jpg",
    ]
    (tmp_path / "MLTable").write_text("paths:\n" + "".join(f"  - {item}\n" for item in items))
    sim.reset_stats()
    stager("download", source, dest, "--files", tmp_path / "MLTable", code=1)
    assert tree(dest) == wanted
    assert [(failure["path"], failure["row"]) for failure in failures(dest)] == [("no/*", 5)]
    assert (sim.stats.get, sim.stats.list) == (4, 0 if pinned else 3)
    again = library.manifest(source, tmp_path / "n.stager", files=tmp_path / "MLTable")
    assert (again.files, again.failed) == (4, 1)


@pytest.mark.parametrize(
    "step",
    [
        "take: 5",
        "skip: 1",
        "take_random_sample: {probability: 0.5, seed: 7}",
        "filter: col('year') == '2020'",
        "read_delta_lake",
        "convert_column_types: [{columns: image_url, column_type: stream_info}]",
    ],
)
def test_an_mltable_that_chooses_among_its_files_is_refused(sim, tmp_path, step):
    sim.put_all(named("f/a.csv"))
    table = tmp_path / "MLTable"
    text = "paths:\n- folder: f\ntransformations:\n- read_parquet\n- keep_columns: [take]\n"
    table.write_text(f"{text}- {step}\n")
    with pytest.raises(library.UsageError, match="line 6 changes which files are meant"):
        library.download(sim.url(), tmp_path / "dest", files=table)
    assert sim.stats.get == 0
    table.write_text(f"{text}- read_delimited: {{delimiter: ',', header: all_files_same_headers}}")
    assert library.download(sim.url(), tmp_path / "dest", files=table).downloaded == 1


def test_globs_list_only_the_prefixes_that_they_can_match(stager, simulate, tmp_path):
    blobs = GeneratedBlobs(2_000_000, per_folder=100)
    sim = simulate(blobs)
    folders = [blobs.name(n).partition("/")[0] for n in (700, 1_500_000)]
    globs = [f"--include={folder}/*0.jpg" for folder in folders]
    stager("download", sim.url(), tmp_path, *globs, "--exclude", "*00.jpg")
    assert len(tree(tmp_path)) == 18
    assert sim.stats.list == 2


def test_take_stops_listing_early(stager, simulate, tmp_path):
    blobs = GeneratedBlobs(300_000, per_folder=1000)
    sim = simulate(blobs)
    stager("download", sim.url(), tmp_path, "--take", 100)
    assert list(tree(tmp_path)) == [blobs.name(n) for n in range(100)]
    assert (sim.stats.list, sim.stats.get) == (1, 100)


def test_a_sample_is_the_same_from_a_prefix_a_list_and_a_manifest(simulate, tmp_path):
    blobs = GeneratedBlobs(500)
    url = simulate(blobs, anonymous=True).url()

    def drawn(source, seed=7, **options):
        out = tmp_path / "sample.stager"
        return library.manifest(source, out, sample=20, seed=seed, **options).digest

    pinned = library.manifest(url, tmp_path / "m.stager").path
    assert drawn(url) == drawn(url, files=blobs.names()) == drawn(pinned) != drawn(url, seed=8)
