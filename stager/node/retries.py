"""A download whose list is the folder's own failures continues the request that left them."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from itertools import chain
from typing import Any, NamedTuple

from stager.destination.folder import Folder
from stager.destination.journal import UNTRUSTED
from stager.destination.ready import read_ready
from stager.destination.state import is_unchanged, read_only_records
from stager.errors import StagerError, UsageError
from stager.files import Place
from stager.lists import ListBase, Pattern
from stager.node.ranks import RunStatus, read_statuses
from stager.options import ListFiles, Options
from stager.progress import log
from stager.selection.entry import Entry, mark_problems
from stager.selection.selection import Selection
from stager.sources.listing import Batches
from stager.sources.name_lists import ExactNames, NameList
from stager.sources.open_subset import open_subset
from stager.sources.request import (
    Requested,
    Source,
    local_inputs,
    recorded_selection,
    selection_from,
)
from stager.sources.session import Session
from stager.sources.staged import has_records
from stager.sources.subset import Subset
from stager.staging import markers
from stager.staging.markers import Unfinished
from stager.staging.report import Tally, Totals
from stager.staging.run import Scope
from stager.threads import in_thread, iterate_in_thread


class Work(NamedTuple):
    subset: Subset
    request: Requested
    scope: Scope


class Retry:
    def __init__(
        self, previous: RunStatus | None, marker: dict[str, Any] | None, folder: Folder, work: Work
    ) -> None:
        """`previous` and `marker` are as the last run left them."""
        self._folder = folder
        self._previous = previous
        self._work = work
        self._listed: set[str] | None = None  # the list's names, if each is or was of a failure
        self._failures = markers.read_failures(folder)
        self._first = markers.read_unfinished(folder)
        self._failed = {failure.path for failure in self._failures}
        if marker and not self._failures:
            self._first = _from_marker(marker, work.subset.source)

    def is_retry(self, options: Options, is_hook: bool = False) -> bool:
        """Whether the list holds failures of the folder's request, now or from an earlier run.

        If such a list were taken for a new request, a few files would make the folder ready, and
        --prune would remove all the others.
        """
        (subset, request, _), first = self._work, self._first
        if subset.names is None:
            return False
        lists = local_inputs([options.files])
        count = len(options.files) if isinstance(options.files, ListFiles) else 1
        failed = self._failed
        if sum(map(self._has_only_failures, lists)) == count:  # the failures file, or lines of it
            self._listed = self._names_if(failed.__contains__)
            return True
        if first is not None and first.request == request.fingerprint:  # the first command again
            return False
        is_same_source = first is not None and _is_from(first, subset.source)
        if self._has_failures_format():
            # An old copy: some may have landed since.
            if is_same_source and self._names_if(lambda n: n in failed or self._folder.status(n)):
                return True
            self._first = None  # they are another request's
            return self._holds_unlisted()
        if first is None or not is_same_source or is_hook:  # a config states a whole request
            return False
        if {"include", "where"} & {*_other_flags(first, request, options)}:  # and so does a filter
            return False
        if self._previous and self._previous.retried == request.fingerprint:
            self._listed = self._names_if(lambda _: True)
        elif 0 < len(failed) < first.files:  # if all failed, they may as well be a new request
            self._listed = self._names_if(failed.__contains__)
        if self._listed:
            log.warning(
                "All of the list's names have failed in %s, so it is taken for a retry of that "
                "request. To ask for these files alone, add --include '*'.",
                self._folder.path,
            )
        return bool(self._listed)

    def _holds_unlisted(self) -> bool:
        listed = self._names_if(lambda _: True) or set()
        held = (r for r in read_only_records(self._folder) if not (r.leftover or r.is_labels))
        return any(record.path not in listed for record in held)

    def _has_failures_format(self) -> bool:
        """It shows once the list's start is read, which a folder without files does not need."""
        if has_records(self._folder.path):
            self._names_if(lambda _: False)
        return bool(self._work.subset.account and self._work.subset.account.is_of_failures)

    def _names_if(self, is_known: Callable[[str], object]) -> set[str] | None:
        subset = self._work.subset
        assert subset.names is not None
        subset.names = peeked = _Peeked(subset.names, subset.base)
        return peeked.names_if(is_known)

    async def remaining(self, session: Session, source: Place, options: Options) -> Work | None:
        """What finishes the first request, or None if that can no longer be told."""
        (subset, request, scope), first = self._work, self._first
        if first is None or not _is_from(first, subset.source):
            return None
        for flag in _other_flags(first, request, options):
            raise UsageError(
                "A retry of the failures finishes the first request, and cannot change its "
                f"--{flag.replace('_', '-')}. Leave that flag out. To retry only some of the "
                "files, give only their lines."
            )
        scope = replace(scope, selection=first.selection)
        listed = self._listed or self._failed
        landed = listed - self._failed  # they may have changed since
        if earlier := await in_thread(self._staged_apart_from, first, landed):
            again = [Entry(f.path, row=f.row) for f in self._failures if f.path in listed]
            again += map(Entry, sorted(landed))
            unlisted = tuple(failure for failure in self._failures if failure.path not in listed)
            subset.names, subset.selection = ExactNames(mark_problems(again)), Selection()
            if not again:
                parts = subset.source, subset.engine, subset.store, subset.base, subset.selection
                subset = _Nothing(*parts, None, None)
            elif not self._failed:  # only the ready marker knew the request, and that goes
                with self._folder.writing():
                    markers.write_unfinished(self._folder, first)
            request = replace(request, fingerprint=first.request, narrowing=first.narrowing)
            request = replace(request, shard=first.shard, names_unconfirmed=False)
            return Work(subset, request, replace(scope, earlier=earlier, unlisted=unlisted))
        # It was cut short, or files have gone since, so all of it is gone through again.
        with contextlib.suppress(StagerError):
            if (selection := selection_from(first.selection)) is not None:
                subset = await open_subset(session, source, options.replace(**vars(selection)))
                subset.source = request.source
                if (request := await subset.request()).fingerprint == first.request:
                    inputs = (*scope.inputs, *local_inputs([selection.files]))
                    return Work(subset, request, replace(scope, inputs=inputs))
        return None

    def _has_only_failures(self, path: str) -> bool:
        with self._folder.writing():
            own = self._folder.read(markers.FAILURES) or b""
        if not os.path.isfile(path) or not 0 < os.path.getsize(path) <= len(own):
            return False
        with open(path, "rb") as file:
            return set(file.read().splitlines()) <= set(own.splitlines())

    def _staged_apart_from(self, first: Unfinished, landed: set[str]) -> Totals | None:
        """The first request's files but these and the failures, if all are still there."""
        if first.staged is None or first.staged.files + len(self._failures) != first.files:
            return None
        tally, names = Tally(digesting=first.digest is None), landed | self._failed
        for record in read_only_records(self._folder):
            if not (record.leftover or record.is_labels or record.path in names):
                if record.trust == UNTRUSTED or not is_unchanged(self._folder, record):
                    return None
                tally.skip([record])
        if tally.staged + len(landed) == first.staged.files:
            return tally.totals(first.staged.leftovers)
        # The records may be of other requests too, as earlier releases left them.
        return first.staged if tally.staged > first.staged.files and not landed else None


