"""The members of a tar or zip file that fsspec has opened. Everything here blocks.

fsspec's own view hides names such as `a//b`, gives a link to nothing as an empty file, and unpacks
a member from its start for every range.
"""

import contextlib
import os
import posixpath
import re
import stat
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import IO, Any

from stager.selection.entry import parents
from stager.selection.tar_format import GNU_FOLDER, GNU_LABEL, extracted_name, real_name
from stager.storage.base import Cause, RequestError
from stager.units import MIB

DAMAGE = (zipfile.BadZipFile, zlib.error)  # which another attempt will not mend
_NO_FILE = "it is a link or a device in its archive; leave it out with --exclude"
_UNPACK = "Unpack it with another tool."
_UTF8_NAME = 0x800
_MOST_LINKS = 40
_TIMES = re.compile(r"[0-7]{11}/")

Info = dict[str, Any]  # as fsspec's, with the `member`, its `place`, and any `problem`


def with_compression(url: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """fsspec knows `.tar.gz`, but not `.tgz`."""
    if not re.match(r"(?i)tar://.*\.tgz/?(\?|$)", url):
        return options
    return {**options, "tar": {"compression": "gzip", **options.get("tar", {})}}


class Archive:
    """As much of an fsspec filesystem as a store uses. Names are those that extracting gives."""

    async_impl = False

    def __init__(self, filesystem: Any) -> None:
        self.protocol, self.of = filesystem.protocol, getattr(filesystem, "of", None)
        self._filesystem = filesystem  # which closes the file when it goes
        self._reading: tuple[Info, IO[bytes]] | None = None
        self._stamp = self._local_stamp()
        found = _in_tar(filesystem) if self.protocol == "tar" else _in_zip(filesystem.zip)
        self._files = {info["name"]: info for info in found}
        self._children: defaultdict[str, list[Info]] = defaultdict(list)
        folders = {folder for name in self._files for folder in parents(name)}
        for info in (*self._files.values(), *map(_folder, folders)):
            self._children[posixpath.dirname(info["name"])].append(info)
        # A stored manifest may have a name as fsspec spells it.
        self._files = {info["spelled"]: info for info in self._files.values()} | self._files

    def invalidate_cache(self, folder: str) -> None:
        """Its members do not change."""

    def info(self, path: str) -> Info:
        if path in self._files:
            return self._files[path]
        if path in self._children:
            return _folder(path)
        raise FileNotFoundError(path)

    def ls(self, path: str, detail: bool) -> list[Info]:
        return self._children.get(path.rstrip("/"), [])

    def place_of(self, path: str) -> int:
        return int(self._files.get(path, {}).get("place", 0))

    def open(self, path: str, mode: str = "rb") -> IO[bytes]:
        filesystem, member = self._filesystem, self.info(path)["member"]
        opener = filesystem.tar.extractfile if self.protocol == "tar" else filesystem.zip.open
        try:
            file: IO[bytes] = opener(member)
        except NotImplementedError as error:  # `zipfile`'s, for a method such as Deflate64
            raise RequestError(Cause.REJECTED, f"{error}. {_UNPACK}") from None
        except RuntimeError:
            raise RequestError(Cause.REJECTED, f"It needs a password. {_UNPACK}") from None
        return file

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        """The member stays open, so that its next range goes on from here."""
        reading, self._reading, info = self._reading, None, self.info(path)
        file = reading[1] if reading and reading[0] is info else self.open(path)
        try:
            file.seek(start)
            data = file.read(end - start)
        finally:
            if self._local_stamp() != self._stamp:
                raise RequestError(Cause.CHANGED, "The archive changed.")
        self._reading = info, file
        return data

    def _local_stamp(self) -> tuple[int, int] | None:
        """Of the open file that holds the archive. Storage checks a blob's version itself."""
        file = self.of
        while outer := file and getattr(file.fs, "of", None):
            file = outer
        if file is None or file.fs.protocol[0] != "file":
            return None
        status = os.fstat(file.fobjects[0].fileno())
        return status.st_size, status.st_mtime_ns


def _folder(name: str) -> Info:
    return {"name": name, "type": "directory"}


def _in_zip(archive: zipfile.ZipFile) -> Iterator[Info]:
    for member in archive.infolist():
        name = member.filename
        if not member.flag_bits & _UTF8_NAME:  # `zip` stores UTF-8 without saying so
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if member.create_system == 0:  # Windows
            name = name.replace("\\", "/")
        if not name.endswith("/"):
            is_link = stat.S_ISLNK(member.external_attr >> 16)
            about = {"size": member.file_size, "CRC": member.CRC, "place": member.header_offset}
            yield _file(name, member.filename, None if is_link else member) | about


def _in_tar(filesystem: Any) -> Iterator[Info]:
    _check_end(filesystem.tar, filesystem.fo)
    members: dict[str, tuple[tarfile.TarInfo, tarfile.TarInfo]] = {}  # each with what has its bytes
    for member in filesystem.tar.getmembers():
        if member.type in (GNU_FOLDER, GNU_LABEL):
            continue
        if _TIMES.match(member.name):  # only then, since a look at each header is another pass
            member.name = real_name(member, filesystem.fo)
        earlier = members.get(extracted_name(member.linkname)) if member.islnk() else None
        members[extracted_name(member.name)] = member, earlier[1] if earlier else member
    for name, (member, holder) in members.items():
        at = name
        for _ in range(_MOST_LINKS):
            if not holder.issym():
                break
            at = posixpath.normpath(posixpath.join(posixpath.dirname(at), holder.linkname))
            if at not in members:
                break
            holder = members[at][1]
        if name and not member.isdir():
            about = {"size": holder.size, "mtime": member.mtime, "place": holder.offset_data}
            yield _file(name, name, holder if holder.isreg() else None) | about


def _file(name: str, spelled: str, member: object) -> Info:
    info = {"name": extracted_name(name), "spelled": spelled, "type": "file"}
    return info | ({"member": member} if member else {"problem": _NO_FILE})


def _check_end(tar: tarfile.TarFile, file: IO[bytes]) -> None:
    """`tarfile` takes any damage for the end. Reading on also checks a compressed tar's CRC."""
    is_whole = file.tell() >= tar.offset + tarfile.BLOCKSIZE
    while is_whole and (rest := file.read(MIB)):
        is_whole = not rest.strip(b"\0")
    if not is_whole:
        raise tarfile.ReadError(
            f"it is damaged or cut short after {tar.offset:,} bytes. Store it again."
        )
