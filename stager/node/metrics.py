"""Prometheus gauges, for `stager status` and for a hook's file."""

import time
from collections.abc import Iterable, Mapping

from stager.engine.activity import Job
from stager.reading.fuse.status import MountStatus

Gauges = dict[str, float | None]

_MEANINGS = {
    "ready": "Whether the dataset is ready.",
    "running": "Whether it is being worked on.",
    "dead": "Whether its process was killed.",
    "exit_code": "How its run ended.",
    "files": "Files staged, skipped or failed.",
    "files_left": "Files still to do.",
    "transferred_bytes": "Bytes that the run transferred.",
    "bytes_per_second": "The rate of the last seconds.",
    "failed_files": "Files that failed.",
    "missing_files": "Names that do not exist, and are allowed not to.",
    "requests": "Requests that the run made.",
    "requests_in_flight": "Requests under way.",
    "throttled_requests": "Requests throttled.",
    "throttled_ratio": "The share of requests that were throttled.",
    "stuck_seconds": "For how long the slowest request or read has been held up.",
    "duration_seconds": "How long the run took.",
    "cache_hits": "Reads of a mount that did not wait for storage.",
    "cache_misses": "Reads of a mount that waited for storage.",
    "filled_files": "Files that a mount's fill has dealt with.",
    "unreadable_files": "Files that a mount failed to read.",
    "updated_timestamp_seconds": "When this was written.",
}


def job_of_mount(dest: str, health: str, mount: MountStatus | None) -> Job:
    if mount is None:
        return Job(mode="mount", dest=dest, state=health)
    return Job(
        mode="mount",
        dest=dest,
        source=mount.dataset or mount.source,
        pid=mount.pid,
        state=health,
        files=mount.present,
        files_left=None if mount.fill == "off" else max(0, mount.files - mount.filled),
        failed=mount.failed,
        bytes=mount.fetched_bytes,
        bytes_per_second=mount.bytes_per_second,
        requests=mount.requests,
        throttled=mount.throttled,
        in_flight=mount.in_flight,
        stuck=mount.waiting_for if mount.is_stalled else None,
        stuck_seconds=mount.waited_seconds if mount.is_stalled else 0,
        updated_at=time.time(),
    )


def gauges_of(job: Job, mount: MountStatus | None) -> Gauges:
    gauges: Gauges = {
        "running": int(job.state != "dead"),
        "dead": int(job.state == "dead"),
        "files": job.files,
        "files_left": job.files_left,
        "transferred_bytes": job.bytes,
        "bytes_per_second": job.bytes_per_second,
        "failed_files": job.failed,
        "requests": job.requests,
        "requests_in_flight": job.in_flight,
        "throttled_requests": job.throttled,
        "throttled_ratio": job.throttled_share,
        "stuck_seconds": job.stuck_seconds,
        "updated_timestamp_seconds": round(time.time()),
    }
    if mount:
        gauges |= {"cache_hits": mount.hits, "cache_misses": mount.misses}
        gauges |= {"filled_files": mount.filled, "unreadable_files": mount.failed}
    return gauges


def exposition(rows: Iterable[tuple[Mapping[str, object], Gauges]]) -> str:
    """Each row has labels and values. Of rows with equal labels only the last may be shown."""
    series = {",".join(map(_label, labels.items())): gauges for labels, gauges in rows}
    lines = []
    for name, meaning in _MEANINGS.items():
        lines += [f"# HELP stager_{name} {meaning}\n", f"# TYPE stager_{name} gauge\n"]
        for labels, gauges in series.items():
            if (value := gauges.get(name)) is not None:
                lines.append(f"stager_{name}{{{labels}}} {value}\n")
    return "".join(lines)


def _label(pair: tuple[str, object]) -> str:
    text = str(pair[1]).encode(errors="replace").decode()
    text = text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{pair[0]}="{text}"'
