"""`wait`: following folders until all are ready and hold what is asked for, or one has failed."""

import asyncio
import contextlib
import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from stager.destination.folder import READY, STATUS, home_of
from stager.errors import CredentialError, StagerError, UnavailableError, UsageError
from stager.files import Place, local_path
from stager.node.config import read_config
from stager.node.readiness import Readiness, Ready, readiness_of
from stager.options import (
    ConnectionOptions,
    Options,
    SelectionOptions,
    only,
    place_text,
    selection_of,
)
from stager.progress import log
from stager.redaction import redact
from stager.sources.registry import NUMBER, Reference, is_reference, objects_folder
from stager.sources.request import Source, request_hash
from stager.threads import deadline, in_thread
from stager.units import Allowance

if TYPE_CHECKING:
    from stager.sources.session import Session

GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.2


class Watch:
    """Follows one folder, and decides when an error is final.

    A run that fails during the watch is final at once. Any other error, such as an earlier failure
    or a killed run, is final only once no new run has begun for `GRACE_SECONDS`.
    """

    def __init__(self, dest: str, *, all_shards: bool = True, shard: str | None = None) -> None:
        self.dest = os.path.abspath(dest)
        self.latest = Readiness()
        self._all_shards = all_shards
        self._shard = shard
        self._first: Readiness | None = None
        self._final_at = math.inf

    def look(self, now: float) -> Ready | None:
        self.latest = found = readiness_of(
            self.dest, every_file=True, all_shards=self._all_shards, shard=self._shard
        )
        self._first = self._first or found
        self._final_at = min(self._final_at, now + GRACE_SECONDS) if found.error else math.inf
        is_new = found.failure_id not in (None, self._first.failure_id)
        if found.error and (is_new or now >= self._final_at):
            raise found.error
        return found.ready


class _Waiter:
    """Waits for one folder: with `source` to hold that, and with `table` a config's dataset."""

    def __init__(
        self,
        dest: str,
        source: Place | None,
        connection: Mapping[str, Any],
        table: Mapping[str, Any] | None = None,
    ) -> None:
        self.watch = Watch(dest, all_shards=table is None, shard=_shard_of(table))
        self.difference: str | None = None
        self._switch = Watch(home_of(dest), all_shards=False)
        self._compared: Readiness | None = None
        self._is_pinned = True
        self._first_marker = self._marker_time()
        self._table = table
        self._source = "" if source is None else place_text(source, "--for")
        self._connection = Options(ConnectionOptions, only(ConnectionOptions, connection))

    @property
    def error(self) -> StagerError | None:
        return self.watch.latest.error or (None if self.difference else self._switch.latest.error)

    async def look(self, timeout: float | None) -> Ready | None:
        ready = await in_thread(self.watch.look, time.monotonic())
        if ready is None or not self._source:
            self.difference = self._compared = None
            return ready
        # Storage is asked only when the folder has changed, since many nodes may be waiting.
        if (found := self.watch.latest) != self._compared:
            async with deadline(timeout or None):
                self.difference, self._compared = await self._difference(found), found
            if self.difference and timeout != 0:
                log.warning("Waiting, since %s %s.", ready.dest, self.difference)
        # A run with --switch leaves the old content ready, also if it fails.
        is_outdated = await in_thread(self._is_being_renewed, ready)
        if self.difference or is_outdated:
            await in_thread(self._switch.look, time.monotonic())
            return None
        return ready

    def _is_being_renewed(self, ready: Ready) -> bool:
        """Whether a switch has yet to bring what is meant now: newer files, or other ones."""
        run, held = readiness_of(self._switch.dest), self.watch.latest.request or ""
        if not (run.error or run.is_under_way) or self._is_switch_given_up():
            return False
        if run.request is None or run.request.startswith(held):
            return not self._is_pinned
        # Unlike a config, --for accepts any selection, and so means the latest from its source.
        source = request_hash(ready.source, ready.digest if self._is_pinned else None)
        return self._table is None and run.request.endswith(source)

    def _marker_time(self) -> int | None:
        with contextlib.suppress(OSError):
            return os.stat(f"{self.watch.dest}/{READY}").st_mtime_ns
        return None

    def _is_switch_given_up(self) -> bool:
        """A plain download has followed a first --switch that never succeeded."""
        with contextlib.suppress(OSError):
            plain, switch = (os.stat(f"{w.dest}/{STATUS}") for w in (self.watch, self._switch))
            return plain.st_mtime_ns > switch.st_mtime_ns
        return False

    async def _difference(self, found: Readiness) -> str | None:
        """How a ready folder differs from what is expected, in words that follow its name."""
        from stager.sources.session import Session

        ready, table = found.ready, self._table
        assert ready is not None
        async with Session(self._connection) as session:
            is_fresh = self._marker_time() not in (None, self._first_marker)
            if table and table.get("mode") == "restore":
                name = table.get("name")
                return await _other_checkpoint(session, ready, self._source, name, is_fresh)
            other = await self._other_request(session, ready, found)
            # Unless --for names that very checkpoint, it may be the run's URL.
            if found.is_restore and not table and (other or not found.request):
                with contextlib.suppress(UsageError):
                    other = await _other_checkpoint(session, ready, self._source, None, is_fresh)
            if other:
                return other
        names = (ready.files or 0) + ready.missing
        if table:
            allowance = Allowance.parse(table.get("allow_missing", 0), "allow_missing")
            if not allowance.covers(ready.missing, names):
                return "lacks more names than the config allows"
        elif found.limit and (ready.shard or names >= found.limit):
            return "holds only a --take or --sample of it. For that, leave out --for"
        return None

    async def _other_request(self, session: "Session", ready: Ready, held: Readiness) -> str | None:
        from stager.engine.engine import Engine
        from stager.sources.open_lists import open_names
        from stager.sources.open_subset import open_subset
        from stager.sources.subset import fingerprint

        options, is_exact = self._selection_for(ready), self._table is not None
        other_source = f"holds {ready.dataset or ready.source}, and not {redact(self._source)}"
        is_numbered = self._is_numbered()
        if is_numbered and ready.dataset != self._source:
            return other_source
        if is_numbered and await _is_of_registry(session, ready):  # so ask storage nothing
            names = await open_names(session, options, Engine(session.limiter))
            asked = await fingerprint(ready.source, ready.digest, selection_of(options), names)
        else:
            subset = await open_subset(session, self._source, options)
            self._is_pinned = subset.manifest is not None
            if not _is_source_of(ready, subset.source):
                is_namesake = ready.dataset is not None and ready.dataset == subset.source.dataset
                return f"holds another registry's {ready.dataset}" if is_namesake else other_source
            request = await subset.request()
            asked = request.fingerprint
            # One file or a glob, as SOURCE, is a selection in itself.
            if subset.source.file or subset.selection.include:
                is_exact = is_exact or request.narrowing != held.narrowing
        is_other = is_exact and held.request != asked
        return "holds another selection than is asked for" if is_other else None

    def _is_numbered(self) -> bool:
        if not is_reference(self._source, self._connection.registry):
            return False
        return re.fullmatch(NUMBER, Reference.parse(self._source).version) is not None

    def _selection_for(self, ready: Ready) -> Options:
        """Any shard will do where none is asked for, or only the hook can tell which is meant.

        So will the last one, where the one that is asked for has finished beside it.
        """
        if self._table is None:
            return Options(SelectionOptions, {"shard": ready.shard})
        given, own = only(SelectionOptions, self._table), _shard_of(self._table)
        if (given.get("shard") == "auto" and own is None) or own in self.watch.latest.shards:
            given |= {"shard": ready.shard or "0/1"}
        return Options(SelectionOptions, given)


