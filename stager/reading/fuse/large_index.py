"""The index of a whole large manifest, built on several cores. Only a mount's process may fork."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context

from stager.reading.fuse.supervisor import follow_parent
from stager.reading.indexing import Builder
from stager.selection.entry import are_plainly_safe
from stager.selection.manifest_file import Manifest
from stager.selection.selection import Selection
from stager.sources.subset import Subset
from stager.threads import usable_cores

_FEWEST_FILES = 100_000
_MOST_WORKERS = 6  # this process, which inflates and hashes, keeps no more busy
_TEXTS_IN_A_PART = 10  # each is a slice, or a MiB of one

_manifest: Manifest  # in a worker


def build_in_parallel(subset: Subset) -> Builder | None:
    """None if the subset must be read entry by entry."""
    manifest, selection = subset.manifest, subset.selection
    if manifest is None or manifest.info.files < _FEWEST_FILES:
        return None
    if subset.names or selection != Selection(seed=selection.seed):
        return None
    whole = Builder()
    for part in _parts(manifest, min(usable_cores(), _MOST_WORKERS)):
        if part is None:
            return None
        whole.extend(part)
    return whole


def _parts(manifest: Manifest, workers: int) -> Iterator[Builder | None]:
    parts: deque[Future[Builder | None]] = deque()
    lines = manifest.lines()
    with ProcessPoolExecutor(workers, get_context("fork"), _begin, (manifest,)) as pool:
        while texts := list(islice(lines, _TEXTS_IN_A_PART)):
            parts.append(pool.submit(_build, texts))
            if len(parts) > 4 * workers:
                yield parts.popleft().result()
        yield from (part.result() for part in parts)


def _begin(manifest: Manifest) -> None:
    global _manifest
    _manifest = manifest
    follow_parent()


def _build(texts: list[bytes]) -> Builder | None:
    """None if a name may have to be left out."""
    part = Builder()
    for text in texts:
        paths, sizes, etags, md5s, version_ids, blobs, *places = _manifest.columns(text)
        if not are_plainly_safe([*paths, *(blob for blob in set(blobs) if blob is not None)]):
            return None
        part.add_columns(paths, sizes, [etags, md5s, version_ids, blobs], places)
    return part
