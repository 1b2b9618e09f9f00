"""A model in several safetensors files, whose names say how many there are."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5,6})((?:\.\w+)?\.safetensors)")


def parts_of_incomplete_models(names: Iterable[str]) -> Iterator[str]:
    """Those that `names` has, too."""
    models = Counter(part.groups() for name in names if (part := _PART.fullmatch(name)))
    for (model, total, ending), found in models.items():
        numbers = range(1, int(total) + 1) if found < int(total) else ()  # some count from 0
        yield from (f"{model}-{k:05}-of-{total}{ending}" for k in numbers)


def has_whole_model(names: Iterable[str]) -> bool:
    """Its parts may lie in several ranks' folders, or beside those of an earlier save."""
    totals = Counter(int(part[2]) for name in names if (part := _PART.fullmatch(name)))
    return any(found >= total for total, found in totals.items())
