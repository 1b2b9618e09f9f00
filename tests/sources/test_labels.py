"""The other columns of a list: counted, compared between versions, and given to a Dataset."""

import hashlib
import json
import zipfile

import pytest

import stager as library
from stager.errors import UsageError

FILES = {"a.jpg": b"1", "b.jpg": b"22", "c.jpg": b"4444"}


@pytest.fixture
def photos(write):
    return write(FILES)


@pytest.fixture
def listed(tmp_path):
    def write_list(text, name="labels.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_list


def test_inspect_counts_each_class(stager, photos, listed, tmp_path):
    files = listed("path,kind\na.jpg,fox\nb.jpg,fox\nb.jpg,fox\nb.jpg,<b>\nc.jpg,\nx.jpg,owl\n")
    page = tmp_path / "page.html"
    report = library.inspect(photos, files=files, by="kind", html=page)
    assert report.classes == [("fox", 2, 3), ("", 1, 4), ("<b>", 1, 2)]
    assert "&lt;b&gt;" in page.read_text()
    said = stager("inspect", photos, "--files", files, "--by", "kind", code=1).stdout
    assert ["2", "3", "B", "fox"] in [line.split() for line in said.splitlines()]
    with pytest.raises(UsageError, match="no column 'knd'"):
        library.inspect(photos, files=files, by="knd")
    with pytest.raises(UsageError, match="--by names a column"):
        library.inspect(photos, by="kind")


def test_diff_shows_relabelled_rows(stager, photos, listed, tmp_path):
    options = {"registry": tmp_path / "registry", "name_template": "{id}.jpg"}
    library.register(photos, "d", files=listed(",id,kind\n0,a,fox\n1,b,fox\n"), **options)
    later = listed(",id,kind,added\n0,c,fox,x\n1,b,owl,x\n2,a,fox,x\n")
    library.register(photos, "d", files=later, **options)
    result = stager("datasets", "diff", "d:1", "d:2", "--registry", options["registry"])
    assert result.stdout.splitlines() == ["+ c.jpg", "* b.jpg (kind: 'fox' -> 'owl')"]


def test_diff_finds_the_column_of_a_version_that_did_not_record_it(photos, listed, tmp_path):
    registry = tmp_path / "registry"
    for kind in ("fox", "owl"):
        files = listed(f"mask,image,kind\nm.png,a.jpg,{kind}\n")
        library.register(photos, "d", files=files, column="image", registry=registry)
    for path in registry.glob("versions/d/*.json"):
        record = json.loads(path.read_text())
        del record["labels"]["flags"]
        path.write_text(json.dumps(record))
    difference = library.diff_datasets("d:1", "d:2", registry=registry)
    assert difference.relabelled == ["a.jpg"]
    assert difference.label_changes == {"a.jpg": {"kind": {"old": "fox", "new": "owl"}}}


def test_diff_reads_labels_that_were_kept_in_windows_1252(photos, tmp_path):
    registry, files = tmp_path / "registry", tmp_path / "labels.csv"
    for kind in ("écureuil", "âne"):
        files.write_text(f"path,kind\na.jpg,{kind}\n", encoding="cp1252")
        library.register(photos, "d", files=files, registry=registry)
    changes = library.diff_datasets("d:1", "d:2", registry=registry).label_changes
    assert changes == {"a.jpg": {"kind": {"old": "écureuil", "new": "âne"}}}


def test_diff_takes_manifests_and_needs_no_registry(photos, tmp_path):
    old, new = tmp_path / "old.stager", tmp_path / "new.stager"
    library.manifest(photos, old, exclude="c.jpg")
    (photos / "b.jpg").write_bytes(b"other")
    library.manifest(photos, new, exclude="a.jpg")
    found = library.diff_datasets(old, new)
    assert (found.added, found.removed, found.changed) == (["c.jpg"], ["a.jpg"], ["b.jpg"])
    with pytest.raises(UsageError, match="No such file"):
        library.diff_datasets(old, tmp_path / "absent.stager")


def test_several_lists_are_kept_as_one_zip_file(photos, listed, tmp_path):
    options = {"registry": tmp_path / "registry"}
    files = library.ListFiles(listed("path\nb.jpg", "val.csv"), listed("path\na.jpg", "train.csv"))
    assert library.register(photos, "d", files=files, **options).labels == "labels.zip"
    assert not library.register(photos, "d", files=files, **options).new
    library.download("d:1/labels", tmp_path / "kept", **options)
    both = library.ListFiles(tmp_path / "kept/labels.zip", "d:1")
    rows = library.download(photos, tmp_path / "dest", files=both, **options).rows
    assert (rows["names"], rows["repeats"]) == (2, 2)


def test_a_sas_inside_a_zip_file_is_not_kept(photos, tmp_path):
    with zipfile.ZipFile(tmp_path / "l.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("l.csv", "path,from\n" + "a.jpg,https://host/a?sv=1&sig=SECRET\n" * 9)
    with pytest.raises(UsageError, match="holds a SAS"):
        library.register(photos, "d", files=tmp_path / "l.zip", registry=tmp_path / "registry")


def test_a_dataset_takes_its_labels_from_a_column(photos, listed):
    from stager.adapters.torch import Dataset

    files = listed("id,kind,set\nc,owl,a\nx,fox,a\nb,fox,b\na,fox,a\n")
    options = {"name": "{id}.jpg", "where": "set=a", "allow_missing": 1}
    dataset = Dataset(photos, files=files, labels="kind", **options)
    assert list(dataset) == [(b"4444", "owl"), (b"1", "fox")]
    numbered = listed('{"path": "a.jpg", "y": 3}\n{"path": "b.jpg", "y": [0.5]}', "l.jsonl")
    assert [label for _, label in Dataset(photos, files=numbered, labels="y")] == [3, [0.5]]
    with pytest.raises(UsageError, match="different label"):
        Dataset(photos, files=listed("path,kind\na.jpg,fox\na.jpg,owl"), labels="kind")


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_a_label_keeps_its_shape(photos, tmp_path, suffix):
    import pandas

    from stager.adapters.torch import Dataset

    boxes, things = [[[1, 2], [3, 4]], [[1, 2]], []], [[{"c": None}, {"c": 2}], [{"c": 1}], []]
    table = pandas.DataFrame({"path": list(FILES), "boxes": boxes, "things": things})
    files = tmp_path / f"labels.{suffix}"
    if suffix == "parquet":
        table.to_parquet(files)
    else:
        text = table.to_json(orient="records", lines=suffix == "jsonl")
        files.write_text(text.replace('"c":null', ""))
    labels = [label for _, label in Dataset(photos, files=files, labels=["boxes", "things.c"])]
    assert [label["boxes"] for label in labels] == boxes
    assert [label["things.c"] for label in labels] == [[None, 2], [1], []]
    assert library.inspect(photos, files=files, by="boxes").classes[0] == ("1", 2, 3)


def test_diff_sees_a_label_change_its_shape(photos, listed, tmp_path):
    registry = tmp_path / "registry"
    for shape in ([[1, 2], [3, 4]], [[1, 2, 3, 4]]):
        files = listed(json.dumps({"path": "a.jpg", "polygons": shape}), "labels.jsonl")
        library.register(photos, "d", files=files, registry=registry)
    assert library.diff_datasets("d:1", "d:2", registry=registry).relabelled == ["a.jpg"]


@pytest.mark.parametrize(("heading", "cell"), [("", ""), (",kind", ",fox")])
def test_an_unquoted_comma_cuts_no_label_short(photos, listed, heading, cell):
    from stager.adapters.torch import Dataset

    files = listed(f"path,caption{heading}\na.jpg,a dog{cell}\nb.jpg,a man, a cat{cell}\n")
    with pytest.raises(UsageError, match="more cells than the header"):
        Dataset(photos, files=files, labels="caption")


def test_diff_compares_the_labels_of_a_list_with_a_wide_row(photos, listed, tmp_path):
    registry = tmp_path / "registry"
    for kind in ("fox", "owl"):
        files = listed(f"path,kind,caption\na.jpg,{kind},x\nb.jpg,fox,a man, a cat\n")
        library.register(photos, "d", files=files, registry=registry)
    assert library.diff_datasets("d:1", "d:2", registry=registry).relabelled == ["a.jpg"]


@pytest.fixture
def relabelled(registry, write, tmp_path):
    """A folder with the data and the labels of p:1. Those of p:2 say fox."""
    for label in "cat", "fox":
        (rows := tmp_path / "labels.csv").write_text(f"path,label\na.jpg,{label}\n")
        library.publish(write({"a.jpg": b"a"}), "p", files=rows)
    library.download("p:1", dest := tmp_path / "dest")
    library.download("p:1/labels", dest)
    return dest


@pytest.mark.parametrize("switch", [False, True])
def test_labels_beside_data_follow_it_to_another_version(relabelled, switch):
    for version, label in ("p:2", "fox"), ("p:1", "cat"):
        assert library.download(version, relabelled, switch=switch).kept == 0
        assert label in (relabelled / "labels.csv").read_text()
        assert library.wait(relabelled, for_source=version, timeout=0).files == 1
        assert library.verify(relabelled).ready


def test_the_data_is_not_ready_until_its_labels_have_followed(sim, relabelled, tmp_path):
    sim.fail("*" + hashlib.sha256((tmp_path / "labels.csv").read_bytes()).hexdigest(), status=404)
    with pytest.raises(library.StagerError, match="Could not replace the labels"):
        library.download("p:2", relabelled)
    assert not (relabelled / ".stager-ready").exists()
    sim.clear_faults()
    library.download("p:2", relabelled)
    assert "fox" in (relabelled / "labels.csv").read_text()


def test_edited_labels_stay(relabelled):
    (relabelled / "labels.csv").write_text("mine")
    library.download("p:2", relabelled)
    assert (relabelled / "labels.csv").read_text() == "mine"


def test_labels_follow_from_a_deleted_version(relabelled):
    library.delete_dataset("p:1")
    library.download("p:2", relabelled)
    assert "fox" in (relabelled / "labels.csv").read_text()


def test_labels_that_were_chosen_apart_stay_and_are_named(relabelled, write, caplog):
    library.download("p:2/labels", relabelled)
    library.download("p:1", relabelled)
    library.publish(write({"b.jpg": b"b"}), "p", files=write({"labels.csv": b"b.jpg"}, "l"))
    library.download("p:3", relabelled)
    assert "fox" in (relabelled / "labels.csv").read_text()
    assert caplog.text.count("labels.csv are not those of") == 1
