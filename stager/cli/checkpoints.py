"""`stager checkpoint`."""

from typing import Annotated, Any

from typer import Argument, Typer

import stager
from stager.cli import flags
from stager.cli.output import Output, printable
from stager.cli.summaries import download_summary
from stager.options import ListCheckpointsOptions, RestoreOptions, SaveOptions
from stager.units import format_duration, format_size, plural

app = Typer()
checkpoint = Typer(no_args_is_help=True, help="Save and restore checkpoints, whole or not at all.")
app.add_typer(checkpoint, name="checkpoint")

Url = Annotated[str, Argument(metavar="URL", help="The run's prefix in Blob storage.")]


@flags.command(checkpoint, SaveOptions)
def save(
    folder: Annotated[str, Argument(metavar="FOLDER", help="The checkpoint takes its name.")],
    url: Url,
    **options: Any,
) -> Output:
    """Store a folder as a checkpoint. It exists once all of it has arrived."""
    report = stager.save_checkpoint(folder, url, **options)
    lines = [
        f"Saved {plural(report.files, 'file')} in {report.url} "
        f"({format_size(report.bytes)} sent in {format_duration(report.seconds)})."
    ]
    if not report.whole:
        lines.append("The checkpoint exists once the other nodes have saved theirs.")
    if report.deleted:
        lines.append(f"Deleted the older {', '.join(report.deleted)}.")
    return Output(report.as_dict(), summary="\n".join(lines))


@flags.command(checkpoint, RestoreOptions)
def restore(
    url: Url,
    dest: Annotated[str, Argument(metavar="DEST", help="The folder where its files land.")],
    **options: Any,
) -> Output:
    """Put the newest whole checkpoint in a folder, and leave no file of another there."""
    report = stager.restore_checkpoint(url, dest, **options)
    if report.name is None:
        named = f" named {options['name']!r}" if options.get("name") else ""
        summary = f"There is no checkpoint{named} yet in {report.source}."
        return Output(report.as_dict(), summary=summary)
    return Output(report.as_dict(), summary=f"Restored {report.name}. {download_summary(report)}")


@flags.command(checkpoint, ListCheckpointsOptions, "list")
def list_(url: Url, **options: Any) -> Output:
    """Show the whole checkpoints. The newest is the last."""
    found = stager.list_checkpoints(url, **options)
    width = max((len(each.name) for each in found), default=0)
    lines = [
        f"{each.name:{width}}  {each.completed}  {format_size(each.bytes):>10}  {each.url}"
        for each in found
    ]
    as_json = {"checkpoints": [each.as_dict() for each in found]}
    return Output(as_json, printable("\n".join(lines)), "" if found else "There is no checkpoint.")
