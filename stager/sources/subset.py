"""The three kinds of subset: all under a prefix, named in a list, or pinned in a manifest."""

import abc
import os
from collections.abc import Iterator
from contextlib import aclosing, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from zlib import crc32

from stager.engine.engine import Engine
from stager.errors import CredentialError, StagerError, UsageError
from stager.files import OUT_TEMPORARY
from stager.lists import Account, ListBase, Pattern
from stager.progress import log
from stager.selection import globs
from stager.selection.entry import NO_MATCH, Entry, name_bytes, sum_of_versions
from stager.selection.manifest_file import Manifest
from stager.selection.scratch import ScratchTable, from_cell, to_cell
from stager.selection.selection import Selection, Selector
from stager.selection.shards import Deal, Shares, is_scattered, storage_order
from stager.sources.failures import unusable
from stager.sources.listing import Batches, Lister, first_page_for, interleave
from stager.sources.name_lists import NameList, PickedNames
from stager.sources.request import EntryStream, Requested, Source, request_hash
from stager.sources.staged import StagedFolders
from stager.storage.base import RequestError, Store
from stager.storage.filesystem import FilesystemStore
from stager.threads import in_thread, iterate_in_thread
from stager.units import plural


async def fingerprint(
    url: str | None, digest: str | None, selection: Selection, names: NameList | None
) -> str:
    """Equal when the same files of the same source are asked for."""
    if selection.nodes > 1 and _is_found_by_listing(digest, names):
        selection = replace(selection, stable_shards=True)
    # A list that can be read only once equals no other.
    listed = (await in_thread(names.fingerprint) or os.urandom(16).hex()) if names else None
    return request_hash(url, selection, digest, listed)


def moving_name_error(name: str, now: str | None = None) -> UsageError:
    example = f", such as {now}" if now and now.split(":")[0] == name.split(":")[0] else ""
    return UsageError(
        f"{name} may move to another version while the nodes start, and their shards would then "
        f"miss files. Give the version's number{example}, or add --stable-shards."
    )


def _is_found_by_listing(digest: str | None, names: NameList | None) -> bool:
    """Nodes that list at different moments may see different files, so these are dealt by name."""
    return names.has_listed_parts if names else digest is None


