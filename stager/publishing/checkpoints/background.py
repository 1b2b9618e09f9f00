"""A save that runs while training goes on."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Unpack

from stager.blocking import run
from stager.files import Place
from stager.options import Options, SaveOptions
from stager.progress import log
from stager.publishing.checkpoints.saving import LocalCheckpoint, SaveReport, save

_saver = ThreadPoolExecutor(1, "stager-save")  # one at a time, so that the last is the newest
# Python would wait for the saver only after it has closed the thread pools that a save needs.
threading._register_atexit(_saver.shutdown)  # type: ignore[attr-defined]


def save_checkpoint_in_background(
    folder: Place, url: Place, **keywords: Unpack[SaveOptions]
) -> Future[SaveReport]:
    """Start `save_checkpoint`, and return at once. The future has its report, or its error.

    Leave the folder as it is until the future is done, or the save fails. Saves run in the order
    in which they were started, and the program waits for them before it exits.
    """
    options = Options(SaveOptions, {"progress": False, **keywords})
    local = LocalCheckpoint(folder, options)  # now, before the trainer can write the next one

    def work() -> SaveReport:
        try:
            return run(save(local, url, options))
        except Exception as error:
            log.error("The save of %r failed. %s", local.name, error)  # nobody may ask the future
            raise

    return _saver.submit(work)
