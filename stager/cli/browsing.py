"""`stager ls` and `stager cat`."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, BinaryIO, cast

from typer import Argument, Exit, Option

import stager
from stager.cli.output import Output, Stdout, explain, printable, say
from stager.cli.parsing import Source, command
from stager.options import CatOptions, LsOptions, Options

# Outer spaces, the start of JSON, YAML or a quoted cell, and what looks like a name with a label.
_MISREAD = re.compile(r'^[ "{\[]| \d*$|:$|\.\w+[,;|]')


@command("ls", LsOptions)
def ls(
    source: Source,
    long: Annotated[
        bool, Option("--long", "-l", help="Print a table with sizes and times.")
    ] = False,
    as_json: bool = False,
    **options: Any,
) -> None:
    """List one level of SOURCE. With -r or a selection, list every file below it.

    Names are printed as they are found, in a form that --files accepts.
    """
    from stager.blocking import iterate
    from stager.diagnostics.browsing import list_names

    unreadable = 0

    def batches() -> Iterator[list["stager.Listed"]]:
        nonlocal unreadable
        for batch in iterate(list_names(source, Options(LsOptions, options))):
            for item in batch:
                if item.problem and item.size is None:
                    unreadable += 1
                    say(f"stager: {item.path!r}: {item.problem}")
            yield [item for item in batch if item.size is not None or not item.problem]

    if as_json:
        _print_json(batches())
    else:
        _print_text(batches(), long)
    raise Exit(1 if unreadable else 0)


def _print_text(batches: Iterable[list["stager.Listed"]], long: bool) -> None:
    on_terminal = sys.stdout.isatty()

    def line(item: "stager.Listed") -> str:
        name = printable(_quoted(item.path)) if on_terminal else _quoted(item.path)
        if not long:
            return f"{name}\n"
        return f"{'' if item.size is None else item.size:>14}\t{item.modified or '':20}\t{name}\n"

    header = f"{'size':>14}\t{'modified':20}\tpath\n" if long else ""
    begun = False
    try:
        for batch in filter(None, batches):
            text = ("" if begun else header) + "".join(map(line, batch))
            begun = True
            _write(text)
    except Exit:  # nobody is reading
        raise
    except BaseException:
        if begun and not on_terminal:  # a pipe does not pass the exit code on
            from stager.lists.content import INCOMPLETE

            _write(f"{INCOMPLETE}\n")
        raise


def _print_json(batches: Iterable[list["stager.Listed"]]) -> None:
    """One object, written as it grows. An error that comes after its start goes inside it."""
    folders: list[str] = []
    begun, ending = False, dict[str, Any]()
    try:
        for batch in batches:
            folders += [item.path for item in batch if item.size is None]
            if files := [json.dumps(item._asdict()) for item in batch if item.size is not None]:
                _write((",\n" if begun else '{"files": [\n') + ",\n".join(files))
                begun = True
    except stager.StagerError as error:
        if not begun:
            raise
        ending["error"], ending["exit_code"] = explain(error)
        say(f"stager: error: {ending['error']}")
    rest = json.dumps({"folders": folders} | ending)[1:]
    _write(("\n" if begun else '{"files": [') + f"], {rest}\n")
    if ending:
        raise Exit(ending["exit_code"])


def _quoted(name: str) -> str:
    """In quotes, as in a CSV, where a list's reader would take the bare name for something else."""
    if name.isprintable() and not _MISREAD.search(name):
        return name
    return '"' + name.replace('"', '""') + '"'


def _write(text: str) -> None:
    Stdout().write(text.encode(errors="surrogateescape"))


@command("cat", CatOptions)
def cat(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="One file's URL or path, or any source with NAME.")
    ],
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Files of SOURCE.")
    ] = None,
    as_json: bool = False,
    **options: Any,
) -> Output | None:
    """Write files to standard output, one after another.

    With --json, the content is held in memory and printed as text, or else as base64.
    """
    if not as_json:
        stager.cat(source, *names or (), out=cast(BinaryIO, Stdout()), **options)
        return None
    import base64

    content = stager.cat(source, *names or (), **options)
    try:
        text, encoded = content.decode(), None
    except UnicodeDecodeError:
        text, encoded = None, base64.b64encode(content).decode()
    return Output({"bytes": len(content), "text": text, "base64": encoded})
