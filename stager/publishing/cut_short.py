"""Telling from its bytes that a checkpoint is cut short.

No lease shows a writer that was killed, or one on another machine. But the usual formats say
where they end: `torch.save` and NumPy write a zip, and a safetensors file starts with its layout.
"""

import json
import os

from stager.units import KIB, MIB

_ZIPS = (".pt", ".pth", ".pth.tar", ".ckpt", ".bin", ".distcp", ".npz", ".keras", ".zip")
_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_ZIP_TAIL = 65 * KIB  # the end record, and the longest comment that may follow it
_LONGEST_HEADER = 100 * MIB


def is_cut_short(name: str, fd: int, size: int) -> bool:
    """It blocks. A file of any other format counts as whole."""
    if name.endswith(".safetensors"):
        return size == 0 or size < _safetensors_size(fd)
    if name.endswith(_ZIPS) and _ZIP_START.startswith(os.pread(fd, len(_ZIP_START), 0)):
        return _ZIP_END not in os.pread(fd, _ZIP_TAIL, max(0, size - _ZIP_TAIL))
    return False


def _safetensors_size(fd: int) -> int:
    """The least that its header promises, or 0 if it has none."""
    start = os.pread(fd, 9, 0)
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or length > _LONGEST_HEADER:
        return 0
    try:
        header = json.loads(os.pread(fd, length, 8))
        ends = [each["data_offsets"][1] for key, each in header.items() if key != "__metadata__"]
        return 8 + length + int(max(ends, default=0))
    except (ValueError, LookupError, TypeError, RecursionError):
        return 8 + length
