"""Publishing folders, and staging their versions."""

import base64
import hashlib
import json
import os
import random
import shutil

import pytest

import stager as library
from stager.storage.content import BLOCK_SIZE
from tests.harness import tree

FILES = {"a.jpg": b"first", "cam 1/50%#é+.jpg": b"second", "cam2/k=v,w.jpg": b"third", "e": b""}
LARGE = random.Random(0).randbytes(2 * BLOCK_SIZE + 5)


def object_name(data):
    digest = hashlib.sha256(data).hexdigest()
    return f"objects/photos/{digest[:2]}/{digest}"


def uploads(sim):
    return [request.name for request in sim.log if request.kind == "put"]


def test_an_edit_uploads_one_file_and_the_old_version_keeps_its_bytes(
    stager, container, write, tmp_path
):
    env = {"STAGER_REGISTRY": container.sas_url("rlcw", prefix="reg")}
    folder = write(FILES | {"big": LARGE})
    assert stager("publish", folder, "photos", env=env).stdout == "photos:1\n"
    write({"a.jpg": b"edited"})
    second = stager("publish", folder, "photos", "--json", env=env).json
    assert (second["dataset"], second["uploaded"], second["uploaded_bytes"]) == ("photos:2", 1, 6)

    staged = stager("download", "photos:1", tmp_path / "out", "--json", env=env)
    assert tree(tmp_path / "out") == FILES | {"big": LARGE}
    marker = json.loads((tmp_path / "out/.stager-ready").read_text())
    assert marker["dataset"] == staged.json["dataset"] == "photos:1"
    assert marker["digest"] == staged.json["digest"] != second["digest"]
    assert f"photos:1, digest {marker['digest']}" in staged.stderr
    for data in (b"first", LARGE):
        stored = container.client.get_blob_client(f"reg/{object_name(data)}").get_blob_properties()
        assert stored.content_settings.content_md5 == hashlib.md5(data).digest()


