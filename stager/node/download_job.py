"""A download as a node runs it: one rank works, and all get the outcome."""

import contextlib
import hashlib
import os
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Self

from stager.cache.contents import cache_dir_at
from stager.destination.folder import Folder, home_of, is_switched
from stager.engine.activity import Activity
from stager.engine.engine import Engine
from stager.errors import DiskError, StagerError, UnavailableError, UsageError
from stager.files import Place, is_within, local_path
from stager.lists import ListBase
from stager.node.labels import follow_version
from stager.node.ranks import RunStatus, SharedRun
from stager.node.refusals import dests_of_download, recording_refusal
from stager.node.retries import Retry, Work, would_retry
from stager.options import Options, SelectionOptions, declared, selection_of
from stager.progress import WAITING, Progress, log, reporting, summary_log
from stager.redaction import redact
from stager.sources.open_subset import open_subset
from stager.sources.registry import REGISTRY_VARIABLE, Reference, is_reference
from stager.sources.request import Requested, local_inputs, recorded_selection, request_hash
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.staging import markers
from stager.staging.pruning import share_of
from stager.staging.report import Report
from stager.staging.run import Scope, Staging
from stager.staging.switching import Switch
from stager.threads import deadline, in_thread
from stager.units import plural

if TYPE_CHECKING:
    from stager.peers.group import Connect
    from stager.peers.joining import Replica

_LATE_RANK_WAIT_SECONDS = 5.0


async def stage(
    source: Place,
    dest: Place,
    options: Options,
    dataset: str | None = None,
    unpinned: int = 0,
    connect: "Connect | None" = None,
) -> Report:
    """`dataset` names the registered version that a manifest given as `source` was made from.

    `unpinned` counts the requested names that the manifest lacks, so that `dest` cannot be ready.
    `connect` reaches the nodes to replicate with, where they are not a launcher's.
    """
    if unpinned and options.prune:
        log.warning("Nothing is pruned, because some names could not be pinned.")
        options = options.replace(prune=False)
    async with recording_refusal(lambda: dests_of_download(source, dest, dry_run=False)):
        selection_of(options)  # what is wrong with it is refused before DEST is made
        job = DownloadJob(source, dest, options, dataset, unpinned=unpinned, connect=connect)
        session = Session(options)
    return await run_job(job, session, options)


async def run_job(job: "DownloadJob", session: Session, options: Options) -> Report:
    async with (
        job,
        deadline(options.timeout),
        reporting(options.progress, job.progress),
        session,
    ):
        await job.run.lock()
        await job.attempt(session)
    report = job.report
    assert report is not None
    if report.failed:
        summary_log.warning(
            "%d of %d files failed: %s",
            report.failed,
            report.files,
            f"see {report.failures_file}" if report.failures_file else report.failures[0].detail,
        )
    return report


async def rehearse(source: Place, dest: Place, options: Options) -> Report:
    """`--dry-run`."""
    from stager.staging.preview import preview

    path = _checked_dest(source, dest, options)
    async with deadline(options.timeout), Session(options) as session:
        session.dests.add(os.path.realpath(path))
        subset = await open_subset(session, source, options)
        _check_overlap(subset, path)
        inputs = local_inputs([*_inputs(source, options), subset.source.local_place])
        prunes = options.prune or options.switch
        if prunes and os.path.isdir(path):
            work = Work(subset, await subset.request(), Scope())
            prunes = not await in_thread(would_retry, path, work, options)
        options = options.replace(prune=prunes)
        return await preview(subset, path, options, tuple(inputs))


def arguments_key(source: Place, options: Options) -> str:
    """Equal for callers that typed the same, whatever their credentials."""
    given = {"source": source} | {key: getattr(options, key) for key in declared(SelectionOptions)}
    kinds = (str, int, tuple, os.PathLike)
    words = [f"{key}={item}" for key, item in given.items() if isinstance(item, kinds)]
    return hashlib.sha256(ascii([redact(word) for word in words]).encode()).hexdigest()


def _request_key(request: Requested, options: Options) -> str:
    """Equal for runs that would have the same outcome.

    It has the version's name, since two versions may have the same files and a report names one.
    `wait` reads its start, which is the fingerprint, and its end, which stands for the source.
    """
    allowed = tuple(options.allow_missing) if options.allow_missing else ""
    flags = f"{options.prune:d}{options.checksum:d}{allowed}"
    source = request.source
    of_source = request_hash(source.url, source.digest)
    return f"{request.fingerprint}-{flags}{source.dataset or ''} {of_source}"


