"""The `stager` command."""

import contextlib
import gc
import importlib
import logging
import os
import resource
import signal
import sys
from itertools import groupby
from typing import Annotated

from typer import Exit, Option, Typer

from stager.cli.output import say, set_verbosity
from stager.cli.parsing import COMMANDS, Command, Group, Quiet, Verbose, with_flags
from stager.launchers import note_command_start

_MODULES = ("browsing", "transfers", "manifests", "registry", "nodes")  # in the order of --help
_GROUPS = {
    "checkpoint": "Save and restore checkpoints, whole or not at all.",
    "datasets": "List, compare, name and delete registered versions.",
    "cache": "Show and free the space that the cache takes.",
}


class Signalled(BaseException):
    """SIGINT, SIGTERM or SIGHUP arrived."""


def _raise_signalled(number: int, _: object) -> None:
    raise Signalled(number)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"stager {version('stager')}")
        raise Exit


def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
    quiet: Quiet = False,
    verbose: Verbose = 0,
) -> None:
    """Put a chosen subset of an Azure Blob container on this machine, by download or mount.

    \b
    stager download "https://ACCOUNT.blob.core.windows.net/photos?SAS" data --files labels.csv
    stager demo
    """
    set_verbosity(quiet, verbose)


def _build(arguments: list[str]) -> Typer:
    app = Typer(
        cls=Group,
        callback=_root,
        no_args_is_help=True,
        add_completion=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,  # they print local variables, which may hold secrets
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for module in _MODULES:
        importlib.import_module(f"stager.cli.{module}")
    # Making flags takes time, so only the command that is asked for gets them.
    asked = [name for name in COMMANDS if name.split()[:1] == arguments[:1]]
    for word, names in groupby(asked or COMMANDS, lambda name: name.split()[0]):
        part = Typer(no_args_is_help=True, help=_GROUPS.get(word))
        for name in names:
            part.command(name.split()[-1], cls=Command)(with_flags(*COMMANDS[name]))
        app.add_typer(part, name=word if word in _GROUPS else None)
    return app


def main() -> None:
    if sys.getfilesystemencoding() != "utf-8" and os.environ.get("PYTHONUTF8") != "1":
        # Blob names are UTF-8, whatever the locale.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    gc.set_threshold(50_000, 20, 20)  # entries hold no cycles, and there are millions
    with contextlib.suppress(ValueError, OSError):
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, _raise_signalled)
    note_command_start()
    logging.getLogger("stager.summary").disabled = True  # commands print their own
    code = 0
    try:
        _build(sys.argv[1:])(prog_name="stager")
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else 1
    except Signalled as ending:
        say(f"stager: stopped by {signal.Signals(ending.args[0]).name}.")
        code = 128 + ending.args[0]
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(code)  # a thread may be stuck on a dead disk or a pipe, and must not hold us up