def test_a_hugging_face_dataset_survives_the_round_trip(container, tmp_path, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    from datasets import Dataset, DatasetDict, load_from_disk

    rows = {"text": ["fox", "badger", "héron"], "label": [0, 1, 2]}
    reviews = DatasetDict(train=Dataset.from_dict(rows), test=Dataset.from_dict(rows).take(1))
    reviews.save_to_disk(tmp_path / "reviews")
    registry = container.sas_url("rlw", prefix="registry")
    version = library.publish(tmp_path / "reviews", "reviews", registry=registry)
    library.download(version.dataset, tmp_path / "out", registry=registry)
    loaded = load_from_disk(tmp_path / "out")
    assert loaded["train"].to_dict() == rows
    assert loaded["test"].to_dict() == {"text": ["fox"], "label": [0]}


def test_an_account_key_signs_every_kind_of_upload(container, write, tmp_path):
    options = {
        "registry": f"az://{container.name}/k=v,w é/reg",
        "storage_options": {"connection_string": container.connection_string},
    }
    library.publish(write(FILES | {"big": LARGE}), "photos", **options)
    library.download("photos:latest", tmp_path / "out", **options)
    assert tree(tmp_path / "out") == FILES | {"big": LARGE}


def test_an_identity_can_publish(sim, write, monkeypatch):
    for name, value in sim.identity_env().items():
        monkeypatch.setenv(name, value)
    library.publish(write(FILES), "photos", registry=sim.url("reg", sas=False))
    assert sim.content(f"reg/{object_name(b'first')}") == b"first"
    assert sim.stats.token == 1


def test_moving_between_versions_fetches_only_the_difference(any_registry, write, tmp_path):
    folder, dest = write(FILES), tmp_path / "out"
    library.publish(folder, "photos")
    library.download("photos:latest", dest)
    assert library.download("photos:1", dest).downloaded == 0
    (folder / "e").unlink()
    write({"a.jpg": b"FIRST", "new": b"n"})
    library.publish(folder, "photos")
    report = library.download("photos:latest", dest, prune=True)
    assert report.dataset == "photos:2"
    assert (report.downloaded, report.skipped, report.pruned) == (2, 2, 1)
    assert tree(dest) == tree(folder)


def test_the_same_content_makes_no_version_unless_another_came_between(any_registry, write, caplog):
    folder = write(FILES)
    first = library.publish(folder, "photos", tags={"k": "1"})
    os.utime(folder / "a.jpg", (1, 1))
    again = library.publish(folder, "photos", tags={"k": "2"})
    assert (again.dataset, again.new, again.uploaded) == ("photos:1", False, 0)
    assert again.tags == {"k": "1"}
    assert "keeps the description and tags" in caplog.text
    library.publish(write({"a.jpg": b"other"}), "photos")
    back = library.publish(write(FILES), "photos")
    assert (back.dataset, back.uploaded, back.digest) == ("photos:3", 0, first.digest)


def test_equal_files_are_sent_once_then_the_manifest_then_the_record(registry, sim, write):
    result = library.publish(write({"a": b"same", "b": b"same", "c": b"other"}), "photos")
    assert [name.split("/")[1] for name in uploads(sim)] == [
        *("objects", "objects", "manifests", "notices", "versions", "notices")
    ]
    for request in sim.log:
        if request.kind == "put" and "/notices/" not in request.name:
            assert request.headers["if-none-match"] == "*"
            md5 = hashlib.md5(sim.content(request.name)).digest()
            assert request.headers["content-md5"] == base64.b64encode(md5).decode()
    assert (result.files, result.uploaded) == (3, 2)
    assert not any(b"sig=" in sim.content(name) for name in sim.names())


def copy_registry(sim, folder):
    for name in sim.names("reg/"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(sim.content(name))
    sim.stop_listening()
    return folder / "reg"


def test_a_copied_registry_stands_alone(registry, sim, write, tmp_path):
    folder = write(FILES)
    library.publish(folder, "photos")
    copy = copy_registry(sim, tmp_path)
    assert library.download("photos:1", tmp_path / "out", registry=copy).downloaded == 4
    assert library.download("photos:1", tmp_path / "out", registry=copy).downloaded == 0
    assert tree(tmp_path / "out") == FILES
    assert not library.publish(folder, "photos", registry=copy).new


def test_a_copied_registry_serves_a_folder_staged_from_the_original(registry, sim, write, tmp_path):
    library.publish(write(FILES), "photos")
    library.download("photos:1", tmp_path / "out")
    copy = copy_registry(sim, tmp_path)
    assert library.download("photos:1", tmp_path / "out", registry=copy).downloaded == 0


def test_a_numbered_version_needs_only_the_read_permission(registry, sim, write, tmp_path):
    library.publish(write(FILES), "photos")
    read_only = sim.url("reg", permissions="r")
    assert library.download("photos:1", tmp_path / "out", registry=read_only).downloaded == 4
    with pytest.raises(library.UsageError, match="no photos:2"):
        library.download("photos:2", tmp_path / "out", registry=read_only)


def test_a_copy_of_the_manifest_is_served_by_the_registrys_sas(registry, sim, write, tmp_path):
    library.publish(write(FILES), "photos")
    (tmp_path / "input").write_bytes(sim.content(*sim.names("reg/manifests/")))
    library.download(tmp_path / "input", tmp_path / "out")
    assert tree(tmp_path / "out") == FILES


def test_a_damaged_object_is_reported_and_publishing_again_repairs_it(
    any_registry, request, write, tmp_path
):
    folder = write(FILES)
    library.publish(folder, "photos")
    if any_registry.startswith("/"):
        path = tmp_path / "registry" / object_name(b"first")
        path.unlink()
        path.write_bytes(b"fir")
    else:
        request.getfixturevalue("sim").put(f"reg/{object_name(b'first')}", b"fir")
    report = library.download("photos:1", tmp_path / "out")
    assert [failure.path for failure in report.failures] == ["a.jpg"]
    assert library.publish(folder, "photos").uploaded == 1
    assert library.download("photos:1", tmp_path / "out").failed == 0


def test_globs_and_stagers_own_state_are_left_out(any_registry, write, tmp_path):
    folder = write(FILES | {".stager-ready": b"{}", ".git/HEAD": b"ref"})
    (folder / "link").symlink_to("a.jpg")
    library.publish(folder, "photos", exclude=".git/**")
    library.download("photos:1", tmp_path / "out")
    assert tree(tmp_path / "out") == FILES | {"link": b"first"}


def test_progress_ends_at_the_totals(registry, write):
    seen = []
    library.publish(write(FILES), "photos", progress=seen.append)
    assert (seen[-1].files, seen[-1].total_files) == (4, 4)
    assert seen[-1].bytes == seen[-1].total_bytes == sum(map(len, FILES.values()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "my photos"}, "cannot name a dataset"),
        ({"name": "../up"}, "cannot name a dataset"),
        ({"name": "photos:2"}, "numbers the versions itself"),
        ({"source": "az://data/photos"}, "names no account"),
        ({"include": "*.png"}, "is selected"),
        ({"tags": {"": "x"}}, "needs a key"),
        ({"tags": {"epoch": 3}}, "must be text"),
        ({"description": "x" * 10_001}, "at most 10,000"),
        ({"description": "from https://a.blob.core.windows.net/c?sv=1&sig=abc"}, "holds a SAS"),
        ({"registry": "memory://registry"}, "can only be read"),
        ({"prune": True}, "no option 'prune'"),
    ],
)
def test_bad_input_writes_nothing(registry, sim, write, options, message):
    with pytest.raises(library.UsageError, match=message):
        library.publish(**{"source": write(FILES), "name": "photos"} | options)
    assert not sim.names()


def test_a_file_that_could_not_be_staged_stops_the_version(any_registry, write):
    folder = write(FILES)
    (folder / "dangling").symlink_to("nowhere")
    with pytest.raises(library.UsageError, match=r"dangling.*--exclude"):
        library.publish(folder, "photos")
    assert library.list_datasets() == []


def test_the_registry_must_be_set_and_not_the_folder(write):
    folder = write(FILES)
    with pytest.raises(library.UsageError, match="STAGER_REGISTRY"):
        library.publish(folder, "photos")
    with pytest.raises(library.UsageError, match="SOURCE itself"):
        library.publish(folder, "photos", registry=folder)


@pytest.mark.parametrize("make", [library.publish, library.register])
@pytest.mark.parametrize("is_local", [False, True])
def test_a_registry_inside_the_source_is_left_out(sim, write, make, is_local):
    files = FILES | {"my [registry].txt": b"mine"}
    if is_local:
        registry = (source := write(files)) / "my [registry]"
    else:
        sim.put_all(files)
        source, registry = sim.url(), sim.url("my [registry]", permissions="rlw")
    made = [make(source, "photos", registry=registry) for _ in range(2)]
    assert [(version.files, version.new) for version in made] == [(5, True), (5, False)]


def test_a_folder_named_like_a_version_is_a_folder_only_where_that_is_clear(
    write, tmp_path, monkeypatch
):
    registry = tmp_path / "registry"
    library.publish(write(FILES), "photos", registry=registry)
    write({"local": b"1"}, "photos:1")
    monkeypatch.chdir(tmp_path)
    for source, option, files in [
        ("photos:1", None, 1),
        ("./photos:1", registry, 1),
        ("photos:1", registry, 4),
    ]:
        assert library.download(source, "out", registry=option).files == files
        shutil.rmtree("out")
