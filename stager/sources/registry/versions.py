"""A version as users see it, and what they may write about one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from stager.errors import UsageError
from stager.formats import Result
from stager.sources.failures import Failure

_MAX_DESCRIPTION = 10_000
_MAX_TAGS = 50
_MAX_TAG = 256  # of a key, and of a value
SECRET = r"(?i)(?:[?&;]|\\u0026)sig=[^&\s]|AccountKey=\S"


@dataclass(frozen=True, kw_only=True)
class DatasetVersion(Result):
    """One version in a registry. `dataset` serves as a SOURCE."""

    dataset: str  # "NAME:3"
    name: str
    version: int
    created: str  # ISO 8601, in UTC
    description: str
    tags: dict[str, str]
    guarantee: Literal["bytes_kept", "changes_detected"]
    digest: str
    files: int
    bytes: int
    source: str
    manifest: str
    labels: str | None  # the name of the list that is kept with it
    packed: bool  # some of its files lie in packs
    aliases: list[str] = field(default_factory=list)  # such as "prod"


@dataclass(frozen=True, kw_only=True)
class Publication(DatasetVersion):
    """The version that `publish` or `register` arrived at, and what that took."""

    new: bool  # false if the latest version already had this content
    uploaded: int  # data files; those with equal content count once
    uploaded_bytes: int
    seconds: float
    requests: int
    throttled: int
    asset: str | None  # "azureml:NAME:3"
    missing: int = 0  # names that do not exist, which `allow_missing` has left out
    missing_names: list[Failure] = field(default_factory=list, repr=False)


def checked_tags(tags: Mapping[str, str] | None) -> dict[str, str]:
    tags = {} if tags is None else tags
    if not isinstance(tags, Mapping) or len(tags) > _MAX_TAGS:
        raise UsageError(f'Give at most {_MAX_TAGS} tags, as in {{"split": "train"}}.')
    for key, value in tags.items():
        _check_text(key, "A tag's key", _MAX_TAG)
        _check_text(value, "A tag's value", _MAX_TAG)
        _check_text(f"{key}={value}", "A tag", 2 * _MAX_TAG + 1)
        if not key or "=" in key:
            raise UsageError("A tag needs a key without = in it, as in split=train.")
    return dict(tags)


def checked_description(description: str) -> str:
    _check_text(description, "The description", _MAX_DESCRIPTION)
    return description


def _check_text(text: object, what: str, most: int) -> None:
    if not isinstance(text, str) or len(text) > most:
        raise UsageError(f"{what} must be text of at most {most:,} characters.")
    if re.search(SECRET, text):
        raise UsageError(f"{what} holds a SAS or a key, which every reader would see. Take it out.")
