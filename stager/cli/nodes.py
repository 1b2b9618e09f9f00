"""`stager status`, `cache`, `hook`, `wait`, `recipe`, `doctor`, `bench` and `demo`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import stager
from stager.cli.output import Output, say
from stager.cli.parsing import command
from stager.cli.summaries import (
    aligned,
    download_summary,
    files_of,
    restore_summary,
)
from stager.options import (
    BenchOptions,
    CacheDirOptions,
    CacheOptions,
    DoctorOptions,
    HookOptions,
    ProgressOptions,
    RecipeOptions,
    WaitOptions,
)
from stager.units import format_duration, format_size, plural

if TYPE_CHECKING:
    from stager.destination.mount_status import MountStatus
    from stager.engine.activity import Job

Config = Annotated[
    str, Argument(metavar="CONFIG.toml", help="The datasets, one [[dataset]] table for each.")
]
_ADVICE = {
    "dead": "It shows no files. Mount it again, or run `stager unmount` on it.",
    "unresponsive": "Its process does not answer. It may have been stopped.",
    "private": "Only the user who mounted it may look inside.",
}


@command("status", CacheDirOptions)
def status(
    prometheus: Annotated[
        bool, Option("--prometheus", help="Print gauges for node_exporter, and exit with 0.")
    ] = False,
    **options: Any,
) -> Output:
    """Show running transfers, mounts and caches.

    The exit code is 1 if a job has died, does not answer, or is stalled.
    """
    node = stager.status(**options)
    if prometheus:
        return Output(node, node.as_prometheus(), verbatim=True)
    parts = [_job(job, node.mount_of(job)) for job in node.jobs] or ["Nothing is running."]
    text = "\n".join([*parts, *map(_cache, node.caches)])
    return Output(node, text, exit_code=0 if node.is_healthy else 1)


@command("cache list", CacheDirOptions)
def list_cache(**options: Any) -> Output:
    """Show how much the cache holds, and how much of that could be freed."""
    report = stager.list_cache(**options)
    return Output(report, _cache(report))


@command("cache clean", CacheOptions)
def clean(**options: Any) -> Output:
    """Remove the cache's files that nothing is using.

    With --cache-size, only what is over that size is removed.
    """
    report = stager.clean_cache(**options)
    summary = f"Freed {format_size(report.freed_bytes)}."
    return Output(report, _cache(report), summary)


def _job(job: "Job", mount: "MountStatus | None") -> str:
    if job.mode != "mount":
        left = "" if job.files_left is None else f", {job.files_left:,} left"
        failed = f", {job.failed:,} failed" if job.failed else ""
        lines = [
            f"From {job.source}, by process {job.pid}",
            f"{plural(job.files, 'file')} done ({format_size(job.bytes)}){left}{failed}",
        ]
    else:
        lines = _mount_lines(mount) if mount else [_ADVICE.get(job.state, "It is not mounted yet.")]
    if job.mode != "mount" and job.state == "dead":
        lines.append("It was killed. Run the same command again to finish it.")
    elif job.mode != "mount" or mount:
        lines.append(
            f"{format_size(job.bytes_per_second)}/s, {plural(job.in_flight, 'request')} in flight, "
            f"{job.throttled_share:.0%} throttled"
        )
    if job.stuck and not mount:
        lines.append(f"Stuck for {format_duration(job.stuck_seconds)}. {job.stuck}")
    return "\n  ".join([f"{job.mode.capitalize()} {job.dest}: {job.state}", *lines])


def _mount_lines(mount: "MountStatus") -> list[str]:
    lines = [f"{files_of(mount.present, mount.bytes)} of {mount.dataset or mount.source}"]
    if mount.is_stalled:
        waiting = plural(mount.waiting, "read")
        lines.append(
            f"{waiting} waiting, for up to {mount.waited_seconds:.0f} s. {mount.waiting_for}"
        )
    if mount.fill == "bound":
        lines.append("Filled: reads go straight to the disk")
    elif reads := mount.hits + mount.misses:
        lines.append(
            f"Hit rate {mount.hits / reads:.0%} of {plural(reads, 'read')}, "
            f"{format_size(mount.fetched_bytes)} fetched"
        )
    if mount.fill_error:
        lines.append(f"Fill failed. {mount.fill_error}")
    elif mount.fill != "bound" and (mount.fill != "off" or mount.filled):
        lines.append(f"Fill {mount.filled * 100 // max(1, mount.files)}%")
    if mount.failed:
        see = f": see {mount.log}" if mount.log else ""
        lines.append(f"{plural(mount.failed, 'name')} cannot be read{see}")
    return lines


def _cache(report: "stager.CacheReport") -> str:
    if report.limit is None and not report.bytes:
        return f"Cache {report.cache_dir}: empty"
    limit = f", default limit {format_size(report.limit)}" if report.limit else ""
    in_use = report.bytes - report.idle_bytes - report.linked_bytes
    return (
        f"Cache {report.cache_dir}: {format_size(report.bytes)} in {plural(report.files, 'file')}"
        f"{limit}\n"
        f"  {format_size(report.idle_bytes)} idle, {format_size(in_use)} in use, "
        f"{format_size(report.linked_bytes)} shared with folders"
    )


@command("hook", HookOptions)
def hook(config: Config, **options: Any) -> Output:
    """Download, mount or restore every dataset in a config.

    Made for a node's start-up: it is safe at every boot, and from every rank at once.
    """
    try:
        report = stager.hook(config, **options)
    except stager.StagerError as error:
        if error.report and (summary := _hook_summary(error.report)):
            say(summary)
        raise
    return Output(report, summary=_hook_summary(report), exit_code=report.exit_code)


def _hook_summary(report: "stager.HookReport") -> str:
    return "\n".join(_dataset_line(dataset) for dataset in report.datasets if not dataset.error)


def _dataset_line(dataset: "stager.DatasetOutcome") -> str:
    if isinstance(dataset.report, stager.RestoreReport):
        return restore_summary(dataset.report)
    if dataset.report:
        return download_summary(dataset.report)
    if dataset.state == "checked":
        return f"{dataset.dest} can be written, and its source can be read."
    files = plural(dataset.files, "file")
    return f"Mounted {files} at {dataset.dest}{_missing_note(dataset.missing)}."


@command("wait", WaitOptions)
def wait(
    dest: Annotated[
        list[str],
        Argument(metavar="DEST...", help="Folders being staged, mount points, or a hook's config."),
    ],
    **options: Any,
) -> Output:
    """Block until every folder is ready.

    If the run that stages one fails, this ends with the same exit code.
    """
    ready = stager.wait(dest, **options)
    lines = [f"{each.dest} is ready{_missing_note(each.missing)}." for each in ready.datasets]
    return Output(ready, summary="\n".join(lines))


def _missing_note(missing: int) -> str:
    return f", with {plural(missing, 'name')} missing" if missing else ""


@command("recipe", RecipeOptions)
def recipe(
    kind: Annotated[
        str, Argument(metavar="KIND", help="systemd, cloud-init, kubernetes, slurm or azureml.")
    ],
    config: Config,
    **options: Any,
) -> Output:
    """Print a file that runs the hook on a platform."""
    made = stager.recipe(kind, config, **options)
    return Output(made, made.text, verbatim=True)


@command("doctor", DoctorOptions)
def doctor(
    source: Annotated[
        str | None, Argument(metavar="[SOURCE]", help="Leave it out to check only this machine.")
    ] = None,
    **options: Any,
) -> Output:
    """Check the network, the credential and this machine."""
    report = stager.doctor(source, **options)
    return Output(report, str(report), exit_code=report.exit_code)


@command("bench", BenchOptions)
def bench(
    source: Annotated[
        str | None,
        Argument(metavar="SOURCE", help="As for download. Leave it out with --simulate."),
    ] = None,
    **options: Any,
) -> Output:
    """Measure download throughput, and name the bottleneck."""
    import textwrap

    from stager.diagnostics.bench import HEADER, conclusions, row

    report = stager.bench(source, **options)
    table = aligned([HEADER, *map(row, report.trials)], str.rjust)
    notes = [textwrap.fill(line, len(table[0])) for line in conclusions(report)]
    return Output(report, "\n".join([*table, "", *notes]))


@command("demo", ProgressOptions)
def demo() -> Output:
    """See a download at work, with no account."""
    from stager.diagnostics.demo import LABELLED, PHOTOS, REQUEST_LIMIT

    say(
        f"A simulated container holds {PHOTOS:,} photos, and refuses more than {REQUEST_LIMIT} "
        f"requests a second.\nStaging the {LABELLED:,} that a labels CSV names...\n"
    )
    report = stager.demo()
    summary = (
        f"{download_summary(report)}\n\nThen they were packed with `stager publish --pack`, and "
        f"staged again: {report.packed_requests:,} requests in place of {report.requests:,}, "
        f"in {format_duration(report.packed_seconds)}.\n"
        "Every byte was checked, and the folder removed.\n\n"
        "On your own data:\n\n"
        '  stager download "https://ACCOUNT.blob.core.windows.net/CONTAINER/PREFIX?SAS" photos '
        "--files labels.csv"
    )
    return Output(report, summary=summary)
