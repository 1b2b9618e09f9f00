"""Contenders that are Python scripts: `python -m bench.clients.NAME URL LIST DEST IN_FLIGHT`.

They are timed as whole processes, so they import nothing that they can do without.
"""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from urllib.parse import SplitResult, urlsplit

import uvloop

Worker = Callable[[SplitResult, Iterator[str], str], Awaitable[None]]


def run(worker: Worker) -> None:
    """Run IN_FLIGHT copies of `worker(url, names, dest)`, which all draw on the same names."""
    url, list_file, dest, in_flight = sys.argv[1:]
    with open(list_file) as lines:
        names = lines.read().splitlines()
    for folder in {name.rpartition("/")[0] for name in names}:
        os.makedirs(f"{dest}/{folder}", exist_ok=True)

    async def crew() -> None:
        remaining = iter(names)
        size = min(int(in_flight), len(names))
        await asyncio.gather(*[worker(urlsplit(url), remaining, dest) for _ in range(size)])

    uvloop.run(crew())
