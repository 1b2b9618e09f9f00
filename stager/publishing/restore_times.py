"""When a node last restored, which tells a save that its job has restarted."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from stager.destination.folder import READY
from stager.files import cache_home


def _source_of(folder: Path) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads((folder / READY).read_bytes())["source"])
    return None


def note_restore(url: str) -> None:
    with suppress(OSError):
        (trace := _trace_of(url)).parent.mkdir(0o700, parents=True, exist_ok=True)
        trace.touch()


def last_restore(url: str) -> list[float]:
    """When this user last restored from `url` on this machine, if ever."""
    return _times([_trace_of(url)])


def restored_at(path: str) -> list[float]:
    return _times([Path(path, READY)])


def restores_beside(path: str, url: str) -> list[float]:
    """When this folder, and those beside it, were last restored from `url`."""
    with suppress(OSError):
        beside = Path(path).parent.iterdir()
        return _times([each / READY for each in beside if (_source_of(each) or "").startswith(url)])
    return []


def _times(files: list[Path]) -> list[float]:
    return [file.stat().st_mtime for file in files if os.path.exists(file)]


def _trace_of(url: str) -> Path:
    """Nodes may share a home folder."""
    name = hashlib.sha256(url.encode()).hexdigest()[:32]
    return Path(cache_home(), "stager", "restores", os.uname().nodename, name)