def _whole_request(subset: Subset) -> str:
    """Equal for all shards of one request. Its last word is also for copies of the source."""
    source, listed = subset.source, subset.names.fingerprint() if subset.names else None
    chosen = request_hash(source.digest, vars(subset.selection) | {"shard": 0}, listed)
    return f"{request_hash(source.digest or source.url)} {chosen}"


class DownloadJob:
    """Lock `run`, then `attempt`. Leaving the block gives the outcome to the other ranks."""

    def __init__(
        self,
        source: Place,
        dest: Place,
        options: Options,
        dataset: str | None = None,
        *,
        config: str | None = None,
        unpinned: int = 0,
        connect: "Connect | None" = None,
    ) -> None:
        """`config` is the path of the hook's config that asks for it."""
        self._dest = _checked_dest(source, dest, options)
        is_version = isinstance(source, str) and is_reference(source, options.registry)
        labels = is_version and Reference.parse(str(source)).labels
        key = arguments_key(source, options)
        # A folder that has switched once always does, since readers count on its not changing.
        switches = options.switch or is_switched(self._dest)
        if not switches and os.path.isdir(home := home_of(self._dest)):  # its first switch failed
            switches = any(is_within(path, home) for path in local_inputs([options.files]))
        self._switch = Switch(self._dest) if switches else None
        if self._switch:
            self.run = SharedRun(self._switch.home, key, content=self._dest)
            options = options.replace(prune=options.prune or (options.switch and not unpinned))
        else:
            self.run = SharedRun(self._dest, key, labels=labels)
        with contextlib.suppress(UsageError):  # the attempt will report it
            shard = selection_of(options).shard
            self.run.share = share_of(shard and str(shard), is_automatic=options.shard == "auto")
        self._inputs = [*_inputs(source, options), config]
        self.report: Report | None = None  # also of a run that was cut short
        self._is_hook = config is not None
        self._source = source
        self._options = options
        self._version = dataset
        self._unpinned = unpinned
        self._connect = connect
        if options.replicate and connect is None:
            from stager.peers.joining import launcher_links

            self._connect = launcher_links(options)
        self.activity = Activity("download", source, os.path.abspath(self._dest), self.progress)
        self._staging: Staging | None = None
        self._only_serves = False  # its own run is over, and it stays for other nodes

    async def __aenter__(self) -> Self:
        self.activity.__enter__()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> bool:
        # A node that only serves others is ready: it stays so, and a timeout is then no error.
        is_harmless = self._only_serves and isinstance(error, UnavailableError)
        if self._only_serves:
            error = None
        if isinstance(error, StagerError):
            error.report = self.report
            if isinstance(error, DiskError):  # DEST may be a mount, which has no other record of it
                from stager.reading.fuse.status import hold_mount

                await in_thread(hold_mount, self._dest, error)
        if error is None and self._unpinned:
            error = StagerError(
                f"{plural(self._unpinned, 'name')} of the request could not be pinned."
            )
        try:
            if self._switch:
                with self._switch:
                    await in_thread(self._switch.tidy)
        finally:
            self.run.finish(self.report.as_dict() if self.report else None, error)
            self.activity.__exit__()
        return is_harmless

    @property
    def _folder(self) -> Folder:
        """The one that is being filled."""
        return self._switch.folder if self._switch else self.run.folder

    def progress(self) -> Progress:
        if self.run.is_waiting:
            return WAITING
        if self._staging is None and (report := self.report):
            return Progress(report.files, report.files, report.bytes, failed=report.failed)
        return self._staging.progress() if self._staging else Progress()

    async def attempt(self, session: Session) -> Report:
        """Stage the files, or end as the rank did that has just staged the same."""
        run, options, self._session = self.run, self._options, session
        session.dests.add(os.path.realpath(self._dest))
        if run.adopted:
            return self._adopt(run.adopted, ListBase())
        if self._retries_no_failures():
            subset = await self._open_subset(session, options.replace(files=None))
            work = Work(subset, await subset.request(), Scope())
            retry = await in_thread(Retry, run.previous, run.marker, run.folder, work)
            if rest := await retry.remaining(session, self._source, options):
                if adopted := run.claim(rest.request.fingerprint):
                    return self._adopt(adopted, rest.request.base)
                return await self._stage(rest)
        subset = await self._open_subset(session, options)
        if self._version:
            subset.source = replace(subset.source, dataset=self._version)
        _check_overlap(subset, self._dest)
        request = await subset.request()
        if adopted := run.claim(_request_key(request, options), undoes_others=options.prune):
            return self._adopt(adopted, request.base)
        try:
            return await self._stage_or_retry(session, subset, request)
        except DiskError as error:
            if not (self._switch and self._switch.is_continued):
                raise
            raise DiskError(
                f"{error} Nothing reads {self._switch.copy}, which holds what unfinished runs "
                "have fetched. If they asked for other files, delete it."
            ) from None

    async def _stage_or_retry(self, session: Session, subset: Subset, request: Requested) -> Report:
        run, options = self.run, self._options
        inputs = tuple(local_inputs([*self._inputs, subset.source.local_place]))
        is_beside = run.is_beside
        if switch := self._switch:
            await in_thread(partial(switch.prepare, run.folder, labels=request.source.is_labels))
            await switch.folder.lock()
            is_beside, inputs = switch.is_beside, switch.in_copy(inputs)
        scope = Scope(recorded_selection(options), inputs, beside=is_beside or self._unpinned > 0)
        work = Work(subset, request, replace(scope, replaces=scope.beside and not is_beside))
        whole = await in_thread(_whole_request, subset) if request.shard else ""
        retry = await in_thread(Retry, run.previous, run.marker, self._folder, work)
        if is_beside or not await in_thread(retry.is_retry, options, self._is_hook):
            run.whole_request = whole
            run.begin(retried=None)
            return await self._stage_with_others(session, work)
        if switch:  # a retry cannot tell which files of the old content to leave out
            raise UsageError(
                "A folder that switches is not finished from a list of failures. Run the first "
                "command again; it skips what is already there."
            )
        run.begin(retried=request.fingerprint)
        if rest := await retry.remaining(session, self._source, options):
            if rest.scope.earlier is None and rest.request.shard:  # others may have come between
                run.whole_request = await in_thread(_whole_request, rest.subset)
            return await self._stage(rest)
        report = await self._stage(work._replace(scope=replace(scope, beside=True)))
        if report.failed:
            return report
        raise StagerError(
            f"The listed files are staged, but {run.folder.path} is not ready: the request that "
            "they belong to cannot be finished from this list. Run the first command again; it "
            "skips what is already there."
        )

    def _retries_no_failures(self) -> bool:
        """Whether the list is the failures file of a ready folder, which therefore has none."""
        files, own = self._options.files, os.path.join(self._dest, markers.FAILURES)
        if self._switch or not self.run.marker or not isinstance(files, str | os.PathLike):
            return False
        return os.path.realpath(files) == os.path.realpath(own) and not os.path.exists(own)

    async def _open_subset(self, session: Session, options: Options) -> Subset:
        self.activity.engine = engine = Engine(session.limiter)
        return await open_subset(session, self._source, options, engine)

    async def _stage_with_others(self, session: Session, work: Work) -> Report:
        # The other nodes do not come back for a further attempt of the hook.
        connect, self._connect = self._connect, None
        if connect is None:
            return await self._stage(work)
        from stager.peers.joining import replicating

        if not work.scope.beside:  # now, since the run may end while the nodes agree
            with self._folder.writing():
                markers.forget_unfinished(self._folder, work.request)

        async def open_version(dataset: str) -> Subset:
            subset = await open_subset(session, dataset, options)
            subset.names = work.subset.names
            return subset

        options, wait = self._options, self._options.replicate_wait
        if self.run.repeats_launch:  # this may be a late rank, whom no other node expects
            wait = min(wait, _LATE_RANK_WAIT_SECONDS)
        if options.timeout is not None:  # an absent node must leave time to download without it
            wait = min(wait, options.timeout / 2)
        typed = str(self._source)
        async with replicating(connect, wait, options, typed, work.subset, open_version) as replica:
            if replica and replica.subset is not work.subset:
                work = Work(replica.subset, await replica.subset.request(), work.scope)
            report = await self._stage(work, replica)
            self._only_serves = True
        self._only_serves = False
        return report

    async def _stage(self, work: Work, replica: "Replica | None" = None) -> Report:
        subset, request, scope = work
        self.run.share = self.run.share or request.shard or ""  # a retry need not name it
        source = subset.source
        self.run.source = named = [source.dataset or source.url, source.digest]
        scope = replace(
            scope,
            shards=lambda counts: self.run.shards_once_ready(subset.listing_sum, counts),
            shard_of=(self.run.whole_request or "").rpartition(" ")[2],
            outdates=self._outdates_leftovers(subset, named),
        )
        if self._switch:
            scope = replace(scope, reset_unselected=self._switch.reset_unselected)
        self.activity.engine = subset.engine
        entries = replica.entries if replica else subset.entries(spread=True)
        self._staging = Staging(
            subset.engine,
            subset.store,
            request,
            entries,
            self._folder,
            self._options,
            scope=scope,
            supplier=replica.exchange if replica else None,
        )
        try:
            self.report = await self._staging.run()
        except BaseException:
            self.report = self._staging.report()
            raise
        if not (self.report.failed or scope.beside):
            await self._bring_labels(source.dataset, scope)
        if switch := self._switch:
            self.report = report = replace(self.report, dest=switch.dest)
            if not report.failed and not self._unpinned:
                await in_thread(switch.commit, report, self._options.prune)
                if report.failures_file:
                    self.report = replace(report, failures_file=f"{switch.dest}/{markers.FAILURES}")
        return self.report

    async def _bring_labels(self, version: str | None, scope: Scope) -> None:
        before = self._switch.dataset if self._switch else self._previous_source[0]
        if version and (self.run.previous or before):
            await follow_version(self._session, self._folder, before, version, self._options, scope)

    @property
    def _previous_source(self) -> list[str | None]:
        return (self.run.previous and self.run.previous.source) or [None]

    def _outdates_leftovers(self, subset: Subset, source: list[str | None]) -> bool:
        """Whether the source may lack the files that are not selected, or have other bytes."""
        before = self._previous_source
        if subset.is_whole:  # two manifests of one prefix may be a training and a validation set
            return subset.is_listed or before[0] != source[0]
        return before != source

    def _adopt(self, status: RunStatus, base: ListBase) -> Report:
        if (told := status.report) is not None:
            known = {item.name: told[item.name] for item in fields(Report) if item.name in told}
            if told["failed"] or told.get("missing"):
                key = "failures" if told["failed"] else "missing_names"
                where = os.path.dirname(told["failures_file"] or "") if self._switch else None
                with contextlib.closing(Folder(where or self.run.dest, create=False)) as folder:
                    known[key] = markers.read_failures(folder)
            known |= {"dest": os.path.abspath(self._dest), "_base": base}
            self.report = Report(**known)
        if status.error is not None or self.report is None:
            raise status.as_error()
        return self.report


