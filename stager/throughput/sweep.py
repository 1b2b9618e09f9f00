"""One run of `bench`: which trials to make, within a budget of time and bytes."""

import math
import os
from time import monotonic

from stager.engine.pacer import Pacer
from stager.errors import UsageError
from stager.option_parsing import Options
from stager.progress import Progress
from stager.publishing.packs import Packing, would_pack
from stager.sources.subset import Subset
from stager.threads import usable_cores
from stager.throughput.diagnosis import diagnose, fastest
from stager.throughput.results import BenchReport, Trial
from stager.throughput.trial import Bench, Sample, Setting, draw_sample
from stager.units import MIB

_SAMPLING_SHARE = 0.2
_SHORTEST_TRIAL = 0.2
_SET_UP_SHARE = 0.2  # of a trial's time, kept for starting workers and clearing the disk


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
