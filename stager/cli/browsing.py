"""`stager ls` and `stager cat`."""

import json
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, cast

from typer import Argument, Exit, Option, Typer

import stager
from stager.cli import flags
from stager.cli.output import Output, Stdout, explain, printable, say
from stager.options import CatOptions, LsOptions, Options

if TYPE_CHECKING:
    from stager import Listed

app = Typer()

# Outer spaces, the start of JSON, YAML or a quoted cell, and what looks like a name with a label.
_MISREAD = re.compile(r'^[ "{\[]| \d*$|:$|\.\w+[,;|]')


@flags.command(app, LsOptions)
def ls(
    source: flags.Source,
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

    printer = _JsonPrinter() if as_json else _TextPrinter(long)
    missing = False
    try:
        for batch in iterate(list_names(source, Options(LsOptions, options))):
            for item in batch:
                if item.problem and item.size is None:
                    missing = True
                    say(f"stager: {item.path!r}: {item.problem}")
            printer.add([item for item in batch if item.size is not None or not item.problem])
    except stager.StagerError as error:
        if not (as_json and printer.begun):
            raise
        message, code = explain(error)
        say(f"stager: error: {message}")
        printer.end(error=message, exit_code=code)
        raise Exit(code) from None
    printer.end()
    raise Exit(1 if missing else 0)


class _TextPrinter:
    def __init__(self, long: bool) -> None:
        self.begun = False
        self._long = long
        self._on_terminal = sys.stdout.isatty()

    def add(self, items: Iterable["Listed"]) -> None:
        lines = list(map(self._line, items))
        if lines and not self.begun:
            self.begun = True
            if self._long:
                lines.insert(0, f"{'size':>14}\t{'modified':20}\tpath")
        _write("".join(f"{line}\n" for line in lines))

    def _line(self, item: "Listed") -> str:
        name = _quoted(item.path)
        if self._on_terminal:
            name = printable(name)
        if not self._long:
            return name
        return f"{'' if item.size is None else item.size:>14}\t{item.modified or '':20}\t{name}"

    def end(self, **_: object) -> None:
        pass


class _JsonPrinter:
    """One object, written as it grows."""

    def __init__(self) -> None:
        self.begun = False
        self._folders: list[str] = []

    def add(self, items: Iterable["Listed"]) -> None:
        text = ""
        for item in items:
            if item.size is None:
                self._folders.append(item.path)
                continue
            text += (",\n" if self.begun else '{"files": [\n') + json.dumps(item._asdict())
            self.begun = True
        _write(text)

    def end(self, **error: object) -> None:
        rest = json.dumps({"folders": self._folders} | error)[1:]
        _write(("\n" if self.begun else '{"files": [') + f"], {rest}\n")


def _quoted(name: str) -> str:
    """In quotes, as in a CSV, where a list's reader would take the bare name for something else."""
    if name.isprintable() and not _MISREAD.search(name):
        return name
    return '"' + name.replace('"', '""') + '"'


def _write(text: str) -> None:
    Stdout().write(text.encode(errors="surrogateescape"))


@flags.command(app, CatOptions)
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