class Subset(abc.ABC):
    """A source and a selection. Its entries are the same on every node."""

    def __init__(
        self,
        source: Source,
        engine: Engine,
        store: Store,
        base: ListBase,
        selection: Selection,
        manifest: Manifest | None,
        names: NameList | None,
    ) -> None:
        self.source = source
        self.engine = engine
        self.store = store
        self.base = base
        self.selection = selection
        self.manifest = manifest
        self.names = names
        self.lister = Lister(engine, store)
        folder = None if manifest or source.file else source.local_path
        self.staged = StagedFolders(folder, is_split=selection.nodes > 1) if folder else None
        self.moving_name: str | None = None  # such as NAME:latest, as SOURCE or as the list
        self.listing_sum = 0  # for shards, equal for equal listings, in whatever order
        self.order_sum = 0  # for shards, equal for lists of the same names in the same order
        self._may_change = _is_found_by_listing(source.digest, names)

    @property
    def account(self) -> Account | None:
        """What became of the list's rows."""
        return self.names.account if self.names else None

    def __str__(self) -> str:
        source = self.source
        if source.manifest:
            pinned = plural(source.manifest.files, "pinned file")
            return f"The source is {source.dataset or 'a manifest'}: {pinned} in {source.url}."
        if source.file:
            return f"The source is the one file {source.file!r} in {source.url}."
        how = "as a list names them" if self.names else "found by listing"
        include = ", ".join(self.selection.include)
        matching = f", that match {include}" if include else ""
        return f"The source is the files in {source.url}, {how}{matching}."

    @property
    def names_unconfirmed(self) -> bool:
        """They come from a list, and only storage knows whether they exist."""
        return self.names is not None and self.manifest is None

    @property
    def is_listed(self) -> bool:
        """If so, its entries do not come in the order of their names."""
        return self.names is None and self.manifest is None

    @property
    def is_whole(self) -> bool:
        """Whether it has every file of its source."""
        return not self.names and self.selection == Selection(seed=self.selection.seed)

    @property
    def is_packed(self) -> bool:
        return self.manifest is not None and self.manifest.info.packed

    def entries(self, *, spread: bool = False) -> EntryStream:
        """With `spread`, they may come in an order that is kinder to storage."""
        if self.moving_name and self.selection.nodes > 1:
            is_listing = self._may_change and self.manifest is None
            if not (self.selection.stable_shards or is_listing):
                raise moving_name_error(self.moving_name, self.source.dataset)
        return EntryStream(partial(self._select_if_ready, spread), self._estimate)

    async def all_entries(self) -> list[Entry]:
        async with aclosing(self.entries().batches()) as batches:
            return [entry async for batch in batches for entry in batch]

    @contextmanager
    def ending_on_failure(self, entry: Entry) -> Iterator[None]:
        """For a read of `entry` whose result is of no use without it."""
        doing = f"read {entry.path!r} from {self.source.dataset or self.store.url}"
        if entry.problem:
            raise StagerError(f"Could not {doing}: {unusable(entry).detail}")
        try:
            yield
        except RequestError as error:
            if not isinstance(ending := error.ending(doing), CredentialError):
                ending = StagerError(str(ending))
            raise ending from None

    async def _select_if_ready(self, spread: bool) -> Batches:
        ready = self.staged.while_ready() if self.staged else nullcontext()
        async with ready, aclosing(self._select(spread)) as batches:
            async for batch in batches:
                yield await in_thread(self.staged.checked, batch) if self.staged else batch

    def _estimate(self, count: int) -> int | None:
        share = self.names.share_read() if self.names else None
        if not share or not count:
            return None
        estimate = round(count / share)
        return max(count, min(estimate, self.selection.take or estimate))

    async def request(self) -> Requested:
        return Requested(
            source=self.source,
            shard=self.selection.shard and str(self.selection.shard),
            fingerprint=await fingerprint(
                self.store.url, self.source.digest, self.selection, self.names
            ),
            narrowing=request_hash(self.source.file, self.selection.include),
            base=self.base,
            names_unconfirmed=self.names_unconfirmed,
            account=self.account,
        )

    def leave_out(self, path: str) -> None:
        """A file that is being written into the source's own folder must not be listed."""
        if self.source.local_path and self.is_listed:
            name = os.path.relpath(path, os.path.realpath(self.source.local_path))
            if not name.startswith("../"):
                self.exclude(f"/{globs.escape(name)}", f"{OUT_TEMPORARY}*")

    def exclude(self, *patterns: str) -> None:
        self.selection = replace(self.selection, exclude=(*self.selection.exclude, *patterns))

    def shares(self, nodes: int) -> Shares:
        """Fed the whole selection, it tells what `--shard` would give each of `nodes`."""
        return Shares(self._deal(nodes))

    def _deal(self, nodes: int) -> Deal:
        if self.manifest and not self.names:
            return self.manifest.deal(self.selection, nodes)
        return self.selection.deal(
            nodes, packed=self.is_packed, may_change=lambda: self._may_change
        )

    @abc.abstractmethod
    def _select(self, spread: bool) -> Batches: ...

    def _nothing_selected(self) -> UsageError:
        """For a selection that is empty on all nodes. One empty shard is no mistake."""
        for_files = any("/" in glob and glob.endswith("*") for glob in self.selection.include)
        return UsageError(
            f"Nothing under {self.store.url} is selected. Check SOURCE, and any --include and "
            "--exclude; names are case-sensitive."
            + (" To match folders, end the glob with a slash." if for_files else "")
        )

    async def _apply_selection(self, batches: Batches) -> Batches:
        deal = self._deal(self.selection.nodes) if self.selection.nodes > 1 else None
        with closing(Selector(self.selection, deal)) as selector:
            seen = 0
            async with aclosing(batches):
                async for batch in batches:
                    seen += len(batch)
                    if deal and self.names:
                        names = "".join([entry.path for entry in batch])
                        self.order_sum = crc32(name_bytes(names), self.order_sum)
                    yield await in_thread(selector.feed, batch)  # it may wait for its disk
                    if selector.done:
                        break
            if self.staged and self.staged.is_empty_shard and not seen:
                return
            left_out = self.staged.left_out() if self.staged and self.is_listed else []
            if left_out and not selector.matched:
                raise UsageError(f"Nothing under {self.store.url} is selected. {left_out[0]}")
            for message in left_out:
                log.warning("%s", message)
            if not seen:
                raise UsageError(
                    f"Found no files under {self.store.url}. Check SOURCE and any --include; "
                    "names are case-sensitive. For the start of a name, end SOURCE with *."
                )
            if not selector.matched:
                raise self._nothing_selected()
            is_share = self.staged and (self.staged.shard or any(self.staged.shards_met))
            if self.is_listed and not is_share:
                yield await in_thread(selector.feed_unmatched)
            async for batch in iterate_in_thread(selector.finish()):
                yield batch


