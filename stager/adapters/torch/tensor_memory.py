"""The memory of tensors that are being received."""

import contextlib
import ctypes
import mmap
import weakref
from collections import defaultdict

import torch

from stager.units import MIB

_HUGE_PAGE = 2 * MIB


class TensorMemory:
    """Large tensors get huge pages, and those that the caller has dropped are used again.

    Clearing new memory costs as much as decrypting what goes into it.
    """

    def __init__(self, device: torch.device, most_spare: int) -> None:
        self._device = device
        self._room = most_spare
        self._spare: dict[int, list[mmap.mmap]] = defaultdict(list)

    def allocate(self, size: int) -> torch.Tensor:
        """So many bytes."""
        if self._device.type != "cpu" or size < _HUGE_PAGE:
            return torch.empty(size, dtype=torch.uint8, device=self._device)
        if spare := self._spare[size]:
            pages, self._room = spare.pop(), self._room + size
        else:
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel may have none
                pages.madvise(mmap.MADV_HUGEPAGE)
        view = memoryview(pages)  # the tensor's storage keeps it alive
        weakref.finalize(view, self._keep, pages)
        return torch.frombuffer(view, dtype=torch.uint8)

    def _keep(self, pages: mmap.mmap) -> None:
        if len(pages) <= self._room:
            self._room -= len(pages)
            self._spare[len(pages)].append(pages)

    def close(self) -> None:
        self._room = 0
        self._spare.clear()


def writable(tensor: torch.Tensor) -> memoryview:
    """The bytes of a flat tensor on the CPU, for as long as that lives."""
    return memoryview((ctypes.c_ubyte * len(tensor)).from_address(tensor.data_ptr())).cast("B")
