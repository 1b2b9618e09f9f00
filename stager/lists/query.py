"""What the user asks of a list: which rows to keep, and how a row gives a name."""

import io
import posixpath
import re
import string
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from stager.errors import UsageError
from stager.lists.names import SAS, shown, without_secrets

_CONVERSIONS: dict[str, Callable[[str], str]] = {
    "unquote": unquote,
    "basename": lambda text: re.split(r"[/\\]", text)[-1],
    "stem": lambda text: posixpath.splitext(text)[0],
    "lower": str.lower,
    "nfc": partial(unicodedata.normalize, "NFC"),
    "nfd": partial(unicodedata.normalize, "NFD"),
}
_EXPONENT = r"-?(\d(\.\d+)?[eE][-+]?\d{1,3}|0\.0{6}\d+)"


def position(column: str) -> int | None:
    """The index that a `--column` given as a number means."""
    return int(column) - 1 if re.fullmatch(r"[1-9][0-9]{0,8}", column) else None


class Field(NamedTuple):
    column: str
    conversions: tuple[Callable[[str], str], ...] = ()
    after: str = ""  # the template's own text up to the next field


class Template(NamedTuple):
    """A name built from columns. A `--column` is the template of that column alone."""

    fields: tuple[Field, ...]
    before: str = ""

    @classmethod
    def parse(cls, text: str) -> "Template":
        advice = "Write it like '{folder}/{id}.jpg', and a brace in a name twice."
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError:
            raise UsageError(f"--name {shown(text)} has an unmatched brace. {advice}") from None
        before = ""
        fields: list[Field] = []
        for literal, column, spec, bang in parts:
            if fields:
                fields[-1] = fields[-1]._replace(after=fields[-1].after + literal)
            else:
                before += literal
            if column == "" or bang:
                raise UsageError(f"--name {shown(text)} needs a column in each {{}}. {advice}")
            if column is not None:
                fields.append(
                    Field(column, tuple(map(_conversion, spec.split(":") if spec else ())))
                )
        if not fields:
            raise UsageError(f"--name {shown(text)} uses no column. {advice}")
        return cls(tuple(fields), before)

    @property
    def is_column(self) -> bool:
        return self == Template((Field(self.fields[0].column),))

    def fill(self, cells: Sequence[str]) -> str:
        """The name, or "" if the cells for its last segment are empty. A folder may be empty."""
        name, named = self.before, False
        for field, cell in zip(self.fields, cells, strict=True):
            if cell.strip():
                if field.conversions and "sig" in cell and SAS.search(cell):
                    cell = without_secrets(cell)  # a conversion could leave a part that none knows
                for convert in field.conversions:
                    cell = convert(cell)
                name, named = name + cell, named or bool(cell)
            after = field.after
            if "/" in after and field is not self.fields[-1]:
                named = False
            name += after.removeprefix("/") if name.endswith(("/", "\\")) else after
        return name if named else ""


def _conversion(name: str) -> Callable[[str], str]:
    if padding := re.fullmatch(r"0([1-9][0-9]?)d?", name):
        return methodcaller("zfill", int(padding[1]))
    if name not in _CONVERSIONS:
        raise UsageError(
            f"--name has no conversion {shown(name)}. Use {', '.join(_CONVERSIONS)}, "
            "or a width such as 06 to pad with zeros."
        )
    return _CONVERSIONS[name]


class Condition(NamedTuple):
    column: str
    values: frozenset[str]
    wanted: bool  # false for `!=`

    @classmethod
    def parse(cls, text: str) -> "Condition":
        column, equals, values = text.partition("=")
        if not equals or not column.removesuffix("!").strip():
            raise UsageError(
                f"--where {shown(text)} is no condition. Write COLUMN=A,B or COLUMN!=A."
            )
        choices = [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", values)]
        choices += [value.strip() for value in choices]  # as cells are, unless they are quoted
        # Each format spells a boolean in its own way.
        for word in {"true", "false"}.intersection(map(str.lower, choices)):
            choices += word, word.title(), word.upper()
        # JSON's `1e-05` is read as a decimal, which prints in another form.
        choices += [str(Decimal(value)) for value in choices if re.fullmatch(_EXPONENT, value)]
        return cls(column.removesuffix("!"), frozenset(choices), not column.endswith("!"))


@dataclass(frozen=True)
class Query:
    """The list flags, as they were written. With no columns and no names, a column is chosen."""

    columns: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    strip_prefix: str = ""
    where: tuple[str, ...] = ()
    encoding: str = ""  # of text without a byte-order mark, where it is not UTF-8

    @classmethod
    def of(
        cls,
        column: object = None,
        name: object = None,
        strip_prefix: object = None,
        where: object = None,
        encoding: object = None,
    ) -> Self:
        """Checks the flags' values. `column`, `name` and `where` are a string or several."""
        if not isinstance(strip_prefix, str | None):
            raise UsageError("--strip-prefix takes one folder, as text.")
        query = cls(
            _texts(column, "--column"),
            _texts(name, "--name"),
            strip_prefix or "",
            _texts(where, "--where"),
            _encoding(encoding),
        )
        query.used_columns()  # parses them all
        return query

    def as_keywords(self) -> dict[str, Any]:
        """The flags that were given, as `of` takes them and JSON can hold them."""
        flags = {"column": [*self.columns], "name": [*self.names], "where": [*self.where]}
        texts = {"strip_prefix": self.strip_prefix, "encoding": self.encoding}
        return {key: value for key, value in (flags | texts).items() if value}

    def templates(self) -> list[Template]:
        return [
            *(Template((Field(each),)) for each in self.columns),
            *map(Template.parse, self.names),
        ]

    def conditions(self) -> list[Condition]:
        return list(map(Condition.parse, self.where))

    def name_columns(self) -> list[str]:
        return [field.column for template in self.templates() for field in template.fields]

    def used_columns(self) -> list[str]:
        return [*self.name_columns(), *(condition.column for condition in self.conditions())]

    def headings(self) -> list[str]:
        return [column for column in self.used_columns() if position(column) is None]

    def fingerprint(self) -> str:
        """Stored fingerprints hold the `repr` of a lone column, or of None."""
        if len(self.columns) <= 1 and self == Query(self.columns):
            return repr(self.columns[0] if self.columns else None)
        return ascii((self.columns, self.names, self.strip_prefix, self.where)) + self.encoding


def _encoding(name: Any) -> str:
    try:
        return "" if name is None else io.TextIOWrapper(io.BytesIO(), name).encoding
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            f"--encoding {shown(str(name))} is not a text encoding. "
            "Use a name such as utf-8, windows-1252, windows-1251 or shift_jis."
        ) from None


def _texts(value: object, flag: str) -> tuple[str, ...]:
    if value is None:
        return ()
    values: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) for item in values):
        raise UsageError(f"{flag} takes text, or a list of texts.")
    return tuple(dict.fromkeys(values))
