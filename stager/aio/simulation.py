"""The simulator as the source of `demo` and of `bench --simulate`."""

import contextlib
from collections.abc import AsyncIterator

from stager.simulator import GeneratedBlobs, SimulatorProcess
from stager.threads import in_thread


@contextlib.asynccontextmanager
async def simulated_account(blobs: GeneratedBlobs, request_limit: int) -> AsyncIterator[str]:
    """The URL, with a SAS, of the blobs' prefix."""
    with contextlib.ExitStack() as running:
        process = SimulatorProcess(blobs, latency=0.02, request_limit=request_limit)
        await in_thread(running.enter_context, process)
        yield process.url(blobs.prefix)
