"""Corrections to what Typer prints about the command line."""

import contextlib
from collections.abc import Iterator
from typing import Any

from typer.core import TyperArgument, TyperGroup


class Commands(TyperGroup):
    """Typer's errors quote arguments, and a misplaced one may be a URL with its SAS."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _drop_braces(self)
        with _without_secrets():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _without_secrets():
            return super().invoke(ctx)


@contextlib.contextmanager
def _without_secrets() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Typer does not export the class of its usage errors
        if isinstance(message := getattr(error, "message", None), str):
            from stager.store.urls import hide_signatures

            vars(error)["message"] = hide_signatures(message)
        raise


def _drop_braces(command: Any) -> None:
    """Typer would show a required argument as {SOURCE}."""
    for item in command.params:
        if isinstance(item, TyperArgument) and item.required and item.metavar:
            vars(item)["get_usage_pieces"] = lambda _, name=item.metavar: [name]
    for inner in getattr(command, "commands", {}).values():
        _drop_braces(inner)
