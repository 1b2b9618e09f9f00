import os
import pickle
import sys
from pathlib import Path

import fsspec
import pandas
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import stager
from stager.adapters.torch import Dataset, Sampler, TimedLoader
from stager.simulator import GeneratedBlobs
from tests.adapters.data import NAMES, PHOTOS, gets
from tests.harness import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def read_epoch(loader, blobs=PHOTOS):
    """The names in order, of a dataset labelled with them. Each must come with its own bytes."""
    pairs = [pair for batch in loader for pair in zip(*batch, strict=True)]
    assert all(data == blobs.content(name) for data, name in pairs)
    return [name for _, name in pairs]


@pytest.fixture(params=["remote", "staged", pytest.param("mounted", marks=pytest.mark.root)])
def source(request, photos, tmp_path):
    if request.param == "remote":
        yield photos.url()
    elif request.param == "staged":
        yield stager.download(photos.url(), tmp_path).dest
    else:
        with stager.mount(photos.url()) as folder:
            yield folder


def test_every_kind_of_source_gives_the_same_items(source):
    dataset = Dataset(source)
    assert list(map(dataset.path, range(len(dataset)))) == NAMES
    assert dataset[-1] == PHOTOS.content(NAMES[-1])
    assert dataset.__getitems__([5, 2, 5]) == [PHOTOS.content(at) for at in (5, 2, 5)]
    with pytest.raises(IndexError):
        dataset[len(NAMES)]

    paths = [NAMES[7].replace("/", "\\"), None, "absent.jpg", NAMES[1], NAMES[7], NAMES[4]]
    table = pandas.DataFrame({"path": paths, "label": [7, 0, 0, 1, 7, 4]}, index=[5, 3, 1, 0, 2, 4])
    columns = {"files": table["path"], "labels": table["label"]}
    with pytest.raises(
        stager.UsageError, match=r"1 of 4 .*'absent.jpg' \(row 3\).*allow_missing=1"
    ):
        Dataset(source, **columns)
    dataset = Dataset(source, **columns, transform=bytes.hex, allow_missing=1)
    assert list(dataset) == [(PHOTOS.content(at).hex(), at) for at in (7, 1, 4)]
    assert [(failure.path, failure.row) for failure in dataset.failures] == [("absent.jpg", 3)]


