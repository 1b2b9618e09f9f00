"""`checkpoint save`, `restore` and `list`."""

from typing import Unpack, cast

from stager.errors import StagerError
from stager.files import Place
from stager.node.download_job import run_job
from stager.node.refusals import recording_refusal
from stager.node.restore_job import RestoreJob, RestoreReport
from stager.options import ListCheckpointsOptions, Options, RestoreOptions, SaveOptions
from stager.publishing.checkpoints import Checkpoint, Records
from stager.publishing.saving import LocalCheckpoint, SaveReport, save
from stager.sources.session import Session
from stager.threads import deadline, in_thread
from stager.units import plural


async def save_checkpoint(folder: Place, url: Place, **keywords: Unpack[SaveOptions]) -> SaveReport:
    """Store `folder` under `url` as a checkpoint, named after the folder.

    With `shard`, each node saves its own files, and the checkpoint exists once all have. If any
    file cannot be saved or changes meanwhile, it raises a `StagerError`, and nothing is replaced.
    """
    options = Options(SaveOptions, keywords)
    return await save(await in_thread(LocalCheckpoint, folder, options), url, options)


async def restore_checkpoint(
    url: Place, dest: Place, **keywords: Unpack[RestoreOptions]
) -> RestoreReport:
    """Put the files of the newest whole checkpoint in `dest`, and leave none of another there.

    The report is a download's, with the checkpoint's `name`, which is None if `if_any` found none.
    If any file fails it raises a `StagerError`, since a part of a checkpoint is of no use.
    """
    async with recording_refusal(lambda: [dest]):
        job = RestoreJob(url, dest, dict(keywords))
        session = Session(job.options)
    report = await run_job(job, session, job.options)
    if report.failed:
        first = report.failures[0]
        error = StagerError(
            f"{report.dest} is not restored: {plural(report.failed, 'file')} failed, such as "
            f"{first.path!r}. {first.detail} Run it again, or choose another one with --name."
        )
        error.report = report
        raise error
    return cast("RestoreReport", report)


async def list_checkpoints(
    url: Place, **keywords: Unpack[ListCheckpointsOptions]
) -> list[Checkpoint]:
    """The whole checkpoints under `url`. The newest is the last."""
    options = Options(ListCheckpointsOptions, keywords)
    async with deadline(options.timeout), Session(options) as session:
        records = await Records.open(session, url)
        return [records.describe(*found) async for found in records.whole()][::-1]
