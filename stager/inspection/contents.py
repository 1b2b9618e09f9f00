"""`cat`: files' bytes in order, with the next ranges already on their way."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from stager.engine.reads import read_chunks
from stager.errors import CredentialError, StagerError, UsageError
from stager.files import Place
from stager.manifests.entry import Entry
from stager.option_parsing import Options, place_text
from stager.progress import Progress, reporting, without_bar
from stager.session import Session
from stager.sources.failures import unusable
from stager.sources.patterns import ExactNames, split_name
from stager.sources.subset import Subset
from stager.store.base import Cause, RequestError
from stager.store.urls import redact, scheme_of

Chunks = AsyncGenerator[bytes, None]


async def contents(source: Place, names: Sequence[str], options: Options) -> Chunks:
    """One file after another. The first that fails ends it, so the output has no holes."""
    place = place_text(source, "SOURCE")
    files = size = 0
    async with (
        reporting(without_bar(options.progress), lambda: Progress(files, bytes=size)),
        Session(options) as session,
    ):
        if not names:
            place, names = _folder_and_name(session, place)
        wanted = ExactNames([Entry(name) for name in names]) if names else None
        subset = await session.open_subset(place, options.replace(files=wanted))
        async with aclosing(subset.entries().batches()) as batches:
            entries = {entry.path: entry async for batch in batches for entry in batch}
        for name in names or entries:
            try:
                if (entry := entries[name]).problem:
                    raise RequestError(Cause.BAD_NAME, unusable(entry).detail)
                chunks = read_chunks(subset.engine, subset.store, entry, checksum=options.checksum)
                async with aclosing(chunks):
                    async for chunk in chunks:
                        size += len(chunk)
                        yield chunk
            except RequestError as error:
                raise _failure(subset, name, error) from None
            files += 1


def _folder_and_name(session: Session, place: str) -> tuple[str, list[str]]:
    version, _, name = place.partition("/")
    if name and not scheme_of(place) and session.is_version(version):
        return (place, []) if name == "labels" else (version, [name])
    if session.is_version(place) or not (split := split_name(place)):
        raise UsageError(
            f"{redact(place)} names no file. Add the file's name: stager cat SOURCE NAME."
        )
    return split.folder, [split.rest]


def _failure(subset: Subset, name: str, error: RequestError) -> StagerError:
    doing = f"read {name!r} from {subset.source.dataset or subset.store.url}"
    ending = error.ending(doing)
    return ending if isinstance(ending, CredentialError) else StagerError(str(ending))
