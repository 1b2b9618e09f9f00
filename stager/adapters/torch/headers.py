"""The header of a safetensors file: which tensors it holds, and where. None of it is trusted."""

import json
import math
from typing import Any, NamedTuple

from stager.errors import UsageError

LENGTH_BYTES = 8
_LARGEST = 100_000_000  # as the format says
# Bits for each element, and torch's name. torch has no 6-bit type, so those stay packed in bytes.
_DTYPES = {
    "BOOL": (8, "bool"),
    "U8": (8, "uint8"),
    "I8": (8, "int8"),
    "U16": (16, "uint16"),
    "I16": (16, "int16"),
    "U32": (32, "uint32"),
    "I32": (32, "int32"),
    "U64": (64, "uint64"),
    "I64": (64, "int64"),
    "F4": (4, "float4_e2m1fn_x2"),
    "F6_E2M3": (6, "uint8"),
    "F6_E3M2": (6, "uint8"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F16": (16, "float16"),
    "BF16": (16, "bfloat16"),
    "F32": (32, "float32"),
    "F64": (64, "float64"),
    "C64": (64, "complex64"),
}


class TensorInfo(NamedTuple):
    """A tensor, or some rows of it, in its file."""

    start: int
    size: int  # in bytes
    name: str
    shape: tuple[int, ...]
    bits: int
    dtype: str  # torch's name

    def rows(self, wanted: slice) -> "TensorInfo":
        """A slice of the first dimension, whose bytes lie together."""
        if not self.shape or wanted.step not in (None, 1):
            raise UsageError(
                f"{self.name!r} has the shape {self.shape}, and cannot be cut by {wanted}. A slice "
                "takes neighbouring rows of the first dimension."
            )
        rows = range(self.shape[0])[wanted]
        row_bits = self.bits * math.prod(self.shape[1:])
        if rows.start * row_bits % 8 or len(rows) * row_bits % 8:
            raise UsageError(f"{wanted} would cut {self.name!r} in the middle of a byte.")
        start, size = self.start + rows.start * row_bits // 8, len(rows) * row_bits // 8
        return self._replace(start=start, size=size, shape=(len(rows), *self.shape[1:]))

    @property
    def torch_shape(self) -> tuple[int, ...]:
        """Where several elements share bytes, the last dimension counts the bytes."""
        if self.bits >= 8:
            return self.shape
        last, rest = divmod(self.shape[-1] * self.bits, 8)
        return (self.size,) if rest else (*self.shape[:-1], last)


def header_end(start: bytes, size: int, file: str) -> int:
    """From the first bytes of a file of `size` bytes."""
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if start.startswith(b"version https://git-lfs"):
        raise _damaged(file, "it is only a Git LFS pointer")
    if length > _LARGEST:
        raise _damaged(file, f"its header claims {length:,} bytes, and may have {_LARGEST:,}")
    if LENGTH_BYTES + length > size:
        raise _damaged(file, "it ends inside its header")
    return LENGTH_BYTES + length


def read_header(head: bytes, size: int, file: str) -> list[TensorInfo]:
    """`head` is the file up to `header_end`. The tensors come in the order of their bytes."""
    try:
        described = json.loads(head[LENGTH_BYTES:].decode(), object_pairs_hook=_without_repeats)
        described.pop("__metadata__", None)
        items = described.items()
    except (ValueError, RecursionError, AttributeError, TypeError):
        raise _damaged(
            file, "its header is not a JSON object with one key for each tensor"
        ) from None
    tensors = sorted(_tensor_info(name, about, len(head), file) for name, about in items)
    end, before = len(head), ""
    for tensor in tensors:
        if tensor.start < end and tensor.size:
            raise _damaged(file, f"the bytes of {tensor.name!r} overlap those of {before!r}")
        if tensor.start + tensor.size > size:
            raise _damaged(file, f"{tensor.name!r} passes the end of the file, which may be cut")
        if tensor.size:
            end, before = tensor.start + tensor.size, tensor.name
    return tensors


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError
    return found


def _tensor_info(name: str, about: Any, data_start: int, file: str) -> TensorInfo:
    match about:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, end]} if all(
            type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, end)
        ):
            if dtype not in _DTYPES:
                raise _damaged(file, f"{name!r} has the unknown dtype {dtype[:20]!r}")
            bits, torch_name = _DTYPES[dtype]
            if math.prod(shape) * bits != 8 * (end - start):
                raise _damaged(file, f"the offsets of {name!r} do not fit its shape")
            return TensorInfo(data_start + start, end - start, name, tuple(shape), bits, torch_name)
    raise _damaged(file, f"{name!r} lacks a valid dtype, shape or data_offsets")


def _damaged(file: str, reason: str) -> UsageError:
    return UsageError(
        f"{file} is not a whole safetensors file: {reason}. Store it again, or leave it out."
    )
