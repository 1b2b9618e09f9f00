"""The `paths:` of an AzureML MLTable file."""

import re
from collections.abc import Iterator
from types import SimpleNamespace

import yaml

from stager.errors import UsageError
from stager.lists import limits
from stager.lists.content import Content
from stager.lists.names import URL, ListBase, Pattern, check_decoded, relative, shown, to_entry
from stager.selection import globs
from stager.selection.entry import Entry

_MAX_DEPTH = 32
_KINDS = ("file", "folder", "pattern")
# These parse the files or reshape their columns. Any other step may change which files are meant.
_HARMLESS = (
    r"read_(delimited|parquet|json_lines)|(drop|keep)_columns|convert_column_types"
    r"|extract_columns_from_partition_format|null|"
)


def read_mltable(content: Content, base: ListBase) -> Iterator[Entry | Pattern]:
    # The transformations stand below the paths, and are checked before any file is named.
    for section, place, text, line in _scalars(content, last=False):
        is_key = not place or (len(place) == 1 and not place[0] % 2)
        is_step = is_key and not re.fullmatch(_HARMLESS, text)
        # A stream_info column holds the names of further files.
        if section == "transformations" and (is_step or text == "stream_info"):
            raise UsageError(
                f"{shown(text)} on line {line} changes which files are meant, and stager "
                "applies no transformations. Remove it, and choose the files with --take, "
                "--sample or --include, or give --files the table that names them."
            )
    kind = ""
    for section, place, text, line in _scalars(content, last=True):
        if section != "paths":
            continue
        if len(place) != 1 or not (place[0] % 2 or (kind := text) in _KINDS):
            raise UsageError(
                f"line {line} is not what `paths:` holds. "
                "Write each item as `- file: NAME`, `- folder: NAME` or `- pattern: GLOB`."
            )
        check_decoded(text, line)
        if place[0] % 2:
            is_file = kind == "file" or not text
            yield to_entry(text, line, base) if is_file else _pattern(kind, text, line, base)
    if not kind:
        raise UsageError("it is YAML without the `paths:` items of an MLTable file. Add some.")


def _scalars(content: Content, *, last: bool) -> Iterator[tuple[str, tuple[int, ...], str, int]]:
    """Each text below a top-level key: that key, its place in a list's item, itself, its line.

    A place counts keys and values alike. Unlike a loaded document, the parser's events stream
    and leave `007` as text.
    """
    texts, parsed = filter(None, content.texts(last=last)), content.characters

    def read(size: int) -> str:
        if content.characters - parsed > limits.MAX_LINE:
            raise UsageError(f"a value is longer than {limits.MAX_LINE:,} characters.")
        return next(texts, "")

    section, places = "", [0]
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        for event in yaml.parse(SimpleNamespace(read=read), loader):
            parsed = content.characters
            if isinstance(event, yaml.CollectionStartEvent):
                places.append(0)
                if len(places) > _MAX_DEPTH:
                    raise RecursionError
            elif isinstance(event, yaml.CollectionEndEvent):
                places.pop()
                places[-1] += 1
            elif isinstance(event, yaml.NodeEvent):
                text = event.value if isinstance(event, yaml.ScalarEvent) else None
                line = event.start_mark.line + 1 if event.start_mark else 1
                if len(places) == 2 and not places[1] % 2:
                    section = text or ""
                elif text is None:  # an alias, which neither section may hold
                    yield section, (), f"*{event.anchor}", line
                else:
                    yield section, tuple(places[3:]), text, line
                places[-1] += 1
    except (yaml.YAMLError, UnicodeError) as error:
        # The parser's own message quotes the line, which may hold a SAS.
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}" if mark else "it"
        raise UsageError(f"{place} is not valid YAML. Check its indents and quotes.") from None


def _pattern(kind: str, path: str, row: int, base: ListBase) -> Entry | Pattern:
    path = re.split(r"\?(?=\w+=)", path)[0]  # a SAS, where any other `?` is a wildcard
    if kind == "folder":
        folder, rest = path.rstrip("/\\") + "/", "**"
    elif URL.match(path):
        cut = re.split(r"[*?\[]", path)[0].rfind("/") + 1
        folder, rest = path[:cut], path[cut:]
    else:
        folder, rest = "", relative(path)
    # A name inside the folder has a place under SOURCE even where the folder is SOURCE itself.
    inside = to_entry(folder + "_", row, base)
    if inside.problem:
        return inside._replace(path=to_entry(path, row, ListBase()).path)
    return Pattern(globs.escape(inside.path[:-1]) + rest, row)
