"""`demo`."""

import random
import tempfile
from pathlib import Path

from stager.aio.downloading import download
from stager.aio.simulation import simulated_account
from stager.errors import StagerError
from stager.progress import ProgressOption
from stager.simulator import GeneratedBlobs
from stager.staging.report import Report
from stager.threads import in_thread
from stager.units import KIB

PHOTOS, LABELLED, REQUEST_LIMIT = 300_000, 1_600, 400
_LABELS = ("badger", "deer", "fox", "hedgehog")


async def demo(*, progress: ProgressOption = True) -> Report:
    """Stage 1,600 of 300,000 photos from a throttling simulator, and check every byte.

    It needs no account, and works in a temporary folder that it removes.
    """
    photos = GeneratedBlobs(PHOTOS, (20 * KIB, 120 * KIB), prefix="photos/", per_folder=1000)
    chance = random.Random(0)
    chosen = sorted(chance.sample(range(PHOTOS), LABELLED))
    names = {photos.name(index).removeprefix(photos.prefix): index for index in chosen}
    with tempfile.TemporaryDirectory(prefix="stager-demo-") as folder:
        labels, dest = Path(folder, "labels.csv"), Path(folder, "photos")
        rows = (f"{name},{chance.choice(_LABELS)}\n" for name in names)
        labels.write_text("filename,label\n" + "".join(rows))
        async with simulated_account(photos, REQUEST_LIMIT) as url:
            report = await download(url, dest, files=labels, progress=progress)
        await in_thread(_check, dest, photos, names)
    return report


def _check(dest: Path, photos: GeneratedBlobs, names: dict[str, int]) -> None:
    staged = {str(path.relative_to(dest)): path for path in dest.rglob("*.jpg")}
    wrong = staged.keys() ^ names.keys() or {
        name for name, path in staged.items() if path.read_bytes() != photos.content(names[name])
    }
    if wrong:
        raise StagerError(f"{len(wrong):,} files are missing or wrong, such as {min(wrong)}.")
