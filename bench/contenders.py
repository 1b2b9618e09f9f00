"""Who runs in the download race, and with which settings."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bench.server import CONTAINER
from bench.tools import find


@dataclass(frozen=True)
class Job:
    url: str
    list_file: Path
    dest: Path
    in_flight: int
    md5: bool
    cores: int = 1


@dataclass(frozen=True)
class Contender:
    label: str
    software: str
    """The package or program whose version is recorded."""
    command: Callable[[Job], list[object]]
    is_peer: bool = False
    checks_md5: bool = True
    most_files: Mapping[str, int] = field(default_factory=dict)
    """By workload, where the whole list would take too long."""


def _stager(job: Job, flags: Sequence[str] = ()) -> list[object]:
    return [find("stager"), "download", job.url, job.dest, "--files", job.list_file, *flags]


def _stager_with_cache(job: Job) -> list[object]:
    return _stager(job, ["--cache-dir", str(job.list_file.with_name("cache"))])


def _stager_on_each_core(job: Job) -> list[object]:
    return _stager(job, ["--processes", str(job.cores)])


def _script(module: str, job: Job) -> list[object]:
    arguments = [job.url, job.list_file, job.dest, job.in_flight]
    return [sys.executable, "-m", f"bench.clients.{module}", *arguments]


def _rclone(job: Job) -> list[object]:
    return [
        *(find("rclone"), "copy", f":azureblob:{CONTAINER}", job.dest),
        *("--azureblob-sas-url", job.url, "--config", "/dev/null"),
        *("--files-from-raw", job.list_file, "--no-traverse", "--no-check-dest"),
        *("--checkers", job.in_flight, "--transfers", job.in_flight),
        # rclone does not check the MD5 of a file that it fetched in ranges.
        *(["--multi-thread-streams", 0] if job.md5 else []),
    ]


def _azcopy(job: Job) -> list[object]:
    return [
        *("env", f"AZCOPY_CONCURRENCY_VALUE={job.in_flight}"),
        *(find("azcopy"), "copy", job.url, job.dest, "--list-of-files", job.list_file),
        *("--from-to", "BlobLocal", "--as-subdir=false", "--check-length=false"),
        *("--log-level", "ERROR", "--skip-version-check"),
    ]


CONTENDERS = {
    "stager": Contender("stager", "stager", _stager),
    "stager-cache": Contender("stager, filling a cache", "stager", _stager_with_cache),
    "stager-fixed": Contender("stager, a process for each core", "stager", _stager_on_each_core),
    # A loop over stager's HTTP libraries, with no retries, checks or state.
    "bare": Contender("bare loop", "aiofastnet", partial(_script, "bare_loop"), checks_md5=False),
    "obstore": Contender(
        "obstore", "obstore", partial(_script, "with_obstore"), is_peer=True, checks_md5=False
    ),
    "rclone": Contender("rclone", "rclone", _rclone, is_peer=True),
    # Given a list, AzCopy asks about the names one at a time: some 20 files/s at 20 ms.
    # It notices that it is done only every 2 s, so a much shorter list would be unfair to it.
    "azcopy": Contender(
        "AzCopy",
        "azcopy",
        _azcopy,
        is_peer=True,
        most_files={"tiny": 6_000, "images": 200, "photos": 200},
    ),
}
