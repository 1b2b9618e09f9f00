"""`bench`: which trials to make within a budget, what they show, and how that is reported."""

import math
import os
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from stager.diagnostics.markup import (
    bar_chart,
    figures,
    format_number,
    line_chart,
    note,
    page,
    section,
    table,
    tag,
)
from stager.diagnostics.trial import Bench, Sample, Setting, Trial, draw_sample
from stager.engine.pacer import DEFAULT_CONCURRENCY, Pacer
from stager.errors import UsageError
from stager.formats import Result
from stager.options import Options
from stager.progress import Progress
from stager.publishing.packs import Packing, would_pack
from stager.sources.subset import Subset
from stager.threads import usable_cores
from stager.units import MIB, format_duration, format_size, plural

_SAMPLING_SHARE = 0.2
_SHORTEST_TRIAL = 0.2
_SET_UP_SHARE = 0.2  # of a trial's time, kept for starting workers and clearing the disk

_BUSY = 0.85
_CLEARLY_SLOWER = 0.6
_REFUSALS_OF_A_LIMIT = 3
_SHARE_OF_A_LIMIT = 0.002
_HEADROOM = 0.8  # of an account's limit, to leave the rest to its other users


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


class Measurement:
    def __init__(self, options: Options) -> None:
        if options.max_bytes < MIB:
            raise UsageError("--max-bytes is too small to measure with. Allow 1M or more.")
        if not os.path.isdir(options.dest):
            raise UsageError(
                f"There is no folder {options.dest}. Give --dest one on the disk to stage to."
            )
        self._options = options
        self._started = monotonic()
        self._end = self._started + options.seconds
        self._bench: Bench | None = None

    def progress(self) -> Progress:
        if (bench := self._bench) is None:
            return Progress(state="sampling")
        detail = f"about {max(0, self._end - monotonic()):.0f} s left"
        return Progress(files=bench.requests, bytes=bench.moved, state="measuring", detail=detail)

    async def run(self, subset: Subset) -> BenchReport:
        options, pacer = self._options, subset.engine.gate.pacer
        sample = await draw_sample(subset, options.seconds * _SAMPLING_SHARE)
        budget = options.max_bytes - len(sample.entries)
        self._bench = Bench(subset, sample, os.fspath(options.dest), options.checksum, budget)
        trials = await _sweep(self._bench, self._end)
        verdict = diagnose(
            trials,
            capped=_is_capped(pacer, fastest(trials, disk=False)),
            on_bandwidth=pacer.bytes.rate < math.inf and not options.max_bandwidth,
            checksum=options.checksum,
        )
        return BenchReport(
            source=subset.store.url,
            simulated=options.simulate,
            bottleneck=verdict.bottleneck,
            explanation=verdict.explanation,
            suggested_flags=verdict.flags,
            files=sample.files,
            bytes=sample.bytes,
            counted=sample.counted,
            estimated_seconds=round(sample.seconds_at(fastest(trials, disk=True)), 1),
            seconds=round(monotonic() - self._started, 1),
            packing=_packing(sample),
            trials=trials,
        )


def _packing(sample: Sample) -> Packing | None:
    small = [entry.size or 0 for entry in sample.entries if would_pack(entry)]
    scale = sample.files / len(sample.entries)
    return Packing.of(round(len(small) * scale), round(sum(small) * scale))


def _is_capped(pacer: Pacer, best: Trial) -> bool:
    return (
        best.requests_per_second > 0.8 * pacer.requests.rate
        or best.mib_per_second * MIB > 0.8 * pacer.bytes.rate
    )


