"""Sizes, shares and durations as people read and write them."""

import re
from typing import NamedTuple

from stager.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def parse_size(size: int | float | str, flag: str, least: int = 1) -> int:
    """Bytes from a number or from text such as `50G` or `200MiB/s`. Units are powers of 1,024."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([kmgt]?)(?:i?b)?(?:/s)?", str(size).lower())
    count = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else -1
    if count < least:
        wanted = "a size above zero" if least else "a size"
        raise UsageError(f"{flag} takes {wanted}, such as 200M or 50G, not {size!r}.")
    return count


class Allowance(NamedTuple):
    """How many of a selection's names need not exist."""

    amount: float = 0
    is_percent: bool = False

    @classmethod
    def parse(cls, given: object, flag: str) -> "Allowance":
        text = str(given).strip()
        if re.fullmatch(r"[0-9]{1,15}", text):
            return cls(int(text))
        if (
            re.fullmatch(r"([0-9]{1,3}|[0-9]{0,3}\.[0-9]{1,9}) ?%", text)
            and float(text[:-1]) <= 100
        ):
            return cls(float(text[:-1]), is_percent=True)
        raise UsageError(
            f"{flag} takes a number of names or a share, such as 20 or 0.5%, not {given!r}."
        )

    def limit(self, names: int) -> int:
        """The most that may be missing among so many. Never all: that is a mistake."""
        most = round(self.amount * names / 100, 9) if self.is_percent else self.amount
        return max(0, min(int(most), names - 1))

    def covers(self, missing: int, names: int) -> bool:
        return missing <= self.limit(names)


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
