"""`hook`, `wait`, `recipe` and `doctor`. `wait` runs as a probe, so the others load late."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from stager.files import Place
from stager.node.config import read_config
from stager.node.readiness import Ready, targets_of, wait_until_ready
from stager.node.status import HookReport
from stager.options import DoctorOptions, HookOptions, Options, RecipeOptions, WaitOptions

if TYPE_CHECKING:
    from stager.diagnostics.doctor import DoctorReport
    from stager.node.recipes import Recipe


async def hook(config: Place, **keywords: Unpack[HookOptions]) -> HookReport:
    """Download or mount every dataset of a TOML config, as at a node's start-up.

    Files that fail are in the report. What ends a whole dataset raises a `StagerError` once the
    others are done, with the report as its `report`. With `check`, it only finds out whether the
    config would work here. With `supervise`, a hook that succeeds does not return.
    """
    from stager.node.hook import check_hook, run_hook, supervise
    from stager.node.refusals import dests_of_config, recording_refusal
    from stager.node.status import refuse_foreign_files

    def dests() -> list[object]:
        return dests_of_config(config, check=bool(keywords.get("check")))

    async with recording_refusal(dests):
        options = Options(HookOptions, keywords)
        read = read_config(config)
        refuse_foreign_files(read.settings)
    if options.check:
        return await check_hook(read, options.timeout)
    report = await run_hook(read, options.timeout, options.progress)
    if options.supervise and report.ready:
        await supervise(read, report, options.timeout)
    return report


async def wait(dest: Place | Sequence[Place], **keywords: Unpack[WaitOptions]) -> Ready:
    """Return once `dest` is ready, or raise the error of the run that failed to stage it.

    `dest` is a folder, a hook's config, or a list of these. The result describes the first folder,
    and its `datasets` every one. With `for_source`, a folder that holds anything else is not ready.
    When `timeout` passes it raises `UnavailableError`; 0 looks once.
    """
    options = Options(WaitOptions, keywords)
    places = [dest] if isinstance(dest, str) or not isinstance(dest, Sequence) else dest
    return await wait_until_ready(targets_of(places, options), options.timeout)


async def recipe(kind: str, config: Place, **keywords: Unpack[RecipeOptions]) -> "Recipe":
    """What runs a config's hook under systemd, cloud-init, kubernetes, slurm or azureml."""
    from stager.node.recipes import make_recipe

    return make_recipe(kind, read_config(config), Options(RecipeOptions, keywords))


async def doctor(source: Place | None = None, **keywords: Unpack[DoctorOptions]) -> "DoctorReport":
    """Check what this machine needs in order to stage `source`, and give the fix for each failure.

    A check that fails raises nothing: it is in the report, which has the `exit_code`.
    """
    from stager.diagnostics.doctor import Checkup
    from stager.sources.session import Session

    options = Options(DoctorOptions, keywords)
    async with Session(options) as session:
        return await Checkup(session, options).run(source)
