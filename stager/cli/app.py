"""Puts the commands together."""

import importlib
import logging
from itertools import groupby
from typing import Annotated

from typer import Exit, Option, Typer

from stager.cli.output import set_verbosity
from stager.cli.parsing import COMMANDS, Command, Group, Quiet, Verbose, with_flags

_MODULES = ("browsing", "transfers", "manifests", "registry", "nodes")  # in the order of --help
_GROUPS = {
    "checkpoint": "Save and restore checkpoints, whole or not at all.",
    "datasets": "List, compare, name and delete registered versions.",
    "cache": "Show and free the space that the cache takes.",
}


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


def build_app(arguments: list[str]) -> Typer:
    logging.getLogger("stager.summary").disabled = True  # commands print their own
    app = Typer(
        cls=Group,
        callback=_root,
        no_args_is_help=True,
        add_completion=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,  # they print local variables, which may hold secrets
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    # Making flags takes time, so only the command that is asked for gets them.
    for module in _MODULES:
        importlib.import_module(f"stager.cli.{module}")
        if asked := [name for name in COMMANDS if name.split()[:1] == arguments[:1]]:
            break
    for word, names in groupby(asked or COMMANDS, lambda name: name.split()[0]):
        part = Typer(no_args_is_help=True, help=_GROUPS.get(word))
        for name in names:
            part.command(name.split()[-1], cls=Command)(with_flags(*COMMANDS[name]))
        app.add_typer(part, name=word if word in _GROUPS else None)
    return app
