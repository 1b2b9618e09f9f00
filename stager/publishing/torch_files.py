"""What the pickles in torch's files say that those files must hold. Nothing in them is run."""

import contextlib
import functools
import io
import os
import pickle
import re
import zipfile
from typing import IO, Any

from stager.storage.open_files import Stamp
from stager.units import MIB

LARGEST_PICKLE = 16 * MIB  # a larger one takes too long to read
_ELEMENT_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2}
_CLOSING_MEMBER = re.compile(r"[^/]*/(version|byteorder|\.data/serialization_id)")


class _Inert:
    """Stands for every class and function in a pickle."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})

    def __call__(self, *_: object) -> "_Inert":
        return self

    __setitem__ = append = extend = add = __call__


class _InertUnpickler(pickle.Unpickler):
    """Notes the least size of each of torch's storages that the pickle refers to."""

    def __init__(self, stream: IO[bytes], sizes: dict[str, int]) -> None:
        super().__init__(stream)
        self._sizes = sizes

    def find_class(self, module: str, name: str) -> Any:
        kind = name.removesuffix("Storage")
        is_storage = module in ("torch", "torch.storage") and kind != name
        return _ELEMENT_BYTES.get(kind, 1) if is_storage else _Inert

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "storage":
            self._sizes[pid[2]] = pid[1] * pid[4]
        return _Inert


def lacks_tensors(archive: zipfile.ZipFile) -> bool:
    """An exception, as from Ctrl-C, makes `torch.save` close its zip around what it has written."""
    names = archive.namelist()
    if len(names) > 1 and all(map(_CLOSING_MEMBER.fullmatch, names)):
        return True
    if not (first := names and re.fullmatch(r"([^/]*)/data\.pkl", names[0])):
        return False
    sizes: dict[str, int] = {}
    # A stand-in may not do for every class, but the storages before that one are known.
    with contextlib.suppress(Exception), archive.open(names[0]) as pickled:
        _InertUnpickler(io.BytesIO(pickled.read(LARGEST_PICKLE)), sizes).load()
    return not {f"{first[1]}/data/{key}" for key in sizes} <= set(names)


def old_format_size(start: bytes, size: int) -> int:
    """The least that the five pickles of `torch.save`'s old format promise, or 0 if unknown."""
    stream = io.BytesIO(start)
    sizes: dict[str, int] = {}
    try:
        for _ in range(5):
            _InertUnpickler(stream, sizes).load()
    except (EOFError, pickle.UnpicklingError):
        return size + 1 if stream.tell() == size else 0
    except Exception:  # a stand-in may not do for every class
        return 0
    return stream.tell() + sum(8 + each for each in sizes.values())  # each follows its length


def distcp_size(path: str) -> int:
    """How long the `.metadata` beside a file says that it is, or 0.

    Each tensor in a file of torch.distributed.checkpoint is a zip of its own, so its bytes look
    whole after any tensor.
    """
    if not path.endswith(".distcp"):
        return 0
    folder, name = os.path.split(path)
    return _sizes_in(folder).get(name, 0)


def distcp_parts(root: str, names: set[str]) -> set[str]:
    """The files that torch.distributed.checkpoint needs, given the `names` below `root`.

    It writes `.metadata` last, and names the other files in it.
    """
    indexed = tuple(name[: name.rfind("/") + 1] for name in names if name.endswith(".metadata"))
    parts = {top + name for top in indexed for name in _sizes_in(f"{root}/{top}")}
    stray = (name for name in names if name.endswith(".distcp") and not name.startswith(indexed))
    return parts | {f"{name[: name.rfind('/') + 1]}.metadata" for name in stray}


def _sizes_in(folder: str) -> dict[str, int]:
    """Of the files that a folder's `.metadata` names."""
    with contextlib.suppress(OSError):
        stamp = Stamp.of(os.stat(metadata := f"{folder}/.metadata"))
        if stamp.size <= LARGEST_PICKLE:
            return _distcp_sizes(metadata, stamp)
    return {}


@functools.lru_cache(maxsize=4)
def _distcp_sizes(metadata: str, _stamp: Stamp) -> dict[str, int]:
    sizes: dict[str, int] = {}
    try:
        with open(metadata, "rb") as file:
            places = _InertUnpickler(file, {}).load().storage_data.values()
        for place in places:
            end = place.offset + place.length
            sizes[place.relative_path] = max(end, sizes.get(place.relative_path, 0))
    except Exception:  # another program's file of that name may be anything
        return {}
    return sizes
