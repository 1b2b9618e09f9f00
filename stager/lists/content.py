"""A list's bytes, as text or as a file, from the start and as often as a reader needs."""

import codecs
import gzip
import io
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from typing import IO, Any, cast

from stager.errors import DiskError, UsageError
from stager.lists import limits

FORMATS = "Give a text, CSV, JSON, Parquet, xlsx or MLTable file; it may be in gzip or zip."
JOINED = "it is several files joined together, which loses rows. Give each its own --files."
ENCODING_ADVICE = "Name the list's encoding, as in --encoding windows-1252, or save it as UTF-8."
INCOMPLETE = "stager ls has failed, and this list is incomplete"  # the line that it then ends with
FAILED_LISTING = "it is from a `stager ls` that failed part of the way. List again."
# Stands for bytes that do not decode. Unicode keeps this character for a program's own use.
UNDECODED = "\ufdd0"
codecs.register_error("stager.mark", lambda error: (UNDECODED, cast(Any, error).end))

_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Content:
    """What is read from a pipe is copied to a temporary file, unless the reading is the `last`."""

    def __init__(self, stream: IO[bytes], encoding: str) -> None:
        self._stream, self._encoding = stream, encoding or "utf-8"
        self._is_pipe = not (stream.seekable() and stream.tell() == 0)
        self._copy = tempfile.SpooledTemporaryFile(8 << 20)  # noqa: SIM115
        self.characters = 0  # decoded so far, by which readers bound what they hold
        self.head = io.BufferedReader(_Reader(self, last=False)).read(16)

    def close(self) -> None:
        self._copy.close()

    def read_at(self, position: int, size: int, *, last: bool) -> bytes:
        file = self._copy if self._is_pipe else self._stream
        file.seek(position)
        if (block := file.read(size)) or not self._is_pipe:
            return block
        block = self._stream.read(size)
        try:
            self._copy.write(b"" if last else block)
        except OSError as error:
            raise DiskError(
                f"Cannot copy the list to a temporary file: {error.strerror}. "
                "Pass it as a file, or set TMPDIR to a folder with room."
            ) from None
        return block

    def file(self) -> IO[bytes]:
        """For Parquet and zip, which keep their index at the end."""
        if not self._is_pipe:
            self._stream.seek(0)
            if isinstance(self._stream, io.BufferedReader | io.BufferedRandom):
                return self._stream
            self._is_pipe = True  # a zip file's member is unpacked again for each seek
        reader = _Reader(self, last=False)
        while reader.read(limits.BLOCK_CHARACTERS):
            pass
        return self._copy

    def _unpacked(self, last: bool) -> Any:
        file = io.BufferedReader(_Reader(self, last=last))
        return gzip.open(file) if self.head.startswith(b"\x1f\x8b") else nullcontext(file)

    def texts(self, *, last: bool = False) -> Iterator[str]:
        """Blocks of text, which end with a line unless the line is long."""
        size = limits.TEXT_CHARACTERS
        try:
            with self._unpacked(False) as file:
                start = file.read(4)
            encoding = next((_BOMS[bom] for bom in _BOMS if start.startswith(bom)), self._encoding)
            with (
                self._unpacked(last) as file,
                io.TextIOWrapper(file, encoding, "stager.mark", newline="") as decoded,
            ):
                while text := decoded.read(size) + decoded.readline(size):
                    if "\0" in text:
                        raise UsageError(
                            "it holds a NUL character, so it is not text, or is UTF-16 without "
                            f"a byte-order mark, which needs --encoding utf-16-le. {FORMATS}"
                        )
                    if INCOMPLETE in text:
                        raise UsageError(FAILED_LISTING)
                    self.characters += len(text)
                    # Joined files keep their byte-order marks, and DOS tools end with Ctrl-Z.
                    yield text.replace("\ufeff", "").replace("\x1a", "")
        except UnicodeError:
            raise UsageError(f"it is not {encoding} text. Check --encoding.") from None
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise UsageError("the packed data is damaged or cut short. Copy it again.") from None

    def whole_lines(self, *, last: bool = False) -> Iterator[str]:
        """Blocks of text that end with a line."""
        held = ""
        for text in self.texts(last=last):
            held += text
            if len(held) > limits.MAX_LINE + 2 * limits.TEXT_CHARACTERS:
                raise UsageError(
                    f"a line is longer than {limits.MAX_LINE:,} characters. "
                    "Put one name on each line."
                )
            if text.endswith(("\n", "\r")):
                yield held
                held = ""
        if held:
            yield held


class _Reader(io.RawIOBase):
    def __init__(self, content: Content, *, last: bool) -> None:
        self._content, self._last, self._position = content, last, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._content.read_at(self._position, len(buffer), last=self._last)
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, it leaves Unicode's separators in the names."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removesuffix("\n").split("\n")
