"""What fsspec's tar and zip filesystems take on trust. Everything here blocks."""

import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

from stager.units import MIB

DAMAGE = (zipfile.BadZipFile, zlib.error)  # which another attempt will not mend
LINK = "it is a symbolic link in a zip file; leave it out with --exclude"


def with_compression(url: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """fsspec knows `.tar.gz`, but not `.tgz`."""
    if not re.match(r"(?i)tar://.*\.tgz(\?|$)", url):
        return options
    return {**options, "tar": {"compression": "gzip", **options.get("tar", {})}}


def check_tar(filesystem: Any) -> None:
    """`tarfile` takes any damage for the end. Reading on also checks a compressed tar's CRC."""
    tar, file = filesystem.tar, filesystem.fo
    is_whole = file.tell() >= tar.offset + tarfile.BLOCKSIZE
    while is_whole and (rest := file.read(MIB)):
        is_whole = not rest.strip(b"\0")
    if not is_whole:
        raise tarfile.ReadError(
            f"it is damaged or cut short after {tar.offset:,} bytes. Store it again."
        )


def name_as_extracted(filesystem: Any) -> None:
    """`tar -c .` puts `./` before every name."""
    members = filesystem.tar.getmembers()
    for member in members:
        member.name = extracted(member.name)
        if member.islnk():
            member.linkname = extracted(member.linkname)
    members[:] = [member for member in members if member.name]
    filesystem._index()


def extracted(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def is_link(info: Mapping[str, Any]) -> bool:
    """fsspec gives such a member as a file that holds its target's name."""
    return stat.S_ISLNK((info.get("external_attr") or 0) >> 16)
