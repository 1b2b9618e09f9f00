"""Public names that are imported on first use, so that start-up pays only for what runs."""

import importlib
from collections.abc import Mapping
from typing import Any


def load(package: str, homes: Mapping[str, str], name: str) -> Any:
    """`name` from its module in `homes`, for the `__getattr__` of `package`."""
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(importlib.import_module(homes[name]), name)
