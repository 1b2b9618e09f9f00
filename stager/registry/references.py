"""How a version is named: `photos:3`, `photos:latest`, and `photos:3/labels` for its list."""

import os
import re
from typing import NamedTuple

from stager.errors import UsageError

REGISTRY_VARIABLE = "STAGER_REGISTRY"
NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}"  # valid as an AzureML asset's name too
NUMBER = r"[1-9][0-9]{0,8}"
_LABELS = "/labels"


class Reference(NamedTuple):
    """As the user wrote it. The registry judges it, since it can say what exists instead."""

    name: str
    version: str
    labels: bool = False

    @classmethod
    def parse(cls, text: str) -> "Reference":
        name, colon, version = str(text).partition(":")
        if not colon:
            return cls(name, "latest")
        return cls(name, version.removesuffix(_LABELS), version.endswith(_LABELS))


def is_reference(text: str, registry: object = None) -> bool:
    """Tell a version from a path. `registry` is the option; `./photos:3` is always a path."""
    if not re.fullmatch(rf"[^/:]+:[^/:]*({_LABELS})?", text):
        return False
    well_formed = re.fullmatch(rf"{NAME}:({NUMBER}|latest)({_LABELS})?", text)
    has_registry = registry or os.environ.get(REGISTRY_VARIABLE)
    if well_formed and has_registry:
        return True
    return bool(well_formed or has_registry) and not os.path.exists(text)


def is_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(NAME, name) is not None


def bad_name(name: object, more: str = "") -> UsageError:
    shown = repr(str(name).partition("?")[0][:110])
    return UsageError(
        f"{shown} cannot name a dataset. Use up to 100 letters, digits, - and _, starting with a "
        f"letter or digit; stager numbers the versions itself. {more}".rstrip()
    )
