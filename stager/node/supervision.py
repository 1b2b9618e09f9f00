"""A hook that stays after its datasets are ready, and mounts again what dies."""

import asyncio
from dataclasses import replace
from typing import NoReturn

from stager.node import boot
from stager.node.config import Config
from stager.node.jobs import run_hook
from stager.node.monitor import as_it_stands, start_monitor
from stager.node.outcome import HookReport, StatusFiles
from stager.progress import log
from stager.threads import in_thread

_LOOK_SECONDS = 1.0


async def supervise(config: Config, report: HookReport, timeout: float | None) -> NoReturn:
    """It ends only with the error of a mount that cannot be made again."""
    # The run that mounts again covers only some datasets, so it must not write the status files.
    settings = {
        key: value
        for key, value in config.settings.items()
        if key not in ("status_file", "prometheus_file")
    }
    mounts = [dataset for dataset in report.datasets if dataset.mode == "mount"]
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        current = [await in_thread(as_it_stands, dataset) for dataset in mounts]
        # One that a later run has made not ready is alive, and this config must not undo that.
        current = [dataset for dataset in current if not (dataset.mount and dataset.mount.hold)]
        if lost := [dataset.dest for dataset in current if dataset.state in ("failed", "stopped")]:
            log.warning("Mounting %s again.", ", ".join(lost))
            tables = [table for table in config.datasets if table["dest"] in lost]
            await run_hook(replace(config, settings=settings, datasets=tables), timeout, False)
            files = StatusFiles(config.settings)
            with boot.umask(settings.get("umask")):
                files.write(HookReport([await in_thread(as_it_stands, d) for d in report.datasets]))
                start_monitor(files, report)
