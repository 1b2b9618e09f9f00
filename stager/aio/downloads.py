"""`download` and `verify`."""

import contextlib
import os
from dataclasses import replace
from typing import Unpack

from stager.destination.folder import Folder
from stager.files import Place, local_path, steady_path
from stager.node.download_job import rehearse, stage
from stager.node.refusals import dests_of_download, recording_refusal
from stager.options import DownloadOptions, Options, RunOptions
from stager.progress import reporting
from stager.staging.report import Report
from stager.staging.verification import Verification, VerifyReport
from stager.threads import deadline


async def download(source: Place, dest: Place, **keywords: Unpack[DownloadOptions]) -> Report:
    """Stage the selected files of `source` at `dest/name`, skipping those already right.

    `files` is a list file or any iterable of names; the other options are named after the
    command's flags. Files that fail are in the report, and the rest are staged. What ends the
    whole download raises a `StagerError`. When several ranks ask for the same, one does the work
    and all get its outcome. With `dry_run` nothing is changed, and the report is a `Preview`.
    With `switch`, `dest` is a symlink that moves once the new content is whole.
    """
    dests = dests_of_download(source, dest, dry_run=bool(keywords.get("dry_run")))
    async with recording_refusal(lambda: dests):
        options = Options(DownloadOptions, keywords)
    return await (rehearse if options.dry_run else stage)(source, dest, options)


async def verify(dest: Place, **keywords: Unpack[RunOptions]) -> VerifyReport:
    """Recheck the files that stager put in `dest`, offline.

    Those that fail are in the report. The folder is then no longer ready, and the next download
    fetches them again.
    """
    options = Options(RunOptions, keywords)
    path = local_path(dest, "DEST must be the local folder that a download filled.")
    with contextlib.closing(Folder(steady_path(path), create=False)) as folder:
        verification = Verification(folder)
        async with deadline(options.timeout), reporting(options.progress, verification.progress):
            return replace(await verification.run(), dest=os.path.abspath(path))
