"""Runs the installed `stager` command, as a user would."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

EXECUTABLE = Path(sys.executable).with_name("stager")
TIMEOUT = 120


@dataclass(frozen=True)
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def _checked(result, code):
    __tracebackhide__ = True
    output = f"\n--- stdout\n{result.stdout}\n--- stderr\n{result.stderr}"
    assert "Traceback (most recent call last)" not in result.stderr, f"a traceback{output}"
    assert "A defect in stager" not in result.stderr, f"an unexpected error{output}"
    assert code is None or result.code == code, f"exit code {result.code}, not {code}{output}"
    return result


def _environment(changes):
    merged = os.environ | (changes or {})
    return {name: str(value) for name, value in merged.items() if value is not None}


def _text(output):
    return output.decode(errors="replace")


class Background(subprocess.Popen):
    """A running command, in a process group of its own, whose output can be read at any time."""

    def __init__(self, argv, folder, **options):
        self._out, self._err = folder / "stdout", folder / "stderr"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            super().__init__(argv, start_new_session=True, **defaults | options)

    def stdout_so_far(self):
        return _text(self._out.read_bytes())

    def stderr_so_far(self):
        return _text(self._err.read_bytes())

    def finish(self, code=0, timeout=TIMEOUT):
        """Wait for the end, and check it like a command run in the foreground."""
        __tracebackhide__ = True
        self.wait(timeout)
        return _checked(Result(self.returncode, self.stdout_so_far(), self.stderr_so_far()), code)

    def kill_group(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


class Command:
    """In `env`, a value of None unsets the variable. Other options go to subprocess."""

    def __init__(self, scratch):
        self._scratch = scratch
        self._started = []

    def __call__(self, *args, env=None, input="", code=0, timeout=TIMEOUT, **options):
        """Run to the end. Fails on a traceback, or an exit code other than `code` (None: any)."""
        __tracebackhide__ = True
        done = subprocess.run(
            [EXECUTABLE, *map(str, args)],
            env=_environment(env),
            input=input.encode() if isinstance(input, str) else input,
            capture_output=True,
            timeout=timeout,
            **options,
        )
        return _checked(Result(done.returncode, _text(done.stdout), _text(done.stderr)), code)

    def start(self, *args, env=None, **options):
        """Run in the background. What is left of it is killed when the test ends."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        argv = [EXECUTABLE, *map(str, args)]
        self._started.append(Background(argv, folder, env=_environment(env), **options))
        return self._started[-1]

    def close(self):
        for process in self._started:
            process.kill_group()
