"""`bench` and `demo`."""

import contextlib
from functools import partial
from typing import Unpack

from stager.aio.downloads import download
from stager.aio.registry import publish
from stager.diagnostics.bench import BenchReport, Measurement, bench_page
from stager.diagnostics.demo import DemoReport, bench_account, run_demo
from stager.diagnostics.markup import looks_like_page
from stager.errors import UsageError
from stager.files import OutFile, Place
from stager.options import BenchOptions, Options, ProgressOptions
from stager.progress import reporting
from stager.sources.session import Session


async def bench(source: Place | None = None, **keywords: Unpack[BenchOptions]) -> BenchReport:
    """Measure what this machine gets from `source`, and name what holds it back.

    It runs for about `seconds` and reads at most `max_bytes`. The disk that is tried is that of
    the folder `dest`, where nothing is left behind. With `simulate`, the simulator is the source.
    """
    options = Options(BenchOptions, keywords)
    if (source is None) != options.simulate:
        raise UsageError("Give a SOURCE, or --simulate to run without an account; not both.")
    measurement = Measurement(options)
    page = None if options.html is None else OutFile(options.html, "page", looks_like_page)
    async with (
        reporting(options.progress, measurement.progress),
        bench_account() if source is None else contextlib.nullcontext(source) as place,
        Session(options) as session,
    ):
        report = await measurement.run(await session.open_subset(place, options))
    if page is not None:
        with page.writing() as out:
            out.write(bench_page(report))
    return report


async def demo(**keywords: Unpack[ProgressOptions]) -> DemoReport:
    """Stage 1,600 of 300,000 photos from a throttling simulator, and check every byte.

    Then it packs them, and stages them again. It needs no account, and works in a
    temporary folder that it removes.
    """
    progress = Options(ProgressOptions, keywords).progress
    return await run_demo(partial(download, progress=progress), partial(publish, progress=False))