def would_retry(dest: str, work: Work, options: Options) -> bool:
    """For a dry run, which takes no lock."""
    with contextlib.closing(Folder(dest, create=False)) as folder:
        previous = next(iter(read_statuses(folder)), None)
        return Retry(previous, read_ready(folder), folder, work).is_retry(options)


def _other_flags(first: Unfinished, request: Requested, options: Options) -> list[str]:
    """A retry may repeat the first request's flags, but not add any."""
    given, had = recorded_selection(options), (first.selection or {}) | {"shard": first.shard}
    if "shard" in given:
        given["shard"] = request.shard
    names = [item.name for item in fields(Selection)]
    if given.get("files") == had.get("files"):  # another list may need its own filter
        names.append("where")
    return [name for name in names if name in given and given[name] != had.get(name)]


def _from_marker(marker: dict[str, Any], source: Source) -> Unfinished | None:
    """The request of a ready folder, which has no failures left."""
    try:
        digest = "0" if source.manifest else marker["digest"]
        staged = Totals(marker["files"], marker["bytes"], digest, marker["leftovers"])
        return Unfinished(
            request=marker["request"],
            source=marker["source"],
            digest=marker["digest"] if source.manifest else None,
            shard=marker["shard"],
            selection=marker["selection"],
            files=marker["files"],
            staged=staged.plus(Totals()),  # which refuses values of another type
            narrowing=marker.get("narrowing", ""),
        )
    except (ValueError, LookupError, TypeError):
        return None


def _is_from(first: Unfinished, source: Source) -> bool:
    return (first.source, first.digest) == (source.url, source.digest)


class _Nothing(Subset):
    """What is left to fetch of a request that an earlier retry has finished."""

    def _select(self, spread: bool) -> Batches:
        return iterate_in_thread(iter(()))


class _Peeked(NameList):
    """A list whose start has been looked at, though it may be readable only once."""

    def __init__(self, names: NameList, base: ListBase) -> None:
        self.account = names.account
        self._names = names
        self._rest = names.read(base)
        self._is_read = False
        self._seen: list[list[Entry] | Pattern] = []

    def names_if(self, is_known: Callable[[str], object]) -> set[str] | None:
        """All of its names, unless one is not known. It reads no further than that one."""
        found: set[str] = set()
        for item in self._rest:
            self._seen.append(item)
            if isinstance(item, Pattern) or not all(is_known(entry.path) for entry in item):
                return None
            found.update(entry.path for entry in item)
        return found

    def read(self, base: ListBase) -> Iterator[list[Entry] | Pattern]:
        """Any later reading is the list's own, since what was looked at is used up."""
        if self._is_read:
            return self._names.read(base)
        self._is_read = True
        return chain(self._seen, self._rest)

    def share_read(self) -> float | None:
        return self._names.share_read()

    def fingerprint(self) -> str:
        return self._names.fingerprint()
