"""The results of `manifest`, `inspect` and `verify`, in words."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from stager.cli.summaries import failure_lines
from stager.units import format_duration, format_size, plural

if TYPE_CHECKING:
    from stager import Failure
    from stager.aio.pinning import ManifestReport


def manifest_summary(report: "ManifestReport") -> str:
    lines = [
        f"Pinned {plural(report.files, 'file')} ({format_size(report.bytes)}, "
        f"{plural(report.slices, 'slice')}) in {report.path}.",
        f"Digest {report.digest}.",
        f"{format_duration(report.seconds)}, {plural(report.requests, 'request')}.",
        *_failures(report.failures, "The manifest leaves them out."),
    ]
    if report.path is None:
        lines[:2] = ["No file could be pinned, so no manifest was written."]
    return "\n".join(lines)


def _failures(failures: Sequence["Failure"], consequence: str) -> Iterator[str]:
    if failures:
        yield from failure_lines(failures)
        yield f"{consequence} --json lists them all."