def _shard_of(table: Mapping[str, Any] | None) -> str | None:
    """The one that a config asks of this node, where that can be told."""
    with contextlib.suppress(UsageError):
        shard = selection_of(Options(SelectionOptions, only(SelectionOptions, table or {}))).shard
        return shard and str(shard)
    return None


async def _is_of_registry(session: "Session", ready: Ready) -> bool:
    """Two registries may each have a `photos:3`. If none is named, any will do."""
    from stager.engine.engine import Engine

    if not session.registry_given:
        return True
    try:
        catalog = await session.open_catalog(Engine(session.limiter))
    except CredentialError:  # as for a probe that may not read the hook's SAS file
        return True
    objects = objects_folder(Reference.parse(str(ready.dataset)).name)
    return (ready.source or "").startswith(catalog.store.url + objects)


def _is_source_of(ready: Ready, source: Source) -> bool:
    if source.manifest is None:
        return ready.source == source.url
    return ready.digest == source.digest and source.dataset in (None, ready.dataset)


async def _other_checkpoint(
    session: "Session", ready: Ready, url: str, name: str | None, is_fresh: bool
) -> str | None:
    """A job that restarts on the same disk must not begin from what its last start restored.

    A restore that has only just ended will do, though a newer checkpoint has come meanwhile.
    """
    from stager.publishing.checkpoints import Records

    records = await Records.open(session, url)
    newest = None if is_fresh else await anext(records.whole(name), None)
    if newest is None:  # `--keep` may have deleted the one that is named
        folder = re.escape(quote(name.removesuffix("~1"))) + "(~[0-9]+)?" if name else "[^/]+"
        if re.fullmatch(f"{re.escape(records.store.url)}({folder}/)?", ready.source or ""):
            return None
        wanted = "a checkpoint that is asked for" if name else redact(url)
    elif ready.source == records.url_of(newest[0]):
        return None
    else:
        wanted = f"{records.url_of(newest[0])}. Restore it again"
    return f"holds {ready.dataset or ready.source}, and not {wanted}"


def _waiters(places: Sequence[Place], options: Options) -> Iterator[_Waiter]:
    given = {k: v for k, v in only(ConnectionOptions, vars(options)).items() if v is not None}
    for place in places:
        path = local_path(place, "DEST must be a local folder, or the config of a hook.")
        if not os.path.isfile(path) and (os.path.isdir(path) or not path.endswith(".toml")):
            yield _Waiter(path, options.for_source, given)
        elif options.for_source is not None:
            raise UsageError("A config says what each folder is to hold. Leave out --for.")
        else:
            config = read_config(path)
            connection = config.settings | given
            for table in config.datasets:
                yield _Waiter(table["dest"], table["source"], connection, table)


async def wait_until_ready(places: Sequence[Place], options: Options) -> Ready:
    """Each of `places` is a folder or a hook's config. All must be ready at the same time."""
    if not (waiters := list(_waiters(places, options))):
        raise UsageError("Give a folder to wait for, or the config of a hook.")
    timeout = options.timeout
    ends_at = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        began = time.monotonic()
        found = [await waiter.look(timeout) for waiter in waiters]
        if len(ready := [one for one in found if one]) == len(waiters):
            return replace(ready[0], datasets=ready)
        if (now := time.monotonic()) >= ends_at:
            late = waiters[found.index(None)]
            after = f" after {timeout:g} s" if timeout else ""
            why = f": it {late.difference}" if late.difference else ""
            message = f"{late.watch.dest} is not ready{after}{why}."
            raise late.error or UnavailableError(message)
        # Checking every file may be slow, and should take at most half of the time.
        await asyncio.sleep(min(ends_at - now, max(_POLL_SECONDS, now - began)))
