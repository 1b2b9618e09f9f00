"""How commands speak: messages on stderr, results on stdout, and the exit code."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from typer import Exit
from typer.core import TyperArgument, TyperGroup

from stager.errors import DiskError, StagerError

_DEFECT = 70  # not 1, which says that all but the reported files are staged


class Output(NamedTuple):
    """How a command ends."""

    as_json: Mapping[str, object]  # for stdout, with --json
    text: str = ""  # for stdout, without --json
    summary: str = ""  # for stderr
    exit_code: int = 0

    def show(self, as_json: bool) -> None:
        if self.summary and (self.exit_code or not is_quiet()):
            say(self.summary)
        if as_json:
            print_json(self.as_json)
        elif self.text:
            print_result(self.text)


def is_quiet() -> bool:
    return logging.getLogger("stager").level == logging.ERROR


def printable(text: str) -> str:
    """Blob names are other people's text, and must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        if bar := getattr(sys.modules.get("tqdm"), "tqdm", None):  # it makes way for the line
            stack.enter_context(bar.external_write_mode(sys.stderr))
        print(printable(message), file=sys.stderr, flush=True)


def print_result(text: str, end: str = "\n") -> None:
    Stdout().write((text + end).encode(sys.stdout.encoding or "utf-8", "backslashreplace"))


class Stdout:
    """It may be a full disk, or a pipe whose reader has left."""

    def write(self, data: bytes) -> None:
        try:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            raise Exit(128 + signal.SIGPIPE) from None
        except OSError as error:
            say(f"stager: error: Cannot write to standard output: {error.strerror}.")
            raise Exit(DiskError.exit_code) from None


def print_json(result: Mapping[str, object]) -> None:
    import json

    print_result(json.dumps(result))


@contextlib.contextmanager
def reported_errors(as_json: bool = False) -> Iterator[None]:
    """Turn any error into a message and an exit code."""
    _fill_closed_streams()
    try:
        yield
    except Exit:
        raise
    except Exception as error:
        message, code = explain(error)
        say(f"stager: error: {message}")
        if as_json:
            report = error.report if isinstance(error, StagerError) else None
            done = report.as_dict() if report else {}
            with contextlib.suppress(Exit):
                print_json(done | {"error": message, "exit_code": code})
        raise Exit(code) from None


def explain(error: Exception) -> tuple[str, int]:
    from stager.storage.urls import hide_signatures, redact

    if isinstance(error, StagerError):  # it may quote a path that was really a SAS
        return hide_signatures(str(error)), error.exit_code
    if isinstance(error, OSError):
        advice = "Check the disks and folders in use, the current folder and TMPDIR among them."
        return f"{redact(str(error))}. {advice}", DiskError.exit_code
    import traceback

    last = traceback.extract_tb(error.__traceback__)[-1]
    what = f"{type(error).__name__} at {os.path.basename(last.filename)}:{last.lineno}"
    return f"A defect in stager ended the command: {what}: {redact(str(error))[:500]}", _DEFECT


def _fill_closed_streams() -> None:
    """Or the next file opened would take a stream's number, and the event loop would abort."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)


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
            from stager.storage.urls import hide_signatures

            vars(error)["message"] = hide_signatures(message)
        raise


def _drop_braces(command: Any) -> None:
    """Typer would show a required argument as {SOURCE}."""
    for item in command.params:
        if isinstance(item, TyperArgument) and item.required and item.metavar:
            vars(item)["get_usage_pieces"] = lambda _, name=item.metavar: [name]
    for inner in getattr(command, "commands", {}).values():
        _drop_braces(inner)
