"""`ls` and `cat`."""

import io
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import BinaryIO, Unpack

from stager.diagnostics.browsing import Listed, contents, list_names
from stager.files import Place
from stager.options import CatOptions, LsOptions, Options, SelectionOptions
from stager.threads import deadline, in_thread


async def ls(source: Place, **keywords: Unpack[LsOptions]) -> AsyncGenerator[Listed, None]:
    """Yield the files and folders at the top of `source`, as they are found.

    With `recursive`, or with any selection, it yields the files at every depth.
    """
    async with aclosing(list_names(source, Options(LsOptions, keywords))) as batches:
        async for batch in batches:
            for item in batch:
                yield item


async def cat(
    source: Place, *names: str, out: BinaryIO | None = None, **keywords: Unpack[CatOptions]
) -> bytes:
    """The bytes of the file `source`, or of its files `names`, one after another.

    With `out`, they are written there as they arrive, and nothing is returned.
    """
    options = Options(SelectionOptions, {}).replace(**vars(Options(CatOptions, keywords)))
    memory = io.BytesIO()
    async with deadline(options.timeout), aclosing(contents(source, names, options)) as chunks:
        async for chunk in chunks:
            await in_thread((out or memory).write, chunk)
    return memory.getvalue()
