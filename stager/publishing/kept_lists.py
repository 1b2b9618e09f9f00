"""Keeping the lists that chose a version's files, as its labels file."""

import gzip
import os
import posixpath
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO
from urllib.parse import unquote

from stager.errors import UsageError
from stager.lists import Part, Query
from stager.redaction import OF_AZURE, SECRET
from stager.selection.entry import path_problem
from stager.sources.name_lists import closed_part
from stager.sources.registry import LabelsFile
from stager.storage.content import Content
from stager.storage.open_files import hash_file
from stager.storage.urls import scheme_of
from stager.units import GIB, MIB

HOLDS_SECRET = (
    "The list holds a SAS or a key. It would be kept in the registry, where every reader "
    "would see it. Take the tokens off its URLs; SOURCE's credential serves them all."
)
_NAMELESS = "labels.txt"
_SEVERAL = "labels.zip"
_MAX_BYTES = 4 * GIB


def keep_lists(
    parts: list[Part], query: Query, scratch: str
) -> tuple[tuple[LabelsFile, Content], list[Part]]:
    """What to store, and copies to read, so that the bytes which choose the files are kept."""
    if re.search(SECRET, query.fingerprint()):
        raise UsageError("A list flag holds a SAS or a key, and would be kept. Take it out.")
    paths = [f"{scratch}/labels-{number}" for number in range(len(parts))]
    room = _MAX_BYTES
    for part, path in zip(parts, paths, strict=True):
        with part.open() as stream:
            room -= _snapshot(stream, path, room)
    names = _names([part.label for part in parts], query)
    name, path = names[0], paths[0]
    if len(parts) > 1 or "/" in name:
        name, path = _SEVERAL, f"{scratch}/labels"
        _bundle(names, paths, path)
    content = hash_file(path)
    kept = LabelsFile(name, content.size, content.sha256, content.md5, query.as_keywords())
    return (kept, content), list(map(closed_part, (part.label for part in parts), paths))


def _name(place: str) -> str:
    """The name under which the list at `place` is staged."""
    name = posixpath.basename(place)
    if scheme_of(place) in ("http", "https"):
        name = posixpath.basename(unquote(name))
    return _NAMELESS if place == "-" or place.startswith("/dev/") or path_problem(name) else name


def _names(places: list[str], query: Query) -> list[str]:
    """Each keeps the folders, such as `split=train/`, that tell it apart or that a flag names."""
    folders = [[name for name in place.split("/")[:-1] if "=" in name] for place in places]
    shared = set(folders[0]).intersection(*folders)
    used = query.used_columns() if places[0].endswith(".parquet") else ()
    needless = {name for name in shared if name.partition("=")[0] not in used}
    return [
        "/".join([*(name for name in own if name not in needless), _name(place)])
        for place, own in zip(places, folders, strict=True)
    ]


def _snapshot(stream: IO[bytes], path: str, room: int) -> int:
    with open(path, "wb") as copy:
        while block := stream.read(MIB):
            copy.write(block)
            if max(copy.tell(), os.fstat(stream.fileno()).st_size) > room:
                raise UsageError(
                    "The list is over 4 GiB, too large to keep. Compress it with gzip."
                )
    # The list's reader says what is wrong with a damaged file.
    with suppress(OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error):
        if any(map(_holds_secret, _unpacked(path))):
            raise UsageError(HOLDS_SECRET)
    return os.path.getsize(path)


def _unpacked(path: str) -> Iterator[IO[bytes]]:
    with open(path, "rb") as file:
        if file.peek(4)[:4] != b"PK\x03\x04":
            yield file
            return
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                with archive.open(member) as stream:
                    yield stream


def _holds_secret(file: IO[bytes]) -> bool:
    is_gzip = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    read = gzip.GzipFile(fileobj=file).read if is_gzip else file.read
    patterns, tail = (SECRET.encode(), OF_AZURE.encode()), b""
    while block := read(MIB):
        text = tail + block.replace(b"\0", b"")  # UTF-16 then reads as ASCII
        signs = (b"sig=", b"sig%", b"sig\\", b"accountkey")  # quicker to find than the pattern
        if any(map(text.lower().__contains__, signs)) and all(re.search(p, text) for p in patterns):
            return True
        tail = text[-64:]
    return False


def _bundle(names: list[str], paths: list[str], out: str) -> None:
    """With no times in it, so that the same lists make the same version."""
    if names != sorted(set(names)):  # a zip file's parts are read in the order of their names
        names = [f"{n:05}{'/' if '/' in name else '-'}{name}" for n, name in enumerate(names, 1)]
    with zipfile.ZipFile(out, "w") as archive:
        for name, path in zip(names, paths, strict=True):
            member = zipfile.ZipInfo(name)
            member.file_size = os.path.getsize(path)
            with open(path, "rb") as file, archive.open(member, "w") as copy:
                shutil.copyfileobj(file, copy)
