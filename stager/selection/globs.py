"""Globs over names, as docs/selection.md describes them."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from glob import iglob
from itertools import takewhile

from stager.errors import UsageError
from stager.selection.entry import has_extension, parents, shared_start

MAX_GLOB_LENGTH = 4096
_MOST_ALTERNATIVES = 10_000

# A run of whole folders, a run of stars, a character class, or any one character.
_TOKEN = re.compile(r"(?<![^/])\*\*+/|\*+|\[[!^]?+\]?+[^\]/]*\]|.", re.DOTALL)
_RANGE = re.compile(r"([0-9]{1,18})\.\.([0-9]{1,18})")
# Braces that make a path a glob. Others, as around a GUID, are more likely part of a name.
BRACES = re.compile(r"\{[^}]*(?:,|[0-9]\.\.[0-9])")


def matcher(globs: Sequence[str]) -> Callable[[str], object]:
    """Return a function whose result is true for a name that any of the globs matches."""
    return _compiled(*globs).match


@functools.lru_cache(maxsize=16)
def _compiled(*globs: str) -> re.Pattern[str]:
    pattern = "|".join(f"(?:{_translate(glob)})" for each in globs for glob in expand(each))
    return re.compile(pattern or "(?!)", re.DOTALL)


def escape(name: str) -> str:
    """Return the glob that matches only this text."""
    return re.sub(r"[*?\[{]", r"[\g<0>]", name)


def expand(glob: str) -> list[str]:
    """Return the globs without braces that `glob` stands for, as a shell would."""
    if len(glob) > MAX_GLOB_LENGTH:
        raise UsageError(f"a glob is over {MAX_GLOB_LENGTH:,} characters; list names with --files")
    # For the whole glob and each open brace: its finished choices, and the forms of the last one.
    groups: list[tuple[list[str], list[str]]] = [([], [""])]
    for token in _TOKEN.findall(glob):
        if token == "{":
            groups.append(([], [""]))
        elif token == "," and len(groups) > 1:
            choices, forms = groups.pop()
            groups.append((choices + forms, [""]))
        else:
            endings = _choices(*groups.pop()) if token == "}" and len(groups) > 1 else [token]
            choices, forms = groups.pop()
            if len(choices) + len(forms) * len(endings) > _MOST_ALTERNATIVES:
                raise UsageError(
                    f"the braces in {glob!r} make over {_MOST_ALTERNATIVES:,} globs; use * or ?"
                )
            groups.append((choices, [form + ending for form in forms for ending in endings]))
    if len(groups) > 1:
        raise UsageError(f"a brace in {glob!r} is not closed; add }}, or write [{{] to match one")
    if not any(globs := groups[0][1]):
        raise UsageError("a glob is empty; give one such as '*.jpg' or 'train/'")
    return list(filter(None, dict.fromkeys(globs)))


def _choices(earlier: list[str], last: list[str]) -> list[str]:
    if earlier:
        return earlier + last
    if len(last) == 1 and (ends := _RANGE.fullmatch(last[0])):
        width = max(len(end) if end.startswith("0") else 0 for end in ends.groups())
        numbers = range(min(map(int, ends.groups())), max(map(int, ends.groups())) + 1)
        return [str(number).zfill(width) for number in numbers[: _MOST_ALTERNATIVES + 1]]
    # With no comma, rclone sees one choice and a shell sees plain text. Both match.
    return [*filter(None, last), *(f"{{{form}}}" for form in last)]


def spelled_out(glob: str) -> list[str]:
    """Return the names without wildcards among its choices. As in a shell, each is meant."""
    return [each for each in expand(glob) if escape(each) == each] if BRACES.search(glob) else []


class Unmatched:
    """Finds the globs without wildcards that match none of the names that it is shown."""

    def __init__(self, globs: Sequence[str]) -> None:
        self._plain = {
            each: glob.count("{") == 1 and bool(_RANGE.search(glob))
            for glob in globs
            for each in expand(glob)
            if escape(each) == each
        }
        # A glob without a slash matches any part of a name, and one with a slash its start.
        self._parts = {each for each in self._plain if "/" not in each}
        self._starts = {_bare(each) for each in self._plain if "/" in each} - {""}

    def see(self, names: Iterable[str]) -> None:
        for name in names:
            if self._starts:
                self._starts.difference_update((name,), parents(name))
            elif not self._parts:
                return
            self._parts.difference_update(name.split("/"))

    def names(self) -> dict[str, bool]:
        """Each, and whether it is a member of a lone range of numbers."""
        return {
            each.removeprefix("./").removeprefix("/"): is_member
            for each, is_member in self._plain.items()
            if (_bare(each) in self._starts if "/" in each else each in self._parts)
        }


def _bare(glob: str) -> str:
    return glob.removeprefix("./").strip("/")


def may_hide(globs: Sequence[str], name: str) -> bool:
    """Return whether what cannot be looked into may be a folder with matches in it.

    A name that is known to be a folder's ends with a slash. A link to nothing shows no kind.
    """

    def reaches(steps: list[str]) -> bool:
        for step, part in zip(steps, parts, strict=False):
            if "**" in step:
                return True
            if not re.match(_translate(f"/{step}"), part, re.DOTALL):
                return False
        return len(parts) < len(steps)

    parts = name.removesuffix("/").split("/")
    spelled = ("".join(_tokens(glob)) for each in globs for glob in expand(each))
    return not has_extension(name) and any(reaches(glob.split("/")) for glob in spelled)


def local_matches(glob: str) -> list[str]:
    """Return the paths on this machine that a shell would give for `glob`, in order."""
    return sorted({path for each in expand(glob) for path in iglob(each, recursive=True)})


def literal_prefixes(glob: str) -> list[str]:
    """Return texts such that every name matching `glob` starts with one of them."""
    return [
        "".join(takewhile(lambda token: not _is_wild(token), _tokens(each)))
        for each in expand(glob)
    ]


def literal_prefix(glob: str) -> str:
    """Return the text that every name matching `glob` starts with."""
    prefixes = literal_prefixes(glob)
    return shared_start(min(prefixes), max(prefixes))


def _tokens(glob: str) -> list[str]:
    """Split a glob, spelling out its shorthands so that it matches from the top of the source."""
    if "/" not in glob:
        glob = "**/" + glob
    if glob.endswith("/"):
        glob += "**"
    return _TOKEN.findall(glob.removeprefix("./").removeprefix("/"))


def _is_wild(token: str) -> bool:
    return len(token) > 1 or token in "*?"


def _translate(glob: str) -> str:
    """Build a regular expression that commits to the earliest match after each run of stars.

    The earliest match leaves the most for what follows, so nothing is lost, and the time taken
    does not multiply with each star.
    """
    tokens = _tokens(glob)
    # Each span starts with what a `**` skips, and holds the fixed parts between single stars.
    spans = [("", [""])]
    ends_in_plain_name = True
    for token in tokens:
        if token.startswith("**"):
            spans.append(("(?:.*?/)??" if token.endswith("/") else ".*?", [""]))
        elif token == "*":
            spans[-1][1].append("")
        else:
            spans[-1][1][-1] += _one_character(token, glob)
        ends_in_plain_name = token.endswith("/") or (ends_in_plain_name and not _is_wild(token))
    spans[-1][1][-1] += r"(?:/|\Z)" if ends_in_plain_name else r"\Z"
    return "".join(
        f"(?>{skip}{first}{''.join(f'(?>[^/]*?{part})' for part in rest)})"
        for skip, (first, *rest) in spans
    )


def _one_character(token: str, glob: str) -> str:
    if token == "?":
        return "[^/]"
    if len(token) == 1:
        return re.escape(token)
    negated = token[1] in "!^"
    members = ""
    for low, high in re.findall(r"(.)(?:-(.))?", token[2 if negated else 1 : -1], re.DOTALL):
        if high and high < low:
            raise UsageError(f"the range {low}-{high} in {glob!r} is backwards; write {high}-{low}")
        members += re.escape(low) + (f"-{re.escape(high)}" if high else "")
    return f"(?!/)[{'^' if negated else ''}{members}]"
