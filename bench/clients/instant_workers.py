"""The command, with workers whose source and sink cost nothing. Last, it prints its CPU seconds.

The parent fetches nothing itself here, so all that it spends is planning, dealing and counting.
"""

import os
import time

from stager.cli.main import main as command
from stager.engine import workers
from stager.engine.engine import Engine
from stager.engine.jobs import Job
from stager.engine.pipeline import Part
from stager.staging.worker import FolderWorker, Result
from stager.storage.base import Store
from stager.storage.body import Properties

_FOUND = Properties(16_384, "0x8DD2E0B1F0A4C57")


class InstantWorker(FolderWorker):
    moved, files = 0, ()

    def __init__(self, engine: Engine, store: Store) -> None:
        self._holding = self._held = self
        self._not_landed, self._digesting = {}, True

    async def handle(self, job: Job) -> Result:
        return [Part(entry, _FOUND, 0, _FOUND.size, True) for entry in job.entries]


def main() -> None:
    from bench.clients import instant_workers  # under the name that workers can import

    room = workers._Worker.room.fget
    workers._Worker.room = property(
        lambda worker: room(worker) if isinstance(worker.lanes, workers.Process) else 0
    )
    FolderWorker.in_worker = lambda _: instant_workers.InstantWorker
    leave = os._exit
    os._exit = lambda code: (print(time.process_time(), flush=True), leave(code))
    command()


if __name__ == "__main__":
    main()
