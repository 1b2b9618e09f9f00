"""A run that is refused before it reaches DEST leaves it not ready, as any other failure does.

Otherwise a job that waits for DEST would train on what the folder held before.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence

from stager.destination.folder import LOCK, home_of, is_switched
from stager.errors import StagerError, UsageError
from stager.files import local_path
from stager.linux import with_umask
from stager.node.ranks import SharedRun
from stager.threads import in_thread
from stager.units import MIB

_LOCK_SECONDS = 1.0  # a run that holds the folder for longer decides about it
_TEXT_VALUE = r"""\s*=\s*(?:"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""


@contextlib.asynccontextmanager
async def recording_refusal(
    dests: Callable[[], Iterable[object]], *, mounts: bool = False
) -> AsyncIterator[None]:
    """For code that runs before any of the folders is taken."""
    try:
        yield
    except StagerError as error:
        await record_refusal(dests(), error, mounts=mounts)
        raise


async def record_refusal(
    dests: Iterable[object], error: StagerError, *, mounts: bool = False
) -> None:
    """Only in folders that stager has used, or in an empty mount point: DEST may be mistaken."""
    from stager.reading.fuse.status import hold_mount

    for dest in dests:
        with contextlib.suppress(StagerError, OSError):
            if await in_thread(hold_mount, path := local_path(dest, ""), error):
                continue
            if is_switched(path):  # its content stays served
                path = home_of(path)
            if os.path.isfile(os.path.join(path, LOCK)) or (mounts and not os.listdir(path)):
                await _fail_in(path, error)


async def _fail_in(dest: str, error: StagerError) -> None:
    run = SharedRun(dest, arguments="")
    try:
        async with asyncio.timeout(_LOCK_SECONDS):
            await run.lock()
    finally:
        run.finish(None, error)


def dests_of_download(source: object, dest: object, *, dry_run: bool) -> list[object]:
    """Neither a dry run nor a version's labels have a bearing on what DEST is ready for."""
    return [] if dry_run or re.search(r":[^/]+/labels$", str(source)) else [dest]


@contextlib.asynccontextmanager
async def recording_refused_hook(config: object, *, check: bool = False) -> AsyncIterator[None]:
    try:
        yield
    except StagerError as error:
        if not check:
            await _record_refused_hook(config, error)
        raise


async def _record_refused_hook(config: object, error: StagerError) -> None:
    """Its keys are found in the text, since it may be no valid TOML."""
    import tomllib

    from stager.node.config import STATUS_FILES, UMASK_PATTERN
    from stager.node.hook_report import DatasetOutcome, HookReport, StatusFiles, failed_with
    from stager.node.readiness import is_mounted

    try:
        if not os.path.isfile(path := os.path.abspath(local_path(config, ""))):
            return
        with open(path, encoding="utf-8", errors="replace") as file:
            text = file.read(MIB)
    except (OSError, UsageError):
        return

    def values(key: str) -> Iterator[str]:
        for pair in re.findall(rf"(?m)^[^#\n]*?\b({key.replace('_', '[_-]')}{_TEXT_VALUE})", text):
            with contextlib.suppress(ValueError):
                yield from tomllib.loads(pair).values()

    def paths(key: str) -> list[str]:
        found = map(os.path.expanduser, values(key))
        return [os.path.normpath(os.path.join(os.path.dirname(path), each)) for each in found]

    dests = paths("dest")
    files = {key: file for key in STATUS_FILES for file in paths(key) if os.path.isfile(file)}
    with with_umask(next((v for v in values("umask") if re.fullmatch(UMASK_PATTERN, v)), None)):
        await record_refusal(dests, error)
        if dests and files:
            modes = {dest: "mount" if is_mounted(dest) else "download" for dest in dests}
            outcomes = (DatasetOutcome(dest=dest, mode=mode) for dest, mode in modes.items())
            StatusFiles(files).write(HookReport([failed_with(each, error) for each in outcomes]))


def record_refused_command(command: str, arguments: Sequence[str]) -> None:
    """For a command line that never reached the library.

    `arguments` are its words without the known flags, so a mistyped flag and its value may be
    among them.
    """
    plain = [word for word in arguments if not word.startswith("-")]
    count = 1 if command == "hook" else 2
    meant = plain[:count] if plain[:count] == list(arguments[:count]) else plain[-count:]
    if len(meant) < count:
        return
    is_no_dest = command != "hook" and (os.path.isfile(meant[-1]) or "://" in meant[-1])
    if is_no_dest and plain == list(arguments):  # the shell has expanded a glob
        meant = plain[-count:]
    is_trial = any(re.match(r"--?(dry|n$)", word) for word in arguments)  # a mistyped --dry-run
    error = UsageError(f"The last {command} for this folder had a wrong flag. Correct it.")
    if command != "hook":
        dests = dests_of_download(*meant, dry_run=is_trial)
        asyncio.run(record_refusal(dests, error, mounts=command == "mount"))
    elif not is_trial:
        asyncio.run(_record_refused_hook(meant[0], error))
