"""How commands speak: messages on stderr, `--json` on stdout, and the exit code."""

import contextlib
import sys
from collections.abc import Iterator, Mapping

from typer import Exit

from stager.errors import StagerError


def printable(text: str) -> str:
    """Blob names are other people's text, and must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def print_json(result: Mapping[str, object]) -> None:
    import json

    print(json.dumps(result), flush=True)


@contextlib.contextmanager
def reported_errors(as_json: bool = False) -> Iterator[None]:
    """Turn stager's errors into a message and an exit code."""
    try:
        yield
    except StagerError as error:
        say(f"stager: error: {error}")
        if as_json:
            done = error.report.as_dict() if error.report else {}
            print_json(done | {"error": str(error), "exit_code": error.exit_code})
        raise Exit(error.exit_code) from None