def test_labels_follow_their_files_through_any_selection(photos, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", photos.connection_string)
    stager.manifest(photos.url(), tmp_path / "all.stager")
    names, seen = NAMES[::-1], []
    labels = torch.arange(len(NAMES)).flip(0).repeat(3, 1).T
    for source in (photos.url(), tmp_path / "all.stager"):
        for shard in ("0/2", "1/2"):
            dataset = Dataset(source, files=names, labels=labels, sample=20, shard=shard)
            for data, label in pickle.loads(pickle.dumps(dataset)):
                assert label.shape == (3,) and data == PHOTOS.content(int(label[0]))
                seen.append(int(label[0]))
    assert (len(seen), len(set(seen))) == (40, 20)

    # A node's folder, with the whole cluster's table.
    stager.download(photos.url(), tmp_path / "node", shard="1/3")
    dataset = Dataset(tmp_path / "node", files=names, labels=names)
    assert len(read_epoch(DataLoader(dataset, 8))) == 32
    assert "Left out" not in caplog.text
    with pytest.raises(stager.UsageError, match="only shard 1/3 already"):
        Dataset(tmp_path / "node/cam", shard="1/3")


def test_allow_missing_covers_only_so_many_and_no_failure_of_storage(photos):
    absent = [f"absent{number}" for number in range(300)]
    assert len(Dataset(photos.url(), files=[*absent, "../a", *NAMES], allow_missing="80%")) == 96
    with pytest.raises(stager.UsageError, match="allow_missing=2"):
        Dataset(photos.url(), files=[*NAMES, "absent", "../a"], allow_missing=1)
    photos.fail(NAMES[1], on="head", status=403, code="AuthorizationPermissionMismatch")
    with pytest.raises(stager.UsageError, match=NAMES[1]):
        Dataset(photos.url(), files=NAMES[:2], allow_missing=1)


COLUMN = pandas.Series(NAMES[:3])


@pytest.mark.parametrize(
    ("files", "labels", "message"),
    [
        (NAMES[:3], [1, 2], "3 names and 2 labels"),
        (COLUMN, COLUMN[::-1], "different pandas indexes"),
        ([NAMES[0], f"/{NAMES[0]}"], [1, 2], "Items 1 and 2 .* different labels"),
        (None, [1], "two columns"),
        ("labels.csv", [1], "two columns"),
        (NAMES[:1], "label", "column of a list file"),
        (set(NAMES[:2]), [1, 2], "two columns"),
        (NAMES[:1], {NAMES[0]: 1}, "two columns"),
        (NAMES[:1], pandas.DataFrame({"label": [1]}), "two columns"),
        (["absent.jpg"], [1], "absent.jpg"),
    ],
)
def test_labels_that_could_be_mispaired_are_refused(photos, files, labels, message):
    with pytest.raises(stager.UsageError, match=message):
        Dataset(photos.url(), files=files, labels=labels)


def test_a_batch_is_fetched_at_once(photos):
    dataset = Dataset(photos.url())
    photos.configure(latency=0.3)
    dataset.__getitems__([0, 1, 2, 3])
    assert photos.stats.peak_in_flight > 1
    assert gets(photos) == dict.fromkeys(NAMES[:4], 1)


def test_an_item_takes_as_many_steps_in_a_large_dataset(simulate):
    def calls_for_an_item(files):
        dataset = Dataset(simulate(GeneratedBlobs(files, size=8)).url(), labels=len)
        dataset[0]
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename))
        dataset[files // 2]
        sys.setprofile(None)
        return sum("/stager/" in name for name in calls)

    assert calls_for_an_item(10) == calls_for_an_item(20_000) > 0


def mapped_files(dataset):
    """The files behind a dataset's index and labels."""
    return [
        os.fstat(part._saved.file.fileno()).st_ino for part in (dataset._files, dataset._labels)
    ]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_fetch_their_own_files_ahead_in_every_epoch(simulate, start, tmp_path):
    """The cache has room for a few files only, so every epoch streams."""
    blobs = GeneratedBlobs(200, size=4096)
    sim = simulate(blobs)
    dataset = Dataset(sim.url(), labels=str, cache_dir=tmp_path, cache_size="64K")
    sampler = Sampler(dataset, rank=1, num_replicas=2)
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": start}
    loader = DataLoader(dataset, 5, sampler=sampler, **options)

    batches = iter(loader)
    order = list(map(dataset.path, sampler))
    wait_until(lambda: len(gets(sim)) >= 100)  # no batch is taken yet, and four are asked for
    assert read_epoch(iter(batches.__next__, None), blobs) == order
    assert gets(sim) == dict.fromkeys(order, 1)

    sim.reset_stats()
    sampler.set_epoch(1)
    batches, earlier, order = iter(loader), set(order), list(map(dataset.path, sampler))
    wait_until(lambda: set(order) - earlier <= set(gets(sim)))
    assert read_epoch(iter(batches.__next__, None), blobs) == order
    assert set(gets(sim)) <= set(order) and max(gets(sim).values()) == 1
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*/*")) <= 64 << 10

    for worker in batches._workers:
        lines = Path(f"/proc/{worker.pid}/maps").read_text().splitlines()
        shared = {int(line.split()[4]) for line in lines if line.split()[1] == "r--s"}
        assert shared >= set(mapped_files(dataset))


def test_workers_fetch_no_file_twice_without_the_sampler(photos):
    dataset = Dataset(photos.url(), labels=str, cache_size=1)
    assert read_epoch(DataLoader(dataset, 8, num_workers=2)) == NAMES
    assert gets(photos) == dict.fromkeys(NAMES, 1)


@pytest.mark.root
def test_eight_workers_are_forked_after_the_library_was_used(photos, tmp_path):
    stager.download(photos.url(), tmp_path, take=3)
    remote = Dataset(photos.url(), labels=str, cache_size=1)
    next(iter(DataLoader(remote, 4, sampler=Sampler(remote))))  # leaves requests under way
    with stager.mount(photos.url(), cache_dir=tmp_path / "cache") as folder:
        for dataset in (remote, Dataset(folder, labels=str)):
            loader = DataLoader(dataset, 4, sampler=Sampler(dataset), num_workers=8, timeout=60)
            assert sorted(read_epoch(loader)) == NAMES
        assert os.path.ismount(folder) and len(os.listdir(folder / "cam")) == len(NAMES)
    assert read_epoch(DataLoader(remote, 32)) == NAMES


def test_a_file_that_fails_in_a_worker_is_named(photos):
    dataset = Dataset(photos.url(), take=4)
    photos.delete(NAMES[2])
    batches = iter(DataLoader(dataset, 2, num_workers=1))
    next(batches)
    with pytest.raises(OSError, match=NAMES[2]):
        next(batches)
    assert not list(batches)  # which also ends the worker


@pytest.mark.root
def test_the_sampler_tells_a_mount_its_order(photos):
    with stager.mount(photos.url()) as folder:
        dataset = Dataset(folder / "cam")
        order = {f"cam/{dataset.path(at)}" for at in Sampler(dataset, num_samples=30)}
        wait_until(lambda: order <= set(gets(photos)))
        assert set(gets(photos)) <= order | {NAMES[0]}  # which a new mount tries


def test_the_timer_tells_waiting_from_working(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("stager.adapters.torch.timing.perf_counter", lambda: now[0])

    def slow_load(seconds):
        now[0] += seconds
        return seconds

    loader = TimedLoader(DataLoader([3, 0, 1], batch_size=None, collate_fn=slow_load))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in loader:
            now[0] += 2
    assert (len(loader), loader.steps) == (3, [(3, 5), (0, 2), (1, 3)])
    assert str(loader) == "3 steps in 10.0 s, 40% waiting for data"
    spans = {event.key: event.count for event in profile.key_averages()}
    assert (spans["stager.wait"], spans["stager.step"]) == (4, 3)
    for _ in loader:
        break
    assert (loader.steps, loader.wait_share) == ([(3, 3)], 1)


def test_a_folder_gives_the_files_of_its_last_download(write, tmp_path):
    source, dest = write({"a": b"a", "b": b"b"}), tmp_path / "dest"
    stager.download(source, dest, include="a")
    stager.download(source, dest, include="b")
    assert list(Dataset(dest)) == [b"b"]


class Hex(Dataset):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index).hex()
        except OSError:
            return "gone"


class Twice(Dataset):
    def __len__(self):
        return 2 * super().__len__()

    def __getitem__(self, index):
        return super().__getitem__(index // 2)


class Batched(Dataset):
    def __getitems__(self, indexes):
        return [data.hex() for data in super().__getitems__(indexes)]


class Both(Batched):
    def __getitem__(self, index):
        return super().__getitem__(index).hex()


def test_a_subclass_s_items_are_used_and_still_fetched_together(photos):
    def items(dataset, **options):
        return [item for batch in DataLoader(dataset, 4, **options) for item in batch]

    contents = [PHOTOS.content(name) for name in NAMES[:4]]
    texts, dataset = [data.hex() for data in contents], Hex(photos.url(), take=5)
    photos.delete(NAMES[4])
    photos.configure(latency=0.1)
    photos.reset_stats()
    assert items(dataset) == [*texts, "gone"]
    assert photos.stats.peak_in_flight > 1
    photos.configure(latency=0)
    for kind in (Hex, Batched, Both):
        dataset = kind(photos.url(), take=4)
        assert items(dataset) == items(ConcatDataset([dataset])) == list(dataset) == texts
    dataset = Twice(photos.url(), take=4)
    assert sorted(items(dataset, sampler=Sampler(dataset))) == sorted(contents * 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_subsets_and_concatenations_are_fetched_ahead(simulate, workers):
    blobs = GeneratedBlobs(200, size=64)
    sim, names = simulate(blobs), list(blobs.names())
    first, second = (
        Dataset(sim.url(), files=part, labels=str) for part in (names[:80], names[80:])
    )
    whole = Subset(ConcatDataset([Subset(first, range(0, 80, 2)), second]), range(159, 9, -1))
    wanted = [*names[20:80:2], *names[80:]]
    sim.reset_stats()
    batches = iter(DataLoader(whole, 5, sampler=Sampler(whole), num_workers=workers))
    begun = next(batches)
    wait_until(lambda: len(gets(sim)) >= len(wanted))
    assert sorted(read_epoch([begun, *iter(batches.__next__, None)], blobs)) == wanted
    assert gets(sim) == dict.fromkeys(wanted, 1)


@pytest.mark.parametrize(
    ("names", "samples"),
    [
        ("1.jpg 1.seg.png 2.jpg 3", [["1.jpg", "1.seg.png"], ["2.jpg"], ["3"]]),
        ("i/1.jpg i/2.jpg m/1.png m/2.png", [["i/1.jpg", "m/1.png"], ["i/2.jpg", "m/2.png"]]),
        ("a/1.jpg a/1.txt b/1.jpg b/1.txt", [["a/1.jpg", "a/1.txt"], ["b/1.jpg", "b/1.txt"]]),
        (
            "i/a/1.jpg i/b/1.jpg m/a/1.txt m/b/1.txt",
            [["i/a/1.jpg", "m/a/1.txt"], ["i/b/1.jpg", "m/b/1.txt"]],
        ),
        (
            "cat/1.jpg cat/1.txt dog/1.json dog/1.png dog/2.jpg",
            [["cat/1.jpg", "cat/1.txt"], ["dog/1.json", "dog/1.png"], ["dog/2.jpg"]],
        ),
    ],
)
def test_a_sample_holds_its_files_by_extension(sim, tmp_path, names, samples):
    sim.put_all({name: name.encode() for name in names.split()})
    wanted = [
        ({name.partition(".")[2]: name.encode() for name in sample}, sample[0])
        for sample in samples
    ]
    for source in (sim.url(), stager.download(sim.url(), tmp_path).dest):
        dataset = Dataset(source, group_by_stem=True, labels=str)
        assert list(dataset) == wanted
        sampler = Sampler(dataset, shuffle_buffer=2)
        (batch,) = DataLoader(dataset, 4, sampler=sampler, collate_fn=list)
        assert sorted(batch, key=lambda item: item[1]) == wanted


def test_samples_that_cannot_be_told_apart_are_refused(write):
    folder = write({"i/1.png": b"", "m/1.png": b"", "i/2.png": b"", "i/2.txt": b""})
    with pytest.raises(stager.UsageError, match="same stem and extension"):
        Dataset(folder, group_by_stem=True, include="**/1.png")
    with pytest.raises(stager.UsageError, match="different labels"):
        Dataset(folder, group_by_stem=True, files=["i/2.png", "i/2.txt"], labels=["fox", "owl"])


def test_several_columns_give_a_label_by_heading(write, tmp_path):
    folder, table = write({"a.jpg": b"A", "a.txt": b"a"}), tmp_path / "rows.jsonl"
    table.write_text('{"image": "a.jpg", "text": "a.txt", "species": "fox", "box": [1, 2], "n": 0}')
    options = {"files": table, "column": ["image", "text"], "group_by_stem": True}
    dataset = Dataset(folder, labels=["species", "box"], **options)
    assert list(dataset) == [({"jpg": b"A", "txt": b"a"}, {"species": "fox", "box": [1, 2]})]
    with pytest.raises(stager.UsageError, match="colour"):
        Dataset(folder, labels=["species", "colour"], **options)


def test_a_staged_folder_gives_its_last_request_once_that_is_whole(write, tmp_path):
    source, dest = write({"a": b"a", "b": b"b"}), tmp_path / "dest"
    stager.download(source, dest, include="a")
    stager.download(source, dest, include="b")
    assert (list(Dataset(dest)), list(Dataset(dest, files=["a"]))) == ([b"b"], [b"a"])
    stager.download(source, dest, files=["a", "absent"])
    with pytest.raises(stager.UsageError, match="not ready"):
        Dataset(dest)


def test_a_staged_file_that_has_changed_is_not_trained_on(photos, tmp_path):
    stager.download(photos.url(), folder := tmp_path / "staged", files=NAMES[:3])
    datasets = Dataset(folder), Dataset(tmp_path, include="staged/")
    os.truncate(folder / NAMES[0], 5)
    for dataset in datasets:
        with pytest.raises(OSError, match="changed since the dataset was made"):
            dataset[0]
    with pytest.raises(stager.UsageError, match="has changed"):
        Dataset(folder)
    assert list(Dataset(folder, files=NAMES[1:3])) == list(map(PHOTOS.content, NAMES[1:3]))


def test_a_url_given_as_labels_does_not_show_its_sas(photos):
    with pytest.raises(stager.UsageError, match="names a column") as caught:
        Dataset(photos.url(), labels=photos.url("labels.csv"))
    assert "sig=" not in str(caught.value)


def test_the_sampler_takes_numbers_of_numpy_and_torch(photos):
    sampler = Sampler(Dataset(photos.url()), num_samples=torch.tensor(8).numpy()[()])
    assert len(list(sampler)) == 8
    assert repr(sampler.state_dict(torch.tensor(3))["samples_seen"]) == "3"


@pytest.mark.root
def test_a_mount_of_other_data_in_the_same_place_is_not_trained_on(sim, tmp_path):
    sim.put_all({"1/a": b"1", "2/a": b"2"})
    with stager.mount(sim.url("1"), tmp_path / "mount") as folder:
        dataset = Dataset(folder)
        assert dataset[0] == b"1"
    with stager.mount(sim.url("2"), folder), pytest.raises(OSError, match="has changed"):
        dataset[0]


@pytest.mark.parametrize("files", [None, ["cold", "warm"]])
def test_an_archived_blob_is_refused_before_training(sim, files):
    sim.put("warm", b"1")
    sim.put("cold", b"2", tier="Archive")
    with pytest.raises(stager.UsageError, match=r"'cold'.*rchive"):
        Dataset(sim.url(), files=files)
    assert len(Dataset(sim.url(), files=files, allow_missing=1)) == 1
    assert fsspec.filesystem("stager", source=sim.url(), files=files).cat("warm") == b"1"


def test_a_shard_may_hold_none_of_a_small_split(photos, tmp_path):
    for node in range(2):
        stager.download(photos.url(), tmp_path / str(node), files=NAMES[:40], shard=f"{node}/2")
    assert sorted(len(Dataset(tmp_path / node, files=NAMES[:1])) for node in "01") == [0, 1]
    with pytest.raises(stager.UsageError, match="None of the names"):
        Dataset(tmp_path / "0", files=[f"{number}.png" for number in range(100)])


def test_photos_of_two_classes_are_no_group_whatever_their_extensions_case(write):
    with pytest.raises(stager.UsageError, match="cannot tell which files"):
        Dataset(write({"cat/1.jpg": b"", "dog/1.JPG": b""}), group_by_stem=True)
