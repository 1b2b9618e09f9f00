"""A version's labels that lie beside its data follow the data to another version."""

import contextlib

from stager.destination.folder import READY, Folder
from stager.destination.state import is_unchanged, read_only_records
from stager.errors import StagerError, UsageError
from stager.options import ConnectionOptions, DownloadOptions, Options, only
from stager.progress import log
from stager.selection.entry import Entry
from stager.sources.open_subset import open_subset
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.staging.pruning import names_within
from stager.staging.run import Scope, Staging
from stager.threads import in_thread


async def follow_version(
    session: Session, folder: Folder, before: str | None, now: str, options: Options, scope: Scope
) -> None:
    """`before` and `now` are what the folder held, and holds. If it fails, that is not ready."""
    if "/" in now or before == now:
        return
    version = before if before and "/" not in before else None  # no URL, and no labels
    try:
        await _replace_labels(session, folder, version, now, options, scope)
    except BaseException:
        with folder.writing():
            folder.remove(READY)
        raise


async def _replace_labels(
    session: Session, folder: Folder, before: str | None, now: str, options: Options, scope: Scope
) -> None:
    """Stage the labels of `now`, unless the folder's were chosen apart from its data, `before`."""
    plain = Options(DownloadOptions, {}).replace(**only(ConnectionOptions, vars(options)))

    async def labels_of(version: str | None) -> tuple[Subset, Entry] | None:
        with contextlib.suppress(UsageError):  # it has none, or is deleted
            subset = await open_subset(session, f"{version}/labels", plain)
            return subset, (await subset.all_entries())[0]
        return None

    held = await in_thread(_labels_in, folder, scope)
    if not held or ((new := await labels_of(now)) and new[1].md5 in held):
        return
    old = None
    with contextlib.suppress(StagerError):
        old = await labels_of(before) if before else None
    is_same_dataset = (before or "").partition(":")[0] == now.partition(":")[0]
    if not (new and (old[1].md5 in held if old else is_same_dataset)):
        log.warning(
            "The labels in %s/%s are not those of %s.", folder.path, min(held.values()), now
        )
        return
    subset, beside = new[0], Scope(inputs=scope.inputs, beside=True)
    parts = subset.engine, subset.store, await subset.request(), subset.entries()
    report = await Staging(*parts, folder, plain.replace(prune=options.prune), scope=beside).run()
    for failure in report.failures:
        raise StagerError(f"Could not replace the labels with those of {now}. {failure.detail}")
    if not options.prune:
        for path in set(held.values()) - {new[1].path}:
            log.warning("The labels of %s are %r, and %r has older ones.", now, new[1].path, path)


def _labels_in(folder: Folder, scope: Scope) -> dict[str, str]:
    """By MD5, those that are as stager wrote them, and that the run does not read."""
    read = names_within(folder, scope.inputs)
    found = (r for r in read_only_records(folder) if r.is_labels and r.written and not r.leftover)
    return {r.md5: r.path for r in found if r.path not in read and is_unchanged(folder, r)}
