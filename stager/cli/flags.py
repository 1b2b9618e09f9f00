"""Flags that several commands share. Each becomes the library's keyword of the same name."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

Command = Callable[..., None]

Source = Annotated[
    str,
    Argument(
        metavar="SOURCE",
        help="A container or prefix URL, a folder, a manifest, or a dataset as NAME:VERSION.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object on stdout.")]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="Give up after this long, with exit code 5.")
]
Checksum = Annotated[bool, Option(help="Compare each file with its stored MD5, if it has one.")]


def _flag(name: str, kind: Any, metavar: str | None, text: str, default: object = None) -> Any:
    option = Option("--" + name.replace("_", "-"), metavar=metavar, help=text)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


SELECTION = [
    _flag("files", list[str] | None, "LIST", "Only names in this list: a path, URL or - (stdin)."),
    _flag("column", str | None, "NAME", "The list's column that holds the names."),
    _flag("include", list[str] | None, "GLOB", "Only names that match. Can be repeated."),
    _flag("exclude", list[str] | None, "GLOB", "No names that match. Can be repeated."),
    _flag("take", int | None, "N", "Only the first N files."),
    _flag("sample", int | None, "N", "Only N files, drawn at random."),
    _flag("seed", int, "S", "The seed of --sample.", 0),
    _flag("shard", str | None, "K/N|auto", "Only node K's share among N nodes, counting from 0."),
    _flag("group_by_stem", bool, None, "Keep a.jpg and a.png in the same shard.", False),
]
CONNECTION = [
    _flag("sas_file", str | None, "FILE", "Read the SAS from this file, and follow its changes."),
    _flag("registry", str | None, "URL", "Where datasets are registered. Or set STAGER_REGISTRY."),
    _flag("concurrency", int | None, "N", "At most N requests at once. By default, 256."),
    _flag("max_requests", float | None, "N", "At most N requests a second."),
    _flag("max_bandwidth", str | None, "SIZE", "At most this many bytes a second, such as 200M."),
]


def with_flags(*groups: list[inspect.Parameter]) -> Callable[[Command], Command]:
    """Show the groups' flags to Typer in place of the command's `**options`."""

    def add(command: Command) -> Command:
        @functools.wraps(command)
        def call(**values: Any) -> None:
            if lists := values.get("files"):  # taken as repeatable, so that none is dropped unseen
                if len(lists) > 1:
                    advice = "give one list. To join several: cat a.txt b.txt | stager ..."
                    raise BadParameter(f"{advice} --files -", param_hint="'--files'")
                values["files"] = lists[0]
            command(**values)

        signature = inspect.signature(command)
        own = [item for item in signature.parameters.values() if item.kind is not item.VAR_KEYWORD]
        shared = [flag for group in groups for flag in group]
        call.__signature__ = signature.replace(parameters=own + shared)  # type: ignore[attr-defined]
        call.__annotations__ = {item.name: item.annotation for item in own + shared}
        return call

    return add
