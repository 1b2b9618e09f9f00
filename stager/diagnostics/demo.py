"""The simulator as a source: for `demo`, and for `bench --simulate`."""

import contextlib
import random
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from stager.errors import StagerError
from stager.publishing.draft import Publication
from stager.simulator import GeneratedBlobs, SimulatorProcess
from stager.staging.report import Report
from stager.threads import in_thread
from stager.units import KIB

PHOTOS, LABELLED, REQUEST_LIMIT = 300_000, 1_600, 400
_LABELS = ("badger", "deer", "fox", "hedgehog")


@contextlib.asynccontextmanager
async def simulated_account(
    blobs: GeneratedBlobs, request_limit: int
) -> AsyncIterator[SimulatorProcess]:
    with contextlib.ExitStack() as running:
        process = SimulatorProcess(blobs, latency=0.02, request_limit=request_limit)
        await in_thread(running.enter_context, process)
        yield process


@dataclass(frozen=True, kw_only=True)
class DemoReport(Report):
    """The report of the first download, and what the same files took once they were packed."""

    packed_requests: int
    packed_seconds: float


async def run_demo(
    download: Callable[..., Awaitable[Report]], publish: Callable[..., Awaitable[Publication]]
) -> DemoReport:
    photos = GeneratedBlobs(PHOTOS, (20 * KIB, 120 * KIB), prefix="photos/", per_folder=1000)
    chance = random.Random(0)
    chosen = sorted(chance.sample(range(PHOTOS), LABELLED))
    names = {photos.name(index).removeprefix(photos.prefix): index for index in chosen}
    with tempfile.TemporaryDirectory(prefix="stager-demo-") as folder:
        labels, dest, again = (Path(folder, name) for name in ("labels.csv", "photos", "again"))
        rows = (f"{name},{chance.choice(_LABELS)}\n" for name in names)
        labels.write_text("filename,label\n" + "".join(rows))
        async with simulated_account(photos, REQUEST_LIMIT) as account:
            report = await download(account.url(photos.prefix), dest, files=labels)
            await in_thread(_check, dest, photos, names)
            registry = account.url("registry", permissions="rlw")
            version = await publish(dest, "labelled", pack=True, registry=registry)
            packed = await download(version.dataset, again, registry=registry)
            await in_thread(_check, again, photos, names)
    return DemoReport(
        **vars(report), packed_requests=packed.requests, packed_seconds=packed.seconds
    )


def _check(dest: Path, photos: GeneratedBlobs, names: dict[str, int]) -> None:
    staged = {str(path.relative_to(dest)): path for path in dest.rglob("*.jpg")}
    wrong = staged.keys() ^ names.keys() or {
        name for name, path in staged.items() if path.read_bytes() != photos.content(names[name])
    }
    if wrong:
        raise StagerError(f"{len(wrong):,} files are missing or wrong, such as {min(wrong)}.")
