"""A version's labels that lie beside its data follow the data to another version."""

from stager.destination.folder import Folder
from stager.destination.state import read_only_records
from stager.errors import StagerError, UsageError
from stager.options import ConnectionOptions, DownloadOptions, Options, only
from stager.progress import log
from stager.selection.entry import Entry
from stager.sources.session import Session
from stager.staging.pruning import names_within
from stager.staging.reuse import matching_file
from stager.staging.run import Scope, Staging
from stager.threads import in_thread


async def follow_version(
    session: Session, folder: Folder, before: str, now: str, options: Options, scope: Scope
) -> None:
    """Stage the labels of `now`, if the folder has those of `before`. Both are like NAME:3."""
    plain = Options(DownloadOptions, {}).replace(**only(ConnectionOptions, vars(options)))
    try:
        (old,) = await (await session.open_subset(f"{before}/labels", plain)).all_entries()
    except UsageError:  # it has none, or is not in this registry
        return
    if old.path in names_within(folder, scope.inputs) or not await in_thread(_holds, folder, old):
        return
    try:
        subset = await session.open_subset(f"{now}/labels", plain)
    except UsageError as error:
        log.warning("%s/%s still has the labels of %s. %s", folder.path, old.path, before, error)
        return
    parts = subset.engine, subset.store, await subset.request(), subset.entries()
    beside = Scope(inputs=scope.inputs, beside=True)
    report = await Staging(*parts, folder, plain.replace(prune=options.prune), scope=beside).run()
    for failure in report.failures:
        raise StagerError(f"Could not replace the labels with those of {now}. {failure.detail}")


def _holds(folder: Folder, labels: Entry) -> bool:
    if not matching_file(folder, labels):
        return False
    return any(
        r.path == labels.path and r.is_labels and r.written for r in read_only_records(folder)
    )