def _checked_dest(source: Place, dest: Place, options: Options) -> str:
    if options.preserve_times and options.cache_dir is not None:
        raise UsageError(
            "--preserve-times and --cache-dir cannot be combined, because the cache does not "
            "keep the blobs' times. Give either."
        )
    path = local_path(dest, "DEST must be a local folder. SOURCE comes first, then DEST.")
    if options.cache_dir is None and options.hard_links:
        raise UsageError("--hard-links links to files in a cache. Say where with --cache-dir.")
    if options.cache_dir is None and options.cache_size:
        raise UsageError("--cache-size limits a cache. Say where it is with --cache-dir.")
    if options.cache_dir is not None and is_within(cache_dir_at(options.cache_dir), path):
        raise UsageError("The cache is inside DEST. Choose a --cache-dir beside it.")
    if isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source)):
        _refuse_inside(path, os.path.expanduser(source))
    return path


def _check_overlap(subset: Subset, dest: str) -> None:
    """One file, or the members of tars, may land below their own folder, but not on themselves."""
    if (folder := subset.source.local_path) is None:
        return
    if is_within(folder, dest):
        subset.staged = None  # it is this very run that keeps DEST from being ready
    if not (subset.source.file or subset.is_packed) or is_within(folder, dest):
        _refuse_inside(dest, folder)


def _refuse_inside(dest: str, source: str) -> None:
    if is_within(dest, source):
        raise UsageError("DEST is inside SOURCE. Choose a folder outside it.")


def _inputs(source: Place, options: Options) -> list[object]:
    """What the run reads, which is never pruned."""
    registry = options.registry or os.environ.get(REGISTRY_VARIABLE)
    return [source, options.files, options.sas_file, registry]