class ListedSubset(Subset):
    by_name = False  # list in the order of the names

    def _select(self, spread: bool) -> Batches:
        return self._apply_selection(self._list())

    async def _list(self) -> Batches:
        lister, selection, staged = self.lister, self.selection, self.staged
        if isinstance(self.store, FilesystemStore):
            self.store.leaves_out = selection.leaves_out
        if self.by_name or selection.take is not None:  # --take lists no more than it needs
            first_page = first_page_for(selection)
            streams = [lister.in_order(prefix, first_page) for prefix in selection.prefixes()]
        else:
            streams = [interleave([lister.in_parallel(prefix) for prefix in selection.prefixes()])]
        for stream in streams:
            async with aclosing(stream):
                async for batch in stream:
                    if selection.nodes > 1:
                        self.listing_sum += _sum_of(batch, selection)
                    yield (
                        await in_thread(staged.without_leftovers, batch, selection)
                        if staged
                        else batch
                    )


def _sum_of(listed: list[Entry], selection: Selection) -> int:
    """Over the names and versions of those that pass the globs."""
    if selection.include or selection.exclude:
        passes = selection.glob_filter()
        listed = [entry for entry in listed if passes(entry.path)]
    return sum_of_versions(listed)


class NamedSubset(Subset):
    names: NameList

    def _select(self, spread: bool) -> Batches:
        return self._apply_selection(self.names.without_repeats(self._read()))

    async def _read(self) -> Batches:
        async for item in iterate_in_thread(self.names.read(self.base)):
            if not isinstance(item, Pattern):
                yield item
                continue
            self._may_change = True
            glob, found = f"/{item.glob}", False
            matches = globs.matcher([glob])
            async for listed in self.lister.in_order(globs.literal_prefix(glob)):
                batch = [entry._replace(row=item.row) for entry in listed if matches(entry.path)]
                if batch and item.must_be_empty:
                    raise item.refusal(batch[0].path)
                found = found or bool(batch)
                yield batch
            if not found and not item.must_be_empty:
                yield [Entry(item.glob, row=item.row, problem=NO_MATCH)]


class PinnedSubset(Subset):
    manifest: Manifest

    _picked: PickedNames | None = None

    def _estimate(self, count: int) -> int | None:
        shard = self.selection.shard
        if self.names or self.selection != Selection(shard=shard):
            return None
        return max(count, self.manifest.info.files // (shard.count if shard else 1))

    def _select(self, spread: bool) -> Batches:
        if self.names is None:
            batches = iterate_in_thread(self._from_manifest(spread))
        else:
            picked = self.names.without_repeats(self._pick(self.names))
            batches = self._apply_selection(picked)
        return _with_neighbours_together(batches) if spread and self.is_packed else batches

    def _from_manifest(self, spread: bool) -> Iterator[list[Entry]]:
        found = False
        for batch in self.manifest.select(self.selection, spread=spread, reports=True):
            found = found or bool(batch)
            yield batch
        unshared = Selection(self.selection.include, self.selection.exclude)
        if not found and not any(self.manifest.select(unshared)):
            raise self._nothing_selected()

    async def _pick(self, names: NameList) -> Batches:
        if self._picked is None:
            self._picked = await in_thread(PickedNames, names.read(self.base), self.manifest)
            names.may_repeat = self._picked.may_repeat
        async for batch in iterate_in_thread(self._picked.batches()):
            yield batch


async def _with_neighbours_together(batches: Batches) -> Batches:
    """A list, or a manifest made from one, may name packed neighbours far apart.

    They are to share their requests, so scattered batches come last, sorted by where they lie.
    """
    with closing(ScratchTable(2)) as scattered:
        async with aclosing(batches):
            async for batch in batches:
                if is_scattered(batch):
                    await in_thread(scattered.add, ((storage_order(e), to_cell(e)) for e in batch))
                else:
                    yield batch
        async for rows in iterate_in_thread(scattered.by_key()):
            yield [from_cell(cell) for _, cell in rows]
