"""What an inspection found."""

from dataclasses import dataclass, field, fields
from typing import Any

from stager.inspection.survey import Group, SizeBin, SizeSpread
from stager.manifests.shares import Share
from stager.sources.failures import Failure


@dataclass(frozen=True, kw_only=True)
class InspectReport:
    """All counts are of the files that were found, so they leave out the failures."""

    source: str
    dataset: str | None  # "NAME:3", for a registered one
    digest: str | None  # of the whole manifest, where the source is one
    files: int
    bytes: int
    slices: int  # that these files fill
    slice_size: int
    sizes: SizeSpread | None
    histogram: list[SizeBin] = field(repr=False)
    types: list[Group] = field(repr=False)  # the largest, by bytes
    folders: list[Group] = field(repr=False)  # likewise
    nodes: list[Share] = field(repr=False)
    html: str | None
    failed: int
    requests: int
    failures: list[Failure] = field(repr=False)

    def as_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return {item.name: _plain(getattr(self, item.name)) for item in fields(self)}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return value._asdict() if hasattr(value, "_asdict") else value
