"""What scripts depend on without saying so: which files a selection gives, and the digests."""

import contextlib
from pathlib import Path

import stager
from stager.simulator import GeneratedBlobs, Simulator
from tests.harness import tree

SELECTIONS = {
    "shard 0/3": {"shard": "0/3"},
    "shard 2/3": {"shard": "2/3"},
    "shard 5/7": {"shard": "5/7"},
    "stems 1/3": {"shard": "1/3", "group_by_stem": True},
    "sample": {"sample": 6},
    "sample, seed 7": {"sample": 6, "seed": 7},
    "take": {"take": 5},
    "every step": {"exclude": "*.gz", "sample": 20, "seed": 1, "take": 11, "shard": "1/2"},
    "globs": {"include": ["masks/", "*1.jpg"], "exclude": "*[2-8].png"},
}


def paired_blobs():
    """Generated blobs have the same bytes and ETags every time."""
    return [
        GeneratedBlobs(14, (10, 900), prefix="pairs/images/", md5=True),
        GeneratedBlobs(14, (10, 90), prefix="pairs/masks/", suffix=".png"),
        GeneratedBlobs(5, (500, 2000), prefix="pairs/scans é/", suffix=".nii.gz", md5=True),
    ]


def observe(folder):
    even = GeneratedBlobs(132, 10, prefix="even/", suffix="")
    with Simulator(*paired_blobs(), even) as sim, contextlib.chdir(folder):
        # A manifest holds no secret, so the key goes beside it.
        common = {
            "storage_options": {"connection_string": sim.connection_string},
            "progress": False,
        }
        url = sim.url("pairs", sas=False)
        names = [name.removeprefix("pairs/") for name in sim.names("pairs/")]
        Path("list.txt").write_text("\n".join(names[1::2] + names[::-2] + names[:3]))
        found = {}

        def download(case, source, **selection):
            dest = Path(str(len(found)))
            report = stager.download(source, dest, **selection, **common)
            found[case] = {"files": " | ".join(tree(dest)), "digest": report.digest}

        def pin(case, source, out, **selection):
            found[case] = {"digest": stager.manifest(source, out, **selection, **common).digest}

        pin("manifest of a listing", url, "all.stager")
        pin("manifest of a list", url, "list.stager", files="list.txt")
        pin("manifest of a manifest", "all.stager", "part.stager", sample=9)
        pin("manifest of many slices", sim.url("even", sas=False), "sliced.stager", slice_size=2)
        for name, selection in SELECTIONS.items():
            download(f"listing, {name}", url, **selection)
            download(f"list, {name}", url, files="list.txt", **selection)
            download(f"manifest, {name}", "all.stager", **selection)
        download("whole slices, shard 1/2", "sliced.stager", shard="1/2")
        download("too few slices, shard 1/3", "sliced.stager", shard="1/3")
        download("listing, everything", url)

        common["registry"] = "registry"
        staged = str(len(found) - 1)
        found["published"] = {"digest": stager.publish(staged, "kept", **common).digest}
        version = stager.register(url, "watched", files="list.txt", **common)
        found["registered"] = {"digest": version.digest}
        download("published, shard 1/3", "kept:1", shard="1/3")
        download("registered, shard 1/3", "watched:1", shard="1/3")
        return found