async def _sweep(bench: Bench, end: float) -> list[Trial]:
    """Concurrency first, then processes at the best of it, then the disk. `end` is monotonic."""
    cap = bench.subset.engine.gate.pacer.concurrency
    widths = sorted({max(1, cap // divisor) for divisor in (64, 16, 4, 1)})
    cores = usable_cores() if bench.subset.store.in_worker else 1
    counts = sorted({min(cores, count) for count in (2, 6, 16)} - {1})
    planned = len(widths) + len(counts) + 2
    trials: list[Trial] = []

    async def run(setting: Setting) -> None:
        left = planned - len(trials)
        seconds = max(_SHORTEST_TRIAL, (end - monotonic()) / left * (1 - _SET_UP_SHARE))
        trials.append(await bench.run(setting, seconds, bench.bytes_left // left))

    for width in widths:
        await run(Setting(width))
    for count in counts:
        await run(Setting(cap, count))
    best = max(trials, key=lambda trial: trial.files_per_second)
    await run(Setting(best.concurrency, best.processes, disk=True))
    # A disk takes CPU too, so another count of processes may suit it better.
    other = 1 if best.processes > 1 else max(counts, default=1)
    await run(Setting(cap, other, disk=True))
    return trials


class Diagnosis(NamedTuple):
    bottleneck: str
    explanation: str
    flags: list[str]


def fastest(trials: list[Trial], *, disk: bool) -> Trial:
    return max((t for t in trials if t.disk == disk), key=lambda t: t.files_per_second)


def diagnose(trials: list[Trial], *, capped: bool, on_bandwidth: bool, checksum: bool) -> Diagnosis:
    """`capped`: the user's own rate held requests back. `on_bandwidth`: refusals named bytes."""
    best, written = fastest(trials, disk=False), fastest(trials, disk=True)
    single = [trial for trial in trials if trial.processes == 1 and not trial.disk]
    narrowest, widest = single[0], single[-1]

    sustained = _sustained(trials)
    delivered = sustained or best.files_per_second
    if written.files_per_second < _CLEARLY_SLOWER * delivered and not _is_busy(written):
        return Diagnosis(
            "disk",
            f"Storage delivered {best.mib_per_second:,.1f} MiB/s, but only "
            f"{written.mib_per_second:,.1f} MiB/s reached the disk. Stage to local NVMe or tmpfs.",
            [],
        )
    if sustained:
        if on_bandwidth:
            limit = f"{written.mib_per_second:,.1f} MiB/s"
            flags = ["--max-bandwidth", f"{max(1, _HEADROOM * written.mib_per_second):.0f}M"]
        else:
            limit = f"{written.requests_per_second:,.0f} requests/s"
            flags = ["--max-requests", f"{max(1, _HEADROOM * written.requests_per_second):.0f}"]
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
    if _is_busy(written) or _is_busy(best) or _is_busy(widest):
        explanation = (
            "stager's event loops were busy, or waiting for a core. Give it more free cores"
            + (
                "; --no-checksum saves the hashing, at the price of that check."
                if checksum
                else "."
            )
        )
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
    enough = min(t.concurrency for t in trials if t.files_per_second > 0.8 * best.files_per_second)
    return Diagnosis(
        "network",
        f"More requests at once only made each slower, with none refused and CPU to spare: the "
        f"path to storage carries about {best.mib_per_second:,.1f} MiB/s. Use a node with a faster "
        "link, or shard across nodes.",
        ["--concurrency", str(2 * enough)],
    )


def _is_busy(trial: Trial) -> bool:
    return trial.cpu_share >= _BUSY


def _sustained(trials: list[Trial]) -> float | None:
    """The files a second that a limit allows, if one was met. Early trials enjoy a burst."""
    refused = sum(trial.throttled_share * trial.requests for trial in trials)
    if refused < max(_REFUSALS_OF_A_LIMIT, _SHARE_OF_A_LIMIT * sum(t.requests for t in trials)):
        return None
    return [trial for trial in trials if not trial.disk][-1].files_per_second


def bench_page(report: BenchReport) -> bytes:
    best = fastest(report.trials, disk=True)
    single = [trial for trial in report.trials if trial.processes == 1 and not trial.disk]
    settings = [
        f"{trial.concurrency} in {trial.processes}{', disk' if trial.disk else ''}"
        for trial in report.trials
    ]
    return page(
        "Throughput",
        note(report.source),
        figures(
            [
                ("Files/s to disk", f"{best.files_per_second:,.1f}"),
                ("MiB/s to disk", f"{best.mib_per_second:,.1f}"),
                ("Bottleneck", report.bottleneck),
                ("Whole selection", format_duration(report.estimated_seconds)),
            ]
        ),
        *(tag("p", line) for line in conclusions(report)),
        section(
            "Throughput",
            bar_chart(
                settings,
                [trial.mib_per_second for trial in report.trials],
                "Requests at once, in so many processes",
                "MiB/s",
            ),
        ),
        section(
            "Latency",
            line_chart(
                [str(trial.concurrency) for trial in single],
                {
                    "p99": [trial.p99_ms for trial in single],
                    "p90": [trial.p90_ms for trial in single],
                    "p50": [trial.p50_ms for trial in single],
                },
                "Requests at once, in one process",
                "Milliseconds",
            ),
        ),
        section("Trials", table(HEADER, map(row, report.trials))),
    )
