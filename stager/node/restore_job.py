"""`checkpoint restore`: a download whose source is the newest whole checkpoint."""

import io
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from stager.destination.folder import Folder
from stager.destination.journal import RESTORED, JournalWriter
from stager.destination.state import State
from stager.errors import UsageError
from stager.files import Place
from stager.node.download_job import DownloadJob
from stager.node.retries import Work
from stager.options import DownloadOptions, Options, RestoreOptions, only, selection_of
from stager.progress import log
from stager.publishing.checkpoints import Attempt, Records
from stager.publishing.folder_links import make_links, restorable
from stager.publishing.owners import note_owners
from stager.publishing.restoring import drop_stored, set_others_aside
from stager.publishing.runs import note_restore
from stager.selection.entry import Entry, parents
from stager.selection.manifest_file import Manifest
from stager.selection.manifest_format import write_manifest
from stager.selection.selection import Selection
from stager.sources.open_subset import open_subset
from stager.sources.request import Address
from stager.sources.session import Session
from stager.sources.subset import Subset
from stager.staging import markers
from stager.staging.keeping import KEPT
from stager.staging.report import Report, Totals
from stager.storage.base import Cause
from stager.threads import in_thread
from stager.units import plural

if TYPE_CHECKING:
    from stager.peers.joining import Replica

_TRIES = 3


@dataclass(frozen=True, kw_only=True)
class RestoreReport(Report):
    name: str | None = None  # None if `if_any` found no checkpoint


class RestoreJob(DownloadJob):
    def __init__(
        self, url: Place, dest: Place, keywords: dict[str, Any], config: str | None = None
    ) -> None:
        self._wanted = Options(RestoreOptions, keywords)
        # A download's `name` is a template for a list's names.
        download = only(DownloadOptions, keywords) | {"name": None}
        self.options = Options(DownloadOptions, download)
        selection_of(self.options)
        super().__init__(url, dest, self.options, config=config)
        if self._switch:
            raise UsageError(f"{self._dest} is a folder of --switch. Restore into another one.")

    async def attempt(self, session: Session) -> Report:
        if adopted := self.run.adopted:
            report = await super().attempt(session)
            self.report = RestoreReport(**vars(report), name=(adopted.report or {}).get("name"))
            return self.report
        self._records = records = await Records.at(session, self._source)
        self.activity.engine = records.engine
        await records.load(session, self._source)
        note_restore(records.store.url)
        if found := await records.choose(self._wanted.name, if_any=self._wanted.if_any):
            self.report = await self._restore(session, *found)
        else:
            folder = self.run.folder
            if kept := len(await set_others_aside(records, folder, [])):
                log.warning(
                    "%s held %s of an earlier run, now set aside as %s*.",
                    *(folder.path, plural(kept, "file"), KEPT),
                )
            await in_thread(_select_nothing, folder)
            self.report = RestoreReport(source=records.store.url, dest=folder.path, kept=kept)
            with folder.writing():
                JournalWriter(folder).close()  # which shows that the folder's state is stager's
                markers.write_ready(folder, self.report, Totals(), "", None)
        return self.report

    async def _restore(self, session: Session, checkpoint: Attempt, files: list[Entry]) -> Report:
        """A running job's `--keep` may delete it meanwhile, and then there is a newer one."""
        for tries_left in reversed(range(_TRIES)):
            self._checkpoint, self._links = checkpoint, await self._links_of(checkpoint, files)
            self._files = [e for e in files if self._links.keys().isdisjoint(parents(e.path))]
            report = await super().attempt(session)
            if not (tries_left and any(f.cause == Cause.NOT_FOUND for f in report.failures)):
                break
            await self._records.refresh()
            if not (newer := await anext(self._records.whole(self._wanted.name), None)):
                break
            checkpoint, files = newer
        return RestoreReport(**vars(report), name=self._checkpoint.name)

    async def _links_of(self, checkpoint: Attempt, files: list[Entry]) -> dict[str, str]:
        """Through one, a node's next save would take in the other nodes' stale files."""
        is_whole = selection_of(self.options) == Selection() and self.options.files is None
        if not is_whole or checkpoint.header.nodes > 1:
            return {}
        claim = await self._records.claim(checkpoint, 0)
        return await in_thread(restorable, claim.links if claim else {}, files, self.run.folder)

    async def _open_subset(self, session: Session, options: Options) -> Subset:
        records, merged = self._records, io.BytesIO()
        address = Address(str(self._source), folder=f"{self._checkpoint.header.folder}/")
        url = (await session.open_store(address)).url
        write_manifest(merged, url, [self._files])
        merged.seek(0)
        pinned = Manifest(merged, url), address, None
        return await open_subset(session, self._source, options, records.engine, pinned=pinned)

    async def _stage(self, work: Work, replica: "Replica | None" = None) -> Report:
        aside = await set_others_aside(self._records, self.run.folder, self._files)
        if aside and await self._records.has_damage_after(self._checkpoint):
            aside = dict.fromkeys(aside, False)  # they may be a damaged checkpoint's only copy
        aside |= dict.fromkeys(await in_thread(make_links, self._links, self.run.folder), False)
        work = work._replace(scope=replace(work.scope, origin_prefix=RESTORED))
        try:
            await note_owners(self._records, self._checkpoint, self.run.folder, [*self._links])
            report = await super()._stage(work, replica)
            if not report.failed:
                await drop_stored(self._records, self.run.folder, aside)
        finally:
            if unsaved := sum(not may_go for may_go in aside.values()):
                log.warning(
                    "%s in %s may be in no checkpoint, and had to make way. Look for %s* there.",
                    *(plural(unsaved, "file"), self._dest, KEPT),
                )
        self.report = replace(report, kept=report.kept + len(aside))
        return self.report


def _select_nothing(folder: Folder) -> None:
    """Readiness must not count on the files that were set aside."""
    with closing(State(folder)) as state:
        state.load()
        state.mark_unselected(labels=False, outdated=True)
