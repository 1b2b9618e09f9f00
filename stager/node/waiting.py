"""`stager wait`: until every folder is ready, and holds what is wanted of it."""

import asyncio
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import quote

from stager.destination.switched import home_of
from stager.errors import UnavailableError, UsageError
from stager.files import Place, local_path
from stager.launchers import detect_shard
from stager.node.config import read_config
from stager.node.readiness import Ready, Standing, Watch
from stager.options import (
    ConnectionOptions,
    Options,
    SelectionOptions,
    only,
    place_text,
    selection_of,
)
from stager.progress import log
from stager.sources.registry import NUMBER, Reference, is_reference
from stager.sources.request import Address, Source
from stager.storage.urls import redact
from stager.threads import deadline, in_thread
from stager.units import Allowance

_POLL_SECONDS = 0.2


class Expectation:
    """A source, and with `table` the rest of what a hook's config asks for."""

    def __init__(
        self, source: Place, connection: Mapping[str, Any], table: Mapping[str, Any] | None = None
    ) -> None:
        self._source = place_text(source, "--for")
        self._connection = Options(ConnectionOptions, only(ConnectionOptions, connection))
        self._table = table
        self.is_of_config = table is not None

    async def difference(self, ready: Ready, standing: Standing) -> str | None:
        """How a ready folder is not what is wanted, in words that follow its name."""
        from stager.engine.engine import Engine
        from stager.sources.session import Session
        from stager.sources.subset import fingerprint

        if self._table is not None and self._table.get("mode") == "restore":
            return await self._other_checkpoint(ready, self._table.get("name"))
        options = self._selection_for(ready)
        other_source = f"holds {ready.dataset or ready.source}, and not {redact(self._source)}"
        is_exact = self.is_of_config
        async with Session(self._connection) as session:
            if self._is_numbered():  # so a probe needs no registry and no credentials
                if ready.dataset != self._source:
                    return other_source
                names = await session.open_names(options, Engine(session.gate), None)
                asked = await fingerprint(ready.source, ready.digest, selection_of(options), names)
            else:
                subset = await session.open_subset(self._source, options)
                if not _is_source_of(ready, subset.source):
                    return other_source
                asked = (await subset.request()).fingerprint
                # One file or a glob, as SOURCE, is a selection in itself.
                is_exact = is_exact or bool(subset.source.file or subset.selection.include)
        if is_exact and standing.request != asked:
            return "holds another selection than is asked for"
        if self._table is None:
            is_whole = not ready.shard and (ready.files or 0) + ready.missing < (
                standing.limit or 0
            )
            if standing.limit and not is_whole:
                return "holds only a --take or --sample of it. For that, leave out --for"
            return None
        allowance = Allowance.parse(self._table.get("allow_missing", 0), "allow_missing")
        if not allowance.covers(ready.missing, ready.missing + (ready.files or 0)):
            return "lacks more names than the config allows"
        return None

    async def _other_checkpoint(self, ready: Ready, name: str | None) -> str | None:
        """Without a `name` any of the run's will do, since the job goes on to save newer ones."""
        from stager.sources.session import Session

        async with Session(self._connection) as session:
            url = (await session.open_store(Address(self._source))).url
        folder = re.escape(quote(name)) + "(~[0-9]+)?" if name else "[^/]+"
        if re.fullmatch(f"{re.escape(url)}({folder}/)?", ready.source or ""):
            return None
        return f"holds {ready.dataset or ready.source}, and not a checkpoint that is asked for"

    def _is_numbered(self) -> bool:
        if not is_reference(self._source, self._connection.registry):
            return False
        return re.fullmatch(NUMBER, Reference.parse(self._source).version) is not None

    def _selection_for(self, ready: Ready) -> Options:
        """Any shard will do where none is asked for, or only the hook can tell which is meant."""
        if self._table is None:
            return Options(SelectionOptions, {"shard": ready.shard})
        given = only(SelectionOptions, self._table)
        options = Options(SelectionOptions, given)
        if options.shard == "auto":
            try:
                detect_shard(os.environ)
            except UsageError:
                return Options(SelectionOptions, given | {"shard": ready.shard or "0/1"})
        return options


def _is_source_of(ready: Ready, source: Source) -> bool:
    if source.manifest is None:
        return ready.source == source.url
    return ready.digest == source.digest and source.dataset in (None, ready.dataset)


class Awaited(NamedTuple):
    dest: str
    wanted: Expectation | None


def targets_of(places: Sequence[Place], options: Options) -> list[Awaited]:
    """Each of `places` is a folder, or the config of a hook."""
    given = {k: v for k, v in only(ConnectionOptions, vars(options)).items() if v is not None}
    wanted = None if options.for_source is None else Expectation(options.for_source, given)
    targets = []
    for place in places:
        path = local_path(place, "DEST must be a local folder, or the config of a hook.")
        if not os.path.isfile(path) and (os.path.isdir(path) or not path.endswith(".toml")):
            targets.append(Awaited(path, wanted))
        elif wanted:
            raise UsageError("A config says what each folder is to hold. Leave out --for.")
        else:
            config = read_config(path)
            targets += [
                Awaited(table["dest"], Expectation(table["source"], config.settings | given, table))
                for table in config.datasets
            ]
    if not targets:
        raise UsageError("Give a folder to wait for, or the config of a hook.")
    return targets


class _Waiter:
    def __init__(self, target: Awaited) -> None:
        self.watch = Watch(
            target.dest, all_shards=not (target.wanted and target.wanted.is_of_config)
        )
        self._switch = Watch(home_of(target.dest), all_shards=False)
        self.difference: str | None = None
        self._wanted = target.wanted
        self._judged: object = None

    async def look(self, timeout: float | None) -> Ready | None:
        ready = await in_thread(self.watch.look, monotonic())
        if ready is None or self._wanted is None:
            self.difference = self._judged = None
            return ready
        # Storage is asked only when the folder has changed, since many nodes may be waiting.
        if (held := (ready, self.watch.standing)) != self._judged:
            async with deadline(timeout or None):
                self.difference, self._judged = await self._wanted.difference(*held), held
            if self.difference and timeout != 0:
                log.warning("Waiting, since %s %s.", ready.dest, self.difference)
        if self.difference:  # a run with --switch that fails leaves the old content ready
            await in_thread(self._switch.look, monotonic())
        return None if self.difference else ready


async def wait_until_ready(targets: Sequence[Awaited], timeout: float | None) -> Ready:
    """All must be ready at one look."""
    waiters = list(map(_Waiter, targets))
    ends_at = monotonic() + (math.inf if timeout is None else timeout)
    while True:
        began = monotonic()
        found = [await waiter.look(timeout) for waiter in waiters]
        if len(ready := [one for one in found if one]) == len(waiters):
            return replace(ready[0], datasets=ready)
        if (left := ends_at - monotonic()) <= 0:
            late = waiters[found.index(None)]
            after = f" after {timeout:g} s" if timeout else ""
            why = f": it {late.difference}" if late.difference else ""
            message = f"{late.watch.dest} is not ready{after}{why}."
            raise late.watch.trouble or UnavailableError(message)
        await asyncio.sleep(
            min(left, max(_POLL_SECONDS, monotonic() - began))
        )  # a look may be long
