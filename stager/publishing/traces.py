"""What earlier saves and restores have left on this node. Everything here blocks."""

import json
import os
from contextlib import closing, suppress
from pathlib import Path

from stager.destination.folder import READY, Folder
from stager.destination.state import is_unchanged, read_only_records
from stager.publishing.checkpoints import RECORDS
from stager.storage.known_hashes import KnownHashes


def saved_from(path: str) -> "closing[KnownHashes]":
    """The files that were saved from a folder. Storage forgets them when `--keep` deletes them."""
    return closing(KnownHashes(f"{path}/{RECORDS}"))


def restored_into(path: str) -> set[str]:
    """The files that are still as a restore of all nodes' files left them."""
    with closing(Folder(path, create=False)) as folder:
        records = read_only_records(folder)
        return {each.path for each in records if not each.share and is_unchanged(folder, each)}


def restore_times(path: str, url: str) -> list[float]:
    """When this folder, and those beside it, were last restored from `url`."""
    times = []
    with suppress(OSError):
        for folder in Path(path).parent.iterdir():
            with suppress(OSError, ValueError, LookupError, TypeError):
                if json.loads((folder / READY).read_bytes())["source"][: len(url)] == url:
                    times.append(os.stat(folder / READY).st_mtime)
    return times
