"""The `stager` command."""

import contextlib
import gc
import importlib
import logging
import os
import resource
import signal
import sys
from typing import Annotated

from typer import Exit, Option, Typer

from stager.cli.output import Commands, say
from stager.cli.verbosity import Quiet, Verbose, set_verbosity
from stager.launchers import note_command_start

# Each module has an `app`. A command loads only its own, which keeps start-up short.
_GROUPS = {
    "browsing": ["ls", "cat"],
    "downloads": ["download"],
    "uploads": ["upload"],
    "checkpoints": ["checkpoint"],
    "mounts": ["mount", "unmount"],
    "manifests": ["manifest", "inspect", "verify"],
    "registry": ["publish", "register", "datasets"],
    "caches": ["status", "cache"],
    "nodes": ["hook", "wait", "recipe", "doctor"],
    "trials": ["bench", "demo"],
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
        cls=Commands,
        callback=_root,
        no_args_is_help=True,
        add_completion=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,  # they print local variables, which may hold secrets
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    named = [group for group, commands in _GROUPS.items() if set(arguments[:1]) & set(commands)]
    for group in named or _GROUPS:
        app.add_typer(importlib.import_module(f"stager.cli.{group}").app)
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
