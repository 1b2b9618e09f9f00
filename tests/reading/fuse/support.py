import os

import pytest

KIB, MIB = 1 << 10, 1 << 20


def error_of(action):
    with pytest.raises(OSError) as caught:
        action()
    return caught.value.errno


def walk(folder):
    return {
        os.path.relpath(f"{parent}/{name}", folder)
        for parent, _, names in os.walk(folder)
        for name in names
    }


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
