"""How commands speak: messages on stderr, results on stdout, and the exit code."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from typer import Exit

from stager.errors import DiskError, StagerError
from stager.redaction import hide_signatures, redact

if TYPE_CHECKING:
    from stager.formats import Result

_DEFECT = 70  # not 1, which says that all but the reported files are staged

log = logging.getLogger("stager")  # never the root: other libraries log URLs with their SAS


class Output(NamedTuple):
    """How a command ends."""

    result: "Result | Mapping[str, object]"  # for stdout, with --json
    text: str = ""  # for stdout, without --json
    summary: str = ""  # for stderr
    exit_code: int = 0
    verbatim: bool = False  # the text is a file for another program, so nothing in it is escaped

    def show(self, as_json: bool) -> None:
        if self.summary and (self.exit_code or not is_quiet()):
            say(self.summary)
        if as_json:
            import json

            result = self.result if isinstance(self.result, Mapping) else self.result.as_dict()
            Stdout().write(json.dumps(result).encode() + b"\n")
        elif self.text:
            text = self.text if self.verbatim else printable(self.text) + "\n"
            Stdout().write(text.encode(sys.stdout.encoding or "utf-8", "backslashreplace"))


def printable(text: str) -> str:
    """Blob names are other people's text, and must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        if bar := getattr(sys.modules.get("tqdm"), "tqdm", None):  # it makes way for the line
            stack.enter_context(bar.external_write_mode(sys.stderr))
        print(printable(message), file=sys.stderr, flush=True)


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


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(hide_signatures(self.format(record)))


_handler = _ToStderr()


def set_verbosity(quiet: bool, verbose: int) -> None:
    """The flags may stand before the command's name or after it, so this may be called twice."""
    log.addHandler(_handler)
    if quiet:
        log.setLevel(logging.ERROR)
    elif verbose:
        log.setLevel(logging.INFO if verbose == 1 else logging.DEBUG)
    time = "%(asctime)s " if log.level in (logging.INFO, logging.DEBUG) else ""
    _handler.setFormatter(logging.Formatter(f"{time}stager: %(message)s"))


def is_quiet() -> bool:
    return log.level == logging.ERROR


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
                Output(done | {"error": message, "exit_code": code}).show(as_json)
        raise Exit(code) from None


def explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, StagerError):
        return str(error), error.exit_code
    if isinstance(error, OSError):
        advice = "Check the disks and folders in use, the current folder and TMPDIR among them."
        return f"{redact(str(error))}. {advice}", DiskError.exit_code
    import traceback

    last = traceback.extract_tb(error.__traceback__)[-1]
    what = f"{type(error).__name__} at {os.path.basename(last.filename)}:{last.lineno}"
    return f"A defect in stager ended the command: {what}: {redact(str(error))[:500]}", _DEFECT


def _fill_closed_streams() -> None:
    """Otherwise the next file would take a stream's number, and the event loop would abort."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)
