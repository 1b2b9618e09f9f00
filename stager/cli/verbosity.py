"""-q, -v and -vv: how much a command says on stderr."""

import logging
from typing import Annotated

import typer

from stager.cli.output import say

Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only results and errors.")]
Verbose = Annotated[
    int,
    typer.Option(
        "--verbose",
        "-v",
        count=True,
        show_default=False,
        help="Tell of each step and of retries. -vv tells of every request.",
    ),
]

log = logging.getLogger("stager")  # never the root: other libraries log URLs with their SAS


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from stager.storage.urls import hide_signatures

        say(hide_signatures(self.format(record)))


_handler = _ToStderr()


def set_verbosity(quiet: bool, verbose: int) -> None:
    """The flags may stand before the command's name or after it, so this may be called twice."""
    log.addHandler(_handler)
    if quiet:
        log.setLevel(logging.ERROR)
    elif verbose:
        log.setLevel(logging.INFO if verbose == 1 else logging.DEBUG)
    form = "%(asctime)s stager: %(message)s" if is_verbose() else "stager: %(message)s"
    _handler.setFormatter(logging.Formatter(form))


def is_verbose() -> bool:
    return log.level in (logging.INFO, logging.DEBUG)
