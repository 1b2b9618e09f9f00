"""How an option is declared, and how a caller's keywords become a checked, frozen value.

An option is one line of a TypedDict: `take: Annotated[int, Option(COUNT, "N", "Help.")]`. The type
is for users' type checkers. The `Option` gives the keyword its check and default, the command its
flag, and a hook's config its key.
"""

import copy
import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, get_args

from stager.errors import UsageError
from stager.units import parse_size


def _as_given(value: Any, flag: str) -> Any:
    return value


class Kind(NamedTuple):
    wanted: str  # completes "KEY takes ..."
    flag_type: Any  # how the command line reads it
    config_types: tuple[type, ...]  # what a config may hold
    parse: Callable[[Any, str], Any] = _as_given  # takes the value, and its name for errors
    from_flag: Callable[[Any, str], Any] = _as_given  # turns the flag's value into the keyword's


class Option(NamedTuple):
    kind: Kind
    metavar: str | None = None
    help: str | None = None  # without one there is no flag
    default: Any = None
    flag: str | None = None  # where it is not the keyword with hyphens


def number(wanted: str, types: tuple[type, ...], allowed: Callable[[Any], bool]) -> Kind:
    def parse(value: Any, flag: str) -> Any:
        if isinstance(value, bool) or not isinstance(value, types) or not allowed(value):
            raise UsageError(f"{flag} takes {wanted}, not {value!r}.")
        return value

    return Kind(wanted, types[-1], types, parse)


def place_text(place: object, what: str) -> str:
    if not isinstance(place, str | os.PathLike) or not os.fspath(place):
        raise UsageError(f"{what} takes a path or a URL, not {place!r}.")
    return str(os.path.expanduser(place))


TEXT = Kind("one line of text in quotes", str, (str,))
PLACE = TEXT._replace(wanted="a path or a URL in quotes")
LOCAL_PATH = TEXT._replace(wanted="a local path in quotes")
SWITCH = Kind("true or false", bool, (bool,))
TABLE = Kind("a table", None, (dict,))
OBJECT = Kind("a Python object", None, ())
SIZE = Kind('a size such as "50G"', str, (str, int, float), parse_size)
SIZE_OR_ZERO = SIZE._replace(parse=functools.partial(parse_size, least=0))
WHOLE = number("a whole number", (int,), lambda value: True)
COUNT = number("a whole number above zero", (int,), lambda value: value > 0)
POSITIVE = number("a number above zero", (int, float), lambda value: 0 < value < math.inf)
SECONDS = number("a number of seconds", (int, float), lambda value: 0 <= value < math.inf)


@functools.cache
def declared(group: type) -> dict[str, Option]:
    """The options of a TypedDict, by keyword."""
    return {name: hint.__metadata__[0] for name, hint in group.__annotations__.items()}


def flag_of(keyword: str, option: Option) -> str:
    return option.flag or "--" + keyword.replace("_", "-")


def only(group: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the keywords that `group` declares."""
    return {name: value for name, value in keywords.items() if name in declared(group)}


def listing_keywords(function: Any) -> Any:
    """Spell out `**keywords: Unpack[Group]` in a signature, for `help` and for notebooks."""
    signature = inspect.signature(function)
    *parameters, last = signature.parameters.values()
    if last.kind is last.VAR_KEYWORD:
        (group,) = get_args(last.annotation)
        parameters += [
            inspect.Parameter(name, last.KEYWORD_ONLY, default=option.default)
            for name, option in declared(group).items()
        ]
        function.__signature__ = signature.replace(parameters=parameters)
    return function


class Options:
    """Every option of `group` as an attribute: parsed, or at its default. It may hold secrets."""

    secrets: Any = None  # no keyword: where processes that share these options keep their tokens

    def __init__(self, group: type, keywords: Mapping[str, Any]) -> None:
        known = declared(group)
        if unknown := keywords.keys() - known.keys():  # it must not select a whole container
            from difflib import get_close_matches

            near = get_close_matches(min(unknown), known, 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise UsageError(f"There is no option {min(unknown)!r}.{hint}")
        if keywords.get("cache_dir") is False:  # another way to say that nothing is to be kept
            keywords = {**keywords, "cache_dir": None, "cache_size": 0}
        for name, option in known.items():
            value = keywords.get(name, option.default)
            if value is not None or option.default is not None:
                value = option.kind.parse(value, flag_of(name, option))
            vars(self)[name] = value

    def replace(self, **parsed: Any) -> "Options":
        changed = copy.copy(self)
        vars(changed).update(parsed)
        return changed

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("Options are frozen.")

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
