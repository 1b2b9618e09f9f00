"""`bench`: which trials to make within a budget, what they show, and how that is reported."""

import contextlib
import math
import os
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from stager.diagnostics import markup
from stager.diagnostics.demo import simulated_account
from stager.diagnostics.markup import bar_chart, format_number, section
from stager.diagnostics.trial import Bench, Trial, draw_sample
from stager.engine.pacer import DEFAULT_CONCURRENCY
from stager.errors import UsageError
from stager.files import Place
from stager.formats import Result
from stager.linux import usable_cores
from stager.options import Options
from stager.progress import Progress, reporting
from stager.publishing.packs import Packing, would_pack
from stager.simulator import GeneratedBlobs
from stager.sources.open_subset import open_subset
from stager.sources.session import Session
from stager.units import KIB, MIB, format_duration, format_size, plural

# docs/bench.md gives the rules in which these are used.
_BUSY = 0.85  # the share of the time that the event loops ran or waited for a core
_CLEARLY_SLOWER = 0.6
_NEARLY = 0.8


@dataclass(frozen=True, kw_only=True)
class BenchReport(Result):
    source: str
    simulated: bool
    bottleneck: str  # "latency", "account limit", "network", "cpu" or "disk"
    explanation: str
    suggested_flags: list[str]
    files: int  # in the whole selection; a lower bound unless `counted`
    bytes: int
    counted: bool
    estimated_seconds: float
    packing: Packing | None  # None if it would hardly help
    seconds: float
    trials: list[Trial]


async def measure(source: Place | None, options: Options) -> BenchReport:
    if (source is None) != options.simulate:
        raise UsageError("Give a SOURCE, or --simulate to run without an account; not both.")
    if options.max_bytes < MIB:
        raise UsageError("--max-bytes is too small to measure with. Allow 1M or more.")
    if not os.path.isdir(options.dest):
        raise UsageError(
            f"There is no folder {options.dest}. Give --dest one on the disk to stage to."
        )
    out, started = markup.page_file(options.html), monotonic()
    end = started + options.seconds
    bench: Bench | None = None

    def progress() -> Progress:
        if bench is None:
            return Progress(state="sampling")
        detail = f"about {max(0, end - monotonic()):.0f} s left"
        return Progress(files=bench.requests, bytes=bench.moved, state="measuring", detail=detail)

    async with reporting(options.progress, progress), contextlib.AsyncExitStack() as stack:
        if source is None:
            blobs = GeneratedBlobs(10_000, 128 * KIB, per_folder=1000)
            source = (await stack.enter_async_context(simulated_account(blobs, 1500))).url()
        session = await stack.enter_async_context(Session(options))
        subset = await open_subset(session, source, options)
        sample = await draw_sample(subset, options.seconds / 10)
        bench = Bench(subset, sample.entries, options)
        trials = await _sweep(bench, end)
    pacer, best = subset.engine.limiter.pacer, _fastest(trials, disk=False)
    verdict = diagnose(
        trials,
        capped=best.requests_per_second > _NEARLY * pacer.requests.rate
        or best.mib_per_second * MIB > _NEARLY * pacer.bytes.rate,
        on_bandwidth=pacer.bytes.rate < math.inf and not options.max_bandwidth,
        checksum=options.checksum,
    )
    small = [entry.size or 0 for entry in sample.entries if would_pack(entry)]
    scale = sample.files / len(sample.entries)
    report = BenchReport(
        source=subset.store.url,
        simulated=options.simulate,
        bottleneck=verdict.bottleneck,
        explanation=verdict.explanation,
        suggested_flags=verdict.flags,
        files=sample.files,
        bytes=sample.bytes,
        counted=sample.counted,
        estimated_seconds=round(sample.seconds_at(_fastest(trials, disk=True)), 1),
        seconds=round(monotonic() - started, 1),
        packing=Packing.of(round(len(small) * scale), round(sum(small) * scale)),
        trials=trials,
    )
    if out:
        with out.writing() as file:
            file.write(_page(report))
    return report


