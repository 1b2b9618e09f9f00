"""The `stager` command's process: its limits, its signals and its end."""

import contextlib
import gc
import os
import signal
import sys


class Signalled(BaseException):
    """SIGINT, SIGTERM or SIGHUP arrived."""


def _raise_signalled(number: int, _: object) -> None:
    raise Signalled(number)


def main() -> None:
    if sys.getfilesystemencoding() != "utf-8" and os.environ.get("PYTHONUTF8") != "1":
        # Blob names are UTF-8, whatever the locale.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    gc.set_threshold(50_000, 20, 20)  # entries hold no cycles, and there are millions
    # Imported only now, so that the collector leaves their objects alone too.
    from stager.cli.app import build_app
    from stager.cli.output import say
    from stager.launchers import note_command_start
    from stager.linux import allow_most_open_files

    allow_most_open_files()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, _raise_signalled)
    note_command_start()
    gc.freeze()  # which spares a short run its only collection
    code = 0
    try:
        build_app(sys.argv[1:])(prog_name="stager")
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else 1
    except Signalled as ending:
        say(f"stager: stopped by {signal.Signals(ending.args[0]).name}.")
        code = 128 + ending.args[0]
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(code)  # a thread may be stuck on a dead disk or a pipe, and must not hold us up
