"""What stager writes for other programs and for other releases."""

from dataclasses import dataclass, fields
from typing import Any

from stager.errors import UsageError


def refuse_newer(what: str, version: int, known: int, noun: str = "format version") -> None:
    """Every stored format carries a version, and a newer one is refused by name."""
    if version > known:
        raise UsageError(
            f"{what} has {noun} {version}, and this stager reads up to version {known}. "
            "Upgrade stager."
        )


@dataclass(frozen=True)
class Result:
    """The base of what the public functions return."""

    def as_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return {item.name: _plain(getattr(self, item.name)) for item in fields(self)}


def _plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.as_dict()
    if isinstance(value, list):
        return list(map(_plain, value))
    return value._asdict() if hasattr(value, "_asdict") else value