async def _sweep(bench: Bench, end: float) -> list[Trial]:
    """Concurrency first, then processes at the best of it, then the disk. `end` is monotonic."""
    cap = bench.subset.engine.limiter.pacer.concurrency
    widths = sorted({max(1, cap // divisor) for divisor in (64, 16, 4, 1)})
    cores = usable_cores() if bench.subset.store.in_worker else 1
    counts = sorted({min(cores, count) for count in (2, 6, 16)} - {1})
    planned = len(widths) + len(counts) + 2
    trials: list[Trial] = []

    async def run(concurrency: int, processes: int = 1, *, disk: bool = False) -> None:
        left = planned - len(trials)
        # A fifth of each trial's time goes on starting workers and clearing the disk.
        seconds = max(0.2, 0.8 * (end - monotonic()) / left)
        most_bytes = bench.bytes_left // left
        trials.append(await bench.run(concurrency, processes, disk, seconds, most_bytes))

    for width in widths:
        await run(width)
    for count in counts:
        await run(cap, count)
    best = _fastest(trials, disk=False)
    await run(best.concurrency, best.processes, disk=True)
    # A disk takes CPU too, so another count of processes may suit it better.
    other = 1 if best.processes > 1 else max(counts, default=1)
    await run(cap, other, disk=True)
    return trials


class Diagnosis(NamedTuple):
    bottleneck: str
    explanation: str
    flags: list[str]


def _fastest(trials: list[Trial], *, disk: bool) -> Trial:
    return max((t for t in trials if t.disk == disk), key=lambda t: t.files_per_second)


def diagnose(trials: list[Trial], *, capped: bool, on_bandwidth: bool, checksum: bool) -> Diagnosis:
    """`capped`: the user's own rate held requests back. `on_bandwidth`: refusals named bytes."""
    best, written = _fastest(trials, disk=False), _fastest(trials, disk=True)
    single = [trial for trial in trials if trial.processes == 1 and not trial.disk]
    narrowest, widest = single[0], single[-1]

    sustained = _sustained(trials)
    delivered = sustained or best.files_per_second
    if written.files_per_second < _CLEARLY_SLOWER * delivered and written.cpu_share < _BUSY:
        return Diagnosis(
            "disk",
            f"Storage delivered {best.mib_per_second:,.1f} MiB/s, but only "
            f"{written.mib_per_second:,.1f} MiB/s reached the disk. Stage to local NVMe or tmpfs.",
            [],
        )
    if sustained:
        if on_bandwidth:
            limit = f"{written.mib_per_second:,.1f} MiB/s"
            flags = ["--max-bandwidth", f"{max(1, _NEARLY * written.mib_per_second):.0f}M"]
        else:
            limit = f"{written.requests_per_second:,.0f} requests/s"
            flags = ["--max-requests", f"{max(1, _NEARLY * written.requests_per_second):.0f}"]
        return Diagnosis(
            "account limit",
            f"Storage refused requests above about {limit}. stager stays under that by itself; "
            "the suggested flag leaves room for others. To go faster, ask Azure for a higher "
            "limit, use several accounts, or pack small files into large ones.",
            flags,
        )
    if capped:
        explanation = "Your own --max-requests or --max-bandwidth held requests back. Raise it."
        return Diagnosis("account limit", explanation, [])
    if max(written.cpu_share, best.cpu_share, widest.cpu_share) >= _BUSY:
        busy = "stager's event loops were busy, or waiting for a core. Give it more free cores"
        hashing = "; --no-checksum saves the hashing, at the price of that check."
        explanation = busy + (hashing if checksum else ".")
        return Diagnosis("cpu", explanation, ["--processes", str(written.processes)])
    if widest.p50_ms < 2 * narrowest.p50_ms:
        wider = max(DEFAULT_CONCURRENCY, 2 * widest.concurrency)
        return Diagnosis(
            "latency",
            f"A request took about {widest.p50_ms:,.0f} ms however many ran at once, so more at "
            "once is faster, as far as the node's outbound ports allow. Storage in the node's "
            "own region answers soonest.",
            ["--concurrency", str(wider)],
        )
    nearly_best = _NEARLY * best.files_per_second
    enough = min(trial.concurrency for trial in trials if trial.files_per_second > nearly_best)
    return Diagnosis(
        "network",
        f"More requests at once only made each slower, with none refused and CPU to spare: the "
        f"path to storage carries about {best.mib_per_second:,.1f} MiB/s. Use a node with a faster "
        "link, or shard across nodes.",
        ["--concurrency", str(2 * enough)],
    )


def _sustained(trials: list[Trial]) -> float | None:
    """The files a second that a limit allows, if one was met.

    That is the last trial without a disk, since an account lets a short burst through at first.
    """
    refused = sum(trial.throttled_share * trial.requests for trial in trials)
    if refused < max(3, 0.002 * sum(trial.requests for trial in trials)):  # only stray refusals
        return None
    return [trial for trial in trials if not trial.disk][-1].files_per_second


HEADER = (
    *("Writes to", "Concurrency", "Processes", "Files/s", "MiB/s"),
    *("p50 ms", "p90 ms", "p99 ms", "Throttled", "CPU"),
)


def row(trial: Trial) -> list[str]:
    rates = (trial.files_per_second, trial.mib_per_second, trial.p50_ms, trial.p90_ms, trial.p99_ms)
    return [
        "disk" if trial.disk else "nothing",
        str(trial.concurrency),
        str(trial.processes),
        *map(format_number, rates),
        f"{trial.throttled_share:.1%}",
        f"{trial.cpu_share:.0%}",
    ]


def conclusions(report: BenchReport) -> list[str]:
    bound = "about" if report.counted else "at least"
    lines = [
        f"Bottleneck: {report.bottleneck}. {report.explanation}",
        f"Suggested flags: {' '.join(report.suggested_flags) or 'none'}",
        f"The whole selection, {bound} {plural(report.files, 'file')} and "
        f"{format_size(report.bytes)}, would take {bound} "
        f"{format_duration(report.estimated_seconds)}.",
    ]
    if report.packing:
        lines.append(str(report.packing))
    if report.simulated:
        lines.append("These figures are the simulator's, on this machine. They are not Azure's.")
    return lines


def _page(report: BenchReport) -> bytes:
    best = _fastest(report.trials, disk=True)
    single = [trial for trial in report.trials if trial.processes == 1 and not trial.disk]
    settings = [
        f"{trial.concurrency} in {trial.processes}{', disk' if trial.disk else ''}"
        for trial in report.trials
    ]
    speeds = [trial.mib_per_second for trial in report.trials]
    widths, medians = [str(t.concurrency) for t in single], [t.p50_ms for t in single]
    summary = [
        ("Files/s to disk", f"{best.files_per_second:,.1f}"),
        ("MiB/s to disk", f"{best.mib_per_second:,.1f}"),
        ("Bottleneck", report.bottleneck),
        ("Whole selection", format_duration(report.estimated_seconds)),
    ]
    throughput = bar_chart(settings, speeds, "Requests at once, in so many processes", "MiB/s")
    latency = bar_chart(widths, medians, "Requests at once, in one process", "Median, in ms")
    return markup.page(
        "Throughput",
        markup.note(report.source),
        markup.figures(summary),
        *(markup.tag("p", line) for line in conclusions(report)),
        section("Throughput", throughput),
        section("Latency", latency),
        section("Trials", markup.table(HEADER, map(row, report.trials))),
    )
